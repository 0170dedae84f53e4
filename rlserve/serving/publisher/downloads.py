"""A version's folder, read piece by piece by a caller that has no access to the state folder."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from rlserve.errors import NotFoundError, StorageError
from rlserve.protocol.messages import Version
from rlserve.serving.publisher.full_folder import FolderFile
from rlserve.serving.publisher.resident import Resident
from rlserve.serving.publisher.store import Store

_PIECE_BYTES = 16 << 20


class _StoredFile(NamedTuple):
    path: Path
    nbytes: int

    def read(self, offset: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise StorageError(f"can't read {self.path}: {error.strerror}") from None


class Downloads:
    def __init__(self, store: Store, resident: Resident) -> None:
        self._store = store
        self._resident = resident
        self._listings: LRUCache[tuple[str, int], dict[str, _StoredFile]] = LRUCache(8)

    async def files(self, version: Version) -> dict[str, int]:
        """Their sizes, by path."""
        files = await (self._on_disk if version.durable else self._in_memory)(version)
        return {path: file.nbytes for path, file in files.items()}

    async def read(self, version: Version, path: str, offset: int) -> bytes:
        """The next piece from `offset` on; empty at the file's end."""
        files = await (self._on_disk if version.durable else self._in_memory)(version)
        if (file := files.get(path)) is None:
            raise NotFoundError(f"version {version.version} of {version.name} has no file {path!r:.200}", "path")
        return await asyncio.to_thread(file.read, offset, _PIECE_BYTES)

    async def _on_disk(self, version: Version) -> dict[str, _StoredFile]:
        if (key := (version.name, version.version)) not in self._listings:
            self._listings[key] = await asyncio.to_thread(_list, self._store.folder(version))
        return self._listings[key]

    async def _in_memory(self, version: Version) -> dict[str, FolderFile]:
        with self._resident.using(version.digest):
            return await asyncio.to_thread(self._store.full_folders.files, await self._resident.load(version))


def _list(folder: Path) -> dict[str, _StoredFile]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): _StoredFile(path, path.stat().st_size) for path in paths}
