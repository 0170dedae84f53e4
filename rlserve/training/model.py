"""The model that a job trains: one or two denoisers, with full weights or a PEFT adapter."""

import contextlib
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from rlserve import devices, user_code
from rlserve.diffusion.families import family_class
from rlserve.diffusion.families.base import ONLY_DENOISER
from rlserve.diffusion.loading.checkpoint import Checkpoint
from rlserve.diffusion.models import inspect_model, open_model
from rlserve.diffusion.settings import Profile, Settings
from rlserve.errors import ConfigError, RLServeError
from rlserve.lora import Adapter
from rlserve.lora.formats import peft_files, read_adapter
from rlserve.lora.formats.peft_folder import lora_config
from rlserve.training.checkpoints import set_adapter_weights
from rlserve.training.compiled import ExactBlocks
from rlserve.training.config import TrainConfig
from rlserve.training.ranks import Ranks
from rlserve.training.score import PassRules
from rlserve.training.sections import POLICY
from rlserve.training.sharding import fill, shard
from rlserve.training.weight_copies import add_masters, masters, round_masters
from rlserve.weights.keys import component

log = logging.getLogger("rlserve")
_UNDER = "under"  # PEFT's name for the adapter in `lora.under`
# What PEFT adds to the name of a base weight, and to that of its copy in `modules_to_save`.
_PEFT_PARTS = re.compile(rf"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.{POLICY})(?=\.)")


class Denoisers(nn.ModuleDict):
    """The trained ones of a pipeline's denoisers by name, where each takes some of the steps."""


@contextlib.contextmanager
def _disabled(layers: list[Any]) -> Iterator[None]:
    """In place of PEFT's `disable_adapter`, which walks the model for each micro-batch: 60 ms on SD3.5-medium."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, "_disable_adapters", layer._disable_adapters)
            layer._disable_adapters = True
        yield


def build_model(
    config: TrainConfig, device: torch.device, start: Adapter | None = None, sharded_over: Ranks | None = None
) -> tuple[Any, torch.optim.Optimizer]:
    """Gives the denoiser or `Denoisers`, and the optimiser of its trained part. Ranks get the same weights."""
    dtype = getattr(torch, dtype_of(config))
    with open_model(config.model, config.revision, config.variant) as checkpoint:
        trained = [name for name in checkpoint.denoisers if _is_trained(name, config, start)]
        bases = {
            name: _unloaded(checkpoint, name, dtype) if sharded_over else checkpoint.network(name, dtype, "cpu")
            for name in trained
        }
        stored = {name: checkpoint.stored(name, bases[name]) for name in trained if sharded_over}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        denoisers = make_trainable(config, bases, start)
    profile, _ = inspect_model(config.model, config.revision)
    model: Any = Denoisers(denoisers) if names_its_denoisers(profile) else denoisers[checkpoint.denoiser]
    if start is not None:
        set_adapter_weights(
            model, safetensors.torch.load(peft_files(start)[0]), _UNDER if config.lora.under else POLICY
        )
    if sharded_over:
        for name, denoiser in denoisers.items():
            for key, buffer in bases[name].named_buffers():
                if values := stored[name].get(_PEFT_PARTS.sub("", key)):
                    fill(buffer, values())
            shard(denoiser, bases[name], sharded_over, partial(_read_base, stored[name]), bool(config.full))
    else:
        model.to(device)
    model.eval()  # with dropout, it would compute other log-probs than the service
    model.pass_rules = PassRules(tuple(name for name in checkpoint.denoisers if name not in trained), sharded_over)
    adapted = [each for each in model.modules() if isinstance(each, BaseTunerLayer | ModulesToSaveWrapper)]
    model.disable_adapter = partial(_disabled, adapted)
    add_masters(model)
    optimizer = make_optimizer(config, list(masters(model).values()))
    optimizer.register_step_post_hook(lambda *_: round_masters(model))
    if config.update.compile or (config.update.compile is None and config.serve_config().compile):
        model.exact_blocks = ExactBlocks(list(bases.values()), optimizer, device)
        # A compiled block gives an unused weight a gradient, an eager one doesn't, and each rank chooses for itself.
        for denoiser in denoisers.values() if sharded_over else ():
            if not hasattr(denoiser, "set_reduce_scatter_unused_params"):
                raise ConfigError("to compile a sharded trainer, upgrade to torch 2.13. Or set update.compile: false")
            denoiser.set_reduce_scatter_unused_params(True)
    return model, optimizer


def make_optimizer(config: TrainConfig, weights: list[Tensor]) -> torch.optim.Optimizer:
    update, kind = config.update, config.update.optimizer.kind
    in_torch = {name.lower(): each for name, each in vars(torch.optim).items() if inspect.isclass(each)}
    if ":" not in kind and kind.lower() not in in_torch:
        raise ConfigError(f"update.optimizer: {kind!r} is no class of torch.optim, such as adamw or sgd", "update")
    try:
        make: Any = in_torch.get(kind.lower()) or user_code.find(kind)
        options = dict(update.optimizer.model_extra or {})
        if config.full and "foreach" in inspect.signature(make).parameters:
            options.setdefault("foreach", False)  # it needs room for one more copy of the weights
        return make(weights, lr=update.learning_rate, weight_decay=update.weight_decay, **options)
    except Exception as error:
        raise ConfigError(f"update.optimizer: {user_code.failure(error)}", "update") from error


def make_trainable(config: TrainConfig, denoisers: Mapping[str, nn.Module], start: Adapter | None) -> dict[str, Any]:
    """Those of the frozen denoisers that the job trains, unfrozen or with adapters. It reads no weights."""
    trained = (name for name in denoisers if _is_trained(name, config, start))
    return {name: _trainable(name, denoisers[name], config, start) for name in trained}


def read_start(config: TrainConfig) -> Adapter | None:
    """The adapter in `lora.start_from` or in `lora.under`. A job has at most one."""
    if (path := config.lora.start_from or config.lora.under) is None:
        return None
    setting = "lora.under" if config.lora.under else "lora.start_from"
    try:
        adapter = read_adapter(path, table=inspect_model(config.model, config.revision)[1])
        adapter.check_finite()
    except RLServeError as error:
        raise ConfigError(f"{setting}: {error}", "lora") from None
    if adapter.adapts_text:
        raise ConfigError(f"{setting}: it adapts a text encoder, and only the denoiser can be trained", "lora")
    if adapter.whole is not None:
        raise ConfigError(f"{setting}: it replaces whole tensors, and a job can start only from branches", "lora")
    for note in adapter.notes:
        log.warning("%s: %s", setting, note)
    return adapter


def names_its_denoisers(profile: Profile) -> bool:
    settings = Settings(profile.family, constants=profile.constants, **profile.defaults)
    return family_class(profile.family).denoiser_at(0.0, settings) != ONLY_DENOISER


def dtype_of(config: TrainConfig) -> str:
    return config.dtype or devices.default_dtype(devices.has_gpu())


def _is_trained(denoiser: str, config: TrainConfig, start: Adapter | None) -> bool:
    if start is not None and config.lora.start_from:
        return _adapter_like(denoiser, start) is not None
    return config.denoisers is None or denoiser in config.denoisers


def _unloaded(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> nn.Module:
    """A denoiser whose weights take no memory until they are written. On the meta device, PEFT's would get none."""
    denoiser = checkpoint.empty_network(name, dtype)
    state = {key: torch.empty_like(each, device="cpu") for key, each in denoiser.state_dict().items()}
    denoiser.load_state_dict(state, assign=True)
    return denoiser.requires_grad_(False)


