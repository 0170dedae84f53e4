"""The state of a share, which is all or part of a request, inside the engine.

A `Job` collects the finished samples and ends the share. Each of its samples is a `Row`, which knows what to show
the model and what to do with the prediction. Rows that hold the same `SharedLatent` share its forward passes.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlserve.devices import upload
from rlserve.diffusion.batch import AdapterStamp, Batch
from rlserve.diffusion.families import family_class
from rlserve.diffusion.families.base import Conditioning, Family, unguided
from rlserve.diffusion.plan import Plan, Sample, state_keys
from rlserve.diffusion.samplers import SAMPLERS, Schedule
from rlserve.diffusion.settings import Settings
from rlserve.errors import SampleError
from rlserve.lora.runtime import Stack, weights_key

OnGroup = Callable[[list[int], Tensor], None]  # given some of the plan's indices, and their uint8 images or videos


@dataclass(eq=False, repr=False)
class Job:
    plan: Plan
    settings: Settings
    stack: Stack
    schedule: Schedule
    replica_stamp: Mapping[str, Any]
    on_group: OnGroup | None = None

    def __post_init__(self) -> None:
        plan, stack = self.plan, self.stack
        self.batch_key = plan.sampling.batch_key()
        self.stack_key = tuple((weights.digest, scale) for weights, scale in stack)
        self.weights_key = weights_key(stack)
        self._stamps = tuple(AdapterStamp(None, None, each.digest, scale, full=each.full) for each, scale in stack)
        # A pass shared with other jobs counts in full. "own" is only this job's part of "encode" and "denoise".
        self.timings = {"encode": 0.0, "denoise": 0.0, "decode": 0.0, "own": 0.0}
        self.denoised_at: Any = None  # when a row of it last finished, on the engine's clock
        self.close_timings: Callable[[Job], None] = lambda job: None
        self.adapts_text = any(weights.adapts_text for weights, _ in stack)
        self.future: Future[Batch] = Future()  # stays pending until the end, so that it can be cancelled
        self.groups = {sample.group.id: sample.group for sample in plan.samples}
        self.conditioning: dict[str, Conditioning] = {}  # by group
        self.truncated: dict[str, bool] = {}  # by group, whether its prompt was cut short
        edges = [_edge_key(sample, depth) for sample in plan.samples for depth in range(len(sample.edge_seeds))]
        self.meetings = _Meetings([*map(root_key, plan.samples), *edges])
        self._kept = max(len(group.kept_steps) for group in self.groups.values())
        self._state_index = _state_index(plan, self._kept)
        self._outputs: dict[str, Any] = {}  # tensors, by their fields in `Batch`
        self._pixels_field = "images" if self.settings.frames is None else "videos"
        self._left = len(plan)
        self._group_sizes = Counter(sample.group.id for sample in plan.samples)
        self._group_images: dict[str, dict[int, Tensor]] = {}

    def store(self, index: int, image: Tensor | None, last: SharedLatent) -> None:
        """Copies one finished sample to its place in the reply. The last one sets `future`, which wakes the worker."""
        final = torch.empty(1, 0) if self.settings.sampler is None else last.value  # plain images return no latent
        if not self._outputs:
            self._outputs = self._allocate(last, final.shape[1:], image)
        self._outputs["final_latents"][index] = final[0]
        if last.log_probs:
            self._outputs["log_probs"][index] = torch.stack(last.log_probs)
        if last.states:
            kept = torch.cat(last.states)
            if self._state_index is None:
                self._outputs["states"][index, : len(kept)] = kept
            else:
                self._outputs["states"][self._state_index[index, : len(kept)]] = kept.cpu()
        if last.means:
            self._outputs["means"][index] = torch.cat(last.means)
        if image is not None and self.plan.images:
            self._outputs[self._pixels_field][index] = image
        if image is not None and self.on_group is not None:
            self._collect(index, image.cpu(), self.on_group)
        self._left -= 1
        if self._left == 0:
            self.close_timings(self)  # the copies above have waited for the device
            with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
                self.future.set_result(self._batch())

    def _allocate(self, last: SharedLatent, latent: torch.Size, image: Tensor | None) -> dict[str, Any]:
        count = len(self.plan)
        states = (count, self._kept) if self._state_index is None else (int(self._state_index.max()) + 1,)
        outputs: dict[str, Tensor | None] = {
            "images": None,
            "states": torch.zeros(*states, *latent),
            "final_latents": torch.empty(count, *latent),
            "log_probs": torch.empty(count, len(last.log_probs)),
        }
        if self.plan.means:
            outputs["means"] = torch.empty(count, len(last.means), *latent)
        if self.plan.images and image is not None:
            outputs[self._pixels_field] = torch.empty(count, *image.shape, dtype=torch.uint8)
        return outputs

    def _collect(self, index: int, image: Tensor, on_group: OnGroup) -> None:
        """Hands a group's images on as soon as its last one is there."""
        group = self.plan.samples[index].group
        images = self._group_images.setdefault(group.id, {})
        images[index] = image
        if len(images) == self._group_sizes[group.id]:
            del self._group_images[group.id]
            indices = sorted(images)
            on_group(indices, torch.stack([images[each] for each in indices]))

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def _batch(self) -> Batch:
        samples = self.plan.samples
        place = {key: position for position, key in enumerate(self.groups)}
        rollout = self.settings.sampler is not None
        return Batch(
            **self._outputs,
            state_index=self._state_index,
            leaves=torch.tensor([sample.leaf for sample in samples]) if self.settings.branches else None,
            input_digests=[[image.key for image in group.inputs.images] for group in self.groups.values()],
            step_indices=torch.tensor([sample.group.window for sample in samples], dtype=torch.int64),
            seeds=torch.tensor([sample.seed for sample in samples]),
            noise_seeds=torch.tensor([sample.noise_seed for sample in samples]),
            prompt_index=torch.tensor([place[sample.group.id] for sample in samples]),
            positions=torch.tensor(self.plan.positions),
            prompts=[group.inputs.prompt for group in self.groups.values()],
            negative_prompts=[group.inputs.negative_prompt for group in self.groups.values()],
            conditioning=[self.conditioning[key] if rollout else {} for key in self.groups],
            truncated=[self.truncated.get(key, False) for key in self.groups],
            metadata=[group.metadata for group in self.groups.values()],
            group_ids=list(self.groups),
            settings=self.settings,
            schedule=self.schedule,
            digest=self._stamps[-1].digest if self._stamps else None,
            adapters=self._stamps,
            timings=dict(self.timings),
            **self.replica_stamp,
        ).to("cpu")


