"""The interface that a folder, a bucket and the hub share: a location lists its files, and each file can be read."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

Kind = Literal["model", "dataset"]
FileFilter = Callable[[list[str]], list[str]]  # It takes the names of a location's files, and returns some of them.


class InputFile(ABC):
    """One file of a model or a data set, wherever it is stored."""

    name: str  # This is the whole path or address, as messages show it.

    @abstractmethod
    def version(self) -> str:
        """Returns a value that changes whenever the content does. Finding it may read the whole file."""

    @abstractmethod
    def size(self) -> int:
        """Returns the file's size in bytes."""

    @abstractmethod
    def fetch(self) -> Path:
        """Returns the path of the whole file on this computer, after downloading the file if that is needed."""

    @abstractmethod
    def read_range(self, start: int, count: int) -> bytes:
        """Returns `count` bytes, or fewer where the file ends, without downloading the rest of the file."""

    @abstractmethod
    def _open_partly(self) -> "Path | io.BufferedReader[Any]":
        """Returns the cheapest way to read a small part of the file."""

    def is_cached(self) -> bool:
        """Returns whether the hub's cache on this computer holds the file."""
        return False

    def check_access(self) -> None:
        """Raises InputError if the user may list the file but not read it. Nothing is downloaded."""
        return

    @contextmanager
    def open(self, few_rows: bool) -> Iterator["Path | io.BufferedReader[Any]"]:
        """Yields a path or a stream to read. With `few_rows`, a remote file is fetched only where it is read."""
        try:
            yield self._open_partly() if few_rows else self.fetch()
        finally:
            self._delete_temporary_copy()

    def _delete_temporary_copy(self) -> None:
        return


class Location(ABC):
    """The place that holds the files of one model or one data set. Making a Location reads nothing."""

    @abstractmethod
    def file_names(self) -> list[str]:
        """Returns the files' relative paths. A model in a folder or a bucket has only the files at its top level."""

    @abstractmethod
    def file(self, name: str) -> InputFile:
        """Returns one of the files that `file_names` lists."""

    @abstractmethod
    def pin(self, select: FileFilter) -> str | None:
        """Returns a revision that changes whenever a selected file does, or None if the location has no revisions."""

    def has_file(self, name: str) -> bool:
        return name in self.file_names()

    def single_file(self) -> InputFile | None:
        """Returns the file that a data set's address names, or None if the address names a collection of files."""
        return None
