"""Turns the bytes of a user's file into text: it undoes compression, decodes, and normalises line ends."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from backports import zstd

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import size
from orchestrator.text.expansion import ALWAYS_ALLOWED_BYTES, Expansion, read_up_to

BLOCK_BYTES = 1 << 18
_UNPACKED_BLOCK_BYTES = 1 << 16
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_LINE_ENDS_AS_SPACES = bytes.maketrans(b"\r\n", b"  ")
_NON_TEXT_SIGNATURES = {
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
    """Yields a stream of the file's content, and the file's stored size. A compressed file's stream cannot seek."""
    try:
        with source.open("rb") if isinstance(source, Path) else source as file:
            stored_bytes = file.seek(0, io.SEEK_END)
            file.seek(0)
            if file.peek(4).startswith((_GZIP, _ZSTD)):
                blocks = Expansion(name, stored_bytes).counted(lambda: _unpack_blocks(file), len, file)
                yield io.BufferedReader(_BlockStream(blocks), _UNPACKED_BLOCK_BYTES), stored_bytes
            else:
                yield file, stored_bytes
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"{name}: the compressed file is damaged or cut short ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"{name}: cannot read the data: {error.strerror or error}.") from error


def _unpack_blocks(file: "io.BufferedReader[Any]") -> Iterator[bytes]:
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if file.peek(4).startswith(_GZIP) else zstd.ZstdFile(file)
    while block := stream.read1(_UNPACKED_BLOCK_BYTES):
        yield block


class _BlockStream(io.RawIOBase):
    """A readable stream over an iterator of blocks of bytes."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._rest or memoryview(next(self._blocks, b""))
        part, self._rest = block[: len(buffer)], block[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


def unpack_start(start: bytes, name: str) -> bytes:
    """Returns as much as can be unpacked from the first bytes of a file, or those bytes if it is not compressed."""
    if not start.startswith((_GZIP, _ZSTD)):
        return start
    content = io.BytesIO()
    with suppress(EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError):
        for block in _unpack_blocks(io.BufferedReader(io.BytesIO(start))):
            if content.tell() + content.write(block) > ALWAYS_ALLOWED_BYTES:
                raise OrchError(f"{name} unpacks to too much for a sample of it to tell its size.")
    return content.getvalue()


def read_bytes(path: Path, what: str, max_bytes: int) -> bytes:
    """Returns the whole of a small file. A pipe or a device has no size, so the limit applies to what is read."""
    try:
        with path.open("rb") as file:
            raw = read_up_to(file, max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read {what}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise InputError(f"{path}: too big for {what}, which may hold {size(max_bytes)} at most.")
    return raw


def read_text(path: Path, what: str, max_bytes: int, *, windows: bool = False) -> str:
    """Returns the whole text of a small file. `what` names the file's purpose in error messages.

    With `windows`, the file is one that Excel or Notepad wrote: it is in UTF-8, UTF-16 or Windows-1252.
    """
    raw = read_bytes(path, what, max_bytes)
    text = "".join(read_blocks(io.BufferedReader(io.BytesIO(raw)), str(path), windows=windows))
    return text.rstrip("\x1a")  # Old Windows programs end a file with this mark.


def read_blocks(stream: "io.BufferedReader[Any]", name: str, *, windows: bool = False) -> Iterator[str]:
    """Yields the text in blocks, with no byte-order mark and with '\\n' ending every line.

    The text is in UTF-8, UTF-16 or UTF-32. `windows` is as for `read_text`, and reads the stream as a single block.
    """
    raw = stream.read(-1 if windows else BLOCK_BYTES)
    for magic, what in _NON_TEXT_SIGNATURES.items():
        if raw.startswith(magic):
            raise InputError(f"{name}: this is {what}.")
    newlines, line, is_first = io.IncrementalNewlineDecoder(None, translate=True), 1, True
    try:
        decoder = codecs.getincrementaldecoder(_encoding_of(raw, windows=windows))("replace" if windows else "strict")
        while True:
            block = newlines.decode(decoder.decode(raw, final=not raw), final=not raw)
            if (zero_at := block.find("\0")) >= 0:
                raise _bad_line(name, line + block.count("\n", 0, zero_at), "has a zero byte, so it is not text")
            line += block.count("\n")
            if block := block.lstrip("\ufeff") if is_first else block:
                yield block
            if not raw:
                return
            raw, is_first = stream.read(BLOCK_BYTES), False
    except UnicodeDecodeError as error:
        if error.encoding != "utf-8":
            label = error.encoding.upper().removesuffix("-LE").removesuffix("-BE")
            raise InputError(f"{name}: this {label} file is damaged or cut short: {error.reason}.") from error
        valid_part = newlines.decode(error.object[: error.start].decode(), final=True)
        raise _bad_line(name, line + valid_part.count("\n"), "is not UTF-8 text") from error


def without_partial_character(start: bytes) -> bytes:
    """Returns the first bytes of a text file without the incomplete character that they may end in."""
    decoder = codecs.getincrementaldecoder(_encoding_of(start))("ignore")
    decoder.decode(start)
    undecoded, _ = decoder.getstate()
    return start.removesuffix(undecoded)


def _encoding_of(raw: bytes, *, windows: bool = False) -> str:
    """Returns a library's choice of encoding. Both go by fixed rules, since statistical guesses misread short files."""
    if not windows:
        return json.detect_encoding(raw)
    from ftfy import guess_bytes  # It is slow to import, and few files need it.

    # ftfy is shown no line ends, since it would take a file whose lines end in '\r' for Mac Roman.
    _, encoding = guess_bytes(raw.translate(_LINE_ENDS_AS_SPACES))
    return encoding.removeprefix("sloppy-")  # ftfy's own codec for Windows-1252 garbles the end-of-file mark.


def _bad_line(name: str, line: int, cause: str) -> InputError:
    return InputError(f"{name}:{line}: this line {cause}. Save the file as UTF-8 (in Excel, CSV UTF-8).")
