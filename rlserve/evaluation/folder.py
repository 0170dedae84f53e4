"""An evaluation's folder. Each PNG holds its own record and is written atomically, so a resume reads only those."""

import io
import json
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from rlserve.errors import ConfigError, StorageError
from rlserve.files import write_file

Record = dict[str, Any]
FORMAT = 1
_RUN = "run.json"
_CHUNK, _BASE_CHUNK = "rlserve", "rlserve-base"  # a PNG's record, and the checksum of the model that made it


@dataclass(frozen=True)
class Column:
    """One version of an adapter, or without a name the base model."""

    lora: str | None = None
    version: int | None = None
    digest: str | None = None

    @property
    def label(self) -> str:
        return "base" if self.lora is None else f"{self.lora}@{self.version}"


@dataclass(frozen=True)
class Task:
    """All that decides the images. A run resumes only under the same task."""

    model: str
    prompts: list[str]
    loras: list[str]  # NAME or NAME@VERSION
    base: bool
    n: int
    seed: int
    reward: str | None
    options: dict[str, Any]

    def prompt_of(self, index: int) -> str:
        return self.prompts[index // self.n]

    @property
    def indices(self) -> range:
        """Of one column's images. Image i has the seed `seed + i` in every column."""
        return range(len(self.prompts) * self.n)


class Folder:
    def __init__(self, path: Path, task: Task) -> None:
        self.path = path
        self.task = task
        self._base_checksum: str | None = None  # of the model that made the images so far

    def earlier_columns(self) -> list[Column] | None:
        """The versions that an interrupted run chose, if it got as far as an image."""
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
        # A field that the file lacks was added to rlserve since, and its default is what the run did.
        earlier = {each.name: each.default for each in fields(self.task) if each.default is not MISSING} | earlier
        before, now = ({**task, **task["options"], "options": None} for task in (earlier, asdict(self.task)))
        if changed := [key for key in now | before if now.get(key) != before.get(key)]:
            raise ConfigError(f"{self.path} holds a run that differs in {', '.join(changed)}; choose another --out")
        return columns

    def begin(self, columns: list[Column]) -> None:
        run = {"format": FORMAT, "task": asdict(self.task), "columns": [asdict(each) for each in columns]}
        self.write(_RUN, json.dumps(run, indent=2).encode(), durable=True)

    def file(self, column: Column, index: int) -> str:
        return f"{column.label}/{index // self.task.n:05d}-{index % self.task.n}.png"

    def load(self, column: Column) -> dict[int, Record]:
        """The records of the images that are whole."""
        records = {}
        for index in self.task.indices:
            try:
                with Image.open(self.path / self.file(column, index)) as image:
                    record = json.loads(image.info[_CHUNK])
                    self._base_checksum = image.info.get(_BASE_CHUNK, self._base_checksum)
                    image.verify()
            except (OSError, SyntaxError, KeyError, ValueError):  # Pillow calls a bad checksum a SyntaxError
                continue
            records[index] = record
        return records

    def save(self, column: Column, index: int, image: Image.Image, reward: float | None) -> Record:
        base = image.info.get("base_checksum") or self._base_checksum
        if self._base_checksum not in (None, base):
            raise ConfigError(
                f"{self.path} holds images from other base weights, or another dtype; choose another --out"
            )
        self._base_checksum = base
        record = {
            "file": self.file(column, index),
            "prompt": self.task.prompt_of(index),
            **{key: image.info[key] for key in ("seed", "lora", "version", "digest")},
            "reward": reward,
        }
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text(_CHUNK, json.dumps(record))
        if base is not None:
            chunks.add_text(_BASE_CHUNK, base)
        image.save(data := io.BytesIO(), "PNG", pnginfo=chunks, compress_level=1)
        self.write(record["file"], data.getvalue())
        return record

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        target = self.path / name
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            write_file(target, data, durable=durable)
        except OSError as error:
            raise StorageError(f"can't write {target}: {error.strerror}") from None
