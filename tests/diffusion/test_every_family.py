"""Rules that hold for every family and every sampling setting. A new one of either joins these tests, or fails them."""

import functools
import itertools
from unittest import mock

import diffusers
import pytest
import torch

from rlserve.config import Draft, parse
from rlserve.diffusion.families import BUILT_IN
from rlserve.diffusion.loading.checkpoint import Checkpoint
from rlserve.diffusion.plan import make_plan, with_defaults
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.settings import ImageOptions, RolloutOptions, Settings
from rlserve.errors import ConfigError, InvalidRequestError
from tests import toys
from tests.diffusion.zoo import (
    CASES,
    FAMILIES,
    MORE_FAMILIES,
    PROMPTED,
    PROMPTS,
    SAMPLERS,
    levels,
    options,
    other,
    reference,
    token_ids,
)
from tests.local import Local
from tests.toys.case import picture
from tests.toys.published import PUBLISHED, build

pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")  # diffusers' use of NumPy


def checkpoints(decoded=False):
    """Each published checkpoint of each pipeline in the registry. Decoding at a real size is slow."""
    for name in BUILT_IN:
        for i, published in enumerate(PUBLISHED.get(name, [])):
            case = CASES.get(published.kind)
            marks = [pytest.mark.slow, pytest.mark.extras] if case and case.extras else [pytest.mark.slow] * decoded
            marks += [pytest.mark.not_in_ci] * (decoded and not published.in_ci)
            yield pytest.param(name, published, marks=marks, id=f"{name}-{i}")


def test_every_pipeline_with_a_family_has_a_toy():
    assert PUBLISHED.keys() == BUILT_IN.keys()
    assert {each.kind for rows in PUBLISHED.values() for each in rows} <= {*FAMILIES, *CASES}


# Schedules


class TimestepsSet(Exception):
    pass


def pipelines_scheduler(pipe, kind, **case):
    """The pipeline's scheduler, from a call that ends once it has set the timesteps."""
    set_timesteps = pipe.scheduler.set_timesteps

    @functools.wraps(set_timesteps)
    def set_and_stop(*arguments, **named):
        set_timesteps(*arguments, **named)
        raise TimestepsSet

    with mock.patch.object(pipe.scheduler, "set_timesteps", set_and_stop), pytest.raises(TimestepsSet):
        reference(pipe, PROMPTS[:1], 0, kind=kind, **case)
    return pipe.scheduler


def plan_of(local, prompts, **case):
    return make_plan(parse(RolloutRequest, {"prompts": prompts, **case}), local.engine.profile, local.config)


def rollouts_schedule(local, **case):
    sampling = plan_of(local, PROMPTS[:1], **case).sampling
    return local.engine.executor._schedule(Settings(**vars(sampling), constants=local.engine.profile.constants))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "published"), [*checkpoints()])
def test_a_rollouts_schedule_is_the_pipelines(name, published, tmp_path):
    pipe, kind = build(name, published), published.kind
    pipe.save_pretrained(tmp_path)
    own = pipe.scheduler
    with Local(tmp_path) as local:
        profile = local.engine.profile
        # FLUX.2 has another formula above 4,300 tokens, which the last size has.
        sizes = [(4, 64, 64), (10, profile.defaults["height"], profile.defaults["width"]), (50, 1088, 1920)]
        shifts = [None, 1.0, 5.0] if "flow_shift" in profile.defaults else [None]
        for (steps, height, width), shift in itertools.product(sizes, shifts):
            case = options(kind, False, steps=steps, height=height, width=width)
            if "input_images" in case:
                case["input_images"] = [[picture(0, 64, 64)]]
            key = "flow_shift" if "flow_shift" in own.config else "shift"
            pipe.scheduler = type(own).from_config(own.config, **{key: shift} if shift else {})
            expected, schedule = (
                pipelines_scheduler(pipe, kind, **case),
                rollouts_schedule(local, flow_shift=shift, **case),
            )
            assert schedule.timesteps == list(dict.fromkeys(expected.timesteps.tolist()))  # PNDM repeats one
            if profile.schedule == "flow":
                assert schedule.sigmas == expected.sigmas.tolist()
            else:
                assert schedule.alphas == expected.alphas_cumprod[schedule.timesteps].tolist()


