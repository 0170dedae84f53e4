"""A checkpoint is a PEFT folder with the optimiser's state beside it. It appears by one rename, or not at all."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rlserve.errors import ConfigError, StorageError
from rlserve.files import replacing
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import WEIGHTS_NAME, read_adapter, write_peft

FORMAT = 1
RECORD, OPTIMIZER = "checkpoint.json", "optimizer.safetensors"


def saved(folder: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint in host memory. It is a copy, so later optimiser steps don't change it."""

    step: int
    adapter: Adapter
    optimizer_state: dict[str, torch.Tensor]

    @classmethod
    def of(cls, step: int, model: Any, optimizer: torch.optim.Optimizer) -> Snapshot:
        names = {parameter: name for name, parameter in model.named_parameters()}
        state = {
            f"{names[parameter]}/{key}": value.to("cpu", copy=True)
            for parameter, values in optimizer.state.items()
            for key, value in values.items()
        }
        return cls(step, read_adapter(model), state)

    def save(self, folder: Path, keep: int) -> None:
        """Adds the checkpoint to `folder`, and then removes all but the newest `keep`."""
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(".*partial"):  # of a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        with replacing(folder / f"step-{self.step:06d}", durable=True) as partial:
            write_peft(self.adapter, partial)
            save_file(self.optimizer_state, partial / OPTIMIZER)
            record = {"format": FORMAT, "step": self.step, "digest": self.adapter.digest}
            (partial / RECORD).write_text(json.dumps(record) + "\n")
        for old in list(saved(folder).values())[:-keep]:
            shutil.rmtree(old.rename(folder / ".partial"))  # renamed, so that a half-removed one isn't resumed from


def save(folder: Path, step: int, model: Any, optimizer: torch.optim.Optimizer, keep: int) -> None:
    Snapshot.of(step, model, optimizer).save(folder, keep)


def load(path: Path, model: Any, optimizer: torch.optim.Optimizer) -> None:
    try:
        record = json.loads((path / RECORD).read_text())
        if record["format"] != FORMAT:
            raise ConfigError(f"{path} has checkpoint format {record['format']}; this rlserve reads format {FORMAT}")
        set_peft_model_state_dict(model, load_file(path / WEIGHTS_NAME))
        if read_adapter(model).digest != record["digest"]:
            raise ValueError("its weights don't match their digest")
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        places = {name: index for index, name in enumerate(trained)}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in load_file(path / OPTIMIZER).items():
            name, _, part = key.partition("/")
            state.setdefault(places[name], {})[part] = value.clone()  # as loaded, it maps the file
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:200]
        raise StorageError(f"{path} is damaged ({reason}). Remove it to resume from the one before") from None
