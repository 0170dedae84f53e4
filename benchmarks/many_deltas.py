"""A thousand durable publishes that each change 2% of a 100 MB denoiser. It compares the last fifty with early ones.

Its buckets are a tenth of the usual size, so that it has as many as a model of 1 GB. Each time is divided by that of a
fixed piece of work beside it, since the machine's speed drifts.
"""

import contextlib
import copy
import statistics
from unittest import mock

import numpy as np
import psutil

from benchmarks.full_sync import LARGE, TOY, Trainer
from benchmarks.measure import timed
from rlserve.client.connection import wait_for
from rlserve.protocol.messages import Lora, open_buckets
from rlserve.serving import rpc
from rlserve.weights import packing
from rlserve.weights.replacing import TensorReplacer
from tests.diffusion.weights import holds
from tests.service import replicas, store_stats


def catch_up(trainer, model):
    """The seconds that a replica which has none of the newest version takes to fetch, build and prove it."""

    async def fetch():
        version = (await trainer.publisher.admit("late", Lora(name="policy"))).version
        [packed] = await trainer.publisher.fetch(version, None)
        needed = await trainer.publisher.fetch_buckets(version, [], {})
        buckets = open_buckets([each._replace(data=await rpc.get(each.data)) for each in needed], {})
        weights = (await rpc.get(packed)).open(version.digest, buckets)
        await trainer.publisher.renew({}, ["late"])
        return weights.whole

    replacer = TensorReplacer({"": model})
    replacer.keep_originals([wait_for(fetch())])
    seconds = timed(lambda: replacer.load([wait_for(fetch())]))
    if not holds(model, trainer.pipe.transformer.state_dict()):
        raise SystemExit("a late replica's weights differ from the trainer's")
    return seconds


def run(folder, args):
    count, window = (30, 10) if args.toy else (1000, 50)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(packing, "BUCKET_BYTES", packing.BUCKET_BYTES // 10))
        trainer = Trainer(stack, folder, TOY if args.toy else LARGE | {"num_attention_heads": 5})
        late, words = copy.deepcopy(trainer.pipe.transformer), np.ones(trainer.nbytes // 2, np.int16)
        pids = [each["pid"] for part in ("Worker", "Publisher", "Ingress") for each in replicas(trainer.name, part)]
        processes = [psutil.Process(pid) for pid in pids]
        trainer.publish()
        trainer.sample()  # from now on, the replicas apply each version as it comes

        def measured(seconds):
            fixed = timed(lambda: np.count_nonzero(words[1:] != words[:-1]))
            files = [path.stat() for path in (folder / "state").glob(f"adapters/policy/v{number + 2}/*/*")]
            memory = [each.memory_info() for each in processes]
            return {
                "a publish / the fixed work": seconds / fixed,
                "catching up / the fixed work": catch_up(trainer, late) / fixed,
                "copies in the object store": store_stats().object_store_bytes_used / trainer.nbytes,
                "copies on the disk": sum(each.st_size for each in files) / trainer.nbytes,
                "the service's own memory, MB": sum(each.rss - each.shared for each in memory) / 1e6,
            }

        early, last = [], []
        for number in range(count):
            trainer.change_some()
            seconds = trainer.publish()
            if window // 2 <= number < window + window // 2 or number >= count - window:
                trainer.sample()
                (early if len(early) < window else last).append(measured(seconds))
        trainer.check_image()
    for name in early[0]:
        before, after = (statistics.median(each[name] for each in rounds) for rounds in (early, last))
        print(f"  {name}: {before:.2f} around publish {window}, {after:.2f} up to {count}; ratio {after / before:.2f}")
