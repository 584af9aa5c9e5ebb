"""The stored form of prepared data, under `_data/<fingerprint>/`.

A shard is zstd over little-endian 32-bit words: a count, each sequence's length, then every token with two flags.
"""

import hashlib
import threading
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from orchestrator.data.pool import usable_cores
from orchestrator.runs.records import layout
from orchestrator.runs.records.codec import Record, Value
from orchestrator.system.threads import in_parallel

Words = NDArray[np.uint32]

TRAINED = np.uint32(1 << 31)
START = np.uint32(1 << 30)  # Of an example.
TOKEN = np.uint32((1 << 30) - 1)
SHARD_TOKENS = 1 << 22
MAX_FILE_BYTES = 1_000_000_000  # Of any file of prepared data, unpacked. A shard has about 17 MB.
INDEX = "index.json"
INFO = "info.json"
TOKENIZER = "tokenizer/"
_WRITERS = 8


class Shard(Value):
    name: str
    sequences: int
    tokens: int
    hash: str  # Before compression, whose output varies with the library's version.


class ShardGroup(Value):
    """One source's shards. They follow those of the sources before it."""

    weight: float
    train: int
    held_out: int


class ShardIndex(Record):
    train: tuple[Shard, ...]
    held_out: tuple[Shard, ...]
    tokenizer: dict[str, str]  # File name -> hash.
    groups: tuple[ShardGroup, ...] | None = None  # Of a mixture.

    @property
    def names(self) -> list[str]:
        return [*(shard.name for shard in (*self.train, *self.held_out)), *(TOKENIZER + n for n in self.tokenizer)]

    def fingerprint(self, seq_len: int) -> str:
        """Of what a worker will read, and so of nothing that a file's name, format or encoding could change."""
        parts = [f"{shard.name} {shard.hash}" for shard in (*self.train, *self.held_out)]
        parts += [f"{name} {digest}" for name, digest in sorted(self.tokenizer.items())]
        parts += [f"{group.weight!r} {group.train} {group.held_out}" for group in self.groups or ()]
        return hashlib.sha256("\n".join([str(seq_len), *parts]).encode()).hexdigest()[:24]

    def describes(self, name: str, stored: bytes) -> bool:
        if shard := next((shard for shard in (*self.train, *self.held_out) if shard.name == name), None):
            return unpack(shard, stored) is not None
        return self.tokenizer.get(name.removeprefix(TOKENIZER)) == digest(stored)


def prefix(fingerprint: str) -> str:
    return f"{layout.DATA}{fingerprint}/"


def digest(content: bytes | bytearray) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def unpack(shard: Shard, stored: bytes) -> list[Words] | None:
    """A shard's sequences, or None if it is damaged."""
    size = 4 * (1 + shard.sequences + shard.tokens)
    try:
        if size > MAX_FILE_BYTES or zstandard.frame_content_size(stored) != size:
            return None
        raw = zstandard.decompress(stored)
    except zstandard.ZstdError:
        return None
    if digest(raw) != shard.hash:
        return None
    words = np.frombuffer(raw, "<u4")
    return np.split(words[1 + shard.sequences :], np.cumsum(words[1 : shard.sequences]))


class Spool:
    """Sequences parked in a file until their number is known."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._reading = file, threading.Lock()
        self._ends = array("Q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, sequence: Words) -> None:
        self._file.write(sequence.astype("<u4", copy=False).tobytes())
        self._ends.append(self._ends[-1] + len(sequence))

    def write_shards(self, folder: Path, stem: str) -> tuple[Shard, ...]:
        """Sequences are dealt out like cards, so that every shard samples the whole of a sorted file.

        A worker can then shuffle within one shard at a time, and needs no others to start.
        """
        count = min(-(-self._ends[-1] // SHARD_TOKENS), len(self))

        def write(number: int) -> Shard:
            return self._write(folder / f"{stem}-{number:05d}.zst", range(number, len(self), count))

        return tuple(in_parallel(write, range(count), min(usable_cores(), _WRITERS)))

    def _write(self, path: Path, members: Sequence[int]) -> Shard:
        lengths = [self._ends[index + 1] - self._ends[index] for index in members]
        raw = bytearray(np.array([len(members), *lengths], "<u4").tobytes())
        with self._reading:
            for index, length in zip(members, lengths, strict=True):
                self._file.seek(4 * self._ends[index])
                raw += self._file.read(4 * length)
        path.write_bytes(zstandard.compress(raw, 1))
        return Shard(name=path.name, sequences=len(members), tokens=sum(lengths), hash=digest(raw))
