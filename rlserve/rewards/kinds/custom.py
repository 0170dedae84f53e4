"""`module:name` and `path/to/file.py:name`: a user's function or class."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from rlserve import user_code
from rlserve.errors import ConfigError, InvalidRequestError
from rlserve.rewards.kinds import Metadata


class CustomScorer:
    reads_videos = True

    def __init__(self, spec: str, device: torch.device | str) -> None:
        try:
            self.function: Any = user_code.find(spec)
            cls: Any = self.function
            if is_class := inspect.isclass(self.function):
                self.function = cls(device=device) if "device" in inspect.signature(cls).parameters else cls()
            # An object that the user built stays where the user put it.
            self.movable = is_class and hasattr(self.function, "to")
            self.to(device)
        except Exception as error:  # importing and building run the user's code
            raise ConfigError(f"can't load the reward {spec}: {user_code.failure(error)}", "reward") from error
        try:
            self.keywords, self.metadata_is_third = _parameters(self.function)
        except (TypeError, ValueError):
            forms = "(images, prompts) or (images, prompts, metadata), and may also have input_images"
            raise ConfigError(f"the reward {spec} must be a function of {forms}", "reward") from None
        self.reads_input_images = "input_images" in self.keywords

    def to(self, device: torch.device | str) -> None:
        if self.movable:
            self.function.to(device)

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata, **given: Any) -> Any:
        given["metadata"] = [_MetadataRow(row) for row in metadata]
        third = [given["metadata"]] if self.metadata_is_third else []
        try:
            return self.function(images, prompts, *third, **{name: given[name] for name in self.keywords})
        except _MissingKeyError as error:
            raise InvalidRequestError(f"an image's metadata lacks {error}", "metadata") from error


class _MissingKeyError(KeyError):
    """Tells a key that the metadata lacks, which no retry can mend, from any other KeyError in the user's code."""


class _MetadataRow(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise _MissingKeyError(key)


def _parameters(function: Any) -> tuple[list[str], bool]:
    """What it takes by name, and whether it takes the metadata third. Raises TypeError if no call fits it."""
    signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    bound = function.keywords if isinstance(function, functools.partial) else {}
    given = {*signature.bind_partial("images", "prompts").arguments, *bound}
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    free = [name for name, each in signature.parameters.items() if each.kind in by_name and name not in given]
    keywords: list[str] = [name for name in ("metadata", "input_images") if name in free]
    try:
        # A third parameter with a default and another name, such as `scale=1`, keeps its default.
        signature.bind("images", "prompts", **dict.fromkeys(keywords))
    except TypeError:
        if "metadata" in keywords:
            raise
        signature.bind("images", "prompts", "metadata", **dict.fromkeys(keywords))
        return keywords, True
    return keywords, False
