"""A user's own reward, algorithm or optimiser: finding it by its spec, and saying where it failed.

A spec is `module:name` or `path/to/file.py:name`. An object that is given from Python gets a spec of its own.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import os
import sys
import sysconfig
import traceback
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

GIVEN: weakref.WeakValueDictionary[str, "Given"] = weakref.WeakValueDictionary()  # by spec; configs keep them alive
_numbers = itertools.count(1)
_imported: dict[str, tuple[Path, bytes]] = {}  # the user's modules that `find` has loaded, each with its source then


class Given:
    """An object that `find` knows by `spec` while this exists, also in a process that has unpickled it."""

    def __init__(self, value: Any) -> None:
        name = getattr(value, "__name__", type(value).__name__).strip("<>")  # a lambda's is <lambda>
        self.value, self.spec, self.source = value, f"<object {next(_numbers)}>:{name}", _source(value)
        self.name = f"<object>:{name}"  # unlike the spec, it is the same in every job
        GIVEN[self.spec] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        GIVEN[self.spec] = self


def _source(value: Any) -> str:
    """The source of a function, or of a class's methods. A notebook keeps no source for a class as a whole."""
    value = value.func if isinstance(value, functools.partial) else value
    owner = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    source = ""
    for each in (owner, *(member for _, member in inspect.getmembers(owner))):
        if inspect.isroutine(each) and getattr(each, "__module__", None) == owner.__module__:
            with contextlib.suppress(OSError, TypeError):  # it was generated, or typed at a prompt that keeps no source
                source += inspect.getsource(each)
    return source


def find(spec: str) -> Any:
    """Raises whatever the user's code raises when it is imported."""
    if spec in GIVEN:
        return GIVEN[spec].value
    source, _, name = spec.rpartition(":")
    before, folder = set(sys.modules), Path.cwd()
    if is_file_path(source):
        module, folder = _import_file(source), Path(source).expanduser().resolve().parent
    else:
        _search_last(os.getcwd())  # an installed command, unlike `python -m`, doesn't look in the current directory
        module = importlib.import_module(source)
    for new in sys.modules.keys() - before:
        path = Path(inspect.getattr_static(sys.modules[new], "__file__", None) or "")
        if (
            path.is_relative_to(folder)
            and path.is_file()
            and "-packages" not in str(path)
            and not new.startswith("rlserve.")
        ):
            _imported[new] = path, path.read_bytes()
    return functools.reduce(getattr, name.split("."), module)


def forget_files() -> None:
    """Has `find` import the user's modules again, if one has been edited since an earlier job in this process."""
    if any(not path.is_file() or path.read_bytes() != source for path, source in _imported.values()):
        while _imported:
            sys.modules.pop(_imported.popitem()[0], None)


def failure(error: Exception) -> str:
    """The error with the user's own line that led to it, or else a library's. A command prints no traceback.

    The line's text is left out: it may hold a key, and a served reward's errors reach the service's clients.
    """
    frames = own_frames(error) or own_frames(error, libraries=True)
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def own_frames(error: Exception, libraries: bool = False) -> list[traceback.FrameSummary]:
    """The calls on the way to an error that aren't in rlserve, in Python itself or in installed libraries."""
    python = (sysconfig.get_path("stdlib"), "<frozen")
    return [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if not each.filename.startswith(os.path.dirname(__file__) + os.sep)
        and (libraries if "-packages" in each.filename else not each.filename.startswith(python))
    ]


def is_file_path(source: str) -> bool:
    """`tools.py` is a file, unless a package `tools` has a module called `py`."""
    if not source.endswith(".py"):
        return False
    as_module = source.replace(".", "/") + ".py"
    return "/" in source or not any(os.path.isfile(os.path.join(root, as_module)) for root in ("", *sys.path))


def _import_file(source: str) -> ModuleType:
    """Runs each file once, under a name of its own: two folders may each hold a `reward.py`."""
    path = Path(source).expanduser().resolve()
    name = f"rlserve_file_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    _search_last(str(path.parent))  # so that it can import the files beside it
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search_last(folder: str) -> None:
    """Last, so that a stray file in the folder can't stand in for a library."""
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
