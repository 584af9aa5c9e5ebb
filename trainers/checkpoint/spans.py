"""Divides the state into spans: which rank writes which range, and how a rank's ranges fill files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from trainers.checkpoint.state import Piece

BLOCK_BYTES = 1 << 20  # A block stays in a core's cache between being hashed and being decoded.
# A file is small enough to send in one request and to hold eight of, and big enough to saturate a link.
FILE_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Span:
    """Covers the elements [start, stop) of the flattened tensor that a piece is part of."""

    piece: Piece
    start: int
    stop: int

    @classmethod
    def of(cls, piece: Piece) -> "Span":
        return cls(piece, piece.offset, piece.stop)

    @property
    def width(self) -> int:
        """Returns the size of one element in bytes."""
        return self.piece.tensor.element_size()

    @property
    def size(self) -> int:
        """Returns the size of the span in bytes."""
        return (self.stop - self.start) * self.width

    def elements(self) -> torch.Tensor:
        """Returns a flat view of the span's part of the live tensor."""
        tensor = self.piece.tensor
        first = int(tensor.storage_offset()) + self.start - self.piece.offset
        return tensor.as_strided((self.stop - self.start,), (1,), first)

    def as_bytes(self) -> torch.Tensor:
        return self.elements().view(torch.uint8)

    def blocks(self) -> Iterator["Span"]:
        block_elements = BLOCK_BYTES // self.width
        return (
            Span(self.piece, start, min(start + block_elements, self.stop))
            for start in range(self.start, self.stop, block_elements)
        )


def _extend(spans: list[Span], block: Span) -> None:
    if spans and spans[-1].piece is block.piece:
        block = Span(block.piece, spans.pop().start, block.stop)
    spans.append(block)


def replicated_shares(pieces: Iterable[Piece], ranks: int) -> list[list[Span]]:
    """Returns for each rank an equal part of the replicated pieces, which that rank alone writes and reads."""
    spans = [
        Span.of(piece)
        for piece in sorted(pieces, key=lambda piece: (piece.name, piece.offset))
        if piece.kind == "replicated"
    ]
    total_bytes, assigned_bytes = sum(span.size for span in spans), 0
    shares: list[list[Span]] = [[] for _ in range(ranks)]
    for span in spans:
        for block in span.blocks():
            _extend(shares[assigned_bytes * ranks // total_bytes], block)
            assigned_bytes += block.size
    return shares


def spans_of_rank(pieces: Sequence[Piece], rank: int, ranks: int) -> list[Span]:
    """Returns what one rank writes and reads: its share of the replicated pieces, and all of its other pieces."""
    private = [Span.of(piece) for piece in pieces if piece.kind != "replicated"]
    return replicated_shares(pieces, ranks)[rank] + [span for span in private if span.size]


def pack_into_files(spans: Iterable[Span]) -> list[list[Span]]:
    files: list[list[Span]] = []
    room_bytes = 0
    for span in spans:
        for block in span.blocks():
            if block.size > room_bytes:
                files.append([])
                room_bytes = FILE_BYTES
            _extend(files[-1], block)
            room_bytes -= block.size
    return files
