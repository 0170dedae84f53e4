"""verl-omni's reward calls and reward settings, without a cluster."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from rlserve.errors import ConfigError, DeadlineError, InvalidRequestError
from rlserve.integrations.verl.job import with_rewards
from rlserve.integrations.verl.replies import VerlOutput
from rlserve.integrations.verl.reward import compute_score
from rlserve.integrations.verl.server import GROUP, Server
from tests.verl.jobs import PARAMS, job, whole_config, without_a_model
from tests.verl.scoring import serve_reward

PATH = "pkg://rlserve.integrations.verl.reward"
CUSTOM = {"custom_reward_function": {"path": PATH, "reward_kwargs": {"reward": "text"}}}
OWN = replace(job(), serve={"rewards": {"text": "ocr"}})
ATTACHED = job(attach="lab")
GROUPED = CUSTOM | {"reward_manager": {"module": {"path": PATH}}}


def checked(settings, *args, **kwargs):
    return with_rewards(settings, whole_config(*args, **kwargs))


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


def test_a_group_that_lacks_a_sample_is_never_scored_and_fails_by_name(monkeypatch):
    def score(group, place):
        image, row = torch.full((3, 4, 4), place, dtype=torch.uint8), {GROUP: (group, 3, place)}
        return compute_score(reward="wins", solution_image=image, ground_truth="a fox", extra_info=row)

    async def scenario():
        samples = [("whole", 2), ("part", 0), ("whole", 0), ("part", 2), ("whole", 1)]
        return await asyncio.gather(*(score(*each) for each in samples), return_exceptions=True)

    calls = serve_reward(monkeypatch, timeout=0.2)
    found = asyncio.run(scenario())
    assert found[::2] == [2, 0, 1] and [call[1][:, 0, 0, 0].tolist() for call in calls] == [[0, 1, 2]]
    assert all(
        isinstance(each, DeadlineError) and "whole group for the reward wins" in str(each) for each in found[1::2]
    )


def test_a_group_reward_is_refused_where_it_cannot_get_whole_groups():
    def start(*args, validation_reward="", **kwargs):
        rewards = {"text": {"spec": "ocr", "per_group": True}, "single": "ocr"}
        settings = replace(job(validation_reward=validation_reward), serve={"rewards": rewards}, sleeps=False)
        return checked(settings, *args, **kwargs)

    assert start(GROUPED).rewards == start(GROUPED, test_freq=5, validation_reward="single").rewards == ("text",)
    assert start(GROUPED | {"num_workers": 2}, n=128).rewards
    for reward, changes, message in [
        (CUSTOM, {}, r"reward_manager\.module\.path"),
        (GROUPED, {"n": 1}, r"rollout\.n of 2"),
        (GROUPED, {"n": 128}, r"num_workers: a step has 1024"),
        (GROUPED, {"test_freq": 5}, "validation_reward"),
        (GROUPED, {"val_before_train": True}, "validation_reward"),
        (GROUPED | {"reward_model": {"enable": True}}, {}, "enable_resource_pool"),
        (GROUPED | {"models": {"pick": {}}}, {}, r"Remove reward\.models"),
    ]:
        with pytest.raises(ConfigError, match=f"the reward text has per_group.*{message}"):
            start(reward, **changes)
    with pytest.raises(ConfigError, match="validation_reward must score single samples"):
        start(GROUPED, validation_reward="text")
    with pytest.raises(ConfigError, match="scores with absent"):
        start(GROUPED, validation_reward="absent")


def test_an_edit_job_that_scores_after_sampling_is_refused_at_start_up():
    with pytest.raises(ConfigError, match=r"input image.*enable_resource_pool"):
        checked(job("qwen-edit-plus", attach="lab"), CUSTOM | {"reward_model": {"enable": True}})


def test_scoring_while_the_service_sleeps_is_refused_at_start_up():
    colocated = CUSTOM | {"reward_model": {"enable": True}}
    with pytest.raises(ConfigError, match=r"asleep.*enable_resource_pool"):
        checked(OWN, colocated)
    with pytest.raises(ConfigError, match=r"reward\.models.*asleep"):
        checked(OWN, CUSTOM | {"models": {"pick": {}}, "reward_model": {"enable_resource_pool": True}})
    for awake in (ATTACHED, replace(OWN, sleeps=False), replace(OWN, own_gpus=1)):
        assert checked(awake, colocated).rewards == ("text",)
    assert checked(OWN, CUSTOM | {"reward_model": {"enable": True, "enable_resource_pool": True}}).rewards
    assert checked(OWN, colocated | {"custom_reward_function": {"path": "reward.py"}}) == OWN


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
        checked(OWN, settings)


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
        return checked(replace(OWN, serve={"rewards": {"text": spec}}), CUSTOM, data)

    fox, sign = ("a fox", "a fox", None), ("a sign that says OPEN", "OPEN", None)
    for spec in "pickscore", {"spec": "clip:a/model"}, "ocr.py:score":
        with pytest.raises(ConfigError, match=r"wrong prompt: row 2 .* 'OPEN'.*raw_prompt"):
            start(spec, fox, sign)
    assert start("ocr", fox, sign).rewards
    assert start("pickscore", fox, ("Picture 1: <image>add a hat", "add a hat", None), (*sign[:2], sign[0])).rewards
