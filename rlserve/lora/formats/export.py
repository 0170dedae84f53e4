"""Writing an adapter as one file that diffusers or ComfyUI applies in full, and that reads back to the same digest.

Both tools skip keys that they don't know with a line in the log at most. So a layer that the tool wouldn't apply
is refused here.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from rlserve.errors import AdapterError, ConfigError, listing
from rlserve.files import failing_as, make_folder, write_file
from rlserve.lora.adapter import DENOISER_KEY, FIRST, SECOND, Adapter, denoisers_of, unnamed_error
from rlserve.lora.formats.foreign import WAN_MARK, original_wan_name
from rlserve.lora.formats.grouping import COMFYUI_SUFFIX
from rlserve.lora.formats.locations import DIFFUSERS_NAME
from rlserve.lora.formats.peft_folder import WEIGHTS_NAME, alpha_of, lora_config
from rlserve.lora.table import LayerTable
from rlserve.weights.keys import SECOND_DENOISER, SECOND_PREFIX, component
from rlserve.weights.value import LayerSpec

Tensors = dict[str, torch.Tensor]
FileContents = tuple[Tensors, dict[str, str]]  # with the metadata

# The text-encoder loader only recognises a file by the old spelling, or by an attention layer in PEFT's.
_DENOISER_SUFFIXES = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector.weight", "lora_B.bias")
_ENCODER_SUFFIXES = ("lora_linear_layer.down.weight", "lora_linear_layer.up.weight", *_DENOISER_SUFFIXES[2:])
# diffusers raises an error for a file with a key that lacks the word "lora".
_PLACEHOLDER_KEY = "diffusers cannot load the adapter from this file, and the file's metadata says why"

_CLIP_L = "text_encoders.clip_l.transformer."
_CLIP_G = "text_encoders.clip_g.transformer."
_T5 = "text_encoders.t5xxl.transformer."
# For each pipeline and component, the prefix under which ComfyUI looks for diffusers' layer names (Wan's own).
_COMFYUI_PREFIXES = {
    "StableDiffusionPipeline": {"": "lora_unet_", "text_encoder.": "lora_te_"},
    "StableDiffusionXLPipeline": {"": "lora_unet_", "text_encoder.": "lora_te1_", "text_encoder_2.": "lora_te2_"},
    "StableDiffusion3Pipeline": {
        "": "transformer.",
        "text_encoder.": _CLIP_L,
        "text_encoder_2.": _CLIP_G,
        "text_encoder_3.": _T5,
    },
    "FluxPipeline": {"": "transformer.", "text_encoder.": _CLIP_L, "text_encoder_2.": _T5},
    "FluxKontextPipeline": {"": "transformer.", "text_encoder.": _CLIP_L, "text_encoder_2.": _T5},
    "QwenImagePipeline": {"": "diffusion_model."},
    "QwenImageEditPipeline": {"": "diffusion_model."},
    "QwenImageEditPlusPipeline": {"": "diffusion_model."},
    "WanPipeline": {"": "diffusion_model."},
    "WanImageToVideoPipeline": {"": "diffusion_model."},
    "ZImagePipeline": {"": "diffusion_model."},
}
# The layers of a UNet that ComfyUI has a name for. Variants have more, such as LCM's `time_embedding.cond_proj`.
_COMFYUI_UNET_LAYER = re.compile(
    r"""conv_in | conv_out | (time|add|class)_embedding\.linear_[12]
    | (down_blocks\.\d+|mid_block|up_blocks\.\d+)\.(
        resnets\.\d+\.(conv[12]|conv_shortcut|time_emb_proj)
      | (down|up)samplers\.0\.conv
      | attentions\.\d+\.(proj_in|proj_out)
      | attentions\.\d+\.transformer_blocks\.\d+\.(attn[12]\.to_([qkv]|out\.0)|ff\.net\.(0\.proj|2))
    )""",
    re.VERBOSE,
)


def export_adapter(
    adapter: Adapter,
    table: LayerTable,
    path: str | os.PathLike[str],
    format: str = "diffusers",
    *,
    denoiser: str | None = None,
) -> None:
    """Writes a safetensors file for "diffusers" or "comfyui", atomically. `table` is that of the entire pipeline.

    Both tools load a file into one denoiser. For an adapter on two, `denoiser` says whose layers to write.
    Raises AdapterError, and writes nothing, if that tool wouldn't apply all of the adapter as it was trained.
    """
    if format not in _FORMATS:
        raise ConfigError(f"the format is {' or '.join(_FORMATS)}, not {format!r}", "format")
    if table.denoiser is None:
        raise ConfigError(f"export needs the table of a whole pipeline, not of a {table.pipeline}", "table")
    target = Path(path).expanduser()
    if target.suffix != ".safetensors" or target.name == WEIGHTS_NAME:
        raise ConfigError(
            f"can't export to {target}: name a file that ends in .safetensors, other than PEFT's {WEIGHTS_NAME}", "path"
        )
    data = _contents(adapter, table, format, denoiser)
    with failing_as(ConfigError, f"can't write {target}", "path"):
        _write(target, data)


def add_diffusers_files(adapter: Adapter, table: LayerTable, folder: Path, placeholder: bool = True) -> dict[str, str]:
    """Writes what `pipe.load_lora_weights(folder)` looks for, and the same in a subfolder for `transformer_2`.

    Gives the reason for each file that diffusers can't have. If the folder's own is among them, a `placeholder` makes
    diffusers raise an error: it would otherwise open PEFT's file, find no key that it knows, and load nothing.
    """
    files: dict[str, str | None] = {DIFFUSERS_NAME: None}
    if SECOND_DENOISER in denoisers_of(adapter.layers):
        files = {DIFFUSERS_NAME: "transformer", f"{SECOND_DENOISER}/{DIFFUSERS_NAME}": SECOND_DENOISER}
    reasons = {}
    for name, denoiser in files.items():
        try:
            _write(folder / name, _contents(adapter, table, "diffusers", denoiser))
        except AdapterError as error:
            reasons[name] = error.message
            if placeholder and name == DIFFUSERS_NAME:
                _write(folder / name, safetensors.torch.save({_PLACEHOLDER_KEY: torch.zeros(1)}, {"why": str(error)}))
            else:
                (folder / name).unlink(missing_ok=True)  # it would be an earlier adapter's
    return reasons


def _write(path: Path, data: bytes) -> None:
    make_folder(path.parent)
    write_file(path, data, durable=True)


def _contents(adapter: Adapter, table: LayerTable, format: str, denoiser: str | None) -> bytes:
    if adapter.unnamed and table.has_second_denoiser:
        raise unnamed_error("Adapter")
    table.check(adapter)
    adapter.check_finite()
    layers, whole = _of_one_denoiser(adapter, denoiser)
    is_second = denoisers_of(layers) == [SECOND_DENOISER]
    layers = [layer._replace(name=layer.name.removeprefix(SECOND_PREFIX)) for layer in layers]
    tensors, metadata = _FORMATS[format](adapter, layers, whole, table)
    if table.has_second_denoiser:  # the keys are the same for both
        metadata[DENOISER_KEY] = SECOND if is_second else FIRST
    return safetensors.torch.save(tensors, {"format": "pt"} | metadata)


def _of_one_denoiser(adapter: Adapter, wanted: str | None) -> tuple[list[LayerSpec], Tensors]:
    """The layers and whole tensors, without those that go into the other denoiser's file."""
    held = denoisers_of(adapter.layers)
    if wanted is None and len(held) > 1:
        raise AdapterError(
            "the adapter is on transformer and transformer_2, and a file is loaded into one of them: export it twice, "
            "with --denoiser transformer and --denoiser transformer_2",
            "denoiser",
        )
    if wanted not in (None, *held):
        raise AdapterError(f"the adapter has no layers in {wanted}", "denoiser")
    left_out = {component(f"{name}.") for name in held if wanted not in (None, name)}
    layers = [layer for layer in adapter.layers if component(layer.name) not in left_out]
    return layers, {name: tensor for name, tensor in adapter.whole_tensors() if component(name) not in left_out}


