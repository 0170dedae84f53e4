"""A trainer's use of Qwen-Image 2.1's prefix cache, against the diffusers transformer without one."""

import copy
from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from rlserve.diffusion.families.qwen_image_21 import QwenImage21
from rlserve.diffusion.settings import Settings
from rlserve.errors import ConfigError
from tests import toys
from tests.toys.flux2 import qwen21_transformer

SETTINGS = Settings("", 32, 64, 4, true_cfg_scale=2.0, constants={"patch": 16, "channels": 8, "cache": True})
PROMPT_OF = [0, 1, 0]
TIMESTEPS = torch.tensor([900.0, 500.0, 100.0])


def inputs():
    """Latents, and two prompts of different lengths on images of one size."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))

    def text(name, length):
        slots = torch.isin(torch.arange(length), torch.tensor([1, 2]))
        return {f"{name}prompt_embeds": draw(length, 32), f"{name}vision_slots": slots}

    prompts = [text("", n) | text("negative_", 4) | {"image_latents_0": draw(8, 4, 2)} for n in (5, 9)]
    return draw(3, 8, 8), prompts


def adapted(targets="all-linear"):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return toys.add_lora(qwen21_transformer(), targets=targets, alpha=2)


def cached(model):
    latents, prompts = inputs()
    prefilled = [QwenImage21.prefill(model, each, SETTINGS) for each in prompts]
    return QwenImage21.predict(model, latents, TIMESTEPS, [prefilled[p] for p in PROMPT_OF], SETTINGS)


def uncached(model):
    latents, prompts = inputs()

    def one(row, name):
        prompt = prompts[PROMPT_OF[row]]
        return model(
            hidden_states=torch.cat([prompt["image_latents_0"].flatten(1).T, latents[row]])[None],
            encoder_hidden_states=prompt[f"{name}prompt_embeds"][None],
            timestep=TIMESTEPS[row : row + 1] / 1000,
            img_shapes=[[(1, 4, 2), (1, 2, 4)]],
            img_mask=torch.cat([prompt[f"{name}vision_slots"], torch.ones(2, dtype=torch.bool)])[None],
        ).sample[0, -8:]

    return torch.stack([2 * one(row, "") - one(row, "negative_") for row in range(3)])


def results(predict, model):
    """The prediction, and the gradients of a loss on it."""
    model.zero_grad()
    prediction = predict(model)
    prediction.square().mean().backward()
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    return [prediction.detach(), *(each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients)]


def assert_agree(actual, expected):
    assert all(each.abs().max() > 0 for each in expected)
    for first, second in zip(actual, expected, strict=True):
        assert (first - second).abs().max() <= 1e-4 * second.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["in_layer"], ["proj_out"]], ids=["all", "prefix", "output"])
def test_predictions_and_gradients_are_the_uncached_models(targets, checkpointing):
    """`in_layer` reads only the text, so all its gradient comes through the cache. `proj_out` gets none that way."""
    model = adapted(targets)
    expected = results(uncached, model)
    if checkpointing:
        model.enable_gradient_checkpointing()
    assert_agree(results(cached, model), expected)


def test_reentrant_checkpointing_is_refused():
    model = adapted()
    model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=True))
    with pytest.raises(ConfigError, match="use_reentrant=False"):
        cached(model)


def sharded(model):
    for block in model.transformer_blocks:
        fully_shard(block)
    return fully_shard(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [DistributedDataParallel, partial(DistributedDataParallel, find_unused_parameters=True), sharded],
    ids=["ddp", "ddp-unused", "fsdp2"],
)
def test_a_wrapped_model_takes_several_calls_before_one_backward_pass(wrap, monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(distributed.destroy_process_group)
    model = adapted()
    expected = results(uncached, copy.deepcopy(model))
    wrapped = wrap(model)
    for _ in range(2):  # DDP reports an unfinished reduction only at the next call
        assert_agree(results(cached, wrapped), expected)
