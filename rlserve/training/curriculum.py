"""What each step samples: the rows of the job's prompt files, and the arguments that they give a rollout.

A step's samples depend on the seed and the step alone, so neither the number of ranks nor a restart changes them.
"""

import logging
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.pictures import as_array, open_photo
from rlserve.diffusion.request import RolloutRequest, group_seeds
from rlserve.diffusion.samplers import short_ending
from rlserve.diffusion.settings import RolloutOptions
from rlserve.errors import ConfigError, RLServeError
from rlserve.prompt_columns import as_json, input_images_of, negative_prompt_of
from rlserve.prompts import read_rows
from rlserve.training.config import TrainConfig

log = logging.getLogger("rlserve")
_ROWS_WITH_IMAGES = 64  # in one request of an evaluation; as many as the largest grid shows
_READERS = 8  # threads that check a file's images; each holds one image in memory


class ImageFile(NamedTuple):
    """An input image that stays on disk until a step needs it."""

    path: Path
    size: tuple[int, int]  # height and width
    digest: str  # of its pixels

    @classmethod
    def of(cls, path: Path) -> "ImageFile":
        image = _read_image(path)
        return cls(path, image.size, image.key)

    def load(self) -> InputImage:
        image = _read_image(self.path)
        if image.key != self.digest:
            raise ConfigError(f"prompts: {self.path} has changed since the job began: restore it", "prompts")
        return image


class PromptRow(NamedTuple):
    prompt: str
    negative_prompt: str | None
    metadata: dict[str, Any]  # the file's other columns, as JSON
    images: tuple[ImageFile, ...] = ()

    @property
    def digests(self) -> list[str]:
        return [image.digest for image in self.images]


