"""The manual's code runs. The README and the tutorial start their own services, and the other pages share one."""

import functools
import os
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import get_peft_model_state_dict
from PIL import Image
from safetensors.torch import save_file

import rlserve
from rlserve.cli import main, options
from rlserve.training.config import load_config
from tests import toys
from tests.checkout import ROOT
from tests.diffusion import architectures
from tests.docs import services
from tests.docs.pages import PAGES, blocks, name_of
from tests.docs.reader import Reader
from tests.service import Reference
from tests.training.jobs import SHIPPED, metrics

pytestmark = pytest.mark.slow
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
WITH_CODE = [page for page in PAGES if any(each.language in ("python", "sh", "yaml") for each in blocks(page))]
OTHERS = [page for page in WITH_CODE if page not in (README, TUTORIAL)]
WITH_RAY = [page for page in OTHERS if any(block.marker == "ray" for block in blocks(page))]


@pytest.fixture(scope="module")
def models(sd3, tmp_path_factory):
    kinds = {"VIDEO_MODEL": "wan", "EDIT_MODEL": "kontext"}
    return functools.cache(lambda word: toys.save(kinds[word], tmp_path_factory.mktemp(word)) if word in kinds else sd3)


@pytest.fixture
def follow(models, tmp_path, monkeypatch):
    """Follows a page in a folder that has a clone's examples and configs."""
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delenv("RLSERVE_URL", raising=False)

    def follow(page, source, overrides=("steps=2", "rollout.groups=2")):
        with source:
            reader = Reader(source, monkeypatch, models, {}, overrides)
            if page != TUTORIAL:
                reader.names |= for_guides()
            if page not in (README, TUTORIAL) and page.parent.name != "guides":
                reader.names |= for_the_reference(source, models("MODEL"), reader.names["model"])
            for block in blocks(page):
                print(f"--- {name_of(page)}:{block.line}")
                reader.follow(block, str(page))

    # A command that looks for a service on the default port must not find one of the developer's.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(options, "_LOCAL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield follow
    for name, module in list(sys.modules.items()):  # the next page may have its own reward.py
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


def for_guides():
    model = Reference(0).model
    for folder in ("adapter", "path/to/adapter"):
        model.save_pretrained(folder)
    return {"model": model}


def for_the_reference(source, folder, model):
    model.save_pretrained("adapters/style")
    weights = get_peft_model_state_dict(model).items()
    save_file({key.replace("base_model.model", "transformer"): t for key, t in weights}, "downloaded.safetensors")
    Path("prompts.csv").write_text("prompt\na blue jay\n")
    client = source.launch(folder)
    for each in (*(Reference(seed).model for seed in (1, 2, 3)), model):
        client.publish("policy", each, keep=2)
    names = {"rlserve": rlserve, "torch": torch, "client": client, "pipeline": toys.pipeline("sd3")}
    return names | {"FOLDER": Path.cwd(), "step": 0, "seeds": [0, 1], "prompts": ["a"], "rewards": torch.arange(8.0)}


@pytest.mark.own_ray
def test_the_readme_starts_real_services(follow):
    code = "".join(block.code for block in blocks(README) if not block.marker)
    assert "rlserve.launch(" in code
    assert "rlserve serve " in code
    follow(README, services.Real())


@pytest.mark.own_ray
def test_the_tutorial_as_written_learns(follow):
    follow(TUTORIAL, services.Real(), overrides=())
    rewards = [each["reward"] for each in metrics(next(Path("runs").glob("*/metrics.jsonl")).parent)]
    assert min(rewards[-3:]) > max(rewards[:3]), rewards
    before, after = (np.asarray(Image.open(f"{name}.png")).mean(axis=(0, 1)) for name in ("before", "after"))
    assert (before.argmax(), after.argmax()) == (0, 2)  # in diffusers, the red square has turned blue


@pytest.mark.parametrize("page", [page for page in OTHERS if page not in WITH_RAY], ids=name_of)
def test_without_ray(page, follow):
    follow(page, services.InProcess())


@pytest.mark.parametrize("page", WITH_RAY, ids=name_of)
def test_on_the_shared_cluster(page, service, follow):
    follow(page, services.OnSharedRay(service))


@pytest.mark.not_in_ci
@pytest.mark.parametrize(
    ("page", "arguments", "quoted"),
    [
        ("gpus", "flow_grpo_sd3.yaml ranks=8 --gpu-memory 74.5", "With 8 ranks"),
        ("gpus", "dance_grpo_flux.yaml ranks=8 --gpu-memory 37", "It would fit"),
        ("cluster", "flow_grpo_qwen_image_8gpus.yaml ranks=16 --gpu-memory 74.5", None),
    ],
)
def test_a_guides_memory_check_prints_what_the_guide_says(page, arguments, quoted, tmp_path, capsys):
    """The guides' models are on the Hub, so these are their architectures without weights."""
    name, *others = arguments.split()
    model = architectures.save(load_config(SHIPPED / name).model, tmp_path)
    status = main(["check", str(SHIPPED / name), f"model={model}", *others])
    printed = "".join(capsys.readouterr())
    assert bool(status) == (quoted == "It would fit"), printed
    if quoted:
        [block] = [each for each in blocks(ROOT / f"docs/guides/{page}.md") if each.code.startswith(quoted)]
        for line in set(block.code.splitlines()) - {"..."}:
            assert " ".join(line.split()) in " ".join(printed.split())
