"""The stored form of prepared data, under `_data/<fingerprint>/`.

A shard is zstd over little-endian 32-bit words: a count, each sequence's length, then every token with two flags.
No token has both. Words that do follow an example's tokens, and hold its attachment: JSON, three bytes to a word.
"""

import hashlib
import threading
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from orchestrator.data.process_pool import usable_cores
from orchestrator.models.images import Size
from orchestrator.runs.records import layout
from orchestrator.runs.records.codec import Record, Value
from orchestrator.system.threads import in_parallel

FlaggedTokens = NDArray[np.uint32]  # Each item is a token id in the low 30 bits, with the two flags below.

TRAINED_FLAG = np.uint32(1 << 31)  # The token is a target of the loss.
START_FLAG = np.uint32(1 << 30)  # The token is the first of an example.
_ATTACHED_FLAGS = TRAINED_FLAG | START_FLAG
TOKEN_MASK = np.uint32((1 << 30) - 1)
SHARD_TOKENS = 1 << 22  # A shard holds about this many tokens.
# No file of prepared data may be larger once decompressed. A shard has about 17 MB.
MAX_FILE_BYTES = 1_000_000_000
INDEX_FILE = "index.json"
INFO_FILE = "info.json"
TOKENIZER_FOLDER = "tokenizer/"
IMAGES_KEY = "images"  # An example's attachment lists its images under this key.
_MAX_WRITER_THREADS = 8


class Shard(Value):
    name: str
    sequences: int
    tokens: int
    hash: str  # The hash is taken before compression, whose output varies with the library's version.


class StoredImage(NamedTuple):
    """Where an image is. An example's attachment lists these fields for each of its images."""

    pack: int
    start: int
    n_bytes: int
    hash: str
    width: int
    height: int

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)


class ImagePack(Value):
    """A file that holds images end to end."""

    name: str
    hash: str


class ShardGroup(Value):
    """One source's weight, and its numbers of shards. In the index, they follow the shards of the sources before it."""

    weight: float
    train: int
    held_out: int


class ShardIndex(Record):
    """The content of index.json, which lists every other file of the prepared data with its hash."""

    train: tuple[Shard, ...]
    held_out: tuple[Shard, ...]
    tokenizer: dict[str, str]  # This maps the name of each of the tokenizer's files to its hash.
    groups: tuple[ShardGroup, ...] | None = None  # Only a mixture has groups.
    images: tuple[ImagePack, ...] | None = None

    @property
    def names(self) -> list[str]:
        return [
            *(shard.name for shard in (*self.train, *self.held_out)),
            *(pack.name for pack in self.images or ()),
            *(TOKENIZER_FOLDER + n for n in self.tokenizer),
        ]

    def fingerprint(self, seq_len: int) -> str:
        """Returns a hash of what a worker will read. A source file's name, format or encoding cannot change it."""
        parts = [f"{shard.name} {shard.hash}" for shard in (*self.train, *self.held_out)]
        parts += [f"{name} {digest}" for name, digest in sorted(self.tokenizer.items())]
        parts += [f"{group.weight!r} {group.train} {group.held_out}" for group in self.groups or ()]
        parts += [f"{pack.name} {pack.hash}" for pack in self.images or ()]
        return hashlib.sha256("\n".join([str(seq_len), *parts]).encode()).hexdigest()[:24]

    def matches(self, name: str, stored: bytes) -> bool:
        """Returns whether `stored` is the intact content of the file `name`."""
        if shard := next((shard for shard in (*self.train, *self.held_out) if shard.name == name), None):
            return unpack(shard, stored) is not None
        if pack := next((pack for pack in self.images or () if pack.name == name), None):
            return pack.hash == digest(stored)
        return self.tokenizer.get(name.removeprefix(TOKENIZER_FOLDER)) == digest(stored)


def prefix(fingerprint: str) -> str:
    """Returns the folder in the store that holds the data with this fingerprint."""
    return f"{layout.DATA}{fingerprint}/"


def pack_name(number: int) -> str:
    return f"images-{number:05d}.bin"


def digest(content: bytes | bytearray) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def attach(sequence: FlaggedTokens, attachment: bytes) -> FlaggedTokens:
    """Returns the example followed by the words of an attachment."""
    triples = np.frombuffer(attachment + b" " * (-len(attachment) % 3), np.uint8).reshape(-1, 3)
    return np.concatenate([sequence, np.pad(triples, ((0, 0), (0, 1))).view("<u4").ravel() | _ATTACHED_FLAGS])


def detach(words: FlaggedTokens) -> tuple[FlaggedTokens, dict[int, bytes]]:
    """Returns the tokens of a stored sequence, and the attachments by the number of their example."""
    if not (is_attached := words >= _ATTACHED_FLAGS).any():
        return words, {}
    examples = np.cumsum((words & _ATTACHED_FLAGS) == START_FLAG) - 1
    spans = np.flatnonzero(np.diff(is_attached, prepend=False, append=False)).reshape(-1, 2).tolist()
    triples = words.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    return words[~is_attached], {int(examples[start]): triples[start:end].tobytes() for start, end in spans}


def unpack(shard: Shard, stored: bytes) -> list[FlaggedTokens] | None:
    """Returns a shard's sequences, or None if it is damaged."""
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
    """Holds sequences in a temporary file until their number, and so the number of shards, is known."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._reading = file, threading.Lock()
        self._ends = array("Q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, sequence: FlaggedTokens) -> None:
        self._file.write(sequence.astype("<u4", copy=False).tobytes())
        self._ends.append(self._ends[-1] + len(sequence))

    def write_shards(self, folder: Path, stem: str) -> tuple[Shard, ...]:
        """Distributes the sequences over the shards round-robin, so that every shard samples all of a sorted file.

        A worker can then shuffle within one shard at a time, and can start with a single shard.
        """
        count = min(-(-self._ends[-1] // SHARD_TOKENS), len(self))

        def write(number: int) -> Shard:
            return self._write(folder / f"{stem}-{number:05d}.zst", range(number, len(self), count))

        return tuple(in_parallel(write, range(count), min(usable_cores(), _MAX_WRITER_THREADS)))

    def _write(self, path: Path, members: Sequence[int]) -> Shard:
        lengths = [self._ends[index + 1] - self._ends[index] for index in members]
        raw = bytearray(np.array([len(members), *lengths], "<u4").tobytes())
        with self._reading:
            for index, length in zip(members, lengths, strict=True):
                self._file.seek(4 * self._ends[index])
                raw += self._file.read(4 * length)
        path.write_bytes(zstandard.compress(raw, 1))
        return Shard(name=path.name, sequences=len(members), tokens=sum(lengths), hash=digest(raw))
