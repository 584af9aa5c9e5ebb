"""Provides the Checkpointer, which the training loop calls, and which runs the steps of a save in order."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from orchestrator.checkpoints.manifest import CheckpointLocation, Manifest, commit
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.recovery import FindCooldown
from orchestrator.checkpoints.retention import Retention, clean_up_if_full, is_milestone
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import NewerFormat
from orchestrator.runs.records.cooldown import Spans
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import start_thread
from trainers.checkpoint.buffer import HostBuffer, cores_per_rank
from trainers.checkpoint.compression import CompressionPolicy
from trainers.checkpoint.restorer import Restorer
from trainers.checkpoint.snapshot import Snapshot, gpus_of
from trainers.checkpoint.spans import spans_of_rank
from trainers.checkpoint.state import RestoredState, SavedState, State
from trainers.checkpoint.timing import SaveTiming
from trainers.checkpoint.writer import THREADS, RankUpload, build_manifest, upload
from trainers.runtime.ranks import Ranks

# A restore retries for longer than a save: a failed save is made up for later, but a failed restore ends the attempt.
_RESTORE_TIMEOUT_FACTOR = 5


class Checkpointer:
    """Saves and restores training state.

    Every rank creates one at the same point, and calls `restore` and the saves in step with the other ranks. A store's
    failure never interrupts training: it causes a warning, sets `error` and, after a pause, sets `retry_due`. The
    callbacks run on rank 0 only, mostly on a background thread.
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
        find_cooldown: FindCooldown = lambda: None,
    ) -> None:
        """`restore_from` is the same store, with the retry timeout that a restore should have.

        `egress_s_per_gb` is the time of the job's machines that costs as much as saving and restoring a gigabyte.
        `find_cooldown` reads the cooldown that the run goes on with, which decides the checkpoints that it may restore.
        """
        self._store, self._run, self._attempt = store.with_retry_timeout(retry_timeout_s), run, attempt
        self._keep_every_steps, self._find_cooldown = keep_every_steps, find_cooldown
        self._retention = Retention(self._store, run, attempt, keep, keep_every_steps)
        self._on_commit, self._on_warning = on_commit, on_warning
        self._ranks, self._background_ranks = Ranks(), Ranks()
        restore_store = restore_from or store.with_retry_timeout(retry_timeout_s * _RESTORE_TIMEOUT_FACTOR)
        self._restorer = Restorer(restore_store, run, attempt, self._ranks, self._warn, self._count_moved_bytes)
        self._buffer, self._timing = HostBuffer(buffer_limit_bytes), SaveTiming()
        encoders = min(max(1, cores_per_rank() - 1), THREADS)  # One core is left to training.
        self._compression = CompressionPolicy(egress_s_per_gb * self._ranks.count, encoders)
        self._warming: threading.Thread | None = None
        self._save_thread: threading.Thread | None = None
        self._released = threading.Event()  # The event is set while no snapshot needs the live tensors.
        self._released.set()
        self._crash: BaseException | None = None
        self._moved_bytes_lock = threading.Lock()
        self.ranking: Ranking | None = None  # The next save's manifest records this ranking.
        self.cooldown: Spans | None = None  # It also records this cooldown.
        self.error: StoreError | None = None  # This is why the last save failed, if it did.
        self.committed_step: int | None = None  # A restored checkpoint counts as committed too.
        self.stall_s = 0.0  # The last save has held training up for this long.
        self.moved_bytes = 0  # This rank has sent and read so many bytes. Growth shows that it is not hung.
        self.uploaded_bytes = 0  # This count and the next cover all ranks.
        self.downloaded_bytes = 0

    @property
    def save_s(self) -> float | None:
        """Returns how long the last successful save took, from the call of `save` to its commit."""
        return self._timing.save_s

    @property
    def unsaved_s(self) -> float:
        """Returns the time since the first save that no commit has followed."""
        since = self._timing.unsaved_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def retry_due(self) -> bool:
        """Returns whether it is time to make up for a failed or skipped save. Ranks may differ, so let one decide."""
        retry_at = self._timing.retry_at
        return retry_at is not None and time.monotonic() >= retry_at and not self._in_flight

    def prefetch(self) -> None:
        """Starts reading the latest checkpoint, while the model is still being built."""
        self._restorer.prefetch(self._find_cooldown)

    def restore(self, state: State | Callable[[SavedState], State]) -> RestoredState | None:
        """Fills the live tensors from the latest usable checkpoint.

        Returns None only if the run never committed one.
        """
        self.wait()
        restored = self._restorer.restore(state, self._find_cooldown)
        if restored:
            self.committed_step = restored.step
            self.downloaded_bytes += restored.manifest.bytes
        return restored

    def load(self, manifest: Manifest, state: State | Callable[[SavedState], State]) -> RestoredState:
        """Fills the live tensors from exactly this checkpoint. Raises Damaged."""
        self.wait()
        self.downloaded_bytes += manifest.bytes
        return self._restorer.load(manifest, state)

    def warm(self, state: State) -> None:
        """Prepares the host buffer in the background, so that the first save is as quick as the later ones."""
        pieces = [*state.pieces, *state.volatile]

        def reserve() -> None:
            size = sum(span.size for span in spans_of_rank(pieces, self._ranks.rank, self._ranks.count))
            self._buffer.reserve(size, next(iter(gpus_of(pieces)), None))
            # A save that comes early touches the remaining pages itself, and can upload meanwhile.
            self._buffer.touch(until=lambda: self._save_thread is not None)

        if self._warming is None and self._save_thread is None:
            self._warming = start_thread(reserve)

    def save(self, step: int, state: State, force: bool = False) -> bool:
        """Starts a save in the background. Returns False if it is skipped, as the previous one is still in flight.

        With `force` it waits for the previous save instead. So does a milestone, unless the store is failing.
        """
        began_at = time.monotonic()
        location = CheckpointLocation.new(self._run, self._attempt, step)
        token = self._ranks.run_on_first(
            lambda: location.token.encode() if self._wait_for_previous_save(step, force) else None
        )
        if token:
            # The previous save has ended on rank 0, so on the other ranks it has ended or is about to.
            self.wait()
            snapshot = Snapshot(state)
            self._released = snapshot.released
            self._timing.record_start(time.monotonic())
            notes: dict[str, object] = {"ranking": self.ranking, "cooldown": self.cooldown}
            self._save_thread = start_thread(
                self._save_in_background, replace(location, token=token.decode()), snapshot, notes
            )
        else:
            if self._timing.retry_at is None:
                self._warn(f"Skipped the save of step {step}: the store is still busy with the last. Training goes on.")
            self._timing.record_skip(began_at)
        self.stall_s = time.monotonic() - began_at
        return bool(token)

    def before_update(self) -> None:
        """Waits until the snapshot no longer needs the live tensors. Call it just before the optimizer's step."""
        if not self._released.is_set():
            began_at = time.monotonic()
            self._released.wait()
            self.stall_s += time.monotonic() - began_at
        if self._crash:
            raise self._crash

    def wait(self, timeout_s: float | None = None) -> bool:
        """Waits for the save in flight.

        Returns True if none is left in flight and the last one, if any, is committed.
        """
        if self._save_thread:
            self._save_thread.join(timeout_s)
        if self._crash:
            raise self._crash
        return not self._in_flight and self.error is None

    def save_durably(self, step: int, state: State, retry_timeout_s: float) -> None:
        """Returns once this step is committed. It keeps trying for `retry_timeout_s`, then raises the store's error."""
        deadline = time.monotonic() + retry_timeout_s

        def pause() -> bytes | None:
            if time.monotonic() >= deadline:
                return None
            time.sleep(max(0.0, min(self._timing.retry_at or 0.0, deadline) - time.monotonic()))
            return b"again"

        while True:
            self.save(step, state, force=True)
            self.wait()
            if self.error is None:
                return
            if not self._ranks.run_on_first(pause):
                raise self.error

    @property
    def _in_flight(self) -> bool:
        return self._save_thread is not None and self._save_thread.is_alive()

    def _wait_for_previous_save(self, step: int, force: bool) -> bool:
        """Waits for the save in flight for as long as the new save is worth it, and returns whether it has ended."""
        if self._save_thread and (force or (is_milestone(step, self._keep_every_steps) and self.error is None)):
            self._save_thread.join()
        elif self._save_thread and self._in_flight:
            began_at = time.monotonic()
            self._save_thread.join(self._timing.wait_s(began_at))
            self._timing.record_wait(began_at, time.monotonic())
        return not self._in_flight

    def _save_in_background(self, location: CheckpointLocation, snapshot: Snapshot, notes: dict[str, object]) -> None:
        """`notes` are further fields of the manifest, as they were when the save began."""
        try:
            try:
                manifest = self._write(location, snapshot, notes)
            except StoreError as error:
                self.error = error.with_traceback(None)
                self._timing.record_failure(time.monotonic())
                self._warn(f"The save of step {location.step} failed, and will be made up for. {error}")
                return
            self._timing.record_commit(time.monotonic())
            self.error, self.committed_step = None, location.step
            self.uploaded_bytes += manifest.bytes
            if self._ranks.rank == 0:
                self._on_commit(manifest)
                self._apply_retention()
        except BaseException as error:  # The store did not cause this error, so trying again would not help.
            self._crash = error
        finally:
            snapshot.close()

    def _write(self, location: CheckpointLocation, snapshot: Snapshot, notes: dict[str, object]) -> Manifest:
        ranks = self._background_ranks

        def upload_own_part() -> bytes:
            try:
                if self._warming:
                    self._warming.join()
                snapshot.start(self._buffer, ranks.rank, ranks.count)
                uploaded = upload(
                    self._store, location, ranks.rank, snapshot, self._compression, self._count_moved_bytes
                )
                return uploaded.model_dump_json().encode()
            finally:
                snapshot.close()  # Even after a failure, training need not wait for the other ranks.

        def commit_all() -> bytes:
            milestone = is_milestone(location.step, self._keep_every_steps)
            manifest = build_manifest(
                location, [RankUpload.model_validate_json(report) for report in reports], milestone
            )
            manifest = manifest.replace(**notes)
            commit(self._store, manifest)
            return codec.encode(manifest)

        if ranks.rank == 0:
            self._retention.begin(location)
        with clean_up_if_full(self._store, location.prefix) if ranks.rank == 0 else nullcontext():
            reports = ranks.run_on_all(upload_own_part)
        return Manifest.model_validate_json(ranks.run_on_first(commit_all))

    def _apply_retention(self) -> None:
        try:
            self._retention.apply()
        except (StoreError, NewerFormat) as error:
            self._warn(f"Older checkpoints were not deleted; the next save will try again. {error}")

    def _warn(self, text: str) -> None:
        if self._ranks.rank == 0:
            self._on_warning(text)

    def _count_moved_bytes(self, size: int) -> None:
        with self._moved_bytes_lock:
            self.moved_bytes += size
