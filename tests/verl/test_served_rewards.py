"""verl-omni's reward calls and reward settings, without a cluster."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.integrations.verl.job import with_rewards
from rlserve.integrations.verl.replies import VerlOutput
from rlserve.integrations.verl.reward import compute_score
from rlserve.integrations.verl.server import Server
from tests.verl.jobs import PARAMS, job, without_a_model
from tests.verl.scoring import serve_reward

PATH = "pkg://rlserve.integrations.verl.reward"
CUSTOM = {"custom_reward_function": {"path": PATH, "reward_kwargs": {"reward": "text"}}}
OWN = replace(job(), serve={"rewards": {"text": "ocr"}})
ATTACHED = job(attach="lab")


def test_a_sample_reaches_the_service_with_its_prompt_and_its_row(monkeypatch):
    def score(**arguments):
        return asyncio.run(compute_score(reward="text", solution_image=image, data_source=np.str_("ocr"), **arguments))

    calls = serve_reward(monkeypatch)
    image = torch.arange(72, dtype=torch.uint8).reshape(3, 4, 6)
    extra = {"raw_prompt": 'a sign "OPEN"', "index": np.int64(3), "box": np.arange(2), "all_latents": torch.ones(2)}
    extra["media_artifacts"] = {"image_preview": object()}
    assert score(ground_truth="OPEN", extra_info=extra) == 35.5
    name, images, prompts, metadata = calls[0]
    assert name == "text" and torch.equal(images, image[None]) and prompts == ['a sign "OPEN"']
    row = {"raw_prompt": 'a sign "OPEN"', "index": 3, "box": [0, 1], "ground_truth": "OPEN", "data_source": "ocr"}
    assert metadata == [row]
    score(ground_truth="a fox", extra_info={})
    assert calls[1][2] == ["a fox"]
    with pytest.raises(InvalidRequestError, match="raw_prompt"):
        score(ground_truth="", extra_info={})


def test_an_edits_reward_gets_the_input_image_and_verl_its_named_outputs(monkeypatch):
    async def sample_and_score():
        server = Server(settings := replace(job("qwen-edit-plus"), rewards=("text",)))
        server._pipeline = without_a_model(settings)
        server._pipeline.reply = lambda *_: VerlOutput(torch.ones(3, 4, 4, dtype=torch.uint8))
        await server.synced(1, 0)
        output = await server.generate("id", [1], PARAMS, image_data=[Image.new("RGB", (28, 28), (9, 9, 9))])
        # verl-omni adds a reply's extra fields to the row's `extra_info`.
        row = {"raw_prompt": "add a hat"} | output.extra_fields
        given = {"reward": "text", "outputs": ["input", "absent"], "extra_info": row}
        return await compute_score(solution_image=output.diffusion_output, **given)

    calls = serve_reward(monkeypatch)
    Server._client.rollout_async = lambda **_: asyncio.sleep(0)
    expected = {"score": 1, "acc": 1, "text/input": 9, "text/absent": torch.nan}
    assert asyncio.run(sample_and_score()) == pytest.approx(expected, nan_ok=True)
    assert calls[0][3] == [{"raw_prompt": "add a hat", "ground_truth": None, "data_source": None}]


def test_what_verl_cannot_give_a_reward_is_refused_at_start_up():
    with pytest.raises(ConfigError, match="the reward text has per_group"):
        with_rewards(replace(OWN, serve={"rewards": {"text": {"spec": "ocr", "per_group": True}}}), CUSTOM)
    with pytest.raises(ConfigError, match=r"input image.*enable_resource_pool"):
        with_rewards(job("qwen-edit-plus", attach="lab"), CUSTOM | {"reward_model": {"enable": True}})


def test_scoring_while_the_service_sleeps_is_refused_at_start_up():
    colocated = CUSTOM | {"reward_model": {"enable": True}}
    with pytest.raises(ConfigError, match=r"asleep.*enable_resource_pool"):
        with_rewards(OWN, colocated)
    with pytest.raises(ConfigError, match=r"reward\.models.*asleep"):
        with_rewards(OWN, CUSTOM | {"models": {"pick": {}}, "reward_model": {"enable_resource_pool": True}})
    for awake in (ATTACHED, replace(OWN, sleeps=False), replace(OWN, own_gpus=1)):
        assert with_rewards(awake, colocated).rewards == ("text",)
    assert with_rewards(OWN, CUSTOM | {"reward_model": {"enable": True, "enable_resource_pool": True}}).rewards
    assert with_rewards(OWN, colocated | {"custom_reward_function": {"path": "reward.py"}}) == OWN


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"custom_reward_function": {"path": PATH}}, r"set reward\.custom_reward_function\.reward_kwargs\.reward"),
        ({"reward_functions": {"a": {"path": PATH, "reward": "text"}}}, r"a\.required=True"),
        ({"reward_functions": {"a": {"path": PATH, "reward": "txet", "required": True}}}, "txet, and .* has text"),
        ({"scorers": {"a": {"path": PATH, "kwargs": {"reward": "text"}}}}, r"scorers\.a\.required=True"),
        ({"scorers": {"a": {"path": PATH, "required": True}}}, r"set reward\.scorers\.a\.kwargs\.reward"),
        ({"scorers": {"a": {"path": PATH, "kwargs": {"reward": "txet"}, "required": True}}}, "txet, and .* has text"),
    ],
)
def test_mistakes_in_the_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        with_rewards(OWN, settings)


def data_set(folder, suffix, *rows):
    """Each row is what the user's message says, the `ground_truth`, and the `raw_prompt`."""
    records = [
        {
            "prompt": [{"role": "system", "content": "Describe."}, {"role": "user", "content": said}],
            "reward_model": {"ground_truth": truth},
            "extra_info": {"raw_prompt": raw},
        }
        for said, truth, raw in rows
    ]
    file = folder / f"data{suffix}"
    if suffix == ".parquet":
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(records), file)
    else:
        file.write_text(json.dumps(records) if suffix == ".json" else "\n".join(map(json.dumps, records)))
    return file


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".json"])
def test_a_reward_that_reads_the_prompt_is_not_given_an_ocr_target_in_its_place(tmp_path, suffix):
    def start(spec, *rows):
        data = {"train_files": "missing.parquet", "val_files": [str(data_set(tmp_path, suffix, *rows))]}
        return with_rewards(replace(OWN, serve={"rewards": {"text": spec}}), CUSTOM, data)

    fox, sign = ("a fox", "a fox", None), ("a sign that says OPEN", "OPEN", None)
    for spec in "pickscore", {"spec": "clip:a/model"}, "ocr.py:score":
        with pytest.raises(ConfigError, match=r"wrong prompt: row 2 .* 'OPEN'.*raw_prompt"):
            start(spec, fox, sign)
    assert start("ocr", fox, sign).rewards
    assert start("pickscore", fox, ("Picture 1: <image>add a hat", "add a hat", None), (*sign[:2], sign[0])).rewards
