"""What each step samples. It depends on the seed and the step alone: not on the ranks, nor on a restart."""

import logging
import random
from pathlib import Path
from typing import Any, NamedTuple

from rlserve.diffusion.settings import RolloutOptions
from rlserve.prompt_columns import as_json, negative_prompt_of
from rlserve.prompts import read_rows
from rlserve.training.algorithms import ALGORITHMS
from rlserve.training.config import TrainConfig
from rlserve.training.windows import random_window, sliding_window

log = logging.getLogger("rlserve")


class PromptRow(NamedTuple):
    prompt: str
    negative_prompt: str | None
    metadata: dict[str, Any]  # the file's other columns, as JSON


class Curriculum:
    """Its methods give arguments for `rollout` or `stream`."""

    def __init__(self, config: TrainConfig, row_negatives: bool = True) -> None:
        """Without `row_negatives`, the files' negative_prompt column is only metadata."""
        self._config = config
        negative = config.rollout.negative_prompt
        self.rows = _read(config.prompts, negative, row_negatives)
        self.held_out = _read(config.evaluation.prompts, negative, row_negatives) if config.evaluation else []
        self._epoch = -1
        self._order = self.rows

    def drop_row_negatives(self) -> None:
        """For a model that takes no negative prompt. One in the config is kept, to be refused."""
        negative = self._config.rollout.negative_prompt
        for rows in (self.rows, self.held_out):
            if any(row.negative_prompt != negative for row in rows):
                log.warning("%s takes no negative prompt, so the rows' are ignored", self._config.model)
                rows[:] = [row._replace(negative_prompt=negative) for row in rows]

    def rollout(self, step: int, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
        """One rank's share of a training step. Steps count from 0."""
        settings = self._config.rollout
        groups = range(settings.groups)[rank::ranks]
        seeds = random.Random(f"{self._config.seed} seeds {step}").sample(range(2**32), settings.groups * settings.n)
        return {
            **_arguments([self._row(step * settings.groups + group) for group in groups]),
            "seeds": [seeds[group * settings.n + i] for group in groups for i in range(settings.n)],
            "window": self._window(step, [seeds[group * settings.n] for group in groups]),
            **settings.model_dump(include={"n", *RolloutOptions.model_fields}),
            **ALGORITHMS[self._config.algorithm].rollout_options,
        }

    def grid(self) -> dict[str, Any]:
        """The before and after images."""
        grid = self._config.grid
        return self._without_noise([self.rows[i % len(self.rows)] for i in range(grid.images)], grid.steps)

    def evaluation(self) -> dict[str, Any]:
        """The held-out samples, which have the same seeds every time."""
        settings = self._config.evaluation
        assert settings is not None
        return self._without_noise(self.held_out, settings.steps) | {"n": settings.n}

    def _without_noise(self, rows: list[PromptRow], steps: int | None) -> dict[str, Any]:
        """A rollout and not a plain image, since a model's own scheduler may need far more steps: DDPM's does."""
        rollout = self._config.rollout
        fixed = {"seed": self._config.seed, "steps": steps or rollout.steps, "sampler": rollout.sampler, "window": []}
        return rollout.image_options() | _arguments(rows) | fixed

    def _row(self, position: int) -> PromptRow:
        """Every prompt once, in a new order on each pass."""
        epoch, index = divmod(position, len(self.rows))
        if epoch != self._epoch:
            self._order = random.Random(f"{self._config.seed} prompts {epoch}").sample(self.rows, len(self.rows))
            self._epoch = epoch
        return self._order[index]

    def _window(self, step: int, group_seeds: list[int]) -> Any:
        settings = self._config.rollout
        if (schedule := settings.window_schedule) is None:
            return settings.window
        within = schedule.within(settings.steps)
        if schedule.kind == "random":
            return [random_window(seed, size=schedule.size, within=within) for seed in group_seeds]
        return sliding_window(step, size=schedule.size, within=within, every=schedule.every, stride=schedule.stride)


def _arguments(rows: list[PromptRow]) -> dict[str, Any]:
    negatives = [row.negative_prompt for row in rows]
    return {
        "prompts": [row.prompt for row in rows],
        "negative_prompt": None if None in negatives else negatives,
        "metadata": [row.metadata for row in rows],
    }


def _read(path: Path | None, default_negative: str | None, row_negatives: bool) -> list[PromptRow]:
    """Either every row gets a negative prompt, or none does."""
    rows = []
    for record in [{"prompt": ""}] if path is None else read_rows(path):
        prompt = record.pop("prompt")
        metadata = as_json(record)
        negative = negative_prompt_of(f"{path}, {prompt!r:.60}", metadata) if row_negatives else None
        rows.append(PromptRow(prompt, negative or default_negative, metadata))
    without = [row for row in rows if row.negative_prompt is None]
    if 0 < len(without) < len(rows):
        # For FLUX, Qwen-Image and SDXL, no negative prompt differs from an empty one, so the user should know.
        log.warning(
            '%s: %d rows have no negative_prompt while others do, and get "". Set rollout.negative_prompt to choose',
            path,
            len(without),
        )
        rows = [row._replace(negative_prompt=row.negative_prompt or "") for row in rows]
    return rows
