"""What a prompt file's other columns mean: a reward's metadata, and a row's own negative prompt."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from rlserve.errors import ConfigError
from rlserve.prompts import is_chat, user_text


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
