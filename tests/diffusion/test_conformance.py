"""What every family must do, through the engine, against diffusers and PEFT.

`pytest -s` prints the largest differences, which docs/reference/models.md quotes.
"""

import contextlib
import itertools
from collections import defaultdict

import diffusers
import pytest
import torch
from peft import get_peft_model_state_dict
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import InvalidRequestError
from rlserve.lora.formats import read_adapter
from rlserve.training.score import score
from tests import loading, toys
from tests.diffusion.parity import gap
from tests.diffusion.zoo import (
    CASES,
    DDIM,
    DEVICES,
    FAMILIES,
    MORE_FAMILIES,
    PROMPTED,
    PROMPTS,
    SAMPLERS,
    STEPS,
    SpreadZoo,
    Zoo,
    adapt,
    adapt_denoisers,
    levels,
    load,
    options,
    other,
    parts,
    reference,
    token_ids,
    trained,
)
from tests.local import Local
from tests.toys.case import Case, picture

EVERY_FAMILY = [*FAMILIES, *MORE_FAMILIES]
SPLITS = [pytest.param(split, marks=[pytest.mark.slow, pytest.mark.not_in_ci]) for split in ("weights", "sequence")]
EARLY_AND_LATE = {"steps": 4, "window": [[0], [2]], "images": False}  # a window for each prompt


@pytest.fixture(scope="module", params=["one_rank", *SPLITS])
def zoo(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("toys")
    with contextlib.closing(Zoo(root) if request.param == "one_rank" else SpreadZoo(root, request.param)) as zoo:
        yield zoo


@pytest.fixture(scope="module")
def note(zoo):
    largest = defaultdict(float)

    def note(value, *key):
        largest[key] = max(largest[key], value)
        return value

    yield note
    print("", *(f"{' '.join(key)}: {value:.2g}" for key, value in sorted(largest.items())), sep="\n")


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def train(model, local, kind):
    """Three optimiser steps on fresh rollouts."""
    optimiser = torch.optim.Adam(trained(model), lr=1e-2)
    for step in range(3):
        batch = local.rollout(PROMPTS, lora=model, seed=step, window=[0], images=False, **options(kind, False, steps=2))
        # In torch 2.11, cuDNN's attention gives NaN gradients on the toy FLUX in bf16.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            log_prob = score(model, batch, 0).log_prob
        (log_prob[0] - log_prob[1]).backward()
        optimiser.step()
        optimiser.zero_grad()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*EVERY_FAMILY, "chroma"])
def test_images_are_the_pipelines(zoo, note, kind, device):
    local, pipe = zoo.engine(kind, device), load(zoo.folder(kind), device=device)
    cases = [options(kind, width=other(kind, "width")), options(kind, guided=False)]
    base = [reference(pipe, PROMPTS, 5, kind=kind, **case) for case in cases]
    model = adapt(pipe)
    adapted = [reference(pipe, PROMPTS, 5, kind=kind, **case) for case in cases]
    assert levels(base[0], adapted[0]) > 4
    if kind != "unet":
        assert levels(adapted[1][:1], reference(pipe, PROMPTS[:1], 5, kind=kind, **options(kind))) > 4
        assert levels(adapted[0][:1], reference(pipe, ["a dog"], 5, kind=kind, **cases[0])) > 4
    for lora, expected in ((None, base), (model, adapted)):
        for case, images in zip(cases, expected, strict=True):
            assert note(levels(local.images(PROMPTS, lora=lora, seed=5, **case), images), kind, device, "image") <= 1


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_bf16_images_round_where_the_pipeline_does(zoo, note, kind, device):
    pipe = load(zoo.folder(kind), torch.bfloat16, device)
    model, case = adapt(pipe), options(kind, height=other(kind, "height"))
    images = zoo.engine(kind, device, dtype="bfloat16", deterministic=True).images(PROMPTS, lora=model, seed=5, **case)
    if kind == "unet":  # this pipeline can't turn bf16 into an image by itself
        pipe.unet.register_to_config(sample_size=(24, 16))
        generators = (torch.Generator().manual_seed(seed) for seed in (5, 6))
        pixels = torch.cat([pipe(1, generator, STEPS, "pt").images for generator in generators])
        expected = (pixels.float().cpu() * 255).round()
    else:
        expected = reference(pipe, PROMPTS, 5, kind=kind, **case)
    assert note(levels(images, expected), kind, device, "bf16 image") <= 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_a_batch_of_mixed_adapters_and_prompts(zoo, kind):
    local, case = zoo.engine(kind), options(kind)
    pipes = [toys.pipeline(kind) for _ in range(3)]
    loras = [
        None,
        adapt(pipes[1], seed=1),
        adapt(pipes[2], seed=2, rank=2, alpha=1, targets="all-linear"),
    ]
    before = local.engine.counts["forward_passes"]
    with local.together():
        futures = [local.submit(ImageRequest, PROMPTS, lora, seed=3, **case) for lora in loras]
    for future, pipe in zip(futures, pipes, strict=True):
        assert levels(future.result(60).pixels, reference(pipe, PROMPTS, 3, kind=kind, **case)) <= 1
    steps = STEPS + (kind == "sd15")  # PNDM runs its second step twice
    assert local.engine.counts["forward_passes"] - before == steps * (1 if local.family.mixes_adapters else 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_a_rollout_without_noise_is_the_pipelines_image(zoo, kind):
    """The trainer and the service share `predict` and the schedule, so this is what ties both to diffusers."""
    pipe, case = toys.pipeline(kind), options(kind, width=other(kind, "width"))
    if kind in DDIM:
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, clip_sample=kind == "unet")
    elif "flow_shift" in pipe.scheduler.config:  # UniPC: at the first order and without its corrector, it is Euler
        euler = {"solver_order": 1, "disable_corrector": list(range(STEPS))}
        pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, **euler)
    model = adapt(pipe)
    expected = reference(pipe, PROMPTS, 8, kind=kind, **case)
    for sampler in SAMPLERS[kind]:
        batch = zoo.engine(kind).rollout(PROMPTS, lora=model, seeds=[8, 9], sampler=sampler, window=[], **case)
        assert levels(batch.pixels, expected) <= 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", EVERY_FAMILY)
