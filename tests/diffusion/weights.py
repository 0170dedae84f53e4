"""Versions with whole tensors, each beside the diffusers pipeline that has the same weights."""

from dataclasses import replace

import torch

from rlserve.config import parse
from rlserve.diffusion.plan import make_plan
from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import Scaled
from rlserve.lora.table import LayerTable
from rlserve.weights.mirror import Mirror
from rlserve.weights.packing import pack_full, pack_trained
from rlserve.weights.value import Bucket, Weights, WholeTensors


def tune(model, seed, only=""):
    """Moves the weights whose names start with `only`."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.startswith(only):
                weight += 0.03 * torch.randn(weight.shape, generator=generator).to(weight)
    return model


def full(model, only="", table=None):
    pairs = [pair for pair in model.state_dict().items() if pair[0].startswith(only)]
    buckets = pack_full(pairs, (table or LayerTable.of(model)).tensors, frozen=bool(only))
    return Weights(whole=WholeTensors.of(buckets, full=True))


def with_whole(lora, tensors):
    return Adapter(read_adapter(lora).branches, pack_trained(tensors))


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def holds(model, state):
    return all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


def submit(local, kind, prompts, stack=(), caller="", **options):
    """A member of `stack` is a `Weights`, or one with its scale."""
    plan = make_plan(parse(kind, {"prompts": prompts, **options}), local.engine.profile, local.config)
    members = tuple(Scaled(*each) if isinstance(each, tuple) else Scaled(each, 1.0) for each in stack)
    return local.engine.submit(replace(plan, caller=caller), members)


def nudge(model, seed, share=0.02):
    """Changes a share of the weights' values, as a step of RL does in bfloat16."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += (0.1 * (torch.rand(weight.shape, generator=generator) < share)).to(weight) * (-1) ** seed
    return model


def as_deltas(model, count):
    """Nudges the model `count` times. Gives each version with its state: the first whole, and the others as deltas."""
    table, mirror, buckets = LayerTable.of(model).tensors, None, []
    for seed in range(count):
        state = copy_of(nudge(model, seed))
        sent = list((mirror := Mirror(mirror)).pack(state.items(), table, False))
        sent = [each if buckets else Bucket(each.spec, each.data.clone()) for each in sent]  # as sending them would
        mirror.specs = [each.spec for each in mirror.buckets()]
        changed = zip(mirror.specs, sent, buckets, strict=False)
        buckets = [Bucket(spec, torch.from_numpy(each.runs), base) for spec, each, base in changed] or sent
        yield Weights(whole=WholeTensors.of(buckets, full=True)), state
