"""Sampling with rewards: a job's rewards in the trainer or on the service, sampling ahead, and held-out evaluation."""

import copy
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

import rlserve
from rlserve import devices
from rlserve.diffusion.settings import Settings
from rlserve.errors import ConfigError, RewardError
from rlserve.rewards import check_keys, check_rows, load_reward
from rlserve.rewards.identity import reward_digest
from rlserve.training.advantages import weighted_sum
from rlserve.training.config import HELD_OUT, TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.ranks import Ranks
from rlserve.training.reports import Sample
from rlserve.waiting import in_background

_FETCHED_BYTES = 1 << 30  # of held-out pixels that may wait in a rank's memory for their rewards
_HeldOut = tuple[int, rlserve.Batch, dict[str, Any]]  # a row's place in its file, its group, and the request's options


class RewardedBatch(NamedTuple):
    batch: rlserve.Batch  # its `rewards` has every reward of the job, with the named outputs
    scores: Tensor  # double [N, rewards], with NaN where a reward could not score a sample
    reward_seconds: float
    drawn: Sequence[dict[str, Tensor]] = ()  # the `rewards` of each group that was drawn before any refill
    refilled: int = 0  # how many of those groups were replaced


class RewardMix:
    """A job's rewards with their weights. Each is computed either in this process or by the service."""

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self._config = config
        self._prefix = ""  # before its rewards' names in `config.all_rewards`, whose keys the attributes below have
        load = cache(partial(load_reward, device=device))
        local = {name: each for name, each in config.all_rewards.items() if not each.served}
        self._local = {name: load(each.spec, per_group=each.per_group) for name, each in local.items() if each.spec}
        self._per_group = {name for name, entry in config.all_rewards.items() if entry.per_group}
        self._specs = config.reward_specs
        # A resumed run compares these to notice a changed reward. `check_service` adds those of a running service.
        self.digests = {name: digest for name, spec in self._specs.items() if (digest := reward_digest(spec))}
        # An evaluation may run beside sampling ahead, and a reward takes one call at a time.
        self._lock = threading.Lock()

    @property
    def weights(self) -> Tensor:
        return torch.tensor([entry.weight for entry in self._config.rewards.values()], dtype=torch.float64)

    def for_evaluation(self) -> "RewardMix":
        mix = copy.copy(self)
        if self._config.held_out:
            mix._config, mix._prefix = self._config.held_out, HELD_OUT
        return mix

    def check_specs(self, curriculum: Curriculum) -> None:
        """Checks the rewards that the config has specs for. Only those of this process can be tried yet."""
        check_keys(list(self._specs.values()))
        for name, spec in self._specs.items():
            self._check_rows(name, spec, curriculum, self._local.get(name))

    def check_service(self, client: rlserve.Client, curriculum: Curriculum) -> None:
        served = {key: key.removeprefix(HELD_OUT) for key, entry in self._config.all_rewards.items() if entry.served}
        offered = {reward["name"]: reward for reward in client.status()["rewards"]} if served else {}
        for key, name in served.items():
            setting = f"{key.removesuffix(name)}reward.{name}"
            if name not in offered:
                has = ", ".join(offered) or "none"
                raise ConfigError(f"{setting} has no spec, and the service's rewards are: {has}", "reward")
            if name in client.group_rewards:
                self._per_group.add(key)
            elif key in self._per_group:
                raise ConfigError(f"{setting} has per_group, and the service's reward doesn't: set it there", "reward")
            spec = offered[name]["spec"]
            if key not in self._specs and (replicas := offered[name]["replicas"]):
                self.digests[key] = replicas[0].get("digest") or spec
            self._check_rows(key, spec, curriculum, partial(client.reward, name))

    def _check_rows(self, name: str, spec: str, curriculum: Curriculum, score: Callable[..., Tensor] | None) -> None:
        """A trial has one blank image, with blank input images. That is no group."""
        inputs = [[Image.new("RGB", (256, 256), "gray")] * len(curriculum.rows[0].images)]
        trial = partial(score, input_images=inputs) if score and name not in self._per_group else None
        check_rows(spec, *curriculum.prompts_and_metadata(name), trial)

    def _scoring(self, options: dict[str, Any], *, served: bool) -> list[str]:
        """The service's rewards, or this process's. The grid has no groups, so those with per_group skip it."""
        names = [name for name, entry in self._config.rewards.items() if entry.served == served]
        return [name for name in names if "n" in options or self._prefix + name not in self._per_group]

    def request(self, options: dict[str, Any], *, images: bool) -> dict[str, Any]:
        """The arguments to sample with. Images and metadata travel only if the other side needs them."""
        if served := self._scoring(options, served=True):
            images = images or bool(self._scoring(options, served=False))
            return options | {"rewards": served, "allow_unscored": True, "images": images}
        return {key: value for key, value in options.items() if key != "metadata"}

    def score(self, batch: rlserve.Batch, options: dict[str, Any]) -> RewardedBatch:
        """`batch` is one group of the reply to `request(options)`, or the grid."""
        prompts, positions = [batch.prompts[p] for p in batch.prompt_index.tolist()], batch.positions.tolist()
        metadata, inputs = [options["metadata"][position] for position in positions], None
        if "input_images" in options and any(reward.reads_input_images for reward in self._local.values()):
            inputs = [[image.pil() for image in options["input_images"][position]] for position in positions]
        rewards = dict.fromkeys(self._config.rewards, torch.full([len(batch)], torch.nan)) | batch.rewards
        with self._lock:
            began = time.perf_counter()
            for name in self._scoring(options, served=False):
                assert batch.pixels is not None
                reward, pixels = self._local[self._prefix + name], batch.pixels.clone()  # it may change its input
                rewards |= reward.outputs(name, pixels, prompts, metadata, inputs, allow_unscored=True)
            seconds = time.perf_counter() - began
        return RewardedBatch(replace(batch, rewards=rewards), self._table(rewards), seconds)

    def _table(self, rewards: dict[str, Tensor]) -> Tensor:
        return torch.stack([rewards[name].double() for name in self._config.rewards], dim=1)

    def sample(
        self, client: rlserve.Client, lora: Any, places: Sequence[int], options: Callable[..., dict[str, Any]]
    ) -> RewardedBatch:
        """Samples the step's groups with the numbers `places`, from `options(places, round)`.

        A round of refilling draws a new prompt for each group of equal rewards, and keeps it if its rewards differ.
        What a group gets depends only on its number, so ranks needn't agree on anything.
        """
        groups: dict[int, rlserve.Batch] = {}
        first: list[rlserve.Batch] = []
        wanted, seconds = list(places), 0.0
        for refill in range(self._config.rollout.refill + 1):
            asked = options(wanted, refill)
            # Each group is scored while the rest denoise. Its pixels are dropped, since videos would fill the memory.
            for batch in client.stream(lora=lora, **self.request(asked, images=False)):
                group, place = self.score(batch, asked), wanted[int(batch.positions[0])]
                seconds += group.reward_seconds
                if not (refill and self._is_flat(group.batch)):
                    positions = torch.full_like(batch.positions, places.index(place))
                    groups[place] = replace(group.batch, images=None, videos=None, positions=positions)
            batches = sorted(groups.values(), key=lambda batch: int(batch.seeds[0]))  # they finish in any order
            first = first or batches
            if not (wanted := [place for place in wanted if self._is_flat(groups[place])]):
                break
        # Each group is a request of its own, and they run side by side.
        timings = {phase: fmean(each.timings.get(phase, 0.0) for each in batches) for phase in batches[0].timings}
        batch = replace(rlserve.Batch.concat(batches), timings=timings)
        refilled = sum(each not in first for each in batches)
        return RewardedBatch(batch, self._table(batch.rewards), seconds, [each.rewards for each in first], refilled)

    def _is_flat(self, group: rlserve.Batch) -> bool:
        """Whether the rewards that give the group its advantages are equal."""
        totals = weighted_sum(scores := self._table(group.rewards), self.weights)
        separately = self._config.update.normalize_rewards == "separately"
        values = (scores[:, self.weights != 0] if separately else totals)[~totals.isnan()]
        return bool((values == values[:1]).all())

    def metrics(self, groups: Sequence[dict[str, Tensor]]) -> dict[str, Any]:
        """From each group's `rewards`: the means of the weighted sum, of each reward, and of the named outputs.

        Too many unscored samples are an error.
        """
        scores = torch.cat([self._table(each) for each in groups])
        total = weighted_sum(scores, self.weights)
        total = total[~total.isnan()]
        unscored = len(scores) - len(total)
        allowed = max(self._config.max_unscored * len(scores), 1) if self._config.max_unscored else 0
        if not len(total) or unscored > allowed:
            failing = (scores.isnan().any(dim=0) & (self.weights != 0)).tolist()
            names = ", ".join(repr(name) for name, fails in zip(self._config.rewards, failing, strict=True) if fails)
            raise RewardError(
                f"{unscored} of {len(scores)} samples got no score from {names}, and max_unscored is "
                f"{self._config.max_unscored}. The reward's log says why. Mend that, or raise max_unscored"
            )
        metrics: dict[str, Any] = {
            "reward": float(total.mean()),
            "reward_std": float(total.std()) if len(total) > 1 else 0.0,
            "unscored": unscored,
        }
        if not isinstance(self._config.reward, str):  # the user has named them
            means = zip(self._config.rewards, scores.nanmean(dim=0).tolist(), strict=True)
            metrics["rewards"] = {name: None if math.isnan(mean) else mean for name, mean in means}
        for key in sorted({key for each in groups for key in each} - self._config.rewards.keys()):
            values = torch.cat([each[key].double() for each in groups if key in each])
            metrics.setdefault("outputs", {})[key] = float(values.nanmean())
        return metrics


