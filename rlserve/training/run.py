"""A run's folder and its lines of progress. Every rank calls its methods, and the first rank prints and writes.

Sharded full weights are written by all ranks together. Any other weights can be saved by any one rank after a failure.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import math
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

import filelock
import torch
from PIL import Image

import rlserve
from rlserve.algorithms import Algorithm
from rlserve.config import token_place
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.loading.identity import base_checksum
from rlserve.diffusion.models import inspect_model
from rlserve.errors import ConfigError, RLServeError, StorageError
from rlserve.files import failing_as, flush, make_folder
from rlserve.lora import Adapter
from rlserve.training import checkpoints, reports, resuming
from rlserve.training.checkpoints import ADAPTER, EMA, EXPORT, WEIGHTS, AdapterFiles, FullWeightsFiles
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.ranks import Ranks
from rlserve.training.resuming import Changes, SavedSettings, read_record, record_base, write_json
from rlserve.training.score import pass_rules
from rlserve.waiting import in_background

T = TypeVar("T")
log = logging.getLogger("rlserve")
SETTINGS, METRICS, EVALUATIONS, RESULT = "run.json", "metrics.jsonl", "evaluation.jsonl", "result.json"
PLOT, GRID, SAMPLES = "reward.png", "before_after.png", "evaluation"
CHECKPOINTS, BEST, REWARDS, CHANGES = "checkpoints", "best", "rewards.json", "changes.jsonl"


def settings_so_far(out: Path) -> dict[str, Any]:
    """The `run.json` of a run in `out` that has trained. Otherwise it is empty."""
    trained = (out / METRICS).exists() or (out / CHECKPOINTS).exists()
    return (_read_json(out / SETTINGS) if trained else None) or {}


class Run:
    def __init__(
        self, config: TrainConfig, curriculum: Curriculum, out: Path, ranks: Ranks, start: Adapter | None = None
    ) -> None:
        self._config = config
        self._out = out
        self._ranks = ranks
        self.console = reports.Console(ranks.first)
        self.say = self.console.say
        self._writers = ranks.alone()  # those that write the weights together
        self._settings = SavedSettings(config, curriculum, start)
        self._rows_have_negatives = any(row.metadata.get("negative_prompt") for row in curriculum.rows)
        self._lock = filelock.FileLock(self._out / ".lock", blocking=False)
        self._metrics = reports.StepLog(self._out / METRICS)
        self._evaluations = reports.StepLog(self._out / EVALUATIONS)
        self._trackers = reports.Trackers()
        self._last_finished: checkpoints.Snapshot | None = None
        self._saving: futures.Future[None] | None = None
        self._changes: Changes = {}  # from the last attempt's settings, of those that may change
        self.start = 0
        self.finished = False

    def __enter__(self) -> Run:
        try:
            self.start, self.finished = self._ranks.on_first(self._open)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self.console.close()
        self._trackers.close()

    def _open(self) -> tuple[int, bool]:
        out, steps = self._out, self._config.steps
        with self._writing():
            make_folder(out)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise ConfigError(f"another run is writing to {out}: choose another --out", "out") from None
            outputs: tuple[str, ...] = METRICS, CHECKPOINTS, ADAPTER, EXPORT, PLOT, GRID, RESULT
            if not (out / SETTINGS).exists():  # an attempt that failed in its first step leaves no more than these
                outputs += (EVALUATIONS, SAMPLES, BEST) if self._config.evaluation else ()
                outputs += (EMA,) if self._config.ema else ()
                outputs += (WEIGHTS,) if self._config.full else ()
            if held := [name for name in outputs if (out / name).exists()]:
                self._check_same_run(held[0])
            else:
                write_json(out / SETTINGS, {"format": resuming.FORMAT, **self._settings.values})
            start = max(checkpoints.saved(out / CHECKPOINTS), default=0)
        if start > steps:
            raise ConfigError(f"the run in {out} is at step {start}, past steps: {steps}. Choose another --out", "out")
        has_result = _read_json(out / RESULT) is not None
        if has_result and start == 0:
            raise ConfigError(f"{out} holds a finished run without its checkpoints: choose another --out", "out")
        if finished := start == steps and has_result:
            self._refuse(self._changes)  # no step is left that they could apply to
            self.say(f"The run in {out} has finished its {steps} steps. Raise `steps`, or choose another --out.")
        return start, finished

    def _check_same_run(self, held: str) -> None:
        if (before := _read_json(self._out / SETTINGS)) is None:
            raise ConfigError(f"{self._out} holds {held} but no {SETTINGS}: choose another --out", "out")
        self._changes = self._settings.changes_from(before, self._out / SETTINGS)
        self._refuse({key: change for key, change in self._changes.items() if not key.startswith(resuming.MAY_CHANGE)})
        if "format" not in before and self._config.update.kl and self._config.rollout.sampler != "sde":
            self.say(
                "This run began under an rlserve that multiplied the KL by the step's length for every sampler. "
                "Unless its sampler is sde, update.kl weighs more from here on."
            )
        if resuming.COLUMNS not in before and self._rows_have_negatives:
            self.say("This run began under an rlserve that ignored the rows' negative_prompt. It still does.")

    def _refuse(self, changes: Changes) -> None:
        if changes:
            listed = "; ".join(f"{key} was {was}, now {now}" for key, (was, now) in list(changes.items())[:4])
            raise ConfigError(f"{self._out} holds a run with other settings ({listed}): choose another --out", "out")

    def restore(self, algorithm: Algorithm, optimizer: torch.optim.Optimizer, revision: str | None) -> None:
        """Loads the newest checkpoint into these, and remembers them for the checkpoints to come."""
        self._algorithm, model, averages = algorithm, algorithm.model, algorithm.averages
        table = inspect_model(self._config.model, revision)[1]  # read now, so that saving needs none of its files
        kind = FullWeightsFiles if self._config.full else AdapterFiles
        if self._config.full and pass_rules(model).ranks:
            self._writers = self._ranks
        self._files: AdapterFiles | FullWeightsFiles = kind(model, optimizer, averages, table, self._writers)
        path = checkpoints.saved(self._out / CHECKPOINTS).get(self.start)
        if (self.start and path is None) or (self._writers.count > 1 and not (self._out / SETTINGS).exists()):
            raise ConfigError(f"rank {self._ranks.index} can't see {self._out}: all ranks must share it", "out")
        with self._ranks.together():
            checksum = base_checksum(model, "bfloat16")  # the same whether they were loaded in float32 or bfloat16
        with self._writing():
            self._ranks.on_first(lambda: record_base(self._config, revision, checksum, self._out, self.start > 0))
        if self.start and path:
            algorithm.state |= self._files.load(path).get("state") or {}
            self.say(f"Resuming from {path}")

    def check_rewards(self, digests: Mapping[str, str]) -> list[str]:
        """Refuses a reward that has changed since the checkpoint, or gives its name if the user allows that."""
        recorded = self._recorded_rewards()
        changed = [name for name, digest in digests.items() if recorded.get(name, digest) != digest]
        if changed and not self._config.allow_changed_reward:
            raise ConfigError(
                f"the code or model of {', '.join(map(repr, changed))} has changed since the run in {self._out} began, "
                "so its scores can't be compared with the earlier ones. Restore the reward, choose another --out, or "
                "add allow_changed_reward=true to go on with the new one",
                "reward",
            )
        return changed

    def _recorded_rewards(self) -> dict[str, str]:
        return read_record(self._out / REWARDS) if self.start else {}

    def begin(self, client: rlserve.Client, reward_digests: Mapping[str, str]) -> None:
        """Call it once the job is sure to run. Until then, an earlier attempt's logs and results aren't touched."""
        self.say(f"Service    {client.url}")
        self.say(f"Live page  {client.url.rstrip('/')}/")
        if client.dashboard_url:
            self.say(f"Dashboard  {client.dashboard_url} (its token is in {token_place()})")
        changed = self._ranks.on_first(lambda: self.check_rewards(reward_digests))
        self._ranks.on_first(lambda: self._record_draft(client.status()["draft"]))
        if self._ranks.first:
            with self._writing():
                self._rewind()
                self._record_changes()
                if changed:
                    self.say(f"From step {self.start + 1} on, the run has a changed reward: {', '.join(changed)}")
                    self._set_best_aside()
                # A reward whose replicas are down has no digest for the moment, and keeps its earlier one.
                write_json(self._out / REWARDS, {**self._recorded_rewards(), **reward_digests})
            self._trackers.start(self._config.trackers, self._out, self._settings.values, self.start and self.start + 1)

    def _record_draft(self, draft: Mapping[str, Any]) -> None:
        """It is the one setting of the service that changes the rewards, so a run of drafts resumes only under it."""
        config, before = self._config, read_record(self._out / SETTINGS)
        now = dict(resuming.flattened(draft, resuming.DRAFT))
        if self.start and config.algorithm_class.rollout_options(config, self.start).get("draft", config.rollout.draft):
            self._refuse({key: (before[key], now[key]) for key in now if before.get(key, now[key]) != now[key]})
        with self._writing():
            write_json(self._out / SETTINGS, before | now)

    def _record_changes(self) -> None:
        for key, (was, now) in self._changes.items():
            self.say(f"From step {self.start + 1} on, {key} is {now}; it was {was}")
            record = {"step": self.start + 1, "setting": key, "was": was, "now": now}
            reports.StepLog(self._out / CHANGES).append(record)
            write_json(self._out / SETTINGS, read_record(self._out / SETTINGS) | {key: now})

    def _set_best_aside(self) -> None:
        """The best checkpoint's held-out reward can't be compared with those of a changed reward."""
        best, aside = self._out / BEST, self._out / f"{BEST}-until-step-{self.start:06d}"
        if aside.exists():  # the reward has changed twice at this step; the checkpoint still has those weights
            shutil.rmtree(best, ignore_errors=True)
        elif best.exists():
            best.rename(aside)
            self.say(f"The best checkpoint under the earlier reward is in {aside}")

    def _rewind(self) -> None:
        """Steps after the checkpoint will run again, so their lines are set aside."""
        (self._out / RESULT).unlink(missing_ok=True)
        if count := self._metrics.rewind(self.start):
            self.say(f"No checkpoint holds the last {count} steps. They run again; see {self._metrics.discarded}")
        if self._config.evaluation:
            # Before its first step a run may change any setting, so an evaluation of step 0 may be of another job.
            self._evaluations.rewind(self.start or -1)
            if self.start == 0 and (untrained := checkpoints.saved(self._out / BEST).get(0)):
                checkpoints.discard(untrained)

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Whatever ends the block early, the last finished step is checkpointed before the error goes on.

        Any rank that holds all the weights does this, since the first may be stuck waiting for the one that failed.
        """
        try:
            yield
        except BaseException as failure:
            try:
                try:
                    self._save_after(failure)
                except KeyboardInterrupt:  # a launcher signals every rank when one ends, perhaps during this save
                    self._save_after(failure)
            except RLServeError as error:  # the first error is the one to raise
                log.error("the steps since the last checkpoint are lost: %s", error)
            advice = "The run has no checkpoint yet, so the same command starts it again."
            if found := checkpoints.saved(self._out / CHECKPOINTS):
                advice = f"Step {max(found)} is saved in {found[max(found)]}. Run the same command to resume from it."
            self.say(advice, sys.stderr)  # Ctrl-C also ends a `tee` that reads the standard output
            raise

    def _save_after(self, failure: BaseException) -> None:
        futures.wait([self._saving] if self._saving else [])
        if (snapshot := self._last_finished) is None:
            return
        if self._writers.regroup(failure, (snapshot.step, snapshot.is_current())):
            with self._writers.together(), self._writing():
                self._save(snapshot)
        elif snapshot.step not in checkpoints.saved(self._out / CHECKPOINTS):
            raise StorageError("the full weights are sharded, and not all ranks can take part in saving them")

    def _save(self, snapshot: checkpoints.Snapshot) -> None:
        folder = self._out / CHECKPOINTS
        lock = filelock.FileLock(self._out / ".checkpoints.lock")  # ranks that save alone may fail together
        with lock if self._writers.first else contextlib.nullcontext():
            if snapshot.step > self._writers.on_first(lambda: max(checkpoints.saved(folder), default=0)):
                if not snapshot.is_current():
                    raise StorageError("the optimiser had already changed the full weights")
                # A checkpoint's steps don't run again, so their lines must last.
                self._writers.on_first(lambda: flush(self._out / METRICS))
                snapshot.save(folder, self._config.checkpoint.keep)

    def _snapshot(self, step: int) -> checkpoints.Snapshot:
        state = json.loads(json.dumps(self._algorithm.state, default=repr))
        if any(each != self._algorithm.state for each in self._ranks.exchange(state)):
            raise ConfigError("the algorithm's state must be equal on all ranks, and stay as it is in JSON")
        with self._ranks.together():
            return dataclasses.replace(self._files.snapshot(step), state=state)

    def _by_writers(self, work: Callable[[], T]) -> T:
        """Has the weights written: by all ranks if they must, and otherwise by the first."""
        with self._writing():
            if self._writers is not self._ranks:
                return self._ranks.on_first(work)
            with self._ranks.together():
                return work()

    def record(self, metrics: dict[str, Any], wait: bool = False) -> None:
        """Call it when a step has finished. Unless told to `wait`, it writes an adapter's checkpoint on a thread."""
        step, config = metrics["step"], self._config
        snapshot = self._snapshot(step)  # for a failure in the next step
        self.console.step(metrics)
        with self._writing():
            self._ranks.on_first(lambda: self._metrics.append(metrics))
        self._last_finished = snapshot
        self._trackers.log("train", metrics)
        if step == config.steps or (config.full and step % config.checkpoint.every == 0):
            self._by_writers(lambda: self._save_and_plot(snapshot))
        elif step % config.checkpoint.every == 0 and self._ranks.first:
            self._saving = in_background(self._save_and_plot, snapshot)
            if wait:
                self._saving.result()

    def wait_for_checkpoint(self) -> None:
        """Raises on every rank if the checkpoint on the thread couldn't be written."""
        self._ranks.on_first(lambda: self._saving and self._saving.result())

    def _save_and_plot(self, snapshot: checkpoints.Snapshot) -> None:
        with self._writing():
            self._save(snapshot)
            self._writers.on_first(self._plot)

    def _plot(self) -> None:
        reward = self._config.reward
        title = self._settings.values["reward"] if isinstance(reward, str) else ", ".join(reward)
        reports.plot_rewards(self._metrics.records, self._evaluations.records, title, self._out / PLOT)

    def has_evaluation(self, step: int) -> bool:
        return self._ranks.on_first(lambda: any(record["step"] == step for record in self._evaluations.records))

    def record_evaluation(self, record: dict[str, Any], images: Sequence[reports.Sample]) -> None:
        """Call it before the step after the record's is recorded. For full weights, call it before its update."""
        step, reward, folder = record["step"], record["reward"], self._out / BEST
        unscored = f", without {record['unscored']} unscored samples" if record.get("unscored") else ""
        self.say(f"Held-out reward after {step} steps: {reward:.3f}{unscored}")

        def is_best() -> bool:
            best = checkpoints.best(folder)
            return (best is None or reward > best[0]) and step not in checkpoints.saved(folder)

        if self._ranks.on_first(is_best):
            snapshot = self._last_finished or self._snapshot(step)
            self._by_writers(lambda: snapshot.save(folder, keep=1, reward=reward))
        if self._ranks.first:
            with self._writing():
                (self._out / SAMPLES).mkdir(exist_ok=True)
                caption = f"After {step} steps: held-out reward {reward:.3f}"
                sheet = reports.draw_grid({caption: images}, self._out / SAMPLES / f"step-{step:06d}.png")
                self._evaluations.append(record)  # last, since a step with a line isn't evaluated again
            self._trackers.log("evaluation", record, sheet)

    def write_weights(self) -> list[str]:
        """Writes the final weights, and gives the names of their files and folders."""
        snapshot = self._snapshot(self._config.steps)
        return self._by_writers(lambda: snapshot.write_result(self._out, self.say))

    def finish(
        self, weights: list[str], before: Batch, after: Batch, rewards: list[float], inputs: list[list[Image.Image]]
    ) -> None:
        """Only the first rank calls this, with the names that `write_weights` gave and each sample's input images.

        `rewards` are the two batches' means. They are NaN if no sample was scored in both, as with a group reward.
        """
        out, steps, scored = self._out, self._config.steps, not math.isnan(rewards[0])
        first, last = rewards if scored else (None, None)
        result: dict[str, Any] = {"steps": steps, "digest": after.digest, "reward_before": first, "reward_after": last}
        written = [GRID, PLOT, METRICS, *weights]
        with self._writing():
            if self._config.evaluation and (best := checkpoints.best(out / BEST)):
                result["best"] = f"{BEST}/{best[1].name}"
                written += [EVALUATIONS, f"{result['best']}/"]
            self._plot()
            notes = [f": reward {each:.3f}" * scored for each in rewards]
            rows = {f"Before{notes[0]}": before.pil(), f"After {steps} steps{notes[1]}": after.pil()}
            reports.draw_grid(rows, out / GRID, inputs)
            write_json(out / RESULT, result)
        kind = "images" if before.videos is None else "videos"
        if scored:
            self.say(f"Reward on {len(before)} {kind} from fixed seeds: {first:.3f} before, {last:.3f} after")
        self.say(f"Results in {out}: {', '.join(written)}")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return failing_as(StorageError, f"can't write to {self._out}")


def _read_json(path: Path) -> dict[str, Any] | None:
    """None for a file that is missing, or that a crash left empty or cut short."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
