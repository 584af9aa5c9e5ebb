"""What each rank writes beside its data files: which range of which tensor lies where."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import NonNegativeInt

from orchestrator.runs.records.codec import Record, Value

Kind = Literal["replicated", "sharded", "rank"]
Encoding = Literal["raw", "zstd", "top", "planes"]

EXTRA = "extra.json"


class TensorInfo(Value):
    dtype: str  # As torch names it, without "torch.".
    shape: tuple[NonNegativeInt, ...]
    kind: Kind


class Block(NamedTuple):
    """Elements [start, stop) of a flattened tensor. A data file is its blocks, end to end."""

    tensor: str
    start: NonNegativeInt
    stop: NonNegativeInt
    encoding: Encoding
    size: NonNegativeInt  # Stored bytes.
    xxh3: str  # Of the stored bytes; 64 bits, in hex.


class RankIndex(Record):
    tensors: dict[str, TensorInfo]
    files: dict[str, list[Block]]


def index_name(rank: int) -> str:
    return f"rank{rank}-index.json"


def data_name(rank: int, number: int) -> str:
    return f"rank{rank}-{number:05d}.bin"


def first_gap(ranges: Iterable[tuple[int, int]], start: int, stop: int) -> int | None:
    """The first element of [start, stop) that lies in none of the ranges."""
    for begin, end in sorted(ranges):
        if begin > start:
            break
        start = max(start, end)
    return start if start < stop else None
