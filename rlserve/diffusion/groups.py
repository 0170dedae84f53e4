"""What a request gives each of its prompts: windows, seeds, latents, images and metadata."""

import json
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlserve.diffusion.attachments import Attachment, InputImage
from rlserve.diffusion.request import MAX_SEED, ImageRequest, RolloutRequest
from rlserve.diffusion.settings import Prompt, Sampling, fingerprint
from rlserve.errors import InvalidRequestError


def by_group(request: RolloutRequest) -> list[RolloutRequest]:
    """One request for each prompt, which together give the very same samples."""
    prompts = request.prompts or [""]
    negatives = per_prompt(request.negative_prompt or [None], prompts, "negative_prompt")
    windows = per_prompt(_given_windows(request), prompts, "window")
    attached = zip(group_images(request), group_latents(request), strict=True)
    groups = zip(
        prompts, negatives, windows, group_metadata(request, prompts), group_seeds(request), attached, strict=True
    )
    return [
        request.model_copy(
            update={
                "prompts": request.prompts and [prompt],
                "negative_prompt": request.negative_prompt and [negative],
                "window": window,
                "metadata": request.metadata and [row],
                "seed": None,
                "seeds": [seed for seed, _ in pairs],
                "noise_seeds": None if latents else [noise_seed for _, noise_seed in pairs],
                "latents": latents[: 1 if len(set(latents)) == 1 else None] or None,
                "input_images": request.input_images and [images],
            }
        )
        for prompt, negative, window, row, pairs, (images, latents) in groups
    ]


def repeat_numbers(requests: Sequence[RolloutRequest]) -> list[int]:
    """For each of `by_group`'s requests, how many so far ask for the same samples. A group's id ends with this."""
    repeats: Counter[str] = Counter()
    numbers = []
    for each in requests:
        attached = [array.key for array in (*group_images(each)[0], *group_latents(each)[0])]
        seeds = each.seeds, each.noise_seeds
        content = fingerprint(
            each.prompts, each.negative_prompt, sorted(each.window or []), each.metadata, seeds, attached
        )
        repeats[content] += 1
        numbers.append(repeats[content])
    return numbers


