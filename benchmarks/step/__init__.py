"""Whole steps of `rlserve train` and of Flow-Factory's trainer, in turns, on one model, recipe and dtype."""

import contextlib
import gc
import importlib.util
import statistics
import time
from collections import Counter
from functools import partial
from operator import attrgetter

import torch

import rlserve
from benchmarks import models
from benchmarks.measure import compare, in_turns
from benchmarks.step import ours
from benchmarks.step.flops import real_size_costs
from benchmarks.step.recipe import GROUPS, STEPS, WINDOW, N, make_recipe
from benchmarks.step.turns import Trainer
from rlserve.training.config import load_config

# Each recipe's settings in `rollout`, and its target for Flow-Factory's time over ours.
RECIPES = {
    "separate": ({"same_noise": False}, "≥ 1.25"),
    "shared": ({"same_noise": True}, "≥ 1.8"),
    "draft": ({"same_noise": True, "draft": True}, "≥ 2.5"),
}
SAMPLES = GROUPS * N
REPORT_SECONDS = 1.0  # between a replica's reports of its counters


def run(folder, args):
    recipe = make_recipe(folder / "model", args)
    gc.collect()
    torch.cuda.empty_cache()
    names = [name for name in RECIPES if name in args.recipes]
    # This refuses a wrong override before anything starts.
    configs = [load_config(ours.job(recipe, name, RECIPES[name][0]), args.set) for name in names]
    if configs[0].rollout.staleness:
        raise SystemExit("with rollout.staleness a job would sample outside its turn, where nothing is timed")
    if importlib.util.find_spec("flow_factory"):
        peer, module = "Flow-Factory", "flow_factory"
        print(" the baseline is Flow-Factory's own GRPO trainer")
    else:
        peer, module = "plain loop", "plain"
        print(" the baseline is a plain loop on diffusers and PEFT, since flow_factory can't be imported")

    with contextlib.ExitStack() as service, contextlib.ExitStack() as processes:
        address = client = None
        if not args.no_ray:
            import ray

            address = ray.get_runtime_context().gcs_address
        # The trainers import their libraries while the service starts.
        trainers = {peer: processes.enter_context(Trainer(f"{__name__}.{module}", recipe, folder / module))}
        for name in names:
            options = {"rollout": RECIPES[name][0], "overrides": args.set, "address": address}
            trainers[name] = processes.enter_context(Trainer(ours.__name__, recipe, folder / name, **options))
        settings = configs[0].service_settings()
        if address:
            settings = {"replicas": 2, "port": 0, "gpus_per_replica": models.SHARE, "dtype": recipe.dtype} | settings
            client = service.enter_context(rlserve.launch(recipe.model, **settings))
        sampler = f"{settings['replicas']} replicas on Ray" if client else "an engine in the trainer's process"
        print(f" rlserve samples on {sampler}" + "".join(f", {each}" for each in args.set), flush=True)
        steps = take_turns(trainers, peer, client, args.rounds)

    check_same_work(steps, peer)
    print_times(steps, peer)
    print_flops(steps, peer)


def take_turns(trainers, peer, client, rounds):
    """Gives each trainer's timed steps. Those of rlserve include the rows and the images of its replicas."""
    counted = {}  # the totals so far of the shared service, or of each trainer's own engine
    fallbacks = set()

    def turn(name, number):
        step = trainers[name].step()
        if name != peer:
            before = counted.get(client or name, Counter())
            now = service_counts(client, before, fallbacks, first=number == 0) if client else step.engine_counts
            counted[client or name], added = now, now - before
            # A replica counts a guided sample's step as one row.
            step.replica_rows = 2 * added["forward_rows"] - added["unguided_rows"]
            step.forward_rows += step.replica_rows
            step.images += added["samples"]
            fallbacks.update(step.fallbacks)
        print(f"  {f'round {number}' if number else 'start-up'}, {name}: {step.seconds:.2f} s", flush=True)
        return step

    steps = in_turns({name: partial(turn, name) for name in trainers}, rounds)
    for reason in sorted(fallbacks):
        print(f" FALLBACK: {reason}")
    return steps


def service_counts(client, before, fallbacks, first):
    """The replicas' totals, once they have reported the step's samples. It adds their fallbacks to the set."""
    if first:  # a job may draw further samples to check its model, so their number says nothing yet
        time.sleep(2 * REPORT_SECONDS)
    deadline = time.monotonic() + 30 * REPORT_SECONDS
    while time.monotonic() < deadline:
        totals = Counter()
        for replica in client.status()["replicas"]:
            totals.update(replica.get("counts", {}))
            fallbacks.update(replica.get("fallbacks", ()))
        if totals["samples"] >= before["samples"] + SAMPLES:
            return totals
        time.sleep(REPORT_SECONDS / 10)
    raise SystemExit(f"the replicas counted {totals['samples'] - before['samples']} of a step's {SAMPLES} samples")


def check_same_work(steps, peer):
    """Every trainer must have trained the same model on the same inputs, and the baseline on the recipe's rows."""
    sampled, trained = 2 * SAMPLES * STEPS, 2 * SAMPLES * len(WINDOW)
    for name, own in steps.items():
        for step in own:
            found = step.trained | {"images": step.images, "optimiser steps": step.optimizer_steps}
            wanted = steps[peer][0].trained | {"images": SAMPLES, "optimiser steps": 1}
            if name == peer:
                found |= {"forward rows": step.forward_rows, "backward rows": step.backward_rows}
                wanted |= {"forward rows": sampled + trained, "backward rows": trained}
            elif name == "separate":  # its update may leave out rows that add nothing to the gradient
                found["sampled rows"], wanted["sampled rows"] = step.replica_rows, sampled
            if found != wanted:
                raise SystemExit(f"{name} did other work, so the timings mean nothing: {found}, and not {wanted}")
    print(" all trained on the same: " + ", ".join(f"{key} {value}" for key, value in steps[peer][0].trained.items()))


def print_times(steps, peer):
    def each_round(field):
        return {name: [getattr(step, field) for step in own] for name, own in steps.items()}

    print(" median seconds")
    for name in steps:
        parts = {"step": "seconds", "sampling": "sampling_seconds", "update": "update_seconds"}
        line = ", ".join(f"{part} {statistics.median(each_round(field)[name]):.2f}" for part, field in parts.items())
        last = steps[name][-1]
        print(f"  {name}: {line} (on {last.threads} threads, at most {last.micro_batch_rows} rows in a pass)")
    print(" a whole step, with separate noise, shared noise, or shared noise and draft steps")
    for name in steps:
        if name != peer:
            compare(each_round("seconds"), peer, name, RECIPES[name][1])
    if {"shared", "draft"} <= steps.keys():
        print(" the rollout alone")
        compare(each_round("sampling_seconds"), "shared", "draft", "≥ 1.4")


def print_flops(steps, peer):
    def mean(name, value):
        return statistics.fmean(map(value, steps[name]))

    costs = real_size_costs()
    forward, backward, image = (f"{each / 1e12:.2f}" for each in costs)
    print(
        f" TFLOP on SD3.5-medium at 512×512: {forward} for a row, {backward} for its backward pass, {image} to decode"
    )
    for name in steps:
        rows = (f"{mean(name, attrgetter(f'{each}_rows')):g} {each}" for each in ("forward", "backward"))
        line = f"  {name}: {' and '.join(rows)} rows, {mean(name, costs.of) / 1e12:.0f} TFLOP"
        if name != peer:
            line += f", {mean(name, costs.of) / mean(peer, costs.of):.1%} of the baseline's"
        print(line + ", target ≤ 45%" * (name == "draft"), flush=True)
