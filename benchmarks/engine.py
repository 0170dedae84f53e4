"""The engine and the manager without Ray. On a GPU, at SD3.5-medium's real size in bf16, or on a given checkpoint."""

import contextlib
import copy
import gc
import statistics
from functools import partial

import diffusers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rlserve
from benchmarks import models
from benchmarks.measure import compare, in_turns, timed
from benchmarks.rollout import SEPARATE, SHARED, STEPS, N, against_own_sampling, compiled_trainer, options, work
from benchmarks.sync import diffusers_swap
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.loading import load_denoisers
from tests.local import Local

# Each one's settings, and its cases with their targets on a GPU. The most telling come first.
ENGINES = {
    "compile": ({"compile": True}, {SEPARATE: "≥ 1.5", SHARED: "≥ 1.8"}),
    "deterministic and compile": ({"deterministic": True, "compile": True}, {SEPARATE: "≥ 0.9"}),
    "deterministic": ({"deterministic": True}, {SEPARATE: ""}),
    "rlserve": ({}, {SEPARATE: "", SHARED: ""}),
}
WINDOW, BRANCHES = [1, 3, 5, 7], [2, 2, 2, 2]


@contextlib.contextmanager
def engine(model, device, **settings):
    """One at a time, since a real checkpoint fits a GPU only so often. It says at the end which paths it took."""
    gc.collect()
    with Local(model, device, **settings) as local:
        yield local
        names = ("forward_passes", "compile_proofs", "compile_fallbacks", "graph_replays", "graph_fallbacks")
        print(" " + ", ".join(f"{local.engine.counts[name]} {name}" for name in names), flush=True)
        for reason in local.engine.fallbacks:
            print(f" FALLBACK: {reason}", flush=True)
        local.engine.sleep()


def print_gaps(model, batch, sizes):
    """The first size is that of the rollout's own passes, at which the gap must be 0."""
    with torch.no_grad():
        gaps = [rlserve.check_parity(model, batch, batch_size=size).gap for size in sizes]
    scored = ", ".join(f"{gap:.1e} by {size}" for gap, size in zip(gaps, sizes, strict=True))
    print(f" the largest log-prob gap in {batch.settings.dtype}: {scored}; target 0 for the first", flush=True)
    return gaps[0]


def tree_against_flat(local, rounds, **chosen):
    rows = {}

    def turn(name, shape, number):
        before = local.engine.counts["forward_rows"]
        seconds = timed(lambda: local.rollout(f"a {name} {number}", seed=number, window=WINDOW, **shape, **chosen))
        rows[name] = local.engine.counts["forward_rows"] - before
        return seconds

    shapes = {"flat": {"n": 16, "same_noise": True}, "tree": {"branches": BRANCHES}}
    seconds = in_turns({name: partial(turn, name, shape) for name, shape in shapes.items()}, rounds)
    print(f" a tree of 16, split at steps 1, 3, 5 and 7: {rows['tree']} rows, against {rows['flat']} for a flat group")
    compare(seconds, "flat", "tree", "≥ 1.8")


def check_gap(local, model, adapter, **chosen):
    size = 1 if local.config.deterministic else local.config.max_batch_size
    batch = local.rollout(["a fox", "a jay"], lora=adapter, n=N, seed=0, window=[0, 8], images=False, **chosen)
    gap = print_gaps(model, batch, list(dict.fromkeys((size, 1, N))))
    if local.config.deterministic and not local.config.compile:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            print(f"  with another attention kernel in the trainer: {rlserve.check_parity(model, batch[:4]).gap:.1e}")
    if gap and (local.config.compile or local.config.deterministic):
        raise SystemExit(f"the gap is {gap:g} at the rollout's own batch size, and should be 0")


def print_swap(manager, bare, model, rounds):
    def swap():
        fresh = read_adapter(model, table=manager.table)
        fresh.check_finite()
        [old] = manager.cache.digests()
        manager.cache.put(fresh)
        manager.activate([(fresh, 1.0)])
        manager.cache.discard(old)

    contenders = {"diffusers": diffusers_swap(bare, model), "rlserve": lambda _: models.nudge(model) or timed(swap)}
    print(" swapping the adapter in one process")
    compare(in_turns(contenders, rounds, warm_up=3), "diffusers", "rlserve")


def other_family(checkpoint, device, args):
    """The trainer's own sampling is written for SD3, so here the engines are compared with each other."""
    held = load_denoisers(checkpoint, torch.bfloat16 if device == "cuda" else torch.float32)
    held = {name: models.with_lora(each.to(device), targets=toys.ATTENTION) for name, each in held.items()}
    model = held if "transformer_2" in held else next(iter(held.values()))
    adapter = read_adapter(model)
    chosen = {"steps": STEPS} | dict.fromkeys(("height", "width"), 512 if device == "cuda" else 16)
    for name, (settings, _) in ENGINES.items():
        print(f"\n {name}", flush=True)
        with engine(checkpoint, device, max_batch_size=N, **settings) as local:
            check_gap(local, model, adapter, **chosen)

            def turn(number, local=local):
                return timed(lambda: local.rollout(**work(number, False), lora=adapter, window=[2, 3], **chosen))

            print(f" {SEPARATE.title}: {statistics.median(in_turns({name: turn}, args.rounds)[name]):.2f} s")


def run(folder, args):
    gpu = torch.cuda.is_available()
    device, checkpoint = "cuda" if gpu else "cpu", args.model or folder
    if args.model is None:
        size = {"num_layers": 1, "dual_attention_layers": ()} if args.toy else models.SMALL
        pipe = models.medium(device) if gpu and not args.toy else toys.pipeline("sd3", **size)
        pipe.save_pretrained(folder)
    elif diffusers.DiffusionPipeline.load_config(args.model)["_class_name"] == "StableDiffusion3Pipeline":
        pipe = diffusers.StableDiffusion3Pipeline.from_pretrained(args.model, dtype=torch.bfloat16 if gpu else None)
    else:
        return other_family(args.model, device, args)
    pipe.to(device, torch.bfloat16 if gpu else torch.float32)
    bare = copy.deepcopy(pipe.transformer)
    model = models.with_lora(pipe.transformer)
    adapter = read_adapter(model)
    # In bf16 the rounding of another batch shape grows over ten steps, so images only agree roughly.
    levels = 1 if not gpu else None if args.model else 32
    for name, (settings, cases) in ENGINES.items():
        print(f"\n {name}", flush=True)
        # These are the sizes that the engine chooses by itself for the benchmarks' models.
        with engine(checkpoint, device, max_batch_size=2 * N if gpu else 2, **settings) as local:
            check_gap(local, model, adapter, **options(pipe))
            rollouts = {name: partial(local.rollout, lora=adapter)}
            trainers = {"compiled trainer": compiled_trainer(pipe)} if name == "compile" else None
            for case, target in cases.items():
                against_own_sampling(pipe, case, rollouts, {name: target * gpu}, args.rounds, levels, trainers)
            if name == "compile":
                tree_against_flat(local, args.rounds, lora=adapter, **options(pipe))
            if name == "rlserve":
                print_swap(local.manager, bare, model, args.rounds)
