"""Ten times the load that the service admits: what it answers, how fast it refuses, and whether it takes publishes."""

import asyncio
import statistics
import time

import httpx

import rlserve
from benchmarks import models
from tests import toys

CALLERS, SECONDS = 8, 30


async def load(client, model, callers, pause=None):
    """Each caller has one request out at a time. Refused, it waits for `pause`, or else honours Retry-After."""
    answers, refusals, publishes = [], [], []
    body = {"prompt": "a", "num_inference_steps": 10, "max_sequence_length": 16, "model": "policy"}
    start = time.monotonic() + 3
    end = start + SECONDS

    async def caller(http, index):
        await asyncio.sleep(index / callers)
        while (began := time.monotonic()) < end:
            reply = await http.post(f"{client.url}/v1/images/generations", json=body)
            if reply.status_code == 429:
                refusals.append(time.monotonic() - began)
                await asyncio.sleep(min(pause or float(reply.headers["Retry-After"]), end - time.monotonic()))
            else:
                reply.raise_for_status()
                answers.append(time.monotonic())

    async def trainer():
        while time.monotonic() < end:
            await asyncio.sleep(4)
            models.nudge(model)
            began = time.monotonic()
            await client.publish_async("policy", model)
            publishes.append(time.monotonic() - began)

    async with httpx.AsyncClient(timeout=120, limits=httpx.Limits(max_connections=None)) as http:
        await asyncio.gather(trainer(), *(caller(http, index) for index in range(callers)))
    return sum(start <= each <= end for each in answers) / SECONDS, refusals, publishes


def run(folder, args):
    pipe = toys.pipeline("sd3", **models.SMALL | {"sample_size": 16})
    pipe.save_pretrained(folder)
    model = models.with_lora(pipe.transformer)
    with rlserve.launch(
        folder, replicas=2, port=0, gpus_per_replica=models.SHARE, max_queued_samples=CALLERS
    ) as client:
        client.publish("policy", model)
        for title, pause in {"callers honour Retry-After": None, "callers try again every second": 1}.items():
            before, (rate, refusals, publishes), after = (
                asyncio.run(load(client, model, times * CALLERS, pause)) for times in (1, 10, 1)
            )
            usual, median = (before[0] + after[0]) / 2, statistics.median
            print(f" {title}")
            print(f"  overloaded / admitted load: {rate / usual:.3f} ({rate:.1f} / {usual:.1f} images/s), target ≥ 0.9")
            print(f"  {len(refusals)} refusals: median {1000 * median(refusals):.0f} ms, at most {max(refusals):.2f} s")
            print(f"  {len(publishes)} publishes: median {1000 * median(publishes):.0f} ms")
