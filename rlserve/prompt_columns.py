"""What a prompt file's other columns mean: a reward's metadata, and a row's own negative prompt and input images."""

import ast
import base64
import contextlib
import filecmp
import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rlserve.errors import ConfigError
from rlserve.prompts import column_name, is_chat, user_text

_NEGATIVE_COLUMNS = ("negative_prompt", "negative_prompts", "negativeprompt", "neg_prompt", "negative")
_INPUT_COLUMN = re.compile("(input|edit|source|src|original|condition)_?(image|img)s?")
_PLAIN_COLUMNS = ("images", "image")  # the input, unless another column is: DiffSynth's `image` is the result
_REWARD_COLUMN = re.compile("(^|_)(reward|target|edited|output|result|ground_truth)(_|$)")
_PICTURE_NAME = re.compile(r"\.(png|jpe?g|webp|bmp|gif|tiff?|avif|heic)\s*$", re.IGNORECASE)
_SIGNATURES = {"png": rb"\x89PNG", "jpg": rb"\xff\xd8\xff", "webp": rb"RIFF....WEBP", "gif": rb"GIF8[79]a"}
_EXTRACTED = "~/.cache/rlserve/images"  # rows keep the tilde, so that a run can resume under another home
_EMPTY: tuple[Any, ...] = (None, "", [])


def as_json(record: Mapping[str, Any]) -> dict[str, Any]:
    """NumPy's values become Python's; dates, decimals and bytes become text; NaN and infinity become None."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return to_jsonable_python(value, bytes_mode="base64", fallback=str)

    return json.loads(json.dumps(record, default=plain), parse_constant=lambda _: None)


def negative_prompt_of(where: str, metadata: Mapping[str, Any]) -> str | None:
    """An empty value counts as none, since a table can't leave a cell out. verl's data sets hold a chat here."""
    columns = {column_name(name): value for name, value in metadata.items() if value not in _EMPTY}
    if not isinstance(columns.get("negative", ""), str):  # a label or a count
        del columns["negative"]
    value = next((columns[name] for name in _NEGATIVE_COLUMNS if name in columns), None)
    if value and is_chat(value):
        value = user_text(f"{where}, negative_prompt", value)
    if value in _EMPTY:
        return None
    if not isinstance(value, str):
        raise ConfigError(f"{where}: negative_prompt must be text, not {value!r:.60}", "prompts")
    return value


def input_images_of(where: str, metadata: dict[str, Any], folder: Path, strict: bool = True) -> list[Path]:
    """The files of a row's input images, for a model that takes images. `folder` holds the prompt file.

    Pictures inside the row are written to files, and `metadata` gets those paths in their place.
    Unless `strict` is off, as for a run that resumes, no other column may hold pictures that could be meant.
    """
    filled = [name for name, value in metadata.items() if value not in _EMPTY]
    pictured = _picture_columns(metadata, folder)
    named = [name for name in filled if _is_input_name(name, metadata[name])]
    named.sort(key=lambda name: not column_name(name).startswith("input"))
    plain = [name for name in filled if column_name(name) in _PLAIN_COLUMNS]
    column = next(iter(named or plain), None)
    if strict and any(name != column and not (named and name in plain) for name in pictured):
        raise ConfigError(
            f"{where}: it isn't clear which pictures are the model's input, among the columns {', '.join(pictured)}. "
            "Name that column input_images, and start the name of any other with reward_",
            "prompts",
        )
    if column is None:
        return []
    sources = [_source(f"{where}: {column}", entry) for entry in _entries(metadata[column])]
    if any(map(_embedded_format, sources)):
        metadata[column] = sources = [_extract(f"{where}: {column}", each) for each in sources]
    return [_file(f"{where}: {column}", source, folder) for source in sources]


def refuse_pictures(where: str, metadata: Mapping[str, Any], folder: Path, model: str) -> None:
    """For a model that takes no images, which would otherwise sample from the text alone."""
    if columns := _picture_columns(metadata, folder):
        raise ConfigError(
            f"{where} has pictures under {', '.join(columns)}, and {model} takes no input image. Use a model that "
            f"does, or remove the column. If only a reward reads it, name it reward_{column_name(columns[0])}",
            "prompts",
        )


def _is_input_name(name: str, value: Any) -> bool:
    if column_name(name) in ("media", "media_refs"):  # UniRL's list of records, and not a label such as "oil"
        return isinstance(_entries(value)[0], dict)
    return _INPUT_COLUMN.fullmatch(column_name(name)) is not None


def _picture_columns(metadata: Mapping[str, Any], folder: Path) -> list[str]:
    """Those that hold pictures, but not the ones whose names say that they are results or a reward's."""

    def is_picture(name: str, source: Any) -> bool:
        if not isinstance(source, str):
            return False
        if _is_input_name(name, metadata[name]) or column_name(name) in _PLAIN_COLUMNS:
            return bool(_embedded_format(source) or _PICTURE_NAME.search(source) or "://" in source)
        return bool(_embedded_format(source) or (_PICTURE_NAME.search(source) and _found(source, folder)))

    return [
        name
        for name, value in metadata.items()
        if not _REWARD_COLUMN.search(column_name(name))
        and any(is_picture(name, _unwrapped(entry)) for entry in _entries(value))
    ]


