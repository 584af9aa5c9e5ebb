"""Restores on all ranks together: they load the same checkpoint, and all fall back if any finds it damaged."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from orchestrator.checkpoints.manifest import Damaged, Manifest
from orchestrator.checkpoints.recovery import FindCooldown, Recovery
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.storage.base import Store
from orchestrator.system.threads import start_thread
from trainers.checkpoint.reader import Reader, dtype_of
from trainers.checkpoint.spans import Span, replicated_shares, spans_of_rank
from trainers.checkpoint.state import Piece, RestoredState, SavedState, State
from trainers.runtime.ranks import Ranks

_PREFETCH_BYTES = 96 << 20  # Together with a restore's buffers, this stays under 0.2 GB.


class Restorer:
    def __init__(
        self,
        store: Store,
        run: str,
        attempt: str,
        ranks: Ranks,
        on_warning: Callable[[str], None],
        on_read: Callable[[int], None],
    ) -> None:
        self._store, self._run, self._ranks, self._on_warning, self._on_read = store, run, ranks, on_warning, on_read
        self._attempt = attempt
        self._prefetcher: threading.Thread | None = None
        self._prefetched: Reader | None = None
        self._restoring = False

    def prefetch(self, find_cooldown: FindCooldown) -> None:
        """Starts downloading the checkpoint that will probably be restored, without involving the other ranks.

        Errors are ignored here, since `restore` will meet them again and report them.
        """

        def fetch() -> None:
            with suppress(OrchError):
                if manifest := Recovery(self._store, self._run, None, lambda text: None, find_cooldown).choose():
                    self._prefetched = reader = self._reader(manifest)
                    reader.prefetch(_PREFETCH_BYTES, is_wanted=lambda: not self._restoring)

        if self._prefetcher is None:
            self._prefetcher = start_thread(fetch)

    def restore(
        self, state: State | Callable[[SavedState], State], find_cooldown: FindCooldown
    ) -> RestoredState | None:
        self._restoring = True
        recovery = Recovery(self._store, self._run, self._attempt, self._on_warning, find_cooldown)

        def choose() -> bytes | None:
            manifest = recovery.choose()
            return codec.encode(manifest) if manifest else None

        while chosen := self._ranks.run_on_first(choose):
            manifest = Manifest.model_validate_json(chosen)
            try:
                return self.load(manifest, state)
            except Damaged as error:
                recovery.reject(manifest, str(error))
        return None

    def _reader(self, manifest: Manifest) -> Reader:
        rank = self._ranks.rank if manifest.ranks == self._ranks.count else None
        return Reader(self._store, manifest, rank, self._on_read)

    def load(self, manifest: Manifest, state: State | Callable[[SavedState], State]) -> RestoredState:
        ranks = self._ranks
        readers: list[Reader] = []
        ranks.run_on_all(lambda: readers.append(self._open(manifest)))
        reader = readers[0]
        # This is outside `run_on_all`, because building the state may be a collective of its own.
        if not isinstance(state, State):
            state = state(SavedState(manifest.step, reader.extra, reader.tensors))
        pieces = [*state.pieces, *state.volatile]
        shared = [piece for piece in pieces if piece.kind != "rank"]
        private = [piece for piece in pieces if piece.kind == "rank"]
        # Per-rank pieces are read into copies, since a fallback to an older checkpoint may have none to replace them
        # with.
        private_copies = [replace(piece, tensor=torch.empty_like(piece.tensor)) for piece in private]
        fits = manifest.ranks == ranks.count and all(reader.tensors.get(p.name) == p.info for p in private)

        def fill() -> bytes:
            self._check_fits(reader, shared)
            reader.fill(
                spans_of_rank(shared, ranks.rank, ranks.count) + [Span.of(piece) for piece in private_copies if fits]
            )
            return b"fits" if fits else b""

        same_ranks = all(ranks.run_on_all(fill))
        for piece, loaded in zip(private, private_copies, strict=True):
            if same_ranks:
                piece.tensor.copy_(loaded.tensor)
        if ranks.count > 1:  # Replicated state leaves the store once, however many ranks need it.
            for owner, spans in enumerate(replicated_shares(shared, ranks.count)):
                for span in spans:
                    ranks.broadcast(span.as_bytes(), owner)
        return RestoredState(manifest.step, reader.extra, same_ranks, manifest)

    def _open(self, manifest: Manifest) -> Reader:
        if self._prefetcher:
            self._prefetcher.join()
        reader, self._prefetched = self._prefetched, None
        return reader if reader and reader.manifest == manifest else self._reader(manifest)

    def _check_fits(self, reader: Reader, pieces: Sequence[Piece]) -> None:
        """Raises if the checkpoint belongs to another model.

        That is not damage, and an older one would fit no better.
        """
        refuse = partial(_misfit_error, reader.manifest.step)
        converted = []
        for piece in pieces:
            saved = reader.tensors.get(piece.name)
            if saved is None:
                raise refuse(f"it has no {piece.name}")
            if saved.shape != piece.full_shape:
                raise refuse(f"{piece.name} has the shape {saved.shape} there and {piece.full_shape} here")
            if (dtype := dtype_of(saved)) != piece.tensor.dtype:
                converted.append(f"{piece.name} is {saved.dtype} there and {piece.info.dtype} here")
                if not (dtype.is_floating_point and piece.tensor.is_floating_point()):
                    raise refuse(converted[-1])
        if converted:
            self._on_warning(f"{len(converted)} of the checkpoint's tensors change precision: {converted[0]}.")


def _misfit_error(step: int, difference: str) -> OrchError:
    return OrchError(
        f"The checkpoint of step {step} does not fit this model: {difference}. It is untouched. "
        "Resume with the model and method that wrote it, or launch under a new name."
    )
