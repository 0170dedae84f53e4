"""Sharing a service: fairness, a slow and a replaced replica, and how many replicas the dispatcher can keep busy."""

import asyncio
import contextlib
import statistics
import time

from ray import serve

import rlserve
from benchmarks.measure import timed
from rlserve.protocol.api import WorkerApi
from rlserve.serving import rpc
from tests import toys
from tests.service import eventually, inside_worker, kill, replicas
from tests.serving.dispatch.stand_ins import StandIns, work

OPTIONS = {"steps": 10, "max_sequence_length": 16, "window": [2, 3]}


def rollout(client, groups, n=8, prompt="a"):
    return client.rollout_async([f"{prompt} {i}" for i in range(groups)], n=n, **OPTIONS)


@contextlib.asynccontextmanager
async def meanwhile(*loops):
    """Repeats each of these while the block runs."""

    async def repeat(step):
        while True:
            await step()

    tasks = [asyncio.create_task(repeat(step)) for step in loops]
    yield
    for task in tasks:
        if task.done():
            task.result()
        task.cancel()
    await asyncio.wait(tasks)


async def small_beside_large(first, second, groups):
    async def one(client):
        seconds = []
        for _ in range(9):
            began = time.perf_counter()
            await rollout(client, 1, 1)
            seconds.append(time.perf_counter() - began)
            await asyncio.sleep(0.13)
        return statistics.median(seconds)

    alone = await one(second)
    async with meanwhile(lambda: rollout(first, groups)):
        await asyncio.sleep(2)
        for who, client in (("another caller's", second), ("its own caller's", first)):
            beside = await one(client)
            times = f"{1000 * beside:.0f} / {1000 * alone:.0f} ms"
            print(f"  one sample beside {who} {8 * groups} / alone: {beside / alone:.1f} ({times}), target ≤ 10")


def shares(first, second, groups):
    """Both send a step at once. Each one's part is what it had been given when the first of them finished."""

    async def race(step):
        tasks = [asyncio.ensure_future(rollout(first, groups)), asyncio.ensure_future(step())]
        seen = []
        while not any(task.done() for task in tasks):
            callers = (await asyncio.to_thread(first.status))["callers"]
            waiting = {each["name"]: each["waiting"] for each in callers}
            if waiting.get("first") and waiting.get("second"):
                seen.append(waiting)
            await asyncio.sleep(0.2)
        await asyncio.gather(*tasks)
        # From when the second's last request has arrived, until one of them has nothing waiting.
        start = max(seen, key=lambda each: each["second"], default=None)
        given = {name: start[name] - seen[-1][name] for name in ("first", "second")} if seen else {}
        return given.get("second", 0), sum(given.values())

    def one_by_one():
        return asyncio.gather(*(rollout(second, 1, 1, f"b {i // 8}") for i in range(8 * groups)))

    for how, step in (("one request", lambda: rollout(second, groups)), ("one-sample requests", one_by_one)):
        own, total = asyncio.run(race(step))
        part = f"{own / total:.1%} of {total} samples" if total else "the two never waited together"
        print(f"  the second of two trainers, with {8 * groups} samples as {how}: {part}, target 45 to 55%")


def pace(seconds):
    """For `inside_worker`: each row of a forward pass takes this long, so replicas don't compete for the cores."""

    def change(engine):
        predict = vars(engine.executor.family).setdefault("unpaced", engine.executor.family.predict)

        def paced(model, latents, *args, **kwargs):
            end = time.perf_counter() + seconds * len(latents)
            result = predict(model, latents, *args, **kwargs)
            time.sleep(max(0, end - time.perf_counter()))
            return result

        engine.executor.family.predict = paced

    return change