@dataclass
class Lookahead:
    """Samples the next steps on a thread while the current step trains.

    Step s is sampled by the policy of step s - `staleness`, or by this attempt's first policy if that is later.
    """

    sample: Callable[[rlserve.Policy, int], RewardedBatch]
    staleness: int
    steps: int
    device: torch.device
    _started: dict[int, Future[RewardedBatch]] = field(default_factory=dict)

    def take(self, policy: rlserve.Policy, step: int) -> RewardedBatch:
        if self.staleness == 0:
            return self.sample(policy, step)
        for later in range(step, min(step + self.staleness + 1, self.steps)):
            if later not in self._started:
                self._started[later] = in_background(self._run, policy, later, self._started.get(later - 1))
        return self._started.pop(step).result()

    def _run(self, policy: rlserve.Policy, step: int, earlier: Future[Any] | None) -> RewardedBatch:
        devices.select(self.device)  # for the user's rewards
        if earlier is not None:
            earlier.result()  # one at a time: a reward needn't be thread-safe
        return self.sample(policy, step)


class Evaluation:
    """The held-out samples of one policy. Each rank samples and rewards its share of the prompts."""

    def __init__(self, client: rlserve.Client, lora: Any, curriculum: Curriculum, mix: RewardMix, ranks: Ranks) -> None:
        self._curriculum, self._rewards, self._ranks = curriculum, mix.for_evaluation(), ranks
        self._groups = self._sample(client, lora)
        self._fetched: Future[list[_HeldOut]] | None = None

    def fetch_ahead(self, like: Settings) -> None:
        """Starts sampling on a thread, if there is room for this rank's samples at the size in `like`.

        The rewards wait for `finish`, since the update may need their device.
        """
        samples = self._curriculum.held_out_samples / self._ranks.count
        if samples * 3 * like.height * like.width * (like.frames or 1) <= _FETCHED_BYTES:
            self._fetched = in_background(list, self._groups)

    def finish(self, shown: int) -> tuple[dict[str, Any], list[Sample]]:
        """Gives every rank the metrics, and about `shown` pictures, which are of the first prompts."""
        per_prompt = max(shown // len(self._curriculum.held_out), 1)
        own: dict[int, tuple[dict[str, Tensor], list[Sample]]] = {}
        for row, group, options in self._fetched.result() if self._fetched else self._groups:
            pictures: list[Sample] = group[:per_prompt].pil() if row < shown else []
            own[row] = self._rewards.score(group, options).batch.rewards, pictures
        everyone = {row: result for each in self._ranks.exchange(own) for row, result in each.items()}
        scores, shown_pictures = zip(*(everyone[row] for row in sorted(everyone)), strict=True)
        return self._rewards.metrics(scores), [picture for each in shown_pictures for picture in each]

    def _sample(self, client: rlserve.Client, lora: Any) -> Iterator[_HeldOut]:
        rank, ranks, earlier = self._ranks.index, self._ranks.count, 0
        for options in self._curriculum.evaluation(rank, ranks):
            for group in client.stream(lora=lora, **self._rewards.request(options, images=True)):
                row = rank + ranks * (earlier + int(group.positions[0]))
                yield row, replace(group, conditioning=[{}]), options  # embeddings can outweigh the pixels
            earlier += len(options["prompts"])
