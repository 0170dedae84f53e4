"""The training loop: publish, sample and reward groups, update. It reaches the service only through the client."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import rlserve
from rlserve import user_code
from rlserve.algorithms import Algorithm, StepRewards
from rlserve.errors import ConfigError, RLServeError
from rlserve.lora import Adapter
from rlserve.protocol.replies import PHASES
from rlserve.training.advantages import weighted_sum
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.memory import choose_layout
from rlserve.training.model import Denoisers, build_model, read_start
from rlserve.training.preflight import check_agreement, check_denoisers_train, check_job, describe_cut_prompts
from rlserve.training.ranks import Ranks
from rlserve.training.reports import Callback, Console
from rlserve.training.resuming import choose_revision, read_curriculum, with_its_clip_range
from rlserve.training.rollouts import Evaluation, Lookahead, RewardedBatch, RewardMix
from rlserve.training.run import Run, settings_so_far
from rlserve.training.score import pass_rules
from rlserve.training.service import WeightSync, open_service
from rlserve.training.turns import Turns
from rlserve.training.update import update


def train(config: TrainConfig, out: Path, callbacks: Sequence[Callback] = ()) -> None:
    """Runs the job as one of its ranks, or resumes the one in `out`."""
    with Ranks() as ranks:
        _train(config, Path(out).expanduser(), ranks, callbacks if ranks.first else ())


def _train(config: TrainConfig, out: Path, ranks: Ranks, callbacks: Sequence[Callback]) -> None:
    saved = settings_so_far(out)
    config = with_its_clip_range(config, saved)
    curriculum = read_curriculum(config, saved)
    Console(ranks.first).say(f"Loading the rewards, and checking the job against {config.model}")
    rewards = RewardMix(config, ranks.device)
    # The run's folder keeps the revision as it was written. Everything that loads the model gets the commit.
    as_written = config
    config = config.model_copy(update={"revision": ranks.on_first(lambda: choose_revision(as_written, out))})
    check_job(config, curriculum, ranks.count, saved)
    rewards.check_specs(curriculum)
    start = read_start(config)

    with Run(as_written, curriculum, out, ranks, start) as run:
        if run.finished:
            return
        run.check_rewards(rewards.digests)
        layout, memory = ranks.on_first(lambda: choose_layout(config, curriculum, start, ranks.count, ranks.device))
        if memory:
            run.say(memory)
        run.say("Loading the trainer's model")
        model, optimizer = build_model(config, ranks.device, start, ranks if layout.shards else None)
        with _showing_own_line(config):
            algorithm = config.algorithm_class(config, model)
        run.restore(algorithm, optimizer, config.revision)
        turns = Turns(config, layout, ranks, algorithm, optimizer)
        run.say("Connecting to the service" if config.connect else "Waiting for the service to start and load it too")
        with turns.serving(open_service(config, ranks)) as client, run.saving_on_failure():
            with turns.sampling():
                rewards.check_service(client, curriculum)
            run.begin(client, rewards.digests)
            loop = TrainingLoop(config, client, algorithm, optimizer, curriculum, rewards, run, ranks, turns)
            if start is not None and config.lora.under:
                loop.weights.publish_under(start)
            run.console.begin(run.start, config.steps)
            for step in range(run.start, config.steps):
                run.record(metrics := loop.step(step), wait=bool(callbacks))
                for callback in callbacks:
                    callback(copy.deepcopy(metrics))
            loop.finish(start)


@contextlib.contextmanager
def _showing_own_line(config: TrainConfig) -> Iterator[None]:
    """Reports an error in a user's algorithm as one in a reward is reported: with the user's line."""
    try:
        yield
    except Exception as error:
        if ":" not in config.algorithm or not user_code.own_frames(error):
            raise
        name = config.as_written(config.algorithm)
        raise RLServeError(f"the algorithm {name} failed: {user_code.failure(error)}") from error


@dataclass
class TrainingLoop:
    config: TrainConfig
    client: rlserve.Client
    algorithm: Algorithm
    optimizer: torch.optim.Optimizer
    curriculum: Curriculum
    rewards: RewardMix
    run: Run
    ranks: Ranks
    turns: Turns

    def __post_init__(self) -> None:
        config, client, algorithm, ranks = self.config, self.client, self.algorithm, self.ranks
        self.weights = WeightSync(client, algorithm, config, ranks)
        self.lookahead = Lookahead(self._sample, config.rollout.staleness, config.steps, ranks.device)
        self._probed_step = 0  # a denoising step that the trainer's model can take
        if config.rollout.ending_steps or isinstance(algorithm.model, Denoisers):
            with self.turns.sampling():
                sigmas, self._probed_step = ranks.on_first(self._learn_schedule)
            self.curriculum.use_schedule(sigmas)

    def step(self, step: int) -> dict[str, Any]:
        """Gives the step's metrics. `step` counts the updates before this one."""
        config, ranks = self.config, self.ranks
        began = time.perf_counter()
        policy = self.weights.publish_for_rollouts(step)
        publish_seconds = time.perf_counter() - began

        evaluates = config.evaluation is not None and step % config.evaluation.every == 0
        # The service is idle during the update, unless it sleeps. Only an adapter's finished step has a copy that
        # outlasts the update, and can still be saved as the best one.
        beside_update = evaluates and step > self.run.start and not (config.full or self.turns.sleeps)
        if evaluates and not beside_update:
            self._evaluate(step)

        began = time.perf_counter()
        with self.turns.sampling():
            batch, scores, reward_seconds, drawn, refilled = self.lookahead.take(policy, step)
            probe = self._with_log_probs(policy, batch) if step == self.run.start else None
        if step == self.run.start:
            # The service's defaults may set the length at which prompts are cut, so it is read from the batch.
            for line in describe_cut_prompts(config, self.curriculum, batch.settings) if ranks.first else ():
                self.run.say(line)
        everyone = ranks.gather(scores)
        # Refilling drops the groups that are all right or all wrong, so the metrics are those of the first draw.
        reward_metrics = self.rewards.metrics([group for own in ranks.exchange(drawn) for group in own])
        if config.rollout.refill:
            reward_metrics["refilled"] = sum(ranks.exchange(refilled))
        staleness = step - (batch.step or 0)
        phase_seconds = self._phase_seconds(batch)
        self.weights.wait_for_ema()  # these two have gone on beside the rollout
        self.run.wait_for_checkpoint()
        waited = time.perf_counter() - began
        finish_evaluation = self._start_evaluation(step, beside=batch) if beside_update else None

        began = time.perf_counter()
        rate = config.update.learning_rate * config.update.schedule.factor(step, config.steps)
        metrics = {"step": step + 1, **reward_metrics, "version": batch.version, "staleness": staleness}
        metrics["learning_rate"] = self.optimizer.param_groups[0]["lr"] = rate
        with self.turns.updating(), ranks.together():
            if probe is not None:
                with self.algorithm.sampling_weights():
                    check_agreement(self.algorithm.model, probe, self.algorithm.max_gap)
            with _showing_own_line(config):
                rewards = StepRewards(scores.unflatten(0, (-1, config.rollout.n)), everyone, self.rewards.weights)
                self._update(batch, rewards, metrics)
        update_seconds = time.perf_counter() - began
        if finish_evaluation:
            finish_evaluation()
        return metrics | {
            "publish_seconds": publish_seconds,
            # When sampling ahead, the rewards were computed on another thread, mostly before this step began to wait.
            "rollout_seconds": waited if config.rollout.staleness else waited - reward_seconds,
            "phase_seconds": phase_seconds,
            "reward_seconds": reward_seconds,
            "update_seconds": update_seconds,
        }

    def _update(self, batch: rlserve.Batch, rewards: StepRewards, metrics: dict[str, Any]) -> None:
        """Adds the update's statistics to `metrics`."""
        algorithm, scored = self.algorithm, ~rewards.total.flatten().isnan()
        advantages = algorithm.advantages(batch, rewards).float()
        max_gap = math.inf if metrics["staleness"] else algorithm.max_gap  # older weights give other log-probs
        statistics = update(algorithm, self.optimizer, batch, advantages, self.ranks, scored, max_gap)
        if taken := statistics.keys() & metrics.keys():
            raise ConfigError(f"the algorithm's statistic {min(taken)} would replace the job's own: rename it")
        metrics |= statistics
        if self.config.ema:
            algorithm.averages["ema"].update(self.config.ema.decay)
        algorithm.after_update(metrics["step"], dict(metrics))

    def finish(self, start: Adapter | None) -> None:
        """The last evaluation, the final weights, and the images before and after."""
        final = self.weights.publish_result(self.config.steps)
        if self.config.evaluation:
            self._evaluate(self.config.steps)
        written = self.run.write_weights()
        with self.turns.sampling():
            self.ranks.on_first(lambda: self._compare(start, final, written))

    def _compare(self, start: Adapter | None, final: rlserve.Policy, written: list[str]) -> None:
        first = self.weights.under
        if start is not None and self.config.lora.start_from:
            first = self.client.publish(self.config.scratch_name, start, keep=1)
        grid = self.curriculum.grid()
        request = self.rewards.request(grid, images=True)
        before = self.rewards.score(self.client.rollout(lora=first, **request), grid)
        after = self.rewards.score(self.client.rollout(lora=self.weights.stacked(final), **request), grid)
        totals = weighted_sum(torch.stack([before.scores, after.scores]), self.rewards.weights)
        means = totals[:, ~totals.isnan().any(dim=0)].mean(dim=1).tolist()  # on the same seeds
        inputs = [[image.pil() for image in images] for images in grid.get("input_images", ())]
        self.run.finish(written, before.batch, after.batch, means, inputs)

    def _phase_seconds(self, batch: rlserve.Batch) -> dict[str, float]:
        """Where a group's time in the service went, as the mean over all ranks' groups."""
        own = torch.tensor([[batch.timings.get(phase, 0.0) for phase in PHASES]])
        means = self.ranks.gather(own).mean(dim=0).tolist()
        return {phase: seconds for phase, seconds in zip(PHASES, means, strict=True) if phase in batch.timings}

    def _learn_schedule(self) -> tuple[list[float], int]:
        """The rollouts' sigmas, and the first step that a trained denoiser takes.

        They come from the service, since its own defaults for size and shift may change them.
        """
        sample = self.client.rollout(lora=None, **self.curriculum.single_sample())
        model = self.algorithm.model
        step = check_denoisers_train(model, sample, self.config) if isinstance(model, Denoisers) else 0
        assert sample.schedule.sigmas is not None
        return sample.schedule.sigmas[:-1], step

    def _with_log_probs(self, policy: rlserve.Policy, batch: rlserve.Batch) -> rlserve.Batch:
        """A few samples for the parity check. One more is drawn, unless the model can score the batch's own steps."""
        if batch.log_probs.shape[1] and not pass_rules(self.algorithm.model).left_out:
            return batch[: self.config.update.micro_batch_size]
        sampler = "sde" if batch.schedule.sigmas else "ddim"
        recorded: dict[str, Any] = {"sampler": sampler, "noise_level": 0.7, "window": [self._probed_step]}
        return self.client.rollout(lora=self.weights.stacked(policy), **self.curriculum.single_sample() | recorded)

    def _sample(self, policy: rlserve.Policy, step: int) -> RewardedBatch:
        places = range(self.config.rollout.groups)[self.ranks.index :: self.ranks.count]
        options = partial(self.curriculum.rollout, step)
        return self.rewards.sample(self.client, self.weights.stacked(policy), places, options)

    def _evaluate(self, step: int) -> None:
        if not self.run.has_evaluation(step):
            self._start_evaluation(step)()

    def _start_evaluation(self, step: int, beside: rlserve.Batch | None = None) -> Callable[[], None]:
        """Gives the function that finishes and records it. The service may sample it `beside` a batch's update."""
        policy = self.weights.evaluated(step)
        evaluation = Evaluation(self.client, self.weights.stacked(policy), self.curriculum, self.rewards, self.ranks)
        if beside is not None:
            evaluation.fetch_ahead(beside.settings)

        def finish() -> None:
            began = time.perf_counter()
            with self.turns.sampling():
                metrics, pictures = evaluation.finish(self.config.grid.images)
            metrics |= {"adapter": policy.name, "digest": policy.digest, "seconds": time.perf_counter() - began}
            self.run.record_evaluation({"step": step, **metrics}, pictures)

        return finish
