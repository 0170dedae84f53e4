"""The engine's bookkeeping for one request: where finished samples go, and how the request ends."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch
from torch import Tensor

from rlserve.diffusion.batch import AdapterStamp, Batch
from rlserve.diffusion.families.base import Conditioning
from rlserve.diffusion.plan import Plan, Sample, state_keys
from rlserve.diffusion.samplers import Schedule
from rlserve.diffusion.settings import Settings
from rlserve.engine.latents import Meetings
from rlserve.lora.runtime import Stack, weights_key

OnGroup = Callable[[list[int], Tensor], None]  # given some of the plan's indices, and their uint8 images or videos


def root_key(sample: Sample) -> Hashable:
    return sample.group.id, sample.start


def edge_key(sample: Sample, depth: int) -> Hashable:
    return sample.group.id, depth, sample.edge_seeds[depth]


class Job:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        stack: Stack,
        schedule: Schedule,
        replica_stamp: Mapping[str, Any],
        on_group: OnGroup | None = None,
    ) -> None:
        self.plan = plan
        self.settings = settings
        self.schedule = schedule
        self.batch_key = plan.sampling.batch_key()
        self.stack = stack
        self.stack_key = tuple((weights.digest, scale) for weights, scale in stack)
        self.weights_key = weights_key(stack)
        self._stamps = tuple(AdapterStamp(None, None, each.digest, scale, full=each.full) for each, scale in stack)
        # A pass that is shared counts in full. "own" is only this job's part of the encoding and denoising.
        self.timings = {"encode": 0.0, "denoise": 0.0, "decode": 0.0, "own": 0.0}
        self.denoised_at: Any = None  # on the engine's clock: when its latest row to finish did
        self.close_timings: Callable[[Job], None] = lambda job: None
        self.adapts_text = any(weights.adapts_text for weights, _ in stack)
        self.release_weights: Callable[[], None] = lambda: None  # lets the cache evict them again
        self.future: Future[Batch] = Future()  # stays pending until the end, so that it can be cancelled
        self.groups = {sample.group.id: sample.group for sample in plan.samples}
        self.conditioning: dict[str, Conditioning] = {}  # by group
        self.truncated: dict[str, bool] = {}  # likewise: whether its prompt was cut short
        edges = [edge_key(sample, depth) for sample in plan.samples for depth in range(len(sample.edge_seeds))]
        self.meetings = Meetings([*map(root_key, plan.samples), *edges])
        self._replica_stamp = replica_stamp
        self._kept = max(len(group.kept_steps) for group in self.groups.values())
        self._state_index = _state_index(plan, self._kept)
        self._outputs: dict[str, Tensor] = {}
        self._left = len(plan)
        self._on_group = on_group
        self._group_sizes = Counter(sample.group.id for sample in plan.samples)
        self._group_images: dict[str, dict[int, Tensor]] = {}

    def store(
        self,
        index: int,
        image: Tensor | None,
        final: Tensor,
        states: Sequence[Tensor] = (),
        log_probs: Sequence[Tensor] = (),
        means: Sequence[Tensor] = (),
    ) -> None:
        """Copies one finished sample to its place in the reply. The last one completes the job."""
        if self.settings.sampler is None:
            final = torch.empty(1, 0)  # a plain image's reply holds no latents
        if not self._outputs:
            self._outputs = self._allocate(final.shape[1:], len(log_probs), image)
        self._outputs["final_latents"][index] = final[0]
        if log_probs:
            self._outputs["log_probs"][index] = torch.stack(tuple(log_probs))
            kept = torch.cat(tuple(states))
            if self._state_index is None:
                self._outputs["states"][index, : len(kept)] = kept
            else:
                self._outputs["states"][self._state_index[index, : len(kept)]] = kept.cpu()
        if means:
            self._outputs["means"][index] = torch.cat(tuple(means))
        if image is not None and self.plan.images:
            self._outputs["images"][index] = image
        if image is not None and self._on_group is not None:
            self._collect(index, image.cpu(), self._on_group)
        self._left -= 1
        if self._left == 0:
            self.close_timings(self)  # the copies above have waited for the device
            with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
                self.future.set_result(self._batch())

    def _allocate(self, latent: torch.Size, recorded: int, image: Tensor | None) -> dict[str, Tensor]:
        count = len(self.plan)
        states = (count, self._kept) if self._state_index is None else (int(self._state_index.max()) + 1,)
        outputs = {
            "states": torch.zeros(*states, *latent),
            "final_latents": torch.empty(count, *latent),
            "log_probs": torch.empty(count, recorded),
        }
        if self.plan.means:
            outputs["means"] = torch.empty(count, recorded, *latent)
        if self.plan.images and image is not None:
            outputs["images"] = torch.empty(count, *image.shape, dtype=torch.uint8)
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

    def release(self) -> None:
        """Once it has ended. An error's traceback may keep the job, which then mustn't pin its versions' memory."""
        self.stack = ()
        self.release_weights()

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def _batch(self) -> Batch:
        samples = self.plan.samples
        place = {key: position for position, key in enumerate(self.groups)}
        rollout = self.settings.sampler is not None
        video = self.settings.frames is not None
        return Batch(
            images=None if video else self._outputs.get("images"),
            videos=self._outputs.get("images") if video else None,
            state_index=self._state_index,
            leaves=torch.tensor([sample.leaf for sample in samples]) if self.settings.branches else None,
            input_digests=[[image.key for image in group.inputs.images] for group in self.groups.values()],
            states=self._outputs["states"],
            final_latents=self._outputs["final_latents"],
            log_probs=self._outputs["log_probs"],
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
            means=self._outputs.get("means"),
            group_ids=list(self.groups),
            settings=self.settings,
            schedule=self.schedule,
            digest=self._stamps[-1].digest if self._stamps else None,
            adapters=self._stamps,
            timings=dict(self.timings),
            **self._replica_stamp,
        ).to("cpu")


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
