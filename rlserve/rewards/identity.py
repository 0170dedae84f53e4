"""Whether a spec still names the same reward, after its files may have changed."""

import ast
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import xxhash

from rlserve.errors import ConfigError
from rlserve.files import file_checksum
from rlserve.rewards.registry import parse_spec
from rlserve.user_code import GIVEN, is_file_path

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt")


def reward_digest(spec: str) -> str | None:
    """A hash of the reward's code or model folder, but not of their paths, or None. It runs no user's code."""
    kind, argument = parse_spec(spec, Path())
    if kind == "custom":
        return code_digest(argument)
    if (model := argument.partition(":")[0]) and kind != "color" and (folder := Path(model).expanduser()).is_dir():
        return _digest({path for path in folder.iterdir() if path.suffix in _MODEL_FILES})
    return None


def code_digest(spec: str) -> str | None:
    """A hash of the files that a spec's code is in. For an object, only its own source counts."""
    if spec in GIVEN:
        return xxhash.xxh3_128_hexdigest(GIVEN[spec].source.encode())
    return _digest(_code_files(spec.rpartition(":")[0]))


def _digest(files: set[Path]) -> str | None:
    try:
        return xxhash.xxh3_128_hexdigest("".join(sorted(map(file_checksum, files))).encode()) if files else None
    except OSError as error:
        raise ConfigError(f"can't read {error.filename}, a file of the reward: {error.strerror}", "reward") from None


def _code_files(source: str) -> set[Path]:
    """A file or module, and those that it imports from its own folder or package. Libraries don't count."""
    if is_file_path(source):
        waiting = [Path(source).expanduser().resolve()]
        root = waiting[0].parent
    else:
        roots = (Path(each).absolute() for each in (*sys.path, os.getcwd()))
        if (found := next((each for each in roots if _module_files(each, source)), None)) is None:
            return set()
        root, waiting = found, _module_files(found, source)
    among_libraries = root.name in ("site-packages", "dist-packages")
    files: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) in files or not path.is_file():
            continue
        files.add(path)
        for level, name in _imports(path):
            package = name.partition(".")[0]
            if level:
                waiting += _module_files(path.parents[min(level, len(path.parents)) - 1], name)
            elif package != "rlserve" and (not among_libraries or package == source.partition(".")[0]):
                waiting += _module_files(root, name)
    return files


def _module_files(root: Path, name: str) -> list[Path]:
    path = root.joinpath(*name.split("."))
    return [each for each in (Path(f"{path}.py"), path / "__init__.py") if each.is_file()]


def _imports(path: Path) -> Iterator[tuple[int, str]]:
    """The leading dots and the dotted name of everything that the file may import."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # loading the reward says what is wrong with it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            yield node.level, module
            yield from ((node.level, f"{module}.{alias.name}") for alias in node.names)
