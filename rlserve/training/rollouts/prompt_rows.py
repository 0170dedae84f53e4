"""The rows of a job's prompt files, and the arguments that they give a rollout."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.pictures import as_array, open_photo
from rlserve.errors import ConfigError, RLServeError
from rlserve.prompt_columns import as_json, input_images_of, negative_prompt_of, refuse_pictures
from rlserve.prompts import read_rows

log = logging.getLogger("rlserve")
_READERS = 8  # threads, and so images in memory, while a file's images are checked


class ImageFile(NamedTuple):
    """An input image that stays on disk until a step needs it."""

    path: Path
    size: tuple[int, int]  # height and width
    digest: str  # of its pixels

    @classmethod
    def of(cls, path: Path) -> "ImageFile":
        image = _read_image(path)
        return cls(path, image.size, image.key)

    def load(self) -> InputImage:
        image = _read_image(self.path)
        if image.key != self.digest:
            raise ConfigError(f"prompts: {self.path} has changed since the job began: restore it", "prompts")
        return image


class PromptRow(NamedTuple):
    prompt: str
    negative_prompt: str | None
    metadata: dict[str, Any]  # the file's other columns, as JSON
    images: tuple[ImageFile, ...] = ()

    @property
    def digests(self) -> list[str]:
        return [image.digest for image in self.images]


def arguments(rows: Sequence[PromptRow]) -> dict[str, Any]:
    negatives = [row.negative_prompt for row in rows]
    given: dict[str, Any] = {
        "prompts": [row.prompt for row in rows],
        "negative_prompt": None if None in negatives else negatives,
        "metadata": [row.metadata for row in rows],
    }
    if any(row.images for row in rows):
        given["input_images"] = [[image.load() for image in row.images] for row in rows]
    return given


def read_prompt_rows(path: Path | None, default_negative: str | None, row_negatives: bool) -> list[PromptRow]:
    """Either every row gets a negative prompt, or none does."""
    rows = []
    for record in [{"prompt": ""}] if path is None else read_rows(path):
        prompt = record.pop("prompt")
        metadata = as_json(record)
        negative = negative_prompt_of(f"{path}, {prompt!r:.60}", metadata) if row_negatives else None
        rows.append(PromptRow(prompt, negative or default_negative, metadata))
    without = [row for row in rows if row.negative_prompt is None]
    if 0 < len(without) < len(rows):
        # For FLUX, Qwen-Image and SDXL, no negative prompt differs from an empty one, so the user should know.
        log.warning(
            '%s: %d rows have no negative_prompt while others do, and get "". Set rollout.negative_prompt to choose',
            path,
            len(without),
        )
        rows = [row._replace(negative_prompt=row.negative_prompt or "") for row in rows]
    return rows


def refuse_input_images(rows: Sequence[PromptRow], file: Path, model: str) -> None:
    for row in rows:
        refuse_pictures(f"{file}, {row.prompt!r:.60}", row.metadata, file.parent, model)


def with_input_images(rows: Sequence[PromptRow], file: Path, strict: bool = True) -> list[PromptRow]:
    """Each image is decoded once here. A damaged one, found later, would stop the job again at every resume."""
    paths = [input_images_of(f"{file}, {row.prompt!r:.60}", row.metadata, file.parent, strict) for row in rows]
    distinct = dict.fromkeys(path for each in paths for path in each)
    with ThreadPoolExecutor(_READERS) as readers:
        images = dict(zip(distinct, readers.map(ImageFile.of, distinct), strict=True))
    return [row._replace(images=tuple(images[path] for path in each)) for row, each in zip(rows, paths, strict=True)]


def _read_image(path: Path) -> InputImage:
    try:
        return InputImage(as_array(open_photo(path)))
    except RLServeError as error:
        raise ConfigError(f"prompts: {error}", "prompts") from None
