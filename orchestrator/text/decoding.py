"""Bytes to text: compression, encodings and line ends."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from backports import zstd

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import size
from orchestrator.text.expansion import ALWAYS_ALLOWED_BYTES, Expansion, read_up_to

BLOCK_CHARS = 1 << 18
_UNPACKED_BLOCK_BYTES = 1 << 16
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV UTF-8 or plain text",
    b"%PDF-": "a PDF. Extract its text first",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2. Unpack it, or use gzip" for level in range(1, 10)},
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


@contextmanager
def open_bytes(source: "Path | io.BufferedReader[Any]", name: str) -> Iterator[tuple["io.BufferedReader[Any]", int]]:
    """Gives the file's content and the size that it is stored in. A compressed file's content cannot seek."""
    try:
        with source.open("rb") if isinstance(source, Path) else source as file:
            stored_bytes = file.seek(0, io.SEEK_END)
            file.seek(0)
            if file.peek(4).startswith((_GZIP, _ZSTD)):
                blocks = Expansion(name, stored_bytes).counted(lambda: _unpacked(file), len, file)
                yield io.BufferedReader(_Blocks(blocks), _UNPACKED_BLOCK_BYTES), stored_bytes
            else:
                yield file, stored_bytes
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"{name}: the compressed file is damaged or cut short ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"{name}: cannot read the data: {error.strerror or error}.") from error


def _unpacked(file: "io.BufferedReader[Any]") -> Iterator[bytes]:
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if file.peek(4).startswith(_GZIP) else zstd.ZstdFile(file)
    while block := stream.read1(_UNPACKED_BLOCK_BYTES):
        yield block


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._rest or memoryview(next(self._blocks, b""))
        part, self._rest = block[: len(buffer)], block[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


def unpacked_start(start: bytes, name: str) -> bytes:
    """All that the first bytes of a file hold, if it is compressed; and otherwise those bytes."""
    if not start.startswith((_GZIP, _ZSTD)):
        return start
    content = io.BytesIO()
    with suppress(EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError):
        for block in _unpacked(io.BufferedReader(io.BytesIO(start))):
            if content.tell() + content.write(block) > ALWAYS_ALLOWED_BYTES:
                raise OrchError(f"{name} unpacks to too much for a sample of it to tell its size.")
    return content.getvalue()


def read_bytes(path: Path, what: str, max_bytes: int) -> bytes:
    """Returns a small file, whole. A pipe or a device has no size, so the limit is on what is read."""
    try:
        with path.open("rb") as file:
            raw = read_up_to(file, max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read {what}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise InputError(f"{path}: too big for {what}, which may hold {size(max_bytes)} at most.")
    return raw


def read_text(path: Path, what: str, max_bytes: int, *, windows: bool = False) -> str:
    """A small file, whole. With `windows` it may also be in Windows-1252, as Excel and Notepad write."""
    raw, encoding = read_bytes(path, what, max_bytes), None
    if windows:
        from bs4 import UnicodeDammit  # It follows a byte-order mark, or else takes the first of these that fits.

        encoding = UnicodeDammit(raw, user_encodings=("utf-8", "cp1252")).original_encoding
    text = "".join(read_blocks(io.BufferedReader(io.BytesIO(raw)), str(path), encoding))
    return text.rstrip("\x1a")  # The end-of-file mark of old Windows programs.


def read_blocks(stream: "io.BufferedReader[Any]", name: str, encoding: str | None = None) -> Iterator[str]:
    """The text in blocks, with no byte-order mark and with '\\n' ending every line."""
    start = stream.peek(512)[:512]
    for magic, what in _OTHER_FILES.items():
        if start.startswith(magic):
            raise InputError(f"{name}: this is {what}.")
    # Bad bytes in Unicode are let through as surrogates, so that their line can be named.
    errors = "replace" if encoding else "surrogateescape"
    encoding = encoding or json.detect_encoding(start)
    text, line, label = io.TextIOWrapper(stream, encoding, errors), 1, encoding.upper().removesuffix("-SIG")
    try:
        block = text.read(BLOCK_CHARS).lstrip("\ufeff")
        while block:
            if bad := _NOT_TEXT.search(block):
                line += block.count("\n", 0, bad.start())
                cause = "has a zero byte, so it is not text" if bad[0] == "\0" else f"is not {label} text"
                raise InputError(f"{name}:{line}: this line {cause}. Save the file as UTF-8 (in Excel, CSV UTF-8).")
            line += block.count("\n")
            yield block
            block = text.read(BLOCK_CHARS)
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: this {label} file is damaged or cut short: {error.reason}.") from error
