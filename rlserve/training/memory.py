"""What a job needs of each GPU in each phase, and from that, whether the trainer is sharded and who takes turns.

It reads only the model's configs. `rlserve check JOB.yaml` prints the result, and `rlserve train` follows it.
"""

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from rlserve import devices
from rlserve.config import in_units
from rlserve.diffusion.loading.checkpoint import cast_as_loaded
from rlserve.diffusion.loading.memory import weigh
from rlserve.diffusion.loading.offload import model_blocks
from rlserve.diffusion.models import check_parallel, open_model
from rlserve.diffusion.settings import Settings
from rlserve.engine.loop import GPU_PIXELS
from rlserve.engine.parallel.shards import most_bytes_on_a_rank
from rlserve.engine.scheduler import Scheduler
from rlserve.errors import ConfigError, summary
from rlserve.lora import Adapter
from rlserve.rewards.kinds.networks import network_bytes
from rlserve.training.activations import META, Sample
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.model import make_trainable
from rlserve.training.preflight import largest_plan

log = logging.getLogger("rlserve")
USABLE = 0.9  # of a GPU's memory; the rest is for CUDA's and NCCL's own, kernels' workspaces and fragmentation
_FLOAT32 = torch.float32.itemsize
_GATHERED_BLOCKS = 3  # the one that runs, and the next one both as it arrives and unpacked
Sizes = dict[str, int]  # bytes by purpose


class Layout(NamedTuple):
    """How a job uses its GPUs."""

    shards: bool = False  # the trainer's weights and optimiser state are divided among the ranks
    sleeps: bool = False  # the service leaves the GPUs during the update
    leaves: bool = False  # and the trainer leaves them while the service samples

    def describe(self) -> str:
        trainer = "the trainer is sharded" if self.shards else "the trainer isn't sharded"
        if self.leaves:
            return f"{trainer}, and takes turns on the GPUs with the service"
        return f"{trainer}, and {'the service sleeps during the update' if self.sleeps else 'nothing moves'}"


@dataclass(frozen=True)
class MemoryPlan:
    layout: Layout
    phases: dict[str, Sizes]  # what the fullest GPU holds while the service samples, and during the update
    host: Sizes  # what waits in host memory, for each GPU

    @property
    def peak(self) -> int:
        return max(sum(sizes.values()) for sizes in self.phases.values())

    def fits(self, gpu_bytes: float) -> bool:
        return self.peak <= USABLE * gpu_bytes


def choose_layout(
    config: TrainConfig, curriculum: Curriculum, start: Adapter | None, ranks: int, device: torch.device
) -> tuple[Layout, str | None]:
    """The job's layout, and on a GPU a line that says it. Call it after `check_job`, and on one rank for all.

    It refuses a job only if its weights can't fit. Activations are an upper estimate, since a replica lowers its batch
    size when memory runs out, and prompts may be short.
    """
    if (gpu_bytes := devices.total_bytes(device)) is None:
        return Layout(config.shard is True and ranks > 1, bool(config.sleep)), None
    planner = Planner(config, curriculum, start, devices.reserved_bytes(device) or 0)
    weights_only = planner.plan(config, ranks, gpu_bytes, activations=False)
    try:
        plan = planner.plan(config, ranks, gpu_bytes)
        advice = "" if plan.fits(gpu_bytes) else planner.advice(config, ranks, gpu_bytes)
    except UnmeasuredError as error:
        log.warning("%s, so the job takes the least memory that its settings allow", error)
        plan, advice = planner.plan(config, ranks, 0, activations=False), "`rlserve check` shows what takes it"
    room = f"its GPU has {in_units(gpu_bytes)}"
    if weights_only.peak > gpu_bytes:
        raise ConfigError(f"the job needs {in_units(weights_only.peak)} before activations, and {room}. {advice}")
    if not plan.fits(gpu_bytes):
        log.warning("the job may run out of memory: it needs about %s, and %s. %s", in_units(plan.peak), room, advice)
    return plan.layout, f"Memory: about {in_units(plan.peak)} of {in_units(gpu_bytes)}; {plan.layout.describe()}"


class UnmeasuredError(ConfigError):
    """The model can't run on the meta device, as when its shapes depend on its tensors' values."""


