"""A checkpoint is the trained weights with the optimiser's state beside them. It appears by one rename, or not at all.

This file has what all have in common, and an adapter's, which is a PEFT folder. `full_weights.py` has the other kind.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rlserve.errors import ConfigError, StorageError, summary
from rlserve.files import make_folder, replacing
from rlserve.lora import Adapter
from rlserve.lora.formats import WEIGHTS_NAME, read_adapter, write_peft
from rlserve.training.averages import MovingAverage
from rlserve.training.config.sections import POLICY
from rlserve.training.masters import masters, round_masters
from rlserve.weights.keys import parse_key

PLAIN_FORMAT = 1
FORMAT_WITH_AVERAGES = 2  # a reader of format 1 would go on without them
FORMAT_WITH_WHOLE_TENSORS = 3  # full weights, or an adapter with modules_to_save
RECORD, OPTIMIZER, MODULES = "checkpoint.json", "optimizer.safetensors", "modules_to_save.safetensors"


def saved(folder: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


@dataclass(frozen=True)
class Snapshot:
    """A step that can be saved later, for as long as it `holds`."""

    step: int
    write: Callable[[Path], dict[str, Any]]  # makes the checkpoint's folder, and gives its record
    holds: Callable[[], bool]

    def save(self, folder: Path, keep: int, **notes: Any) -> None:
        """Adds a checkpoint to `folder`, and then removes all but it and the newest others, `keep` in all."""
        make_folder(folder)
        for leftover in folder.glob(".*partial"):  # of a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        others = list(saved(folder).values())
        with replacing(folder / f"step-{self.step:06d}", durable=True) as partial:
            record = self.write(partial) | notes | {"step": self.step}
            (partial / RECORD).write_text(json.dumps(record) + "\n")
        for old in others[::-1][keep - 1 :]:
            remove(old)


def adapter_snapshot(
    step: int, model: Any, optimizer: torch.optim.Optimizer, averages: Mapping[str, MovingAverage]
) -> Snapshot:
    """It is a copy in host memory, so later optimiser steps don't change it."""
    state, modules = (
        {key: value.detach().to("cpu", copy=True) for key, value in tensors.items()}
        for tensors in (optimizer_state(model, optimizer), _modules_to_save(model, averages))
    )
    trained = read_adapter(model, adapter_name=POLICY)
    averaged = read_averages(model, averages)

    def write(folder: Path) -> dict[str, Any]:
        record: dict[str, Any] = {"format": PLAIN_FORMAT, "digest": trained.digest}
        write_peft(trained, folder)
        save_file(state, folder / OPTIMIZER)
        if averaged:
            record["format"] = FORMAT_WITH_AVERAGES
            record["averages"] = {name: adapter.digest for name, adapter in averaged.items()}
        for name, adapter in averaged.items():
            write_peft(adapter, folder / name)
        if modules:
            record["format"] = FORMAT_WITH_WHOLE_TENSORS
            save_file(modules, folder / MODULES)
        return record

    return Snapshot(step, write, holds=lambda: True)


def optimizer_state(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    names = {master: name for name, master in masters(model).items()}
    return {f"{names[each]}/{key}": value for each, values in optimizer.state.items() for key, value in values.items()}


def _modules_to_save(model: Any, averages: Mapping[str, MovingAverage]) -> dict[str, torch.Tensor]:
    """Their float32 values. The adapter's own file has them in the model's dtype, which may have rounded them."""
    copies = {"trained": masters(model)} | {name: average.values for name, average in averages.items()}
    return {
        f"{name}/{copy}": value
        for copy, values in copies.items()
        for name, value in values.items()
        if ".modules_to_save." in name
    }


def remove(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_name(".partial")))  # renamed, so that a half-removed one isn't resumed from


def read_averages(model: Any, averages: Mapping[str, MovingAverage]) -> dict[str, Adapter]:
    adapters = {}
    for name, average in averages.items():
        with average.applied():
            adapters[name] = read_adapter(model, adapter_name=POLICY)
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


@contextlib.contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """Gives the checkpoint's record. What goes wrong inside is put down to damage."""
    try:
        record = json.loads((path / RECORD).read_text())
        if record["format"] not in (PLAIN_FORMAT, FORMAT_WITH_AVERAGES, FORMAT_WITH_WHOLE_TENSORS):
            raise ConfigError(f"{path} has checkpoint format {record['format']}; this rlserve reads formats 1 to 3")
        yield record
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:200]
        raise StorageError(f"{path} is damaged ({reason}). Remove it to resume from the one before") from None


def load(path: Path, model: Any, optimizer: torch.optim.Optimizer, averages: Mapping[str, MovingAverage]) -> None:
    with reading(path) as record:
        if modules := _modules_to_save(model, averages):
            stored = load_file(path / MODULES)
            for key, value in modules.items():
                value.detach().copy_(stored[key])
            round_masters(model)
        _load_weights(path, model, record["digest"])
        for name, average in averages.items():
            with average.applied():  # so that loading writes into the average
                _load_weights(path / name, model, record["averages"][name])
        load_optimizer(path, model, optimizer)


def load_optimizer(path: Path, model: Any, optimizer: torch.optim.Optimizer) -> None:
    places = {name: index for index, name in enumerate(masters(model))}
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in load_file(path / OPTIMIZER).items():
        name, _, part = key.partition("/")
        state.setdefault(places[name], {})[part] = value.clone()  # as loaded, it maps the file
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


@torch.no_grad()
def set_adapter_weights(model: Any, tensors: Mapping[str, torch.Tensor], adapter_name: str = POLICY) -> None:
    """From the tensors of an adapter's file. PEFT's own loader knows of only one denoiser."""
    stored = {(key.layer, key.role): tensor for name, tensor in tensors.items() if (key := parse_key(name))}
    for name, parameter in model.named_parameters():
        if (key := parse_key(name)) and key.adapter == adapter_name:
            parameter.copy_(stored[key.layer, key.role].view_as(parameter))


def _load_weights(folder: Path, model: Any, digest: str) -> None:
    set_adapter_weights(model, load_file(folder / WEIGHTS_NAME))
    if read_adapter(model, adapter_name=POLICY).digest != digest:
        raise ValueError("its weights don't match their digest")
