"""Whether a model's own tensors are the full weights that made a batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rlserve.diffusion.batch import AdapterStamp, Batch
from rlserve.diffusion.families import family_class
from rlserve.diffusion.families.base import ONLY_DENOISER
from rlserve.errors import AdapterError
from rlserve.training.parity.adapters import label
from rlserve.weights.keys import DENOISER_PREFIXES, canonical_name, component
from rlserve.weights.models import NO_ADAPTER, ModelWalk, denoiser_roots
from rlserve.weights.packing import pack_full
from rlserve.weights.sharding import RANKS_TIMEOUT
from rlserve.weights.sources import named_tensors
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import Weights


def other_full_weights(model: nn.Module, batch: Batch, member: AdapterStamp, within_tolerance: bool) -> dict[str, str]:
    """Every rank of a sharded model must call this.

    A version's digest covers only the tensors that were sent, and a batch doesn't say which those were. So another
    digest is proof only if the model trains them all. Otherwise it counts once the log-probs differ too.
    """
    denoisers = {prefix: found for prefix, root in denoiser_roots(model).items() if (found := _unwrapped(root))}
    if not denoisers:
        return {}
    with torch.device("meta"):
        plain = {prefix: _diffusers_class(each).from_config(each.config) for prefix, each in denoisers.items()}
    table = TensorTable.of(plain).cast(batch.settings.dtype)
    trained = {
        canonical_name(prefix + name)
        for prefix, part in ModelWalk(model, NO_ADAPTER).parts.items()
        for name, tensor in part.tensors.items()
        if tensor.requires_grad
    } & table.tensors.keys()
    source = f"the batch is from {label(member)} (digest {member.digest[:8]})"
    try:
        if any(_digest(model, table, sent) == member.digest for sent in _likely_sent(table, trained)):
            return {}
    except AdapterError as error:
        return {"full_weights": f"{source}, but {error}."}
    two = family_class(batch.settings.family).denoiser_at(0.0, batch.settings) != ONLY_DENOISER
    parameters = {prefix + name for prefix, each in plain.items() for name, _ in each.named_parameters()}
    certain = parameters <= trained and len(denoisers) > two
    if within_tolerance and not certain:
        return {}
    unless = "" if certain else ", unless other tensors were frozen in that publish"
    return {
        "full_weights": f"{source}, and the model holds other full weights{unless}. "
        "Did the optimiser step after the publish, or was an older copy published?"
    }


def _likely_sent(table: TensorTable, trained: set[str]) -> Iterator[frozenset[str]]:
    """All tensors, one denoiser's, or those that are trained."""
    by_denoiser = [[name for name in table.tensors if component(name) == prefix] for prefix in DENOISER_PREFIXES]
    return filter(None, dict.fromkeys(map(frozenset, [table.tensors, *by_denoiser, trained])))


def _digest(model: nn.Module, table: TensorTable, sent: frozenset[str]) -> str:
    """The one that publishing those tensors would give."""
    with contextlib.closing(named_tensors(model, table, RANKS_TIMEOUT, ignore_adapters=True)) as pairs:
        buckets = pack_full((pair for pair in pairs if canonical_name(pair[0]) in sent), table, frozen=True)
        return Weights.of_full(bucket.spec for bucket in buckets).digest


def _unwrapped(root: nn.Module) -> Any:
    return next(filter(_diffusers_class, root.modules()), None)


def _diffusers_class(module: nn.Module) -> Any:
    """FSDP2 gives a model a class of its own."""
    classes = (cls for cls in type(module).__mro__ if not cls.__name__.startswith("FSDP"))
    return next((cls for cls in classes if hasattr(cls, "from_config")), None)
