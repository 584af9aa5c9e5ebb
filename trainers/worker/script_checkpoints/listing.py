"""Lists a script's checkpoint folder as the saves that it holds, and tells which of them were renamed into place."""

import ctypes
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from stat import S_IFDIR, S_ISDIR, S_ISREG
from typing import NamedTuple

from trainers.worker.script_checkpoints import names
from trainers.worker.script_checkpoints.names import SaveNumber

# This stands in for an entry that is unreadable, or is neither a regular file nor a real folder.
_AS_AN_EMPTY_FOLDER = os.stat_result((S_IFDIR, *[0] * 9), {"st_mtime_ns": 0, "st_ctime_ns": 0})
# These are inotify's event masks, and the layout of its events.
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _MODIFY = 0x40, 0x80, 0x100, 0x200, 0x2
_EVENT = struct.Struct("iIII")


class FileSignature(NamedTuple):
    """Identifies one version of a file: it changes whenever the file does."""

    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "FileSignature":
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ino)


Files = dict[str, FileSignature]  # The keys are paths inside the checkpoint folder.


@dataclass
class Save:
    """Groups the files that are finished together.

    A save is all the entries that bear one number, or one unnumbered folder, or the loose files of one folder.
    """

    number: SaveNumber | None = None
    # These are the paths of the save's top-level files and folders.
    entries: list[str] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    # These entries are empty folders, links to folders, special files, or unreadable.
    non_files: list[str] = field(default_factory=list)
    has_folder: bool = False
    renamed: bool = True  # Every entry was renamed into place.
    shrunk: bool = False  # The last change to one of its folders was a deletion.


@dataclass
class Listing:
    """Holds a folder's saves, the logs and settings beside them, and its symbolic links with their targets."""

    saves: list[Save]
    auxiliary: Files
    links: dict[str, str]


def list_saves(root: Path, marker: str | None, was_renamed: Callable[[Path, os.stat_result], bool]) -> Listing:
    """Lists the saves under `root`. Raises OSError if an entry vanishes meanwhile, so the caller should try again."""
    saves: dict[object, Save] = defaultdict(Save)
    auxiliary: Files = {}
    links: dict[str, str] = {}

    def visit(folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            name, number = path.relative_to(root).as_posix(), names.number_in(path.name)
            if names.is_ignored(path.name) and not (names.is_marker(path.name, marker) and path.is_file()):
                continue
            if path.is_symlink():
                links[name] = os.path.relpath(os.path.realpath(path), folder)
                continue
            inside = list(_walk(path))
            files = {
                file.relative_to(root).as_posix(): FileSignature.of(stat)
                for file, stat in inside
                if not _is_folder(stat)
            }
            own_stat, is_folder = inside[0][1], _is_folder(inside[0][1])
            renamed = was_renamed(path, own_stat)
            if is_folder and not number and not renamed and _holds_numbered(name, files):
                visit(path)
            elif all(names.is_auxiliary(PurePosixPath(file).name) for file in files) and not (number and is_folder):
                auxiliary.update(files)
            else:
                save = saves[(folder, number) if number else name if is_folder else folder]
                save.number, save.has_folder = number, save.has_folder or is_folder
                save.entries.append(name)
                save.files |= files
                parents = {entry.parent for entry, _ in inside}
                leaves = (entry for entry, stat in inside if _is_folder(stat) and entry not in parents)
                save.non_files += [entry.relative_to(root).as_posix() for entry in leaves]
                save.renamed &= renamed
                save.shrunk |= is_folder and _last_change_was_deletion(inside)

    visit(root)
    return Listing([save for save in saves.values() if save.files], auxiliary, links)


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yields the path itself, and then all that is in it. A link inside a save counts as the file that it leads to."""
    try:
        stat = path.stat()
        is_folder = _is_folder(stat) and not path.is_symlink()
        children = list(path.iterdir()) if is_folder else []
        is_regular = is_folder or S_ISREG(stat.st_mode)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.path.lexists(path):
            raise
        is_regular, children = False, []
    yield path, stat if is_regular else _AS_AN_EMPTY_FOLDER
    for child in children:
        yield from _walk(child)


def _is_folder(stat: os.stat_result) -> bool:
    return S_ISDIR(stat.st_mode)


def _holds_numbered(folder: str, files: Files) -> bool:
    parts = {part for file in files for part in PurePosixPath(file).relative_to(folder).parts}
    return any(map(names.number_in, parts))


def _last_change_was_deletion(inside: list[tuple[Path, os.stat_result]]) -> bool:
    """Adding an entry updates the times of the entry and of its folder, while a deletion updates only the folder's."""
    newest_file = max((stat.st_ctime_ns for _, stat in inside if not _is_folder(stat)), default=0)
    newest_folder = max(stat.st_mtime_ns for _, stat in inside if _is_folder(stat))
    own_stat = inside[0][1]
    return newest_folder > newest_file and not own_stat.st_ctime_ns > newest_folder


class RenameDetector:
    """Tells an entry that was renamed into place from an entry that was written there.

    It uses inotify on Linux. Elsewhere it uses timestamps, which miss a rename in the same tick as the last write.
    """

    def __init__(self, root: Path) -> None:
        self._libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._inotify_fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if self._libc else -1
        self._folders: dict[int, Path] = {}
        self._renamed: set[Path] = set()
        self._watch(root)

    def __call__(self, path: Path, path_stat: os.stat_result) -> bool:
        """Returns whether `path` was renamed into place.

        Take `path_stat` first, so that no later write is overlooked.
        """
        self._watch(path.parent)
        self._read_events()
        return path in self._renamed or (_is_folder(path_stat) and path_stat.st_ctime_ns > path_stat.st_mtime_ns)

    def _watch(self, folder: Path) -> None:
        if self._libc and self._inotify_fd >= 0 and folder not in self._folders.values():
            mask = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _MODIFY
            self._folders[self._libc.inotify_add_watch(self._inotify_fd, os.fsencode(folder), mask)] = folder

    def _read_events(self) -> None:
        with suppress(BlockingIOError):
            while self._inotify_fd >= 0 and (data := os.read(self._inotify_fd, 1 << 16)):
                offset = 0
                while offset < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    if watch < 0:  # Events were lost.
                        self._renamed.clear()
                    elif watch in self._folders:
                        path = self._folders[watch] / os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                        (self._renamed.add if mask & _MOVED_TO else self._renamed.discard)(path)
