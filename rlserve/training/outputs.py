"""A run's folder and its lines of progress. Only the first rank writes or prints."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError

import rlserve
from rlserve.config import token_place
from rlserve.diffusion.plan import fingerprint
from rlserve.errors import ConfigError, StorageError
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.training import checkpoints, pictures
from rlserve.training.config import TrainConfig
from rlserve.training.ranks import Ranks
from rlserve.training.rewards import Reward

SETTINGS, METRICS, DISCARDED, RESULT = "run.json", "metrics.jsonl", "metrics.discarded.jsonl", "result.json"
PLOT, GRID, ADAPTER, CHECKPOINTS = "reward.png", "before_after.png", "adapter", "checkpoints"

# A run may go on under other values of these, since they don't change what it learns.
_FREE: dict[str, Any] = {
    **dict.fromkeys(("steps", "name", "service", "connect", "application", "grid", "checkpoint"), True),
    "update": {"micro_batch_size", "gradient_checkpointing"},
}


class Run:
    def __init__(self, config: TrainConfig, prompts: Sequence[str], out: Path, ranks: Ranks) -> None:
        self._config, self._out, self._ranks = config, Path(out).expanduser(), ranks
        settings = config.model_dump(mode="json", exclude=_FREE) | {"prompts": config.prompts and fingerprint(prompts)}
        self._settings = dict(_flattened(settings))
        self._lock = filelock.FileLock(self._out / ".lock", blocking=False)
        self._records: list[dict[str, Any]] = []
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
            if held := [name for name in (METRICS, CHECKPOINTS, ADAPTER, PLOT, GRID, RESULT) if (out / name).exists()]:
                self._check_same_run(held[0])
            else:
                (out / SETTINGS).write_text(json.dumps(self._settings, indent=2) + "\n")
            start = max(checkpoints.saved(out / CHECKPOINTS), default=0)
        if start > steps:
            raise ConfigError(f"the run in {out} is at step {start}, past steps: {steps}. Choose another --out", "out")
        if (out / RESULT).exists() and start == 0:
            raise ConfigError(f"{out} holds a finished run without its checkpoints: choose another --out", "out")
        if finished := start == steps and (out / RESULT).exists():
            self.say(f"The run in {out} has finished its {steps} steps. Raise `steps`, or choose another --out.")
        return start, finished

    def _check_same_run(self, held: str) -> None:
        try:
            before = dict(json.loads((self._out / SETTINGS).read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            raise ConfigError(f"{self._out} holds {held} but no {SETTINGS}: choose another --out", "out") from None
        now = self._settings
        changes = [f"{key} was {before.get(key)}, now {now[key]}" for key in now if before.get(key) != now[key]]
        if changes:
            listed = "; ".join(changes[:4])
            raise ConfigError(f"{self._out} holds a run with other settings ({listed}): choose another --out", "out")

    def restore(self, model: Any, optimizer: torch.optim.Optimizer) -> None:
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
            with (self._out / DISCARDED).open("a") as file:
                file.writelines(later)
            path.with_suffix(".partial").write_text("".join(kept))
            path.with_suffix(".partial").replace(path)
            self.say(f"No checkpoint holds the last {len(later)} steps. They run again; see {self._out / DISCARDED}")

    def record(self, metrics: dict[str, Any], model: Any, optimizer: torch.optim.Optimizer) -> None:
        if not self._ranks.first:
            return
        step, config = metrics["step"], self._config
        self._records.append(metrics)
        self.say(
            f"step {step:{len(str(config.steps))}}/{config.steps}  reward {metrics['reward']:7.3f}  "
            f"version {metrics['version']:<3} log-prob gap {metrics['log_prob_gap']:.1e}  "
            f"publish {metrics['publish_seconds']:.2f} s  rollout {metrics['rollout_seconds']:.1f} s  "
            f"update {metrics['update_seconds']:.1f} s"
        )
        with self._writing():
            with (self._out / METRICS).open("a") as file:
                file.write(json.dumps(metrics) + "\n")
            if step % config.checkpoint.every == 0 or step == config.steps:
                checkpoints.save(self._out / CHECKPOINTS, step, model, optimizer, config.checkpoint.keep)
                pictures.plot_rewards(self._records, config.reward, self._out / PLOT)

    def finish(self, model: Any, before: rlserve.Batch, after: rlserve.Batch, reward: Reward) -> None:
        out, steps = self._out, self._config.steps
        first, last = _mean_reward(before, reward), _mean_reward(after, reward)
        with self._writing():
            write_peft(adapter := read_adapter(model), out / ADAPTER)
            pictures.plot_rewards(self._records, self._config.reward, out / PLOT)
            rows = {f"Before: reward {first:.3f}": before.pil(), f"After {steps} steps: reward {last:.3f}": after.pil()}
            pictures.draw_grid(rows, out / GRID)
            result = {"steps": steps, "digest": adapter.digest, "reward_before": first, "reward_after": last}
            (out / RESULT).write_text(json.dumps(result, indent=2) + "\n")
        self.say(f"Reward on {len(before)} images from fixed seeds: {first:.3f} before, {last:.3f} after")
        self.say(f"Results in {out}: {GRID}, {PLOT}, {METRICS}, {ADAPTER}/")

    def say(self, line: str) -> None:
        if self._ranks.first:
            print(line, flush=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise StorageError(f"can't write to {self._out}: {getattr(error, 'strerror', None) or error}") from None


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _mean_reward(batch: rlserve.Batch, reward: Reward) -> float:
    assert batch.images is not None
    return float(reward(batch.images, [batch.prompts[p] for p in batch.prompt_index.tolist()]).mean())
