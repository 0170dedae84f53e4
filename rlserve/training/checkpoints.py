"""A run's weights on disk: its checkpoints and its result, for an adapter or for full weights.

A checkpoint holds the trained weights, their averages and the optimiser's state. It appears by one rename, or not at
all. `AdapterFiles` and `FullWeightsFiles` have the same methods, and a run uses one of them. Every rank calls
them. The files hold whole tensors, so they don't depend on how many ranks there were, or on whether those sharded.
"""

import contextlib
import functools
import itertools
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
from torch import Tensor, nn

from rlserve.diffusion.loading.identity import weights_digest
from rlserve.errors import ConfigError, StorageError, summary
from rlserve.files import file_checksum, flush_tree, make_folder, remove, replacing, write_file
from rlserve.lora import Adapter
from rlserve.lora.formats import CONFIG_NAME, WEIGHTS_NAME, add_diffusers_files, peft_files, read_adapter, write_peft
from rlserve.lora.formats.locations import DIFFUSERS_NAME
from rlserve.lora.table import LayerTable
from rlserve.training.ranks import Ranks
from rlserve.training.sections import POLICY
from rlserve.training.sharding import fill, on_host, whole_tensors
from rlserve.training.tensor_files import read_tensors, write_tensors
from rlserve.training.weight_copies import MovingAverage, masters, round_masters
from rlserve.weights.keys import SECOND_DENOISER, parse_key

# 2 added averages, and 3 modules_to_save and full weights. 4 lets full weights' optimiser state have several files,
# and gives each file a checksum.
_FORMAT = 4
_RECORD, _OPTIMIZER, _MODULES = "checkpoint.json", "optimizer", "modules_to_save.safetensors"
ADAPTER, WEIGHTS, EMA = "adapter", "weights", "ema"  # the folders of the result
EXPORT = DIFFUSERS_NAME
Say = Callable[[str], None]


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
    """A finished step, which can be saved later if the next step fails. All of the `writers` call its methods."""

    step: int
    writers: Ranks
    write: Callable[[Path], dict[str, Any]]  # fills the checkpoint's folder, and gives its record
    write_result: Callable[[Path, Say], list[str]]  # writes the final weights into the run's folder, and names them
    is_current: Callable[[], bool]  # false once the weights of that step have been overwritten
    state: Mapping[str, Any] | None = None  # the algorithm's

    def save(self, folder: Path, keep: int, **notes: Any) -> None:
        """Adds a checkpoint to `folder`, and then removes the oldest others until `keep` are left."""

        def prepare() -> list[Path]:
            make_folder(folder)
            for leftover in folder.glob(".*partial"):  # of a process that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            return list(saved(folder).values())

        others = self.writers.on_first(prepare)
        with _replacing(folder / f"step-{self.step:06d}", self.writers) as partial:
            record = {"format": _FORMAT} | self.write(partial) | notes | {"step": self.step, "state": self.state}
            self.writers.on_first(lambda: (partial / _RECORD).write_text(json.dumps(record) + "\n"))
        for old in others[::-1][keep - 1 :]:
            self.writers.on_first(functools.partial(discard, old))


@contextlib.contextmanager
def _replacing(path: Path, writers: Ranks) -> Iterator[Path]:
    """`replacing` for a folder that several ranks fill. The first rank renames it."""
    with contextlib.ExitStack() as stack:
        name = writers.on_first(lambda: stack.enter_context(replacing(path, durable=True)).name)
        yield path.with_name(name)
        writers.on_first(stack.close)


