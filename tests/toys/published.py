"""Toys in the shape of the published checkpoints: with their schedulers, their VAE's scale and their default size.

The schedulers are written out here, since no checkpoint is downloaded. Every pipeline with a family needs a row.
"""

from typing import Any, NamedTuple

import diffusers
import torch

from tests import toys


class Published(NamedTuple):
    kind: str  # the toy that it is made from
    scheduler: str
    config: dict[str, Any]  # the scheduler's
    denoiser: dict[str, Any] | None = None
    in_ci: bool = True  # whether CI has the time to decode it at its real size


EULER, UNIPC = "FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"
_BY_SIZE = {"shift": 3.0, "use_dynamic_shifting": True, "base_shift": 0.5, "max_shift": 1.15}
_QWEN = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
_WAN = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
_SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_SD3_SIZE = {"sample_size": 128, "pos_embed_max_size": 192}

PUBLISHED = {
    "DDIMPipeline": [Published("unet", "DDIMScheduler", {}, {"sample_size": 32})],
    "DDPMPipeline": [Published("unet", "DDPMScheduler", {"variance_type": "fixed_large"}, {"sample_size": 32})],
    "Flux2KleinPipeline": [Published("klein_images", EULER, _BY_SIZE, in_ci=False)],
    "Flux2Pipeline": [Published("flux2_images", EULER, _BY_SIZE, in_ci=False)],
    "FluxKontextPipeline": [Published("kontext", EULER, _BY_SIZE, in_ci=False)],
    "FluxPipeline": [
        Published("flux", EULER, _BY_SIZE),
        Published("flux", EULER, {"shift": 1.0}, {"guidance_embeds": False}, in_ci=False),  # schnell
    ],
    "QwenImage21Pipeline": [Published("qwen21_images", EULER, _QWEN, in_ci=False)],
    "QwenImageEditPipeline": [Published("qwen-edit", EULER, _QWEN, in_ci=False)],
    "QwenImageEditPlusPipeline": [Published("qwen-edit-plus", EULER, _QWEN, in_ci=False)],
    "QwenImagePipeline": [Published("qwen", EULER, _QWEN, in_ci=False)],
    "StableDiffusion3Pipeline": [Published("sd3", EULER, {"shift": 3.0}, _SD3_SIZE)],
    "StableDiffusionPipeline": [
        Published("sd15", "PNDMScheduler", _SD | {"skip_prk_steps": True}, {"sample_size": 64})
    ],
    "StableDiffusionXLPipeline": [
        Published("sdxl", "EulerDiscreteScheduler", _SD | {"timestep_spacing": "leading"}, {"sample_size": 128})
    ],
    "WanImageToVideoPipeline": [Published("wan-i2v", UNIPC, _WAN, in_ci=False)],
    "WanPipeline": [
        Published("wan-a14b", UNIPC, _WAN, in_ci=False),
        Published("wan-5b", UNIPC, _WAN | {"flow_shift": 5.0}),
    ],
    "ZImagePipeline": [Published("zimage", EULER, {"shift": 3.0})],
}


def build(name, published):
    """The pipeline of the class `name`."""
    toy = toys.pipeline(published.kind, **published.denoiser or {})
    parts = toy.components | {"scheduler": getattr(diffusers, published.scheduler)(**published.config)}
    if "vae" in parts:
        parts["vae"] = _at_real_scale(parts["vae"])
    flags = {key: value for key, value in toy.config.items() if key not in parts and not key.startswith("_")}
    pipe = getattr(diffusers, name)(**parts, **flags)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _at_real_scale(vae):
    """A VAE that shrinks each side by 8, so that an image has as many tokens as in the real model."""
    if isinstance(vae, diffusers.AutoencoderKLQwenImage):
        changes = {"base_dim": 4, "dim_mult": [1] * 4, "temperal_downsample": [False, True, True]}
    elif "block_out_channels" in vae.config:
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
        changes = blocks | {"block_out_channels": (4,) * 4, "layers_per_block": 1}
    else:  # Wan's and Qwen-Image 2.1's toys have their real scale
        return vae
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        deeper = type(vae).from_config(vae.config, **changes).eval()
    deeper.quant_conv.weight.data *= 8  # or an input image hardly shows
    if isinstance(vae, diffusers.AutoencoderKLQwenImage):
        deeper.decoder.conv_out.weight.data *= 3  # or its images are nearly grey
    return deeper
