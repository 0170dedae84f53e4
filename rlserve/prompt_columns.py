"""What a prompt file's other columns mean: a reward's metadata, and a row's own negative prompt and input images."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rlserve.errors import ConfigError
from rlserve.prompts import is_chat, user_text

_IMAGE_COLUMNS = ("input_images", "input_image", "images", "image")  # the first of these that a row fills is read


def as_json(record: Mapping[str, Any]) -> dict[str, Any]:
    """NumPy's values become Python's; dates, decimals and bytes become text; NaN and infinity become None."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return to_jsonable_python(value, bytes_mode="base64", fallback=str)

    return json.loads(json.dumps(record, default=plain), parse_constant=lambda _: None)


def negative_prompt_of(where: str, metadata: Mapping[str, Any]) -> str | None:
    """An empty value counts as none, since a table can't leave a cell out. verl's data sets hold a chat here."""
    value = metadata.get("negative_prompt")
    if value and is_chat(value):
        value = user_text(f"{where}, negative_prompt", value)
    if value in (None, "", []):
        return None
    if not isinstance(value, str):
        raise ConfigError(f"{where}: negative_prompt must be text, not {value!r:.60}", "prompts")
    return value


def input_images_of(where: str, metadata: Mapping[str, Any], folder: Path) -> list[Path]:
    """The files of a row's input images, from a path or a list of paths, relative to the prompt file's `folder`.

    Call it only for a model that takes images. For any other, such a column is a reward's metadata.
    """
    columns = {name.strip().lower(): value for name, value in metadata.items() if value not in (None, "", [])}
    column = next((name for name in _IMAGE_COLUMNS if name in columns), None)
    if column is None:
        return []
    value = columns[column]
    if isinstance(value, str) and value.lstrip().startswith('["'):  # a list in a table's cell
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    paths = []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, str):
            raise ConfigError(f"{where}: {column} must be a path or a list of paths, not {each!r:.60}", "prompts")
        path = folder / os.path.expanduser(each.strip())
        if not os.path.isfile(path):
            hint = ". Download it first: no URL is fetched" if "://" in each else ""
            raise ConfigError(f"{where}: {column} names {str(path)!r:.200}, which is no file{hint}", "prompts")
        paths.append(path)
    return paths
