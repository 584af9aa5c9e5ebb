"""Maps any folder to what a store can hold, and back: plain files under plain names, and a layout for the rest."""

import errno
import os
import re
import shutil
import stat
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

import xxhash

from orchestrator.messages.units import list_some
from orchestrator.runs.records.codec import Value
from orchestrator.storage.folder_sync import is_junk_file
from orchestrator.system.cache import PARTIAL_SUFFIX

_RENAMED_FOLDER = ".orch-renamed"
# A key may have 1,024 bytes, and the store's prefix and the run's folders need the rest.
_MAX_PLAIN_BYTES = 600
# These characters cannot appear in a key, or in the XML of a listing.
_FORBIDDEN_CHARACTERS = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
_MAX_NAMES_IN_WARNING = 20


class Layout(Value):
    """Records what the stored files alone do not show. Paths are percent-encoded, since they need not be UTF-8."""

    names: dict[str, str] = {}  # This maps a stored name to its real path, where the two differ.
    executable: tuple[str, ...] = ()  # These are the stored names of the executable files.
    folders: tuple[str, ...] = ()  # Only empty folders are listed.
    links: dict[str, str] = {}  # This maps each link's path to the path in the folder that it leads to.


@dataclass
class Contents:
    """Describes a local folder as it will be stored."""

    files: dict[str, Path] = field(default_factory=dict)  # The keys are stored names.
    layout: Layout = field(default_factory=Layout)
    external: set[str] = field(default_factory=set)  # These files lie in other folders, which links lead to.
    # Each entry is a path with the reason why it was left out.
    left_out: list[str] = field(default_factory=list)

    def leave_out(self, path: str, why: str | None) -> None:
        self.left_out.append(f"{printable_path(path)} ({why})")


def real_path(layout: Layout, stored: str) -> str:
    """Returns the real path, inside its folder, of the file with this stored name."""
    return _percent_decode(layout.names[stored]) if stored in layout.names else stored


def printable_path(path: str) -> str:
    """Returns a path quoted and shortened, so that it is safe in a terminal and in JSON."""
    return repr(path if len(path) < 200 else f"{path[:80]}...{path[-100:]}")


def warn_of_left_out(what: str, left_out: Sequence[str], warn: Callable[[str], None]) -> None:
    if left_out:
        warn(f"Left out of {what}: {list_some(left_out, _MAX_NAMES_IN_WARNING)}.")


def read_contents(folder: Path) -> Contents:
    """Walks a folder. A link to something in the folder stays a link, and any other link counts as its target."""
    return _FolderWalk(folder).run()


class _FolderWalk:
    def __init__(self, folder: Path) -> None:
        self._folder, self._root = folder, Path(os.path.realpath(folder))
        self._contents = Contents()
        self._seen: dict[Path, str] = {}  # This maps each visited real path to its path in the folder.
        self._pending: deque[tuple[str, Path, bool]] = deque()
        self._names: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._executable: list[str] = []
        self._empty_folders: list[str] = []

    def run(self) -> Contents:
        if os.path.lexists(self._folder):
            self._pending.append(("" if os.path.isdir(self._root) else self._folder.name, self._root, False))
        while self._pending:
            name, path, external = self._pending.popleft()
            try:
                self._visit(name, path, external)
            except OSError as error:
                self._contents.leave_out(name or ".", error.strerror)
        self._contents.layout = Layout(
            names=self._names, executable=tuple(self._executable), folders=tuple(self._empty_folders), links=self._links
        )
        return self._contents

    def _visit(self, name: str, path: Path, external: bool) -> None:
        mode = path.stat().st_mode
        if path.is_symlink():
            path = Path(os.path.realpath(path))
            external |= stat.S_ISDIR(mode)
        if path in self._seen:
            self._links[_percent_encode(name)] = _percent_encode(self._seen[path])
        elif stat.S_ISREG(mode):
            # Opening the file raises if it cannot be read.
            path.open("rb").close()
            self._add_file(name, path, mode, external)
        elif not stat.S_ISDIR(mode):
            self._contents.leave_out(name, "a pipe, socket or device")
        elif path in self._root.parents:
            self._contents.leave_out(name, "a link to a folder that holds this one")
        else:
            self._add_folder(name, path, external)

    def _add_file(self, name: str, path: Path, mode: int, external: bool) -> None:
        stored = name if _is_plain(name) else _hashed_name(name)
        self._contents.files[stored] = path
        if stored != name:
            self._names[stored] = _percent_encode(name)
        if mode & stat.S_IXUSR:
            self._executable.append(stored)
        if external:
            self._contents.external.add(stored)
        if self._root in path.parents:
            self._seen[path] = name

    def _add_folder(self, name: str, path: Path, external: bool) -> None:
        with os.scandir(path) as entries:
            children = sorted(entries, key=lambda entry: entry.name)
        self._seen[path] = name or "."
        if name and not children:
            self._empty_folders.append(_percent_encode(name))
        for child in children:  # Links are visited last, so that their targets have their own names by then.
            add = self._pending.append if child.is_symlink() else self._pending.appendleft
            add((f"{name}/{child.name}" if name else child.name, Path(child.path), external))