class Curriculum:
    """Gives the arguments of `rollout` or `stream` for training steps, evaluations and the grid."""

    def __init__(self, config: TrainConfig, row_negatives: bool = True, numbers: bool = True) -> None:
        """Without `row_negatives`, the files' negative_prompt column is only metadata. `numbers` is `read_rows`'s."""
        self.numbers = numbers
        self._config = config
        negative = config.rollout.negative_prompt
        self.rows = read_prompt_rows(config.prompts, negative, row_negatives, numbers)
        self.held_out = (
            read_prompt_rows(config.evaluation.prompts, negative, row_negatives, numbers) if config.evaluation else []
        )
        self.held_out_samples = len(self.held_out) * config.evaluation.n if config.evaluation else 0
        self._epoch = -1
        self._order = self.rows
        self._sigmas: list[float] | None = None

    @property
    def all_rows(self) -> list[PromptRow]:
        return [*self.rows, *self.held_out]

    def prompts_and_metadata(self, reward: str) -> tuple[list[str], list[dict[str, Any]]]:
        """Of the rows that a reward will score. `reward` is a key of the config's `all_rewards`."""
        rows = self.all_rows
        if self._config.held_out:
            rows = self.rows if reward in self._config.rewards else self.held_out
        return [row.prompt for row in rows], [row.metadata for row in rows]

    def drop_row_negatives(self) -> None:
        """For a model that takes no negative prompt. The config's own stays, so that the checks refuse it."""
        negative = self._config.rollout.negative_prompt
        for rows in (self.rows, self.held_out):
            if any(row.negative_prompt != negative for row in rows):
                log.warning("%s takes no negative prompt, so the rows' are ignored", self._config.model)
                rows[:] = [row._replace(negative_prompt=negative) for row in rows]

    def use_settings(self, settings: dict[str, Any]) -> None:
        """Overrides settings of the config's `rollout` section."""
        self._config = self._config.model_copy(update={"rollout": self._config.rollout.model_copy(update=settings)})

    def use_schedule(self, sigmas: list[float]) -> None:
        """Takes the noise level of each step of a full rollout, which `rollout` needs for short endings."""
        self._sigmas = [min(sigma, 1.0) for sigma in sigmas]  # shifting can round the first one up

    def rollout(self, step: int, groups: Sequence[int] = (), refill: int = 0) -> dict[str, Any]:
        """A step's groups, by default all, or what replaces them in a round of refilling. Rounds count from 1."""
        settings = self._config.rollout
        groups = groups or range(settings.groups)
        rows = [self._row(step * settings.groups + group) for group in range(settings.groups)]
        draws = random.Random(f"{self._config.seed} seeds {step}" + (f" refill {refill}" if refill else ""))
        seeds = draws.sample(range(2**32), settings.groups * settings.n)
        if refill:  # from an order of the step's own, so that the later steps keep their prompts
            count = min(len(self.rows), settings.groups * (settings.refill + 1))
            drawn = random.Random(f"{self._config.seed} refill {step}").sample(self.rows, count)
            new = [row for row in drawn if row not in rows] or drawn
            rows = [new[((refill - 1) * settings.groups + group) % len(new)] for group in range(settings.groups)]
        chosen = self._config.algorithm_class.rollout_options(self._config, step)
        if fixed := chosen.keys() - {*RolloutOptions.model_fields, "window", "means"}:
            raise ConfigError(f"rollout_options may give sampling settings, window and means, but not {min(fixed)}")
        ending: dict[str, Any] = {}
        if settings.ending_steps is not None and self._sigmas is not None:
            taken = short_ending(len(self._sigmas), settings.window_end(step), settings.ending_steps)
            sigmas = [self._sigmas[i] for i in taken]
            ending = {"sigmas": sigmas, "steps": len(sigmas), "flow_shift": None}  # they are shifted already
        return {
            **arguments([rows[group] for group in groups]),
            "seeds": [seeds[group * settings.n + i] for group in groups for i in range(settings.n)],
            "window": settings.window_at(step, [seeds[group * settings.n] for group in groups]),
            **settings.model_dump(include={"n", *RolloutOptions.model_fields}),
            **ending,
            **chosen,
        }

    def single_sample(self, row: PromptRow | None = None) -> dict[str, Any]:
        """One sample of the rollouts' size and full schedule, which isn't decoded."""
        return self._without_noise([row or self.rows[0]], None) | {"images": False, "metadata": None}

    def grid(self) -> dict[str, Any]:
        """The samples of the before-and-after grid."""
        grid = self._config.grid
        return self._without_noise([self.rows[i % len(self.rows)] for i in range(grid.images)], grid.steps)

    def evaluation(self, rank: int = 0, ranks: int = 1) -> Iterator[dict[str, Any]]:
        """One rank's share of the held-out samples: the rows `rank::ranks`.

        A sample has the same seed every time, whichever rank asks for it. Input images are loaded a request at a time.
        """
        settings = self._config.evaluation
        assert settings is not None
        size = _ROWS_WITH_IMAGES if any(row.images for row in self.held_out) else len(self.held_out)
        for start in range(0, len(self.held_out), size):
            rows, own = self.held_out[start : start + size], slice((rank - start) % ranks, None, ranks)
            whole = RolloutRequest(prompts=[row.prompt for row in rows], n=settings.n, seed=self._config.seed)
            if seeds := [seed for group in group_seeds(whole)[own] for seed, _ in group]:
                fixed = {"n": settings.n, "seed": None, "seeds": seeds, "held_out": True}
                yield self._without_noise(rows[own], settings.steps) | fixed

    def _without_noise(self, rows: list[PromptRow], steps: int | None) -> dict[str, Any]:
        """Asks for a rollout without a window. A plain image may need far more steps, as DDPM's scheduler does."""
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


def arguments(rows: Sequence[PromptRow]) -> dict[str, Any]:
    negatives = [row.negative_prompt for row in rows]
    given: dict[str, Any] = {
        "prompts": [row.prompt for row in rows],
        "negative_prompt": None if None in negatives else negatives,
        "metadata": [row.metadata for row in rows],
    }
    if any(row.images for row in rows):
        given["input_images"] = [[image.load() for image in row.images] for row in rows]
    return given


def read_prompt_rows(
    path: Path | None, default_negative: str | None, row_negatives: bool, numbers: bool = True
) -> list[PromptRow]:
    """Either every row gets a negative prompt, or none does."""
    rows = []
    for record in [{"prompt": ""}] if path is None else read_rows(path, numbers):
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


def with_input_images(rows: Sequence[PromptRow], file: Path, strict: bool = True) -> list[PromptRow]:
    """Decodes each image once. A damaged one that was found later would stop the job again at every resume."""
    paths = [input_images_of(f"{file}, {row.prompt!r:.60}", row.metadata, file.parent, strict) for row in rows]
    distinct = dict.fromkeys(path for each in paths for path in each)
    with ThreadPoolExecutor(_READERS) as readers:
        images = dict(zip(distinct, readers.map(ImageFile.of, distinct), strict=True))
    return [row._replace(images=tuple(images[path] for path in each)) for row, each in zip(rows, paths, strict=True)]


def _read_image(path: Path) -> InputImage:
    try:
        return InputImage(as_array(open_photo(path)))
    except RLServeError as error:
        raise ConfigError(f"prompts: {error}", "prompts") from None
