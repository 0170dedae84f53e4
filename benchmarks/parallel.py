"""Each rank's peak memory under `parallel: {weights: N}`, while it loads a 1 GB denoiser and makes rollouts.

Every rank is a new process on the CPU. Its peak is the kernel's record of its resident memory, less what it had when
idle, after a toy model had brought in the libraries' code. The checkpoint is in float32 and is served in bfloat16, so a
loader that maps or casts it whole would show.
"""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from benchmarks.measure import agree, process_bytes
from rlserve.config import ServeConfig, parse
from rlserve.diffusion.loading.memory import weigh
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import RolloutRequest
from rlserve.engine import Meeting, follow, load_engine
from tests import toys

SIZES = {"num_layers": 24, "num_attention_heads": 12, "attention_head_dim": 64, "dual_attention_layers": ()}
REQUEST = {"prompts": "a", "n": 4, "seed": 0, "steps": 1, "window": [0], "height": 16, "width": 16, "images": False}
REQUEST |= {"guidance_scale": 1, "max_sequence_length": 8}


def _sample(config, meeting=None):
    with contextlib.closing(load_engine(config, "cpu", meeting=meeting)) as engine:
        plan = make_plan(parse(RolloutRequest, REQUEST), engine.profile, config)
        return engine.submit(plan).result().final_latents.numpy()


def _rank(config, toy, meeting, rank):
    """The rank's peak in bytes, and on the first rank the samples."""
    torch.set_num_threads(1)
    _sample(ServeConfig(model=toy, dtype="bfloat16"))
    idle, latents = process_bytes("VmRSS"), None
    if rank:
        follow(config, "cpu", False, meeting, rank)
    else:
        latents = _sample(config, meeting)
    return process_bytes("VmHWM") - idle, latents


def run(folder, args):
    toy, model = str(toys.save("sd3", folder / "toy")), folder / "model"
    toys.save("sd3", model, **{} if args.toy else SIZES)
    size = weigh(str(model), torch.bfloat16).components["transformer"]
    print(f"  the denoiser has {size / 1e6:.0f} MB")
    expected = None
    for ranks in (1, 2, 4):
        config = ServeConfig(model=str(model), dtype="bfloat16", deterministic=True, parallel={"weights": ranks})
        meeting = Meeting()
        with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
            results = list(pool.map(partial(_rank, config, toy, meeting.address), range(ranks)))
        peaks, latents = [peak for peak, _ in results], results[0][1]
        expected = latents if expected is None else expected
        agree("the samples and one rank's", abs(latents - expected).max(), 0)
        line = f"  {ranks} ranks: peaks of {', '.join(f'{peak / 1e6:.0f}' for peak in peaks)} MB"
        # One rank's own peak would flatter the others, since its loader also maps the file.
        if ranks > 1:
            line += f"; the largest is {max(peaks) / size * ranks:.2f}/N of the denoiser, target 1.3/N"
        print(line, flush=True)
