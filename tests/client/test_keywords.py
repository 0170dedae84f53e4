"""The public calls show their options to editors, type checkers and `help`."""

import pydoc
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import rlserve
from rlserve.client import keywords
from rlserve.config import ServeConfig
from rlserve.diffusion.request import RolloutRequest
from tests.checkout import ROOT

GIVEN = """
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from typing_extensions import assert_type

import rlserve
from rlserve.lora import LoRARequest

MODEL: str
model: torch.nn.Module
photo: Image.Image
"""
RIGHT = """
rlserve.launch(Path("m"), config="c.yaml", state_dir="s", lora_dirs=[Path("a"), "b"], api_key="k", offload="blocks")
rlserve.launch(MODEL, dtype="bfloat16", rewards={"red": "color:red", "clip": {"spec": "clip", "replicas": 2}})
assert_type(client.publish("a", Path("adapter"), keep=2, timeout=5), rlserve.Policy)
assert_type(client.publish("a", model, full=True, frozen=["proj_out"], wait=False), Future[rlserve.Policy])
client.rollout("a", lora=[{"name": "a", "scale": 0.5}, policy, "b", LoRARequest("c", 1, "p")])
assert_type(client.rollout("a"), rlserve.Batch)
assert_type(client.generate(["a", "b"], lora=None, input_images=[[photo]], negative_prompt="blur"), list[Any])
assert_type(next(client.stream([[1, 2], [3]], lora="a", min_version=2, seeds=range(2))), rlserve.Batch)
assert_type(next(policy.stream({"clip": [1]}, window=[range(2), [1, 2]], metadata=[{"legs": 4}])), rlserve.Batch)
policy.rollout(sigmas=torch.ones(2), branches=(2, 2), latents=batch.final_latents, rewards="red", scale=1)

async def twins() -> None:
    assert_type(await rlserve.launch_async(MODEL, replicas=2), rlserve.Client)
    assert_type(await rlserve.connect_async("http://host:8000", api_key="k"), rlserve.Client)
    assert_type(await client.publish_async("a", model, step=1), rlserve.Policy)
    assert_type(await policy.rollout_async("a", steps=4), rlserve.Batch)
    async for group in client.stream_async("a", lora=policy):
        assert_type(group, rlserve.Batch)
"""
WRONG = [
    *(
        f'{owner}.{call}{twin}("a", {lora}{option})'
        for owner, lora in (("policy", ""), ("client", "lora=None, "))
        for call in ("rollout", "generate", "stream")
        for twin in ("", "_async")
        for option in ("stepz=4", 'steps="4"')
    ),
    *(f"rlserve.launch{twin}(MODEL, {option})" for twin in ("", "_async") for option in ("replica=2", 'port="80"')),
    *(f'client.publish{twin}("a", model, {option})' for twin in ("", "_async") for option in ("stp=1", 'keep="2"')),
    'rlserve.connect_async(key="k")',
    'policy.generate("a", window=[0])',
    'policy.rollout("a", version=1)',
    'client.rollout("a", lora=1)',
    "rlserve.lanch(MODEL)",
]


def test_the_keywords_are_those_that_the_models_declare():
    written = runpy.run_path(str(ROOT / "scripts/write_keywords.py"))["written"]()
    assert Path(keywords.__file__).read_text() == written, "run scripts/write_keywords.py"


@pytest.mark.parametrize(
    ("call", "model", "example"),
    [
        (rlserve.Client.rollout, RolloutRequest, "min_version: int | None"),
        (rlserve.Policy.stream, RolloutRequest, "steps: int | None"),
        (rlserve.launch_async, ServeConfig, "replicas: int"),
    ],
)
def test_help_shows_every_option(call, model, example):
    text = pydoc.render_doc(call, renderer=pydoc.plaintext)
    assert example in text
    for name in model.model_fields.keys() - {"prompts", "model"}:
        assert re.search(rf" {name}: .+\n +{re.escape(model.model_fields[name].description)}\n", text), name


@pytest.mark.slow
def test_mypy_accepts_the_readme_and_refuses_wrong_options(tmp_path):
    pytest.importorskip("mypy")
    readme = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    right = "".join([GIVEN, *readme, RIGHT]).splitlines()
    wrong = [f"print({line})" for line in WRONG]  # or an unused coroutine would be an error by itself
    (script := tmp_path / "trainer.py").write_text("\n".join(right + wrong))
    done = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True, check=False)
    refused = {int(number) for number in re.findall(r"trainer\.py:(\d+): error", done.stdout)}
    assert sorted(refused) == [len(right) + 1 + i for i in range(len(wrong))], done.stdout + done.stderr
