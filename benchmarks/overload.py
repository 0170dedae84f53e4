"""Ten times the load that the service admits: what it answers, how fast it refuses, and whether it takes publishes."""

import asyncio
import contextlib
import os
import statistics
import time

import aiohttp
import psutil

import rlserve
from benchmarks import models
from tests import toys

CALLERS, SECONDS = 8, 30
BODY = {"prompt": "a", "num_inference_steps": 10, "max_sequence_length": 16, "model": "policy"}


def callers(count):
    """Each has one request out at a time, and honours Retry-After."""

    async def caller(ask, end, index):
        await asyncio.sleep(index / count)
        while time.monotonic() < end:
            await asyncio.sleep(min(await ask(), end - time.monotonic()))

    return lambda ask, end: [caller(ask, end, index) for index in range(count)]


def arrivals(rate):
    """So many requests a second, whatever the replies say."""

    async def arrive(ask, delay):
        await asyncio.sleep(delay)
        await ask()

    return lambda ask, end: [arrive(ask, index / rate) for index in range(int(rate * (end - time.monotonic())))]


async def load(client, model, traffic):
    answers, refusals, publishes = [], [], []
    start = time.monotonic() + 5
    end = start + SECONDS

    async def ask():
        began = time.monotonic()
        async with http.post(f"{client.url}/v1/images/generations", json=BODY) as reply:
            await reply.read()
        if reply.status == 429:
            refusals.append(time.monotonic() - began)
            return float(reply.headers["Retry-After"])
        reply.raise_for_status()
        answers.append(time.monotonic())
        return 0

    async def trainer():
        while time.monotonic() < end:
            await asyncio.sleep(4)
            models.nudge(model)
            began = time.monotonic()
            await client.publish_async("policy", model)
            publishes.append(time.monotonic() - began)

    # The callers share the service's cores, and aiohttp takes less of them than httpx.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(trainer(), *traffic(ask, end))
    return sum(start <= each <= end for each in answers) / SECONDS, refusals, publishes


@contextlib.contextmanager
def apart():
    """Half of the cores for the replicas, and half for the rest of this benchmark's processes."""
    cores = sorted(os.sched_getaffinity(0))

    def pin(for_replicas, for_others):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                chosen = for_replicas if ":Worker" in "".join(process.cmdline()[:1]) else for_others
                for thread in process.threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, chosen)

    pin(cores[len(cores) // 2 :], cores[: len(cores) // 2])
    yield
    pin(cores, cores)


def run(folder, args):
    pipe = toys.pipeline("sd3", **models.SMALL | {"sample_size": 16})
    pipe.save_pretrained(folder)
    model = models.with_lora(pipe.transformer)
    with rlserve.launch(
        folder, replicas=2, port=0, gpus_per_replica=models.SHARE, max_queued_samples=CALLERS
    ) as client:

        def measure(title, traffic):
            before, *_ = asyncio.run(load(client, model, callers(CALLERS)))
            rate, refusals, publishes = asyncio.run(load(client, model, traffic(before)))
            after, *_ = asyncio.run(load(client, model, callers(CALLERS)))
            usual, median = (before + after) / 2, statistics.median
            print(f" {title}")
            print(f"  overloaded / admitted load: {rate / usual:.3f} ({rate:.1f} / {usual:.1f} images/s), target ≥ 0.9")
            print(f"  {len(refusals)} refusals: median {1000 * median(refusals):.0f} ms, at most {max(refusals):.2f} s")
            print(f"  {len(publishes)} publishes: median {1000 * median(publishes):.0f} ms")

        client.publish("policy", model)
        measure("ten times the callers, who honour Retry-After", lambda _: callers(10 * CALLERS))
        measure("requests arrive at ten times the throughput", lambda rate: arrivals(10 * rate))
        if psutil.LINUX:
            with apart():
                measure("the same, with the replicas on cores of their own", lambda rate: arrivals(10 * rate))
