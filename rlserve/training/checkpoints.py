"""A run's weights on disk: its checkpoints and its result, for an adapter or for full weights.

A checkpoint holds the trained weights, their averages and the optimiser's state. It appears by one rename, or not at
all. `AdapterFiles` and `FullWeightsFiles` have the same methods, and a run uses one of them.
"""

import contextlib
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlserve.diffusion.loading.identity import weights_digest
from rlserve.errors import AdapterError, ConfigError, StorageError, summary
from rlserve.files import flush, flush_tree, make_folder, remove, replacing, write_file
from rlserve.lora import Adapter
from rlserve.lora.formats import CONFIG_NAME, WEIGHTS_NAME, add_diffusers_files, peft_files, read_adapter, write_peft
from rlserve.lora.formats.locations import DIFFUSERS_NAME
from rlserve.lora.table import LayerTable
from rlserve.training.sections import POLICY
from rlserve.training.weight_copies import MovingAverage, masters, round_masters
from rlserve.weights.keys import SECOND_DENOISER, parse_key

_FORMAT = 3  # 2 added averages, and 3 added modules_to_save and full weights. Each only adds to the one before.
_RECORD, _OPTIMIZER, _MODULES = "checkpoint.json", "optimizer.safetensors", "modules_to_save.safetensors"
ADAPTER, WEIGHTS = "adapter", "weights"  # the folder of the result
EXPORT = DIFFUSERS_NAME