def slow_replica(client, groups):
    def seconds(groups):
        return timed(lambda: asyncio.run(rollout(client, groups)))

    def counts():
        return [inside_worker("rlserve", lambda engine: engine.counts.copy(), index) for index in (0, 1)]

    row = 2 * seconds(4) / 32 / OPTIONS["steps"]  # one replica's seconds for a step of a sample
    for index, each in enumerate((row, 3 * row)):
        inside_worker("rlserve", pace(each), index)
    for when in ("just slowed to", "known to be at"):
        before = counts()
        took = seconds(groups)
        done = [now - then for now, then in zip(counts(), before, strict=True)]
        speeds = [each["samples"] / each["busy_seconds"] for each in done]
        ideal = 8 * groups / sum(speeds)
        print(
            f"  {8 * groups} samples with one replica {when} {speeds[1] / speeds[0]:.2f} of the speed / the ideal: "
            f"{took / ideal:.3f} ({took:.1f} / {ideal:.1f} s), target ≤ 1.15"
        )


async def replacement(client, groups):
    def watch():
        known = {each["id"] for each in client.status()["replicas"]}
        kill("rlserve", "Worker")

        def ready():
            return [
                each for each in client.status()["replicas"] if each["id"] not in known and each["state"] == "ready"
            ]

        [new] = eventually(ready, 300)
        began = time.time()
        index = eventually(
            lambda: [i for i, each in enumerate(replicas("rlserve", "Worker")) if each["pid"] == new["pid"]]
        )[0]
        eventually(lambda: inside_worker("rlserve", lambda engine: not engine.idle, index))
        return time.time() - began

    async with meanwhile(lambda: rollout(client, groups)):
        await asyncio.sleep(1)
        print(f"  from a replacement's being ready to its working: {await asyncio.to_thread(watch):.2f} s, target ≤ 2")


async def stand_ins(count, seconds):
    """Replicas that take a second for a batch of 8, and two callers that keep 128 samples queued for each."""
    workers = StandIns(*[8] * count, batch=8)
    plans = [work(256, 8, caller) for caller in "xy"]
    await workers.sample(plans[0][:8])  # so that their speed is known

    def reading():
        busy = sum(each.busy_until_now() for each in workers.replicas.values())
        return busy, time.monotonic(), time.process_time(), len(workers.sent)

    async with meanwhile(*(lambda i=i: workers.dispatcher.run(plans[i % 2], (), True) for i in range(2 + count // 16))):
        await asyncio.sleep(2)
        before = reading()
        await asyncio.sleep(seconds)
        busy, wall, cpu, sent = (now - then for now, then in zip(reading(), before, strict=True))
    target = ", target ≥ 95%" if count == 256 else ""
    print(
        f"  {count} stand-ins: {busy / wall / count:.1%} busy{target}; {sent / wall:.0f} shares "
        f"a second, at {1000 * cpu / max(sent, 1):.2f} ms of CPU each and {cpu / wall:.0%} of a core in all"
    )


async def serve_call(calls):
    """The CPU that the caller of a worker spends, which for a share is the ingress."""
    workers = rpc.stub(WorkerApi, serve.get_deployment_handle(rpc.WORKER, "rlserve"))
    await workers.probe(prefer=None)
    began = time.process_time()
    for _ in range(calls // 10):
        await asyncio.gather(*(workers.probe(prefer=None) for _ in range(10)))
    cost = (time.process_time() - began) / calls
    print(f"  a call through Serve: {1000 * cost:.2f} ms of its caller's CPU, so at most {1 / cost:.0f} a second")


def run(folder, args):
    toys.save("sd3", folder)
    large, step, seconds = (32, 16, 10) if args.toy else (250, 64, 24)
    with (
        rlserve.launch(folder, replicas=2, port=0, gpus_per_replica=0) as client,
        rlserve.connect(caller="first") as first,
        rlserve.connect(caller="second") as second,
    ):
        asyncio.run(rollout(client, 4))
        asyncio.run(serve_call(50 if args.toy else 500))
        asyncio.run(small_beside_large(first, second, large))
        shares(first, second, step)
        slow_replica(client, step)
        asyncio.run(replacement(client, large))
    for count in (256, 1000):
        asyncio.run(stand_ins(count, seconds))
