"""From a source's keys, shapes and config to its layers, their scales, and their places in the buffer.

Everything is checked here, before any value is copied.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from rlserve.errors import AdapterError, listing
from rlserve.lora.adapter import SECOND, unnamed_error
from rlserve.lora.formats.foreign import WAN_MARK, is_kohya, original_wan_name, translate
from rlserve.lora.formats.grouping import SourceBranch, SourceTensor, find_branches
from rlserve.lora.formats.options import Config, LoraOptions
from rlserve.lora.table import LayerTable
from rlserve.weights.keys import SECOND_DENOISER, SECOND_PREFIX, canonical_name, component, in_second
from rlserve.weights.value import DTYPES, EXTRA_TENSORS, PEFT_SUFFIXES, LayerSpec, lay_out, single_precision

ComponentOptions = Mapping[str | None, LoraOptions]  # a `Config` as a dict
_FROM_PEFT = re.compile(r"(transformer_2\.)?base_model\.")


class SourceInfo(NamedTuple):
    """What a source says about itself. `origin` is "model", "state dict", "file" or "upload"."""

    origin: str
    config: Config
    entries: tuple[tuple[str, str, tuple[int, ...]], ...] = ()  # key, dtype, shape
    alphas: tuple[tuple[str, float], ...] = ()  # by key
    scales: tuple[tuple[str, float], ...] = ()  # by module path: a live model's layers hold them
    adapter_name: str | None = None
    other_names: tuple[str, ...] = ()  # of adapters that the config or the folders name
    zeros: tuple[str, ...] = ()  # keys to leave out, since their tensors change nothing
    denoiser: str | None = None  # "first" or "second", if the source says so apart from its keys
    lokr: bool = False  # whether the branches were rewritten from LoKr's factors
    notes: tuple[str, ...] = ()


class BufferPlan(NamedTuple):
    """How to fill an adapter's buffer. The fields from `uncovered` on are `Adapter`'s."""

    layers: tuple[LayerSpec, ...]
    entries: tuple[SourceTensor, ...]  # in the buffer's order
    nbytes: int
    uncovered: tuple[str, ...]
    notes: tuple[str, ...]
    format: str
    unnamed: bool


# A trainer publishes the same keys and shapes at every step, so it plans once.
@functools.lru_cache(maxsize=8)
def plan_adapter(info: SourceInfo, table: LayerTable | None) -> BufferPlan:
    zeros = set(info.zeros)
    entries = [SourceTensor(*entry) for entry in info.entries if entry[0] not in zeros]
    branches = find_branches(entries, dict(info.alphas), info.adapter_name, info.other_names)
    config = dict(info.config)
    if any(options.lokr != info.lokr for options in config.values()):
        kinds = ("LoKr", "LORA") if info.lokr else ("LoRA", "LOKR")
        raise AdapterError("the tensors are {}'s, but the config's peft_type is {}".format(*kinds), "config")
    notes = [*info.notes, *(note for options in config.values() for note in options.notes)]
    if zeros:
        notes.append(f"left out tensors that change nothing, being all zeros: {listing(info.zeros, 3)}")
    kind = _format(info, branches)
    named = bool(info.denoiser) or _keys_name_a_denoiser(branches, info.origin)
    if table is not None and table.has_second_denoiser:
        if not named:
            raise unnamed_error(info.origin)
        if info.denoiser == SECOND:
            table = table.for_denoiser(SECOND_DENOISER)
    if translated := _may_translate(info, branches, table):
        branches = translate(branches, table, notes)
    branches.sort(key=lambda branch: branch.name)
    _check_extra_tensors(branches, config)
    if info.scales:
        scales = {canonical_name(path): scale for path, scale in info.scales}
    else:
        scales = _scales(branches, config, _alpha_is_optional(info, branches), notes)
    if bad := [name for name, scale in scales.items() if not math.isfinite(single_precision(scale))]:
        raise AdapterError(f"the scale is NaN or infinite on {listing(bad)}")
    uncovered = _uncovered(branches, config, table, translated) if table is not None else ()
    if info.denoiser == SECOND:
        branches = [branch._replace(name=in_second(branch.name)) for branch in branches]
        scales = {in_second(name): scale for name, scale in scales.items()}
        uncovered = tuple(map(in_second, uncovered))
    unnamed = not named and table is None and info.origin != "model"
    return BufferPlan(*_lay_out(branches, scales), uncovered, tuple(dict.fromkeys(notes)), kind, unnamed)


def _options(config: ComponentOptions, name: str) -> LoraOptions | None:
    return config.get(component(name)) or config.get(None)


def _keys_name_a_denoiser(branches: list[SourceBranch], origin: str) -> bool:
    keys = [branch.a.key for branch in branches if not component(branch.name)]
    if not keys or any(component(branch.name) == SECOND_PREFIX for branch in branches):
        return True
    # Keys that were taken from a module with both denoisers still have PEFT's own prefix inside the attribute's.
    from_a_module = origin == "model" or (origin == "state dict" and all(".base_model." in key for key in keys))
    return from_a_module and all("transformer" in key.split(".") for key in keys)


def _may_translate(info: SourceInfo, branches: list[SourceBranch], table: LayerTable | None) -> bool:
    if info.scales:
        return False
    if not info.config or any(is_kohya(branch.name) for branch in branches):
        return True
    return table is not None and any(branch.name not in table.layers for branch in branches)


def _format(info: SourceInfo, branches: list[SourceBranch]) -> str:
    key = branches[0].a.key
    if info.origin in ("model", "state dict"):
        return info.origin
    if info.lokr:
        return "lokr"
    if any(is_kohya(branch.name) for branch in branches):
        return "kohya"
    from_diffusers = key.startswith(("transformer.", SECOND_PREFIX, "unet.", "text_encoder"))
    if key.startswith("base_model.") or (None in dict(info.config) and not from_diffusers):
        return "peft"
    if "diffusion_model." in key or "lora_down" in key:
        return "comfyui"
    return "xlabs" if key.endswith(("_lora1.down.weight", "_lora2.down.weight")) else "diffusers"


def _alpha_is_optional(info: SourceInfo, branches: list[SourceBranch]) -> bool:
    """Whether no alpha means a scale of 1, as in single files, rather than that PEFT's config was left behind."""
    if info.origin == "state dict" or None in dict(info.config):
        return False
    keys = [branch.a.key for branch in branches]
    # fal's FLUX files have PEFT's prefix before the original names, and never had a config.
    from_fal = any(".double_blocks." in key or ".single_blocks." in key for key in keys)
    if any(_FROM_PEFT.match(key) for key in keys) and not from_fal:
        return False
    bare = any(branch.a.key.startswith(f"{branch.name}.lora_A") and not component(branch.name) for branch in branches)
    return not (bare and info.origin == "upload")


