"""Adapters that a request names by path must lie under `lora_dirs`."""

import os
from collections.abc import Sequence
from pathlib import Path

from rlserve.errors import ForbiddenError, NotFoundError
from rlserve.lora.formats import adapter_files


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
    check(*filter(None, adapter_files(found)))
    return found
