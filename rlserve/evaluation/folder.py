"""An evaluation's folder. Each PNG holds its own record and is written atomically, so a resume reads only those.

A video is an MP4 beside the PNG of its first frame.
"""

import hashlib
import io
import json
import logging
import re
from collections.abc import Collection
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from rlserve.diffusion.pictures import open_photo
from rlserve.errors import ConfigError, StorageError
from rlserve.files import failing_as, make_folder, write_file
from rlserve.prompts import read_rows
from rlserve.rewards import redact
from rlserve.videos import FPS, to_mp4

Record = dict[str, Any]
Output = Image.Image | list[Image.Image]  # an image, or a video's frames
FORMAT = 1
_THUMBNAIL = (400, 400)
_RUN = "run.json"
_CHUNK, _BASE_CHUNK = "rlserve", "rlserve-base"  # a PNG's record, and the checksum of the model that made it


@dataclass(frozen=True)
class Column:
    """One version of a name, or without a version the weights at a path. A column without `lora` is the base model."""

    lora: str | None = None
    version: int | None = None
    digest: str | None = None

    @property
    def label(self) -> str:
        return f"{self.lora}@{self.version}" if self.version else self.lora or "base"

    @property
    def subfolder(self) -> str:
        return re.sub(r"[^\w-]", "_", Path(self.label).name) + f"-{self.digest:.8}" if "/" in self.label else self.label


