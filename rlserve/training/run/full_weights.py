"""A run's full weights on disk: a subfolder for each trained denoiser, in float32, which diffusers opens."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rlserve.diffusion.loading.identity import weights_digest
from rlserve.files import flush, flush_tree, make_folder, remove, replacing
from rlserve.training.averages import MovingAverage
from rlserve.training.masters import masters, round_masters
from rlserve.training.run import checkpoints

WEIGHTS = "weights"


class FullWeightsFiles:
    def __init__(
        self, model: Any, optimizer: torch.optim.Optimizer, averages: Mapping[str, MovingAverage], denoiser: str
    ) -> None:
        """`denoiser` is the pipeline's name for a model that isn't a dict of them."""
        self._model = model
        self._optimizer = optimizer
        self._averages = averages
        named = isinstance(model, nn.ModuleDict)
        self._denoisers: dict[str, Any] = {
            name: each for name, each in (model.items() if named else [(denoiser, model)]) if masters(each)
        }
        self._prefixes = {name: f"{name}." if named else "" for name in self._denoisers}
        self._optimizer_steps = 0
        optimizer.register_step_pre_hook(self._count_step)

    def _count_step(self, *_: Any) -> None:
        self._optimizer_steps += 1

    def snapshot(self, step: int) -> checkpoints.Snapshot:
        """Full weights are too large to copy at every step, so it reads the model, and holds until that changes."""
        steps = self._optimizer_steps
        return checkpoints.Snapshot(step, self._write_checkpoint, lambda: self._optimizer_steps == steps)

    def _write_checkpoint(self, folder: Path) -> dict[str, Any]:
        for name, values in self._copies().items():
            self._write(values, folder / name)
        save_file(checkpoints.optimizer_state(self._model, self._optimizer), folder / checkpoints.OPTIMIZER)
        return {"format": checkpoints.FORMAT_WITH_WHOLE_TENSORS, "checksum": self._checksum(folder)}

    @torch.no_grad()
    def load(self, path: Path) -> None:
        with checkpoints.reading(path) as record:
            if self._checksum(path) != record["checksum"]:
                raise ValueError("its weights don't match their checksum")
            for name, values in self._copies().items():
                for denoiser, prefix in self._prefixes.items():
                    for shard in (path / name / denoiser).glob("*.safetensors"):
                        with safe_open(shard, "pt") as file:
                            for key in file.keys():  # noqa: SIM118 (it isn't iterable)
                                if prefix + key in values:  # buffers aren't trained
                                    values[prefix + key].copy_(file.get_tensor(key))
            round_masters(self._model)
            checkpoints.load_optimizer(path, self._model, self._optimizer)

    def write_result(self, out: Path, say: Callable[[str], None]) -> list[str]:
        self._write(masters(self._model), out / WEIGHTS)
        return [f"{WEIGHTS}/"]

    def write_ema(self, folder: Path) -> None:
        self._write(self._averages["ema"].values, folder)

    def _copies(self) -> dict[str, Mapping[str, Tensor]]:
        """By their subfolder in a checkpoint."""
        return {"": masters(self._model)} | {name: average.values for name, average in self._averages.items()}

    def _write(self, values: Mapping[str, Tensor], folder: Path) -> None:
        """Denoiser by denoiser, which spares what the user has added to the folder."""
        make_folder(folder)
        for name, denoiser in self._denoisers.items():
            prefix = self._prefixes[name]
            state = {key: values.get(prefix + key, each).detach() for key, each in denoiser.state_dict().items()}
            with replacing(folder / name, durable=True) as partial:
                denoiser.save_config(partial)
                save_torch_state_dict(state, partial, filename_pattern="diffusion_pytorch_model{suffix}.safetensors")
                if (folder / name).exists():  # the result of an earlier, shorter run
                    flush_tree(partial)  # or a power cut could lose both
                    remove(folder / name)
        flush(folder)

    def _checksum(self, folder: Path) -> str:
        parts = [Path(name, denoiser) for name in self._copies() for denoiser in self._denoisers]
        return weights_digest({part.as_posix(): (folder / part).glob("*.safetensors") for part in parts})
