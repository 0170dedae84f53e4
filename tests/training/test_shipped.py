"""The shipped configs on toy models, and a job on two ranks."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from transformers import CLIPConfig, CLIPModel

from rlserve.config import GiB, parse
from rlserve.rewards.identity import reward_digest
from rlserve.training.config import TrainConfig, load_config
from rlserve.training.loop import train
from tests import toys
from tests.checkout import stated
from tests.rewards.servers import as_unirl, decoded, serving
from tests.service import free_port
from tests.tiers import some_in_ci
from tests.training.jobs import ON_SEVERAL_GPUS, SHIPPED, job, merged, metrics, settings, weights, write_rows
from tests.training.local_service import serving_locally

pytestmark = pytest.mark.slow

CONFIGS = {
    "unet": ["demo", "compressibility", "frog"],
    "sd3": ["flow_grpo_sd3", "nft_sd3"],
    "flux": ["dance_grpo_flux", "mix_grpo_flux"],
    "qwen": ["flow_grpo_qwen_image"],
    "sd15": ["ddpo_sd15"],
    "wan": ["flow_grpo_wan"],
    "kontext": ["flow_grpo_kontext"],
}


def test_no_config_is_left_out():
    """test_memory_plan.py has those for several GPUs."""
    tested = {*ON_SEVERAL_GPUS, *(stem for each in CONFIGS.values() for stem in each)}
    assert {path.stem for path in SHIPPED.glob("*.yaml")} == tested


def with_small_images(prompts, folder):
    for path in shutil.copytree(prompts.parent, folder).glob("*.png"):
        Image.open(path).resize((16, 16)).save(path)
    return folder / prompts.name


@pytest.mark.parametrize("kind", some_in_ci(CONFIGS, "sd3", "unet"))
def test_a_shipped_config_runs_two_steps_on_a_toy(kind, tmp_path, monkeypatch):
    model, configs = toys.save(kind, tmp_path / "model"), [SHIPPED / f"{stem}.yaml" for stem in CONFIGS[kind]]
    with serving_locally(model, monkeypatch, dtype=load_config(configs[0]).dtype):
        for path in configs:
            shipped = load_config(path).model_dump(exclude_unset=True, exclude={"service"})
            smaller = {"rollout": {"groups": 1, "n": 4, "height": 16, "width": 16}, "grid": {"images": 1, "steps": 2}}
            if "branches" in shipped["rollout"] and kind != "wan":
                smaller["rollout"]["branches"] = [4]
            if kind in ("flux", "wan", "kontext"):
                smaller["rollout"]["max_sequence_length"] = 16
            if kind == "wan":
                smaller["rollout"] |= {"groups": 2, "n": 8, "frames": 5}
            if kind == "kontext":
                smaller["prompts"] = with_small_images(shipped["prompts"], tmp_path / "edits")
            changes = {"model": str(model), "connect": "auto", "name": path.stem, "steps": 2, **smaller}
            # The papers' rewards need a large model or a server.
            if isinstance(shipped["reward"], dict):
                shipped["reward"] = dict(
                    zip(shipped["reward"], ["color:red", "color:blue", "compressibility"], strict=True)
                )
            elif shipped["reward"] != "color:red":
                shipped["reward"] = "compressibility"
            train(parse(TrainConfig, merged(shipped, changes)), tmp_path / path.stem)
            records = metrics(tmp_path / path.stem)
            assert [each["version"] for each in records] == [1, 2]
            assert all(each["grad_norm"] > 0 for each in records)


def test_the_kontext_config_trains_on_a_server_that_keeps_unirls_contract(tmp_path, monkeypatch):
    shipped = load_config(SHIPPED / "flow_grpo_kontext.yaml").model_dump(exclude_unset=True, exclude={"service"})
    model, prompts = toys.save("kontext", tmp_path / "model"), with_small_images(shipped["prompts"], tmp_path / "edits")
    smaller = {"groups": 3, "n": 2, "height": 16, "width": 16, "max_sequence_length": 16}
    changes = {
        "model": str(model),
        "prompts": prompts,
        "steps": 1,
        "rollout": smaller,
        "grid": {"images": 1, "steps": 2},
    }
    with serving() as server, serving_locally(model, monkeypatch, dtype=shipped["dtype"]):
        server.answer = as_unirl
        changes |= {"connect": "auto", "reward": shipped["reward"].replace("127.0.0.1:8080", server.host)}
        train(parse(TrainConfig, merged(shipped, changes)), tmp_path / "run")
    distances = []
    for request in [each for _, _, body in server.requests for each in body["requests"]][:6]:
        source, edit = (decoded(turn["image_b64"]) for turn in request["history"])
        assert np.array_equal(source, Image.open(prompts.parent / request["metadata"]["image"]).convert("RGB"))
        distances.append(np.abs(edit.astype(int) - source).mean())
    [record] = metrics(tmp_path / "run")
    assert record["reward"] == pytest.approx(-np.mean(distances)) and record["reward"] < 0
    assert record["unscored"] == 0 and record["grad_norm"] > 0


def on_two_ranks(values, folder):
    """Each rank's exit code and output. The run is in `folder / "two"`."""
    (folder / "job.yaml").write_text(yaml.safe_dump(values))
    command = [sys.executable, "-m", "rlserve", "train", "job.yaml", "--out", "two"]
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    places = [{"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": ""} for rank in "01"]
    ranks = [
        subprocess.Popen(command, cwd=folder, env=os.environ | group | place, stdout=subprocess.PIPE, text=True)
        for place in places
    ]
    try:
        said = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [rank.returncode for rank in ranks], said