def _scales(
    branches: list[SourceBranch], config: ComponentOptions, alpha_is_optional: bool, notes: list[str]
) -> dict[str, float]:
    scales, unknown, untargeted = {}, [], []
    for branch in branches:
        name, rank, alpha = branch.name, branch.a.shape[0], branch.alpha
        options = _options(config, name)
        if options is not None:
            path = _peft_path(branch.a.key)
            if options.target_modules and not options.selects(name, len(branch.a.shape) == 2, path):
                untargeted.append(name)
                continue
            expected = options.rank_of(name, path)
            if options.lokr:  # PEFT divides alpha by the config's r, whatever ranks the factors have
                if not expected:
                    raise AdapterError(f"a LoKr config needs r, and gives none for {name}", "config")
                rank, alpha = expected, None
            elif expected not in (None, rank):
                raise AdapterError(f"{name} has rank {rank}, but the config's r and rank_pattern say {expected}")
            if (configured := options.alpha_of(name, path)) is not None:
                if alpha is not None and not math.isclose(alpha, configured, rel_tol=1e-2):  # files round it to bf16
                    raise AdapterError(f"{name} has alpha {alpha:g}, but the config's lora_alpha says {configured:g}")
                alpha = configured
        if alpha is None:
            unknown.append(name)
        divisor = math.sqrt(rank) if options and options.use_rslora else rank
        scales[name] = 1.0 if alpha is None else alpha / divisor
    if untargeted:
        raise AdapterError(f"the config's target_modules leave out layers that have tensors: {listing(untargeted)}")
    if unknown and not alpha_is_optional:
        raise AdapterError(
            f"no alpha is given for {listing(unknown, 3)}, so the adapter's strength is unknown: "
            "pass its config (a LoraConfig, or adapter_config.json) with lora_alpha",
            "config",
        )
    if unknown:
        which = "" if len(unknown) == len(branches) else f" for {len(unknown)} of {len(branches)} layers"
        notes.append(f"no alpha in the file{which}: scale 1 by convention")
    return scales


def _peft_path(key: str) -> str:
    """The layer as PEFT knew it, if the key shows that. diffusers' prefixes were added after PEFT's matching."""
    path = key.rpartition(".lora_")[0]
    if path.startswith("base_model.model."):
        return path.removeprefix("base_model.model.")
    return path.removeprefix("transformer.").removeprefix(SECOND_PREFIX).removeprefix("unet.")


def _check_extra_tensors(branches: list[SourceBranch], config: ComponentOptions) -> None:
    """As in PEFT, all of a component's layers have a magnitude, or none has. The same holds for a bias."""
    for (option, role), suffix in zip(EXTRA_TENSORS.items(), PEFT_SUFFIXES[2:], strict=True):
        having = {component(branch.name) for branch in branches if getattr(branch, role)}
        for branch in branches:
            stated = getattr(_options(config, branch.name), option, None)
            expected = component(branch.name) in having if stated is None else stated
            if expected and not getattr(branch, role):
                raise AdapterError(f"{branch.name} has no {suffix}, which {option} needs on every layer")
            if getattr(branch, role) and not expected:
                raise AdapterError(f"{branch.name} has a {suffix}, but the config's {option} is false")


def _uncovered(
    branches: list[SourceBranch], config: ComponentOptions, table: LayerTable, translated: bool
) -> tuple[str, ...]:
    original = translated and WAN_MARK in table.layers  # then the config may have Wan's own names too
    names = {branch.name for branch in branches}
    # A config that names no component speaks only for those that the adapter touches.
    components = {component(name) for name in names} | config.keys()
    return tuple(
        name
        for name, shape in table.layers.items()
        if name not in names
        and component(name) in components
        and (options := _options(config, name)) is not None
        and options.selects(name, len(shape) == 2, (original and original_wan_name(name)) or "")
    )


def _lay_out(
    branches: list[SourceBranch], scales: Mapping[str, float]
) -> tuple[tuple[LayerSpec, ...], tuple[SourceTensor, ...], int]:
    """The digest covers the buffer, so its order must stay: by dtype as in `DTYPES`, and then by layer."""
    sources = {
        (index, role): entry for index, branch in enumerate(branches) for role, entry in branch.tensors().items()
    }
    by_dtype = ((key, dtype, each.shape) for dtype in DTYPES for key, each in sources.items() if each.dtype == dtype)
    specs = dict(lay_out(by_dtype))
    layers = tuple(
        LayerSpec(branch.name, scales[branch.name], **{role: specs[index, role] for role in branch.tensors()})
        for index, branch in enumerate(branches)
    )
    return layers, tuple(sources[key] for key in specs), sum(spec.nbytes for spec in specs.values())