@pytest.mark.slow
def test_log_probs_agree_at_any_batch_size(zoo, note, kind, device):
    local = zoo.engine(kind, device)
    model = adapt(toys.pipeline(kind), device)
    for sampler, guided in itertools.product(SAMPLERS[kind], (True, False)):
        case = options(kind, guided, sampler=sampler, **EARLY_AND_LATE)
        batch = local.rollout(PROMPTS, lora=model, n=4, seed=1, **case)
        for size in (1, 8):
            assert note(gap(model, batch, size), kind, device, sampler) <= 1e-5
    with contextlib.ExitStack() as disabled, torch.no_grad():
        for part in parts(model):
            disabled.enter_context(part.disable_adapter())
        assert (score(model, batch, 0).log_prob.cpu() - batch.log_probs[:, 0]).abs().max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_deterministic_log_probs_are_exact_after_training(zoo, kind, dtype, device):
    local = zoo.engine(kind, device, dtype=dtype, deterministic=True)
    load_model = loading.load_denoiser if len(local.family.denoisers) == 1 else loading.load_denoisers
    model = adapt_denoisers(load_model(str(zoo.folder(kind)), getattr(torch, dtype)), device, alpha=6)
    untrained = [p.detach().clone() for p in trained(model)]
    train(model, local, kind)
    assert {p.dtype for p in trained(model)} == {torch.float32}
    for sampler, guided in [*((sampler, True) for sampler in SAMPLERS[kind]), (None, False)]:
        batch = local.rollout(PROMPTS, lora=model, seed=7, **options(kind, guided, sampler=sampler, **EARLY_AND_LATE))
        assert gap(model, batch) == 0
    for parameter, before in zip(trained(model), untrained, strict=True):
        parameter.data.copy_(before)
    assert gap(model, batch) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "part"), [("unet", "unet"), ("qwen", "transformer")])
def test_exact_wherever_the_trainers_weights_lie(zoo, kind, part):
    """diffusers leaves weights at their odd addresses in the file, where the CPU rounds differently."""
    aligned = loading.load_denoiser(str(zoo.folder(kind)), torch.float32)
    mapped = type(aligned).from_pretrained(zoo.folder(kind) / part)
    mapped.enable_gradient_checkpointing()
    models = [toys.add_lora(each) for each in (aligned, mapped)]
    batch = zoo.engine(kind, deterministic=True).rollout(PROMPTS, lora=models[0], n=2, seed=0, **options(kind))
    for model in models:
        assert gap(model, batch) == 0
        score(model, batch, 0).log_prob.sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters() if p.requires_grad] for model in models))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "autocast"),
    [
        *((kind, None) for kind in FAMILIES),
        *(pytest.param(*each.values, None, marks=each.marks) for each in MORE_FAMILIES),
        ("sd3", "bfloat16"),
        ("sdxl", "bfloat16"),
    ],
)
def test_exact_with_an_adapter_on_every_linear_layer(zoo, kind, autocast):
    local = zoo.engine(kind, deterministic=True, **({"autocast": autocast} if autocast else {}))
    model = adapt(toys.pipeline(kind), alpha=3, targets="all-linear")
    assert gap(model, local.rollout(PROMPTS, lora=model, seed=7, window=[0, 1], images=False, **options(kind))) == 0