def _read_base(stored: Mapping[str, Callable[[], Tensor]], name: str) -> Tensor | None:
    """The checkpoint's values for a parameter, under PEFT's name for it too. None for a branch's."""
    return None if ".lora_" in name else stored[_PEFT_PARTS.sub("", name)]()


def _trainable(name: str, denoiser: Any, config: TrainConfig, start: Adapter | None) -> Any:
    if config.update.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing()
    if config.full:
        return denoiser.requires_grad_()
    given = _adapter_like(name, start) if start is not None else None
    if given and config.lora.start_from:
        return get_peft_model(denoiser, given, POLICY)
    new = LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,
        target_modules=list(config.lora.targets),
        modules_to_save=list(config.lora.modules_to_save) or None,
        init_lora_weights="gaussian" if config.lora.init == "gaussian" else True,
    )
    model: Any = get_peft_model(denoiser, new, POLICY)
    if given and config.lora.under:
        model.add_adapter(_UNDER, given)
        model.base_model.set_adapter([_UNDER, POLICY])  # the order of the service's stack, which decides rounding
        for key, parameter in model.named_parameters():
            if _UNDER in key.split("."):
                parameter.requires_grad_(False)
    return model


def _adapter_like(denoiser: str, adapter: Adapter) -> LoraConfig | None:
    """The ranks and scales of the adapter's layers on this denoiser, if it has any there."""
    prefix = component(f"{denoiser}.")
    layers = {layer.name.removeprefix(prefix): layer for layer in adapter.layers if component(layer.name) == prefix}
    return LoraConfig(**lora_config(layers) | {"inference_mode": False}) if layers else None
