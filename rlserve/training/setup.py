"""All that comes before the first step: the checks, the model and the service."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

import rlserve
from rlserve.config import parse
from rlserve.diffusion.defaults import with_defaults
from rlserve.diffusion.models import inspect_model, load_denoiser
from rlserve.diffusion.plan import by_group, make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.errors import ConfigError, InvalidRequestError, TooLargeError
from rlserve.protocol.versions import check_name
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.ranks import Ranks

log = logging.getLogger("rlserve")


def check_job(config: TrainConfig, curriculum: Curriculum, ranks: int) -> None:
    """Refuses now what would otherwise fail after minutes of loading, or only at the end."""
    rollout, minibatches = config.rollout, config.update.minibatches
    if rollout.groups % ranks:
        raise ConfigError(f"rollout.groups is {rollout.groups}, which {ranks} ranks can't share equally", "rollout")
    if (samples := rollout.groups // ranks * rollout.n) < minibatches:
        raise ConfigError(f"update.minibatches is {minibatches}, but a rank has only {samples} samples", "update")
    check_name(config.name)
    profile, table = inspect_model(config.model, config.revision)
    if profile.prompted and config.prompts is None:
        raise ConfigError(f"prompts: {config.model} needs a file of prompts", "prompts")
    layers = [f".{name}" for name in table.layers if not name.startswith("text_encoder")]
    for target in config.lora.targets:  # PEFT passes over one that matches nothing
        if not any(name.endswith(f".{target}") for name in layers):
            raise ConfigError(f"lora.targets: no linear or convolution layer's name ends in {target!r}", "lora")
    limits = config.serve_config()
    profile = with_defaults(profile, limits)
    with _blaming("rollout", config):
        make_plan(by_group(parse(RolloutRequest, curriculum.rollout(0)))[0], profile, limits)
    with _blaming("grid", config):
        make_plan(parse(RolloutRequest, curriculum.grid()), profile, limits)


@contextlib.contextmanager
def _blaming(section: str, config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, TooLargeError) as error:
        if not (config.connect and isinstance(error, TooLargeError)):  # a running service has limits of its own
            raise ConfigError(f"{section}: {error}", section) from None


def _dtype(config: TrainConfig) -> str:
    return config.dtype or ("bfloat16" if torch.cuda.is_available() else "float32")


def build_model(config: TrainConfig, device: torch.device) -> tuple[Any, torch.optim.Optimizer]:
    """The denoiser with a new PEFT adapter, the same on every rank, and the adapter's optimiser."""
    lora, update = config.lora, config.update
    denoiser: Any = load_denoiser(config.model, getattr(torch, _dtype(config)), config.revision, config.variant)
    if update.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing()
    init = "gaussian" if lora.init == "gaussian" else True
    options = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets), init_lora_weights=init)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        model = get_peft_model(denoiser, options).to(device).eval()  # dropout would part it from the service
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, lr=update.learning_rate, weight_decay=update.weight_decay)


@contextlib.contextmanager
def open_service(config: TrainConfig, ranks: Ranks) -> Iterator[rlserve.Client]:
    """Every rank gets a client. A service of the job's own is the first rank's, and the others reach it by HTTP."""
    with contextlib.ExitStack() as stack:
        own = None

        def launch() -> str:
            nonlocal own
            settings: dict[str, Any] = {"port": 0, "dtype": _dtype(config)}
            settings |= {"revision": config.revision, "variant": config.variant, **config.service}
            own = stack.enter_context(rlserve.launch(config.model, **settings))
            return own.url

        address, key = config.connect or ranks.on_first(launch), config.service.get("api_key")
        yield own or stack.enter_context(rlserve.connect(address, name=config.application, api_key=key))


def check_agreement(model: Any, batch: rlserve.Batch, config: TrainConfig) -> None:
    """On a job's first samples. A gap of rounding is the user's to judge; other weights or dtypes are an error."""
    report = rlserve.check_parity(model, batch[: config.update.micro_batch_size])
    if report.cause in ("adapter", "base_weights") or not math.isfinite(report.gap):
        raise ConfigError(" ".join(["the service doesn't suit this job:", *report.causes.values()]))
    if not report:
        log.warning("%s", report)
