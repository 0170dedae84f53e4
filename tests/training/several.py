"""Ranks in processes of their own, which stay for many cases, and what those do. Each has an engine of its own."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch

import rlserve
from rlserve.errors import RewardError, UnavailableError
from rlserve.training import loop
from rlserve.training.model import build_model, dtype_of
from rlserve.training.ranks import Ranks
from rlserve.training.sharding import whole_tensors
from rlserve.training.weight_copies import masters
from tests.local import Local
from tests.service import free_port
from tests.training.local_service import LocalClient

_LAZY_MODULES = (
    "torch._dynamo",
    "diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3",
    "diffusers.pipelines.wan.pipeline_wan",
)


class RankPool(contextlib.AbstractContextManager):
    def __init__(self, count):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        context.set_forkserver_preload([__name__, *_LAZY_MODULES])  # so that the libraries are imported once
        self._pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(theirs, rank, count, port), daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def outcomes(self, function, *args, of=None):
        """The result or the error of each rank, or of those in `of`. A rank that died gives None."""
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args)))  # `send` would put tensors into shared memory
        return [_answer(pipe) for rank, pipe in enumerate(self._pipes) if of is None or rank in of]

    def run(self, function, *args):
        outcomes = self.outcomes(function, *args)
        for each in outcomes:
            if isinstance(each, BaseException):
                raise each
        return outcomes


def _answer(pipe):
    with contextlib.suppress(EOFError):
        return pickle.loads(pipe.recv_bytes())


def _serve(pipe, rank, count, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    local = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}
    os.environ.update({name: str(value) for name, value in (place | local | {"OMP_NUM_THREADS": 1}).items()})
    torch.set_num_threads(1)
    while True:
        function, args = pickle.loads(pipe.recv_bytes())
        try:
            outcome = function(*args)
        except BaseException as error:
            traceback.print_exc()
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))


@functools.lru_cache(2)
def _engine(model, dtype, deterministic=True):
    return Local(model, dtype=dtype, deterministic=deterministic)


class _SharedClient(LocalClient):
    """What the first rank publishes reaches the others through a folder."""

    def __init__(self, engine, folder):
        super().__init__(engine)
        self._folder = folder

    def publish(self, name, *args, **options):
        result = super().publish(name, *args, **options)
        (self._folder / f"{name}-{os.environ.get('RANK', 0)}").write_bytes(
            pickle.dumps(dataclasses.replace(self.published[-1], client=None))
        )
        return result

    def policy(self, name):
        return dataclasses.replace(pickle.loads((self._folder / f"{name}-0").read_bytes()), client=self)


def train(config, out, fault=None, deterministic=True):
    """Runs a job on this rank, after `fault(patch)`. Gives the prompts that the rank asked for as held out."""
    clients = []

    @contextlib.contextmanager
    def open_service(config, ranks):
        with tempfile.TemporaryDirectory(prefix="rlserve-test-") as own:
            folder = Path(ranks.on_first(lambda: own))
            clients.append(_SharedClient(_engine(config.model, dtype_of(config), deterministic), folder))
            yield clients[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "open_service", open_service)
        patch.setattr(loop, "describe_cut_prompts", lambda *_: [])  # these two take half of a small job's time
        patch.setattr("rlserve.training.reports.plot_rewards", lambda *_: None)
        if fault:
            fault(patch)
        loop.train(config, out)
    return [prompt for _, asked in clients[0].requests if asked.get("held_out") for prompt in asked["prompts"]]


def fail_in_step_2(where, rank, patch):
    """A fault for `train`, on one rank."""
    if os.environ["RANK"] != str(rank):
        return

    def raising(error):
        def fail(*_, **__):
            raise error

        return fail

    faults = {
        "reward": (loop.RewardMix, "score", raising(RewardError("no answer"))),
        # As with a real client, the service fails only after the ranks have read the weights together.
        "publish": ("tests.training.local_service.LocalPolicy", raising(UnavailableError("no answer"))),
        "interrupt": (LocalClient, "stream", raising(KeyboardInterrupt())),
        "update": (rlserve, "score", raising(torch.OutOfMemoryError("no room"))),
        "death": (LocalClient, "stream", lambda *_, **__: os._exit(9)),
    }
    step = loop.TrainingLoop.step

    def failing(self, number):
        if number == 1:
            patch.setattr(*faults[where])
        return step(self, number)

    patch.setattr(loop.TrainingLoop, "step", failing)


def gradients(config, options):
    """A sharded model's largest log-prob gap, and its gradients beside those of a plain one.

    The ranks score different numbers of samples, with different prompts.
    """
    batch = _engine(config.model, dtype_of(config)).rollout(["a fox", "an owl at night"], n=2, seed=0, **options)
    found = []
    with Ranks() as ranks:
        shares = [batch[:3], batch[3:]]
        for sharded in (True, False):
            model, _ = build_model(config, ranks.device, None, ranks if sharded else None)
            for share in [shares[ranks.index]] if sharded else shares:
                for j in range(batch.log_probs.shape[1]):
                    scored = rlserve.score(model, share, j)
                    (scored.prediction.square().sum() / (1 if sharded else 2)).backward()
                    found += [float((scored.log_prob.detach() - share.log_probs[:, j]).abs().max())] * sharded
            held = {name: each.grad for name, each in masters(model).items() if each.grad is not None}
            found.append({name: each.clone() for name, each in whole_tensors(held)})
    return max(found[:-2]), *found[-2:]


def wait_for_the_second(action):
    """The first rank waits while the second one is busy for longer than a rank may be silent, or is frozen."""
    with pytest.MonkeyPatch.context() as patch:
        Ranks().__exit__(None, None, None)  # the ranks meet without hurry
        patch.setattr("rlserve.training.ranks.SILENCE_SECONDS", 3)
        with Ranks() as ranks:
            if not ranks.first and action == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            count = torch.distributed.group.WORLD._get_sequence_number_for_group
            before, results = count(), ranks.on_each(lambda: ranks.first or time.sleep(4) or "done")
            assert count() == before, "on GPUs, the default group would have waited in NCCL"
            return results