@pytest.mark.parametrize("kind", [each for each in MORE_FAMILIES if "input_images" in CASES[each.id].options])
def test_one_batch_holds_one_prompt_on_two_images(zoo, kind):
    local, pipe, case = zoo.engine(kind), toys.pipeline(kind), options(kind)
    [first] = case.pop("input_images")
    both = [first, [picture(99, image.height, image.width) for image in first]]
    before = local.engine.counts["forward_passes"]
    made = local.images([PROMPTS[0]] * 2, input_images=both, seeds=[6, 6], **case)
    assert local.engine.counts["forward_passes"] - before == STEPS
    for one, images in zip(made, both, strict=True):
        assert levels(one, reference(pipe, PROMPTS[:1], 6, kind=kind, input_images=[images], **case)[0]) <= 1
    assert levels(*made) > 4
    model = adapt(pipe)
    same_seeds = {"seeds": [6, 7, 6, 7], "same_noise": True, "window": [1], "images": False}
    batch = local.rollout([PROMPTS[0]] * 2, input_images=both, lora=model, **same_seeds, **case)
    assert gap(model, batch) <= 1e-5 and not torch.equal(batch.latents[0], batch.latents[2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_a_seed_means_one_sample(zoo, kind):
    local, exact = zoo.engine(kind), zoo.engine(kind, deterministic=True)
    case = options(kind, images=False, lora=adapt(toys.pipeline(kind)))
    eight = local.rollout(PROMPTS[0], n=8, seed=11, **case)
    assert torch.pdist(eight.final_latents.flatten(1)).min() > 1

    def among_others(engine):
        with engine.together():
            engine.submit(RolloutRequest, PROMPTS[1], seed=1, **case | {"steps": 2, "lora": None})
            return engine.submit(RolloutRequest, PROMPTS[0], seeds=eight.seeds[4:6], **case)

    alone = exact.rollout(PROMPTS[0], seeds=eight.seeds[5:6], **case)
    for again in (eight[5], among_others(local).result(60)[1]):
        torch.testing.assert_close(again.final_latents, alone.final_latents, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(again.log_probs, alone.log_probs, atol=1e-5, rtol=0)
    with Local(zoo.folder(kind), deterministic=True) as another:
        again = among_others(another).result(60)[1]
    assert torch.equal(again.final_latents, alone.final_latents) and torch.equal(again.log_probs, alone.log_probs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*PROMPTED, *MORE_FAMILIES])
def test_token_ids_make_the_texts_image(zoo, kind):
    pipe, case, local = toys.pipeline(kind), options(kind), zoo.engine(kind)
    if kind in CASES and CASES[kind].token_ids is None:
        with pytest.raises(InvalidRequestError, match="token ids"):
            local.images([[1, 2, 3]], **case)
        return
    prompts = [*PROMPTS, "far too long, " * 8]
    ids = [token_ids(kind, pipe, prompt) for prompt in prompts]
    negative = {}
    if local.engine.profile.negatives:
        case["negative_prompt"] = "blurred"
        negative["negative_prompt"] = token_ids(kind, pipe, "blurred")
    images = local.images(ids, seed=2, **case | negative)
    assert levels(images, reference(pipe, prompts, 2, kind=kind, **case)) <= 1
    if "input_images" in case:  # the text may be encoded with them
        return
    for prompt, given in zip(prompts, ids, strict=True):
        expected = local.family.encode(prompt, 48)
        torch.testing.assert_close(local.family.encode(given, 48), expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*PROMPTED, *MORE_FAMILIES])
def test_a_text_encoder_adapter_changes_under_a_warm_cache(zoo, kind):
    local, case = zoo.engine(kind), options(kind)
    seen = [local.images(PROMPTS[:1], seed=4, **case)]
    for seed in (1, 2):
        pipe = toys.pipeline(kind)
        layers = CASES.get(kind, Case).text_layers
        wrapped = toys.add_lora(pipe.text_encoder, targets=layers, seed=seed, alpha=64)
        state = get_peft_model_state_dict(wrapped)
        state = {key.replace("base_model.model.", "text_encoder."): value for key, value in state.items()}
        adapter = read_adapter(state, config={"r": 4, "lora_alpha": 64}, table=local.manager.table)
        seen.append(local.images(PROMPTS[:1], lora=adapter, seed=4, **case))
        assert levels(seen[-1], reference(pipe, PROMPTS[:1], 4, kind=kind, **case)) <= 1
        assert levels(seen[-1], seen[-2]) > 4
    assert levels(local.images(PROMPTS[:1], seed=4, **case), seen[0]) == 0
