"""verl's bucketed transfer of a denoiser, for full_sync.py. It runs in a Python that has verl.

As in a job with two ranks, two senders each feed a receiver, which loads the buckets in place. Each line of input
is a bucket size in MB, and is answered with the seconds until both receivers had the weights.
"""

import asyncio
import importlib
import multiprocessing
import sys
import tempfile
import time
from multiprocessing import resource_tracker
from pathlib import Path

import torch
from safetensors.torch import load_file

importlib.import_module("tests.verl.shims")  # verl without a GPU or vLLM
transfer = importlib.import_module("verl.workers.rollout.vllm_rollout.bucketed_weight_transfer")
TIMEOUT = 300


def send(weights, address, megabytes):
    asyncio.run(transfer.BucketedWeightSender(address, megabytes, use_shm=True).async_send_weights(weights.items()))


def receive(weights, address, _):
    def load(bucket, *_):
        for name, tensor in bucket:
            weights[name].copy_(tensor)

    transfer.BucketedWeightReceiver(address, torch.device("cpu"), use_shm=True).receive_weights(load)


def take_turns(act, folder, address, pipe):
    files = Path(folder).glob("*.safetensors")
    weights = {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}
    while True:
        if act is receive:  # so that a tensor that didn't arrive shows
            for tensor in weights.values():
                tensor.view(-1)[-1] = 7
        pipe.send("ready")
        act(weights, address, pipe.recv())
        pipe.send("done")
        pipe.recv()
        pipe.send([tensor.view(-1)[-1].item() for tensor in weights.values()])


def main(folder, sockets):
    resource_tracker.ensure_running()  # one for all, or each receiver's reports the senders' buffers as leaked
    context, pipes = multiprocessing.get_context("fork"), []
    for rank in range(2):
        for act in (send, receive):
            ours, theirs = context.Pipe()
            context.Process(
                target=take_turns, args=(act, folder, f"ipc://{sockets}/{rank}", theirs), daemon=True
            ).start()
            pipes.append(ours)

    def answers():
        if not all(pipe.poll(TIMEOUT) for pipe in pipes):
            raise SystemExit(f"waited {TIMEOUT} s for verl's senders and receivers")
        return [pipe.recv() for pipe in pipes]

    def ask(message):
        for pipe in pipes:
            pipe.send(message)
        return answers()

    answers()
    for line in sys.stdin:
        began = time.perf_counter()
        ask(int(line))
        seconds = time.perf_counter() - began
        first, *others = ask("check")
        if any(each != first for each in others):
            raise SystemExit("a receiver's weights differ from its sender's")
        answers()
        print("seconds", seconds, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
