"""A trainer rank's peak memory on one, two and four ranks, with a denoiser of 1 GB. It needs Linux and 6 GB.

Each rank loads, publishes, takes two steps, saves a checkpoint, and resumes from it. The figure is the kernel's
high-water mark of the process's resident memory, less what it held when idle, after the same job on a toy.
One rank's own loading is left out: diffusers maps the model's file for it, which would flatter the other ranks.
"""

import ctypes
import gc
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.measure import process_bytes
from rlserve.diffusion.models import inspect_model
from rlserve.training import checkpoints
from rlserve.training.model import build_model
from rlserve.training.ranks import Ranks
from rlserve.training.service import WeightSync
from rlserve.training.update import update
from rlserve.weights.packing import pack_full
from rlserve.weights.sources import named_tensors
from tests import toys
from tests.local import Local
from tests.training.jobs import job
from tests.training.several import RankPool

# As many blocks as Qwen-Image. The adapter is about as large a part of the model as one of rank 32 is of that.
DENOISER = {"num_layers": 60, "num_attention_heads": 11, "attention_head_dim": 32, "caption_projection_dim": 352}
TRAINED = {
    "full weights": {"full": True},
    "adapter": {"lora": {"rank": 8, "targets": ["to_q", "to_k", "to_v", "to_out.0"]}},
}
_M_MMAP_THRESHOLD = -3


class _DiscardingClient:
    """Packs what is published as the real client does, and sends it nowhere."""

    def __init__(self, table):
        self._table = table

    def publish(self, name, source, full=False, **_):
        for bucket in pack_full(named_tensors(source, self._table, 300), self._table) if full else ():
            del bucket
        return self.policy(name)

    def policy(self, name):
        return SimpleNamespace(version=1)

    def status(self):
        return {"adapters": []}


def _train(config, batch, folder):
    with Ranks() as ranks:
        sharded = ranks.count > 1
        table = inspect_model(config.model)[1]
        model, optimizer = build_model(config, ranks.device, None, ranks if sharded else None)
        if not sharded:
            _forget_peak()
        algorithm = config.algorithm_class(config, model)
        kind = checkpoints.FullWeightsFiles if config.full else checkpoints.AdapterFiles
        files = kind(model, optimizer, algorithm.averages, table, ranks if config.full else ranks.alone())
        weights = WeightSync(_DiscardingClient(table.tensors), algorithm, config, ranks)
        for step in range(2):
            weights.publish_for_rollouts(step)
            update(algorithm, optimizer, batch, torch.tensor([[1.0, -1.0]]), ranks)
            snapshot = files.snapshot(step + 1)
        if config.full or ranks.first:
            snapshot.save(folder, keep=1)
        ranks.wait_for_all()
        optimizer.state.clear()  # as in a new process
        files.load(checkpoints.saved(folder)[2])
        ranks.wait_for_all()
        ranks.on_first(lambda: shutil.rmtree(folder))


def _forget_peak():
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark


def _peak(warm_up, measured, batch, folder):
    # glibc otherwise keeps freed tensors of up to 32 MB, and the figure would be of its heap.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16 << 10)
    _train(warm_up, batch, folder)
    _forget_peak()
    idle = process_bytes("VmRSS")
    _train(measured, batch, folder)
    return process_bytes("VmHWM") - idle


def measure(name, models, folder):
    """`models` are the toy and the large one. The toy's samples fit both, and memory doesn't depend on their values."""
    with Local(models[0], deterministic=True) as engine:  # so that one loss calls the model once for each sample
        options = {"steps": 2, "height": 16, "width": 16, "max_sequence_length": 8, "guidance_scale": 1}
        batch = engine.rollout("a fox", n=2, seed=0, **options)
    configs = [job(model, **TRAINED[name], update={"gradient_checkpointing": True}) for model in models]
    peaks = {}
    for count in (1, 2, 4):
        with RankPool(count) as pool:
            peaks[count] = max(pool.run(_peak, *configs, batch, folder))
        print(f"| {name} | {count} | {peaks[count] / 1e6:.0f} | {count * peaks[count] / peaks[1]:.2f} |", flush=True)


def run(folder, args):
    models = [toys.save("sd3", folder / "toy"), toys.save("sd3", folder / "large", **({} if args.toy else DENOISER))]
    size = sum(path.stat().st_size for path in models[1].glob("transformer/*.safetensors"))
    print(f"A denoiser of {size / 1e9:.2f} GB in float32\n\n| Trained | Ranks | Peak, MB | Of one rank's, times N |")
    print("|---|---|---|---|")
    for name in TRAINED:
        measure(name, models, folder / "checkpoints")
