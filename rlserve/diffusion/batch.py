"""A batch of samples with all that a trainer needs to score them, and its form as a safetensors file.

The same file is saved to disk and sent over HTTP. For the object store, see `protocol/messages.py:pack`.
"""

from __future__ import annotations

import base64
import io
import json
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from html import escape
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import Tensor

from rlserve.diffusion.families.base import FROM_IMAGES, Conditioning
from rlserve.diffusion.samplers import Schedule
from rlserve.diffusion.settings import Prompt, Settings
from rlserve.errors import InvalidRequestError
from rlserve.files import failing_as, replacing

_NAMED_PER_SAMPLE = ("rewards", "extras")  # dicts of tensors with a row for each sample
_PER_PROMPT = ("prompts", "negative_prompts", "conditioning", "group_ids", "metadata", "input_digests", "truncated")
_SHOWN = 32  # samples in a notebook's view

# Every format is read, and only this one is written. docs/reference/formats.md says what each of them added.
FORMAT = 4
METADATA_KEY = "rlserve.batch"
# The fields that go into the JSON header as they are. A file from an earlier release may lack the added ones.
_PLAIN = ("prompts", "negative_prompts", "group_ids", "name", "version", "digest", "step")
_ADDED = ("input_digests", "timings", "metadata", "base_checksum", "truncated", "rounded_checksums", "kernels")


