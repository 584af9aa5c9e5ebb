"""Streams the bodies of uploads and downloads, so that a body is never copied or held in memory whole."""

import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from orchestrator.storage.base import StoreError, StoreUnavailable, disk_errors

if TYPE_CHECKING:
    from pathlib import Path

    from botocore.response import StreamingBody


class Upload(io.RawIOBase):
    """A request body that boto3 sends in chunks, so that its timeout applies to each chunk and not to the whole."""

    def __init__(self, size: int, read_at: Callable[[int, int], bytes | memoryview]) -> None:
        self._size, self._read_at, self._position = size, read_at, 0

    @classmethod
    def of_memory(cls, data: memoryview) -> "Upload":
        return cls(len(data), lambda start, stop: data[start:stop])

    @classmethod
    def of_file(cls, path: "Path", file: io.BufferedReader, offset: int, size: int) -> "Upload":
        def read_at(start: int, stop: int) -> bytes:
            with disk_errors(path):
                file.seek(offset + start)
                data = file.read(stop - start)
            if len(data) < stop - start:
                raise StoreError(f"{path} shrank while it was being uploaded.")
            return data

        return cls(size, read_at)

    def read(self, size: int = -1) -> Any:
        start = self._position
        self._position = self._size if size < 0 else min(self._size, start + size)
        return self._read_at(start, self._position)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class Overwritten(StoreUnavailable):
    """A download broke off, and the object was replaced before the download could resume."""


class Download(io.BufferedIOBase):
    """A stream of an object's bytes. If the connection breaks, it resumes at the same byte of the same version."""

    def __init__(
        self,
        request: Callable[[int], "tuple[StreamingBody, str] | None"],
        retry: Callable[[Callable[[], bytes]], bytes],
        start: int,
    ) -> None:
        """`request` returns the body from a byte position and the object's version, or None past the object's end."""
        self._request, self._retry, self._position = request, retry, start
        self._body: StreamingBody | None = None
        self._version: str | None = None
        self._overwritten = False

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(1 << 20), b""))
        data = self._read_chunk(size)
        while 0 < len(data) < size and (more := self._read_chunk(size - len(data))):
            data += more
        return data

    def _read_chunk(self, size: int) -> bytes:
        data = self._retry(lambda: self._read_once(size))
        if self._overwritten:
            raise Overwritten("The connection to the store broke, and the object was replaced meanwhile.")
        self._position += len(data)
        return data

    def _read_once(self, size: int) -> bytes:
        if self._body is None:
            reply = self._request(self._position)
            if reply is None:
                return b""
            self._body, version = reply
            self._overwritten = self._version not in (None, version)
            self._version = version
        try:
            return self._body.read(size) if size else b""
        except Exception:
            self._close_body()
            raise

    def _close_body(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None

    def close(self) -> None:
        self._close_body()
        super().close()

    def readable(self) -> bool:
        return True
