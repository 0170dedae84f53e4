"""A disk that keeps only what was flushed: a file's bytes, and a folder's list of names, as of their last fsync."""

import contextlib
import os
import stat
from pathlib import Path
from unittest import mock


class Disk:
    def __init__(self, root, stack):
        self._stack = stack
        self._root = root.stat().st_ino
        self._flushed = {self._root: {}}  # by inode
        self._folders = {self._root}
        self.moments = []  # what it held after each flush

    def fsync(self, descriptor):
        info = os.fstat(descriptor)
        if stat.S_ISDIR(info.st_mode):
            self._flushed[info.st_ino] = {name: self._pin(name, descriptor) for name in os.listdir(descriptor)}
        else:
            self._stack.callback(os.close, os.dup(descriptor))
            self._flushed[info.st_ino] = os.pread(descriptor, info.st_size, 0)
        self.moments.append(dict(self._flushed))

    def _pin(self, name, folder):
        """An open file's inode isn't given to another."""
        self._stack.callback(os.close, descriptor := os.open(name, os.O_RDONLY, dir_fd=folder))
        if stat.S_ISDIR((info := os.fstat(descriptor)).st_mode):
            self._folders.add(info.st_ino)
        return info.st_ino

    def restore(self, moment, target: Path, inode=None):
        """Writes what a power cut at that moment would have left."""
        inode = inode or self._root
        if inode not in self._folders:
            target.write_bytes(moment.get(inode, b""))
            return target
        target.mkdir()
        for name, child in moment.get(inode, {}).items():
            self.restore(moment, target / name, child)
        return target


@contextlib.contextmanager
def watched_disk(root):
    with contextlib.ExitStack() as stack, mock.patch.object(os, "fsync", (disk := Disk(root, stack)).fsync):
        yield disk
