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


@dataclass
class _Files:
    """What both kinds of weights share. A `copy` is the name of a moving average, or "" for the trained weights."""

    model: Any
    optimizer: torch.optim.Optimizer
    averages: Mapping[str, MovingAverage]
    table: LayerTable

    def _copies(self) -> dict[str, Mapping[str, Tensor]]:
        """Each copy's values in float32. Its name is also its subfolder in a checkpoint."""
        return {"": masters(self.model)} | {name: average.values for name, average in self.averages.items()}

    def _optimizer_state(self) -> dict[str, Tensor]:
        names = {master: name for name, master in masters(self.model).items()}
        states = self.optimizer.state.items()
        return {f"{names[master]}/{key}": value for master, state in states for key, value in state.items()}

    @contextlib.contextmanager
    def _loading(self, path: Path) -> Iterator[dict[str, Any]]:
        """Gives the checkpoint's record to a block that loads the weights, and then loads the optimiser's state.

        An error in either is reported as damage to the checkpoint.
        """
        try:
            record = json.loads((path / _RECORD).read_text())
            if (found := record["format"]) not in range(1, _FORMAT + 1):
                raise ConfigError(f"{path} has checkpoint format {found}; this rlserve reads formats 1 to {_FORMAT}")
            yield record
            places = {name: index for index, name in enumerate(masters(self.model))}
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in load_file(path / _OPTIMIZER).items():
                name, _, part = key.partition("/")
                state.setdefault(places[name], {})[part] = value.clone()  # as loaded, it maps the file
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        except ConfigError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            reason = " ".join(str(error).split())[:200]
            raise StorageError(f"{path} is damaged ({reason}). Remove it to resume from the one before") from None


class AdapterFiles(_Files):
    """Each of an adapter's folders is a PEFT folder, with the files for diffusers' `load_lora_weights` added."""

    def snapshot(self, step: int) -> Snapshot:
        """Copies everything to host memory, so later optimiser steps don't change what will be saved."""
        state, modules = (
            {key: value.detach().to("cpu", copy=True) for key, value in tensors.items()}
            for tensors in (self._optimizer_state(), self._modules_to_save())
        )
        adapters = {copy: self._read(copy) for copy in self._copies()}

        def write(folder: Path) -> dict[str, Any]:
            for copy, adapter in adapters.items():
                write_peft(adapter, folder / copy)
                add_diffusers_files(adapter, self.table, folder / copy)
            save_file(state, folder / _OPTIMIZER)
            if modules:
                save_file(modules, folder / _MODULES)
            return {"digest": adapters[""].digest, "averages": {name: adapters[name].digest for name in self.averages}}

        return Snapshot(step, write, is_current=lambda: True)

    def load(self, path: Path) -> None:
        with self._loading(path) as record:
            if modules := self._modules_to_save():
                stored = load_file(path / _MODULES)
                for key, value in modules.items():
                    value.detach().copy_(stored[key])
                round_masters(self.model)
            for copy in self._copies():
                with self._holding(copy):  # so that loading writes into that copy
                    set_adapter_weights(self.model, load_file(path / copy / WEIGHTS_NAME))
                    digest = read_adapter(self.model, adapter_name=POLICY).digest
                if digest != (record["averages"][copy] if copy else record["digest"]):
                    raise ValueError("its weights don't match their digest")

    def write_result(self, out: Path, say: Callable[[str], None]) -> list[str]:
        """Gives what was written. The PEFT folder holds all the weights, so the run succeeds without the exports."""
        self.write("", out / ADAPTER)
        for name, reason in add_diffusers_files(self._read(""), self.table, out, placeholder=False).items():
            say(f"No {name} was written: {reason}")
        for best in out.glob("best/step-*"):  # if an earlier release saved it, it lacks the files for diffusers
            with contextlib.suppress(AdapterError):  # it is damaged, and whatever opens it will say so
                for folder in (best / copy for copy in self._copies()):
                    if not (folder / EXPORT).exists():
                        add_diffusers_files(read_adapter(folder, max_bytes=sys.maxsize), self.table, folder)
        return [f"{ADAPTER}/", *(name for name in (EXPORT, f"{SECOND_DENOISER}/{EXPORT}") if (out / name).exists())]

    def write(self, copy: str, folder: Path) -> None:
        """Replaces file by file, to keep what the user has added to the folder. A run's config file never changes."""
        adapter = self._read(copy)
        weights, config = peft_files(adapter)
        make_folder(folder)
        write_file(folder / CONFIG_NAME, config, durable=True)  # first, since the weights need its alpha
        write_file(folder / WEIGHTS_NAME, weights, durable=True)
        add_diffusers_files(adapter, self.table, folder)

    def _holding(self, copy: str) -> contextlib.AbstractContextManager[None]:
        return self.averages[copy].applied() if copy else contextlib.nullcontext()

    def _read(self, copy: str) -> Adapter:
        with self._holding(copy):
            return read_adapter(self.model, adapter_name=POLICY)

    def _modules_to_save(self) -> dict[str, Tensor]:
        """The float32 values of `modules_to_save`. The adapter's own file has them rounded to the model's dtype."""
        return {
            f"{name}/{copy or 'trained'}": value
            for copy, values in self._copies().items()
            for name, value in values.items()
            if ".modules_to_save." in name
        }


