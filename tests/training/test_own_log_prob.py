"""`check_parity` on a trainer's own function: the guide's, with each of the mistakes that a port makes."""

import copy
from dataclasses import replace

import pytest
import torch

import rlserve
from rlserve.errors import InvalidRequestError
from tests import toys
from tests.checkout import ROOT, examples
from tests.diffusion import zoo
from tests.local import Local

OPTIONS = {"n": 2, "seed": 0, "steps": 4, "guidance_scale": 4.5, "height": 16, "width": 16, "max_sequence_length": 8}
PROMPTS = ["a fox", "two ships"]


@pytest.fixture(scope="module")
def pipeline():
    return toys.pipeline("sd3")


@pytest.fixture(scope="module")
def batch(client, pipeline):
    policy = client.publish("own", toys.add_lora(copy.deepcopy(pipeline.transformer)))
    return policy.rollout(PROMPTS, window=[0, 3], images=False, **OPTIONS)


@pytest.fixture
def guide(pipeline):
    names = {"model": toys.add_lora(copy.deepcopy(pipeline.transformer))}
    for example in examples(ROOT / "docs/guides/own-loop.md")[:2]:
        exec(example, names)
    return names


def check(guide, batch, change=lambda sample: {}, **options):
    def log_prob(part, j):
        sample = guide["as_sample"](part)
        return guide["step_log_prob"](sample | change(sample), j)

    return rlserve.check_parity(guide["model"], batch, log_prob=log_prob, **options)


def half_precision(sample):
    return {"prompt_embeds": sample["prompt_embeds"].bfloat16().float()}


def test_the_guides_function_agrees_at_the_first_and_the_last_step(guide, batch):
    report = check(guide, batch, batch_size=3)
    assert report and list(report.gaps) == [0, 3]


def test_other_embeddings_show_only_through_the_trainers_function(guide, batch):
    assert rlserve.check_parity(guide["model"], batch)
    report = check(guide, batch, half_precision, tolerance=1e-6)
    assert list(report.causes) == ["embeddings"] and "encoder_hidden_states" in str(report)
    assert not any(each._forward_hooks for each in guide["model"].modules())


def test_a_scheduler_whose_timesteps_were_never_set(guide, batch, pipeline):
    assert list(check(guide, batch, lambda _: {"sigmas": pipeline.scheduler.sigmas}).causes) == ["schedule"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause", "named"),
    [
        (lambda sample: {"pooled_prompt_embeds": sample["pooled_prompt_embeds"].flip(0)}, "embeddings", "pooled"),
        (lambda sample: {"timesteps": sample["timesteps"].floor()}, "schedule", "timestep"),
        (lambda sample: {"latents": sample["latents"].flip(1)}, "log_prob", "batch.latents[:, j]"),
    ],
    ids=["another prompt's", "rounded timesteps", "another step's latents"],
)
def test_other_inputs(guide, batch, change, cause, named):
    causes = check(guide, batch, change).causes
    assert list(causes) == [cause] and named in causes[cause]


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "cause"), [("NOISE_LEVEL", "schedule"), ("GUIDANCE", "log_prob")])
def test_other_settings(guide, batch, setting, cause):
    guide[setting] *= 1.1
    assert list(check(guide, batch).causes) == [cause]


@pytest.mark.slow
def test_other_weights_are_told_from_other_code(guide, batch):
    guide["model"].base_model.model.proj_out.weight.data *= 1.1
    assert list(check(guide, batch).causes) == ["base_weights"]
    assert list(check(guide, batch, half_precision).causes) == ["base_weights", "embeddings"]


@pytest.mark.slow
def test_a_gap_that_score_has_too_is_not_blamed_on_the_function(guide, batch):
    assert list(check(guide, replace(batch, log_probs=batch.log_probs + 1e-2)).causes) == ["model"]


@pytest.mark.slow
def test_autocast_inside_the_function(guide, batch):
    guide["step_log_prob"] = torch.autocast("cpu", torch.bfloat16)(guide["step_log_prob"])
    assert list(check(guide, batch).causes) == ["autocast"]


@pytest.mark.parametrize("result", [torch.zeros(()), torch.zeros(4, 1), (torch.zeros(4),)])
def test_a_result_of_another_shape_is_refused(guide, batch, result):
    with pytest.raises(InvalidRequestError, match=r"a tensor \[4\]"):
        rlserve.check_parity(guide["model"], batch, log_prob=lambda *_: result)


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.parametrize("kind", [*zoo.PROMPTED, *zoo.MORE_FAMILIES])
def test_every_family_tells_embeddings_from_a_schedule(kind, tmp_path):
    folder = toys.save(kind, tmp_path)
    model = zoo.adapt(zoo.load(folder))
    with Local(folder) as local:
        batch = local.rollout("a fox", lora=model, seed=0, images=False, **zoo.options(kind, window=[1]))

    def causes(other):
        report = rlserve.check_parity(model, batch, tolerance=1e-6, log_prob=lambda _, j: score(model, other, j)[0])
        return list(report.causes)

    score, [row] = rlserve.score, batch.conditioning
    assert causes(replace(batch, conditioning=[row | {"prompt_embeds": -row["prompt_embeds"]}])) == ["embeddings"]
    assert causes(replace(batch, settings=replace(batch.settings, noise_level=0.5))) == ["schedule"]
