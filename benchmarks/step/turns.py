"""Each trainer is a process of its own, as it is for a user. It waits between its steps, and counts what it computes.

A trainer is a module with a function `train(recipe, folder, finished, **options)`, which calls `finished` after each
step. That call returns when the next step may begin, so a step's time is all the time between two calls.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import diffusers
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


@dataclass
class Step:
    """A row is one latent in one pass of the transformer, so a guided sample's denoising step is two rows."""

    seconds: float = 0.0
    sampling_seconds: float = 0.0
    update_seconds: float = 0.0
    forward_rows: int = 0  # in sampling and in the update
    replica_rows: int = 0  # those of the forward rows that rlserve's replicas computed
    backward_rows: int = 0
    images: int = 0
    optimizer_steps: int = 0
    micro_batch_rows: int = 0  # in the largest backward pass
    threads: int = 0
    trained: dict = field(default_factory=dict)  # describes the model and its inputs in the update
    engine_counts: Counter | None = None  # the totals of an engine in the trainer's process
    fallbacks: tuple[str, ...] = ()  # that engine's


class Trainer(contextlib.AbstractContextManager):
    def __init__(self, module, recipe, folder, **options):
        folder.mkdir()
        self._log = folder / "output.txt"
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(module, recipe, folder, options, theirs, self._log))
        self._process.start()
        theirs.close()

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    def step(self):
        """The first one also loads the model."""
        try:
            self._pipe.send(None)
            return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(30)
            output = self._log.read_text(errors="replace")[-6000:] if self._log.exists() else ""
            name, code = self._log.parent.name, self._process.exitcode
            raise SystemExit(f"the trainer {name} ended with the exit code {code}:\n{output}") from None


def _run(module, recipe, folder, options, pipe, log):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["HF_DATASETS_CACHE"] = str(folder / "datasets")
    train = importlib.import_module(module).train
    turns = _Turns(pipe)
    turns.wait()
    train(recipe, folder, turns.finished, **options)


class _Turns:
    def __init__(self, pipe):
        self._pipe = pipe
        _after_each_call(diffusers.SD3Transformer2DModel, "forward", self._count_pass)
        _after_each_call(diffusers.AutoencoderKL, "decode", self._count_images)
        register_optimizer_step_post_hook(self._count_optimizer_step)

    def wait(self):
        self._pipe.recv()
        self._step, self._began = Step(), time.perf_counter()

    def finished(self, **fields):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        vars(self._step).update(fields, seconds=time.perf_counter() - self._began)
        torch.cuda.empty_cache()  # the next trainer needs the room
        self._pipe.send(self._step)
        self.wait()

    def _count_pass(self, transformer, output, keywords):
        step, prediction = self._step, output[0]
        rows = len(prediction)
        step.forward_rows += rows
        if not prediction.requires_grad:
            return

        def count_backward(_):
            step.backward_rows += rows
            step.micro_batch_rows = max(step.micro_batch_rows, rows)

        prediction.register_hook(count_backward)
        step.threads = torch.get_num_threads()
        step.trained = step.trained or {
            "latent": tuple(prediction.shape[1:]),
            "text tokens": keywords["encoder_hidden_states"].shape[1],
            "dtype": transformer.proj_out.weight.dtype,
            "trained values": sum(each.numel() for each in transformer.parameters() if each.requires_grad),
            "gradient checkpointing": transformer.is_gradient_checkpointing,
        }

    def _count_images(self, _vae, output, _keywords):
        self._step.images += len(output[0])

    def _count_optimizer_step(self, *_):
        self._step.optimizer_steps += 1


def _after_each_call(cls, name, count):
    """It leaves out the calls of an engine in this process, which has its own threads and its own counters."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def counted(self, *arguments, **keywords):
        output = method(self, *arguments, **keywords)
        if threading.current_thread() is threading.main_thread():
            count(self, output, keywords)
        return output

    setattr(cls, name, counted)
