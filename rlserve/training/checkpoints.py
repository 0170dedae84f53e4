"""A checkpoint is a PEFT folder with the optimiser's state beside it. It appears by one rename, or not at all."""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rlserve.errors import ConfigError, StorageError
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.lora.peft_folder import WEIGHTS_NAME

FORMAT = 1
RECORD, OPTIMIZER = "checkpoint.json", "optimizer.safetensors"


def saved(folder: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def save(folder: Path, step: int, model: Any, optimizer: torch.optim.Optimizer, keep: int) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    state = {f"{names[p]}/{key}": value.cpu() for p, each in optimizer.state.items() for key, value in each.items()}
    adapter, partial = read_adapter(model), folder / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    write_peft(adapter, partial)
    save_file(state, partial / OPTIMIZER)
    (partial / RECORD).write_text(json.dumps({"format": FORMAT, "step": step, "digest": adapter.digest}) + "\n")
    for path in (*partial.iterdir(), partial):
        _flush(path)
    partial.rename(folder / f"step-{step:06d}")
    _flush(folder)  # before the older ones go
    for old in list(saved(folder).values())[:-keep]:
        shutil.rmtree(old.rename(partial))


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


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
