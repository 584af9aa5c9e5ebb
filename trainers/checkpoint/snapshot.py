"""Copies one rank's state, as it was at a step, to host memory while the next forward and backward pass run."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from orchestrator.messages.errors import OrchError
from orchestrator.system.threads import start_thread
from trainers.checkpoint.buffer import HostBuffer
from trainers.checkpoint.planes import Bytes
from trainers.checkpoint.spans import Span, pack_into_files, spans_of_rank
from trainers.checkpoint.state import Piece, State


def gpus_of(pieces: Sequence[Piece]) -> list[torch.device]:
    return list({piece.tensor.device for piece in pieces if piece.tensor.is_cuda})


class Snapshot:
    """Holds one rank's state for a save. The constructor runs on the training thread, and all else in the background.

    Files that the buffer has no room for are read from the live tensors as they are uploaded. They come first, since
    the optimizer has to wait for them.
    """

    def __init__(self, state: State) -> None:
        try:
            self.extra = json.dumps(state.extra).encode()
        except (TypeError, ValueError) as error:
            raise OrchError(f"A checkpoint's `extra` must be JSON: {error}.") from error
        self.pieces = [*state.pieces, *(replace(piece, tensor=piece.tensor.clone()) for piece in state.volatile)]
        self._versions = [piece.tensor._version for piece in state.pieces]
        self._step_events = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus_of(self.pieces)}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.files: list[list[Span]] = []
        self.live_files = 0  # The first so many files are read from the live tensors.
        self._copies: dict[int, list[Bytes]] = {}
        self._live_files_read = 0
        self._copier: threading.Thread | None = None
        self._copying = True
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self.released = threading.Event()  # The event is set once the live tensors may change.

    def start(self, buffer: HostBuffer, rank: int, ranks: int) -> None:
        """Divides this rank's part of the state into files, and starts copying them into the buffer."""
        self.files = pack_into_files(spans_of_rank(self.pieces, rank, ranks))
        sizes = [sum(span.size for span in file) for file in self.files]
        needed_bytes = sum(sizes)
        for gpu in self._step_events:
            torch.cuda.set_device(gpu)
        buffer.reserve(needed_bytes, next(iter(self._step_events), None))
        while needed_bytes > len(buffer.memory):
            needed_bytes -= sizes[self.live_files]
            self.live_files += 1
        for gpu, step_event in self._step_events.items():
            step_event.synchronize()  # The optimizer's kernels were only queued when `save` was called.
            self._streams[gpu] = torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
        self._copier = start_thread(self._copy_all, buffer.memory)

    @contextmanager
    def reading(self, number: int) -> Iterator[list[Bytes]]:
        """Yields the bytes of each span of a file, as soon as they are available."""
        if number < self.live_files:
            yield [self._on_host(span) for span in self.files[number]]
            with self._changed:
                self._live_files_read += 1
                self._release_if_done()
            return
        with self._changed:
            self._changed.wait_for(lambda: number in self._copies or not self._copying)
        if self._failure:
            raise self._failure
        yield self._copies[number]

    def check(self) -> None:
        """Raises if the tensors changed while they were being read. Call it once every file has been read."""
        self.released.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Ends the reading. It waits for the copy, so that the next snapshot has the buffer to itself."""
        if self._copier:
            self._copier.join()
        self.released.set()

    def _copy_all(self, memory: Bytes) -> None:
        offset = 0
        try:
            for number in range(self.live_files, len(self.files)):
                copies = []
                for span in self.files[number]:
                    copies.append(memory[offset : offset + span.size])
                    self._copy(span, copies[-1])
                    offset += span.size
                with self._changed:
                    self._copies[number] = copies
                    self._changed.notify_all()
        except BaseException as error:
            self._failure = error
        with self._changed:
            self._copying = False
            self._release_if_done()
            self._changed.notify_all()

    def _release_if_done(self) -> None:
        if self._copying or self._live_files_read < self.live_files:
            return
        for piece, version in zip(self.pieces, self._versions, strict=False):
            if piece.tensor._version != version and not self._failure:
                self._failure = OrchError(
                    f"{piece.name} changed while it was being saved, so that checkpoint was dropped. Call "
                    "before_update() before the optimizer's step; what a forward pass changes belongs in `volatile`."
                )
        self.released.set()

    def _on_host(self, span: Span) -> Bytes:
        if span.piece.tensor.is_cpu:
            return span.as_bytes().numpy()
        copy = np.empty(span.size, np.uint8)
        self._copy(span, copy)
        return copy

    def _copy(self, span: Span, target: Bytes) -> None:
        source = span.as_bytes()
        if source.is_cpu:
            target[:] = source.numpy()  # torch's own copy would take every core from the forward pass.
            return
        # A new thread starts on GPU 0, and going back there afterwards would open a context on it for every rank.
        torch.cuda.set_device(source.device)
        # A separate stream runs beside training's, and does not queue behind it.
        with torch.cuda.stream(self._streams.get(source.device)):
            torch.from_numpy(target).copy_(source)