@dataclass
class FullWeightsFiles(_Files):
    """Full weights have a subfolder for each trained denoiser, in float32, which diffusers opens."""

    def __post_init__(self) -> None:
        named = isinstance(self.model, nn.ModuleDict)
        denoisers = self.model if named else {str(self.table.denoiser): self.model}
        self._denoisers: dict[str, Any] = {name: each for name, each in denoisers.items() if masters(each)}
        self._prefixes = {name: f"{name}." if named else "" for name in self._denoisers}
        self._optimizer_steps = 0
        self.optimizer.register_step_pre_hook(self._count_step)

    def _count_step(self, *_: Any) -> None:
        self._optimizer_steps += 1

    def snapshot(self, step: int) -> Snapshot:
        """Full weights are too large to copy at every step, so this is valid only until the next optimiser step."""
        steps = self._optimizer_steps
        return Snapshot(step, self._write_checkpoint, lambda: self._optimizer_steps == steps)

    def _write_checkpoint(self, folder: Path) -> dict[str, Any]:
        for copy in self._copies():
            self.write(copy, folder / copy)
        save_file(self._optimizer_state(), folder / _OPTIMIZER)
        return {"checksum": self._checksum(folder)}

    @torch.no_grad()
    def load(self, path: Path) -> None:
        with self._loading(path) as record:
            if self._checksum(path) != record["checksum"]:
                raise ValueError("its weights don't match their checksum")
            for name, values in self._copies().items():
                for denoiser, prefix in self._prefixes.items():
                    for shard in (path / name / denoiser).glob("*.safetensors"):
                        with safe_open(shard, "pt") as file:
                            for key in file.keys():  # noqa: SIM118 (it isn't iterable)
                                if prefix + key in values:  # buffers aren't trained
                                    values[prefix + key].copy_(file.get_tensor(key))
            round_masters(self.model)

    def write_result(self, out: Path, say: Callable[[str], None]) -> list[str]:
        self.write("", out / WEIGHTS)
        return [f"{WEIGHTS}/"]

    def write(self, copy: str, folder: Path) -> None:
        """Replaces denoiser by denoiser, to keep what the user has added to the folder."""
        values = self._copies()[copy]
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


@torch.no_grad()
def set_adapter_weights(model: Any, tensors: Mapping[str, Tensor], adapter_name: str = POLICY) -> None:
    """Copies in the tensors of an adapter's file. PEFT's own loader can't handle two denoisers."""
    stored = {(key.layer, key.role): tensor for name, tensor in tensors.items() if (key := parse_key(name))}
    for name, parameter in model.named_parameters():
        if (key := parse_key(name)) and key.adapter == adapter_name:
            parameter.copy_(stored[key.layer, key.role].view_as(parameter))