def _is_plain(name: str) -> bool:
    """Returns whether every store keeps and lists this name as it is, and no file manager overwrites it there."""
    return (
        not _FORBIDDEN_CHARACTERS.search(name)
        and len(name.encode()) <= _MAX_PLAIN_BYTES
        and not any(
            part != part.strip() or part.endswith(PARTIAL_SUFFIX) or part == _RENAMED_FOLDER or is_junk_file(part)
            for part in name.split("/")
        )
    )


def _hashed_name(name: str) -> str:
    return f"{_RENAMED_FOLDER}/{xxhash.xxh3_128_hexdigest(os.fsencode(name))}"


def _percent_encode(path: str) -> str:
    return quote(os.fsencode(path))


def _percent_decode(text: str) -> str:
    return unquote_to_bytes(text).decode(errors="surrogateescape")


def rebuild_folder(
    files: Mapping[str, Path],
    layout: Layout,
    into: Path,
    warn: Callable[[str], None],
    put_file: Callable[[Path, Path], object] = Path.replace,
) -> None:
    """Rebuilds a folder from its files, which are given by stored name.

    A file whose name this disk refuses is kept under a hashed name, with a warning.
    """
    placed_inodes: set[int] = set()
    problems, executable = [], set(layout.executable)
    for stored, source in files.items():
        name = real_path(layout, stored)
        try:
            target = _prepare_target(into, name)
            if target.exists() and target.stat().st_ino in placed_inodes:
                raise ValueError("this disk takes it for another file's name")
            put_file(source, target)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            put_file(source, target := _prepare_target(into, _hashed_name(name)))
            problems.append(f"{printable_path(name)} is at {_hashed_name(name)} ({_reason(error)})")
        placed_inodes.add(target.stat().st_ino)
        if stored in executable:
            with suppress(OSError):  # Some disks have no modes.
                # The file becomes executable for whoever may read it.
                target.chmod((mode := target.stat().st_mode) | (mode & 0o444) >> 2)
    for name in (*layout.folders, *layout.links):
        try:
            target = _prepare_target(into, _percent_decode(name))
            if name in layout.links:
                _link(target, _path_inside(into, _percent_decode(layout.links[name])))
            else:
                target.mkdir(exist_ok=True)
        except (OSError, ValueError) as error:
            problems.append(f"{printable_path(_percent_decode(name))} is missing ({_reason(error)})")
    if problems:
        warn(f"Some names cannot be made on this disk: {list_some(problems, _MAX_NAMES_IN_WARNING)}.")


def _path_inside(folder: Path, name: str) -> Path:
    path = folder / name
    if Path(name).anchor or ".." in Path(name).parts:
        raise ValueError("it leads out of the folder")
    return path


def _prepare_target(into: Path, name: str) -> Path:
    target = _path_inside(into, name)
    if not Path(os.path.realpath(target.parent)).is_relative_to(os.path.realpath(into)):
        raise ValueError("it leads out of the folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _link(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    try:
        link.symlink_to(os.path.relpath(target, link.parent), target.is_dir())
    except OSError:  # This disk has no symbolic links.
        if target in link.parents:
            raise
        (shutil.copytree if target.is_dir() else shutil.copy)(target, link)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or ascii(str(error))[1:-1]
