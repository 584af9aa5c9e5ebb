"""Defines the index that each rank writes beside its data files, which says where each range of each tensor lies."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import NonNegativeInt

from orchestrator.runs.records.codec import Record, Value

Kind = Literal["replicated", "sharded", "rank"]
Encoding = Literal["raw", "zstd", "top", "planes"]

EXTRA_FILE = "extra.json"  # This file holds the JSON part of the training state.


class TensorInfo(Value):
    dtype: str  # This is torch's name for the type, without "torch.".
    shape: tuple[NonNegativeInt, ...]
    kind: Kind


class Block(NamedTuple):
    """Describes the elements [start, stop) of a flattened tensor. A data file consists of its blocks, end to end."""

    tensor: str
    start: NonNegativeInt
    stop: NonNegativeInt
    encoding: Encoding
    size: NonNegativeInt  # The block takes this many bytes in its file.
    xxh3: str  # This is the 64-bit hash of the stored bytes, in hex.


class RankIndex(Record):
    tensors: dict[str, TensorInfo]
    files: dict[str, list[Block]]


def index_name(rank: int) -> str:
    return f"rank{rank}-index.json"


def data_name(rank: int, number: int) -> str:
    return f"rank{rank}-{number:05d}.bin"


def first_gap(ranges: Iterable[tuple[int, int]], start: int, stop: int) -> int | None:
    """Returns the first element of [start, stop) that lies in none of the ranges, or None."""
    for begin, end in sorted(ranges):
        if begin > start:
            break
        start = max(start, end)
    return start if start < stop else None
