"""The ranks' processes on one machine: starting, watching and ending them. Run as a module, this file is one rank."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from rlserve.errors import RLServeError

PATIENCE = 90.0  # seconds for which a rank that was told to stop may run on without writing to the checkpoints


@dataclass(frozen=True)
class Work:
    """What every rank runs, and the folder in which it saves when it is stopped."""

    run: Callable[[], None]
    checkpoints: Path


@dataclass(frozen=True)
class Ending:
    """How a rank ended. Without `error`, it finished its work."""

    rank: int
    error: BaseException | None = None
    vanished: bool = False  # it had no chance to clean up
    when: float = field(default_factory=time.time)  # for one that vanished, when it was last seen alive


@dataclass
class News:
    """All endings so far, so that a lost reply loses none, and the output since the last look."""

    endings: list[Ending]
    stdout: bytes = b""
    stderr: bytes = b""


class Machine:
    """Runs some of a job's ranks. On a cluster, it is a Ray actor."""

    def __init__(self, captures_output: bool = False) -> None:
        self._output = subprocess.PIPE if captures_output else None
        self._running: list[_Process] = []
        self._endings: list[Ending] = []

    def start(self, work: bytes, ranks: Sequence[int], address: str, variables: Mapping[str, str], cwd: str) -> None:
        """`work` is a pickled `Work`, and `address` is this machine's, as the other ranks reach it."""
        defaults = {"OMP_NUM_THREADS": str(max(1, (psutil.cpu_count(logical=False) or 1) // len(ranks)))}
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == address for each in addresses):
                # gloo would go by the host's name, which often stands for loopback.
                defaults.setdefault("GLOO_SOCKET_IFNAME", interface)
        shared = {**defaults, **os.environ, **variables, "LOCAL_WORLD_SIZE": str(len(ranks))}
        for local_rank, rank in enumerate(ranks):
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            self._running.append(_Process(rank, work, environment, cwd, self._output))

    def look(self) -> News:
        self._endings += [ending for each in self._running if (ending := each.ending())]
        # The output is read afterwards, so that it has the last lines of those that have ended.
        stdout = b"".join(each.read("stdout") for each in self._running)
        stderr = b"".join(each.read("stderr") for each in self._running)
        for each in self._running:
            if each.process.returncode is not None:
                each.close()
        self._running = [each for each in self._running if each.process.returncode is None]
        return News(list(self._endings), stdout, stderr)

    def interrupt(self) -> None:
        """Call it until the ranks have ended, since one may put a signal off."""
        for each in self._running:
            each.process.terminate()

    def kill(self) -> None:
        for each in self._running:
            each.kill()


class _Process:
    def __init__(self, rank: int, work: bytes, environment: dict[str, str], cwd: str, output: int | None) -> None:
        self._rank = rank
        self._seen_alive = time.time()
        self._report = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(self._report.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[self._report.fileno()],
            env=environment,
            cwd=cwd if os.path.isdir(cwd) else None,
            start_new_session=True,  # so that Ctrl-C reaches only the launcher, and the rank's children can be found
        )
        for pipe in filter(None, (self.process.stdout, self.process.stderr)):
            os.set_blocking(pipe.fileno(), False)
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `ending` reports a rank that has died already
            self.process.stdin.write(work)
            self.process.stdin.flush()

    def read(self, name: str) -> bytes:
        pipe = getattr(self.process, name)
        return (pipe and pipe.read()) or b""

    def ending(self) -> Ending | None:
        if (code := self.process.poll()) is None:
            self._seen_alive = time.time()
            return None
        self.kill()  # what the rank has started, such as a reward's processes
        self._report.seek(0)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            return pickle.load(self._report)
        if code == -signal.SIGTERM:  # it was still starting Python
            return Ending(self._rank, KeyboardInterrupt())
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        hint = ". The system does that when host memory runs out" if code == -signal.SIGKILL else ""
        return Ending(self._rank, RLServeError(f"its process {how}{hint}"), vanished=True, when=self._seen_alive)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for an exited process
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        for file in filter(None, (self._report, self.process.stdin, self.process.stdout, self.process.stderr)):
            with contextlib.suppress(BrokenPipeError):
                file.close()


def run_rank(report: int) -> None:
    """Does the work, and writes its `Ending` to the file `report`. The launcher prints one error for all ranks."""
    rank = int(os.environ["RANK"])
    try:
        try:
            _handle_signals(_interrupt)
            work = pickle.load(sys.stdin.buffer)
            _stop_with_launcher(work.checkpoints)
            work.run()
        finally:
            _handle_signals(signal.SIG_IGN)
        ending = Ending(rank)
    except (RLServeError, KeyboardInterrupt) as error:
        ending = Ending(rank, error)
    except BaseException:  # another library's error may not survive pickling, so it travels as its traceback
        ending = Ending(rank, RLServeError(traceback.format_exc().strip()))
    with open(report, "wb") as file:
        pickle.dump(ending, file)
    # A thread that a reward left running, or a wait for a dead rank, could keep Python from exiting.
    signal.alarm(int(PATIENCE))


def _handle_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _interrupt(number: int, frame: object) -> None:
    """A rank that is handling an error may be saving, and must also keep that error. It gets the signal again."""
    if sys.exc_info()[1] is None:
        _handle_signals(signal.SIG_IGN)
        raise KeyboardInterrupt


def _stop_with_launcher(checkpoints: Path) -> None:
    """The standard input closes when the launcher dies. This rank then does what the launcher would have done."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def kill_group() -> None:
        os.killpg(os.getpid(), signal.SIGKILL)

    def watch() -> None:
        os.read(lifeline, 1)
        atexit.register(kill_group)
        deadline = StopDeadline(checkpoints)
        while not deadline.has_passed():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)
        kill_group()

    threading.Thread(target=watch, name="rlserve-launcher-watch", daemon=True).start()


class StopDeadline:
    """The time that ranks get to stop. It starts again if the checkpoints have changed, since saving may take long."""

    def __init__(self, checkpoints: Path) -> None:
        self._checkpoints = checkpoints
        self._blocks = self._written()
        self._deadline = time.monotonic() + PATIENCE

    def has_passed(self) -> bool:
        if time.monotonic() < self._deadline:
            return False
        before, self._blocks = self._blocks, self._written()
        if self._blocks == before:
            return True
        self._deadline = time.monotonic() + PATIENCE
        return False

    def _written(self) -> int:
        total = 0
        for folder, _, names in os.walk(self._checkpoints):
            for name in names:
                with contextlib.suppress(OSError):  # a rank has just renamed it
                    total += os.stat(os.path.join(folder, name)).st_blocks  # a file's size may be set ahead
        return total


if __name__ == "__main__":
    from rlserve.training import processes  # under its own name, so that the launcher can unpickle an `Ending`

    processes.run_rank(int(sys.argv[1]))