DYING_REWARD = """
import itertools, os
from rlserve.rewards.kinds.pixels import color

steps = itertools.count(1)


def red(images, prompts):
    if next(steps) == 4 and os.environ["RANK"] == "0":
        os._exit(9)
    return color(images, prompts, 0)
"""


def test_a_rank_that_outlives_the_first_saves_the_last_finished_step(service, sd3, name, tmp_path):
    (tmp_path / "dying.py").write_text(DYING_REWARD)
    codes, _ = on_two_ranks(settings(sd3, connect=service.url, name=name, steps=5, reward="dying:red"), tmp_path)
    assert codes == [9, 1]
    record = json.loads((tmp_path / "two" / "checkpoints" / "step-000003" / "checkpoint.json").read_text())
    assert record["digest"] == service.policy(name).digest and len(metrics(tmp_path / "two")) == 3


@pytest.fixture(scope="module")
def exact_service(launch, sd3):
    """Otherwise a sample's rounding depends on its batch, and Adam makes a whole step of a gradient near zero."""
    with launch(sd3, deterministic=True) as client:
        yield client


@pytest.mark.parametrize(("algorithm", "full"), [("grpo", False), ("nft", False), ("grpo", True)])
@pytest.mark.not_in_ci
def test_two_ranks_learn_what_one_does(exact_service, sd3, name, tmp_path, algorithm, full):
    options = {"connect": exact_service.url, "name": name, "algorithm": algorithm, "update": {"advantage_std": "batch"}}
    if full:
        options |= {"full": True, "shard": True, "durable": False, "update": {"advantage_std": "batch", "kl": 0.1}}
    if algorithm == "nft":
        evaluation = {"prompts": str(SHIPPED / "prompts.txt")}
        options |= {"rollout": {"same_noise": False}, "ema": {}, "sleep": True, "evaluation": evaluation}
        # With its usual `eps`, AdamW would take a full step along a gradient that is only rounding.
        options |= {"shard": True, "update": {"advantage_std": "batch", "optimizer": {"kind": "adamw", "eps": 1e-6}}}
    train(job(sd3, **options), tmp_path / "one")
    codes, said = on_two_ranks(settings(sd3, **options), tmp_path)
    assert codes == [0, 0]
    assert "step 2/2" in said[0] and "step" not in said[1]
    for one, two in zip(metrics(tmp_path / "one"), metrics(tmp_path / "two"), strict=True):
        assert two["reward"] == pytest.approx(one["reward"], abs=1e-4)
        assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-2)
        assert algorithm == "nft" or two["log_prob_gap"] <= 1e-5
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-3)


DECLINING_REWARD = """
def red(images, prompts):
    first = [prompts.index(prompt) == i and "fox" in prompt for i, prompt in enumerate(prompts)]
    return [None if declined else float(image[0].float().mean()) for image, declined in zip(images, first)]
"""


@pytest.mark.not_in_ci
def test_two_ranks_leave_out_what_a_served_reward_declines_as_one_does(launch, sd3, tmp_path):
    """Only one of the ranks has an unscored sample."""
    (tmp_path / "declining.py").write_text(DECLINING_REWARD)
    spec = f"{tmp_path}/declining.py:red"
    rows = write_rows(tmp_path / "rows.jsonl", {"prompt": "a fox"}, {"prompt": "an owl"})
    with launch(sd3, deterministic=True, rewards={"red": spec}) as client:
        options = {"connect": client.url, "prompts": rows, "update": {"advantage_std": "batch"}}
        train(job(sd3, reward=spec, **options), tmp_path / "one")
        assert on_two_ranks(settings(sd3, reward={"red": {"weight": 1}}, **options), tmp_path)[0] == [0, 0]
    for one, two in zip(metrics(tmp_path / "one"), metrics(tmp_path / "two"), strict=True):
        assert one["unscored"] == two["unscored"] == 1 and two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-2)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-3)
    assert json.loads((tmp_path / "two" / "rewards.json").read_text()) == {"red": reward_digest(spec)}


@pytest.mark.not_in_ci
def test_two_ranks_learn_from_trees_of_videos_what_one_does(launch, tmp_path):
    """The window moves from one denoiser to the other, so each is idle in one step."""
    model = toys.save("wan-a14b", tmp_path / "model")
    sliding = {"kind": "sliding", "size": 2, "every": 1, "stride": 2}
    rollout = {"steps": 5, "window_schedule": sliding, "branches": [2, 2], "ending_steps": 1, "flow_shift": 2.0}
    with launch(model, dtype="float32") as client:
        options = {"connect": client.url, "rollout": rollout | {"height": 16, "width": 16, "frames": 5}}
        train(job(model, **options), tmp_path / "one")
        assert on_two_ranks(settings(model, **options), tmp_path)[0] == [0, 0]
    for one, two in zip(metrics(tmp_path / "one"), metrics(tmp_path / "two"), strict=True):
        assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-2) and two["log_prob_gap"] <= 1e-5
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("stem", ["flow_grpo_sd3", "nft_sd3", "flow_grpo_qwen_image", "flow_grpo_wan"])
def test_pickscore_fits_beside_the_weights_of_a_config(stem):
    """PickScore is CLIP ViT-H/14, in float32."""
    text = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    vision = text | {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "patch_size": 14}
    with torch.device("meta"):
        size = 4 * CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=1024)).num_parameters()
    path = SHIPPED / f"{stem}.yaml"
    assert f"PickScore adds {size / GiB:.1f} GiB" in path.read_text()
    (replica, trainer), gpu = stated(path)
    assert (trainer + (0 if load_config(path).connect else replica)) * GiB + size < 0.8 * gpu
