"""The models that edit an image."""

import contextlib
import inspect
from functools import partial
from unittest import mock

import diffusers
import transformers

from tests import toys
from tests.toys.case import Case, call_pipeline, picture

TRUE_GUIDANCE = {"true_cfg_scale": 3.0, "negative_prompt": "blurred"}
_VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def _kontext(overrides):
    pipe = diffusers.FluxKontextPipeline(**toys.BUILDERS["flux"](overrides).components)
    pipe.vae.quant_conv.weight.data *= 20  # or an image's latents are too faint to show in the output
    return pipe


def _call_kontext(pipe, *, height, width, input_size="auto", **arguments):
    arguments |= {"max_area": height * width, "_auto_resize": input_size == "auto"}
    return call_pipeline(pipe, height=height, width=width, **arguments)


def _qwen_tokenizer():
    """As with the real one, the pipelines' template has 64 tokens before the images and few after the prompt."""
    tokenizer = toys._tokenizer("$A", 2048)
    before = (
        " (color, shape, size, texture, objects, background), then explain how the user's text instruction should "
        "alter or modify the image. Generate a new image that meets the user's requirements while maintaining "
        "consistency with the original input where appropriate.<|im_end|>\n<|im_start|>user\n"
    )
    tokenizer.add_tokens([before, "<|im_end|>\n<|im_start|>assistant\n"])
    tokenizer.add_special_tokens({"additional_special_tokens": list(_VISION_TOKENS.values())})
    return tokenizer


def _qwen_edit(name, config, overrides):
    parts = toys.BUILDERS["qwen"](config | overrides).components
    parts["vae"].quant_conv.weight.data *= 20
    tokenizer = _qwen_tokenizer()
    encoder = parts["text_encoder"].config
    encoder.text_config.vocab_size = len(tokenizer)
    encoder.update({key: tokenizer.convert_tokens_to_ids(token) for key, token in _VISION_TOKENS.items()})
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    )
    parts |= {"text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(encoder), "tokenizer": tokenizer}
    return getattr(diffusers, name)(**parts, processor=processor)


def _call_qwen_edit(pipe, *, input_images, input_size="auto", **arguments):
    """The pipelines always resize, so for "keep" their rule is replaced by one that gives each image its own size."""
    [images] = input_images
    module = inspect.getmodule(type(pipe))
    unused = module.calculate_dimensions(1024, 1)[2:]  # one of the two gives a third value
    sizes = {image.width / image.height: (*image.size, *unused) for image in images}
    kept = mock.patch.object(module, "calculate_dimensions", lambda area, ratio: sizes[ratio])
    with kept if input_size == "keep" else contextlib.nullcontext():
        return call_pipeline(pipe, input_images=input_images, **arguments)


def qwen_edit_ids(pipe, text, images):
    """As verl-omni sends them: with the chat template, and a placeholder for each token of each image."""
    if isinstance(pipe, diffusers.QwenImageEditPlusPipeline):
        text = (
            "".join(f"Picture {i + 1}: <|vision_start|><|image_pad|><|vision_end|>" for i in range(len(images))) + text
        )
    return pipe.processor(text=[pipe.prompt_template_encode.format(text)], images=images).input_ids[0]


def _qwen_case(name, images, config, **more):
    return Case(
        partial(_qwen_edit, name, config),
        options={"input_images": [images], "input_size": "keep", "max_sequence_length": None},
        guided=TRUE_GUIDANCE,
        unguided={},
        others={"input_size": None, "max_sequence_length": 40},
        call=_call_qwen_edit,
        token_ids=partial(qwen_edit_ids, images=images),
        extras=True,
        **more,
    )


CASES = {
    "kontext": Case(
        _kontext,
        options={"input_images": [[picture(0, 12, 20)]], "input_size": "keep"},
        guided=TRUE_GUIDANCE,
        unguided={},
        others={"input_size": None},  # "auto" gives a million pixels; test_editing.py has it
        call=_call_kontext,
        token_ids=lambda pipe, text: {"clip": pipe.tokenizer(text).input_ids, "t5": pipe.tokenizer_2(text).input_ids},
    ),
    "qwen-edit": _qwen_case("QwenImageEditPipeline", [picture(0, 12, 20)], {}, in_ci=False),
    # With `zero_cond_t`, as in Qwen-Image-Edit-2511.
    "qwen-edit-plus": _qwen_case(
        "QwenImageEditPlusPipeline", [picture(0, 12, 20), picture(1, 16, 8)], {"zero_cond_t": True}
    ),
}
