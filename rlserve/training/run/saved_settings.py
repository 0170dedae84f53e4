"""A training run's `run.json`: the settings that decide what it learns, by dotted name."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlserve.diffusion.settings import fingerprint
from rlserve.errors import ConfigError
from rlserve.files import write_file
from rlserve.lora import Adapter
from rlserve.rewards import redact
from rlserve.training.config import TrainConfig
from rlserve.training.rollouts.curriculum import Curriculum

FORMAT = 1
COLUMNS, NEGATIVES, INPUT_IMAGES = "prompts.columns", "prompts.negative_prompts", "prompts.input_images"

# A run may go on under other values of these, since they don't change what it learns.
_FREE: dict[str, Any] = {
    **dict.fromkeys(("steps", "name", "service", "connect", "application", "grid", "checkpoint"), True),
    **dict.fromkeys(("sleep", "trackers", "durable", "max_unscored", "allow_changed_reward"), True),
    "update": {"micro_batch_size", "gradient_checkpointing"},
    "ema": {"name"},
    "evaluation": {"every"},  # with other prompts, its rewards couldn't be compared to find the best
}


class SavedSettings:
    def __init__(self, config: TrainConfig, curriculum: Curriculum, start: Adapter | None) -> None:
        values = config.model_dump(mode="json", exclude=_FREE)
        values["model"] = config.as_written(config.model)
        values["reward"] = _rewards(config)
        # Files count by their content, so they may move.
        values["prompts"] = config.prompts and fingerprint([row.prompt for row in curriculum.rows])
        values[COLUMNS] = fingerprint([row.metadata for row in curriculum.rows])
        values[NEGATIVES] = fingerprint([row.negative_prompt for row in curriculum.rows])
        for setting in ("start_from", "under"):
            values["lora"][setting] = start.digest if start is not None and values["lora"][setting] else None
        if any(row.images for row in curriculum.rows):
            values[INPUT_IMAGES] = fingerprint([row.digests for row in curriculum.rows])
        if config.evaluation:
            values["evaluation"]["prompts"] = held_out_fingerprint(curriculum)
        self.values = dict(flattened(values))
        self._model = Path(config.model)

        given = config.model_dump(mode="json", exclude=_FREE, exclude_defaults=True)
        self._not_default = {key for key, _ in flattened(given)}
        # A section that is off by default, such as `ema`, is a change even if all of its settings are defaults.
        sections = ("reward.", "ema.", "evaluation.", INPUT_IMAGES)
        self._not_default |= {key for key in self.values if key.startswith(sections)}

    def write(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, **self.values}, indent=2) + "\n"
        write_file(path, text.encode(), durable=True)

    def changes_from(self, saved: Mapping[str, Any], path: Path) -> list[str]:
        """How these settings differ from those read from `path`, in words."""
        before, now = dict(saved), self.values
        if (found := before.pop("format", 1)) != FORMAT:
            raise ConfigError(f"{path} has format {found}; this rlserve reads format {FORMAT}", "out")
        if Path(str(before.get("model"))).expanduser().resolve() == self._model.resolve():
            before["model"] = now["model"]  # the same folder, by another path
        changes = [f"{key} was {value}, now {now.get(key)}" for key, value in before.items() if value != now.get(key)]
        # A setting that the file lacks was added to rlserve since, and its default is what the run did.
        added = [key for key in now if key in self._not_default and key not in before]
        return changes + [f"{key} was unset, now {now[key]}" for key in added]


def held_out_fingerprint(curriculum: Curriculum) -> str:
    return fingerprint([[row.prompt, row.negative_prompt, row.metadata, *row.digests] for row in curriculum.held_out])


def _rewards(config: TrainConfig) -> str | dict[str, Any]:
    """Each reward's spec and weight. Whether the trainer or its service computes it makes no difference."""
    if isinstance(config.reward, str):
        return redact(config.as_written(config.reward))
    specs = {name: redact(config.as_written(spec)) for name, spec in config.reward_specs.items()}
    return {name: {"spec": specs.get(name), "weight": entry.weight} for name, entry in config.rewards.items()}


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
