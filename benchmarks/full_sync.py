"""A publish of all the weights of a 1 GB SD3 denoiser in bf16 to two replicas on this host's CPU.

Either every value changes in a round, or 2% of them at random places. It needs about 16 GB of memory, 4 GB of that in
Ray's object store.
"""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import torch
from ray import serve

import rlserve
from benchmarks.measure import agree, compare, in_turns, timed
from rlserve.client.connection import wait_for
from rlserve.config import ServeConfig
from rlserve.diffusion.models import inspect_model
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.protocol.api import PublisherApi, WorkerApi
from rlserve.protocol.messages import Lora
from rlserve.serving import rpc
from rlserve.waiting import all_of
from tests import toys
from tests.service import QUICK, difference, replicas, store_stats

ROOT = Path(__file__).parents[1]
LARGE = {"num_layers": 14, "num_attention_heads": 16, "attention_head_dim": 64}
TOY = {"num_layers": 2, "attention_head_dim": 32}
LEAST = {"steps": 1, "height": 4, "width": 4, "max_sequence_length": 1, "guidance_scale": 1.0}
VERL_BUCKETS = {f"verl with {size} MB buckets": size for size in (16, 64, 256)}  # verl-omni's 2,048 is slower
CHANGED = 0.02
# The first deltas after whole weights are the cheapest, since no chain is full yet. These come before any is timed.
WARM_UP_DELTAS = 14
DELTAS_PER_ROUND = 8


