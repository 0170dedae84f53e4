"""Publishes and mixed traffic while the service's own processes are killed, from a seed.

Every image is checked against diffusers with PEFT for the version that its reply names.
"""

import argparse
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import httpx
import psutil
import torch

import rlserve
from tests import toys
from tests.service import Reference, decoded, difference, eventually, kill, replicas, store_stats, whole

PROMPTS, SEEDS, ADAPTERS, CALLERS = ["a fox", "a jay"], 4, 7, 4
OPTIONS = {"steps": 2, "max_sequence_length": 8}
DEPLOYMENTS = ["Worker", "Worker", "Publisher", "Ingress"]
DEADLINE = 300


class Chaos:
    def __init__(self, client, name, seed):
        self.client, self.name, self.seed = client, name, seed
        # Large enough to travel through the object store.
        self.references = [Reference(i, rank=256 + i, alpha=300) for i in range(ADAPTERS)]
        self.expected = {
            (i, prompt, seed): reference.image(prompt, seed, **OPTIONS)
            for i, reference in enumerate(self.references)
            for prompt in PROMPTS
            for seed in range(SEEDS)
        }
        self.digests, self.acknowledged, self.counts = {}, 0, Counter()
        self.lock, self.stopped, self.memory, self.recoveries = threading.Lock(), False, [], []

    def publish(self):
        """Version v is adapter v modulo their number, so a reply's version says what it must show."""
        version, began = self.acknowledged + 1, time.perf_counter()
        policy = self.client.publish("chaos", self.references[version % ADAPTERS].model, step=version, timeout=DEADLINE)
        seconds = time.perf_counter() - began
        assert policy.version == version, f"step {version} became version {policy.version}"
        assert self.digests.setdefault(version % ADAPTERS, policy.digest) == policy.digest
        self.acknowledged = version
        return seconds

    def check(self, floor, prompt, seed, image, version, digest):
        assert version >= floor, f"stale: version {version} after {floor} was acknowledged"
        assert digest == self.digests[version % ADAPTERS], f"version {version} has another digest"
        assert difference(image, self.expected[version % ADAPTERS, prompt, seed]) <= 1, f"wrong for version {version}"
        with self.lock:
            self.counts["images"] += 1

    def ask(self, choice, over_http, http):
        prompt, n, floor = choice.choice(PROMPTS), choice.randint(1, SEEDS), self.acknowledged
        kind = choice.choice(["images", "images", "openai", "rollout"])
        client, options = choice.choice([self.client, over_http]), {"lora": "chaos", "timeout": DEADLINE, **OPTIONS}
        if kind == "images":
            images = client.generate(prompt, n=n, seed=0, **options)
            assert len(images) == n, "lost"
            for seed, image in enumerate(images):
                self.check(floor, prompt, seed, image, image.info["version"], image.info["digest"])
        elif kind == "rollout":
            batch = client.rollout(prompt, n=n, same_noise=True, **options)
            with self.lock:
                scored = rlserve.score(self.references[batch.version % ADAPTERS].model, batch, 0)
                self.counts["rollouts"] += 1
            assert batch.version >= floor, "stale"
            assert (scored.log_prob - batch.log_probs[:, 0]).abs().max() <= 1e-5, f"wrong for version {batch.version}"
        else:
            body = {"prompt": prompt, "n": n, "seed": 0, "model": "chaos", "num_inference_steps": 2}
            for attempt in range(3):  # as OpenAI's client does; Serve's proxy answers 500 for an ingress that dies
                reply = http.post("/v1/images/generations", json=body | {"max_sequence_length": 8})
                if reply.status_code < 500 or attempt == 2:
                    break
                self.counts["plain HTTP retries"] += 1
            reply = reply.raise_for_status().json()
            for seed, item in zip(range(n), reply["data"], strict=True):
                self.check(floor, prompt, seed, decoded(item), reply["lora"]["version"], reply["lora"]["digest"])

    def resident(self):
        pids = [each["pid"] for part in set(DEPLOYMENTS) for each in replicas(self.name, part)]
        return sum(psutil.Process(pid).memory_full_info().uss for pid in pids)

    def idle_publish(self):
        return statistics.median(time.sleep(0.1) or self.publish() for _ in range(15))

    def run(self, publishes, images, kills):
        first = self.idle_publish()

        def reached(fraction):
            eventually(lambda: self.stopped or self.counts["images"] >= fraction * images, 2 * DEADLINE)
            return not self.stopped

        def trainer():
            for i in range(publishes):
                if reached(i / publishes):
                    self.publish()

        def killer():
            choice, dead = random.Random(self.seed), []
            for i in range(stages := max(kills, 20)):
                if reached((i + 0.5) / stages):
                    self.memory.append(self.resident())
                    if (i + 1) * kills // stages > i * kills // stages:
                        time.sleep(choice.random() / 5)
                        part, began = choice.choice(DEPLOYMENTS), time.monotonic()
                        dead.append(kill(self.name, part, choice.randrange(len(replicas(self.name, part)))))
                        self.counts[f"{part} kills"] += 1
                        eventually(lambda: whole(self.name, 2, dead), DEADLINE)
                        self.recoveries.append(time.monotonic() - began)

        def caller(index):
            choice = random.Random(f"{self.seed} {index}")
            with (
                rlserve.connect(self.client.url) as over_http,
                httpx.Client(base_url=self.client.url, timeout=DEADLINE) as http,
            ):
                while not self.stopped:
                    self.ask(choice, over_http, http)

        with ThreadPoolExecutor(CALLERS + 3) as pool:
            callers = [pool.submit(caller, index) for index in range(CALLERS)]
            drivers = [pool.submit(trainer), pool.submit(killer), pool.submit(reached, 1)]
            try:
                while not all(each.done() for each in drivers):
                    for each in wait(callers + drivers, 1, FIRST_EXCEPTION).done:
                        each.result()
            finally:
                self.stopped = True
        for each in callers + drivers:
            each.result()
        eventually(lambda: self.client.status()["leases"] == 0)
        warm = self.memory[len(self.memory) // 5 :]
        early, late = (statistics.median(part) for part in (warm[: len(warm) // 3], warm[-(len(warm) // 3) :]))
        return dict(self.counts) | {
            "first publishes, ms": round(1000 * first, 1),
            "last publishes, ms": round(1000 * self.idle_publish(), 1),
            "publishes": self.acknowledged,
            "recovery, median s": self.recoveries and round(statistics.median(self.recoveries), 1),
            "memory after warm-up, MB": round(early / 1e6),
            "memory at the end, MB": round(late / 1e6),
            "spilled bytes": store_stats().spilled_bytes_total,
        }


def main():
    torch.set_num_threads(1)  # the replicas need the cores
    from rlserve.serving.launch.cluster import private

    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    for name, default in {"seed": 0, "publishes": 1000, "images": 10_000, "kills": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, private(dashboard=False, object_store_memory=100 << 20):
        model, state = toys.save("sd3", os.path.join(folder, "model")), os.path.join(folder, "state")
        with rlserve.launch(model, replicas=2, port=0, state_dir=state) as client:
            found = Chaos(client, "rlserve", args.seed).run(args.publishes, args.images, args.kills)
    print("no reply was wrong, stale or lost", *(f"{key}: {value}" for key, value in found.items()), sep="\n")
    if found["spilled bytes"] or found["memory at the end, MB"] > 1.05 * found["memory after warm-up, MB"]:
        raise SystemExit("but objects spilled, or memory grew by more than 5%")


if __name__ == "__main__":
    main()
