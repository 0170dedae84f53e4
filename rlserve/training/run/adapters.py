"""A run's adapter on disk. Each of its folders is PEFT's, with the files for diffusers' `load_lora_weights` added."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rlserve.errors import AdapterError
from rlserve.files import make_folder, write_file
from rlserve.lora import Adapter
from rlserve.lora.formats import CONFIG_NAME, WEIGHTS_NAME, add_diffusers_files, peft_files, read_adapter
from rlserve.lora.formats.locations import DIFFUSERS_NAME
from rlserve.lora.table import LayerTable
from rlserve.training.averages import MovingAverage
from rlserve.training.config.sections import POLICY
from rlserve.training.run import checkpoints
from rlserve.weights.keys import SECOND_DENOISER

ADAPTER = "adapter"
EXPORT = DIFFUSERS_NAME


class AdapterFiles:
    def __init__(
        self,
        model: Any,
        optimizer: torch.optim.Optimizer,
        averages: Mapping[str, MovingAverage],
        table: Callable[[], LayerTable],
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._averages = averages
        self._table = table()  # now, so that a checkpoint after a failure needs nothing from the model's files

    def snapshot(self, step: int) -> checkpoints.Snapshot:
        snapshot = checkpoints.adapter_snapshot(step, self._model, self._optimizer, self._averages)

        def write(folder: Path) -> dict[str, Any]:
            record = snapshot.write(folder)
            self._complete(folder)
            return record

        return replace(snapshot, write=write)

    def load(self, path: Path) -> None:
        checkpoints.load(path, self._model, self._optimizer, self._averages)

    def write_result(self, out: Path, say: Callable[[str], None]) -> list[str]:
        """Gives what was written. The PEFT folder holds all the weights, so the run succeeds without the exports."""
        adapter = read_adapter(self._model, adapter_name=POLICY)
        self._write(adapter, out / ADAPTER)
        for name, reason in add_diffusers_files(adapter, self._table, out, placeholder=False).items():
            say(f"No {name} was written: {reason}")
        for folder in out.glob("best/step-*"):  # an earlier rlserve may have saved it
            with contextlib.suppress(AdapterError):  # it is damaged, and whatever opens it will say so
                self._complete(folder)
        return [f"{ADAPTER}/", *(name for name in (EXPORT, f"{SECOND_DENOISER}/{EXPORT}") if (out / name).exists())]

    def write_ema(self, folder: Path) -> None:
        self._write(checkpoints.read_averages(self._model, self._averages)["ema"], folder)

    def _complete(self, checkpoint: Path) -> None:
        """Adds the files for diffusers to a checkpoint and its averages, where they are missing."""
        for folder in (checkpoint, *(checkpoint / name for name in self._averages)):
            if not (folder / EXPORT).exists():
                add_diffusers_files(read_adapter(folder, max_bytes=sys.maxsize), self._table, folder)

    def _write(self, adapter: Adapter, folder: Path) -> None:
        """File by file, which spares what the user has added to the folder. A run's config file never changes."""
        weights, config = peft_files(adapter)
        make_folder(folder)
        write_file(folder / CONFIG_NAME, config, durable=True)  # first: weights without it would lack their alpha
        write_file(folder / WEIGHTS_NAME, weights, durable=True)
        add_diffusers_files(adapter, self._table, folder)
