"""The models that edit an image."""

import diffusers

from tests import toys
from tests.toys.case import Case, call_pipeline, picture

TRUE_GUIDANCE = {"true_cfg_scale": 3.0, "negative_prompt": "blurred"}


def _kontext(overrides):
    pipe = diffusers.FluxKontextPipeline(**toys.BUILDERS["flux"](overrides).components)
    pipe.vae.quant_conv.weight.data *= 20  # or an image's latents are too faint to show in the output
    return pipe


def _call_kontext(pipe, *, height, width, input_size="auto", **arguments):
    arguments |= {"max_area": height * width, "_auto_resize": input_size == "auto"}
    return call_pipeline(pipe, height=height, width=width, **arguments)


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
}
