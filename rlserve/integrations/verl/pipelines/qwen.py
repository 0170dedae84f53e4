"""Qwen-Image, Qwen-Image-Edit-Plus and Qwen-Image 2.1."""

import math
from typing import Any

import torch
from torch.nn.functional import pixel_unshuffle

from rlserve.diffusion import pictures
from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.families.common import patch_grid
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.pipelines.base import Call, OmniPipeline, guidance, prompts_for_one_encoder
from rlserve.integrations.verl.replies import VerlOutput
from rlserve.integrations.verl.sampling import Params


class OmniQwenImage(OmniPipeline):
    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        prompts = prompts_for_one_encoder("Qwen-Image", call, "true_cfg_scale", params.true_cfg_scale)
        return prompts | guidance(params, "true_cfg_scale")


class OmniQwen21(OmniQwenImage):
    """From text alone."""

    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        return super().own_arguments(params, call) | {"max_sequence_length": None}  # this model never cuts a prompt

    def reply(self, batch: Batch, params: Params) -> VerlOutput:
        output = super().reply(batch, params)
        fields = output.extra_fields
        slots = {name: fields.pop(name) for name in list(fields) if name.endswith("vision_slots")}
        if self.job.algorithm == "diffusion_nft":  # its trainer also edits, and so expects to hear of no input images
            fields |= {name.replace("vision_slots", "prompt_token_tags"): tags for name, tags in slots.items()}
            fields["target_image_shape"] = torch.tensor([1, *patch_grid(batch.settings)])
            fields["condition_image_shapes"] = torch.zeros(4, 3, dtype=torch.long)  # it has room for four
            fields["condition_image_rows"] = torch.empty(0, batch.final_latents.shape[-1])
            fields["condition_image_row_count"] = torch.tensor([0])
        return output


class OmniQwenEdit(OmniQwenImage):
    """Its token ids already hold a placeholder for each of the image's patches."""

    takes_images = True

    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        if (count := len(call.image_data or ())) != 1:
            raise InvalidRequestError(
                f"image_data has {count} images; verl-omni trains Qwen-Image-Edit on one for each prompt", "image_data"
            )
        with pictures.naming("the input image", "image_data"):
            image = InputImage(pictures.as_array(call.image_data[0]))
        height, width = image.size
        # The trainer stacks the images' tokens, and gives all the rows of a pass one grid of positions.
        if _resized(width / height) != _resized(params.width / params.height):
            raise InvalidRequestError(
                f"image_data has an image of {width}x{height}; verl-omni's trainer needs the aspect "
                f"ratio of the output, {params.width}x{params.height}. Pad or crop the data set's images to that",
                "image_data",
            )
        return super().own_arguments(params, call) | {"input_images": [[image]]}

    def reply(self, batch: Batch, params: Params) -> VerlOutput:
        output = super().reply(batch, params)
        patches = pixel_unshuffle(output.extra_fields.pop("image_latents_0"), 2)  # [channels, rows, columns]
        output.extra_fields["condition_image_latents"] = patches.flatten(1).T.contiguous()
        output.extra_fields["img_shapes"] = [(1, *patch_grid(batch.settings)), (1, *patches.shape[1:])]
        return output


def _resized(aspect_ratio: float) -> tuple[int, int]:
    """The sides, in units of 32 pixels, that the pipeline gives an input image: their product is about 1024²."""
    return round(32 * math.sqrt(aspect_ratio)), round(32 / math.sqrt(aspect_ratio))
