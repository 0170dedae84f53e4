"""The kinds of reward, and which of them a spec names.

A kind is a row of `_KINDS` and a function or class in the package `kinds`.
"""

from __future__ import annotations

import importlib.util
import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rlserve.config import find_path
from rlserve.errors import ConfigError
from rlserve.rewards.reward import Reward
from rlserve.rewards.urls import parse_url, redact
from rlserve.user_code import is_file_path

if TYPE_CHECKING:
    import torch

CHANNELS = ("red", "green", "blue")
_OCR_LIBRARIES = ("rapidocr", "onnxruntime", "rapidfuzz")


@dataclass(frozen=True)
class Kind:
    usage: str
    loader: str
    """`module:name` of a function or class in the package `kinds`."""
    accepts: Callable[[str], object]
    """Whether the argument, which is what follows `kind:`, is well formed. It may raise with a better message."""
    reserved: bool = False
    """If false, `NAME:score` means the function `score` of a user's module that has the kind's name."""
    takes_model: bool = False
    """The argument starts with a Hugging Face id or a folder."""
    libraries: tuple[str, ...] = ()
    """What it imports from the extra that has the kind's name."""


def _names_code(spec: str) -> bool:
    source, _, name = spec.rpartition(":")
    is_source = source.endswith(".py") or (source and ":" not in source)
    return bool(is_source) and "://" not in source and all(part.isidentifier() for part in name.split("."))


_KINDS = {
    "color": Kind(
        "color:red (or green, blue)", "pixels:load_color", lambda argument: argument in CHANNELS, reserved=True
    ),
    "compressibility": Kind(
        "compressibility", "pixels:load_compressibility", lambda argument: not argument, reserved=True
    ),
    "classifier": Kind(
        "classifier:MODEL:LABEL",
        "networks:Classifier",
        lambda argument: all(argument.partition(":")),
        reserved=True,
        takes_model=True,
    ),
    "clip": Kind("clip:MODEL", "networks:ClipScore", bool, takes_model=True),
    "pickscore": Kind("pickscore, pickscore:MODEL", "networks:PickScore", lambda argument: True, takes_model=True),
    "ocr": Kind("ocr, ocr:URL", "ocr:Ocr", lambda url: not url or parse_url(f"ocr:{url}"), libraries=_OCR_LIBRARIES),
    "judge": Kind("judge:URL", "judge:Judge", lambda url: parse_url(f"judge:{url}")),
    "vqa": Kind("vqa:URL", "judge:Vqa", lambda url: parse_url(f"vqa:{url}")),
    "scorer": Kind("a URL", "scorer:UniRlScorer", parse_url),
    "flow-factory": Kind("flow-factory:URL", "scorer:FlowFactoryScorer", lambda url: parse_url(f"flow-factory:{url}")),
    "custom": Kind("module:function or path/to/file.py:function", "custom:CustomScorer", _names_code),
}
_UNNAMED = ("scorer", "custom")  # their specs don't start with the kind's name


def load_reward(spec: str, device: torch.device | str = "cpu", *, per_group: bool = False) -> Reward:
    """The reward that a spec names, as a function of images and prompts. Its networks, if any, run on `device`.

    With `per_group`, a scoring server gets each call's images together, and never one that failed by itself.
    """
    check_spec(spec)
    kind, argument = parse_spec(spec, Path())
    options = {"per_group": per_group} if kind == "scorer" else {}
    scorer = pkgutil.resolve_name(f"rlserve.rewards.kinds.{_KINDS[kind].loader}")(argument, device, **options)
    return Reward(redact(spec), scorer, built_in=kind != "custom")


def check_spec(spec: str) -> None:
    """Refuses a malformed spec or a missing extra. It loads nothing, runs no user's code and calls no server."""
    kind, _ = parse_spec(spec, Path())
    if missing := [library for library in _KINDS[kind].libraries if importlib.util.find_spec(library) is None]:
        raise ConfigError(f"the reward {spec} needs {', '.join(missing)}: install the extra rlserve[{kind}]", "reward")


def absolute_spec(spec: str, folder: str | Path) -> str:
    """Anchors a spec's file or model folder at `folder`, so that it means the same in any working directory."""
    folder = Path(folder).absolute()
    kind, argument = parse_spec(spec, folder)
    if kind == "custom":
        source, _, name = argument.rpartition(":")
        return f"{folder / os.path.expanduser(source)}:{name}" if is_file_path(source) else spec
    model, colon, label = argument.partition(":")
    if _KINDS[kind].takes_model and model and (local := folder / os.path.expanduser(model)).is_dir():
        return f"{kind}:{local}{colon}{label}"
    return spec


def find_spec(spec: str, folder: Path) -> str:
    """Anchors a spec of a service's config file at that file's `folder`, if its file or model folder is there."""
    kind, argument = parse_spec(spec, folder)
    if kind == "custom":
        source = argument.rpartition(":")[0]
        path = source if is_file_path(source) else ""
    else:
        path = argument.partition(":")[0] if _KINDS[kind].takes_model else ""
    return absolute_spec(spec, folder) if path and find_path(path, folder) == folder / path else spec


def parse_spec(spec: str, folder: Path) -> tuple[str, str]:
    """The kind and its argument. A relative model folder is looked for in `folder`."""
    prefix, colon, argument = spec.partition(":")
    named = None if prefix in _UNNAMED else _KINDS.get(prefix)
    is_model_folder = named and named.takes_model and os.path.isfile(folder / argument / "config.json")
    if prefix.lower() in ("http", "https") and argument.startswith("//"):
        kind, argument = "scorer", spec
    elif named and (named.reserved or is_model_folder or not _names_code(spec)):
        kind = prefix
    else:
        kind, argument = "custom", spec
    if (colon and not argument) or not _KINDS[kind].accepts(argument):
        choices = ", ".join(each.usage for each in _KINDS.values())
        raise ConfigError(f"{redact(spec)!r} is no reward: use {choices}", "reward")
    return kind, argument
