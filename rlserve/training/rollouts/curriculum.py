"""What each step samples. It depends on the seed and the step alone: not on the ranks, nor on a restart."""

import logging
import random
from collections.abc import Iterator
from typing import Any

from rlserve.diffusion.settings import RolloutOptions
from rlserve.training.algorithms import ALGORITHMS
from rlserve.training.config import TrainConfig
from rlserve.training.rollouts.endings import with_short_ending
from rlserve.training.rollouts.prompt_rows import PromptRow, arguments, read_prompt_rows

log = logging.getLogger("rlserve")
_ROWS_WITH_IMAGES = 64  # in one request of an evaluation; as many as the largest grid shows


class Curriculum:
    """Its methods give arguments for `rollout` or `stream`."""

    def __init__(self, config: TrainConfig, row_negatives: bool = True) -> None:
        """Without `row_negatives`, the files' negative_prompt column is only metadata."""
        self._config = config
        negative = config.rollout.negative_prompt
        self.rows = read_prompt_rows(config.prompts, negative, row_negatives)
        self.held_out = (
            read_prompt_rows(config.evaluation.prompts, negative, row_negatives) if config.evaluation else []
        )
        self._epoch = -1
        self._order = self.rows
        self._sigmas: list[float] | None = None

    def drop_row_negatives(self) -> None:
        """For a model that takes no negative prompt. One in the config is kept, to be refused."""
        negative = self._config.rollout.negative_prompt
        for rows in (self.rows, self.held_out):
            if any(row.negative_prompt != negative for row in rows):
                log.warning("%s takes no negative prompt, so the rows' are ignored", self._config.model)
                rows[:] = [row._replace(negative_prompt=negative) for row in rows]

    def use_settings(self, settings: dict[str, Any]) -> None:
        """In place of those of the config's `rollout`."""
        self._config = self._config.model_copy(update={"rollout": self._config.rollout.model_copy(update=settings)})

    def use_schedule(self, sigmas: list[float]) -> None:
        """Each step's noise level in a full rollout. `rollout` shortens its endings once it has them."""
        self._sigmas = [min(sigma, 1.0) for sigma in sigmas]  # shifting can round the first one up

    def rollout(self, step: int, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
        """One rank's share of a training step. Steps count from 0."""
        settings = self._config.rollout
        groups = range(settings.groups)[rank::ranks]
        seeds = random.Random(f"{self._config.seed} seeds {step}").sample(range(2**32), settings.groups * settings.n)
        return {
            **arguments([self._row(step * settings.groups + group) for group in groups]),
            "seeds": [seeds[group * settings.n + i] for group in groups for i in range(settings.n)],
            "window": settings.window_at(step, [seeds[group * settings.n] for group in groups]),
            **settings.model_dump(include={"n", *RolloutOptions.model_fields}),
            **ALGORITHMS[self._config.algorithm].rollout_options,
            **self._short_ending(step),
        }

    def single_sample(self, row: PromptRow | None = None) -> dict[str, Any]:
        """One sample of the rollouts' size and full schedule, which isn't decoded."""
        return self._without_noise([row or self.rows[0]], None) | {"images": False, "metadata": None}

    def grid(self) -> dict[str, Any]:
        """The before and after images."""
        grid = self._config.grid
        return self._without_noise([self.rows[i % len(self.rows)] for i in range(grid.images)], grid.steps)

    def evaluation(self) -> Iterator[dict[str, Any]]:
        """The held-out samples, which have the same seeds every time. Input images are loaded a request at a time."""
        settings = self._config.evaluation
        assert settings is not None
        size = _ROWS_WITH_IMAGES if any(row.images for row in self.held_out) else len(self.held_out)
        for start in range(0, len(self.held_out), size):
            rows = self.held_out[start : start + size]
            yield self._without_noise(rows, settings.steps) | {"n": settings.n, "held_out": True}

    def _without_noise(self, rows: list[PromptRow], steps: int | None) -> dict[str, Any]:
        """A rollout and not a plain image, since a model's own scheduler may need far more steps: DDPM's does."""
        rollout = self._config.rollout
        fixed = {"seed": self._config.seed, "steps": steps or rollout.steps, "sampler": rollout.sampler, "window": []}
        if rollout.sigmas is not None and steps is None:
            fixed |= rollout.model_dump(include={"sigmas", "integer_timesteps"})
        return rollout.image_options() | arguments(rows) | fixed

    def _row(self, position: int) -> PromptRow:
        """Every prompt once, in a new order on each pass."""
        epoch, index = divmod(position, len(self.rows))
        if epoch != self._epoch:
            self._order = random.Random(f"{self._config.seed} prompts {epoch}").sample(self.rows, len(self.rows))
            self._epoch = epoch
        return self._order[index]

    def _short_ending(self, step: int) -> dict[str, Any]:
        settings = self._config.rollout
        if settings.ending_steps is None or self._sigmas is None:
            return {}
        sigmas = with_short_ending(self._sigmas, settings.window_end(step), settings.ending_steps)
        return {"sigmas": sigmas, "steps": len(sigmas), "flow_shift": None}  # they are shifted already
