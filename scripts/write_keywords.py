"""Writes the end of rlserve/client/keywords.py from the models that declare the options.

Run it after changing a setting or an option: `.venv/bin/python scripts/write_keywords.py`. A test fails until you do.
"""

import types
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import SecretStr

from rlserve.config import ServeConfig
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.protocol.messages import Lora, PublishOptions

FILE = Path(__file__).parents[1] / "rlserve/client/keywords.py"
MARK = (
    "# The rest of this file is written by scripts/write_keywords.py. To change it, change the models and run that.\n"
)
# A model's annotation is the type after validation. For these fields, a validator converts from a wider type.
REQUEST_TYPES = {
    "negative_prompt": "Prompts",
    "input_images": "Sequence[Sequence[Image | Tensor]] | None",
    "seeds": "Integers | None",
    "noise_seeds": "Integers | None",
    "branches": "Integers | None",
    "sigmas": "Floats | None",
    "window": "Integers | Sequence[Integers] | None",
    "latents": "Tensor | None",
    "metadata": "dict[str, Any] | Sequence[dict[str, Any]] | None",
    "rewards": "str | Sequence[str] | None",
}
SETTING_TYPES = {
    "offload": "str | Sequence[str]",
    "parallel": "Mapping[str, int]",
    "draft": "Mapping[str, int | None]",
    "rewards": "Mapping[str, str | Mapping[str, Any]]",
}
PLAIN_TYPES = {Path: "str | PathLike[str]", SecretStr: "str", type(None): "None", Any: "Any"}


def spelled(kind):
    """The source of the type that a caller may pass for a field of this type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return spelled(arguments[0])
    if origin in (Union, types.UnionType):
        return " | ".join(map(spelled, arguments))
    if origin is Literal:
        return f"Literal{list(arguments)}".replace("'", '"')
    if origin in (list, tuple):
        return f"Sequence[{spelled(arguments[0])}]"
    if origin is dict:
        return f"Mapping[{', '.join(map(spelled, arguments))}]"
    return PLAIN_TYPES.get(kind) or kind.__name__


def options(model, only=None, without=(), wider=None):
    lines = []
    for name, field in model.model_fields.items():
        if name not in without and (only is None or name in only):
            assert field.description, f"{model.__name__}.{name} needs a line of help"
            lines.append(f"{name}: {(wider or {}).get(name) or spelled(field.annotation)}")
    return lines


def written():
    """The whole file, as it should be."""
    classes = {
        "PublishKeywords(_SourceKeywords": options(PublishOptions),
        "GenerateKeywords(_CallKeywords": [
            *options(ImageRequest, without=["prompts"], wider=REQUEST_TYPES),
            *options(Lora, only=["scale"]),
        ],
        "RolloutKeywords(GenerateKeywords": options(
            RolloutRequest, without=ImageRequest.model_fields, wider=REQUEST_TYPES
        ),
        "_VersionKeywords(TypedDict": options(Lora, only=["version", "min_version"]),
        "ClientGenerateKeywords(GenerateKeywords, _VersionKeywords": ["pass"],
        "ClientRolloutKeywords(RolloutKeywords, _VersionKeywords": ["pass"],
        "LaunchKeywords(TypedDict": options(ServeConfig, without=["model"], wider=SETTING_TYPES),
    }
    text = FILE.read_text().partition(MARK)[0] + MARK
    for head, lines in classes.items():
        text += f"\n\nclass {head}, total=False):\n" + "".join(f"    {line}\n" for line in lines)
    return text


if __name__ == "__main__":
    FILE.write_text(written())
