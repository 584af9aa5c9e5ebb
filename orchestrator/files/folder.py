"""The files of a model or a data set in a folder on this computer."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from orchestrator.files.base import FileFilter, InputFile, Kind, Location
from orchestrator.messages.errors import InputError, no_such_data


class LocalFile(InputFile):
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path

    def version(self) -> str:
        """Hashes the content, at several GB a second. A time stamp would miss some copies and quick edits."""
        with _data_errors(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()

    def size(self) -> int:
        with _data_errors(self.path):
            return self.path.stat().st_size

    def fetch(self) -> Path:
        return self.path

    def read_range(self, start: int, count: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(count)

    def _open_partly(self) -> Path:
        return self.path


class FolderLocation(Location):
    def __init__(self, path: str, kind: Kind) -> None:
        self._path, self._kind = path, kind

    def file_names(self) -> list[str]:
        if self._kind == "model":
            return [path.name for path in self._root().iterdir() if path.is_file()]
        with _data_errors(self._root()):
            return list(_walk(self._root()))

    def has_file(self, name: str) -> bool:
        """Also finds a model's files in sub-folders, which `file_names` leaves out."""
        return (self._root() / name).is_file()

    def file(self, name: str) -> LocalFile:
        path = self._root() / name
        return LocalFile(path) if self._kind == "model" else _data_file(path)

    def single_file(self) -> LocalFile | None:
        with _data_errors(root := self._root()):
            return None if root.is_dir() else _data_file(root)

    def pin(self, select: FileFilter) -> None:
        return None

    def _root(self) -> Path:
        if self._kind == "model" and not os.path.isdir(self._path):
            raise InputError(
                f"{self._path} is not a folder. Give the folder that holds the model's files, or a hub id."
            )
        return Path(self._path)


def _data_file(path: Path) -> LocalFile:
    with _data_errors(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is a pipe or a device. Save the data as a file.")
    return LocalFile(path)


def _walk(root: Path) -> Iterator[str]:
    """Yields the relative paths of the files under `root`. It skips hidden folders, and enters a linked one once."""

    def reraise(error: OSError) -> None:
        raise error

    seen = {root.resolve()}
    for folder, subfolders, files in os.walk(root, onerror=reraise, followlinks=True):
        by_target = {Path(folder, name).resolve(): name for name in sorted(subfolders) if not name.startswith(".")}
        subfolders[:] = [name for target, name in by_target.items() if target not in seen]
        seen.update(by_target)
        yield from (Path(folder, name).relative_to(root).as_posix() for name in files)


@contextmanager
def _data_errors(path: Path) -> Iterator[None]:
    """Turns a failure to read the user's data into an InputError."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(no_such_data(Path(error.filename))) from error
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot read the data: {error.strerror}.") from error
