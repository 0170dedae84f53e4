"""A checkpoint is a PEFT folder with the optimiser's state beside it. It appears by one rename, or not at all."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rlserve.errors import ConfigError, StorageError, summary
from rlserve.files import flush, replacing
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import WEIGHTS_NAME, read_adapter, write_peft
from rlserve.lora.keys import parse_key
from rlserve.training.averages import MovingAverage

PLAIN_FORMAT = 1
FORMAT_WITH_AVERAGES = 2  # a reader of format 1 would go on without them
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
    averages: dict[str, Adapter]

    @classmethod
    def of(
        cls, step: int, model: Any, optimizer: torch.optim.Optimizer, averages: Mapping[str, MovingAverage]
    ) -> Snapshot:
        names = {parameter: name for name, parameter in model.named_parameters()}
        state = {
            f"{names[parameter]}/{key}": value.to("cpu", copy=True)
            for parameter, values in optimizer.state.items()
            for key, value in values.items()
        }
        return cls(step, read_adapter(model), state, read_averages(model, averages))

    def save(self, folder: Path, keep: int, **notes: Any) -> None:
        """Adds the checkpoint to `folder`, and then removes all but it and the newest others, `keep` in all."""
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(".*partial"):  # of a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        others = list(saved(folder).values())
        record: dict[str, Any] = {"format": PLAIN_FORMAT, "step": self.step, "digest": self.adapter.digest, **notes}
        if self.averages:
            record["format"] = FORMAT_WITH_AVERAGES
            record["averages"] = {name: adapter.digest for name, adapter in self.averages.items()}
        with replacing(folder / f"step-{self.step:06d}", durable=True) as partial:
            write_peft(self.adapter, partial)
            for name, adapter in self.averages.items():
                write_peft(adapter, partial / name)
                flush(*(partial / name).iterdir())
            save_file(self.optimizer_state, partial / OPTIMIZER)
            (partial / RECORD).write_text(json.dumps(record) + "\n")
        for old in others[::-1][keep - 1 :]:
            remove(old)


def remove(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_name(".partial")))  # renamed, so that a half-removed one isn't resumed from


def read_averages(model: Any, averages: Mapping[str, MovingAverage]) -> dict[str, Adapter]:
    adapters = {}
    for name, average in averages.items():
        with average.applied():
            adapters[name] = read_adapter(model)
    return adapters


def best(folder: Path) -> tuple[float, Path] | None:
    """The checkpoint that was saved with the highest `reward`. A crash can leave two in the folder of the best."""
    found = []
    for path in saved(folder).values():
        try:
            found.append((float(json.loads((path / RECORD).read_text())["reward"]), path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{path} is damaged ({summary(error)}). Remove it to go on") from None
    return max(found, default=None)


def load(path: Path, model: Any, optimizer: torch.optim.Optimizer, averages: Mapping[str, MovingAverage]) -> None:
    try:
        record = json.loads((path / RECORD).read_text())
        if record["format"] not in (PLAIN_FORMAT, FORMAT_WITH_AVERAGES):
            raise ConfigError(f"{path} has checkpoint format {record['format']}; this rlserve reads formats 1 and 2")
        _load_weights(path, model, record["digest"])
        for name, average in averages.items():
            with average.applied():  # so that loading writes into the average
                _load_weights(path / name, model, record["averages"][name])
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


@torch.no_grad()
def set_adapter_weights(model: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """From the tensors of an adapter's file. PEFT's own loader knows of only one denoiser."""
    stored = {(key.layer, key.role): tensor for name, tensor in tensors.items() if (key := parse_key(name))}
    for name, parameter in model.named_parameters():
        if key := parse_key(name):
            parameter.copy_(stored[key.layer, key.role].view_as(parameter))


def _load_weights(folder: Path, model: Any, digest: str) -> None:
    set_adapter_weights(model, load_file(folder / WEIGHTS_NAME))
    if read_adapter(model).digest != digest:
        raise ValueError("its weights don't match their digest")
