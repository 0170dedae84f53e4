"""What compiling needs of the machine: a compiler, and a place for its results."""

import contextlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from rlserve.errors import ConfigError


def check_compiler(device_type: str) -> None:
    """Looks where torch and Triton will. Their own error would come at the first request, inside a long traceback."""
    if device_type != "cpu":
        if importlib.util.find_spec("triton") is None:
            raise ConfigError(
                "compile needs Triton on a GPU: install torch's CUDA build, or turn compile off", "compile"
            )
        language, variable, usual = "C", "CC", ["gcc", "clang"]
    else:
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        raise ConfigError(
            f"compile needs a {language} compiler on each replica's machine, and found no {' or '.join(names)}: "
            f"install one (on Debian and Ubuntu, build-essential), name it in ${variable}, or turn compile off",
            "compile",
        )


def keep_cache_in(state_dir: Path | None) -> None:
    """Has this process keep compiled code in the state folder, if its machine has that and the user chose no place.

    torch's own place is a temporary folder, which a container loses when it restarts.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if state_dir is not None and cache_dir() == os.path.abspath(default_cache_dir()):
        with contextlib.suppress(OSError):
            (state_dir / "compiled").mkdir(exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(state_dir / "compiled")