@dataclass
class _Files:
    """What both kinds of weights share. A `copy` is the name of a moving average, or "" for the trained weights."""

    model: Any
    optimizer: torch.optim.Optimizer
    averages: Mapping[str, MovingAverage]
    table: LayerTable
    writers: Ranks  # all ranks for sharded full weights, and otherwise this one alone

    def _copies(self) -> dict[str, Mapping[str, Tensor]]:
        """Each copy's values in float32. Its name is also its subfolder in a checkpoint."""
        return {"": masters(self.model)} | {name: average.values for name, average in self.averages.items()}

    def _optimizer_state(self) -> dict[str, Tensor]:
        names = {master: name for name, master in masters(self.model).items()}
        states = self.optimizer.state.items()
        items = ((f"{names[master]}/{key}", value) for master, state in states for key, value in state.items())
        return dict(sorted(items, key=lambda item: item[1].ndim))  # a counter between two tensors would split a gather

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
            trained = masters(self.model)
            places = {name: index for index, name in enumerate(trained)}
            state: dict[int, dict[str, Tensor]] = {}
            files = list(path.glob(f"{_OPTIMIZER}*.safetensors"))
            if not files and "checksums" not in record:  # those cover the files, of which plain SGD has none
                raise ValueError("the optimiser's state is missing")
            for key, value in read_tensors(files):
                name, _, part = key.partition("/")
                target = torch.empty_like(trained[name] if value.shape == trained[name].shape else value)
                fill(target, value)
                state.setdefault(places[name], {})[part] = target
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
            {key: on_host(value) for key, value in whole_tensors(tensors)}
            for tensors in (self._optimizer_state(), self._modules_to_save())
        )
        adapters = {copy: self._read(copy) for copy in self._copies()}

        def write(folder: Path) -> dict[str, Any]:
            for copy, adapter in adapters.items():
                write_peft(adapter, folder / copy)
                add_diffusers_files(adapter, self.table, folder / copy)
            save_file(state, folder / f"{_OPTIMIZER}.safetensors")
            if modules:
                save_file(modules, folder / _MODULES)
            return {"digest": adapters[""].digest, "averages": {name: adapters[name].digest for name in self.averages}}

        return Snapshot(step, self.writers, write, functools.partial(self._write_result, adapters), lambda: True)

    def load(self, path: Path) -> dict[str, Any]:
        with self._loading(path) as record:
            if modules := self._modules_to_save():
                stored = load_file(path / _MODULES)
                for key, value in modules.items():
                    fill(value, stored[key])
                round_masters(self.model)
            for copy in self._copies():
                with self._holding(copy):  # so that loading writes into that copy
                    set_adapter_weights(self.model, load_file(path / copy / WEIGHTS_NAME))
                    digest = read_adapter(self.model, adapter_name=POLICY).digest
                if digest != (record["averages"][copy] if copy else record["digest"]):
                    raise ValueError("its weights don't match their digest")
        return record

    def _write_result(self, adapters: Mapping[str, Adapter], out: Path, say: Say) -> list[str]:
        """The PEFT folder holds all the weights, so the run succeeds without the exports."""
        self._write(adapters[""], out / ADAPTER)
        for name, reason in add_diffusers_files(adapters[""], self.table, out, placeholder=False).items():
            say(f"No {name} was written: {reason}")
        if EMA in adapters:
            self._write(adapters[EMA], out / EMA)
        exports = [name for name in (EXPORT, f"{SECOND_DENOISER}/{EXPORT}") if (out / name).exists()]
        return [f"{ADAPTER}/", *exports, *[f"{EMA}/"] * (EMA in adapters)]

    def _write(self, adapter: Adapter, folder: Path) -> None:
        """Replaces file by file, to keep what the user has added to the folder. A run's config file never changes."""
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
        self._denoisers: dict[str, Any] = dict(self.model.items()) if named else {str(self.table.denoiser): self.model}
        self._prefixes = {name: f"{name}." if named else "" for name in self._denoisers}
        self._optimizer_steps = 0
        self.optimizer.register_step_pre_hook(self._count_step)

    def _count_step(self, *_: Any) -> None:
        self._optimizer_steps += 1

    def snapshot(self, step: int) -> Snapshot:
        """Full weights are too large to copy at every step, so this is valid only until the next optimiser step."""
        steps = self._optimizer_steps
        return Snapshot(
            step, self.writers, self._write_checkpoint, self._write_result, lambda: self._optimizer_steps == steps
        )

    def load(self, path: Path) -> dict[str, Any]:
        with self._loading(path) as record:
            if not all(self.writers.exchange(self._is_intact(path, record))):
                raise ValueError("its weights don't match their checksum")
            for copy, values in self._copies().items():
                for name, prefix in self._prefixes.items():
                    unfilled = {key: values[prefix + key] for key, _ in self._denoisers[name].named_parameters()}
                    for key, stored in read_tensors((path / copy / name).glob("*.safetensors")):
                        if key in unfilled:  # the files have the model's buffers too
                            fill(unfilled.pop(key), stored)
                    if unfilled:
                        raise ValueError(f"{min(unfilled)} is missing")
            round_masters(self.model)
        return record

    def _is_intact(self, path: Path, record: Mapping[str, Any]) -> bool:
        """Each writer checks its share of the files. Format 3 has one checksum for all the weights."""
        if record["format"] > 3:
            own = list(record["checksums"].items())[self.writers.index :: self.writers.count]
            return all(file_checksum(path / name) == checksum for name, checksum in own)
        parts = [Path(copy, name) for copy in self._copies() for name in self._denoisers]
        files = {part.as_posix(): (path / part).glob("*.safetensors") for part in parts}
        return not self.writers.first or weights_digest(files) == record["checksum"]

    def _write_checkpoint(self, folder: Path) -> dict[str, Any]:
        checksums = write_tensors(self._optimizer_state(), folder, _OPTIMIZER, self.writers)
        for copy in self._copies():
            for name in self._denoisers:
                checksums |= self._write(copy, name, folder / copy / name)
        return {"checksums": {path.relative_to(folder).as_posix(): each for path, each in checksums.items()}}

    def _write_result(self, out: Path, say: Say) -> list[str]:
        """Replaces denoiser by denoiser, to keep what the user has added to the folders."""
        folders = {"": WEIGHTS} | ({EMA: EMA} if EMA in self.averages else {})
        for (copy, folder), name in itertools.product(folders.items(), self._denoisers):
            self.writers.on_first(functools.partial(make_folder, out / folder))
            with _replacing(out / folder / name, self.writers) as partial:
                self._write(copy, name, partial)
                self.writers.on_first(functools.partial(_make_way, out / folder / name, partial))
        return [f"{folder}/" for folder in folders.values()]

    def _write(self, copy: str, name: str, folder: Path) -> dict[Path, str]:
        """Writes one denoiser, and gives the checksums of its files."""
        values, denoiser, prefix = self._copies()[copy], self._denoisers[name], self._prefixes[name]
        state = {key: values.get(prefix + key, each) for key, each in denoiser.state_dict().items()}
        checksums = write_tensors(state, folder, "diffusion_pytorch_model", self.writers)
        # `save_config` would name the subclass that FSDP makes, which diffusers doesn't have.
        config = json.loads(denoiser.to_json_string())
        config["_class_name"] = config["_class_name"].removeprefix("FSDP")
        self.writers.on_first(lambda: (folder / denoiser.config_name).write_text(json.dumps(config, indent=2) + "\n"))
        return checksums


def _make_way(path: Path, replacement: Path) -> None:
    if path.exists():  # the result of an earlier, shorter run
        flush_tree(replacement)  # or a power cut could lose both
        remove(path)


@torch.no_grad()
def set_adapter_weights(model: Any, tensors: Mapping[str, Tensor], adapter_name: str = POLICY) -> None:
    """Copies in the tensors of an adapter's file. PEFT's own loader can't handle two denoisers."""
    stored = {(key.layer, key.role): tensor for name, tensor in tensors.items() if (key := parse_key(name))}
    for name, parameter in model.named_parameters():
        if (key := parse_key(name)) and key.adapter == adapter_name:
            fill(parameter, stored[key.layer, key.role].view(parameter.shape))