class Trainer:
    """A denoiser and its service."""

    def __init__(self, stack, folder, size):
        self.name = f"full-{folder.name}"
        self.pipe = toys.pipeline("sd3", **size).to(dtype=torch.bfloat16)
        # A sample's time is subtracted, so it should be short. In bfloat16 each token takes a CPU a long time.
        self.pipe.tokenizer.model_max_length = self.pipe.tokenizer_max_length = 3
        self.pipe.save_pretrained(folder)
        self.tensors = list(self.pipe.transformer.state_dict().values())
        self.nbytes = sum(each.nbytes for each in self.tensors)
        settings = {"name": self.name, "route_prefix": f"/{self.name}", "port": 0, "state_dir": folder / "state"}
        settings |= {"replicas": 2, "gpus_per_replica": 0, "cpus_per_replica": 0, "dtype": "bfloat16"}
        self.client = stack.enter_context(rlserve.launch(folder, max_batch_size=1, **settings))
        request = RolloutRequest(prompts=["a"], seed=0, window=[], images=False, **LEAST)
        self.plan = make_plan(request, inspect_model(str(folder))[0], ServeConfig(model=str(folder)))
        self.publisher = rpc.stub(PublisherApi, serve.get_deployment_handle(rpc.PUBLISHER, self.name))
        self._workers = rpc.stub(WorkerApi, serve.get_deployment_handle(rpc.WORKER, self.name))
        self._ids = [each["id"] for each in self.client.status()["replicas"]]
        self._random = np.random.default_rng(0)
        self._places = self._random.geometric(CHANGED, 1 << 20).cumsum()
        print(f" {len(self.tensors)} tensors, {self.nbytes / 1e6:.1f} MB")

    def change_some(self):
        """Flips the last bit of 2% of the values. The places are one random pattern, at a random offset."""
        for tensor in self.tensors:
            first = self._random.integers(len(self._places) // 2)
            places = self._places[first : first + int(1.1 * CHANGED * tensor.numel()) + 8] - self._places[first]
            tensor.view(-1).view(torch.int16).numpy()[places[(places > 0) & (places < tensor.numel())]] ^= 1

    def change_all(self):
        for tensor in self.tensors:
            tensor.view(torch.int16).numpy()[...] ^= 2

    def publish(self, **options):
        return timed(lambda: self.client.publish("policy", self.pipe.transformer, full=True, timeout=600, **options))

    def sample(self):
        """The seconds for a sample on each replica. The dispatcher would give so little work to just one."""

        async def on_both():
            lease = uuid.uuid4().hex
            stack = (((await self.publisher.admit(lease, Lora(name="policy"))).version, 1.0),)
            replies = await all_of(self._workers.run(self.plan, stack, prefer=each, demand=2) for each in self._ids)
            await self.publisher.renew({}, [lease])
            if len({reply.summary.replica for reply in replies}) != 2:
                raise SystemExit("one replica made both samples, so the other's change of weights can't be timed")

        return timed(lambda: wait_for(on_both()))

    def sync(self, change, **options):
        """The seconds until both replicas have sampled with changed weights, less a sample's time without a change."""
        change()
        return self.publish(**options) + self.sample() - self.sample()

    def check_image(self):
        self.pipe.transformer.proj_out.weight.data.neg_()  # so that earlier weights can't pass
        self.publish(durable=False)
        [ours] = self.client.generate("a", lora="policy", seed=0, **QUICK)
        generator = torch.Generator().manual_seed(0)
        expected = self.pipe("a", num_inference_steps=3, max_sequence_length=16, generator=generator).images[0]
        agree("the images", difference(ours, expected), 1)

    def host_bytes(self):
        """The object store's bytes in use, and the service's processes' own."""
        time.sleep(3)  # replaced versions are freed in the background
        pids = [each["pid"] for part in ("Worker", "Publisher", "Ingress") for each in replicas(self.name, part)]
        memory = [psutil.Process(pid).memory_info() for pid in pids]
        return store_stats().object_store_bytes_used, sum(each.rss - each.shared for each in memory)


@contextlib.contextmanager
def verl_transfers(python, folder):
    """verl needs older libraries than ours, so it takes its turns in processes of its own."""
    python = python or (sys.executable if importlib.util.find_spec("verl") else ROOT / ".venv-verl/bin/python")
    if not Path(python).exists():
        print(f" verl's transfer is skipped: there is no {python}. scripts/test-verl builds it; or pass --verl-python")
        yield {}
        return
    command = [python, "-m", "benchmarks.verl_transfer", folder]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def turn(name):
            print(VERL_BUCKETS[name], file=child.stdin, flush=True)
            for line in child.stdout:
                if line.startswith("seconds "):
                    return float(line.split()[1])
            raise SystemExit("verl's transfer failed")

        yield {name: lambda _, name=name: turn(name) for name in VERL_BUCKETS}


def run(folder, args):
    with contextlib.ExitStack() as stack:
        trainer = Trainer(stack, folder, TOY if args.toy else LARGE)
        verl = stack.enter_context(verl_transfers(args.verl_python, folder / "transformer"))
        copies = [torch.ones(trainer.nbytes, dtype=torch.uint8) for _ in range(2)]
        copy = {"one copy": lambda _: timed(lambda: copies[0].copy_(copies[1]))}
        rounds = max(args.rounds, 2)

        everything = {"every value": lambda _: trainer.sync(trainer.change_all, durable=False)}
        seconds = in_turns(verl | copy | everything, rounds, warm_up=2, pause=0.5)
        best = {name: verl[name] for name in sorted(verl, key=lambda name: statistics.median(seconds[name]))[:1]}
        compare(seconds, "every value", "one copy")
        for name in verl:
            compare(seconds, "every value", name, "≤ 1" if name in best else "")

        for _ in range(WARM_UP_DELTAS):
            trainer.sync(trainer.change_some, durable=False)
        created, count = store_stats().cumulative_created_bytes, DELTAS_PER_ROUND * rounds
        some = {"2%": lambda _: trainer.sync(trainer.change_some, durable=False)}
        seconds = in_turns(best | copy | some, count, warm_up=0, pause=0.2)
        compare(seconds, "2%", "one copy", "≤ 7")
        for name in best:
            compare(seconds, "2%", name, "≤ 0.55")
        [record] = trainer.client.status()["adapters"]
        print(f"  the last changed {record['changed']:.4f}, and sent {record['sent_bytes'] / trainer.nbytes:.3f}")

        seconds = in_turns(copy | {"2%, durable": lambda _: trainer.sync(trainer.change_some)}, count, pause=0.2)
        compare(seconds, "2%, durable", "one copy", "≤ 9")
        share = (store_stats().cumulative_created_bytes - created) / (2 * count + 1) / trainer.nbytes
        print(f"  bytes through the object store / the model's, mean of {2 * count + 1}: {share:.3f}, target ≤ 0.08")
        store, private = (each / trainer.nbytes for each in trainer.host_bytes())
        print(f"  copies of the model: {store:.2f} in the object store, {private:.2f} in the service's processes")
        seconds = in_turns(copy | {"every value, durable": lambda _: trainer.sync(trainer.change_all)}, 2, warm_up=0)
        compare(seconds, "every value, durable", "one copy")
        trainer.check_image()
