"""A run's folder and its lines of progress. Only the first rank prints, and until a failure only it writes."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError

import rlserve
from rlserve.config import token_place
from rlserve.diffusion.models import inspect_model
from rlserve.errors import ConfigError, RLServeError, StorageError
from rlserve.files import flush, write_file
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import CONFIG_NAME, WEIGHTS_NAME, export_adapter, peft_files, read_adapter
from rlserve.rewards import Reward
from rlserve.training.config import TrainConfig
from rlserve.training.ranks import Ranks
from rlserve.training.run import checkpoints, pictures
from rlserve.training.run.base_model import record_base
from rlserve.training.run.saved_settings import SavedSettings

log = logging.getLogger("rlserve")

SETTINGS, METRICS, DISCARDED, RESULT = "run.json", "metrics.jsonl", "metrics.discarded.jsonl", "result.json"
PLOT, GRID, ADAPTER, CHECKPOINTS = "reward.png", "before_after.png", "adapter", "checkpoints"
EXPORT = "pytorch_lora_weights.safetensors"  # the name that `load_lora_weights` looks for in a folder


class Run:
    def __init__(self, config: TrainConfig, prompts: Sequence[str], out: Path, ranks: Ranks) -> None:
        self._config, self._out, self._ranks = config, Path(out).expanduser(), ranks
        self._settings = SavedSettings(config, prompts)
        self._lock = filelock.FileLock(self._out / ".lock", blocking=False)
        self._records: list[dict[str, Any]] = []
        self._last_finished: checkpoints.Snapshot | None = None
        self._revision: str | None = None
        self.start, self.finished = 0, False

    def __enter__(self) -> Run:
        try:
            self.start, self.finished = self._ranks.on_first(self._open)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _open(self) -> tuple[int, bool]:
        out, steps = self._out, self._config.steps
        with self._writing():
            out.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise ConfigError(f"another run is writing to {out}: choose another --out", "out") from None
            outputs = METRICS, CHECKPOINTS, ADAPTER, EXPORT, PLOT, GRID, RESULT
            if held := [name for name in outputs if (out / name).exists()]:
                self._check_same_run(held[0])
            else:
                self._settings.write(out / SETTINGS)
            start = max(checkpoints.saved(out / CHECKPOINTS), default=0)
        if start > steps:
            raise ConfigError(f"the run in {out} is at step {start}, past steps: {steps}. Choose another --out", "out")
        has_result = _holds_json(out / RESULT)
        if has_result and start == 0:
            raise ConfigError(f"{out} holds a finished run without its checkpoints: choose another --out", "out")
        if finished := start == steps and has_result:
            self.say(f"The run in {out} has finished its {steps} steps. Raise `steps`, or choose another --out.")
        return start, finished

    def _check_same_run(self, held: str) -> None:
        try:
            before = dict(json.loads((self._out / SETTINGS).read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            raise ConfigError(f"{self._out} holds {held} but no {SETTINGS}: choose another --out", "out") from None
        if changes := self._settings.changes_from(before, self._out / SETTINGS):
            listed = "; ".join(changes[:4])
            raise ConfigError(f"{self._out} holds a run with other settings ({listed}): choose another --out", "out")
        if "format" not in before and self._config.update.kl and self._config.rollout.sampler != "sde":
            self.say(
                "This run began under an rlserve that multiplied the KL by the step's length for every sampler. "
                "Unless its sampler is sde, update.kl weighs more from here on."
            )

    def restore(self, model: Any, optimizer: torch.optim.Optimizer, revision: str | None = None) -> None:
        self._revision = revision

        def record() -> None:
            with self._writing():
                record_base(self._config, revision, model, self._out, resuming=self.start > 0)

        self._ranks.on_first(record)
        if self.start:
            path = checkpoints.saved(self._out / CHECKPOINTS).get(self.start)
            if path is None:
                raise ConfigError(f"rank {self._ranks.index} can't see {self._out}: all ranks must share it", "out")
            checkpoints.load(path, model, optimizer)
            self.say(f"Resuming from {path}")

    def begin(self, client: rlserve.Client) -> None:
        """Nothing of an earlier attempt is touched until this one is sure to run."""
        self.say(f"Service    {client.url}")
        if client.dashboard_url:
            self.say(f"Dashboard  {client.dashboard_url} (its token is in {token_place()})")
        if self._ranks.first:
            with self._writing():
                self._rewind()

    def _rewind(self) -> None:
        """Steps after the checkpoint will run again, so their lines are set aside."""
        (self._out / RESULT).unlink(missing_ok=True)
        path = self._out / METRICS
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        kept: list[str] = []
        later: list[str] = []
        for line in lines:
            try:
                stays = (record := json.loads(line))["step"] <= self.start
            except (ValueError, KeyError, TypeError):  # cut short by a crash
                stays = False
            (kept if stays else later).append(line + "\n")
            if stays:
                self._records.append(record)
        if later:
            discarded = self._out / DISCARDED
            earlier = discarded.read_bytes() if discarded.exists() else b""
            write_file(discarded, earlier + "".join(later).encode())
            write_file(path, "".join(kept).encode(), durable=True)
            self.say(f"No checkpoint holds the last {len(later)} steps. They run again; see {self._out / DISCARDED}")

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Whatever ends the block early, the last finished step is checkpointed before the error goes on.

        Any rank does this, since all hold the same weights, and the first may be stuck waiting for the one that failed.
        """
        try:
            yield
        except BaseException:
            try:
                self._save()
            except KeyboardInterrupt:  # a launcher signals every rank when one ends, perhaps during this save
                self._save()
            except StorageError as error:  # the first error is the one to raise
                log.error("the steps since the last checkpoint are lost: %s", error)
            raise

    def _save(self) -> None:
        if (snapshot := self._last_finished) is None:
            return
        folder = self._out / CHECKPOINTS
        with self._writing(), filelock.FileLock(self._out / ".checkpoints.lock"):  # ranks may fail together
            if snapshot.step > max(checkpoints.saved(folder), default=0):
                flush(self._out / METRICS)  # a checkpoint's steps don't run again, so their lines must last
                snapshot.save(folder, self._config.checkpoint.keep)

    def record(self, metrics: dict[str, Any], model: Any, optimizer: torch.optim.Optimizer) -> None:
        """Every rank calls this when a step has finished."""
        step, config = metrics["step"], self._config
        # A failure in the next update would find the model part of the way through it, so a copy is kept.
        snapshot = checkpoints.Snapshot.of(step, model, optimizer)
        self._ranks.on_first(lambda: self._report(metrics))
        self._last_finished = snapshot
        if self._ranks.first and (step % config.checkpoint.every == 0 or step == config.steps):
            self._save()
            with self._writing():
                pictures.plot_rewards(self._records, config.reward, self._out / PLOT)

    def _report(self, metrics: dict[str, Any]) -> None:
        step, config = metrics["step"], self._config
        self._records.append(metrics)
        self.say(
            f"step {step:{len(str(config.steps))}}/{config.steps}  reward {metrics['reward']:7.3f}  "
            f"version {metrics['version']:<3} log-prob gap {metrics['log_prob_gap']:.1e}  "
            f"publish {metrics['publish_seconds']:.2f} s  rollout {metrics['rollout_seconds']:.1f} s  "
            f"update {metrics['update_seconds']:.1f} s"
        )
        with self._writing(), (self._out / METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def finish(self, model: Any, before: rlserve.Batch, after: rlserve.Batch, reward: Reward) -> None:
        out, steps = self._out, self._config.steps
        first, last = _mean_reward(before, reward), _mean_reward(after, reward)
        adapter = read_adapter(model)
        with self._writing():
            _write_adapter(adapter, out / ADAPTER)
            self._export(adapter)
            pictures.plot_rewards(self._records, self._config.reward, out / PLOT)
            rows = {f"Before: reward {first:.3f}": before.pil(), f"After {steps} steps: reward {last:.3f}": after.pil()}
            pictures.draw_grid(rows, out / GRID)
            result = {"steps": steps, "digest": adapter.digest, "reward_before": first, "reward_after": last}
            write_file(out / RESULT, (json.dumps(result, indent=2) + "\n").encode(), durable=True)
        self.say(f"Reward on {len(before)} images from fixed seeds: {first:.3f} before, {last:.3f} after")
        exported = f", {EXPORT}" if (out / EXPORT).exists() else ""
        self.say(f"Results in {out}: {GRID}, {PLOT}, {METRICS}, {ADAPTER}/{exported}")

    def _export(self, adapter: Adapter) -> None:
        """The PEFT folder holds the same weights, so the run succeeds without this file."""
        try:
            _, table = inspect_model(self._config.model, self._revision)
            export_adapter(adapter, table, self._out / EXPORT)
        except RLServeError as error:
            (self._out / EXPORT).unlink(missing_ok=True)  # it would be that of an earlier, shorter run
            self.say(f"No {EXPORT} was written: {error}")

    def say(self, line: str) -> None:
        if self._ranks.first:
            print(line, flush=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise StorageError(f"can't write to {self._out}: {getattr(error, 'strerror', None) or error}") from None


def _holds_json(path: Path) -> bool:
    """False for a file that is missing, or that a crash left empty or cut short."""
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return True


def _write_adapter(adapter: Adapter, folder: Path) -> None:
    """File by file, which spares what the user has added to the folder. A run's config file never changes."""
    weights, config = peft_files(adapter)
    folder.mkdir(exist_ok=True)
    write_file(folder / CONFIG_NAME, config, durable=True)  # first: weights without it would lack their alpha
    write_file(folder / WEIGHTS_NAME, weights, durable=True)


def _mean_reward(batch: rlserve.Batch, reward: Reward) -> float:
    assert batch.images is not None
    return float(reward(batch.images, [batch.prompts[p] for p in batch.prompt_index.tolist()]).mean())
