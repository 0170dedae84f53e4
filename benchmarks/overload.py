"""Ten times the load that the service admits: what it answers, how fast it refuses, and whether it takes publishes."""

import asyncio
import statistics
import time

import httpx

import rlserve
from benchmarks import models
from tests import toys

CALLERS, SECONDS = 8, 20


async def load(client, model, callers):
    """Each caller has one request out at a time, and honours Retry-After."""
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
                await asyncio.sleep(float(reply.headers["Retry-After"]))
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
    with rlserve.launch(folder, replicas=2, port=0, max_queued_samples=CALLERS) as client:
        client.publish("policy", model)
        before, (rate, refusals, publishes), after = (asyncio.run(load(client, model, k * CALLERS)) for k in (1, 10, 1))
    usual = (before[0] + after[0]) / 2
    print(f"  overloaded / admitted load: {rate / usual:.3f} ({rate:.1f} / {usual:.1f} images a second), target ≥ 0.9")
    median, slowest = 1000 * statistics.median(refusals), 1000 * max(refusals)
    print(f"  {len(refusals)} refusals took {median:.0f} ms at the median and {slowest:.0f} ms at most")
    print(f"  {len(publishes)} publishes took {1000 * statistics.median(publishes):.0f} ms at the median")
