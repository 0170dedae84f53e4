"""From a Hugging Face id or a diffusers folder to a model: its configs alone, or all of it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
import xxhash
from torch import nn

from rlserve.config import ServeConfig
from rlserve.diffusion.families import Family
from rlserve.diffusion.families.generic import GenericPipeline
from rlserve.diffusion.loading.checkpoint import Checkpoint
from rlserve.diffusion.loading.identity import ModelIdentity, weights_digest
from rlserve.diffusion.loading.model_files import ModelFiles
from rlserve.diffusion.loading.offload import check_offload, install_hooks, place
from rlserve.diffusion.settings import Profile
from rlserve.errors import ConfigError, RLServeError, summary
from rlserve.lora.table import LayerTable
from rlserve.weights.keys import component
from rlserve.weights.tensor_table import QUANTISED

_TEXT_WIDTHS = ("joint_attention_dim", "cross_attention_dim", "cap_feat_dim", "text_dim", "context_in_dim")
CLIP_TOKENS = 77


def resolve_revision(model: str, revision: str | None) -> str | None:
    """The commit that a Hub model's `revision` means at this moment; None for a folder."""
    with loading_quietly(model):
        return ModelFiles(model, revision).revision


def inspect_model(model: str, revision: str | None = None) -> tuple[Profile, LayerTable]:
    """What the model can take and where adapters can bind. No weights are read or downloaded."""
    with open_model(model, revision) as checkpoint:
        pipeline = checkpoint.meta_pipeline()
        family = checkpoint.family(pipeline)
        profile = family.profile()
        width = text_width(getattr(pipeline, checkpoint.denoiser).config)
        tokens = CLIP_TOKENS + (profile.defaults.get("max_sequence_length") or 0)
        table = LayerTable.of(pipeline)
        if checkpoint.quantisation.keys() & set(checkpoint.denoisers):
            table = replace(table, tensors=replace(table.tensors, refusal=QUANTISED))
        return replace(profile, prompt_bytes=profile.prompt_bytes or 4 * tokens * width), table


def text_width(config: Mapping[str, Any]) -> int:
    """The width of the prompt's tokens that a denoiser of this config reads, or 0 if it reads none."""
    return next((config[key] for key in _TEXT_WIDTHS if isinstance(config.get(key), int)), 0)


def denoiser_files(model: str, revision: str | None = None) -> list[tuple[str, str, bytes]]:
    """Each denoiser's name, its subfolder, and its config.json."""
    with open_model(model, revision) as checkpoint:
        subfolders = {name: checkpoint.subfolders[name] for name in checkpoint.denoisers}
        return [(name, at, (checkpoint.folder / at / "config.json").read_bytes()) for name, at in subfolders.items()]


def denoiser_weight_files(model: str, revision: str | None, variant: str | None) -> dict[str, list[Path]]:
    """The safetensors files of each denoiser, by the prefix of its tensors' canonical names."""
    with open_model(model, revision, variant) as checkpoint:
        return {component(f"{name}."): checkpoint.weights(name)[1] for name in checkpoint.denoisers}


def check_packages(model: str, revision: str | None = None) -> None:
    """Refuses a model that this environment lacks a package to sample from. No weights are read or downloaded."""
    with open_model(model, revision) as checkpoint:
        checkpoint.check_packages()


def identify_model(model: str, revision: str | None = None, variant: str | None = None) -> ModelIdentity:
    """Downloads all that `load_for_replica` will read, and takes its digests."""
    with open_model(model, revision, variant) as checkpoint:
        checkpoint.check_packages()
        weights = {name: checkpoint.weights(name)[1] for name in checkpoint.networks}
        others = [checkpoint.folder / "model_index.json", *checkpoint.config_files, *checkpoint.find_other_parts()]
        configs = xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in others))
        variant, _ = checkpoint.weights(checkpoint.denoiser)
        return ModelIdentity(model, checkpoint.files.revision, variant, weights_digest(weights), configs)


