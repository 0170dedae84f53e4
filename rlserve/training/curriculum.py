"""What each step samples. It depends on the seed and the step alone: not on the ranks, nor on a restart."""

import random
from typing import Any

from rlserve.diffusion.settings import RolloutOptions
from rlserve.prompts import read_prompts
from rlserve.training.config import TrainConfig
from rlserve.training.windows import random_window, sliding_window


class Curriculum:
    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self.prompts = [""] if config.prompts is None else read_prompts(config.prompts)
        self._epoch, self._order = -1, self.prompts

    def rollout(self, step: int, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
        """One rank's arguments for `rollout` or `stream`. Steps count from 0."""
        settings = self._config.rollout
        groups = range(settings.groups)[rank::ranks]
        seeds = random.Random(f"{self._config.seed} seeds {step}").sample(range(2**32), settings.groups * settings.n)
        return {
            "prompts": [self._prompt(step * settings.groups + group) for group in groups],
            "seeds": [seeds[group * settings.n + i] for group in groups for i in range(settings.n)],
            "window": self._window(step, [seeds[group * settings.n] for group in groups]),
            **settings.model_dump(include={"n", "negative_prompt", *RolloutOptions.model_fields}),
        }

    def grid(self) -> dict[str, Any]:
        """The arguments for the before and after images.

        They are a rollout without noise, since a model's own scheduler may need far more steps: DDPM's does.
        """
        grid, rollout = self._config.grid, self._config.rollout
        prompts = [self.prompts[i % len(self.prompts)] for i in range(grid.images)]
        fixed = {"prompts": prompts, "seed": self._config.seed, "steps": grid.steps or rollout.steps}
        return rollout.image_options() | fixed | {"sampler": rollout.sampler, "window": []}

    def _prompt(self, position: int) -> str:
        """Every prompt once, in a new order on each pass."""
        epoch, index = divmod(position, len(self.prompts))
        if epoch != self._epoch:
            shuffler = random.Random(f"{self._config.seed} prompts {epoch}")
            self._epoch, self._order = epoch, shuffler.sample(self.prompts, len(self.prompts))
        return self._order[index]

    def _window(self, step: int, group_seeds: list[int]) -> Any:
        settings = self._config.rollout
        if (schedule := settings.window_schedule) is None:
            return settings.window
        within = schedule.within(settings.steps)
        if schedule.kind == "random":
            return [random_window(seed, size=schedule.size, within=within) for seed in group_seeds]
        return sliding_window(step, size=schedule.size, within=within, every=schedule.every, stride=schedule.stride)