def _entries(value: Any) -> list[Any]:
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'{]""", value):  # a list in a table's cell
        for parse in (json.loads, ast.literal_eval):  # pandas writes it as Python does
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                return list(parse(value.strip()))
    return value if isinstance(value, list) else [value]


def _unwrapped(entry: Any) -> Any:
    """Hugging Face's data sets and verl's have {bytes, path}, and UniRL's {modality, role, uri}."""
    if not isinstance(entry, dict):
        return entry
    return next((entry[key] for key in ("bytes", "path", "uri") if entry.get(key)), entry)


def _source(where: str, entry: Any) -> str:
    """A path, or a file in base64, as `as_json` leaves bytes."""
    said = entry if isinstance(entry, dict) else {}
    if (said.get("modality", "image"), said.get("role", "condition")) != ("image", "condition"):
        raise ConfigError(f"{where} may list only images with the role condition, not {entry!r:.100}", "prompts")
    source = _unwrapped(entry)
    if not isinstance(source, str) or (said.get("bytes") and not _embedded_format(source)):
        expected = "a path, a PNG, JPEG or WebP file's bytes, or a list of these"
        raise ConfigError(f"{where} must be {expected}, not {entry!r:.60}", "prompts")
    return source


def _decoded(source: str, characters: int | None = None) -> bytes:
    start = found.end() if (found := re.match("data:image/[^,]*;base64,", source)) else 0
    return base64.urlsafe_b64decode(source[start : characters and start + characters] + "==")


def _embedded_format(source: str) -> str | None:
    try:
        head = _decoded(source, 16)
    except ValueError:
        return None
    return next((suffix for suffix, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def _extract(where: str, source: str) -> str:
    """Writes a picture that is inside the data to a file named by its content. A path stays as it is."""
    if (suffix := _embedded_format(source)) is None:
        return source
    try:
        data = _decoded(source)
        name = f"{_EXTRACTED}/{hashlib.sha256(data).hexdigest()}.{suffix}"
        path = Path(name).expanduser()
        if not (path.is_file() and path.stat().st_size == len(data)):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # a job's ranks all write the same picture
            partial.write_bytes(data)
            partial.replace(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{where}: can't extract a picture to {_EXTRACTED}: {error}", "prompts") from None
    return name


def _found(source: str, folder: Path) -> list[Path]:
    """A relative path starts beside the prompt file, or in a folder `images` there, as Flow-Factory's do."""
    name = os.path.expanduser(source.strip().removeprefix("file://"))
    return [path for path in (folder / name, folder / "images" / name) if os.path.isfile(path)]


def _file(where: str, source: str, folder: Path) -> Path:
    if not (found := _found(source, folder)):
        hint = ". Download it first: no URL is fetched" if "://" in source else ""
        path = folder / os.path.expanduser(source.strip())
        raise ConfigError(f"{where} names {str(path)!r:.200}, which is no file{hint}", "prompts")
    if found[0] != found[-1] and not filecmp.cmp(found[0], found[-1], shallow=False):
        raise ConfigError(f"{where} may mean {found[0]} or {found[1]}: rename one", "prompts")
    return found[0]
