"""A version's folder, read piece by piece by a caller that has no access to the state folder."""

import asyncio
from pathlib import Path

from rlserve.errors import NotFoundError, StorageError
from rlserve.protocol.versions import Version
from rlserve.serving.publisher.full_folder import FolderFile
from rlserve.serving.publisher.resident import Resident
from rlserve.serving.publisher.store import Store

_PIECE_BYTES = 16 << 20


class Downloads:
    def __init__(self, store: Store, resident: Resident) -> None:
        self._store = store
        self._resident = resident

    async def files(self, version: Version) -> dict[str, int]:
        """Their sizes, by path."""
        if not version.durable:
            return {path: file.nbytes for path, file in (await self._in_memory(version)).items()}
        return {path: file.stat().st_size for path, file in self._on_disk(version).items()}

    async def read(self, version: Version, path: str, offset: int) -> bytes:
        """The next piece from `offset` on; empty at the file's end."""
        files = self._on_disk(version) if version.durable else await self._in_memory(version)
        if (file := files.get(path)) is None:
            raise NotFoundError(f"version {version.version} of {version.name} has no file {path!r:.200}", "path")
        if isinstance(file, FolderFile):
            return await asyncio.to_thread(file.read, offset, _PIECE_BYTES)
        return await asyncio.to_thread(_read, file, offset)

    def _on_disk(self, version: Version) -> dict[str, Path]:
        folder = self._store.folder(version)
        return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}

    async def _in_memory(self, version: Version) -> dict[str, FolderFile]:
        with self._resident.using(version.digest):
            return await asyncio.to_thread(self._store.full_folders.files, await self._resident.load(version))


def _read(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(_PIECE_BYTES)
    except OSError as error:
        raise StorageError(f"can't read {path}: {error.strerror}") from None
