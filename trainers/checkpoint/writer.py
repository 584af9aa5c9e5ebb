"""Uploads one rank's snapshot, and builds the manifest once every rank's snapshot is stored."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from orchestrator.checkpoints.manifest import CheckpointLocation, File, Manifest
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import Value
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel
from trainers.checkpoint.compression import CompressionPolicy
from trainers.checkpoint.index import EXTRA_FILE, Block, RankIndex, TensorInfo, data_name, first_gap, index_name
from trainers.checkpoint.planes import Bytes, Compressor
from trainers.checkpoint.snapshot import Snapshot
from trainers.checkpoint.spans import FILE_BYTES, Span

THREADS = 8  # Each thread holds one encoded file in memory.
# One file in so many is always compressed, which keeps the measured encoding speed up to date.
_PROBE_EVERY = 4 * THREADS
# Training stands still until the live tensors have been read, so their uploads give up sooner.
_LIVE_RETRY_TIMEOUT_S = 15.0


class RankUpload(Value):
    """Tells rank 0 what one rank has uploaded."""

    files: list[File]
    raw_bytes: int
    tensors: dict[str, TensorInfo]  # Tensors of kind "rank" are left out.
    ranges: list[tuple[str, int, int]]  # Each range is a tensor's name, its first element and its end.


def upload(
    store: Store,
    location: CheckpointLocation,
    rank: int,
    snapshot: Snapshot,
    compression: CompressionPolicy,
    on_sent: Callable[[int], None],
) -> RankUpload:
    """Encodes and uploads a snapshot's files in parallel, and then the rank's index."""
    # The threads take turns to encode, which staggers the uploads so that the link is never idle.
    encoders = threading.Semaphore(compression.encoders)
    per_thread = threading.local()

    def put(name: str, data: bytes | memoryview, target: Store = store) -> File:
        file = File.of(name, data)
        target.put(location.prefix + name, data)
        on_sent(file.size)
        return file

    def send(number: int) -> tuple[File, list[Block]]:
        if not (is_warm := hasattr(per_thread, "out")):
            per_thread.encoder, per_thread.out = Compressor(), np.empty(FILE_BYTES, np.uint8)
        with snapshot.reading(number) as sources, encoders:
            compress = number % _PROBE_EVERY == _PROBE_EVERY // 2 or compression.should_compress()
            began_at = time.monotonic()
            blocks = _encode(per_thread.encoder, snapshot.files[number], sources, per_thread.out, compress)
            size = sum(block.size for block in blocks)
            # A thread's first file is not timed, since touching fresh memory makes it up to three times as slow.
            if compress and is_warm:
                compression.record_encoding(sum(map(len, sources)), size, time.monotonic() - began_at)
        training_waits = snapshot.live_files and not snapshot.released.is_set()
        target = store.with_retry_timeout(_LIVE_RETRY_TIMEOUT_S) if training_waits else store
        with compression.timing_upload(size):
            return put(data_name(rank, number), per_thread.out[:size].data, target), blocks

    sent = in_parallel(send, range(len(snapshot.files)), THREADS)
    snapshot.check()
    tensors = _tensor_infos(snapshot)
    index = RankIndex(tensors=tensors, files={file.name: blocks for file, blocks in sent})
    records = [(index_name(rank), codec.encode(index)), *([(EXTRA_FILE, snapshot.extra)] if rank == 0 else [])]
    spans = [span for file in snapshot.files for span in file]
    return RankUpload(
        files=[file for file, _ in sent] + in_parallel(lambda record: put(*record), records, THREADS),
        raw_bytes=sum(span.size for span in spans),
        tensors={name: info for name, info in tensors.items() if info.kind != "rank"},
        ranges=[(span.piece.name, span.start, span.stop) for span in spans],
    )


def _encode(
    encoder: Compressor, spans: Sequence[Span], sources: Sequence[Bytes], out: Bytes, compress: bool
) -> list[Block]:
    blocks, offset = [], 0
    for span, source in zip(spans, sources, strict=True):
        for block in span.blocks():
            raw = source[(block.start - span.start) * span.width :][: block.size]
            encoding, size = encoder.encode(raw, span.width, out[offset:], compress)
            digest = xxhash.xxh3_64_hexdigest(out[offset : offset + size].data)
            blocks.append(Block(span.piece.name, block.start, block.stop, encoding, size, digest))
            offset += size
    return blocks


def _tensor_infos(snapshot: Snapshot) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for piece in snapshot.pieces:
        info = piece.info
        if piece.name in tensors and (info.kind != "sharded" or tensors[piece.name] != info):
            raise OrchError(f"Cannot save: two pieces of the state are named {piece.name}.")
        tensors[piece.name] = info
    return tensors


def build_manifest(location: CheckpointLocation, reports: Sequence[RankUpload], milestone: bool) -> Manifest:
    """Returns the manifest. It refuses a checkpoint that could not be restored, while the previous one still exists."""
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
        step=location.step,
        attempt=location.attempt,
        path=location.path,
        created_at=time.time(),
        ranks=len(reports),
        milestone=milestone,
        raw_bytes=sum(report.raw_bytes for report in reports),
        files=tuple(file for report in reports for file in report.files),
    )