@pytest.mark.parametrize("solver", ["UniPCMultistep", "DPMSolverMultistep", "DEISMultistep"])
def test_wan_rolls_out_on_the_sigmas_of_its_own_solver(solver, tmp_path):
    pipe, case = toys.pipeline("wan"), options("wan", False, steps=4)
    pipe.scheduler = getattr(diffusers, f"{solver}Scheduler").from_config(pipe.scheduler.config)
    pipe.save_pretrained(tmp_path)
    with Local(tmp_path) as local:
        batch = local.rollout(PROMPTS[:1], flow_shift=5.0, images=False, **case)
    pipe.scheduler.register_to_config(flow_shift=5.0)
    expected = pipelines_scheduler(pipe, "wan", **case)
    assert batch.sigmas.tolist() == [*expected.sigmas[:-1].tolist(), 0]
    assert batch.sigmas.tolist() == pytest.approx([1, 0.938, 0.834, 0.626, 0], abs=2e-3)
    assert batch.schedule.timesteps == expected.timesteps.tolist()


# Real sizes


@pytest.mark.parametrize(("name", "published"), [*checkpoints(decoded=True)])
def test_at_the_default_size_and_from_a_phones_photo_the_image_is_the_pipelines(name, published, tmp_path):
    pipe, kind = build(name, published), published.kind
    pipe.save_pretrained(tmp_path)
    small = options(kind, False)
    case = {key: small[key] for key in small.keys() & {"guidance_scale", "frames"}} | {"steps": 2}
    if "input_images" in small:
        case["input_images"] = [[picture(0, 40, 60).resize((6000, 4000))]]
    with Local(tmp_path) as local:
        images = local.images(PROMPTS[:1], seed=0, **case)
    if kind == "unet":
        case |= {"height": 32, "width": 32}
    expected = reference(pipe, PROMPTS[:1], 0, kind=None if kind == "kontext" else kind, **case)
    assert levels(images, expected) <= 1
    assert expected.float().std(dim=(-2, -1)).mean() > 4  # or a wrong latent might not show
    assert kind == "unet" or min(images.shape[-2:]) >= 480


# Settings

# What else a request needs before a setting can matter.
NEEDS = {
    "draft": {"window": [0], "steps": 5},
    "integer_timesteps": {"sigmas": (0.9009, 0.5009, 0.2009)},
    "vae_use_tiling": {"height": 32, "width": 320, "images": True, "n": 1, "steps": 2},
}
ROLLOUT = {"n": 2, "seed": 0, "window": [1], "noise_level": 0.3, "images": False}


def difference(first, second):
    if first.final_latents.shape != second.final_latents.shape:
        return torch.inf
    pixels = 0 if first.pixels is None else levels(first.pixels, second.pixels)
    return max(pixels, (first.final_latents - second.final_latents).abs().max().item())


def lacks(profile, name):
    if name in ImageOptions.model_fields:
        return name not in profile.defaults
    return name in ("sampler", "sigmas", "integer_timesteps") and profile.schedule != "flow"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*FAMILIES, *MORE_FAMILIES])
def test_every_setting_changes_the_result_or_is_refused(zoo, kind):
    local, case = zoo.engine(kind), options(kind, prompts=PROMPTS[1], **ROLLOUT)
    usual = local.rollout(**case)
    for name in RolloutOptions.model_fields:
        if (value := other(kind, name)) is None:  # the toy's case says why
            continue
        if lacks(local.engine.profile, name) or (name == "input_size" and "input_images" not in case):
            with pytest.raises(InvalidRequestError, match=name):
                local.rollout(**case | {name: value})
            continue
        before = local.rollout(**case | NEEDS[name]) if name in NEEDS else usual
        batch = local.rollout(**case | NEEDS.get(name, {}) | {name: value})
        assert getattr(batch.settings, name) == value
        assert difference(batch, before) > (1e-5 if name == "integer_timesteps" else 1e-3), name
        assert batch.settings.sigmas is None or batch.settings.flow_shift is None
    if kind != "unet" and local.engine.profile.negatives:
        assert difference(local.rollout(**case | {"negative_prompt": "red"}), usual) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*FAMILIES, *MORE_FAMILIES])
