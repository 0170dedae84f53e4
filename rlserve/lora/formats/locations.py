"""Which files a path stands for: an adapter's weights, and the config that was saved with them."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from rlserve.errors import AdapterError, listing
from rlserve.lora.formats.peft_folder import CONFIG_NAME, WEIGHTS_NAME
from rlserve.weights.keys import SECOND_DENOISER
from rlserve.weights.tensor_file import PICKLES, reading, refuse_pickle, stat_signature

DIFFUSERS_NAME = "pytorch_lora_weights.safetensors"  # what `load_lora_weights` looks for in a folder
_CONFIG_NAMES = (CONFIG_NAME, "lora_config.json")  # PEFT's, then DanceGRPO's and FastVideo's


class AdapterLocation(NamedTuple):
    weights: Path
    config: Path | None
    ambiguous_config: Path | None  # one in the same folder that may belong to another file, and is never opened
    names: tuple[str, ...]  # of the adapters that PEFT's folders name


def adapter_files(path: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """The weights file, and the config file if it has one: all that reading `path` opens."""
    location = locate(path, None)
    return location.weights, location.config


def file_signature(path: str | os.PathLike[str], min_age: float = 0.0) -> tuple[object, ...] | None:
    """A value that changes whenever one of the adapter's files does. None if a file has just disappeared.

    A file written twice within one tick of its clock looks unchanged. To rule that out, give `min_age` in seconds: the
    result is also None while any file is younger than that.
    """
    try:
        stats = {str(file): file.stat() for file in adapter_files(path) if file is not None}
    except OSError:
        return None
    if min_age and any(time.time() - stat.st_ctime < min_age for stat in stats.values()):
        return None
    return tuple((name, *stat_signature(stat), stat.st_ctime_ns) for name, stat in stats.items())


def locate(path: str | os.PathLike[str], adapter_name: str | None) -> AdapterLocation:
    if not os.fspath(path):
        raise AdapterError("the adapter's path is empty")
    with reading(path):
        given = Path(os.path.expanduser(path))
        names: tuple[str, ...] = ()
        if given.is_dir():
            # PEFT saves the adapter "default" in the folder itself, and any other in a subfolder of its name.
            if adapter_name is not None and adapter_name in (names := _subfolders(given)):
                given = given / adapter_name
            weights = _weights_in(given)
            if weights.name == DIFFUSERS_NAME and (given / SECOND_DENOISER / DIFFUSERS_NAME).is_file():
                raise AdapterError(
                    f"{given} holds a file for each of two denoisers, and its own is only half of the adapter. "
                    "Give the PEFT folder with both, which is a run's adapter/; or the path of one file"
                )
        elif not given.is_file():
            raise AdapterError(f"there is no adapter file or folder at {given}; adapters are never downloaded")
        else:
            weights = _weights_in(given.parent) if given.name in _CONFIG_NAMES else given
        refuse_pickle(weights)
        folder = weights.parent
        if adapter_name is not None and folder.absolute().name == adapter_name:
            names += (adapter_name,)
        config = _first_file(folder, _CONFIG_NAMES)
        usual = _first_file(folder, (WEIGHTS_NAME, DIFFUSERS_NAME))
        if config is None or weights == usual or _files(folder, ".safetensors") == [weights]:
            return AdapterLocation(weights, config, None, names)
        ambiguous = usual is None or weights.name == DIFFUSERS_NAME
        return AdapterLocation(weights, None, config if ambiguous else None, names)


def _first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _files(folder: Path, *suffixes: str) -> list[Path]:
    found = (file for file in folder.iterdir() if file.suffix.lower() in suffixes and not file.name.startswith("."))
    return sorted(file for file in found if file.is_file())


def _subfolders(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(config.parent.name for config in folder.glob(f"*/{CONFIG_NAME}")))


def _weights_in(folder: Path) -> Path:
    if usual := _first_file(folder, (WEIGHTS_NAME, DIFFUSERS_NAME)):
        return usual
    found = _files(folder, ".safetensors")
    has_model = any(folder.glob("diffusion_pytorch_model*")) or any(folder.glob("*/diffusion_pytorch_model*"))
    if has_model and all(file.name.startswith("diffusion_pytorch_model") for file in found) and len(found) != 1:
        raise AdapterError(f"{folder} holds a model, and no adapter. To publish all of its weights, pass full=True")
    if len(found) == 1:
        return found[0]
    if found:
        raise AdapterError(f"{folder} holds {listing(file.name for file in found)}: give the path of one")
    for file in _files(folder, *PICKLES):
        refuse_pickle(file)
    if names := _subfolders(folder):
        raise AdapterError(f"{folder} holds the adapters {listing(names)}: give a subfolder's path, or adapter_name")
    raise AdapterError(f"{folder} holds no {WEIGHTS_NAME}, nor any other safetensors file")
