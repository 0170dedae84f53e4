"""A run's adapter on disk: its checkpoints, and at the end a PEFT folder and files for diffusers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rlserve.errors import RLServeError
from rlserve.files import write_file
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import CONFIG_NAME, WEIGHTS_NAME, export_adapter, peft_files, read_adapter
from rlserve.lora.formats.denoisers import denoisers_of
from rlserve.lora.keys import SECOND_DENOISER
from rlserve.lora.table import LayerTable
from rlserve.training.averages import MovingAverage
from rlserve.training.config.sections import POLICY
from rlserve.training.run import checkpoints

ADAPTER = "adapter"
EXPORT = "pytorch_lora_weights.safetensors"  # the name that `load_lora_weights` looks for in a folder


@dataclass(frozen=True)
class AdapterFiles:
    model: Any
    optimizer: torch.optim.Optimizer
    averages: Mapping[str, MovingAverage]
    table: Callable[[], LayerTable]

    def snapshot(self, step: int) -> checkpoints.Snapshot:
        return checkpoints.adapter_snapshot(step, self.model, self.optimizer, self.averages)

    def load(self, path: Path) -> None:
        checkpoints.load(path, self.model, self.optimizer, self.averages)

    def write_result(self, out: Path, say: Callable[[str], None]) -> list[str]:
        """Gives what was written. The PEFT folder holds all the weights, so the run succeeds without the exports."""
        adapter = read_adapter(self.model, adapter_name=POLICY)
        write_adapter(adapter, out / ADAPTER)
        written = [f"{ADAPTER}/"]
        for name, denoiser in exports(adapter).items():
            try:
                export_adapter(adapter, self.table(), out / name, denoiser=denoiser)
                written.append(name)
            except RLServeError as error:
                (out / name).unlink(missing_ok=True)  # it would be that of an earlier, shorter run
                say(f"No {name} was written: {error}")
        return written

    def write_ema(self, folder: Path) -> None:
        write_adapter(checkpoints.read_averages(self.model, self.averages)["ema"], folder)


def exports(adapter: Adapter) -> dict[str, str | None]:
    """The files for diffusers, which loads each into one denoiser, and the `denoiser=` to export each with."""
    held = denoisers_of(adapter.manifest)
    if SECOND_DENOISER not in held:
        return {EXPORT: None}
    return {f"{name}/{EXPORT}" if name == SECOND_DENOISER else EXPORT: name for name in held}


def write_adapter(adapter: Adapter, folder: Path) -> None:
    """File by file, which spares what the user has added to the folder. A run's config file never changes."""
    weights, config = peft_files(adapter)
    folder.mkdir(exist_ok=True)
    write_file(folder / CONFIG_NAME, config, durable=True)  # first: weights without it would lack their alpha
    write_file(folder / WEIGHTS_NAME, weights, durable=True)