class Planner:
    """Plans one job. Its methods take that job's config, or a copy with other settings that affect only memory."""

    def __init__(self, config: TrainConfig, curriculum: Curriculum, start: Adapter | None, loaded: int = 0) -> None:
        """`loaded` is the bytes that the rewards hold on the GPU already, which shows the user's own networks too."""
        service = config.serve_config()
        beside_ranks = service.address is None or bool(config.replicas_beside_ranks or service.devices or config.sleep)
        # Whether the job starts replicas on its ranks' GPUs. It can't tell what a running service holds.
        self.counts_service = config.connect is None and service.gpus_per_replica != 0 and beside_ranks
        self._model = config.model
        self._dtype = dtype = getattr(torch, config.dtype or devices.default_dtype(on_accelerator=True))
        self._weigh = functools.cache(functools.partial(weigh, config.model, dtype, config.revision))
        with open_model(config.model, config.revision) as checkpoint:
            pipeline = checkpoint.meta_pipeline()
            for name in {*checkpoint.denoisers, "vae"} & set(checkpoint.networks):
                cast_as_loaded(getattr(pipeline, name).requires_grad_(False).eval(), checkpoint.dtype_of(name, dtype))
            self._family = checkpoint.family(pipeline)
        denoisers = {name: getattr(pipeline, name) for name in checkpoint.denoisers}
        with META:
            self._trained = make_trainable(config, denoisers, start)
        self._request = largest_plan(config, curriculum)
        # The pipeline's denoiser has the adapter's layers now, so a replica's passes are measured with them too.
        self._denoiser = next(iter(self._trained.values()))
        specs = {each.spec for each in config.all_rewards.values() if each.spec and not each.served}
        self._reward_bytes = max(loaded, sum(map(network_bytes, specs)))
        self._measured = functools.cache(self._measure)

    def plan(self, config: TrainConfig, ranks: int, gpu_bytes: float, activations: bool = True) -> MemoryPlan:
        """The plan that fits and moves the least. If none fits, the one that needs the least memory."""
        plans = []
        for layout in self._layouts(config, ranks):
            plans.append(self._plan_for(config, ranks, layout, activations))
            if plans[-1].fits(gpu_bytes):
                return plans[-1]
        return min(plans, key=lambda plan: plan.peak)

    def advice(self, config: TrainConfig, ranks: int, gpu_bytes: float) -> str:
        """A sentence with the settings that would make the job fit, which are the cheapest that were found."""

        def fits(changes: Iterable[dict[str, Any]]) -> bool:
            settings = {key: value for each in changes for key, value in each.items()}
            return self.plan(_changed(config, settings), settings.get("ranks", ranks), gpu_bytes).fits(gpu_bytes)

        remedies = [each for each in self._remedies(config, ranks) if each]
        chosen = {index: choices[-1] for index, choices in enumerate(remedies)}
        if not fits(chosen.values()):
            smaller = "a smaller rollout.height and rollout.width" + ", an adapter in place of full" * bool(config.full)
            return f"No setting of memory alone makes it fit: it needs {smaller}, or larger GPUs"
        for index in reversed(range(len(remedies))):  # from the costliest, keep as little of each as will do
            chosen[index] = next(each for each in ({}, *remedies[index]) if fits((chosen | {index: each}).values()))
        words = (f"{key}={_as_yaml(value)}" for each in chosen.values() for key, value in each.items())
        return f"It would fit with {' '.join(words)}"

    def _remedies(self, config: TrainConfig, ranks: int) -> Iterator[list[dict[str, Any]]]:
        """Each way to need less memory, from the cheapest. A way lists its choices from the mildest."""
        yield [{"shard": "auto"}] * (config.shard is False)
        yield [{"sleep": None}] * (config.sleep is False)
        if self.counts_service:
            yield [{"service.max_batch_size": size} for size in _halves(self._pass_rows(config))]
        yield [{"update.micro_batch_size": size} for size in _halves(config.update.micro_batch_size)]
        yield [{"update.gradient_checkpointing": True}] * (not config.update.gradient_checkpointing)
        yield [{"rollout.staleness": 0}] * bool(config.rollout.staleness)
        if self.counts_service:
            yield [{"rollout.vae_use_tiling": True}] * (self._request.sampling.vae_use_tiling is False)
            yield [each for each in _smaller_replicas(config, ranks) if self._accepts(config, each)]
        groups = config.rollout.groups
        more = (ranks * 2**doublings for doublings in range(1, 7))
        yield [
            {"ranks": count} | ({"rollout.groups": math.lcm(groups, count)} if groups % count else {}) for count in more
        ]

    def _accepts(self, config: TrainConfig, settings: dict[str, Any]) -> bool:
        """Whether these settings of the service suit its others and the model."""
        try:
            service = _changed(config, settings).serve_config()
            check_parallel(service)
            self._weigh(service.offload)
        except ConfigError:
            return False
        return True

    def _layouts(self, config: TrainConfig, ranks: int) -> Iterator[Layout]:
        """The layouts that the settings allow. Moving weights at every step costs more than sharding them."""
        shardings = [config.shard is True and ranks > 1]
        if config.shard == "auto" and ranks > 1 and not self._weigh(()).quantised.keys() & self._trained.keys():
            shardings.append(True)
        may_sleep = config.sleep or (config.sleep is None and self.counts_service and not config.rollout.staleness)
        turns = [(False, False)] * (not config.sleep) + [(True, False)] * may_sleep
        turns += [(True, True)] * (may_sleep and self.counts_service)
        for sleeps, leaves in turns:
            for shards in shardings:
                yield Layout(shards, sleeps, leaves)

    def _plan_for(self, config: TrainConfig, ranks: int, layout: Layout, activations: bool) -> MemoryPlan:
        algorithm = config.algorithm_class
        reference = bool(config.full or config.lora.under) and algorithm.needs_reference(config)
        base_bytes = sum(self._weigh(()).components[name] for name in self._trained)
        held, working = _trainer_bytes(
            self._trained.values(),
            base_bytes,
            averages=len(algorithm.average_names(config)),
            reference=reference,
            shards=ranks if layout.shards else None,
        )
        replica = self._replica_bytes(config, activations) if self.counts_service else {}
        if activations:
            working["activations"] = self._update_activations(config, ranks, layout.shards)
        rewards = {"rewards": self._reward_bytes}
        held, working, replica = _of("trainer", held), _of("trainer", working), _of("replica", replica)
        # A replica that stays awake keeps the memory of its activations, in torch's cache.
        update = ({} if layout.sleeps else replica) | held | working | rewards
        sampling = update if config.rollout.staleness else replica | ({} if layout.leaves else held) | rewards
        host = {"trainer (pinned)": sum(held.values()) * layout.leaves}
        if config.full and config.deltas:
            host["trainer's deltas"] = base_bytes // (ranks if layout.shards else 1)
        if self.counts_service:
            weights = self._weigh(config.serve_config().offload)
            offloaded = sum(weights.components.values()) - sum(weights.on_device.values())
            host["replica"] = offloaded + replica["replica: weights"] * layout.sleeps
        return MemoryPlan(layout, {"sampling": _nonzero(sampling), "update": _nonzero(update)}, _nonzero(host))

    def _replica_bytes(self, config: TrainConfig, activations: bool) -> Sizes:
        """Summed over the replicas that can be on one GPU."""
        service = config.serve_config()
        weights, ranks = self._weigh(service.offload), service.parallel.weights
        total, denoisers = sum(weights.on_device.values()), sum(weights.on_device[name] for name in weights.denoisers)
        sizes = {"weights": total if ranks == 1 else most_bytes_on_a_rank(denoisers, total - denoisers, ranks)}
        if not config.full:
            adapter = _FLOAT32 * sum(each.numel() for each in _trained_parameters(self._trained.values()))
            # The next version arrives before the last is dropped.
            versions = config.rollout.staleness + 2 + bool(config.ema) + bool(config.lora.under)
            sizes["adapters"] = max(adapter, min(versions * adapter, service.max_device_lora_bytes))
        if activations:
            images = 1 if service.deterministic else max(1, GPU_PIXELS // self._request.sizes.pixels)
            rows, settings = self._pass_rows(config), self._settings(config)
            sizes["prompt cache"] = service.prompt_cache_bytes
            sizes["activations"] = self._measured(Sample.forward_bytes, settings, self._denoiser, rows)
            sizes["decoding"] = self._measured(Sample.decode_bytes, settings, min(images, rows))  # beside a pass
        together = min(service.max_replicas or service.replicas, int(1 / (service.gpus_per_replica or 1)))
        return {name: size * together for name, size in sizes.items()}

    def _pass_rows(self, config: TrainConfig) -> int:
        """The samples in a forward pass on one of a replica's GPUs."""
        service = config.serve_config()
        return Scheduler(service, torch.device("cuda")).batch_size(self._request) // service.parallel.ranks

    def _update_activations(self, config: TrainConfig, ranks: int, shards: bool) -> int:
        algorithm, update, settings = config.algorithm_class, config.update, self._settings(config)
        if update.guidance_scale is not None:
            settings = replace(settings, guidance_scale=update.guidance_scale)
        rows_in_example, examples_in_group = (2, 1) if algorithm.pairs else (1, config.rollout.n)
        in_minibatch = math.ceil(config.rollout.groups * examples_in_group / ranks / update.minibatches)
        rows = rows_in_example * min(max(update.micro_batch_size // rows_in_example, 1), in_minibatch)
        frozen_pass = algorithm.needs_reference(config) or algorithm.keeps_old(config)
        options = update.gradient_checkpointing, frozen_pass, shards and bool(config.full)
        return self._measured(Sample.backward_bytes, settings, self._denoiser, rows, *options)

    def _settings(self, config: TrainConfig) -> Settings:
        sampling: dict[str, Any] = {**vars(self._request.sampling), "dtype": str(self._dtype).removeprefix("torch.")}
        sampling |= config.rollout.model_dump(include={"vae_use_tiling"}, exclude_none=True)
        return Settings(**sampling, constants=self._family.profile().constants)

    def _measure(self, method: Callable[..., int], settings: Settings, *arguments: Any) -> int:
        images = [image.size for image in self._request.samples[0].group.inputs.images]
        try:
            return method(Sample(self._family, settings, images), *arguments)
        except Exception as error:  # a model's code may raise anything on tensors without values
            message = f"the activations of {self._model} can't be measured on the meta device ({summary(error)})"
            raise UnmeasuredError(message, "model") from error


def _trainer_bytes(
    denoisers: Collection[nn.Module], base_bytes: int, averages: int, reference: bool, shards: int | None
) -> tuple[Sizes, Sizes]:
    """What one rank always holds, and what it adds during an update, apart from activations.

    `base_bytes` is the denoisers' size as loaded. `shards` is the number of ranks, if the trainer is sharded.
    """
    trained = _trained_parameters(denoisers)
    float32 = _FLOAT32 * sum(each.numel() for each in trained)
    own = sum(each.nbytes for each in trained)
    full = all(each.requires_grad for denoiser in denoisers for each in denoiser.parameters())
    frozen = base_bytes - own * full
    buffers = sum(each.nbytes for denoiser in denoisers for each in denoiser.buffers())
    if shards is None:
        narrow = [each for each in trained if each.dtype != torch.float32]
        held = {"weights": frozen + own, "master weights": _FLOAT32 * sum(each.numel() for each in narrow)}
        held |= {"optimiser state": 2 * float32, "reference": own * reference, "averages": float32 * averages}
        # While an average is applied, a copy of it in the model's dtype exists too.
        return held, {"gradients": float32, "an applied average": sum(each.nbytes for each in narrow) * bool(averages)}
    # Every rank has all of the buffers.
    held = {"weights": frozen + float32 + buffers * (shards - 1), "optimiser state": 2 * float32}
    held |= {"reference": float32 * reference, "averages": float32 * averages}
    working = {"gradients": float32 // shards, "gathered weights": max(map(_gathered_bytes, denoisers))}
    return {name: size // shards for name, size in held.items()}, working


def _gathered_bytes(denoiser: nn.Module) -> int:
    """FSDP holds all that lies outside the blocks, a few blocks, and two copies of one block's float32 gradient."""
    blocks = list(model_blocks(denoiser)) or [denoiser]
    sizes = [sum(each.nbytes for each in block.parameters()) for block in blocks]
    outside = sum(each.nbytes for each in denoiser.parameters()) - sum(sizes)
    gradient = max(_FLOAT32 * sum(each.numel() for each in _trained_parameters([block])) for block in blocks)
    return outside + _GATHERED_BLOCKS * max(sizes) + 2 * gradient


def _trained_parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return [each for module in modules for each in module.parameters() if each.requires_grad]


def _smaller_replicas(config: TrainConfig, ranks: int) -> Iterator[dict[str, Any]]:
    """Settings that leave less of a replica on a GPU, from the cheapest. Some may not suit the model."""
    service = config.serve_config()

    def offloading(*parts: str) -> dict[str, Any]:
        return {"service.offload": list(dict.fromkeys([*service.offload, *parts]))}

    yield offloading("text_encoders")
    for count in (each for each in range(service.parallel.ranks + 1, ranks + 1) if ranks % each == 0):
        spread = {"service.parallel.weights": count}
        spread |= {"service.replicas": ranks // count} if "replicas" in config.service else {}
        yield spread
        yield spread | offloading("text_encoders")
    yield offloading("text_encoders", "idle_denoiser")
    yield offloading("blocks")
    yield offloading("text_encoders", "blocks")


def _changed(section: Any, settings: dict[str, Any]) -> Any:
    """A copy of a config or one of its sections, with other values at these dotted names."""
    for key, value in settings.items():
        first, _, rest = key.partition(".")
        if rest:
            inner = section.get(first, {}) if isinstance(section, dict) else getattr(section, first)
            value = _changed(inner, {rest: value})
        section = section | {first: value} if isinstance(section, dict) else section.model_copy(update={first: value})
    return section


def _halves(size: int) -> list[int]:
    return [size >> halvings for halvings in range(1, size.bit_length())]


def _as_yaml(value: Any) -> str:
    """As an override writes it, in a form that a shell passes on."""
    if isinstance(value, list):
        return f"'[{','.join(value)}]'"
    return "null" if value is None else str(value).lower()


def _of(holder: str, sizes: Sizes) -> Sizes:
    return {f"{holder}: {name}": size for name, size in sizes.items()}


def _nonzero(sizes: Sizes) -> Sizes:
    return {name: size for name, size in sizes.items() if size}