class Row(ABC):
    latent: SharedLatent  # set by `start`

    def __init__(self, job: Job, index: int) -> None:
        self.job = job
        self.index = index
        self.sample = job.plan.samples[index]
        self.batch_key = job.batch_key, self.sample.group.inputs.batch_key()  # equal for the rows of a forward pass
        self.started = False
        self.schedule = job.schedule  # the steps that it takes
        self._numbers: Sequence[int] = range(len(job.schedule.timesteps))  # of those steps, in the job's schedule
        self._guided_until = math.inf

    def start(self, family: Family, device: torch.device, conditioning: Conditioning) -> None:
        """Draws the initial latent. It is called as late as possible, since only a started row holds memory."""
        self.latent = SharedLatent(self._first_latent(family, device))
        self._conditioning = conditioning
        self.started = True

    @abstractmethod
    def _first_latent(self, family: Family, device: torch.device) -> Tensor: ...

    @property
    def timestep(self) -> float:
        return self.schedule.timesteps[self.latent.step]

    @property
    def drops_guidance(self) -> bool:
        return self.latent.step >= self._guided_until and "negative_prompt_embeds" in self._conditioning

    @property
    def conditioning(self) -> Conditioning:
        """As `Family.predict` gets it at the next step."""
        return unguided(self._conditioning) if self.drops_guidance else self._conditioning

    @property
    def records_next_step(self) -> bool:
        return self.latent.step in self.sample.group.window

    def model_input(self) -> Tensor:
        return self.latent.value

    @abstractmethod
    def advance(self, prediction: Tensor) -> None: ...

    def catch_up(self) -> None:  # noqa: B027
        """Takes any recorded step whose prediction is there already, from this row's forward pass or another's."""

    @property
    def done(self) -> bool:
        return self.latent.step == len(self.schedule.timesteps)

    def check_finite(self) -> None:
        finite = torch.stack(self.latent.sums).isfinite().tolist()
        if not all(finite):
            step = self._numbers[finite.index(False)]
            raise SampleError(f"the sample with seed {self.sample.seed} turned NaN or infinite at step {step}")
        if self.latent.log_probs and not torch.stack(self.latent.log_probs).isfinite().all():
            raise SampleError(f"the sample with seed {self.sample.seed} has a log-prob that is NaN or infinite")


