"""What a batch carries for rewards and algorithms: metadata, extras, means, and another guidance."""

import numpy as np
import pytest
import torch

import rlserve
from rlserve.config import parse
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.errors import InvalidRequestError, NotFoundError
from tests import toys
from tests.diffusion.zoo import PROMPTS, denoiser, options
from tests.local import Local
from tests.service import QUICK

ROWS = [{"count": 1, "boxes": [[0, 1]]}, {}, {"count": 3}]


@pytest.fixture(scope="module")
def local(sd3):
    with Local(sd3, rewards={"red": "color:red"}) as local:
        yield local


@pytest.fixture(scope="module")
def batch(local):
    return local.rollout(["a", "b", "a"], n=2, seed=0, metadata=ROWS, means=True, **QUICK)


def test_metadata_and_extras_follow_their_samples(batch, tmp_path):
    tagged = batch.with_extras(seed=batch.seeds, pair=torch.stack([batch.positions] * 2, dim=1))
    tagged.save(tmp_path / "batch")
    shuffled = rlserve.Batch.concat(tagged[[5, 0, 3, 4]].split(1))
    for part in (*tagged.groups(), shuffled, tagged.to("cpu")[::-1], rlserve.Batch.load(tmp_path / "batch")[2:]):
        assert [part.metadata[p] for p in part.prompt_index] == [ROWS[p] for p in part.positions]
        assert torch.equal(part.extras["seed"], part.seeds) and torch.equal(part.extras["pair"][:, 1], part.positions)
        assert part.means.shape == part.latents.shape
    assert batch.extras == {}
    with pytest.raises(InvalidRequestError, match="extras"):
        rlserve.Batch.concat([batch, tagged])
    with pytest.raises(InvalidRequestError, match="advantage must be a tensor with 6 rows"):
        batch.with_extras(advantage=torch.zeros(3, 2))


def test_means_are_those_that_the_trainer_computes(batch):
    for j in range(2):
        expected = rlserve.score(toys.pipeline("sd3").transformer, batch, j).mean
        torch.testing.assert_close(batch.means[:, j], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ([{}], "1 entries for 2 prompts"),
        (["a", "b"], "is a dict, not a str"),
        ([{}, {"x": float("nan")}], "metadata.1: must be JSON"),
        ([{}, {"x": object()}], "must be JSON"),
        ([{}, {"x": "a" * 70_000}], "the limit for one prompt"),
    ],
)
def test_bad_metadata(local, metadata, message):
    with pytest.raises(InvalidRequestError, match=message):
        local.rollout(["a", "b"], metadata=metadata, **QUICK)


def test_metadata_is_copied_as_json():
    assert parse(RolloutRequest, {"metadata": {"box": np.arange(2), "at": (1,)}}).metadata == [
        {"box": [0, 1], "at": [1]}
    ]


def test_a_request_can_only_name_a_reward(local):
    with pytest.raises(NotFoundError, match="It has red"):
        local.rollout("a", rewards=["color:green"], **QUICK)


def test_each_groups_images_are_handed_on_and_need_not_be_kept(local):
    asked = {"prompts": ["a", "b"], "n": 3, "seed": 0, **QUICK}
    plan = make_plan(
        parse(RolloutRequest, asked | {"rewards": "red", "images": False}), local.engine.profile, local.config
    )
    groups = []
    assert local.engine.submit(plan[1:], (), lambda *group: groups.append(group)).result(60).images is None
    assert [indices for indices, _ in groups] == [[0, 1], [2, 3, 4]]
    difference = torch.cat([images for _, images in groups]).int() - local.rollout(**asked).images[1:]
    assert difference.abs().max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "scale"), [("sd3", 1), ("sd3", 2.5), ("zimage", 0), ("zimage", 1), ("flux", 1)])
def test_another_guidance_scores_as_a_rollout_at_that_guidance(kind, scale, tmp_path):
    with Local(toys.save(kind, tmp_path)) as local:
        case = options(kind, seed=0, window=[0], images=False, means=True)
        guided, other = (local.rollout(PROMPTS, **case | {"guidance_scale": each}) for each in (4, scale))
    scored = rlserve.score(denoiser(toys.pipeline(kind)), guided, 0, guidance_scale=scale)
    torch.testing.assert_close(scored.mean, other.means[:, 0], atol=1e-4, rtol=0)
    assert (scored.mean - guided.means[:, 0]).abs().max() > 1e-3


def test_guidance_needs_a_guided_batch(local):
    batch = local.rollout("a", guidance_scale=1, **QUICK)
    with pytest.raises(InvalidRequestError, match="sampled without guidance"):
        rlserve.score(toys.pipeline("sd3").transformer, batch, 0, guidance_scale=4)
