"""Publishes and mixed traffic while the service's own processes are killed, from a seed.

Every image is checked against diffusers with PEFT for the versions that its reply names.
"""

import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import psutil

import rlserve
from rlserve.weights import packing
from tests.chaos.callers import DEADLINE, PROMPTS, SEEDS, Callers
from tests.chaos.trainer import Trainer
from tests.service import eventually, further_ranks, have_ended, kill, replicas, store_stats, whole

CALLERS = 4
FULL_EVERY = 10  # publishes
SMALL_BUCKETS = 128 << 10  # so that a toy has several, and each goes through the object store


class Chaos:
    def __init__(self, client, name, seed, report=lambda line: None, sharded=False):
        self.client = client
        self.name = name
        self.seed = seed
        self.sharded = sharded
        self.report = report
        self.counts = Counter()
        self.memory = []
        self.recoveries = []
        self.stopped = False
        self._others = client.status()["bucket_bytes"]  # of names that other tests left
        self._lock = threading.Lock()
        self._rewards = [f"Reward-{each['name']}" for each in client.status()["rewards"]]

    def count(self, what, amount=1):
        with self._lock:
            self.counts[what] += amount

    def ranks(self):
        """`further_ranks`, once the status has caught up with the last death."""
        workers = {each["pid"] for each in replicas(self.name, "Worker")}

        def reported():
            return {each["pid"] for each in self.client.status()["replicas"] if each["state"] != "starting"}

        eventually(lambda: reported() == workers)
        return further_ranks(self.client)

    def resident(self):
        parts = ["Worker", "Publisher", "Ingress", *self._rewards]
        pids = [each["pid"] for part in parts for each in replicas(self.name, part)]
        pids += [rank.pid for ranks in self.ranks().values() for rank in ranks]
        return sum(psutil.Process(pid).memory_full_info().uss for pid in pids)

    def idle_publish(self):
        return statistics.median(time.sleep(0.1) or self.trainer.publish_lora() for _ in range(15))

    def kill_one(self, choice, dead):
        """Half of the service's deaths come in the middle of a transfer of full weights."""
        ranks = self.ranks()
        parts = ["Worker"] * 4 + ["Publisher", "Ingress"] * 2 + ["Trainer", *self._rewards]
        part = choice.choice(parts + ["Rank"] * (6 if ranks else 0) + ["Sender"] * self.sharded)
        self.count(f"{part} kills")
        if part == "Sender":
            self.trainer.let_a_rank_die()
            return
        if part == "Trainer":
            self.trainer.let_another_die(self.name)
            self.callers.images(self.client, ["orphan"], PROMPTS[0], SEEDS)
            self.client.remove("orphan")
            return
        index = choice.randrange(len(ranks if part == "Rank" else replicas(self.name, part)))

        def strike():
            if part == "Rank":
                dead.append(first := list(ranks)[index])  # its replica must go with it
                choice.choice(ranks[first]).kill()
            else:
                dead.append(kill(self.name, part, index))

        time.sleep(choice.random() / 5)
        began = time.monotonic()
        if choice.random() < 0.5:
            with rlserve.connect(self.client.url) as over_http:
                client = choice.choice([self.client, over_http])
                self.trainer.publish_full(strike, client)
            self.count("deaths in mid-transfer")
        else:
            strike()

        def recovered():
            rewards = (any(each["pid"] not in dead for each in replicas(self.name, name)) for name in self._rewards)
            return whole(self.name, 2, dead) and all(rewards)

        eventually(recovered, DEADLINE)
        self.recoveries.append(time.monotonic() - began)
        assert have_ended(ranks.get(dead[-1], [])), "a rank has outlived its replica"

    def check_nothing_is_left(self):
        """Once the names are removed, no lease, bucket or folder remains."""
        [path] = [each["path"] for each in self.client.status()["adapters"] if each["name"] == "chaos"]
        adapters = Path(path).parents[1]
        for name in ("chaos", "style", "full"):
            self.client.remove(name)
        eventually(lambda: (status := self.client.status())["leases"] == 0 and status["bucket_bytes"] <= self._others)
        left = [f"{name}/v*" for name in ("chaos", "style", "full", "orphan")] + [".full.partial"]
        eventually(lambda: not any(path for pattern in left for path in adapters.glob(pattern)))

    def run(self, publishes, images, kills):
        with mock.patch.object(packing, "BUCKET_BYTES", SMALL_BUCKETS):
            self.trainer = Trainer(self.client, self.count, self.sharded)
            self.callers = Callers(self.client, self.trainer, self.count)
            first = self.idle_publish()
            self._under_load(publishes, images, kills)
        if self.sharded:
            self.trainer.let_a_rank_die()  # at least once, whatever the seed
        last = self.idle_publish()
        self.check_nothing_is_left()
        warm = self.memory[len(self.memory) // 5 :]
        early, late = (statistics.median(part) for part in (warm[: len(warm) // 3], warm[-(len(warm) // 3) :]))
        return dict(self.counts) | {
            "first publishes, ms": round(1000 * first, 1),
            "last publishes, ms": round(1000 * last, 1),
            "recovery, median s": self.recoveries and round(statistics.median(self.recoveries), 1),
            "memory after warm-up, MB": round(early / 1e6),
            "memory at the end, MB": round(late / 1e6),
            "spilled bytes": store_stats().spilled_bytes_total,
        }

    def _under_load(self, publishes, images, kills):
        """The publishes, the images and the kills keep pace with each other, so that all three last to the end."""
        stages = max(kills, 20)
        done = Counter()

        def reached(fraction, *, of):
            progress = {
                "images": lambda: self.counts["images"] / images,
                "publishes": lambda: done["publishes"] / publishes,
                "kills": lambda: done["stages"] / stages,
            }
            eventually(lambda: self.stopped or all(progress[each]() >= fraction for each in of), 2 * DEADLINE)
            return not self.stopped

        def publisher():
            for i in range(publishes):
                if reached(i / publishes - 3 / stages, of=["images", "kills"]):
                    self.trainer.publish_full() if i % FULL_EVERY == 0 else self.trainer.publish_lora()
                    done["publishes"] += 1

        def killer():
            choice, dead = random.Random(self.seed), []
            for i in range(stages):
                if reached((i + 0.5) / stages, of=["images", "publishes"]):
                    self.memory.append(self.resident())
                    if (i + 1) * kills // stages > i * kills // stages:
                        self.kill_one(choice, dead)
                    done["stages"] += 1
                    self.report(f"{i + 1} of {stages}: {self.memory[-1] / 1e6:.0f} MB, {dict(self.counts)}")

        def stop_asking():
            if self.counts["images"] / images > (done["stages"] + 2) / stages:
                time.sleep(1)  # the images are ahead, and the publishes need the cores
            return self.stopped

        with ThreadPoolExecutor(CALLERS + 3) as pool:
            ask = self.callers.keep_asking
            callers = [pool.submit(ask, f"{self.seed}-{i}", stop_asking) for i in range(CALLERS)]
            drivers = [pool.submit(publisher), pool.submit(killer)]
            try:
                while not all(each.done() for each in drivers):
                    for each in wait(callers + drivers, 1, FIRST_EXCEPTION).done:
                        each.result()
            finally:
                self.stopped = True
        for each in callers + drivers:
            each.result()
