"""A reply must answer the request that was sent, whatever a proxy, a cache or a shared socket has done on the way."""

import secrets
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from rlserve.config import DEFAULT_ADAPTER
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.groups import by_group, group_images, group_latents, group_seeds, group_size, starts_together
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import RLServeError
from rlserve.protocol.messages import LoraStack
from rlserve.protocol.replies import AdapterStatus, Scores

Comparison = tuple[str, Any, Any]  # what is compared, the value asked for, and the value in the reply


def seeded(request: ImageRequest) -> ImageRequest:
    """The request with a random seed if it had none, so that its reply can be told from any other."""
    if request.seed is None and request.seeds is None:
        return request.model_copy(update={"seed": secrets.randbits(31)})
    return request


def check_record(record: AdapterStatus, **asked: Any) -> AdapterStatus:
    for what, value in asked.items():
        _require_equal(what, value, record.get(what))
    return record


def check_scores(reply: Scores, name: str, images: int) -> list[float]:
    _require_equal("reward", name, reply.get("name"))
    _require_equal("number of scores", images, len(reply.get("rewards", ())))
    return reply["rewards"]


def check_batch(batch: Batch, request: ImageRequest, stack: LoraStack) -> Batch:
    """`request` is one that `seeded` gave."""
    for comparisons in (_adapters(batch, stack), _settings(batch, request), _samples(batch, request)):
        for comparison in comparisons:
            _require_equal(*comparison)
    return batch


def _require_equal(what: str, asked: Any, got: Any) -> None:
    if asked != got:
        raise RLServeError(
            f"the reply doesn't answer this request: its {what} should be {asked!r:.200}, and is {got!r:.200}. "
            "Is a proxy or a cache mixing replies up?"
        )


def _adapters(batch: Batch, stack: LoraStack) -> Iterator[Comparison]:
    optional = len(stack) == 1 and not stack[0].model_dump(exclude_none=True)  # the start-up adapter, if there is one
    if not stack or (optional and batch.name is None):
        yield "adapter", (None, None, None), (batch.name, batch.version, batch.digest)
        return
    yield "having an adapter", True, batch.digest is not None
    yield "number of adapters", len(stack), len(batch.adapters)
    for member, stamp in zip(stack, batch.adapters, strict=True):
        if member.name is None and member.local_path is not None:  # the service names it after the path
            yield "having an adapter", True, stamp.name is not None
        else:
            yield "adapter", member.name or DEFAULT_ADAPTER, stamp.name
        if member.version is not None:
            yield "version", member.version, stamp.version
        if member.min_version is not None:
            yield "least version", member.min_version, min(stamp.version or 0, member.min_version)
        if member.digest is not None:
            yield "digest", member.digest, stamp.digest
        if member.scale is not None or stamp.name != DEFAULT_ADAPTER:  # whose usual scale is a setting of the service
            yield "scale", 1.0 if member.scale is None else member.scale, stamp.scale


def _settings(batch: Batch, request: ImageRequest) -> Iterator[Comparison]:
    rollout = isinstance(request, RolloutRequest)
    yield "being a rollout", rollout, batch.settings.sampler is not None
    yield "having images", getattr(request, "images", True), batch.pixels is not None
    for field in fields(batch.settings):
        if (asked := getattr(request, field.name, None)) is not None:
            if field.name == "same_noise" and isinstance(request, RolloutRequest):
                asked = starts_together(request)
            yield field.name, asked, getattr(batch.settings, field.name)


def _samples(batch: Batch, request: ImageRequest) -> Iterator[Comparison]:
    prompts = request.prompts or [""]
    negatives: list[Any] = request.negative_prompt or [None]
    size = group_size(request)
    yield "number of samples", len(prompts) * size, len(batch)
    yield "list of prompts", prompts, batch.prompts
    yield "list of negative prompts", negatives * (len(prompts) // len(negatives)), batch.negative_prompts
    digests = [[image.key for image in images] for images in group_images(request)]
    yield "list of input images", digests, batch.input_digests
    yield "prompt_index", [i // size for i in range(len(batch))], batch.prompt_index.tolist()
    if not isinstance(request, RolloutRequest):
        first = request.seed or 0
        yield "list of seeds", request.seeds or list(range(first, first + len(batch))), batch.seeds.tolist()
        return
    yield "list of metadata", request.metadata or [{}] * len(prompts), batch.metadata
    yield "having means", request.means, batch.means is not None
    yield "list of rewards", sorted(set(request.rewards or ())), sorted(batch.rewards)
    groups = by_group(request)
    yield "list of seeds", [seed for group in groups for seed in group.seeds or ()], batch.seeds.tolist()
    noise_seeds = [seed for pairs in group_seeds(request) for _, seed in pairs]
    yield "list of noise seeds", noise_seeds, batch.noise_seeds.tolist()
    if request.window is not None:
        windows = [sorted(group.window or ()) for group in groups for _ in range(size)]
        yield "window", windows, batch.step_indices.tolist()
    if request.branches is not None:
        yield "list of leaves", [i % size for i in range(len(batch))], _listed(batch.leaves)
    if request.latents is not None and batch.step_indices.numel():
        yield "list of samples that start from another latent", [], _from_other_latents(batch, request)


def _listed(tensor: Any) -> Any:
    return None if tensor is None else tensor.tolist()


def _from_other_latents(batch: Batch, request: RolloutRequest) -> list[int]:
    """A batch only holds a sample's initial latent if step 0 was recorded."""
    given = [latent.array for latents in group_latents(request) for latent in latents]
    first = batch.states[:, 0] if batch.state_index is None else batch.states[batch.state_index[:, 0]]
    steps = batch.step_indices[:, 0].tolist()
    return [i for i, step in enumerate(steps) if step == 0 and not np.array_equal(given[i], first[i].numpy())]
