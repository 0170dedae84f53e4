"""Where a pipeline's weights lie: on the device, or in host memory until a hook fetches them for a forward pass.

The hooks only copy weights, on the caller's thread and stream, so results are the same with and without them.
The VAE is never offloaded, so the decoder's thread meets no hook.
"""

import inspect
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

from rlserve.devices import HOST
from rlserve.diffusion.loading.checkpoint import Checkpoint
from rlserve.diffusion.loading.quantised import move
from rlserve.errors import ConfigError
from rlserve.weights.keys import DENOISERS

_ENCODERS = ("text_encoder", "image_encoder")  # the prefixes of the encoders' names


def check_offload(checkpoint: Checkpoint, offload: Collection[str]) -> None:
    """Refuses what would save no memory on this model, and what can't work."""
    encoders = [name for name in checkpoint.networks if name.startswith(_ENCODERS)]
    if "text_encoders" in offload and not encoders:
        raise ConfigError(f"offload text_encoders needs a text encoder, and {checkpoint.model!r} has none.", "offload")
    if "idle_denoiser" in offload and len(checkpoint.denoisers) == 1:
        raise ConfigError(
            f"offload idle_denoiser needs two denoisers, and {checkpoint.model!r} has one. Did you mean blocks?",
            "offload",
        )
    for name, quantisation in checkpoint.quantisation.items():
        # diffusers' hook would move such a layer's weights, and leave its scales behind.
        if quantisation.method == "bitsandbytes" and _in_blocks(name, offload):
            raise ConfigError(
                f"The {name} of {checkpoint.model!r} is quantised with bitsandbytes, whose layers can't be offloaded. "
                f"Drop {'blocks' if name in DENOISERS else 'text_encoders'} from offload, or quantise with torchao.",
                "offload",
            )


def install_hooks(pipeline: Any, offload: Collection[str], device: torch.device) -> None:
    """For a pipeline that is still in host memory. `place` then moves what isn't offloaded."""
    networks = _networks(pipeline)
    for name, network in networks.items():
        if blocks := offloaded_blocks(name, network, offload):
            # Given the network itself, diffusers would offload all of it, and would find only the lists at its top.
            holder = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
            apply_group_offloading(holder, device, HOST, offload_type="block_level", num_blocks_per_group=1)
    if swaps_denoisers(offload):
        first, second = networks["transformer"], networks["transformer_2"]
        for denoiser, other in ((first, second), (second, first)):
            denoiser.register_forward_pre_hook(partial(_swap, other, device))


def place(pipeline: Any, offload: Collection[str], device: torch.device) -> None:
    """Moves what isn't offloaded to the device, and the rest to host memory. No dtype changes."""
    networks = _networks(pipeline)
    if swaps_denoisers(offload):
        move(networks.pop("transformer_2"), HOST)
    for name, network in networks.items():
        _move_around(network, set(offloaded_blocks(name, network, offload)), device)


def drop_frames(pipeline: Any) -> None:
    """Frees the earlier frames' activations that a video VAE, such as Qwen-Image's, keeps after a failed call."""
    if clear := getattr(getattr(pipeline, "vae", None), "clear_cache", None):
        clear()


def drop_tables(pipeline: Any) -> None:
    """Frees the rotary tables that networks keep on the device outside their buffers. They fetch them again."""
    for name, network in _networks(pipeline).items():
        encoder: Any = getattr(network, "model", None)
        if hasattr(encoder, "rope_deltas"):  # of Qwen-VL's last prompt
            encoder.rope_deltas = None
        rope = getattr(network, "pos_embed", None) or getattr(network, "rope_embedder", None)
        if name not in DENOISERS or rope is None:
            continue
        for key in ("freqs", "freqs_cis"):  # Qwen-Image 2.1's and Z-Image's
            if isinstance(tables := getattr(rope, key, None), list):
                setattr(rope, key, [table.to(HOST) for table in tables])
        for method in vars(type(rope)).values():  # Qwen-Image's, in an `lru_cache` that diffusers wraps
            if hasattr(method, "__wrapped__") and inspect.isfunction(method):
                for cache in inspect.getclosurevars(method).nonlocals.values():
                    getattr(cache, "cache_clear", lambda: None)()


def swaps_denoisers(offload: Collection[str]) -> bool:
    """Whether two denoisers take turns on the device. With `blocks`, an idle one is off the device anyway."""
    return "idle_denoiser" in offload and "blocks" not in offload


def offloaded_blocks(name: str, network: nn.Module, offload: Collection[str]) -> list[nn.Module]:
    """The parts of a network that are on the device only while they run.

    Embeddings and other single layers stay there, since models look at their weights to learn where they run.
    """
    if not _in_blocks(name, offload):
        return []
    if blocks := list(model_blocks(network)):
        return blocks
    raise ConfigError(f"The {name}, a {type(network).__name__}, has no blocks to offload.", "offload")


def _swap(other: nn.Module, device: torch.device, denoiser: nn.Module, inputs: Any) -> None:
    """Before a denoiser runs, it takes the other's place on the device.

    It remembers nothing, so a pass that ran out of memory halfway through a move can simply be tried again.
    """
    move(other, HOST)
    move(denoiser, device)


def _networks(pipeline: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in vars(pipeline).items() if isinstance(part, nn.Module)}


def _in_blocks(name: str, offload: Collection[str]) -> bool:
    return ("text_encoders" in offload and name.startswith(_ENCODERS)) or ("blocks" in offload and name in DENOISERS)


def model_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of a module's outermost `ModuleList`s, if they hold layers of their own."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if next(child.children(), None) is not None:
                yield child
        else:
            yield from model_blocks(child)


def _move_around(module: nn.Module, blocks: set[nn.Module], device: torch.device) -> None:
    if module in blocks:
        move(module, HOST)  # a pass that failed may have left it on the device
    elif blocks.isdisjoint(module.modules()):
        move(module, device)
    else:
        module._apply(lambda tensor: tensor.to(device), recurse=False)  # its own tensors; `to` has no such option
        for child in module.children():
            _move_around(child, blocks, device)
