"""A small process that cleans up after a private Ray cluster whose owner was killed.

Ray's head processes die with their owner, but the workers live on for a minute. They would keep the service's port,
the lock on its state folder and its GPU memory. This file runs as a script, and imports nothing from rlserve.
"""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path

import psutil

PROCESSES = "processes"  # the file in the cluster's folder that lists the ids of the processes that the owner started
_LOOK_SECONDS = 0.5


def with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
    return family


def end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil checks that the id still belongs to the same process
    psutil.wait_procs(list(processes), timeout=2)


def watch(owner: int, folder: Path) -> None:
    """Notes the cluster's processes while the owner lives, since afterwards nothing shows whose they were."""
    family: set[psutil.Process] = set()
    while os.getppid() == owner:
        with contextlib.suppress(OSError, psutil.Error):
            ids = set(map(int, (folder / PROCESSES).read_text().split()))
            family = {each for each in family if each.is_running()}
            # Each such call reads all of the machine's processes, so there is only one. It lists parents first.
            for each in psutil.Process(owner).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if each.pid in ids or each.ppid() in ids:
                        ids.add(each.pid)
                        family.add(each)
        time.sleep(_LOOK_SECONDS)
    end(family)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    watch(int(sys.argv[1]), Path(sys.argv[2]))