def _for_diffusers(adapter: Adapter, chosen: list[LayerSpec], whole: Tensors, table: LayerTable) -> FileContents:
    """Keys under each component's attribute, and each component's LoraConfig in the metadata."""
    import diffusers

    pipeline = getattr(diffusers, str(table.pipeline), None)
    open_instead = f"Open the PEFT folder instead: PeftModel.from_pretrained(pipe.{table.denoiser}, folder)"
    loaded = getattr(pipeline, "_lora_loadable_modules", ())
    if not loaded:
        raise AdapterError(f"diffusers has no load_lora_weights for {table.pipeline}. {open_instead}")
    if WAN_MARK in table.layers:
        _check_wan_image_layers([layer.name for layer in chosen])
    tensors: Tensors = {}
    config: dict[str, Any] = {}
    for prefix in dict.fromkeys(component(layer.name) for layer in chosen):
        layers = {layer.name.removeprefix(prefix): layer for layer in chosen if component(layer.name) == prefix}
        attribute = prefix.removesuffix(".") or str(table.denoiser).replace(SECOND_DENOISER, "transformer")
        if attribute not in loaded:
            raise AdapterError(
                f"{table.pipeline}.load_lora_weights loads only {', '.join(loaded)}, so it would leave out the "
                f"adapter's layers in {attribute}: {listing(layers, 3)}"
            )
        if prefix and any(layer.bias for layer in layers.values()):
            raise AdapterError(f"load_lora_weights doesn't load lora_bias on a text encoder, as in {attribute}")
        suffixes = _ENCODER_SUFFIXES if prefix else _DENOISER_SUFFIXES
        for path, layer in layers.items():
            for suffix, spec in layer.named(suffixes).items():
                tensors[f"{attribute}.{_saved_path(prefix, path)}.{suffix}"] = adapter.branches.tensor(spec)
        # diffusers drops `text_model` from the keys where the encoder has none, but not from the config.
        options = lora_config(layers, by_ending=bool(prefix))
        config |= {f"{attribute}.{option}": value for option, value in options.items()}
    # `load_lora_weights` takes only branches, except that FLUX.1's also takes the norms of a Control LoRA.
    norms = set(getattr(pipeline, "_control_lora_supported_norm_keys", ()))
    if others := [name for name in whole if norms.isdisjoint(name.split("."))]:
        raise AdapterError(
            f"{table.pipeline}.load_lora_weights can't replace base tensors, and the adapter replaces "
            f"{listing(others, 3)}. {open_instead}"
        )
    tensors |= {f"{table.denoiser}.{name}": tensor for name, tensor in whole.items()}
    return tensors, {"lora_adapter_metadata": json.dumps(config)}


