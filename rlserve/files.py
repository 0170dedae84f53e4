"""Writing files and folders so that a crash leaves the old content or the new, never a part."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash
from safetensors import SafetensorError

from rlserve.errors import RLServeError


@contextlib.contextmanager
def failing_as(kind: type[RLServeError], message: str, param: str | None = None) -> Iterator[None]:
    """Raises an error of the system or of safetensors as `kind`, with its reason after the message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise kind(f"{message}: {getattr(error, 'strerror', None) or error}", param) from None


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Gives a hidden path to write a file or folder to, and renames that to `path` if the block ends well.

    A folder can only take a place that is free. With `durable`, the result also survives a power cut, provided that
    the folder around it does: see `make_folder`.
    """
    partial = path.with_name(f".{path.name}.partial")
    remove(partial)  # left by a process that was killed
    try:
        yield partial
        if durable:
            flush_tree(partial)
        partial.replace(path)
    finally:
        remove(partial)
    if durable:
        flush(path.parent)


def write_file(path: Path, data: bytes, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as partial:
        partial.write_bytes(data)


def make_folder(path: Path) -> None:
    """Makes a folder and its parents where they are missing, so that they survive a power cut."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    flush(*(each.parent for each in missing))


def flush_tree(path: Path) -> None:
    """Flushes a file, or a folder with all that is in it."""
    flush(*path.rglob("*"), path)


def flush(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno == errno.EIO or not path.is_dir():  # some file systems can't flush a folder
                raise
        finally:
            os.close(descriptor)


def file_checksum(path: Path) -> str:
    checksum = xxhash.xxh3_128()
    with path.open("rb") as file:
        while data := file.read(1 << 24):
            checksum.update(data)
    return checksum.hexdigest()


def remove(path: Path) -> None:
    """Removes a file or a folder, as far as it can."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
