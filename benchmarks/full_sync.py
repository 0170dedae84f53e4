"""A publish of all the weights of a 1 GB SD3 denoiser in bf16 to two replicas on this host's CPU.

Every tensor changes in each round. It needs about 16 GB of memory, 4 GB of that in Ray's object store.
"""

import contextlib
import importlib.util
import subprocess
import sys
import time
import uuid
from pathlib import Path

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
SMALL = LARGE | {"num_attention_heads": 5}
TOYS = {"num_layers": 2, "attention_head_dim": 32}, {"num_layers": 2}
LEAST = {"steps": 1, "height": 8, "width": 8, "max_sequence_length": 4, "guidance_scale": 1.0}
VERL_BUCKETS = {"verl": 2048, "verl with 64 MB buckets": 64}  # the first is verl-omni's default


class Trainer:
    """A denoiser and its service. Each turn gives seconds by name."""

    def __init__(self, stack, folder, size):
        self.name = f"full-{folder.name}"
        self.pipe = toys.pipeline("sd3", **size).to(dtype=torch.bfloat16)
        self.pipe.save_pretrained(folder)
        self.tensors = list(self.pipe.transformer.state_dict().values())
        self.nbytes = sum(each.nbytes for each in self.tensors)
        settings = {"name": self.name, "route_prefix": f"/{self.name}", "port": 0, "state_dir": folder / "state"}
        settings |= {"replicas": 2, "gpus_per_replica": 0, "cpus_per_replica": 0, "dtype": "bfloat16"}
        self.client = stack.enter_context(rlserve.launch(folder, max_batch_size=1, **settings))
        request = RolloutRequest(prompts=["a"], seed=0, window=[], images=False, **LEAST)
        self.plan = make_plan(request, inspect_model(str(folder))[0], ServeConfig(model=str(folder)))
        print(f" {len(self.tensors)} tensors, {self.nbytes / 1e6:.1f} MB")

    def publish(self, changed, **options):
        for tensor in changed:
            tensor.view(-1)[:64].normal_(std=0.02)
        return timed(lambda: self.client.publish("policy", self.pipe.transformer, full=True, timeout=600, **options))

    def sample(self):
        """The seconds for a sample on each replica. The dispatcher would give so little work to just one."""
        publisher = rpc.stub(PublisherApi, serve.get_deployment_handle(rpc.PUBLISHER, self.name))
        workers = rpc.stub(WorkerApi, serve.get_deployment_handle(rpc.WORKER, self.name))
        ids = [each["id"] for each in self.client.status()["replicas"]]

        async def on_both():
            lease = uuid.uuid4().hex
            version = (await publisher.admit(lease, Lora(name="policy"))).version
            began = time.perf_counter()
            replies = await all_of(workers.run(self.plan, ((version, 1.0),), prefer=each, demand=2) for each in ids)
            seconds = time.perf_counter() - began
            await publisher.renew({}, [lease])
            if len({reply.summary.replica for reply in replies}) != 2:
                raise SystemExit("one replica made both samples, so the other's change of weights can't be timed")
            return seconds

        return wait_for(on_both())

    def in_memory(self, _):
        publish, first, second = self.publish(self.tensors, durable=False), self.sample(), self.sample()
        one_bucket = self.publish(self.tensors[-1:], durable=False)
        self.sample()  # so that no replica is still changing its weights in the next contender's turn
        return {"publish": publish, "until both have sampled": publish + first - second, "one bucket": one_bucket}

    def on_disk(self, _):
        seconds = {"with the disk": self.publish(self.tensors)}
        self.sample()
        seconds["one bucket, with the disk"] = self.publish(self.tensors[-1:])
        self.sample()
        return seconds

    def check_image(self):
        self.pipe.transformer.proj_out.weight.data.neg_()  # so that earlier weights can't pass
        self.publish(self.tensors, durable=False)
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

    def print_memory(self):
        before = self.host_bytes()
        for _ in range(2):
            self.publish(self.tensors, durable=False, keep=3)
            self.sample()
        store, private = ((now - then) / 2 / self.nbytes for now, then in zip(self.host_bytes(), before, strict=True))
        print(f"  copies for each further live version: {store:.2f} in the store, {private:.2f} in processes, target 1")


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
                    return {name: float(line.split()[1])}
            raise SystemExit("verl's transfer failed")

        yield {name: lambda _, name=name: turn(name) for name in VERL_BUCKETS}


def run(folder, args):
    large_size, small_size = TOYS if args.toy else (LARGE, SMALL)
    with contextlib.ExitStack() as stack:
        large, small = Trainer(stack, folder / "large", large_size), Trainer(stack, folder / "small", small_size)
        with verl_transfers(args.verl_python, folder / "large/transformer") as verl:
            copies = [torch.ones(large.nbytes, dtype=torch.uint8) for _ in range(2)]
            contenders = {
                **verl,
                "memory": large.in_memory,
                "copy": lambda _: {"one copy": timed(lambda: copies[0].copy_(copies[1]))},
                "small": lambda number: {"the small one": small.in_memory(number)["publish"]},
                "disk": large.on_disk,
            }
            turns = in_turns(contenders, max(args.rounds, 2), warm_up=2, pause=0.5)
        seconds = {name: [each[name] for each in rounds] for rounds in turns.values() for name in rounds[0]}
        large.check_image()
        compare(seconds, "publish", "one copy", "≤ 8")
        compare(seconds, "until both have sampled", "one copy")
        for name in verl:
            compare(seconds, "publish", name, "≤ 1" if name == "verl" else "")
            compare(seconds, "until both have sampled", name)
        compare(seconds, "publish", "the small one", f"about {large.nbytes / small.nbytes:.1f}")
        compare(seconds, "with the disk", "one copy")
        compare(seconds, "one bucket", "publish")
        compare(seconds, "one bucket, with the disk", "with the disk")
        large.print_memory()
