"""The Checkpointer: what the training loop calls, and the order of a save."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from orchestrator.checkpoints.manifest import Manifest, Place, commit
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.retention import Retention, freeing_room, is_milestone
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import NewerFormat
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import start_thread
from trainers.checkpoint.buffer import Buffer, cores_per_rank
from trainers.checkpoint.compression import Gauge
from trainers.checkpoint.pace import SavePace
from trainers.checkpoint.restorer import Restorer
from trainers.checkpoint.snapshot import Snapshot, gpus_of
from trainers.checkpoint.spans import own_spans
from trainers.checkpoint.state import Restored, Saved, State
from trainers.checkpoint.writer import THREADS, Uploaded, manifest_of, upload
from trainers.runtime.ranks import Ranks

_RESTORE_PATIENCE = 5  # Times a save's. A save that fails is made up for later; a restore that fails ends the attempt.


class Checkpointer:
    """Every rank makes one at the same point, and calls `restore` and the saves in step with the others.

    A store's failure never interrupts training: it becomes a warning, `error` and, in time, `retry_due`.
    The callbacks run on rank 0 only, mostly on a background thread.
    """

    def __init__(
        self,
        store: Store,
        run: str,
        attempt: str,
        *,
        keep: int,
        keep_every_steps: int | None = None,
        on_commit: Callable[[Manifest], object] = lambda manifest: None,
        on_warning: Callable[[str], object] = lambda text: None,
        retry_timeout_s: float = 60.0,
        buffer_limit_bytes: int | None = None,
        restore_from: Store | None = None,
        egress_s_per_gb: float = 0.0,
    ) -> None:
        """`restore_from` is the same store, with the patience that a restore should have.

        `egress_s_per_gb` is the time of the job's machines that costs as much as saving and restoring a gigabyte.
        """
        self._store, self._run, self._attempt = store.with_retry_timeout(retry_timeout_s), run, attempt
        self._keep_every_steps = keep_every_steps
        self._retention = Retention(self._store, run, attempt, keep, keep_every_steps)
        self._on_commit, self._on_warning = on_commit, on_warning
        self._ranks, self._background_ranks = Ranks(), Ranks()
        patient = restore_from or store.with_retry_timeout(retry_timeout_s * _RESTORE_PATIENCE)
        self._restorer = Restorer(patient, run, attempt, self._ranks, self._warn, self._moved)
        self._buffer, self._pace = Buffer(buffer_limit_bytes), SavePace()
        encoders = min(max(1, cores_per_rank() - 1), THREADS)  # A core is left to training.
        self._gauge = Gauge(egress_s_per_gb * self._ranks.count, encoders)
        self._warming: threading.Thread | None = None
        self._flight: threading.Thread | None = None
        self._released = threading.Event()
        self._released.set()
        self._crash: BaseException | None = None
        self._counting = threading.Lock()
        self.ranking: Ranking | None = None  # For the manifest of the next save.
        self.error: StoreError | None = None  # Why the last save failed.
        self.committed_step: int | None = None  # Restored ones included.
        self.stall_s = 0.0  # How long the last save has held training up.
        self.moved_bytes = 0  # By this rank, so far: a sign of life.
        self.uploaded_bytes = 0  # By all ranks.
        self.downloaded_bytes = 0

    @property
    def save_s(self) -> float | None:
        """From the last successful `save` to its commit."""
        return self._pace.save_s

    @property
    def unsaved_s(self) -> float:
        """Since the first save that no commit has followed."""
        since = self._pace.unsaved_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def retry_due(self) -> bool:
        """A save failed or was skipped, and it is time for another. Ranks may differ on this: let one decide."""
        retry_at = self._pace.retry_at
        return retry_at is not None and time.monotonic() >= retry_at and not self._in_flight

    def prefetch(self) -> None:
        """Start reading the latest checkpoint, while the model is still being built."""
        self._restorer.prefetch()

    def restore(self, state: State | Callable[[Saved], State]) -> Restored | None:
        """Fill the live tensors. None only if the run never committed a checkpoint."""
        self.wait()
        restored = self._restorer.restore(state)
        if restored:
            self.committed_step = restored.step
            self.downloaded_bytes += restored.manifest.bytes
        return restored

    def load(self, manifest: Manifest, state: State | Callable[[Saved], State]) -> Restored:
        """Fill the live tensors from this checkpoint and no other. Raises Damaged."""
        self.wait()
        self.downloaded_bytes += manifest.bytes
        return self._restorer.load(manifest, state)

    def warm(self, state: State) -> None:
        """Make the buffer ready in the background, so that the first save is as quick as the others."""
        pieces = [*state.pieces, *state.volatile]

        def reserve() -> None:
            size = sum(span.size for span in own_spans(pieces, self._ranks.rank, self._ranks.count))
            self._buffer.reserve(size, next(iter(gpus_of(pieces)), None))
            # A save that comes early touches the rest itself, and can upload meanwhile.
            self._buffer.touch(until=lambda: self._flight is not None)

        if self._warming is None and self._flight is None:
            self._warming = start_thread(reserve)

    def save(self, step: int, state: State, force: bool = False) -> bool:
        """Start saving, and return at once. False if skipped, since a slow store is still busy with the last save.

        `force` waits for that one instead, as does a milestone unless the store is failing.
        """
        began = time.monotonic()
        place = Place.new(self._run, self._attempt, step)
        token = self._ranks.first(lambda: place.token.encode() if self._make_way(step, force) else None)
        if token:
            self.wait()  # It has ended on rank 0, and so on the others, or all but.
            snapshot = Snapshot(state)
            self._released = snapshot.released
            self._pace.started(time.monotonic())
            self._flight = start_thread(self._fly, replace(place, token=token.decode()), snapshot, self.ranking)
        else:
            if self._pace.retry_at is None:
                self._warn(f"Skipped the save of step {step}: the store is still busy with the last. Training goes on.")
            self._pace.skipped(began)
        self.stall_s = time.monotonic() - began
        return bool(token)

    def before_update(self) -> None:
        """Call just before the optimizer changes anything. Waits only if the snapshot is not yet complete."""
        if not self._released.is_set():
            began = time.monotonic()
            self._released.wait()
            self.stall_s += time.monotonic() - began
        if self._crash:
            raise self._crash

    def wait(self, timeout_s: float | None = None) -> bool:
        """True once no save is in flight and the last one, if any, is committed."""
        if self._flight:
            self._flight.join(timeout_s)
        if self._crash:
            raise self._crash
        return not self._in_flight and self.error is None

    def save_durably(self, step: int, state: State, retry_timeout_s: float) -> None:
        """Return once this step is committed. Keeps trying for `patience_s`, then raises the store's error."""
        deadline = time.monotonic() + retry_timeout_s

        def pause() -> bytes | None:
            if time.monotonic() >= deadline:
                return None
            time.sleep(max(0.0, min(self._pace.retry_at or 0.0, deadline) - time.monotonic()))
            return b"again"

        while True:
            self.save(step, state, force=True)
            self.wait()
            if self.error is None:
                return
            if not self._ranks.first(pause):
                raise self.error

    @property
    def _in_flight(self) -> bool:
        return self._flight is not None and self._flight.is_alive()

    def _make_way(self, step: int, force: bool) -> bool:
        if self._flight and (force or (is_milestone(step, self._keep_every_steps) and self.error is None)):
            self._flight.join()
        elif self._flight and self._in_flight:
            began = time.monotonic()
            self._flight.join(self._pace.wait_s(began))
            self._pace.waited(began, time.monotonic())
        return not self._in_flight

    def _fly(self, place: Place, snapshot: Snapshot, ranking: Ranking | None) -> None:
        try:
            try:
                manifest = self._write(place, snapshot, ranking)
            except StoreError as error:
                self.error = error.with_traceback(None)
                self._pace.failed(time.monotonic())
                self._warn(f"The save of step {place.step} failed, and will be made up for. {error}")
                return
            self._pace.committed(time.monotonic())
            self.error, self.committed_step = None, place.step
            self.uploaded_bytes += manifest.bytes
            if self._ranks.rank == 0:
                self._on_commit(manifest)
                self._retain()
        except BaseException as error:  # Not the store's doing, so trying again would not help.
            self._crash = error
        finally:
            snapshot.close()

    def _write(self, place: Place, snapshot: Snapshot, ranking: Ranking | None) -> Manifest:
        ranks = self._background_ranks

        def upload_own() -> bytes:
            try:
                if self._warming:
                    self._warming.join()
                snapshot.start(self._buffer, ranks.rank, ranks.count)
                uploaded = upload(self._store, place, ranks.rank, snapshot, self._gauge, self._moved)
                return uploaded.model_dump_json().encode()
            finally:
                snapshot.close()  # After a failure too, training need not wait for the other ranks.

        def commit_all() -> bytes:
            milestone = is_milestone(place.step, self._keep_every_steps)
            manifest = manifest_of(place, [Uploaded.model_validate_json(report) for report in reports], milestone)
            manifest = manifest.replace(ranking=ranking)
            commit(self._store, manifest)
            return codec.encode(manifest)

        if ranks.rank == 0:
            self._retention.begin(place)
        with freeing_room(self._store, place.prefix) if ranks.rank == 0 else nullcontext():
            reports = ranks.each(upload_own)
        return Manifest.model_validate_json(ranks.first(commit_all))

    def _retain(self) -> None:
        try:
            self._retention.apply()
        except (StoreError, NewerFormat) as error:
            self._warn(f"Older checkpoints were not deleted; the next save will try again. {error}")

    def _warn(self, text: str) -> None:
        if self._ranks.rank == 0:
            self._on_warning(text)

    def _moved(self, size: int) -> None:
        with self._counting:
            self.moved_bytes += size
