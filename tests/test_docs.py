"""The docs' examples run, their links lead somewhere, and the public surface is the one they describe."""

import contextlib
import functools
import inspect
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import save_file

import rlserve
import rlserve.lora
from rlserve.cli import main
from rlserve.config import ServeConfig
from tests import toys
from tests.checkout import ROOT, examples
from tests.service import Reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def tier(page):
    return pytest.param(page, id=page.name, marks=() if page.name in ("README.md", "verl.md") else pytest.mark.slow)


@pytest.mark.parametrize("page", [tier(p) for p in PAGES if examples(p)])
def test_examples_run(page, service, sd3, tmp_path, monkeypatch):
    if page.name == "verl.md":
        pytest.importorskip("verl")

    def launch(model, **settings):  # the running service stands in for a new one with these settings
        ServeConfig(model=str(model), **settings)
        return contextlib.nullcontext(service)

    monkeypatch.setattr(rlserve, "launch", launch, raising=False)
    monkeypatch.chdir(tmp_path)
    model, pipeline = Reference(0).model, toys.pipeline("sd3")
    model.save_pretrained("adapters/style")
    weights = {
        f"transformer.{key.removeprefix('base_model.model.')}": t for key, t in get_peft_model_state_dict(model).items()
    }
    save_file(weights, "downloaded.safetensors")
    service.publish("policy", model)
    names = {"rlserve": rlserve, "MODEL": sd3, "FOLDER": tmp_path, "model": model, "pipeline": pipeline}
    names |= {"client": service, "step": 0, "seeds": [0, 1], "prompts": ["a"], "rewards": torch.arange(8.0)}
    for example in examples(page):
        here = example.replace("http://127.0.0.1:8000", service.url).replace("vllm.lora.request", "rlserve.lora")
        exec(here, names)


@pytest.mark.parametrize("page", [tier(p) for p in PAGES if commands(p)])
def test_commands_run(page, service, sd3, name, tmp_path, monkeypatch):
    """Those that talk to a service. For the others, which start servers or need Docker, the files must exist."""

    def launch(config, **settings):
        assert ServeConfig(**settings).model == str(sd3)
        raise KeyboardInterrupt

    monkeypatch.setattr(rlserve, "launch", launch, raising=False)
    monkeypatch.setenv("RLSERVE_URL", service.url)
    monkeypatch.chdir(tmp_path)
    for step in range(4):
        service.publish(name, model := Reference(step).model, keep=2)
    for folder in ("adapter", "path/to/adapter"):
        model.save_pretrained(folder)
    Path("prompts.csv").write_text("prompt\na blue jay\n")
    for command in commands(page):
        assert all((ROOT / word).exists() for word in command if word.startswith(("configs/", "docker/", "scripts/")))
        here = {"MODEL": str(sd3), "policy": name, "http://127.0.0.1:8000": service.url, "$URL": service.url}
        program, *words = (functools.reduce(lambda word, pair: word.replace(*pair), here.items(), w) for w in command)
        if program == "rlserve":
            assert main(words) == (130 if words[0] == "serve" else 0), command
        elif program == "curl":
            assert words[0].startswith(service.url)
            reply = subprocess.run([program, "--fail", "--noproxy", "*", *words], check=True, capture_output=True)
            assert service.policy(name).digest in reply.stdout.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_setting_is_documented_as_it_describes_itself():
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| (.*) \|$", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert dict(rows) == {name: field.description for name, field in ServeConfig.model_fields.items()}


def public(thing):
    return {name for name, _ in inspect.getmembers(thing) if not name.startswith("_") and not name.endswith("_async")}


def test_the_public_names():
    assert public(rlserve) == {
        *("connect", "launch", "Client", "Policy", "Batch", "score", "predict", "check_parity"),
        *("sliding_window", "tree_advantages", "random_window", "RLServeError", "errors", "train"),
    }
    assert set(rlserve.lora.__all__) == {"Adapter", "DiffusionLoRAManager", "LoRARequest"}
    assert public(rlserve.Policy) == {"rollout", "generate", "stream", "hold", "full"}
    assert public(rlserve.Client) == {
        *("publish", "policy", "rollout", "generate", "reward", "remove", "pin", "status", "sleep", "wake", "close"),
        *("download", "stream", "reward_outputs", "add_lora", "remove_lora", "pin_lora", "list_loras"),
    }


def test_the_architecture_names_code_that_exists():
    places = re.findall(r"`([\w/]+\.py):(\w+)`", (ROOT / "docs/architecture.md").read_text())
    assert len(places) > 20
    for file, name in places:
        assert re.search(rf"(def|class) {name}\b", (ROOT / "rlserve" / file).read_text()), f"{file}:{name}"