def _check_wan_image_layers(names: list[str]) -> None:
    """diffusers takes a file without both kinds of image layer for text-to-video, and zeroes those beside to_k."""
    kinds = {name.rpartition(".")[2] for name in names} & {"add_k_proj", "add_v_proj"}
    if len(kinds) == 1:
        kind = kinds.pop()
        if zeroed := [name for name in names if name.endswith(kind) and name.replace(kind, "to_k") in names]:
            raise AdapterError(
                f"load_lora_weights would zero {listing(zeroed, 3)}: it needs add_k_proj and add_v_proj together"
            )


def _for_comfyui(adapter: Adapter, chosen: list[LayerSpec], whole: Tensors, table: LayerTable) -> FileContents:
    """Keys that ComfyUI maps to its own layers. It reads no metadata, so each layer has an `alpha` tensor."""
    if table.pipeline not in _COMFYUI_PREFIXES:
        raise AdapterError(f"ComfyUI's keys are known for {', '.join(_COMFYUI_PREFIXES)}, but not for {table.pipeline}")
    if dora := [layer.name for layer in chosen if layer.magnitude is not None]:
        raise AdapterError(f"ComfyUI doesn't read PEFT's DoRA magnitudes (use_dora), which are on {listing(dora, 3)}")
    if biased := [layer.name for layer in chosen if layer.bias is not None]:
        raise AdapterError(f"ComfyUI doesn't read PEFT's lora_bias, which is on {listing(biased, 3)}")
    keys = {layer.name: _comfyui_key(layer.name, str(table.pipeline)) for layer in chosen}
    if unknown := [name for name, key in keys.items() if key is None]:
        raise AdapterError(f"no key is known under which ComfyUI would load {listing(unknown, 3)}")
    # ComfyUI sets a whole tensor as it is, so it must hold it as diffusers does. Most models it fuses or reorders.
    if whole and not str(table.pipeline).startswith("QwenImage"):
        raise AdapterError(f"no key is known under which ComfyUI would replace the base tensors {listing(whole, 3)}")
    if both := [layer.name for layer in chosen if f"{layer.name}.weight" in whole]:
        raise AdapterError(f"ComfyUI would drop the branch of a layer whose weight is replaced too: {listing(both, 3)}")
    tensors = {f"diffusion_model.{name.removesuffix('.weight')}{COMFYUI_SUFFIX}": each for name, each in whole.items()}
    for layer in chosen:
        key = keys[layer.name]
        tensors[f"{key}.lora_down.weight"] = adapter.branches.tensor(layer.a)
        tensors[f"{key}.lora_up.weight"] = adapter.branches.tensor(layer.b)
        tensors[f"{key}.alpha"] = torch.tensor(alpha_of(layer), dtype=torch.float64)  # fp32 would round a scale
    return tensors, {}


_FORMATS = {"diffusers": _for_diffusers, "comfyui": _for_comfyui}


def _comfyui_key(name: str, pipeline: str) -> str | None:
    """The key under which ComfyUI looks for this layer, or None if it has none."""
    own = component(name)
    prefix = _COMFYUI_PREFIXES[pipeline].get(own)
    path = original_wan_name(name) if pipeline.startswith("Wan") else _saved_path(own, name.removeprefix(own))
    if prefix is None or path is None or (prefix == "lora_unet_" and not _COMFYUI_UNET_LAYER.fullmatch(name)):
        return None
    is_kohya = prefix.startswith("lora_")
    return prefix + (path.replace(".", "_") if is_kohya else path)


def _saved_path(prefix: str, path: str) -> str:
    """Files keep CLIP's blocks under `text_model`, which a canonical name leaves out."""
    return f"text_model.{path}" if prefix and path.startswith("encoder.layers.") else path
