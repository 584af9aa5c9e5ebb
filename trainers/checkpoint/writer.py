"""Upload one rank's snapshot, and commit the checkpoint once every rank's is stored."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from orchestrator.checkpoints.manifest import File, Manifest, Place
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import Value
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel
from trainers.checkpoint.compression import Gauge
from trainers.checkpoint.index import EXTRA, Block, RankIndex, TensorInfo, data_name, first_gap, index_name
from trainers.checkpoint.planes import Bytes, Compressor
from trainers.checkpoint.snapshot import Snapshot
from trainers.checkpoint.spans import FILE_BYTES, Span

THREADS = 8  # Each holds one encoded file.
_PROBE_EVERY = 4 * THREADS  # One file in so many is compressed in any case, which keeps the cores' measure fresh.
_LIVE_PATIENCE_S = 15.0  # Training stands still until the live tensors have been read.


class Uploaded(Value):
    """What a rank tells rank 0."""

    files: list[File]
    raw_bytes: int
    tensors: dict[str, TensorInfo]  # Without the "rank" ones.
    ranges: list[tuple[str, int, int]]


def upload(
    store: Store, place: Place, rank: int, snapshot: Snapshot, gauge: Gauge, on_sent: Callable[[int], None]
) -> Uploaded:
    encoders = threading.Semaphore(gauge.encoders)  # Taking turns staggers the uploads, so the link is never idle.
    own = threading.local()

    def put(name: str, data: bytes | memoryview, target: Store = store) -> File:
        file = File.of(name, data)
        target.put(place.prefix + name, data)
        on_sent(file.size)
        return file

    def send(number: int) -> tuple[File, list[Block]]:
        if not (is_warm := hasattr(own, "out")):
            own.encoder, own.out = Compressor(), np.empty(FILE_BYTES, np.uint8)
        with snapshot.reading(number) as sources, encoders:
            compress, began = number % _PROBE_EVERY == _PROBE_EVERY // 2 or gauge.compresses(), time.monotonic()
            blocks = _encode(own.encoder, snapshot.files[number], sources, own.out, compress)
            size = sum(block.size for block in blocks)
            if compress and is_warm:  # A thread's first file also pays for its fresh memory, up to three times over.
                gauge.encoded(sum(map(len, sources)), size, time.monotonic() - began)
        hurried = snapshot.live_files and not snapshot.released.is_set()
        target = store.with_retry_timeout(_LIVE_PATIENCE_S) if hurried else store
        with gauge.sending(size):
            return put(data_name(rank, number), own.out[:size].data, target), blocks

    sent = in_parallel(send, range(len(snapshot.files)), THREADS)
    snapshot.check()
    tensors = _describe(snapshot)
    index = RankIndex(tensors=tensors, files={file.name: blocks for file, blocks in sent})
    records = [(index_name(rank), codec.encode(index)), *([(EXTRA, snapshot.extra)] if rank == 0 else [])]
    spans = [span for file in snapshot.files for span in file]
    return Uploaded(
        files=[file for file, _ in sent] + in_parallel(lambda record: put(*record), records, THREADS),
        raw_bytes=sum(span.size for span in spans),
        tensors={name: info for name, info in tensors.items() if info.kind != "rank"},
        ranges=[(span.piece.name, span.start, span.stop) for span in spans],
    )


def _encode(
    encoder: Compressor, spans: Sequence[Span], sources: Sequence[Bytes], out: Bytes, compress: bool
) -> list[Block]:
    blocks, at = [], 0
    for span, source in zip(spans, sources, strict=True):
        for block in span.blocks():
            raw = source[(block.start - span.start) * span.width :][: block.size]
            encoding, size = encoder.encode(raw, span.width, out[at:], compress)
            digest = xxhash.xxh3_64_hexdigest(out[at : at + size].data)
            blocks.append(Block(span.piece.name, block.start, block.stop, encoding, size, digest))
            at += size
    return blocks


def _describe(snapshot: Snapshot) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for piece in snapshot.pieces:
        info = piece.info
        if piece.name in tensors and (info.kind != "sharded" or tensors[piece.name] != info):
            raise OrchError(f"Cannot save: two pieces of the state are named {piece.name}.")
        tensors[piece.name] = info
    return tensors


def manifest_of(place: Place, reports: Sequence[Uploaded], milestone: bool) -> Manifest:
    """Refuses a checkpoint that could not be restored, while the one before it still exists."""
    tensors: dict[str, TensorInfo] = {}
    ranges = defaultdict(list)
    for report in reports:
        for name, info in report.tensors.items():
            if tensors.setdefault(name, info) != info:
                raise OrchError(f"Cannot save: the ranks disagree about {name} ({tensors[name]} against {info}).")
        for name, start, stop in report.ranges:
            ranges[name].append((start, stop))
    for name, info in tensors.items():
        if (gap := first_gap(ranges[name], 0, math.prod(info.shape))) is not None:
            raise OrchError(f"Cannot save: no rank holds element {gap:,} of {name}, whose shape is {info.shape}.")
    return Manifest(
        content="tensors",
        step=place.step,
        attempt=place.attempt,
        path=place.path,
        created_at=time.time(),
        ranks=len(reports),
        milestone=milestone,
        raw_bytes=sum(report.raw_bytes for report in reports),
        files=tuple(file for report in reports for file in report.files),
    )