def test_a_draft_keeps_the_recorded_steps_and_drops_guidance_or_refuses_to(zoo, kind, monkeypatch):
    local, case = zoo.engine(kind), options(kind, prompts=PROMPTS[1], **ROLLOUT | {"n": 1, "steps": 4, "window": [0]})
    for sampler in SAMPLERS[kind]:
        full, draft = (local.rollout(**case, sampler=sampler, draft=each) for each in (False, True))
        assert torch.equal(draft.states, full.states) and torch.equal(draft.log_probs, full.log_probs)

    monkeypatch.setattr(local, "config", local.config.model_copy(update={"draft": Draft(guided_steps=0)}))
    if "negative_prompt_embeds" not in full.conditioning[0]:
        with pytest.raises(ConfigError, match="no unconditional pass"):
            with_defaults(local.engine.profile, local.config)
        return
    with_defaults(local.engine.profile, local.config)
    unguided = local.rollout(**case, sampler=sampler, draft=True)
    assert torch.equal(unguided.states, full.states) and difference(unguided, draft) > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*PROMPTED, *MORE_FAMILIES])
def test_each_half_of_guidance_works_alone_or_is_refused(zoo, kind):
    local, pipe = zoo.engine(kind), toys.pipeline(kind)
    profile = local.engine.profile
    scales = [name for name in profile.defaults if "_scale" in name]
    case = {key: value for key, value in options(kind, steps=2).items() if key not in (*scales, "negative_prompt")}

    def sample(**guidance):
        return local.rollout(PROMPTS[:1], **ROLLOUT | case | {"n": 1, "window": [0]} | guidance)

    usual = sample()
    recorded = {name: getattr(usual.settings, name) for name in scales}
    assert difference(sample(**recorded), usual) == 0  # so the batch has the scales that were used
    for name in scales:
        assert difference(sample(**{name: 2.25}), usual) > 1e-3, name
    if not profile.negatives or profile.defaults.get("true_cfg_scale") == 1:
        with pytest.raises(InvalidRequestError, match=r"negative[ _]prompt"):
            sample(negative_prompt="red")
    else:
        assert difference(sample(negative_prompt="red"), usual) > 1e-3
    if "true_cfg_scale" in scales:
        assert recorded["true_cfg_scale"] == 1
        assert difference(sample(true_cfg_scale=1, negative_prompt="red"), usual) == 0
        for given, meant in (({}, {}), ({"true_cfg_scale": 4.0}, {"true_cfg_scale": 4.0, "negative_prompt": ""})):
            expected = reference(pipe, PROMPTS[:1], 0, kind=kind, **case | meant)
            assert levels(local.images(PROMPTS[:1], seed=0, **case | given), expected) <= 1


def test_a_services_default_scale_guides_without_a_negative_prompt(zoo):
    case = options("qwen", guided=False)
    with Local(zoo.folder("qwen"), defaults={"true_cfg_scale": 4.0}) as local:
        images = local.images(PROMPTS[:1], seed=0, **case)
    guided = case | {"true_cfg_scale": 4.0, "negative_prompt": ""}
    assert levels(images, reference(toys.pipeline("qwen"), PROMPTS[:1], 0, **guided)) <= 1


# Prompts that are cut


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*PROMPTED, "chroma", *MORE_FAMILIES])
def test_a_batch_says_which_prompts_were_cut(zoo, kind):
    local, case = zoo.engine(kind), options(kind, guided=False, steps=2)
    edits = kind.startswith("qwen-edit")  # these cut only when asked, and the images come first
    case |= {"max_sequence_length": 48} if edits else {}
    prompts = ["a", *("far too long, " * 40 + end for end in ("a cat", "two ships"))]
    batch = local.submit(ImageRequest, prompts, seeds=[0] * 3, **case).result(120)
    pipe = local.family.pipeline
    if edits:  # their pipelines never cut
        made = batch.pixels[1:]
    else:
        made = [reference(toys.pipeline(kind), [prompt], 0, kind=kind, **case) for prompt in prompts[1:]]
    cut = levels(*made) == 0
    assert batch.truncated == [False, cut, cut] and cut != kind.startswith("qwen21")

    if not cut or kind == "chroma" or (kind in CASES and CASES[kind].token_ids is None):
        return
    # From the tokenizers alone, as a job counts at its start: the first token too many is the one that counts.
    family, plan = Checkpoint(str(zoo.folder(kind))).without_weights(), plan_of(local, ["a"], **case)
    sizes = [image.size for image in plan.samples[0].group.inputs.images]
    limit = (plan.sampling.max_sequence_length or 77) + getattr(pipe, "prompt_template_encode_start_idx", 0)
    for text in ("x" * length for length in range(max(1, limit - 100), limit + 1)):
        ids = token_ids(kind, pipe, text)
        expected = len(ids["t5"] if isinstance(ids, dict) else ids) > limit
        assert [family.truncates(prompt, plan.sampling, sizes) for prompt in (text, ids)] == [expected] * 2
    assert expected