def saved(folder: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def best(folder: Path) -> tuple[float, Path] | None:
    """The checkpoint that was saved with the highest `reward`. A crash can leave two in the folder of the best."""
    found = []
    for path in saved(folder).values():
        try:
            found.append((float(json.loads((path / _RECORD).read_text())["reward"]), path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{path} is damaged ({summary(error)}). Remove it to go on") from None
    return max(found, default=None)


def discard(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_name(".partial")))  # renamed, so that a half-removed one isn't resumed from


@dataclass(frozen=True)
class Snapshot:
    """A finished step, which can be saved later if the next step fails."""

    step: int
    write: Callable[[Path], dict[str, Any]]  # makes the checkpoint's folder, and gives its record
    is_current: Callable[[], bool]  # false once the weights of that step have been overwritten

    def save(self, folder: Path, keep: int, **notes: Any) -> None:
        """Adds a checkpoint to `folder`, and then removes the oldest others until `keep` are left."""
        make_folder(folder)
        for leftover in folder.glob(".*partial"):  # of a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        others = list(saved(folder).values())
        with replacing(folder / f"step-{self.step:06d}", durable=True) as partial:
            record = {"format": _FORMAT} | self.write(partial) | notes | {"step": self.step}
            (partial / _RECORD).write_text(json.dumps(record) + "\n")
        for old in others[::-1][keep - 1 :]:
            discard(old)


class AdapterFiles:
    """Each of an adapter's folders is a PEFT folder, with the files for diffusers' `load_lora_weights` added."""

    def __init__(
        self, model: Any, optimizer: torch.optim.Optimizer, averages: Mapping[str, MovingAverage], table: LayerTable
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._averages = averages
        self._table = table

    def snapshot(self, step: int) -> Snapshot:
        """Copies everything to host memory, so later optimiser steps don't change what will be saved."""
        state, modules = (
            {key: value.detach().to("cpu", copy=True) for key, value in tensors.items()}
            for tensors in (_optimizer_state(self._model, self._optimizer), self._modules_to_save())
        )
        trained = read_adapter(self._model, adapter_name=POLICY)
        averaged = {name: self._read_average(name) for name in self._averages}

        def write(folder: Path) -> dict[str, Any]:
            for name, adapter in {"": trained, **averaged}.items():
                write_peft(adapter, folder / name)
            save_file(state, folder / _OPTIMIZER)
            if modules:
                save_file(modules, folder / _MODULES)
            self._complete(folder)
            return {"digest": trained.digest, "averages": {name: each.digest for name, each in averaged.items()}}

        return Snapshot(step, write, is_current=lambda: True)

    def load(self, path: Path) -> None:
        with _reading(path) as record:
            if modules := self._modules_to_save():
                stored = load_file(path / _MODULES)
                for key, value in modules.items():
                    value.detach().copy_(stored[key])
                round_masters(self._model)
            self._load_adapter(path, record["digest"])
            for name, average in self._averages.items():
                with average.applied():  # so that loading writes into the average
                    self._load_adapter(path / name, record["averages"][name])
            _load_optimizer(path, self._model, self._optimizer)

    def write_result(self, out: Path, say: Callable[[str], None]) -> list[str]:
        """Gives what was written. The PEFT folder holds all the weights, so the run succeeds without the exports."""
        adapter = read_adapter(self._model, adapter_name=POLICY)
        self._write(adapter, out / ADAPTER)
        for name, reason in add_diffusers_files(adapter, self._table, out, placeholder=False).items():
            say(f"No {name} was written: {reason}")
        for folder in out.glob("best/step-*"):  # if an earlier release saved it, it lacks the files for diffusers
            with contextlib.suppress(AdapterError):  # it is damaged, and whatever opens it will say so
                self._complete(folder)
        return [f"{ADAPTER}/", *(name for name in (EXPORT, f"{SECOND_DENOISER}/{EXPORT}") if (out / name).exists())]

    def write_ema(self, folder: Path) -> None:
        self._write(self._read_average("ema"), folder)

    def _read_average(self, name: str) -> Adapter:
        with self._averages[name].applied():
            return read_adapter(self._model, adapter_name=POLICY)

    def _load_adapter(self, folder: Path, digest: str) -> None:
        set_adapter_weights(self._model, load_file(folder / WEIGHTS_NAME))
        if read_adapter(self._model, adapter_name=POLICY).digest != digest:
            raise ValueError("its weights don't match their digest")

    def _modules_to_save(self) -> dict[str, Tensor]:
        """Their float32 values. The adapter's own file has them in the model's dtype, which may have rounded them."""
        return {
            f"{name}/{copy or 'trained'}": value
            for copy, values in _copies(self._model, self._averages).items()
            for name, value in values.items()
            if ".modules_to_save." in name
        }

    def _complete(self, checkpoint: Path) -> None:
        """Adds the files for diffusers to a checkpoint and its averages, where they are missing."""
        for folder in (checkpoint, *(checkpoint / name for name in self._averages)):
            if not (folder / EXPORT).exists():
                add_diffusers_files(read_adapter(folder, max_bytes=sys.maxsize), self._table, folder)

    def _write(self, adapter: Adapter, folder: Path) -> None:
        """Replaces file by file, to keep what the user has added to the folder. A run's config file never changes."""
        weights, config = peft_files(adapter)
        make_folder(folder)
        write_file(folder / CONFIG_NAME, config, durable=True)  # first, since the weights need its alpha
        write_file(folder / WEIGHTS_NAME, weights, durable=True)
        add_diffusers_files(adapter, self._table, folder)


class FullWeightsFiles:
    """Full weights have a subfolder for each trained denoiser, in float32, which diffusers opens."""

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

    def snapshot(self, step: int) -> Snapshot:
        """Full weights are too large to copy at every step, so this is valid only until the next optimiser step."""
        steps = self._optimizer_steps
        return Snapshot(step, self._write_checkpoint, lambda: self._optimizer_steps == steps)

    def _write_checkpoint(self, folder: Path) -> dict[str, Any]:
        for name, values in _copies(self._model, self._averages).items():
            self._write(values, folder / name)
        save_file(_optimizer_state(self._model, self._optimizer), folder / _OPTIMIZER)
        return {"checksum": self._checksum(folder)}

    @torch.no_grad()
    def load(self, path: Path) -> None:
        with _reading(path) as record:
            if self._checksum(path) != record["checksum"]:
                raise ValueError("its weights don't match their checksum")
            for name, values in _copies(self._model, self._averages).items():
                for denoiser, prefix in self._prefixes.items():
                    for shard in (path / name / denoiser).glob("*.safetensors"):
                        with safe_open(shard, "pt") as file:
                            for key in file.keys():  # noqa: SIM118 (it isn't iterable)
                                if prefix + key in values:  # buffers aren't trained
                                    values[prefix + key].copy_(file.get_tensor(key))
            round_masters(self._model)
            _load_optimizer(path, self._model, self._optimizer)

    def write_result(self, out: Path, say: Callable[[str], None]) -> list[str]:
        self._write(masters(self._model), out / WEIGHTS)
        return [f"{WEIGHTS}/"]

    def write_ema(self, folder: Path) -> None:
        self._write(self._averages["ema"].values, folder)

    def _write(self, values: Mapping[str, Tensor], folder: Path) -> None:
        """Replaces denoiser by denoiser, to keep what the user has added to the folder."""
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
        parts = [Path(name, denoiser) for name in _copies(self._model, self._averages) for denoiser in self._denoisers]
        return weights_digest({part.as_posix(): (folder / part).glob("*.safetensors") for part in parts})


@torch.no_grad()
def set_adapter_weights(model: Any, tensors: Mapping[str, Tensor], adapter_name: str = POLICY) -> None:
    """Copies in the tensors of an adapter's file. PEFT's own loader can't handle two denoisers."""
    stored = {(key.layer, key.role): tensor for name, tensor in tensors.items() if (key := parse_key(name))}
    for name, parameter in model.named_parameters():
        if (key := parse_key(name)) and key.adapter == adapter_name:
            parameter.copy_(stored[key.layer, key.role].view_as(parameter))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    """Gives the checkpoint's record. An error inside the block is reported as damage to the checkpoint."""
    try:
        record = json.loads((path / _RECORD).read_text())
        if (found := record["format"]) not in range(1, _FORMAT + 1):
            raise ConfigError(f"{path} has checkpoint format {found}; this rlserve reads formats 1 to {_FORMAT}")
        yield record
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:200]
        raise StorageError(f"{path} is damaged ({reason}). Remove it to resume from the one before") from None


def _copies(model: Any, averages: Mapping[str, MovingAverage]) -> dict[str, Mapping[str, Tensor]]:
    """The trained weights and their averages in float32, by their subfolder in a checkpoint."""
    return {"": masters(model)} | {name: average.values for name, average in averages.items()}


def _optimizer_state(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    names = {master: name for name, master in masters(model).items()}
    return {f"{names[each]}/{key}": value for each, values in optimizer.state.items() for key, value in values.items()}


def _load_optimizer(path: Path, model: Any, optimizer: torch.optim.Optimizer) -> None:
    places = {name: index for index, name in enumerate(masters(model))}
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in load_file(path / _OPTIMIZER).items():
        name, _, part = key.partition("/")
        state.setdefault(places[name], {})[part] = value.clone()  # as loaded, it maps the file
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
