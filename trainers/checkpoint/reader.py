"""Streams ranges of a checkpoint's tensors into memory. It reads only the needed blocks, and checks each one's hash."""

import io
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import xxhash

from orchestrator.checkpoints.integrity import read_file, read_with_retry
from orchestrator.checkpoints.manifest import Damaged, Manifest
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel
from trainers.checkpoint.buffer import cores_per_rank
from trainers.checkpoint.index import EXTRA_FILE, Block, RankIndex, TensorInfo, first_gap, index_name
from trainers.checkpoint.planes import decode
from trainers.checkpoint.spans import BLOCK_BYTES, Span
from trainers.checkpoint.state import Piece

_THREADS = 8
_MAX_BLOCK_BYTES = 64 * BLOCK_BYTES
_SKIP_BYTES = BLOCK_BYTES  # Reading through a gap of this size is quicker than another request.
_BATCH_BYTES = 256 << 20


class _LocatedBlock(NamedTuple):
    file: str
    offset: int
    block: Block


_BlockRead = tuple[_LocatedBlock, "_Target"]


def dtype_of(info: TensorInfo) -> torch.dtype:
    dtype = vars(torch).get(info.dtype)
    if not isinstance(dtype, torch.dtype):
        raise OrchError(f"The checkpoint holds tensors of type {info.dtype!r:.50}, which this torch does not have.")
    return dtype