class AdapterStamp(NamedTuple):
    """One version that made a batch, as the replica stamped it."""

    name: str | None
    version: int | None
    digest: str
    scale: float
    step: int | None = None
    full: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """N samples of P prompts, with W recorded steps each, all from the same versions."""

    # `Any` stands for None, so that a trainer's code needn't check for it to pass a type checker.
    images: Tensor | Any  # uint8 [N, 3, H, W]; None if they were left out, or are videos
    # fp32 [N, S, ...]: the latents before and after the recorded steps, each once. The samples of a tree have latents
    # in common, so there it is [M, ...], and `state_index` finds each sample's.
    states: Tensor
    final_latents: Tensor  # fp32 [N, ...]: the finished latents, before decoding
    log_probs: Tensor  # fp32 [N, W]; [N, 0] at noise_level 0, where a step has no density
    step_indices: Tensor  # [N, W]: which denoising steps were recorded
    seeds: Tensor  # [N]: each sample's seed, which decides the noise that its steps add
    noise_seeds: Tensor  # [N]: the seed of each sample's initial latent
    prompt_index: Tensor  # [N]: each sample's place in `prompts` and the other lists; indexing renumbers it
    prompts: list[Prompt]  # the P prompts, as text or token ids
    negative_prompts: list[Prompt | None]  # one for each prompt, or None
    conditioning: list[Conditioning]  # for each prompt, its embeddings and the denoiser's other inputs
    group_ids: list[str]  # for each prompt, an id for its group of samples
    settings: Settings  # the sampling settings with every default filled in, and the dtypes
    schedule: Schedule  # the timesteps and noise levels of all denoising steps
    name: str | None = None  # the name that sampled, or a stack's last; None for the base model
    version: int | None = None  # that name's version
    digest: str | None = None  # the hash of that version's weights
    step: int | None = None  # the trainer's step that was published with that version
    # [N]: the place of each sample's prompt in the request, which indexing keeps. By default `prompt_index`.
    positions: Tensor = None  # type: ignore[assignment]
    base_checksum: str | None = None  # a hash of the replica's denoiser, for `check_parity`
    metadata: list[dict[str, Any]] = field(default_factory=list)  # for each prompt, as the request gave it
    means: Tensor | None = None  # fp32 [N, W, ...]: the mean of each recorded step, if asked for
    rewards: dict[str, Tensor] = field(default_factory=dict)  # fp32 [N] by NAME, and named outputs by NAME/KEY
    extras: dict[str, Tensor] = field(default_factory=dict)  # the caller's own [N, ...], from `with_extras`
    videos: Tensor | None = None  # uint8 [N, T, 3, H, W], from a video model
    input_digests: list[list[str]] = field(default_factory=list)  # for each prompt, a hash of each input image
    leaves: Tensor | None = None  # [N]: in a tree, each sample's place among the samples of its prompt
    state_index: Tensor | None = None  # [N, S]: in a tree, each sample's rows of `states`
    adapters: tuple[AdapterStamp, ...] = ()  # every member of the stack, in order
    # The seconds in each phase of the request that it came from. A part of a batch has that batch's timings.
    timings: dict[str, float] = field(default_factory=dict)
    # For each prompt, whether it was cut at the text encoder's limit. All False in a file that was saved without it.
    truncated: list[bool] = field(default_factory=list)
    # From a float32 replica: what `base_checksum` would be in each half-precision dtype.
    rounded_checksums: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)  # the replica's device, and its libraries' versions

    def __post_init__(self) -> None:
        for name, blank in {"metadata": dict, "input_digests": list, "truncated": bool}.items():
            if not getattr(self, name):
                object.__setattr__(self, name, [blank() for _ in self.prompts])
        if len(self.adapters) <= 1 and self.digest is not None:
            full = any(each.full for each in self.adapters)
            only = AdapterStamp(self.name, self.version, self.digest, self.settings.lora_scale, self.step, full)
            object.__setattr__(self, "adapters", (only,))
        if self.positions is None:
            object.__setattr__(self, "positions", self.prompt_index.clone())

    @property
    def pixels(self) -> Tensor | None:
        """`images` or `videos`, whichever the model makes."""
        return self.images if self.videos is None else self.videos

    @property
    def reward_names(self) -> list[str]:
        """The keys of `rewards` that aren't named outputs, sorted."""
        return sorted(name for name in self.rewards if "/" not in name)

    @property
    def nodes(self) -> Tensor | None:
        """[N, W] for trees: equal where samples of one request took a recorded step together. Indexing keeps it."""
        if self.settings.branches is None:
            return None
        return torch.stack(edge_numbers(self.settings.branches, self.positions, self.leaves), dim=1)

    @property
    def latents(self) -> Tensor:
        """fp32 [N, W, ...]: the input of each recorded step."""
        return self._states_at(0)

    @property
    def next_latents(self) -> Tensor:
        """fp32 [N, W, ...]: the output of each recorded step, which `log_probs` scores."""
        return self._states_at(1)

    @property
    def timesteps(self) -> Tensor:
        """[N, W], on the scheduler's own scale."""
        return torch.tensor(self.schedule.timesteps, device=self.step_indices.device)[self.step_indices]

    @property
    def sigmas(self) -> Tensor | None:
        """fp32 [steps + 1] for flow models."""
        sigmas = self.schedule.sigmas
        return None if sigmas is None else torch.tensor(sigmas, dtype=torch.float32, device=self.states.device)

    def transition(self, j: int) -> tuple[Tensor, Tensor]:
        """`latents[:, j]` and `next_latents[:, j]`, without touching the other steps."""
        slots = self._slots()[:, [j]]
        return self._states_in(slots)[:, 0], self._states_in(slots + 1)[:, 0]

    def _states_in(self, slots: Tensor) -> Tensor:
        if self.state_index is not None:
            return self.states[self.state_index.gather(1, slots)]
        return self.states[torch.arange(len(self), device=self.states.device)[:, None], slots]

    def _slots(self) -> Tensor:
        """[N, W]: where each recorded step's input is among its sample's states."""
        # A step's input is the previous recorded step's output, unless there is a gap between them.
        strides = self.step_indices.diff(dim=1, prepend=self.step_indices[:, :1]).clamp(max=2)
        return strides.cumsum(dim=1)

    def _states_at(self, offset: int) -> Tensor:
        width = self.step_indices.shape[1]
        if self.state_index is None and self.states.shape[1] <= width + 1:
            return self.states[:, offset : offset + width]
        return self._states_in(self._slots() + offset)

    def __len__(self) -> int:
        return len(self.seeds)

    def __repr__(self) -> str:
        source = " + ".join(f"{each.name} v{each.version}" for each in self.adapters if each.name) or "the base model"
        return f"Batch({len(self)} samples, {len(self.prompts)} prompts, {self.step_indices.shape[1]} steps, {source})"

    def _repr_html_(self) -> str | None:
        """What a notebook shows: the first samples' pictures, under their prompts."""
        if self.pixels is None:
            return None
        html = [f"<pre>{escape(repr(self))}{f', the first {_SHOWN} shown' * (len(self) > _SHOWN)}</pre>"]
        for group in self[:_SHOWN].groups():
            # A notebook would typeset what stands between two dollar signs, except inside <pre>.
            html.append(f'<pre style="white-space: pre-wrap">{escape(str(group.prompts[0]))}</pre>')
            for i, picture in enumerate(group.pil()):
                lines = [f"seed {group.seeds[i]}", *(f"{name} {each[i]:.4g}" for name, each in group.rewards.items())]
                html.append(_figure(picture if isinstance(picture, list) else [picture], "\n".join(lines)))
        return "".join(html)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Batch:
        """The samples at an index, a slice, a list of indices or a mask, with only their own prompts."""
        rows: Any = index
        if not isinstance(index, slice):
            empty = isinstance(index, Sequence) and len(index) == 0  # torch would read an empty list as floats
            rows = torch.arange(len(self))[[] if empty else torch.as_tensor(index).cpu()].reshape(-1)
        elif index.step is not None and operator.index(index.step) < 0:
            rows = list(range(len(self))[index])
        changes = _as_fields({name: tensor[rows] for name, tensor in self._per_sample().items()})
        if self.state_index is None:
            changes["states"] = self.states[rows]
        else:
            kept, changes["state_index"] = changes["state_index"].unique(return_inverse=True)
            changes["states"] = self.states[kept]
        used, changes["prompt_index"] = changes["prompt_index"].unique(return_inverse=True)
        changes |= {name: [getattr(self, name)[p] for p in used.tolist()] for name in _PER_PROMPT}
        return replace(self, **changes)

    def _per_sample(self) -> dict[str, Tensor]:
        """Every tensor with a row for each sample, by its name in a file, such as `seeds` or `rewards.ocr`."""
        tensors = {name: value for name in _TENSORS if name != "states" and (value := getattr(self, name)) is not None}
        named = {f"{name}.{key}": value for name in _NAMED_PER_SAMPLE for key, value in getattr(self, name).items()}
        return tensors | named

    def with_extras(self, **tensors: Tensor) -> Batch:
        """A batch that also carries these [N, ...] tensors in `extras`, through indexing, joining and saving."""
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != (len(self),):
                given = list(tensor.shape) if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
                raise InvalidRequestError(f"{name} must be a tensor with {len(self)} rows, not {given}", name)
        return replace(self, extras=self.extras | tensors)

    def split(self, size: int) -> list[Batch]:
        """Pieces of at most `size` samples, in order."""
        if size < 1:
            raise InvalidRequestError(f"size must be at least 1, not {size}", "size")
        return [self[start : start + size] for start in range(0, len(self), size)]

    def groups(self) -> list[Batch]:
        """One batch for each prompt."""
        return [self[self.prompt_index == p] for p in range(len(self.prompts))]

    @staticmethod
    def concat(batches: Iterable[Batch]) -> Batch:
        """Joins batches of one version and the same settings. Pieces of a group become one group again."""
        parts = list(batches)
        if not parts:
            raise InvalidRequestError("there are no batches to join")
        first = parts[0]
        for part in parts:
            ours, theirs = first._identity(), part._identity()
            if key := next((key for key in ours if ours[key] != theirs[key]), None):
                raise InvalidRequestError(f"can't join batches whose {key} differs: {ours[key]} and {theirs[key]}")
        if len({part.base_checksum for part in parts} - {None}) > 1:
            raise InvalidRequestError("can't join batches that were sampled with different base weights")

        groups: dict[str, tuple[int, Batch, int]] = {}
        indices = []
        for part in parts:
            places = [groups.setdefault(key, (len(groups), part, p))[0] for p, key in enumerate(part.group_ids)]
            indices.append(part.prompt_index.new_tensor(places)[part.prompt_index])
        changes: dict[str, Any] = {"prompt_index": torch.cat(indices)}
        changes |= {name: [getattr(part, name)[p] for _, part, p in groups.values()] for name in _PER_PROMPT}
        changes |= _joined_states(parts)
        # The requests may have run side by side, so their timings don't add up. Keep those of the slowest.
        changes["timings"] = max((part.timings for part in parts), key=lambda timings: sum(timings.values()))
        changes["kernels"] = _joined_kernels(parts)
        # A reward may give a named output for only some samples.
        names = dict.fromkeys(f"rewards.{name}" for part in parts for name in part.rewards)
        lacking = [dict.fromkeys(names, torch.full_like(part.seeds, torch.nan, dtype=torch.float32)) for part in parts]
        tensors = [gaps | part._per_sample() for gaps, part in zip(lacking, parts, strict=True)]
        joined = {name: torch.cat([each[name] for each in tensors]) for name in tensors[0] if name not in changes}
        return replace(first, **changes, **_as_fields(joined))

    def _identity(self) -> dict[str, Any]:
        identity = {name: getattr(self, name) for name in ("name", "version", "digest")} | vars(self.settings)
        del identity["threads"]
        return identity | {
            "stack": [(each.name, each.version, each.digest, each.scale) for each in self.adapters],
            "window length": self.step_indices.shape[1],
            "images setting": self.pixels is not None,
            "means setting": self.means is not None,
            "list of rewards": self.reward_names,
            "list of extras": {key: list(value.shape[1:]) for key, value in self.extras.items()},
            "conditioning": sorted(key for key in next(iter(self.conditioning), {}) if FROM_IMAGES not in key),
        }

    def to(self, device: torch.device | str) -> Batch:
        """The batch with its tensors on `device`."""
        moved = _as_fields({name: tensor.to(device) for name, tensor in self._per_sample().items()})
        return replace(self.map_conditioning(lambda tensor: tensor.to(device)), states=self.states.to(device), **moved)

    def map_conditioning(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """The batch with `change` applied to each tensor of its conditioning."""
        return replace(self, conditioning=map_shared(self.conditioning, change))

    def pil(self) -> list[Any]:
        """The images, or a list of frames for each video. Their `info` has the seed and the batch's stamps."""
        if self.pixels is None:
            raise InvalidRequestError("this batch was sampled with images=False", "images")
        stamp = {"lora": self.name, "version": self.version, "digest": self.digest, "base_checksum": self.base_checksum}

        def picture(pixels: Any, seed: int) -> Image.Image:
            made = Image.fromarray(pixels)
            made.info.update(seed=seed, adapters=[each._asdict() for each in self.adapters], **stamp)
            return made

        samples = zip(self.pixels.movedim(-3, -1).cpu().contiguous().numpy(), self.seeds.tolist(), strict=True)
        if self.videos is None:
            return [picture(image, seed) for image, seed in samples]
        return [[picture(frame, seed) for frame in video] for video, seed in samples]

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file."""
        # safetensors refuses tensors that overlap, as views of one embedding may, or an extra that is also a reward.
        copied = self.with_extras(**{name: tensor.clone() for name, tensor in self.extras.items()})
        header, tensors = flatten(copied.map_conditioning(torch.clone))
        with failing_as(InvalidRequestError, f"can't write {path}"), replacing(Path(path)) as partial:
            safetensors.torch.save_file(tensors, partial, {METADATA_KEY: json.dumps(header)})

    @staticmethod
    def load(path: str | Path) -> Batch:
        """Reads a file that `save` wrote, in this or any earlier release."""
        with failing_as(InvalidRequestError, f"can't read {path}"):
            return from_bytes(Path(path).read_bytes(), str(path))  # not mapped, since the file may be overwritten later


_TENSORS = [each.name for each in fields(Batch) if str(each.type).startswith("Tensor")]


def _figure(frames: list[Image.Image], caption: str) -> str:
    """A small image or a looping video of at most 16 frames, which is stored in the notebook itself."""
    first, *others = (ImageOps.contain(frame, (192, 192)) for frame in frames[:: math.ceil(len(frames) / 16)])
    first.save(file := io.BytesIO(), "WEBP", save_all=True, append_images=others, duration=200, quality=90)
    image = f'<img src="data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"/>'
    return f'<div style="display: inline-block; margin: 4px">{image}<pre>{escape(caption)}</pre></div>'


def edge_numbers(branches: Sequence[int], tree: Any, leaf: Any) -> list[Any]:
    """The edges on the way to a leaf, numbered through all trees and steps. `tree` and `leaf` may be tensors."""
    edges = list(accumulate(branches, operator.mul))  # at each recorded step
    return [tree * sum(edges) + sum(edges[:depth]) + leaf // (edges[-1] // count) for depth, count in enumerate(edges)]


def _as_fields(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Turns tensors that are named as in a file into arguments of `Batch`. Unknown names are left out."""
    values: dict[str, Any] = {name: tensors[name] for name in _TENSORS if name in tensors}
    for name in _NAMED_PER_SAMPLE:
        values[name] = {key.partition(".")[2]: each for key, each in tensors.items() if key.startswith(f"{name}.")}
    return values


def _joined_kernels(parts: Sequence[Batch]) -> dict[str, str]:
    """Where the replicas differ, an entry lists all their values."""
    values: dict[str, set[str]] = {}
    for part in parts:
        for name, value in part.kernels.items():
            values.setdefault(name, set()).update(value.split(" or "))
    return {name: " or ".join(sorted(each)) for name, each in values.items()}


def _joined_states(parts: Sequence[Batch]) -> dict[str, Tensor]:
    placed = zip(parts, accumulate((len(part.states) for part in parts[:-1]), initial=0), strict=True)
    if indices := [part.state_index + start for part, start in placed if part.state_index is not None]:
        return {"states": torch.cat([part.states for part in parts]), "state_index": _joined_rows(indices)}
    return {"states": _joined_rows([part.states for part in parts])}


def _joined_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Joins [N, S, ...] tensors, padded to the largest S: a window with gaps keeps more latents."""
    joined = tensors[0].new_zeros(sum(map(len, tensors)), max(each.shape[1] for each in tensors), *tensors[0].shape[2:])
    for rows, each in zip(joined.split([len(each) for each in tensors]), tensors, strict=True):
        rows[:, : each.shape[1]] = each
    return joined


def from_bytes(data: bytes, source: str = "the reply") -> Batch:
    try:
        tensors = safetensors.torch.load(data)
        header = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"][METADATA_KEY])
        if header["format"] in range(1, FORMAT + 1):
            return unflatten(header, tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"{source} isn't a whole rlserve batch ({error!r})") from None
    raise InvalidRequestError(f"{source} is a batch of format {header['format']}; this rlserve reads up to {FORMAT}")


def map_shared(conditioning: Sequence[Conditioning], change: Callable[[Tensor], Tensor]) -> list[Conditioning]:
    """Applies `change` to each tensor. One that several prompts or rows share stays shared."""
    distinct = {id(tensor): tensor for each in conditioning for tensor in each.values()}
    changed = {key: change(tensor) for key, tensor in distinct.items()}
    return [{name: changed[id(tensor)] for name, tensor in each.items()} for each in conditioning]


def flatten(batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The batch as a JSON header and named tensors. A tensor that several prompts share appears once."""
    tensors = {"states": batch.states} | batch._per_sample()
    keys: dict[int, str] = {}
    for each in batch.conditioning:
        for tensor in each.values():
            tensors[keys.setdefault(id(tensor), f"conditioning.{len(keys)}")] = tensor
    header = {
        "format": FORMAT,
        "adapters": [each._asdict() for each in batch.adapters],
        "settings": asdict(batch.settings),
        "schedule": asdict(batch.schedule),
        "conditioning": [{name: keys[id(tensor)] for name, tensor in each.items()} for each in batch.conditioning],
        **{name: getattr(batch, name) for name in (*_PLAIN, *_ADDED)},
    }
    return header, {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def unflatten(header: dict[str, Any], tensors: dict[str, Tensor]) -> Batch:
    """The reverse of `flatten`, for every format. It ignores keys that it doesn't know."""

    def known(kind: Any, values: dict[str, Any]) -> Any:
        return kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})

    per_sample: dict[str, Any] = {"images": None, **_as_fields(tensors)}
    return Batch(
        adapters=tuple(AdapterStamp(**each) for each in header.get("adapters", ())),
        settings=known(Settings, header["settings"]),
        schedule=known(Schedule, header["schedule"]),
        conditioning=[{name: tensors[key] for name, key in each.items()} for each in header["conditioning"]],
        **per_sample,
        **{name: header[name] for name in _PLAIN},
        **{name: header[name] for name in _ADDED if name in header},
    )
