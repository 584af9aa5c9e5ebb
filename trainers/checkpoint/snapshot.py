"""One rank's state as it was at a step, copied aside while the next forward and backward pass run."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from orchestrator.messages.errors import OrchError
from orchestrator.system.threads import start_thread
from trainers.checkpoint.buffer import Buffer
from trainers.checkpoint.planes import Bytes
from trainers.checkpoint.spans import Span, into_files, own_spans
from trainers.checkpoint.state import Piece, State


def gpus_of(pieces: Sequence[Piece]) -> list[torch.device]:
    return list({piece.tensor.device for piece in pieces if piece.tensor.is_cuda})


class Snapshot:
    """Made on the training thread, which does here only what cannot wait. All else runs in the background.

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
        self._stepped = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus_of(self.pieces)}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.files: list[list[Span]] = []
        self.live_files = 0
        self._copies: dict[int, list[Bytes]] = {}
        self._streamed = 0
        self._copier: threading.Thread | None = None
        self._copying = True
        self._failure: BaseException | None = None
        self._progress = threading.Condition()
        self.released = threading.Event()  # The live tensors may change now.

    def start(self, buffer: Buffer, rank: int, ranks: int) -> None:
        self.files = into_files(own_spans(self.pieces, rank, ranks))
        sizes = [sum(span.size for span in file) for file in self.files]
        needed = sum(sizes)
        for gpu in self._stepped:
            torch.cuda.set_device(gpu)
        buffer.reserve(needed, next(iter(self._stepped), None))
        while needed > len(buffer.memory):
            needed -= sizes[self.live_files]
            self.live_files += 1
        for gpu, stepped in self._stepped.items():
            stepped.synchronize()  # The optimizer's kernels were only queued when `save` was called.
            self._streams[gpu] = torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
        self._copier = start_thread(self._copy_all, buffer.memory)

    @contextmanager
    def reading(self, number: int) -> Iterator[list[Bytes]]:
        """The bytes of each span of a file, as soon as they are there."""
        if number < self.live_files:
            yield [self._on_host(span) for span in self.files[number]]
            with self._progress:
                self._streamed += 1
                self._release_if_done()
            return
        with self._progress:
            self._progress.wait_for(lambda: number in self._copies or not self._copying)
        if self._failure:
            raise self._failure
        yield self._copies[number]

    def check(self) -> None:
        """Call once every file has been read. Raises if what was read is not the state of one step."""
        self.released.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Nothing more will be read. Waits for the copy, so that the next snapshot has the buffer to itself."""
        if self._copier:
            self._copier.join()
        self.released.set()

    def _copy_all(self, memory: Bytes) -> None:
        at = 0
        try:
            for number in range(self.live_files, len(self.files)):
                copies = []
                for span in self.files[number]:
                    copies.append(memory[at : at + span.size])
                    self._copy(span, copies[-1])
                    at += span.size
                with self._progress:
                    self._copies[number] = copies
                    self._progress.notify_all()
        except BaseException as error:
            self._failure = error
        with self._progress:
            self._copying = False
            self._release_if_done()
            self._progress.notify_all()

    def _release_if_done(self) -> None:
        if self._copying or self._streamed < self.live_files:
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
        with torch.cuda.stream(self._streams.get(source.device)):  # Beside training's stream, not behind it.
            torch.from_numpy(target).copy_(source)
