"""Sampling with rewards: a job's rewards in the trainer or on the service, sampling ahead, and held-out evaluation."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve import devices
from rlserve.errors import ConfigError, RewardError
from rlserve.rewards import check_keys, check_rows, load_reward
from rlserve.rewards.identity import reward_digest
from rlserve.training.advantages import weighted_sum
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.ranks import Ranks
from rlserve.training.reports import Sample


class RewardedBatch(NamedTuple):
    batch: rlserve.Batch
    scores: Tensor  # double [N, rewards], with NaN where a reward could not score a sample
    reward_seconds: float


class RewardMix:
    """A job's rewards with their weights. Each is computed either in this process or by the service."""

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self._config = config
        entries = config.rewards
        self.weights = torch.tensor([entry.weight for entry in entries.values()], dtype=torch.float64)
        self._names = list(entries)
        self._served = [name for name, entry in entries.items() if entry.served]
        self._local = {
            name: load_reward(each.spec, device) for name, each in entries.items() if each.spec and not each.served
        }
        self._specs = config.reward_specs
        # A resumed run compares these to notice a changed reward. `check_service` adds those of a running service.
        self.digests = {name: digest for name, spec in config.reward_specs.items() if (digest := reward_digest(spec))}
        # An evaluation may run beside sampling ahead, and a reward takes one call at a time.
        self._lock = threading.Lock()

    def check_specs(self, curriculum: Curriculum) -> None:
        """Checks the rewards that the config has specs for. Only those of this process can be tried yet."""
        check_keys(list(self._specs.values()))
        for name, spec in self._specs.items():
            check_rows(spec, *curriculum.prompts_and_metadata(), self._local.get(name))

    def check_service(self, client: rlserve.Client, curriculum: Curriculum) -> None:
        if not self._served:
            return
        offered = {reward["name"]: reward for reward in client.status()["rewards"]}
        if missing := [name for name in self._served if name not in offered]:
            has = ", ".join(offered) or "none"
            raise ConfigError(f"reward.{missing[0]} has no spec, and the service's rewards are: {has}", "reward")
        for name in self._served:
            spec = offered[name]["spec"]
            if name not in self._specs and (replicas := offered[name]["replicas"]):
                self.digests[name] = replicas[0].get("digest") or spec
            check_rows(spec, *curriculum.prompts_and_metadata(), partial(client.reward, name))

    def request(self, options: dict[str, Any], *, images: bool) -> dict[str, Any]:
        """The arguments to sample with. Images and metadata travel only if the other side needs them."""
        if self._served:
            return options | {"rewards": self._served, "allow_unscored": True, "images": images or bool(self._local)}
        return {key: value for key, value in options.items() if key != "metadata"}

    def score(self, batch: rlserve.Batch, options: dict[str, Any]) -> RewardedBatch:
        """`batch` is all or part of the reply to `request(options)`."""
        prompts = [batch.prompts[p] for p in batch.prompt_index.tolist()]
        metadata = [options["metadata"][position] for position in batch.positions.tolist()]
        scores = {name: batch.rewards[name] for name in self._served}
        with self._lock:
            began = time.perf_counter()
            for name, reward in self._local.items():
                assert batch.pixels is not None
                pixels = batch.pixels.clone()  # a reward may change its input
                scores[name] = reward(pixels, prompts, metadata, allow_unscored=True)
            seconds = time.perf_counter() - began
        return RewardedBatch(batch, torch.stack([scores[name].double() for name in self._names], dim=1), seconds)

    def sample(self, client: rlserve.Client, lora: Any, options: dict[str, Any]) -> RewardedBatch:
        """Scores each group while the rest denoise. Its pixels are then dropped, since videos would fill the memory."""
        groups = []
        for group in client.stream(lora=lora, **self.request(options, images=False)):
            groups.append(self.score(group, options)._replace(batch=replace(group, images=None, videos=None)))
        groups.sort(key=lambda group: int(group.batch.seeds[0]))  # they finish in any order
        batches, scores, seconds = zip(*groups, strict=True)
        # Each group is a request of its own, and they run side by side.
        timings = {phase: fmean(each.timings.get(phase, 0.0) for each in batches) for phase in batches[0].timings}
        return RewardedBatch(replace(rlserve.Batch.concat(batches), timings=timings), torch.cat(scores), sum(seconds))

    def metrics(self, scores: Tensor) -> dict[str, Any]:
        """The metrics of the weighted sum, and of each reward. Too many unscored samples are an error."""
        total = weighted_sum(scores, self.weights)
        total = total[~total.isnan()]
        unscored = len(scores) - len(total)
        allowed = max(self._config.max_unscored * len(scores), 1) if self._config.max_unscored else 0
        if not len(total) or unscored > allowed:
            failing = (scores.isnan().any(dim=0) & (self.weights != 0)).tolist()
            names = ", ".join(repr(name) for name, fails in zip(self._names, failing, strict=True) if fails)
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
            means = zip(self._names, scores.nanmean(dim=0).tolist(), strict=True)
            metrics["rewards"] = {name: None if math.isnan(mean) else mean for name, mean in means}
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
                self._started[later] = Future()
                work = (policy, later, self._started[later], self._started.get(later - 1))
                # A daemon, so that Ctrl-C doesn't wait for a rollout that nobody wants.
                threading.Thread(target=self._run, args=work, name="rlserve-lookahead", daemon=True).start()
        return self._started.pop(step).result()

    def _run(self, policy: rlserve.Policy, step: int, future: Future[Any], earlier: Future[Any] | None) -> None:
        try:
            devices.select(self.device)  # for the user's rewards
            if earlier is not None:
                earlier.result()  # one at a time: a reward needn't be thread-safe
            future.set_result(self.sample(policy, step))
        except BaseException as error:
            future.set_exception(error)


def evaluate(
    client: rlserve.Client, lora: Any, curriculum: Curriculum, rewards: RewardMix, shown: int, ranks: Ranks
) -> tuple[dict[str, Any], list[Sample]]:
    """Gives the held-out metrics, and about `shown` pictures: one for each of the first prompts, or more if few.

    Each rank samples and rewards its share of the prompts, and all get the whole result.
    """
    per_prompt = max(shown // len(curriculum.held_out), 1)
    own: dict[int, tuple[Tensor, list[Sample]]] = {}  # by the row's place in the file
    for options in curriculum.evaluation(ranks.index, ranks.count):
        earlier = len(own)
        for group in client.stream(lora=lora, **rewards.request(options, images=True)):
            row = ranks.index + ranks.count * (earlier + int(group.positions[0]))
            own[row] = rewards.score(group, options).scores.cpu(), group[:per_prompt].pil() if row < shown else []
    everyone = {row: result for each in ranks.exchange(own) for row, result in each.items()}
    scores, pictures = zip(*(everyone[row] for row in sorted(everyone)), strict=True)
    return rewards.metrics(torch.cat(scores)), [picture for each in pictures for picture in each]