class ImageRow(Row):
    """Steps with its own copy of the model's scheduler, as the pipeline would for this one prompt and seed."""

    def _first_latent(self, family: Family, device: torch.device) -> Tensor:
        settings, generator = self.job.settings, torch.Generator().manual_seed(self.sample.seed)
        self.scheduler = family.scheduler(settings)
        if type(self.scheduler).__name__.startswith("FlowMatch"):
            # A pipeline has these on the device, where they are rounded to the prediction's dtype before a product.
            self.scheduler.sigmas = upload(self.scheduler.sigmas, device)
        if getattr(self.scheduler, "noise_sampler_seed", 0) is None:
            self.scheduler.noise_sampler_seed = self.sample.seed  # DPMSolverSDE takes no generator
        options: dict[str, Any] = {"generator": generator, **family.step_options}
        taken = inspect.signature(self.scheduler.step).parameters
        self.extra = {name: value for name, value in options.items() if name in taken}
        latent = upload(family.noise(settings, generator, getattr(torch, settings.dtype)), device)
        return latent * getattr(self.scheduler, "init_noise_sigma", 1)

    def model_input(self) -> Tensor:
        if hasattr(self.scheduler, "scale_model_input"):
            return self.scheduler.scale_model_input(self.latent.value, self.scheduler.timesteps[self.latent.step])
        return self.latent.value

    def advance(self, prediction: Tensor) -> None:
        timestep = self.scheduler.timesteps[self.latent.step]
        latent = self.scheduler.step(prediction, timestep, self.latent.value, return_dict=False, **self.extra)[0]
        self.latent.move(latent, prediction)


