"""All that comes before the first step: the checks, the model and the service."""

import contextlib
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model

import rlserve
from rlserve.config import parse
from rlserve.diffusion.defaults import with_defaults
from rlserve.diffusion.families import family_class
from rlserve.diffusion.groups import by_group
from rlserve.diffusion.models import inspect_model, load_denoiser
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.diffusion.settings import ImageOptions, Profile, Sampling
from rlserve.errors import ConfigError, InvalidRequestError, RLServeError, TooLargeError
from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.protocol.versions import check_name
from rlserve.training.algorithms import ALGORITHMS
from rlserve.training.config import LoraSettings, TrainConfig
from rlserve.training.ranks import Ranks
from rlserve.training.rollouts.curriculum import Curriculum
from rlserve.training.rollouts.service import scratch_name
from rlserve.training.run.trackers import check_trackers

log = logging.getLogger("rlserve")


def check_job(config: TrainConfig, curriculum: Curriculum, ranks: int) -> None:
    """Refuses now what would otherwise fail after minutes of loading, or only at the end."""
    _check_sizes(config, ranks)
    check_trackers(config.trackers)
    check_name(config.name)
    if config.ema:
        check_name(config.ema_name)
    if config.evaluation or config.lora.start_from:
        check_name(scratch_name(config))
    profile, table = inspect_model(config.model, config.revision)
    if profile.prompted and config.prompts is None:
        raise ConfigError(f"prompts: {config.model} needs a file of prompts", "prompts")
    if profile.prompted and config.evaluation and config.evaluation.prompts is None:
        raise ConfigError(f"evaluation.prompts: {config.model} needs a file of prompts", "evaluation")
    layers = [f".{name}" for name in table.layers if not name.startswith("text_encoder")]
    for target in () if config.lora.start_from else config.lora.targets:  # PEFT passes over one that matches nothing
        if not any(name.endswith(f".{target}") for name in layers):
            raise ConfigError(f"lora.targets: no linear or convolution layer's name ends in {target!r}", "lora")
    if not (profile.prompted and profile.negatives):
        curriculum.drop_row_negatives()
    _check_requests(config, curriculum, profile)
    if any(entry.served for entry in config.rewards.values()):
        _check_metadata(curriculum)


def _check_metadata(curriculum: Curriculum) -> None:
    """A row that can't travel to the service would stop the job when it is drawn, and again at every resume."""
    for row in (*curriculum.rows, *curriculum.held_out):
        try:
            parse(RolloutRequest, {"metadata": [row.metadata]})
        except InvalidRequestError as error:
            raise ConfigError(f"prompts: the other columns of {row.prompt!r:.60}: {error}", "prompts") from None


def _check_sizes(config: TrainConfig, ranks: int) -> None:
    rollout, minibatches = config.rollout, config.update.minibatches
    if rollout.groups % ranks:
        raise ConfigError(f"rollout.groups is {rollout.groups}, which {ranks} ranks can't share equally", "rollout")
    groups = rollout.groups // ranks
    count, unit = (groups, "pairs") if ALGORITHMS[config.algorithm].pairs else (groups * rollout.n, "samples")
    if count < minibatches:
        raise ConfigError(f"update.minibatches is {minibatches}, but a rank has only {count} {unit}", "update")


def _check_requests(config: TrainConfig, curriculum: Curriculum, profile: Profile) -> None:
    algorithm = ALGORITHMS[config.algorithm]
    if algorithm.flow_only and profile.schedule != "flow":
        raise ConfigError(f"{config.algorithm} needs a flow model, which {config.model} isn't: use grpo", "algorithm")
    limits = config.serve_config()
    profile = with_defaults(profile, limits)

    def parsed(options: dict[str, Any]) -> RolloutRequest:
        return parse(RolloutRequest, {key: value for key, value in options.items() if key != "metadata"})

    with _blaming("rollout", config):
        sampling = make_plan(by_group(parsed(curriculum.rollout(0)))[0], profile, limits).sampling
        _check_guidance(config.update.guidance_scale, sampling)
        if algorithm.samplers and sampling.sampler not in algorithm.samplers:
            raise InvalidRequestError(f"{config.algorithm} needs the sampler {' or '.join(algorithm.samplers)}")
    with _blaming("grid", config):
        make_plan(parsed(curriculum.grid()), profile, limits)
    if config.evaluation:
        with _blaming("evaluation", config):
            make_plan(by_group(parsed(curriculum.evaluation()))[0], profile, limits)