class Reader:
    """Reads one checkpoint as one rank sees it. Its methods raise Damaged."""

    def __init__(
        self, store: Store, manifest: Manifest, rank: int | None = None, on_read: Callable[[int], None] = lambda n: None
    ) -> None:
        """Of the pieces of kind "rank", only those that `rank` wrote are visible."""
        if manifest.content != "tensors":
            raise OrchError(f"The checkpoint of step {manifest.step} holds a script's own files, not named tensors.")
        self.manifest, self._store, self._on_read = manifest, store, on_read
        self.tensors: dict[str, TensorInfo] = {}
        self._files = {file.name: file for file in manifest.files}
        self._blocks: dict[str, list[_LocatedBlock]] = defaultdict(list)
        self._own_files: list[str] = []
        self._fetched: dict[str, bytes] = {}
        extra, *indexes = in_parallel(self._read_file, [EXTRA_FILE, *map(index_name, range(manifest.ranks))], _THREADS)
        self.extra = json.loads(extra)
        for writer_rank, data in enumerate(indexes):
            try:
                self._add_index(codec.decode(RankIndex, data, index_name(writer_rank)), is_own=writer_rank == rank)
            except DamagedRecord as error:
                raise Damaged(str(error).rstrip(".")) from error

    def _read_file(self, name: str) -> bytes:
        if name not in self._files:
            raise Damaged(f"{name} is not in the manifest")
        data = read_file(self._store, self.manifest, self._files[name])
        self._on_read(len(data))
        return data

    def _add_index(self, index: RankIndex, is_own: bool) -> None:
        visible = {name: info for name, info in index.tensors.items() if is_own or info.kind != "rank"}
        self.tensors |= visible
        for file, blocks in index.files.items():
            offset = 0
            for block in blocks:
                if block.tensor in visible:
                    self._blocks[block.tensor].append(_LocatedBlock(file, offset, block))
                offset += block.size
        if is_own:
            self._own_files = list(index.files)

    def prefetch(self, limit_bytes: int, is_wanted: Callable[[], bool]) -> None:
        """Downloads the first files that this rank wrote, which it will read again if the rank count is unchanged."""
        names = []
        for name in self._own_files:
            limit_bytes -= self._files[name].size if name in self._files else 0
            if limit_bytes >= 0:
                names.append(name)
        in_parallel(
            lambda name: is_wanted() and self._fetched.update({name: self._read_file(name)}), names, _THREADS // 2
        )

    def fill(self, spans: Sequence[Span]) -> None:
        """Reads these spans from the checkpoint into their live tensors."""
        by_file: dict[str, list[_BlockRead]] = defaultdict(list)
        for span in (span for span in spans if span.size):
            name = span.piece.name
            overlapping = [
                located
                for located in self._blocks[name]
                if located.block.start < span.stop and span.start < located.block.stop
            ]
            ranges = ((located.block.start, located.block.stop) for located in overlapping)
            if first_gap(ranges, span.start, span.stop) is not None:
                raise Damaged(f"part of {name} is in none of its files")
            target = _Target(span, self.tensors[name])
            for located in overlapping:
                by_file[located.file].append((located, target))
        requests = [request for reads in by_file.values() for request in _group_into_requests(reads)]
        # Each stream also decodes. More than two streams per core only push each other's blocks out of the CPU cache.
        streams = min(_THREADS, max(_THREADS // 2, 2 * cores_per_rank()))
        in_parallel(
            lambda request: read_with_retry(request[0][0].file, partial(self._stream, request)), requests, streams
        )

    def _open(self, file: str, start: int, stop: int) -> AbstractContextManager[BinaryIO]:
        if (data := self._fetched.pop(file, None)) is None:
            self._on_read(stop - start)
            return self._store.open_range(self.manifest.key(file), start, stop)
        stream = io.BytesIO(data)
        stream.seek(start)
        return stream

    def _stream(self, request: Sequence[_BlockRead]) -> None:
        (file, position, _), last = request[0][0], request[-1][0]
        data = b""
        with self._open(file, position, last.offset + last.block.size) as stream:
            for (_, offset, block), target in request:
                if offset >= position:  # Otherwise this is the same block again, wanted for another span.
                    if offset > position:
                        stream.read(offset - position)
                    data = stream.read(min(block.size, _MAX_BLOCK_BYTES))
                    position = offset + block.size
                    if xxhash.xxh3_64_hexdigest(data) != block.xxh3:
                        raise Damaged(f"{file} does not match its hash")
                try:
                    target.write_block(block, data)
                except ValueError as error:
                    raise Damaged(f"{file} cannot be decoded: {error}") from error


class _Target:
    """Decodes the blocks of one span into its live tensor."""

    def __init__(self, span: Span, saved: TensorInfo) -> None:
        self._span, self._dtype, live = span, dtype_of(saved), span.piece.tensor
        self._memory = span.as_bytes().numpy() if live.is_cpu and live.dtype == self._dtype else None

    def write_block(self, block: Block, data: bytes) -> None:
        span, width = self._span, self._dtype.itemsize
        decode_into = partial(decode, block.encoding, np.frombuffer(data, np.uint8), width)
        if self._memory is not None and span.start <= block.start and block.stop <= span.stop:
            decode_into(self._memory[(block.start - span.start) * width : (block.stop - span.start) * width])
            return
        if (block.stop - block.start) * width > _MAX_BLOCK_BYTES:
            raise ValueError("a block is too long")
        decoded = torch.empty(block.stop - block.start, dtype=self._dtype, device="cpu")
        decode_into(decoded.view(torch.uint8).numpy())
        part = Span(span.piece, max(span.start, block.start), min(span.stop, block.stop))
        part.elements().copy_(decoded[part.start - block.start : part.stop - block.start])


def _group_into_requests(reads: list[_BlockRead]) -> Iterator[list[_BlockRead]]:
    """Groups the wanted blocks of one file into runs that are close enough to read in one request."""
    request: list[_BlockRead] = []
    for located, target in sorted(reads, key=lambda read: read[0].offset):
        if request and located.offset - (request[-1][0].offset + request[-1][0].block.size) > _SKIP_BYTES:
            yield request
            request = []
        request.append((located, target))
    yield request


def read_extra(store: Store, manifest: Manifest) -> Any:
    """Returns the JSON part of a checkpoint's training state."""
    return Reader(store, manifest).extra


def read_tensors(store: Store, manifest: Manifest, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the whole tensors whose names start with `prefix`, under their full names. It holds a few at a time."""
    reader = Reader(store, manifest)
    names = sorted(name for name in reader.tensors if name.startswith(prefix))
    batch: list[Piece] = []
    size = 0
    for name in names:
        info = reader.tensors[name]
        batch.append(Piece(name, torch.empty(info.shape, dtype=dtype_of(info), device="cpu")))
        size += math.prod(info.shape) * dtype_of(info).itemsize
        if size >= _BATCH_BYTES or name == names[-1]:
            reader.fill([Span.of(piece) for piece in batch])
            yield from ((piece.name, piece.tensor) for piece in batch)
            batch, size = [], 0
