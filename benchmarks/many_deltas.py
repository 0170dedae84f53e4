"""A service that has had a thousand durable deltas takes turns with one that has had fifty.

Each delta changes 2% of a small denoiser. Its buckets are small too, so that it has as many as a model of 1 GB.
"""

import contextlib
import copy
import statistics
from unittest import mock

from benchmarks.full_sync import Trainer
from benchmarks.measure import compare, in_turns, timed
from rlserve.client.connection import wait_for
from rlserve.protocol.messages import Lora, open_buckets
from rlserve.serving import rpc
from rlserve.weights import packing
from rlserve.weights.replacing import TensorReplacer
from tests.diffusion.weights import holds

SMALL = {"num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 64}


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


def measure(trainer, folder, late):
    trainer.change_some()
    seconds = trainer.publish()
    trainer.sample()  # so that the replicas have applied it
    status = trainer.client.status()
    stored = folder.glob(f"state/adapters/policy/v{status['adapters'][0]['version']}/*/*")
    return {
        "a publish": seconds,
        "catching up": catch_up(trainer, late),
        "the object store": status["bucket_bytes"],
        "the disk": sum(path.stat().st_size for path in stored),
    }


def run(folder, args):
    counts, rounds = ({"old": 30, "young": 10}, 4) if args.toy else ({"old": 1000, "young": 50}, 30)
    with contextlib.ExitStack() as stack:
        trainers = {name: Trainer(stack, folder / name, SMALL) for name in counts}
        stack.enter_context(mock.patch.object(packing, "BUCKET_BYTES", trainers["old"].nbytes // 16))
        late = copy.deepcopy(trainers["old"].pipe.transformer)
        for name, trainer in trainers.items():
            trainer.publish()
            trainer.sample()  # from now on, the replicas apply each version as it comes
            for _ in range(counts[name]):
                trainer.change_some()
                trainer.publish()
        turns = {name: lambda _, name=name: measure(trainers[name], folder / name, late) for name in counts}
        found = in_turns(turns, rounds)
        for what in found["old"][0]:
            values = {f"{what} after {counts[name]}": [each[what] for each in found[name]] for name in counts}
            if what in ("a publish", "catching up"):
                compare(values, *values, "1")
            else:
                old, young = (statistics.mean(each) / trainers["old"].nbytes for each in values.values())
                print(f"  copies in {what}: {old:.2f} / {young:.2f}")
        old, young = (trainer.host_bytes()[1] / 1e6 for trainer in trainers.values())
        print(f"  the memory of the service's processes: {old:.0f} / {young:.0f} MB")
