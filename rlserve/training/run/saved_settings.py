"""A training run's `run.json`: the settings that decide what it learns, by dotted name."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlserve.diffusion.settings import fingerprint
from rlserve.errors import ConfigError
from rlserve.files import write_file
from rlserve.training.config import TrainConfig

FORMAT = 1

# A run may go on under other values of these, since they don't change what it learns.
_FREE: dict[str, Any] = {
    **dict.fromkeys(("steps", "name", "service", "connect", "application", "grid", "checkpoint"), True),
    "update": {"micro_batch_size", "gradient_checkpointing"},
}


class SavedSettings:
    def __init__(self, config: TrainConfig, prompts: Sequence[str]) -> None:
        self._values = dict(_flattened(config.model_dump(mode="json", exclude=_FREE)))
        self._values["prompts"] = config.prompts and fingerprint(prompts)
        self._not_default = dict(_flattened(config.model_dump(mode="json", exclude=_FREE, exclude_defaults=True)))

    def write(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, **self._values}, indent=2) + "\n"
        write_file(path, text.encode(), durable=True)

    def changes_from(self, saved: Mapping[str, Any], path: Path) -> list[str]:
        """How these settings differ from those read from `path`, in words."""
        before, now = dict(saved), self._values
        if (found := before.pop("format", 1)) != FORMAT:
            raise ConfigError(f"{path} has format {found}; this rlserve reads format {FORMAT}", "out")
        changes = [f"{key} was {value}, now {now.get(key)}" for key, value in before.items() if value != now.get(key)]
        # A setting that the file lacks was added to rlserve since, and its default is what the run did.
        return changes + [f"{key} was unset, now {now[key]}" for key in self._not_default if key not in before]


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
