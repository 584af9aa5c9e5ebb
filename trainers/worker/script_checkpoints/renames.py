"""Tell what was renamed into place from what was written there."""

import ctypes
import os
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _MODIFY = 0x40, 0x80, 0x100, 0x200, 0x2
_EVENT = struct.Struct("iIII")


class Renames:
    """By inotify on Linux. Elsewhere by timestamps, which miss a rename in the same tick as the last write."""

    def __init__(self, root: Path) -> None:
        self._libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._events = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if self._libc else -1
        self._folders: dict[int, Path] = {}
        self._renamed: set[Path] = set()
        self._watch(root)

    def __call__(self, path: Path, seen: os.stat_result) -> bool:
        """Asked after `seen` was taken, so that a later write in place is never overlooked."""
        self._watch(path.parent)
        self._read()
        return path in self._renamed or (stat.S_ISDIR(seen.st_mode) and seen.st_ctime_ns > seen.st_mtime_ns)

    def _watch(self, folder: Path) -> None:
        if self._libc and self._events >= 0 and folder not in self._folders.values():
            mask = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _MODIFY
            self._folders[self._libc.inotify_add_watch(self._events, os.fsencode(folder), mask)] = folder

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while self._events >= 0 and (data := os.read(self._events, 1 << 16)):
                offset = 0
                while offset < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    if watch < 0:  # Events were lost.
                        self._renamed.clear()
                    elif watch in self._folders:
                        path = self._folders[watch] / os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                        (self._renamed.add if mask & _MOVED_TO else self._renamed.discard)(path)