def group_metadata(request: RolloutRequest, prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
    if request.metadata is None:
        return [{} for _ in prompts]
    if len(request.metadata) != len(prompts):
        raise InvalidRequestError(
            f"metadata has {len(request.metadata)} entries for {len(prompts)} prompts", "metadata"
        )
    return request.metadata


def per_prompt(values: Sequence[Any], prompts: Sequence[Any], name: str) -> list[Any]:
    if len(values) not in (1, len(prompts)):
        raise InvalidRequestError(f"{name} has {len(values)} entries; give 1, or {len(prompts)}: one a prompt", name)
    return list(values) * (len(prompts) // len(values))


def _given_windows(request: RolloutRequest) -> list[Any]:
    """The request's window as a list of one, or of one for each prompt."""
    return request.window if request.window and isinstance(request.window[0], list) else [request.window]


def group_windows(request: RolloutRequest, sampling: Sampling, prompts: Sequence[Prompt]) -> list[tuple[int, ...]]:
    given = _given_windows(request)
    per_prompt(given, prompts, "window")  # the count and the lengths come first, since sorting is what takes time
    if any(len(each or ()) > sampling.steps for each in given):
        raise InvalidRequestError(f"a window must name distinct steps from 0 to {sampling.steps - 1}", "window")
    windows = [tuple(range(sampling.steps - 1) if each is None else sorted(each)) for each in given]
    for window in windows:
        if len(set(window)) < len(window) or any(not 0 <= step < sampling.steps for step in window):
            raise InvalidRequestError(
                f"window {list(window)} must name distinct steps from 0 to {sampling.steps - 1}", "window"
            )
        if len(window) != len(windows[0]):
            raise InvalidRequestError("every prompt's window must have the same number of steps", "window")
    if sampling.branches is not None and len(sampling.branches) != len(windows[0]):
        raise InvalidRequestError(
            f"branches has {len(sampling.branches)} entries, but the window has {len(windows[0])} steps: "
            "give one entry for each recorded step",
            "branches",
        )
    if windows[0] and sampling.noise_level == 0:
        raise InvalidRequestError("noise_level 0 leaves no variance to record: raise it, or pass window=[]", "window")
    return per_prompt(windows, prompts, "window")


def group_size(request: ImageRequest) -> int:
    count = len(request.prompts or [""])
    n = request.n
    if isinstance(request, RolloutRequest) and request.branches is not None:
        n = _tree_size(request, request.branches)
    if request.seeds is None:
        return n or 1
    if request.seed is not None:
        raise InvalidRequestError("give seed or seeds, not both", "seeds")
    n = n or max(len(request.seeds) // count, 1)
    if len(request.seeds) != count * n:
        raise InvalidRequestError(f"{len(request.seeds)} seeds for {count} prompts × n={n} samples", "seeds")
    return n


def group_seeds(request: ImageRequest) -> list[list[tuple[int, int]]]:
    """For each prompt, its samples' (seed, noise seed)."""
    prompts, n = request.prompts or [""], group_size(request)
    count = len(prompts) * n
    seed = secrets.randbits(31) if request.seed is None else request.seed
    rollout = request if isinstance(request, RolloutRequest) else None
    if request.seeds is not None:
        seeds = request.seeds
    elif rollout:
        # 32 bits, because a CPU generator ignores the rest.
        encoded = (json.dumps(prompt, sort_keys=True).encode() for prompt in prompts)
        seeds = [int(fingerprint(seed, p, at, i)[:8], 16) for at, p in enumerate(encoded) for i in range(n)]
    elif seed + count - 1 > MAX_SEED:
        raise InvalidRequestError(f"seed + {count - 1} overflows; seeds end at {MAX_SEED}", "seed")
    else:
        seeds = list(range(seed, seed + count))

    noise = seeds
    if rollout and rollout.noise_seeds is not None:
        noise = rollout.noise_seeds
        if len(noise) != count:
            noise = [each for each in per_prompt(noise, prompts, "noise_seeds") for _ in range(n)]
        if starts_together(rollout) and any(noise[i] != noise[i - i % n] for i in range(count)):
            raise InvalidRequestError(
                "same_noise or branches conflicts with noise_seeds that differ in a group", "noise_seeds"
            )
    elif rollout and starts_together(rollout):
        noise = [seeds[i - i % n] for i in range(count)]
    for name, values in (("seeds", seeds), ("noise_seeds", noise)):
        if len({value % 2**32 for value in values}) < len(set(values)):
            raise InvalidRequestError(f"two {name} differ only above bit 32, which torch's generator ignores", name)
    repeated = (len(set(seeds[start : start + n])) < n for start in range(0, count, n))
    if rollout and rollout.branches and request.seeds and any(repeated):
        raise InvalidRequestError("the seeds of a tree must differ, or two children would get one noise", "seeds")
    pairs = list(zip(seeds, noise, strict=True))
    return [pairs[start : start + n] for start in range(0, count, n)]


def starts_together(request: RolloutRequest) -> bool:
    """Whether a prompt's samples start from one latent."""
    return request.same_noise or request.branches is not None


def group_images(request: ImageRequest) -> list[list[InputImage]]:
    return per_prompt(request.input_images or [[]], request.prompts or [""], "input_images")


def group_latents(request: ImageRequest) -> list[list[Attachment]]:
    """For each prompt, its samples' initial latents; or [] if their seeds draw them."""
    prompts, n = request.prompts or [""], group_size(request)
    if not isinstance(request, RolloutRequest) or request.latents is None:
        return [[] for _ in prompts]
    latents = request.latents
    if request.noise_seeds is not None:
        raise InvalidRequestError("give latents or noise_seeds, not both", "latents")
    if len(latents) in (1, len(prompts)):
        return [[each] * n for each in per_prompt(latents, prompts, "latents")]
    if len(latents) != len(prompts) * n:
        raise InvalidRequestError(
            f"latents has {len(latents)} rows; give 1, {len(prompts)} (one a prompt) or {len(prompts) * n} "
            "(one a sample) along its first axis",
            "latents",
        )
    groups = [latents[start : start + n] for start in range(0, len(latents), n)]
    if starts_together(request) and any(each.key != group[0].key for group in groups for each in group):
        raise InvalidRequestError("same_noise or branches conflicts with latents that differ in a group", "latents")
    return groups


def _tree_size(request: RolloutRequest, branches: Sequence[int]) -> int:
    n = 1
    for count in branches:
        n *= count
        if not 1 <= n <= MAX_SEED:
            raise InvalidRequestError("each of branches must be at least 1, and their product is n", "branches")
    if request.n not in (None, n):
        raise InvalidRequestError(f"n is {request.n}, but branches make {n} samples: n is their product", "branches")
    return n
