"""TensorBoard and Weights & Biases, through accelerate's trackers."""

import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import TensorBoardTracker, WandBTracker
from PIL import Image

from rlserve.errors import ConfigError, summary
from rlserve.training.run.saved_settings import flattened


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"trackers: {name} isn't installed: install the extra rlserve[{name}]", "trackers")


class Trackers:
    def __init__(self) -> None:
        self._started: list[Any] = []

    def start(self, names: Sequence[str], out: Path, settings: Mapping[str, Any], first_step: int) -> None:
        # TensorBoard takes only numbers and text as settings.
        plain = {
            key: each if isinstance(each, str | int | float) else json.dumps(each) for key, each in settings.items()
        }
        for name in dict.fromkeys(names):
            tracker = _tensorboard(out, first_step) if name == "tensorboard" else _wandb(out)
            try:
                tracker.start()
            except Exception as error:  # such as W&B without a login
                raise ConfigError(f"trackers: {name} didn't start: {summary(error)}", "trackers") from error
            self._started.append(tracker)
            tracker.store_init_configuration(plain)

    def log(self, section: str, record: Mapping[str, Any]) -> None:
        numbers = {
            f"{section}/{key}": value
            for key, value in flattened(record)
            if key != "step" and isinstance(value, int | float)
        }
        for tracker in self._started:
            tracker.log(numbers, step=record["step"])

    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        for tracker in self._started:
            layout = {"dataformats": "NHWC"} if tracker.name == "tensorboard" else {}
            tracker.log_images({name: np.array(image)[None]}, step=step, **layout)

    def close(self) -> None:
        while self._started:
            self._started.pop().finish()


def _tensorboard(out: Path, first_step: int) -> Any:
    """`purge_step` hides what an earlier attempt logged for the steps that run again."""
    return TensorBoardTracker("tensorboard", out, purge_step=first_step)


def _wandb(out: Path) -> Any:
    """W&B drops a step that a run has passed, so each attempt is a run of its own, in one group."""
    name = out.absolute().name
    settings = {"x_disable_meta": True}  # or it uploads the command line, whose overrides may hold a key
    return WandBTracker(os.environ.get("WANDB_PROJECT", "rlserve"), name=name, group=name, dir=out, settings=settings)
