"""Work for ranks in tests of the launcher. It imports little, so a rank starts at once."""

import os
import signal
import subprocess
import sys
import time

from rlserve.errors import ConfigError


def wait_for(folder, count):
    while len(list(folder.glob("*.pid"))) < count:
        time.sleep(0.02)


def act(folder, *parts):
    """Each rank starts a child, notes both ids, waits for the others to do so, and then plays its part."""
    rank = int(os.environ["RANK"])
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    try:
        (folder / f"{rank}.tmp").write_text(f"{os.getpid()} {child.pid}")
        if parts[rank] is be_stuck:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (folder / f"{rank}.tmp").rename(folder / f"{rank}.pid")
        wait_for(folder, len(parts))
        parts[rank]()
    except BaseException:
        time.sleep(0.5)  # the launcher signals again meanwhile
        (folder / f"{rank}.saved").touch()
        raise


def meet():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    places = [None, None]
    dist.all_gather_object(places, os.environ["LOCAL_RANK"])
    assert places == ["0", "1"]
    dist.destroy_process_group()


def work_on():
    time.sleep(600)


def be_stuck():
    time.sleep(600)


def divide_by_zero():
    return 1 / 0


def refuse():
    raise ConfigError("lora.targets matches nothing", "lora")


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def signal_the_launcher(number):
    os.kill(os.getppid(), number)
    work_on()


def write_slowly(folder):
    """Saves for three seconds."""
    try:
        work_on()
    finally:
        for i in range(30):
            (folder / f"part-{i}").write_text("weights")
            time.sleep(0.1)
