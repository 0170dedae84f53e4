"""What a caller may ask for, and what a request gives each of its prompts: windows, seeds, latents and images.

The Python client and the HTTP routes validate with these same models.
"""

import json
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    WithJsonSchema,
    field_validator,
)
from pydantic_core import PydanticKnownError

from rlserve.config import MAX_LENGTH
from rlserve.diffusion.attachments import Attachment, InputImage, InputImages, Latents
from rlserve.diffusion.settings import ImageOptions, Prompt, RolloutOptions, Sampling, fingerprint
from rlserve.errors import InvalidRequestError

# These bounds hold for any service, and keep validation cheap. `make_plan` applies a service's own, lower limits.
MAX_SEED = 2**63 - 1
MAX_TEXT = 4096  # of any other string: a name, a digest or a path
_MAX_ENCODERS = 16
_MAX_METADATA = 1 << 16  # characters of JSON for one prompt


def _plain(value: Any, depth: int = 3) -> Any:
    """Ranges, tuples, tensors and arrays as lists and numbers. Validation refuses whatever lies below `depth`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if depth == 0 or not isinstance(value, list | tuple | range | dict):
        return value
    if len(value[: MAX_LENGTH + 1] if isinstance(value, range) else value) > MAX_LENGTH:
        raise PydanticKnownError("too_long", {"field_type": "List", "max_length": MAX_LENGTH, "actual_length": None})
    if isinstance(value, dict):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    if set(map(type, value)) <= {int, float, bool, str, type(None)}:  # there may be millions of token ids
        return value if isinstance(value, list) else list(value)
    return [_plain(item, depth - 1) for item in value]


def _one_or_many(value: Any) -> Any:
    value = _plain(value)
    many = isinstance(value, list) and not (value and isinstance(value[0], int))
    return value if many or value is None else [value]


def _prompt_form(value: Any) -> str | None:
    if isinstance(value, dict):
        fits = len(value) <= _MAX_ENCODERS and all(isinstance(ids, list) for ids in value.values())
        return "[ids by encoder]" if fits else None
    if isinstance(value, list):
        return "[ids]"
    return "[text]" if isinstance(value, str) else None


def _window_form(value: Any) -> str:
    return "[each]" if isinstance(value, list) and value and isinstance(value[0], list) else "[shared]"


def _json_object(value: Any) -> Any:
    """A copy as JSON would carry it, so that metadata is the same over Ray as over HTTP."""
    if not isinstance(value, dict):
        raise ValueError(f"each prompt's metadata is a dict, not a {type(value).__name__}")
    try:
        text = json.dumps(value, allow_nan=False, default=lambda array: array.tolist())
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"must be JSON, without NaN or objects of other classes ({error})") from None
    if len(text) > _MAX_METADATA:
        raise ValueError(f"is {len(text):,} characters of JSON; the limit for one prompt is {_MAX_METADATA:,}")
    return json.loads(text)


# Without fail_fast, pydantic builds an error for every bad entry: hundreds of bytes for each byte of the request.
_LIST = Field(max_length=MAX_LENGTH, fail_fast=True)
_FILLED_LIST = Field(min_length=1, max_length=MAX_LENGTH, fail_fast=True)

# A length makes pydantic encode the string, which also refuses a lone surrogate. That would crash the tokenizer.
Text = Annotated[str, Field(strict=True, max_length=MAX_TEXT)]
PromptText = Annotated[str, Field(strict=True, max_length=MAX_LENGTH)]
Int64 = Annotated[int, Field(ge=-MAX_SEED, le=MAX_SEED)]
Count = Annotated[int, Field(ge=1, le=MAX_SEED)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Seeds = Annotated[list[Seed], _FILLED_LIST, BeforeValidator(_plain)]
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], _FILLED_LIST]
# The call into Python lets other threads run between windows. pydantic would hold the GIL through all of them.
Steps = Annotated[list[Int64], _LIST, AfterValidator(lambda steps: steps)]

# A discriminator picks one alternative, so only that one's problem is reported. `explain` omits tags in brackets.
PromptField = Annotated[
    Annotated[PromptText, Tag("[text]")]
    | Annotated[TokenIds, Tag("[ids]")]
    | Annotated[dict[Text, TokenIds], Field(max_length=_MAX_ENCODERS), Tag("[ids by encoder]")],
    Discriminator(
        _prompt_form,
        custom_error_type="prompt_type",
        custom_error_message="a prompt is text, a list of token ids, or a dict with such a list for each text encoder",
    ),
]
Prompts = Annotated[list[PromptField], _FILLED_LIST, BeforeValidator(_one_or_many)]
Window = Annotated[
    Annotated[Steps, Tag("[shared]")] | Annotated[list[Steps], _LIST, Tag("[each]")],
    Discriminator(_window_form),
    BeforeValidator(_plain),
]
JsonObject = Annotated[Any, BeforeValidator(_json_object), WithJsonSchema({"type": "object", "maxProperties": 256})]
Metadata = Annotated[list[JsonObject], _FILLED_LIST, BeforeValidator(lambda x: [x] if isinstance(x, dict) else x)]
RewardNames = Annotated[
    list[Text], Field(max_length=64, fail_fast=True), BeforeValidator(lambda x: [x] if isinstance(x, str) else x)
]


class ImageRequest(ImageOptions):
    # The client's further arguments, which `explain` may suggest for a misspelt name.
    given_beside: ClassVar[tuple[str, ...]] = ("lora", "version", "min_version", "scale", "timeout")

    prompts: Prompts | None = None
    """One prompt or several, as text or token ids. For an unconditional model they only label the groups."""
    negative_prompt: Prompts | None = None
    """What guidance steers away from: one prompt for all prompts, or one for each."""
    input_images: InputImages | None = None
    """For each prompt, the images to edit or to start a video from. One list serves all prompts."""
    n: Count | None = None
    """Samples for each prompt."""
    seed: Seed | None = None
    """The samples' seeds are derived from it. By default it is random."""
    seeds: Seeds | None = None
    """The exact seed of each sample, grouped by prompt."""


