"""The publishing side of chaos, and its record of which weights each version has."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ray
from safetensors.torch import save_file

from rlserve import errors
from rlserve.weights import packing
from tests import sharded_trainer
from tests.chaos.callers import DEADLINE
from tests.chaos.expected import VARIANTS, full_weights, lora
from tests.training.several import RankPool


class Trainer:
    def __init__(self, client, count, sharded):
        """With `sharded`, two ranks make every second run of publishes of full weights."""
        self.ranks = RankPool(2) if sharded else None
        self.acknowledged = Counter()  # each name's newest version
        self._client = client
        self._count = count
        self._steps = Counter()
        self._variants = {}  # by digest
        self._digests = {}  # by name and version
        self._full_turn = threading.Lock()
        for name in ("chaos", "style"):
            for _ in range(VARIANTS[name]):
                self.publish_lora(name)
        for _ in range(VARIANTS["full"]):
            self.publish_full()

    def variant_of(self, name, version, digest):
        assert self._digests.setdefault((name, version), digest) == digest, f"{name} v{version} has two digests"
        return self._variants[name, digest]

    def _note(self, policy, variant):
        assert self._variants.setdefault((policy.name, policy.digest), variant) == variant
        assert self.variant_of(policy.name, policy.version, policy.digest) == variant
        self.acknowledged[policy.name] = policy.version
        self._count("publishes")

    def publish_lora(self, name="chaos"):
        """Gives the seconds that it took."""
        step = self._steps[name] = self._steps[name] + 1
        began = time.perf_counter()
        policy = self._client.publish(name, lora(name, step % VARIANTS[name]), step=step, timeout=DEADLINE)
        seconds = time.perf_counter() - began
        assert policy.version == step, f"step {step} became version {policy.version}"
        self._note(policy, step % VARIANTS[name])
        return seconds

    def publish_full(self, halfway=None, client=None):
        """`halfway` is called in the middle of the transfer. Every fifth version is kept in memory only."""
        with self._full_turn:
            step = self._steps["full"] = self._steps["full"] + 1
            weights = full_weights("full", step % VARIANTS["full"])

            def stream():
                nonlocal halfway
                for place, pair in enumerate(weights.items()):
                    if halfway and place == 3 * len(weights) // 4:
                        halfway, call = None, halfway
                        call()
                    yield pair

            options = {"full": True, "step": step, "durable": step % 5 != 0, "timeout": DEADLINE}
            if self.ranks and step // 4 % 2:
                policy = self._publish_shards(weights, options, halfway)
            else:
                policy = (client or self._client).publish("full", stream(), **options)
            assert policy.version > self.acknowledged["full"]
            self._note(policy, step % VARIANTS["full"])
            self._count("publishes of full weights")
            [record] = [each for each in self._client.status()["adapters"] if each["name"] == "full"]
            self._count("publishes of deltas", record["sent_bytes"] < record["nbytes"] / 4)

    def _publish_shards(self, weights, options, halfway):
        with ThreadPoolExecutor(1) as thread:
            arguments = self._client.url, None, "full", weights, options, packing.BUCKET_BYTES
            published = thread.submit(self.ranks.run, sharded_trainer.publish, *arguments)
            if halfway:
                time.sleep(0.05)
                halfway()
            [(version, digest)] = set(published.result())
        self._count("publishes by two ranks")
        return SimpleNamespace(name="full", version=version, digest=digest)

    def let_a_rank_die(self):
        """One rank is killed halfway through its shard. The other must fail, and the name must stay as it is."""
        with self._full_turn, self.ranks:
            arguments = self._client.url, None, "full", full_weights("orphan", 0), {"full": True, "timeout": DEADLINE}
            ended = self.ranks.outcomes(sharded_trainer.publish, *arguments, packing.BUCKET_BYTES, "dies")
            assert isinstance(ended[0], errors.DeadlineError) and ended[1] is None, ended
            assert self._client.policy("full").version == self.acknowledged["full"], "half a publish became a version"
            self.ranks = RankPool(2)

    def let_another_die(self, application):
        """Afterwards, `orphan` has weights whose buckets died with their owner, and half an upload is left over."""
        with tempfile.TemporaryDirectory() as folder:
            save_file(full_weights("orphan", 0), path := os.path.join(folder, "weights.safetensors"))
            arguments = [ray.get_runtime_context().gcs_address, application, path, str(packing.BUCKET_BYTES)]
            script = os.path.join(os.path.dirname(__file__), "dying_trainer.py")
            ended = subprocess.run([sys.executable, script, *arguments], timeout=DEADLINE, capture_output=True)
        assert ended.returncode == -signal.SIGKILL, ended.stderr.decode()
        policy = self._client.policy("orphan")
        assert policy.version == self.acknowledged["orphan"] + 1, "half a publish became a version"
        self._note(policy, 0)
