"""Starts a job: in this process, or as the ranks of `ranks: N` on this machine or a Ray cluster, which end together.

Each rank is a process with the variables that torchrun would set, so the loop can't tell the two launchers apart.
"""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlserve import devices, user_code
from rlserve.engine import Meeting
from rlserve.errors import ConfigError, RLServeError, summary
from rlserve.training import loop
from rlserve.training.config import TrainConfig, load_config
from rlserve.training.preflight import check_sizes, rank_counts
from rlserve.training.processes import Ending, Machine, StopDeadline, Work
from rlserve.training.ranks import OtherRankError
from rlserve.training.reports import Callback
from rlserve.training.run import CHECKPOINTS, METRICS

if TYPE_CHECKING:
    from rlserve.training.nodes import Nodes

_LOOK_SECONDS = 0.2
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")  # as accelerate reads them


def train(
    config: str | Path | Mapping[str, Any], out: str | Path | None = None, callbacks: Iterable[Callback] = ()
) -> Path:
    """Runs a job as `rlserve train` does, or resumes the one in `out`, and gives that folder.

    `config` is a YAML file or a dict, in which a reward, the algorithm or the optimiser may be the object itself.
    `out` is by default runs/ with the file's name, or runs/train. Each callback gets each step's metrics, as a dict.
    """
    if callable(callbacks) or not all(map(callable, callbacks := list(callbacks))):
        raise ConfigError("callbacks must be a list of functions, which each take a step's metrics", "callbacks")
    user_code.forget_files()
    folder = Path(out or Path("runs", "train" if isinstance(config, Mapping) else Path(config).stem)).expanduser()
    run_job(load_config(config), folder, callbacks)
    return folder


def run_job(config: TrainConfig, out: Path, callbacks: Sequence[Callback] = ()) -> None:
    """Runs the job on `config.ranks` ranks, or as one of the ranks that another launcher has started."""
    launched = _launched_ranks()
    if launched and config.ranks not in (None, launched):
        raise ConfigError(
            f"ranks is {config.ranks}, but torchrun or accelerate started {launched} processes: leave ranks out, "
            f"set ranks={launched}, or run `rlserve train` by itself",
            "ranks",
        )
    check_sizes(config, launched or config.ranks or 1)
    if launched or config.ranks is None:
        loop.train(config, out, callbacks)
    elif config.service.get("address"):
        _run_on_cluster(config, config.ranks, out.expanduser().absolute(), callbacks)
    else:
        check_gpus(config, devices.gpu_count())
        if config.ranks == 1:
            loop.train(config, out, callbacks)
        else:
            run_here(_training(config, out.expanduser()), config.ranks, _calling(callbacks, out.expanduser()))


def _launched_ranks() -> int | None:
    """How many ranks another launcher has started, of which this process is one. Schedulers set a size of 1 too."""
    size = next((int(os.environ[name]) for name in _WORLD_SIZES if os.environ.get(name, "").isdigit()), 1)
    return size if size > 1 or "LOCAL_RANK" in os.environ else None