class RolloutRequest(ImageRequest, RolloutOptions):
    window: Window | None = None
    """The steps that are stochastic and recorded, or such a list for each prompt. By default all but the last."""
    noise_seeds: Seeds | None = None
    """The exact seed of each sample's initial latent, or one for each prompt."""
    latents: Latents | None = None
    """The initial latents themselves: one for each sample, one for each prompt, or one for all."""
    images: bool = True
    """False leaves the images out of the reply, and skips decoding unless a reward needs them."""
    means: bool = False
    """Record each recorded step's mean too."""
    metadata: Metadata | None = None
    """A JSON object for each prompt. It goes to the rewards, and comes back in the batch."""
    rewards: RewardNames | None = None
    """Names of the service's rewards, which score every sample."""
    allow_unscored: bool = False
    """An image that a reward declines to score gets NaN. Otherwise it fails the request."""
    held_out: bool = False
    """These samples evaluate the policy and don't train it. The live page plots their rewards separately."""

    @field_validator("noise_level")
    @classmethod
    def _not_vanishing(cls, level: float | None) -> float | None:
        if level and level < 1e-6:
            raise ValueError("must be 0 or at least 1e-6: less is lost in fp32")
        return level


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
    if sampling.branches is not None and sampling.noise_level == 0:
        raise InvalidRequestError("at noise_level 0 a tree's samples would all be equal: raise it", "noise_level")
    return per_prompt(windows, prompts, "window")


def group_size(request: ImageRequest) -> int:
    count = len(request.prompts or [""])
    n = request.n
    if isinstance(request, RolloutRequest) and request.branches is not None:
        n = 1
        for children in request.branches:
            n *= children
            if not 1 <= n <= MAX_SEED:
                raise InvalidRequestError("each of branches must be at least 1, and their product is n", "branches")
        if request.n not in (None, n):
            message = f"n is {request.n}, but branches make {n} samples: n is their product"
            raise InvalidRequestError(message, "branches")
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
