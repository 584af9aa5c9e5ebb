"""Stream ranges of a checkpoint's tensors into memory. Only the blocks that are needed are read, and each is hashed."""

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

from orchestrator.checkpoints.integrity import read_file, read_twice
from orchestrator.checkpoints.manifest import Damaged, Manifest
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel
from trainers.checkpoint.buffer import cores_per_rank
from trainers.checkpoint.index import EXTRA, Block, RankIndex, TensorInfo, first_gap, index_name
from trainers.checkpoint.planes import decode
from trainers.checkpoint.spans import BLOCK_BYTES, Span
from trainers.checkpoint.state import Piece

_THREADS = 8
_MAX_BLOCK_BYTES = 64 * BLOCK_BYTES
_SKIP_BYTES = BLOCK_BYTES  # Reading through a gap of this size is quicker than another request.
_BATCH_BYTES = 256 << 20


class Located(NamedTuple):
    file: str
    at: int
    block: Block


_Wanted = tuple[Located, "_Target"]


def dtype_of(info: TensorInfo) -> torch.dtype:
    dtype = vars(torch).get(info.dtype)
    if not isinstance(dtype, torch.dtype):
        raise OrchError(f"The checkpoint holds tensors of type {info.dtype!r:.50}, which this torch does not have.")
    return dtype


class Reader:
    """One checkpoint, as one rank sees it. Raises Damaged."""

    def __init__(
        self, store: Store, manifest: Manifest, rank: int | None = None, on_read: Callable[[int], None] = lambda n: None
    ) -> None:
        """`rank` says whose "rank" pieces to see."""
        if manifest.content != "tensors":
            raise OrchError(f"The checkpoint of step {manifest.step} holds a script's own files, not named tensors.")
        self.manifest, self._store, self._on_read = manifest, store, on_read
        self.tensors: dict[str, TensorInfo] = {}
        self._files = {file.name: file for file in manifest.files}
        self._blocks: dict[str, list[Located]] = defaultdict(list)
        self._own_files: list[str] = []
        self._fetched: dict[str, bytes] = {}
        extra, *indexes = in_parallel(self._read, [EXTRA, *map(index_name, range(manifest.ranks))], _THREADS)
        self.extra = json.loads(extra)
        for writer, data in enumerate(indexes):
            try:
                self._add(codec.decode(RankIndex, data, index_name(writer)), own=writer == rank)
            except DamagedRecord as error:
                raise Damaged(str(error).rstrip(".")) from error

    def _read(self, name: str) -> bytes:
        if name not in self._files:
            raise Damaged(f"{name} is not in the manifest")
        data = read_file(self._store, self.manifest, self._files[name])
        self._on_read(len(data))
        return data

    def _add(self, index: RankIndex, own: bool) -> None:
        visible = {name: info for name, info in index.tensors.items() if own or info.kind != "rank"}
        self.tensors |= visible
        for file, blocks in index.files.items():
            at = 0
            for block in blocks:
                if block.tensor in visible:
                    self._blocks[block.tensor].append(Located(file, at, block))
                at += block.size
        if own:
            self._own_files = list(index.files)

    def prefetch(self, limit_bytes: int, wanted: Callable[[], bool]) -> None:
        """Hold the first files that this rank wrote, which on the same rank count are those that it will read."""
        names = []
        for name in self._own_files:
            limit_bytes -= self._files[name].size if name in self._files else 0
            if limit_bytes >= 0:
                names.append(name)
        in_parallel(lambda name: wanted() and self._fetched.update({name: self._read(name)}), names, _THREADS // 2)

    def fill(self, spans: Sequence[Span]) -> None:
        by_file: dict[str, list[_Wanted]] = defaultdict(list)
        for span in (span for span in spans if span.size):
            name = span.piece.name
            found = [x for x in self._blocks[name] if x.block.start < span.stop and span.start < x.block.stop]
            if first_gap(((x.block.start, x.block.stop) for x in found), span.start, span.stop) is not None:
                raise Damaged(f"part of {name} is in none of its files")
            target = _Target(span, self.tensors[name])
            for located in found:
                by_file[located.file].append((located, target))
        runs = [run for wanted in by_file.values() for run in _runs(wanted)]
        # Each stream also decodes, and past two a core they only push each other's blocks out of its cache.
        streams = min(_THREADS, max(_THREADS // 2, 2 * cores_per_rank()))
        in_parallel(lambda run: read_twice(run[0][0].file, partial(self._stream, run)), runs, streams)

    def _open(self, file: str, start: int, stop: int) -> AbstractContextManager[BinaryIO]:
        if (data := self._fetched.pop(file, None)) is None:
            self._on_read(stop - start)
            return self._store.open_range(self.manifest.key(file), start, stop)
        stream = io.BytesIO(data)
        stream.seek(start)
        return stream

    def _stream(self, run: Sequence[_Wanted]) -> None:
        (file, position, _), last = run[0][0], run[-1][0]
        data = b""
        with self._open(file, position, last.at + last.block.size) as stream:
            for (_, at, block), target in run:
                if at >= position:  # Or else the same block again, for another span.
                    if at > position:
                        stream.read(at - position)
                    data = stream.read(min(block.size, _MAX_BLOCK_BYTES))
                    position = at + block.size
                    if xxhash.xxh3_64_hexdigest(data) != block.xxh3:
                        raise Damaged(f"{file} does not match its hash")
                try:
                    target.place(block, data)
                except ValueError as error:
                    raise Damaged(f"{file} cannot be decoded: {error}") from error


class _Target:
    """Where the blocks of one span go."""

    def __init__(self, span: Span, saved: TensorInfo) -> None:
        self._span, self._dtype, live = span, dtype_of(saved), span.piece.tensor
        self._memory = span.as_bytes().numpy() if live.is_cpu and live.dtype == self._dtype else None

    def place(self, block: Block, data: bytes) -> None:
        span, width = self._span, self._dtype.itemsize
        decode_into = partial(decode, block.encoding, np.frombuffer(data, np.uint8), width)
        if self._memory is not None and span.start <= block.start and block.stop <= span.stop:
            decode_into(self._memory[(block.start - span.start) * width : (block.stop - span.start) * width])
            return
        if (block.stop - block.start) * width > _MAX_BLOCK_BYTES:
            raise ValueError("a block is too long")
        whole = torch.empty(block.stop - block.start, dtype=self._dtype, device="cpu")
        decode_into(whole.view(torch.uint8).numpy())
        part = Span(span.piece, max(span.start, block.start), min(span.stop, block.stop))
        part.elements().copy_(whole[part.start - block.start : part.stop - block.start])


def _runs(wanted: list[_Wanted]) -> Iterator[list[_Wanted]]:
    """Group a file's blocks into those that one request reads."""
    run: list[_Wanted] = []
    for located, target in sorted(wanted, key=lambda each: each[0].at):
        if run and located.at - (run[-1][0].at + run[-1][0].block.size) > _SKIP_BYTES:
            yield run
            run = []
        run.append((located, target))
    yield run


def read_extra(store: Store, manifest: Manifest) -> Any:
    return Reader(store, manifest).extra


def read_tensors(store: Store, manifest: Manifest, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The whole tensors whose names start with `prefix`, under their full names. Holds a few at a time."""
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