@dataclass(frozen=True)
class Task:
    """All that decides the images. A run resumes only under the same task."""

    model: str
    prompts: list[str]
    loras: list[str]  # NAME, NAME@VERSION, or a path, which has a slash
    base: bool
    n: int
    seed: int
    rewards: list[str]  # each is the name of one of the service's rewards, or a spec
    options: dict[str, Any]
    negative_prompts: list[str | None] | None = None  # by prompt; they override the one in `options`
    metadata: list[dict[str, Any]] | None = None  # by prompt, for the rewards
    served: Collection[str] = ()  # those of `rewards` that the service scores
    input_images: list[list[Path]] | None = None  # by prompt

    def prompt_of(self, index: int) -> str:
        return self.prompts[index // self.n]

    def negative_prompt_of(self, index: int) -> str | None:
        own = self.negative_prompts[index // self.n] if self.negative_prompts else None
        return self.options.get("negative_prompt") if own is None else own

    def metadata_of(self, index: int) -> dict[str, Any]:
        return self.metadata[index // self.n] if self.metadata else {}

    def input_images_of(self, index: int) -> list[Path]:
        return self.input_images[index // self.n] if self.input_images else []

    def input_files(self, row: int) -> list[str]:
        """Where the folder keeps small copies of a prompt's input images."""
        return [f"inputs/{row:05d}-{i}.jpg" for i in range(len(self.input_images_of(row * self.n)))]

    @property
    def labels(self) -> dict[str, str]:
        """Each reward's name in the records and on the page. URLs that differ only in credentials are numbered."""
        names = [redact(each) for each in self.rewards]
        return {
            each: name if names.count(name) == 1 else f"{name} ({place + 1})"
            for place, (each, name) in enumerate(zip(self.rewards, names, strict=True))
        }

    def stored(self) -> dict[str, Any]:
        """As run.json has it: no credentials, and only digests of the input images and of the metadata."""
        digest = self.metadata and hashlib.sha256(json.dumps(self.metadata, sort_keys=True).encode()).hexdigest()
        images = [[_file_digest(path) for path in row] for row in self.input_images or ()]
        return asdict(replace(self, metadata=None)) | {
            "rewards": sorted(self.labels.values()),
            "served": sorted(self.served),
            "metadata": digest,
            "input_images": images or None,
        }

    @property
    def indices(self) -> range:
        """The indices of one column's images. Image i has the seed `seed + i` in every column."""
        return range(len(self.prompts) * self.n)


def as_tensor(pictures: list[Any]) -> torch.Tensor:
    """uint8 [N, 3, H, W] from images or frames, and [N, T, 3, H, W] from a list of videos."""
    return torch.from_numpy(np.array(pictures)).movedim(-1, -3)


def _file_digest(path: Path) -> str:
    with failing_as(ConfigError, f"can't read {path}"):
        return hashlib.sha256(path.read_bytes()).hexdigest()


class Folder:
    def __init__(self, path: Path, task: Task, fps: float = FPS, trained_on: Collection[str] = ()) -> None:
        self.path = path
        self.task = task
        self.fps = fps
        self.trained_on = trained_on  # the `base_checksum` in bfloat16 of each training run among the columns
        self.prompt_file = ""  # where the task's rows came from, if that was a file
        # True for a run of an earlier release, which used true_cfg_scale and a negative prompt only together.
        self.guides_only_with_negatives = False
        self._only_reward: str | None = None  # set if run.json has the older key `reward`, not `rewards`
        self._base_checksum: str | None = None  # of the model that made the images so far

    def earlier_columns(self) -> list[Column] | None:
        """The versions that an interrupted run chose, if it got as far as an image.

        If that run began without reading the prompt file's other columns, they are dropped from `task`.
        """
        try:
            run = dict(json.loads((self.path / _RUN).read_bytes()))
            if (found := run.get("format", 1)) != FORMAT:
                raise ValueError(f"it has format {found}, and this rlserve reads format {FORMAT}")
            earlier = dict(run["task"])
            columns = [Column(**each) for each in run["columns"]]
        except FileNotFoundError:
            if any(self.path.glob("[!.]*")):
                raise ConfigError(f"{self.path} holds other files; choose a new or empty --out") from None
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"can't resume from {self.path / _RUN}: {error}. Choose another --out") from None
        if not any(self.path.glob("*/*.png")):
            return None
        if "negative_prompts" not in earlier:
            if self.task.negative_prompts or self.task.metadata:
                logging.getLogger("rlserve").warning(
                    "%s was begun without the rows' negative_prompt and metadata, and is finished without them. "
                    "To use them, choose another --out",
                    self.path,
                )
            self.task = replace(self.task, negative_prompts=None, metadata=None)
        if self.task.metadata and Path(self.prompt_file).is_file():  # an earlier release read every cell as text
            rows = zip(self.task.metadata, read_rows(self.prompt_file, numbers=False), strict=True)
            text = [new | {k: old[k] for k in new if isinstance(new[k], int | float | None)} for new, old in rows]
            if (began := replace(self.task, metadata=text)).stored()["metadata"] == earlier.get("metadata"):
                self.task = began
        if "rewards" not in earlier:  # an older run has at most one reward, which its records don't name
            self.guides_only_with_negatives = True
            self._only_reward = (only := earlier.pop("reward", None)) and redact(only)
            earlier["rewards"] = [self._only_reward] if only else []
            earlier["served"] = earlier["rewards"] if earlier.pop("reward_is_served", False) else []
        # A field that the file lacks was added to rlserve since, and its default is what the run did.
        earlier = {each.name: each.default for each in fields(self.task) if each.default is not MISSING} | earlier
        before, now = ({**task, **task["options"], "options": None} for task in (earlier, self.task.stored()))
        if kept := set(before["rewards"]):  # a resumed run may add rewards, so only the earlier ones are compared
            now |= {key: [each for each in now[key] if each in kept] for key in ("rewards", "served")}
        if changed := [key for key in now | before if now.get(key) != before.get(key)]:
            raise ConfigError(f"{self.path} holds a run that differs in {', '.join(changed)}; choose another --out")
        return columns

    def begin(self, columns: list[Column]) -> None:
        run = {"format": FORMAT, "task": self.task.stored(), "columns": [asdict(each) for each in columns]}
        self.write(_RUN, json.dumps(run, indent=2).encode(), durable=True)
        # Making the page's thumbnails also finds a damaged photo before anything is sampled.
        for row, paths in enumerate(self.task.input_images or ()):
            for path, name in zip(paths, self.task.input_files(row), strict=True):
                photo = open_photo(path)
                photo.thumbnail(_THUMBNAIL)
                photo.save(data := io.BytesIO(), "JPEG", quality=90)
                self.write(name, data.getvalue())

    def file(self, column: Column, index: int) -> str:
        return f"{column.subfolder}/{index // self.task.n:05d}-{index % self.task.n}.png"

    def load(self, column: Column) -> dict[int, Record]:
        """The records of the images that were written completely."""
        records = {}
        for index in self.task.indices:
            try:
                with Image.open(self.path / self.file(column, index)) as image:
                    record = json.loads(image.info[_CHUNK])
                    self._base_checksum = image.info.get(_BASE_CHUNK, self._base_checksum)
                    image.verify()
                if "video" in record and (self.path / record["video"]).stat().st_size != record["video_bytes"]:
                    continue
            except (OSError, SyntaxError, KeyError, ValueError):  # Pillow calls a bad checksum a SyntaxError
                continue
            only = {self._only_reward: record["reward"]} if self._only_reward else {}
            records[index] = record | self._scores(record.get("rewards", only))
        return records

    def _scores(self, scores: dict[str, float]) -> Record:
        """Each reward's score, followed by its named outputs as LABEL/KEY. `reward` is the first reward's score."""
        labels = self.task.labels.values()
        scores = {key: scores[key] for label in labels for key in sorted(scores) if f"{key}/".startswith(f"{label}/")}
        return {"reward": next(iter(scores.values()), None), "rewards": scores}

    def reopen(self, record: Record) -> Image.Image:
        """Reads a saved image back, with the `info` that `save` needs."""
        with Image.open(self.path / record["file"]) as file:
            image = file.convert("RGB")
        image.info = dict(record.items())
        return image

    def save(self, column: Column, index: int, output: Output, scores: dict[str, float]) -> Record:
        image = output[0] if isinstance(output, list) else output
        base = image.info.get("base_checksum") or self._base_checksum
        if self._base_checksum not in (None, base):
            raise ConfigError(
                f"{self.path} holds images from other base weights, or another dtype; choose another --out"
            )
        self._base_checksum = base
        record = {
            "file": self.file(column, index),
            "prompt": self.task.prompt_of(index),
            "seed": image.info["seed"],
            **asdict(column),
            **self._scores(scores),
        }
        if self.task.negative_prompts:
            record["negative_prompt"] = self.task.negative_prompt_of(index)
        if self.task.input_images:
            record["input_images"] = list(map(str, self.task.input_images_of(index)))
        if isinstance(output, list):
            video = to_mp4(as_tensor(output), self.fps)
            record |= {"video": record["file"].removesuffix(".png") + ".mp4", "video_bytes": len(video)}
            self.write(record["video"], video)
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text(_CHUNK, json.dumps(record))
        if base is not None:
            chunks.add_text(_BASE_CHUNK, base)
        image.save(data := io.BytesIO(), "PNG", pnginfo=chunks, compress_level=1)
        self.write(record["file"], data.getvalue())
        return record

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        target = self.path / name
        with failing_as(StorageError, f"can't write {target}"):
            make_folder(target.parent)
            write_file(target, data, durable=durable)
