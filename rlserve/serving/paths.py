"""Adapters that a request names by path: only under `lora_dirs`, and read again whenever their files change."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Sequence
from pathlib import Path

from rlserve.errors import ForbiddenError, NotFoundError

_SETTLE_NS = 2_000_000_000  # a file written twice within one tick of its clock would look the same


def allowed(path: str, roots: Sequence[Path]) -> Path:
    """The real path. Whether anything exists outside the roots is never revealed."""
    real_roots = [Path(os.path.realpath(root)) for root in roots]
    if not real_roots or "\0" in path:
        raise ForbiddenError("this service loads no adapter by that path; see --lora-dirs", "local_path")
    given = [root / path for root in real_roots]  # an absolute path stays as it is
    found = next((each for each in given if os.path.exists(each)), given[0])
    for each in (found, *_read_with(found)):
        if not any(Path(os.path.realpath(each)).is_relative_to(root) for root in real_roots):
            raise ForbiddenError(f"{path!r} is outside --lora-dirs, or links out of it", "local_path")
    if not os.path.exists(found):
        raise NotFoundError(f"there is no adapter at {path!r}", "local_path")
    return found


def _read_with(path: Path) -> list[Path]:
    """The files that reading this adapter may open."""
    if os.path.isdir(path):
        return sorted([*path.glob("*.safetensors"), *path.glob("adapter_config.json")])
    config = path.parent / "adapter_config.json"
    return [path, config] if os.path.lexists(config) else [path]


def signature(path: Path) -> Hashable | None:
    """Equal signatures mean equal bytes. None while the files are too fresh to tell."""
    try:
        stats = [(str(each), each.stat()) for each in _read_with(path)]
    except OSError:
        return None
    if any(time.time_ns() - stat.st_ctime_ns < _SETTLE_NS for _, stat in stats):
        return None
    return tuple((name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)
