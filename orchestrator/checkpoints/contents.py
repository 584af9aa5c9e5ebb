"""Any folder as a store can hold it: plain files under plain names, and a layout that says the rest."""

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

from orchestrator.messages.units import some
from orchestrator.runs.records.codec import Value
from orchestrator.storage.folder_sync import is_litter
from orchestrator.system.cache import PARTIAL

_RENAMED = ".orch-renamed"
_MAX_PLAIN_BYTES = 600  # Of a key's 1,024. The store's prefix and the run's folders take the rest.
_UNFIT = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")  # For a key, or for the XML of a listing.
_MOST_NAMED = 20


class Layout(Value):
    """Paths are percent-encoded, since they need not be UTF-8."""

    names: dict[str, str] = {}  # Stored name -> path, where they differ.
    executable: tuple[str, ...] = ()  # Stored names.
    folders: tuple[str, ...] = ()  # The empty ones.
    links: dict[str, str] = {}  # Path -> the path in the folder that it leads to.


@dataclass
class Contents:
    files: dict[str, Path] = field(default_factory=dict)  # By stored name.
    layout: Layout = field(default_factory=Layout)
    borrowed: set[str] = field(default_factory=set)  # Files of other folders, to which links lead.
    left_out: list[str] = field(default_factory=list)  # Each with the reason.

    def leave_out(self, path: str, why: str | None) -> None:
        self.left_out.append(f"{shown(path)} ({why})")


def path_in(layout: Layout, stored: str) -> str:
    return _decoded(layout.names[stored]) if stored in layout.names else stored


def shown(path: str) -> str:
    """Safe in a terminal and in JSON."""
    return repr(path if len(path) < 200 else f"{path[:80]}...{path[-100:]}")


def tell_left_out(what: str, left_out: Sequence[str], warn: Callable[[str], None]) -> None:
    if left_out:
        warn(f"Left out of {what}: {some(left_out, _MOST_NAMED)}.")


def read_contents(folder: Path) -> Contents:
    """A link to something in the folder stays a link. Any other counts as what it leads to."""
    return _Walk(folder).run()


class _Walk:
    def __init__(self, folder: Path) -> None:
        self._folder, self._root = folder, Path(os.path.realpath(folder))
        self._contents = Contents()
        self._seen: dict[Path, str] = {}  # Real path -> path in the folder.
        self._pending: deque[tuple[str, Path, bool]] = deque()
        self._names: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._executable: list[str] = []
        self._empty: list[str] = []

    def run(self) -> Contents:
        if os.path.lexists(self._folder):
            self._pending.append(("" if os.path.isdir(self._root) else self._folder.name, self._root, False))
        while self._pending:
            name, path, borrowed = self._pending.popleft()
            try:
                self._visit(name, path, borrowed)
            except OSError as error:
                self._contents.leave_out(name or ".", error.strerror)
        self._contents.layout = Layout(
            names=self._names, executable=tuple(self._executable), folders=tuple(self._empty), links=self._links
        )
        return self._contents

    def _visit(self, name: str, path: Path, borrowed: bool) -> None:
        mode = path.stat().st_mode
        if path.is_symlink():
            path = Path(os.path.realpath(path))
            borrowed |= stat.S_ISDIR(mode)
        if path in self._seen:
            self._links[_encoded(name)] = _encoded(self._seen[path])
        elif stat.S_ISREG(mode):
            path.open("rb").close()
            self._add_file(name, path, mode, borrowed)
        elif not stat.S_ISDIR(mode):
            self._contents.leave_out(name, "a pipe, socket or device")
        elif path in self._root.parents:
            self._contents.leave_out(name, "a link to a folder that holds this one")
        else:
            self._add_folder(name, path, borrowed)

    def _add_file(self, name: str, path: Path, mode: int, borrowed: bool) -> None:
        stored = name if _is_plain(name) else _renamed(name)
        self._contents.files[stored] = path
        if stored != name:
            self._names[stored] = _encoded(name)
        if mode & stat.S_IXUSR:
            self._executable.append(stored)
        if borrowed:
            self._contents.borrowed.add(stored)
        if self._root in path.parents:
            self._seen[path] = name

    def _add_folder(self, name: str, path: Path, borrowed: bool) -> None:
        with os.scandir(path) as entries:
            children = sorted(entries, key=lambda entry: entry.name)
        self._seen[path] = name or "."
        if name and not children:
            self._empty.append(_encoded(name))
        for child in children:  # Links come last, so that what they lead to has its own name by then.
            add = self._pending.append if child.is_symlink() else self._pending.appendleft
            add((f"{name}/{child.name}" if name else child.name, Path(child.path), borrowed))


def _is_plain(name: str) -> bool:
    """Whether every store keeps and lists it as it is, and no file manager overwrites it there."""
    return (
        not _UNFIT.search(name)
        and len(name.encode()) <= _MAX_PLAIN_BYTES
        and not any(
            part != part.strip() or part.endswith(PARTIAL) or part == _RENAMED or is_litter(part)
            for part in name.split("/")
        )
    )


def _renamed(name: str) -> str:
    return f"{_RENAMED}/{xxhash.xxh3_128_hexdigest(os.fsencode(name))}"


def _encoded(path: str) -> str:
    return quote(os.fsencode(path))


def _decoded(text: str) -> str:
    return unquote_to_bytes(text).decode(errors="surrogateescape")


def lay_out(
    files: Mapping[str, Path],
    layout: Layout,
    into: Path,
    warn: Callable[[str], None],
    place: Callable[[Path, Path], object] = Path.replace,
) -> None:
    """Make the folder again from its files, given by stored name. A name that this disk refuses costs no file."""
    placed: set[int] = set()
    problems, executable = [], set(layout.executable)
    for stored, source in files.items():
        name = path_in(layout, stored)
        try:
            target = _make_way(into, name)
            if target.exists() and target.stat().st_ino in placed:
                raise ValueError("this disk takes it for another file's name")
            place(source, target)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            place(source, target := _make_way(into, _renamed(name)))
            problems.append(f"{shown(name)} is at {_renamed(name)} ({_reason(error)})")
        placed.add(target.stat().st_ino)
        if stored in executable:
            with suppress(OSError):  # Some disks have no modes.
                target.chmod((mode := target.stat().st_mode) | (mode & 0o444) >> 2)
    for name in (*layout.folders, *layout.links):
        try:
            target = _make_way(into, _decoded(name))
            if name in layout.links:
                _link(target, _inside(into, _decoded(layout.links[name])))
            else:
                target.mkdir(exist_ok=True)
        except (OSError, ValueError) as error:
            problems.append(f"{shown(_decoded(name))} is missing ({_reason(error)})")
    if problems:
        warn(f"Some names cannot be made on this disk: {some(problems, _MOST_NAMED)}.")


def _inside(folder: Path, name: str) -> Path:
    path = folder / name
    if Path(name).anchor or ".." in Path(name).parts:
        raise ValueError("it leads out of the folder")
    return path


def _make_way(into: Path, name: str) -> Path:
    target = _inside(into, name)
    if not Path(os.path.realpath(target.parent)).is_relative_to(os.path.realpath(into)):
        raise ValueError("it leads out of the folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _link(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    try:
        link.symlink_to(os.path.relpath(target, link.parent), target.is_dir())
    except OSError:  # A disk without links.
        if target in link.parents:
            raise
        (shutil.copytree if target.is_dir() else shutil.copy)(target, link)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or ascii(str(error))[1:-1]