def _check_guidance(trained: float | None, sampling: Sampling) -> None:
    if trained is None:
        return
    if sampling.guidance_scale is None:
        raise InvalidRequestError(f"{sampling.family} has no guidance_scale for update.guidance_scale to change")
    unguided = family_class(sampling.family).guided_above
    if unguided is not None and sampling.guidance_scale <= unguided < trained:
        raise InvalidRequestError("it samples without guidance, so update.guidance_scale can't turn that on")


@contextlib.contextmanager
def _blaming(section: str, config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, TooLargeError) as error:
        if not (config.connect and isinstance(error, TooLargeError)):  # a running service has limits of its own
            raise ConfigError(f"{section}: {error}", section) from None


def _dtype(config: TrainConfig) -> str:
    return config.dtype or ("bfloat16" if torch.cuda.is_available() else "float32")


def read_start(config: TrainConfig) -> Adapter | None:
    """The adapter in `lora.start_from`."""
    if config.lora.start_from is None:
        return None
    try:
        adapter = read_adapter(config.lora.start_from, table=inspect_model(config.model, config.revision)[1])
        adapter.check_finite()
    except RLServeError as error:
        raise ConfigError(f"lora.start_from: {error}", "lora") from None
    if any(layer.name.startswith("text_encoder") for layer in adapter.manifest):
        raise ConfigError("lora.start_from: it adapts a text encoder, and only the denoiser can be trained", "lora")
    for note in adapter.notes:
        log.warning("lora.start_from: %s", note)
    return adapter


def build_model(
    config: TrainConfig, device: torch.device, start: Adapter | None = None
) -> tuple[Any, torch.optim.Optimizer]:
    """The denoiser with a PEFT adapter, the same on every rank, and the adapter's optimiser."""
    update = config.update
    denoiser: Any = load_denoiser(config.model, getattr(torch, _dtype(config)), config.revision, config.variant)
    if update.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        model = _with_new_adapter(denoiser, config.lora) if start is None else _with_adapter(denoiser, start)
    model = model.to(device).eval()  # with dropout, it would compute other log-probs than the service
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, lr=update.learning_rate, weight_decay=update.weight_decay)


def _with_new_adapter(denoiser: Any, lora: LoraSettings) -> Any:
    init = "gaussian" if lora.init == "gaussian" else True
    options = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets), init_lora_weights=init)
    return get_peft_model(denoiser, options)


def _with_adapter(denoiser: Any, adapter: Adapter) -> Any:
    """Through a PEFT folder, which any format can be written as."""
    with tempfile.TemporaryDirectory() as temporary:
        write_peft(adapter, folder := Path(temporary, "adapter"))
        return PeftModel.from_pretrained(denoiser, folder, is_trainable=True, torch_device="cpu")


@contextlib.contextmanager
def open_service(config: TrainConfig, ranks: Ranks) -> Iterator[rlserve.Client]:
    """Every rank gets a client. A service of the job's own is the first rank's, and the others reach it by HTTP."""
    with contextlib.ExitStack() as stack:
        own = None

        def launch() -> str:
            nonlocal own
            settings: dict[str, Any] = {"port": 0, "dtype": _dtype(config)}
            settings |= {"revision": config.revision, "variant": config.variant, **config.service_settings()}
            own = stack.enter_context(rlserve.launch(config.model, **settings))
            return own.url

        address, key = config.connect or ranks.on_first(launch), config.service.get("api_key")
        yield own or stack.enter_context(rlserve.connect(address, name=config.application, api_key=key))


def parity_batch(policy: rlserve.Policy, batch: rlserve.Batch, config: TrainConfig) -> rlserve.Batch:
    """A few samples with log-probs. If the algorithm's rollouts record none, one more is drawn."""
    if batch.log_probs.shape[1]:
        return batch[: config.update.micro_batch_size]
    options = config.rollout.model_dump(include=set(ImageOptions.model_fields))
    recorded: dict[str, Any] = {"sampler": "sde", "noise_level": 0.7, "window": [0], "images": False}
    return policy.rollout(batch.prompts[:1], negative_prompt=batch.negative_prompts[0], seed=0, **options, **recorded)


def check_agreement(model: Any, batch: rlserve.Batch) -> None:
    """On a job's first samples. A gap of rounding is the user's to judge; other weights or dtypes are an error."""
    report = rlserve.check_parity(model, batch)
    if report.cause in ("adapter", "base_weights") or not math.isfinite(report.gap):
        raise ConfigError(" ".join(["the service doesn't suit this job:", *report.causes.values()]))
    if not report:
        log.warning("%s", report)