def check_same_weights(
    status: Mapping[str, Any], model: str, revision: str | None = None, variant: str | None = None
) -> None:
    """Refuses a service, given its status, whose networks have other weights than `model`. Names don't matter."""
    if status.get("fused_adapter"):
        raise ConfigError(
            f"the service has merged an adapter into its weights, which {model} lacks: start it without lora_backend",
            "model",
        )
    if not (theirs := status.get("weights_digest")):
        raise ConfigError("the service doesn't say which weights it has: wait until a replica has started", "model")
    if (ours := identify_model(model, revision, variant).weights) != theirs:
        raise ConfigError(
            f"the service runs {status['model']} (weights {theirs[:8]}), and the trainer's {model} has other weights "
            f"({ours[:8]}): give both the same model, revision and variant",
            "model",
        )


def check_parallel(config: ServeConfig) -> None:
    """Refuses a `parallel` that this model can't take. No weights are read or downloaded."""
    if (ranks := config.parallel.ranks) == 1:
        return
    with open_model(config.model, config.revision) as checkpoint:
        for name in checkpoint.denoisers:
            if name in checkpoint.quantisation:
                raise ConfigError(
                    f"The {name} of {config.model!r} is quantised, and parallel needs plain weights: serve the plain "
                    f"checkpoint with parallel {{weights: {ranks}}}, or leave parallel out.",
                    "parallel",
                )
            if config.parallel.sequence > 1:
                _check_sequence(checkpoint, checkpoint.meta_network(name), ranks)


def _check_sequence(checkpoint: Checkpoint, denoiser: Any, ranks: int) -> None:
    name, instead = type(denoiser).__name__, f"parallel {{weights: {ranks}}}"
    if not denoiser._cp_plan:
        raise ConfigError(f"diffusers has no plan for splitting the tokens of {name}: use {instead}.", "parallel")
    if checkpoint.family is GenericPipeline:
        pipeline = checkpoint.pipeline_class.__name__
        raise ConfigError(f"{pipeline} has no family, which parallel's sequence needs: use {instead}.", "parallel")
    if (heads := denoiser.config.num_attention_heads) % ranks:
        divisors = [str(each) for each in range(2, heads + 1) if heads % each == 0]
        fitting = f"a sequence of {' or '.join(divisors)}, or " if divisors else ""
        raise ConfigError(
            f"{ranks} ranks can't divide the {heads} attention heads of {name}: use {fitting}{instead}.", "parallel"
        )


def load_for_replica(
    config: ServeConfig, dtype: torch.dtype, device: torch.device, asleep: bool, loaded: Mapping[str, nn.Module] = {}
) -> Family | GenericPipeline:
    """`loaded` has the networks that the caller has loaded in its own way. If `asleep`, all stay in host memory."""
    with open_model(config.model, config.revision, config.variant) as checkpoint:
        check_offload(checkpoint, config.offload)
        checkpoint.check_packages()
        pipeline = checkpoint.pipeline(dtype, "cpu" if asleep or config.offload else device, loaded)
        pipeline.set_progress_bar_config(disable=True)
        family = checkpoint.family(pipeline)
    if config.offload:
        install_hooks(family.pipeline, config.offload, device)
        if not asleep:
            place(family.pipeline, config.offload, device)
    return family


@contextmanager
def loading_quietly(model: str) -> Iterator[None]:
    """Keeps the libraries quiet, and turns whatever they raise on a damaged model into one message."""
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity(logging.CRITICAL)
            if logging.is_progress_bar_enabled():
                restore.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        try:
            yield
        except RLServeError:
            raise
        except Exception as error:
            raise ConfigError(f"The model {model!r} can't be loaded: {summary(error)}", "model") from error


@contextmanager
def open_model(model: str, revision: str | None = None, variant: str | None = None) -> Iterator[Checkpoint]:
    with loading_quietly(model):
        yield Checkpoint(model, revision, variant)
