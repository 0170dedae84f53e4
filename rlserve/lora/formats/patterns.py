"""PEFT's rules for matching layer names, safe to run on a config that came with a request."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rlserve.errors import AdapterError
from rlserve.lora.keys import WRAPPER, canonical_name, component

# A regular expression that only spells a name. Configs hold hundreds, and a lookup is far cheaper than a match.
_PLAIN = re.compile(r"(\^?)((?:[\w.-]|\\[.-])+)\$?")
# In an expression: a wrapper's name with the dot after it, and a prefix at the start of an alternative.
_WRAPPER_PART = re.compile(rf"(?:{WRAPPER.pattern})(?:\\\.\??|\[\.\]|\.(?![*+?{{])|(?=\.[*+]))")
_PREFIX_PART = re.compile(r"(?<![^^|(:])(?:(?:module|base_model\\\.model|transformer|unet)\\\.(?![*+?{]))+")
_MATCH_SECONDS = 1.0
_TOTAL_SECONDS = 10.0


class Patterns:
    """An ordered list of patterns, each for a whole name or for its last few dotted parts.

    Its time limit runs from its creation, so make a new one for each adapter that is read.
    """

    def __init__(self, option: str) -> None:
        self._option = option
        self._whole: dict[str, int] = {}
        self._endings: dict[str, int] = {}
        self._expressions: list[tuple[int, Any]] = []
        self._spells_wrappers = False
        self._deadline = time.thread_time() + _TOTAL_SECONDS

    @classmethod
    def of_modules(cls, option: str, modules: str | Iterable[str]) -> Patterns:
        """`target_modules` and `exclude_modules`: one expression for whole names, or a list of endings."""
        patterns = cls(option)
        if not isinstance(modules, str):
            for name in modules:
                patterns._add_name(name, 0, whole=False)
        elif all(plain := [_PLAIN.fullmatch(choice) for choice in modules.split("|")]):
            for match in filter(None, plain):
                patterns._add_name(match[2].replace("\\", ""), 0, whole=True)
        else:
            patterns._add_expression(modules, 0)
            if (unwrapped := _PREFIX_PART.sub("", _WRAPPER_PART.sub("", modules))) != modules:
                patterns._add_expression(unwrapped, 0)
        return patterns

    @classmethod
    def of_keys(cls, option: str, keys: Iterable[str]) -> Patterns:
        """The keys of `rank_pattern` and `alpha_pattern`: expressions for endings."""
        patterns = cls(option)
        for index, key in enumerate(keys):
            if match := _PLAIN.fullmatch(key):
                patterns._add_name(match[2].replace("\\", ""), index, whole=bool(match[1]))
            else:
                patterns._add_expression(rf"(.*\.)?({key})", index)
                # FSDP and checkpointing leave their names out of saved keys, so `first` may get no path to match.
                if (unwrapped := _WRAPPER_PART.sub("", key)) != key:
                    patterns._add_expression(unwrapped if WRAPPER.match(key) else rf"(.*\.)?({unwrapped})", index)
        return patterns

    def first(self, name: str, path: str = "") -> int | None:
        """The position of the first pattern that matches a canonical name, or the `path` that it came from.

        That path may have wrappers, or be the layer's name in the model's original code.
        """
        spellings = (*_spellings(name), path) if path and self._spells_wrappers else _spellings(name)
        if path and (original := canonical_name(path)) != name:
            spellings += (original,)
        return min((index for spelling in spellings for index in self._matches(spelling)), default=None)

    def _add_name(self, name: str, index: int, whole: bool) -> None:
        (self._whole if whole else self._endings).setdefault(name, index)
        self._whole.setdefault(canonical_name(name), index)
        if WRAPPER.search(name):
            self._spells_wrappers = True
            starts_at_root = not name.startswith(canonical_name(name).partition(".")[0])
            if not whole and not starts_at_root:
                self._endings.setdefault(canonical_name(name), index)

    def _add_expression(self, expression: str, index: int) -> None:
        import regex  # unlike re, it can give up on an expression that backtracks for ever

        self._check_time()
        self._spells_wrappers |= bool(WRAPPER.search(expression) or _PREFIX_PART.search(expression))
        # It also unrolls counted repeats when it compiles, so nested ones would take all memory.
        repeats = 1
        for count in re.findall(r"\{\s*(\d{1,9})[\d\s,]*\}", expression):
            repeats *= max(int(count), 1)
        try:
            if repeats > 100_000:
                raise ValueError("it repeats too often")
            re.compile(expression)
            self._expressions.append((index, regex.compile(expression)))
        except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
            raise AdapterError(f"{self._option}: can't use the expression {expression[:200]!r}: {error}") from None

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise AdapterError(f"{self._option}: its {len(self._expressions)} expressions take too long to match")

    def _matches(self, name: str) -> Iterator[int]:
        if name in self._whole:
            yield self._whole[name]
        ending = name
        while ending:
            if ending in self._endings:
                yield self._endings[ending]
            ending = ending.partition(".")[2]
        for index, expression in self._expressions:
            self._check_time()
            try:
                if expression.fullmatch(name, timeout=_MATCH_SECONDS):
                    yield index
            except TimeoutError:
                raise AdapterError(f"{self._option}: an expression takes too long to match {name}") from None


def _spellings(name: str) -> tuple[str, ...]:
    """How a config may know a layer: a text encoder's names are relative, with or without `text_model`."""
    prefix = component(name)
    if not prefix:
        return (name,)
    path = name.removeprefix(prefix)
    return (name, path, f"text_model.{path}", f"{prefix}text_model.{path}") if "." in path else (name, path)
