"""Adapters that a request names by path: only under `lora_dirs`, and read again whenever their files change."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Sequence
from pathlib import Path

from rlserve.errors import ForbiddenError, NotFoundError
from rlserve.lora.formats import adapter_files

_SETTLE_NS = 2_000_000_000  # a file written twice within one tick of its clock would look the same


def allowed(path: str, roots: Sequence[Path]) -> Path:
    """The path, once checked. Whether anything exists outside the roots is never revealed."""
    real_roots = [Path(os.path.realpath(root)) for root in roots]
    if not real_roots or "\0" in path:
        raise ForbiddenError("this service loads no adapter by that path; see --lora-dirs", "local_path")
    given = [root / path for root in real_roots]  # an absolute path stays as it is
    found = next((each for each in given if os.path.exists(each)), given[0])

    def check(*files: Path) -> None:
        if not all(any(Path(os.path.realpath(each)).is_relative_to(root) for root in real_roots) for each in files):
            raise ForbiddenError(f"{path!r} is outside --lora-dirs, or links out of it", "local_path")

    check(found)
    if not os.path.exists(found):
        raise NotFoundError(f"there is no adapter at {path!r}", "local_path")
    check(*_read_with(found))
    return found


def _read_with(path: Path) -> list[Path]:
    """The files that reading this adapter may open."""
    return [each for each in adapter_files(path) if each is not None]


def signature(path: Path) -> Hashable | None:
    """Equal signatures mean equal bytes. None while the files are too fresh to tell."""
    try:
        stats = [(str(each), each.stat()) for each in _read_with(path)]
    except OSError:
        return None
    if any(time.time_ns() - stat.st_ctime_ns < _SETTLE_NS for _, stat in stats):
        return None
    return tuple((name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)