def check_gpus(config: TrainConfig, gpus: int) -> None:
    """Refuses a job that needs more than the `gpus` of its machine or cluster. With none, it runs on CPUs."""
    if not gpus or config.ranks is None:
        return
    on_cluster = bool(config.service.get("address"))
    has = f"the cluster has {gpus} free" if on_cluster else f"this machine has {gpus}"
    service = config.serve_config()
    rewards = 0 if config.connect else sum(each.gpus * each.replicas for each in service.rewards.values())
    each = service.parallel.ranks * (1 if service.gpus_per_replica is None else service.gpus_per_replica)
    if config.connect or service.devices or (on_cluster and config.replicas_beside_ranks):
        each = 0
    for_service = service.replicas * each + rewards
    # On one machine the service's Ray doesn't know of the ranks, and gives their GPUs out again.
    for_ranks = int(gpus - for_service) if on_cluster else gpus
    if config.ranks > for_ranks:
        besides = f", besides {for_service:g} for the service" if on_cluster and for_service else ""
        fewer = rank_counts(config, for_ranks)
        advice = f"set ranks={fewer[-1]}" if fewer else "give the service fewer, or add GPUs"
        raise ConfigError(f"ranks: {config.ranks} ranks need a GPU each{besides}, and {has}: {advice}", "ranks")
    if for_service > gpus:
        fewer_replicas = int((gpus - rewards) // each) if each else 0
        advice = f"set service.replicas={fewer_replicas}" if fewer_replicas > 0 else "give them fewer, or add GPUs"
        whose = "replicas and rewards" if rewards else "replicas"
        raise ConfigError(f"service: its {whose} need {for_service:g} GPUs, and {has}: {advice}", "service")


def _training(config: TrainConfig, out: Path) -> Work:
    from ray import cloudpickle  # which also carries what a script or a notebook has defined

    try:
        return Work(partial(_train_rank, sys.path, cloudpickle.dumps(config), out), out / CHECKPOINTS)
    except Exception as error:
        message = f"ranks: the config's objects can't be copied to other processes ({summary(error)})"
        raise ConfigError(f"{message}: give a class, or file.py:name", "ranks") from error


def _train_rank(search_path: list[str], config: bytes, out: Path) -> None:
    sys.path += [each for each in search_path if each not in sys.path]  # for the modules beside the user's script
    loop.train(pickle.loads(config), out)


def _calling(callbacks: Sequence[Callback], out: Path) -> Callable[[], None]:
    """The callbacks stay in the user's process. Gives a function that calls them for the steps logged since."""

    def lines() -> list[bytes]:
        return (out / METRICS).read_bytes().split(b"\n")[:-1] if callbacks and (out / METRICS).exists() else []

    def call() -> None:
        for line in [line for line in lines() if line not in seen]:
            seen.add(line)
            for callback in callbacks:
                callback(json.loads(line))

    seen = set(lines())  # not a count, since a resumed job first removes the lines after its checkpoint
    return call


def run_here(work: Work, count: int, on_look: Callable[[], None] = lambda: None) -> None:
    machine = Machine()
    with _meeting("127.0.0.1", count) as variables, _ending_all(machine) as stopping:
        machine.start(pickle.dumps(work), range(count), "127.0.0.1", variables, os.getcwd())
        _raise_cause(_watch(machine, count, work, stopping, on_look), {})


def _run_on_cluster(config: TrainConfig, count: int, out: Path, callbacks: Sequence[Callback]) -> None:
    from rlserve.training import nodes

    with nodes.joined(config) as (address, free_gpus):
        check_gpus(config, free_gpus)
        with nodes.reserved(config, count) as cluster, _meeting(address, count) as variables:
            cluster.check_files(out)
            work, on_look = _training(cluster.placed_config(), out), _calling(callbacks, out)
            with _ending_all(cluster) as stopping:
                cluster.start(pickle.dumps(work), variables)
                _raise_cause(_watch(cluster, count, work, stopping, on_look), cluster.addresses)


@contextlib.contextmanager
def _meeting(host: str, count: int) -> Iterator[dict[str, str]]:
    """Hosts the store through which the ranks find each other, as torchrun's agent does. Gives their variables."""
    meeting = Meeting(host)
    place = {"MASTER_ADDR": host, "MASTER_PORT": str(meeting.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    yield place | {"WORLD_SIZE": str(count)}


@contextlib.contextmanager
def _ending_all(machines: "Machine | Nodes") -> Iterator[threading.Event]:
    """No rank outlives this block. Inside it, a signal only sets the event, so no news of a rank is lost."""
    stopping = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stopping.set()))
        stack.callback(machines.kill)
        yield stopping


def _watch(
    machines: "Machine | Nodes", count: int, work: Work, stopping: threading.Event, on_look: Callable[[], None]
) -> list[Ending]:
    """Waits until every rank has ended, and stops the rest once one fails. Gives the ranks that failed."""
    endings: list[Ending] = []
    deadline: StopDeadline | None = None
    own_error: Exception | None = None
    while len(endings) < count:
        if stopping.is_set() or any(each.error for each in endings):
            deadline = deadline or StopDeadline(work.checkpoints)
            if deadline.has_passed():
                break
            machines.interrupt()
        time.sleep(_LOOK_SECONDS)
        news = machines.look()
        endings = news.endings
        for output, stream in ((news.stdout, sys.stdout), (news.stderr, sys.stderr)):
            if output:
                with contextlib.suppress(OSError):  # under nohup, the job goes on after its terminal has closed
                    print(output.decode(errors="replace"), end="", file=stream, flush=True)
        try:
            if own_error is None:
                on_look()
        except Exception as error:  # it is raised once the ranks have saved
            own_error = error
            stopping.set()
    if own_error:
        raise own_error
    failures = [each for each in endings if each.error]
    if stopping.is_set() and (failures or len(endings) < count):
        raise KeyboardInterrupt
    return failures


def _raise_cause(failures: list[Ending], addresses: Mapping[int, str]) -> None:
    """Raises the earliest error that is a rank's own. The others follow from it."""
    if not failures:
        return
    cause = min(failures, key=lambda each: (isinstance(each.error, KeyboardInterrupt | OtherRankError), each.when))
    who = f"rank {cause.rank}" + (f" on {addresses[cause.rank]}" if addresses else "")
    if not isinstance(error := cause.error, RLServeError):
        raise RLServeError("a signal from outside the job has stopped its ranks")
    is_shared = not cause.vanished and sum(str(each.error) == str(error) for each in failures) > 1
    if is_shared or isinstance(error, ConfigError | OtherRankError):  # it may not be this rank's in particular
        raise error
    raise type(error)(f"{who} failed: {error}", error.param)