class RolloutRow(Row):
    """Steps with one of our samplers, in fp32, and records the steps of its window."""

    def __init__(self, job: Job, index: int) -> None:
        super().__init__(job, index)
        assert job.settings.sampler is not None
        self.sampler = SAMPLERS[job.settings.sampler]
        self._generator = torch.Generator()
        self._drawn: tuple[int, int] | None = None  # the generator's seed, and its draws since
        if draft := job.plan.draft:
            # A denoiser knows only its own noise levels, so a draft doesn't step over the start of another's.
            family = family_class(job.settings.family)
            names = [family.denoiser_at(timestep, job.settings) for timestep in job.schedule.timesteps]
            self._numbers = sorted({*job.plan.steps_taken(self.sample.group), names.index(names[-1])})
            self.schedule = job.schedule.only(self._numbers)
            if draft.guided_steps is not None:
                self._guided_until = self.sample.group.window_end + draft.guided_steps

    def _first_latent(self, family: Family, device: torch.device) -> Tensor:
        self._noise = partial(family.noise, self.job.settings, self._generator, torch.float32)
        if self.sample.latent is not None:
            latent = torch.tensor(self.sample.latent.array)[None]
        else:
            self._generator.manual_seed(self.sample.noise_seed)
            latent = self._noise()
            self._drawn = self.sample.noise_seed, 0
        return upload(latent, device)

    def advance(self, prediction: Tensor) -> None:
        if self.records_next_step:
            self.latent.prediction = prediction.to(torch.float32, copy=True)
            self.catch_up()
        else:
            latent = self.latent
            gaussian = self.sampler.step(latent.value, prediction.float(), self.schedule, latent.step, 0.0)
            latent.move(gaussian.mean, prediction)

    def catch_up(self) -> None:
        while self.latent.prediction is not None:
            depth = len(self.latent.log_probs)
            if self.sample.edge_seeds:
                self.latent = self.job.meetings.take(_edge_key(self.sample, depth), self._draw_child)
            else:
                self.latent = self._draw_child()

    def _draw_child(self) -> SharedLatent:
        parent = self.latent
        assert parent.prediction is not None
        level = self.job.settings.noise_level
        gaussian = self.sampler.step(parent.value, parent.prediction, self.schedule, parent.step, level)
        child, following = replace(parent, prediction=None, sums=list(parent.sums)), gaussian.mean
        if level:
            following = following + gaussian.std * upload(self._step_noise(len(parent.log_probs)), following.device)
            child.log_probs += (self.sampler.log_prob(following, gaussian),)
        child.states += (following,) if parent.step - 1 in self.sample.group.window else (parent.value, following)
        if self.job.plan.means:
            child.means += (gaussian.mean,)
        child.move(following, parent.prediction)
        return child

    def _step_noise(self, depth: int) -> Tensor:
        """The noise of a recorded step is its seed's next draw, after an initial latent and those of earlier steps.

        A seed spends that first draw even if its sample starts elsewhere. So it means the same step noise either
        way, and never repeats another sample's initial latent.
        """
        seed = self.sample.edge_seeds[depth] if self.sample.edge_seeds else self.sample.seed
        draw = partial(torch.randn, self.latent.value.shape, generator=self._generator)
        if self._drawn != (seed, depth):
            self._generator.manual_seed(seed)
            self._noise()
            for _ in range(depth):
                draw()
        self._drawn = seed, depth + 1
        return draw()


@dataclass(eq=False)
class SharedLatent:
    """A latent, how far it has come, and what was recorded on the way."""

    value: Tensor  # [1, ...]
    step: int = 0
    # The prediction at a recorded step, where the rows part. Each of them draws its child from it.
    prediction: Tensor | None = None
    # A sum for each step, finite if that step was. They are read at the end, so that no step waits for the device.
    sums: list[Tensor] = field(default_factory=list)
    states: tuple[Tensor, ...] = ()
    log_probs: tuple[Tensor, ...] = ()
    means: tuple[Tensor, ...] = ()

    def move(self, latent: Tensor, prediction: Tensor) -> None:
        self.value = latent
        self.step += 1
        self.sums.append(prediction.sum(dtype=torch.float32) + latent.sum(dtype=torch.float32))


class _Meetings:
    """Keeps a latent that several of a job's rows pass through, until the last of them has it.

    Rows move at their own pace, so the first may have finished before the last starts.
    """

    def __init__(self, keys: Iterable[Hashable]) -> None:
        """`keys` names each latent once for every row that will ask for it."""
        self._expected = Counter(keys)
        self._latents: dict[Hashable, SharedLatent] = {}

    def take(self, key: Hashable, make: Callable[[], SharedLatent]) -> SharedLatent:
        latent = self._latents.pop(key, None) or make()
        self._expected[key] -= 1
        if self._expected[key] > 0:
            self._latents[key] = latent
        return latent


def root_key(sample: Sample) -> Hashable:
    return sample.group.id, sample.start


def _edge_key(sample: Sample, depth: int) -> Hashable:
    return sample.group.id, depth, sample.edge_seeds[depth]


def _state_index(plan: Plan, kept: int) -> Tensor | None:
    """Where each sample of a tree has its latents in the reply, which holds each one once."""
    if plan.sampling.branches is None:
        return None
    places: dict[tuple[str, int, int], int] = {}
    index = []
    for sample in plan.samples:
        keys = state_keys(plan.sampling.branches, sample.group.window, sample.leaf)
        row = [places.setdefault((sample.group.id, *key), len(places)) for key in keys]
        index.append(row + [0] * (kept - len(row)))
    return torch.tensor(index)
