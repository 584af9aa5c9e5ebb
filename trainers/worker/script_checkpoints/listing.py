"""One look at the checkpoint folder, as the saves that it holds."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from stat import S_IFDIR, S_ISDIR, S_ISREG
from typing import NamedTuple

from trainers.worker.script_checkpoints import names
from trainers.worker.script_checkpoints.names import Number


class Stamp(NamedTuple):
    """Changes whenever a file does."""

    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ino)


Files = dict[str, Stamp]  # By path inside the checkpoint folder.
_AS_AN_EMPTY_FOLDER = os.stat_result((S_IFDIR, *[0] * 9), {"st_mtime_ns": 0, "st_ctime_ns": 0})


@dataclass
class Save:
    """What stands or falls together: all that bears one number, or a folder, or the loose files of one folder."""

    number: Number | None = None
    entries: list[str] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # In its folders: whatever is not a file, and holds none.
    has_folder: bool = False
    renamed: bool = True  # Every entry was renamed into place.
    shrunk: bool = False  # The last change to one of its folders was a deletion.


@dataclass
class Inventory:
    saves: list[Save]
    aside: Files
    links: dict[str, str]


def list_saves(root: Path, marker: str | None, was_renamed: Callable[[Path, os.stat_result], bool]) -> Inventory:
    """Raises OSError if something vanishes meanwhile. The next look will do better."""
    saves: dict[object, Save] = defaultdict(Save)
    aside: Files = {}
    links: dict[str, str] = {}

    def visit(folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            name, number = path.relative_to(root).as_posix(), names.number_in(path.name)
            if names.is_left_out(path.name) and not (names.is_marker(path.name, marker) and path.is_file()):
                continue
            if path.is_symlink():
                links[name] = os.path.relpath(os.path.realpath(path), folder)
                continue
            inside = list(_walk(path))
            files = {file.relative_to(root).as_posix(): Stamp.of(stat) for file, stat in inside if not _is_folder(stat)}
            own, is_folder = inside[0][1], _is_folder(inside[0][1])
            renamed = was_renamed(path, own)
            if is_folder and not number and not renamed and _holds_numbered(name, files):
                visit(path)
            elif all(names.is_aside(PurePosixPath(file).name) for file in files) and not (number and is_folder):
                aside.update(files)
            else:
                save = saves[(folder, number) if number else name if is_folder else folder]
                save.number, save.has_folder = number, save.has_folder or is_folder
                save.entries.append(name)
                save.files |= files
                parents = {each.parent for each, _ in inside}
                leaves = (each for each, stat in inside if _is_folder(stat) and each not in parents)
                save.others += [each.relative_to(root).as_posix() for each in leaves]
                save.renamed &= renamed
                save.shrunk |= is_folder and _shrunk(inside)

    visit(root)
    return Inventory([save for save in saves.values() if save.files], aside, links)


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The path itself, then all that is in it. A link inside a save counts as the file that it leads to."""
    try:
        stat = path.stat()
        is_folder = _is_folder(stat) and not path.is_symlink()
        children = list(path.iterdir()) if is_folder else []
        plain = is_folder or S_ISREG(stat.st_mode)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.path.lexists(path):
            raise
        plain, children = False, []
    yield path, stat if plain else _AS_AN_EMPTY_FOLDER
    for child in children:
        yield from _walk(child)


def _is_folder(stat: os.stat_result) -> bool:
    return S_ISDIR(stat.st_mode)


def _holds_numbered(folder: str, files: Files) -> bool:
    parts = {part for file in files for part in PurePosixPath(file).relative_to(folder).parts}
    return any(map(names.number_in, parts))


def _shrunk(inside: list[tuple[Path, os.stat_result]]) -> bool:
    """Adding an entry stamps the entry as well as its folder. Removing one stamps only the folder."""
    newest_file = max((stat.st_ctime_ns for _, stat in inside if not _is_folder(stat)), default=0)
    newest_folder = max(stat.st_mtime_ns for _, stat in inside if _is_folder(stat))
    own = inside[0][1]
    return newest_folder > newest_file and not own.st_ctime_ns > newest_folder
