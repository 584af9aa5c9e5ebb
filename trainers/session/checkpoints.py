"""Restores and saves a training process's checkpoints, ranks them by held-out loss, and reports them to the worker."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.checkpoints import intervals
from orchestrator.checkpoints.catalog import choose_checkpoint, list_checkpoints
from orchestrator.checkpoints.cooldowns import read_cooldown
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.retrying import RetryingStore
from trainers.runtime.store_cache import PrefetchedFiles, PrefetchedStore
from trainers.session.decisions import StepCoordinator, StepDecision
from trainers.session.failures import outcome_of
from trainers.session.link import Assignment, Report
from trainers.session.reporter import Reporter, current_rank

if TYPE_CHECKING:
    from trainers.checkpoint.engine import Checkpointer
    from trainers.checkpoint.state import RestoredState

_SAVE_REQUEST_RETRY_TIMEOUT_S = 60.0


class Saver(Protocol):
    """Writes a session's checkpoints. It is the checkpoint engine, or what commits the folders of a Trainer.

    `trainers.checkpoint.engine.Checkpointer` documents each member.
    """

    ranking: Ranking | None

    def save(self, step: int, state: Any, force: bool = False) -> bool: ...
    def save_durably(self, step: int, state: Any, retry_timeout_s: float) -> None: ...
    def wait(self) -> bool: ...
    @property
    def error(self) -> BaseException | None: ...
    @property
    def retry_due(self) -> bool: ...
    @property
    def unsaved_s(self) -> float: ...
    @property
    def save_s(self) -> float | None: ...
    @property
    def stall_s(self) -> float: ...
    @property
    def moved_bytes(self) -> int: ...


class Checkpoints:
    """Handles one session's checkpoints. Where `state` is a function, it is called only if a save is made."""

    def __init__(self, assignment: Assignment, store: Store, retry_timeout_s: float, reporter: Reporter) -> None:
        self._spec, self._attempt, self._scratch = assignment.spec, assignment.attempt, assignment.scratch
        self._store, self._retry_timeout_s, self._reporter = store, retry_timeout_s, reporter
        self._final_save: tuple[int, Any] | None = None  # The last step and its state are kept for another try.
        self._save_bytes = 0
        self._saved_step: int | None = None
        self.ranking = Ranking()

    @cached_property
    def checkpointer(self) -> "Checkpointer":
        """Returns the checkpoint engine. It is imported on first use, because it needs torch."""
        from trainers.checkpoint.compression import egress_s_per_gb
        from trainers.checkpoint.engine import Checkpointer

        settings, copies = self._spec.recipe.checkpoint, PrefetchedFiles(self._scratch)
        restore_from = PrefetchedStore(self._store, self._retry_timeout_s, self._reporter.on_store_wait, copies)
        return Checkpointer(
            self._store,
            self._spec.name,
            self._attempt.id,
            keep=settings.keep,
            keep_every_steps=settings.keep_every_steps,
            on_commit=self.on_commit,
            on_warning=self._reporter.warn,
            retry_timeout_s=min(_SAVE_REQUEST_RETRY_TIMEOUT_S, self._retry_timeout_s),
            restore_from=restore_from,
            egress_s_per_gb=egress_s_per_gb(self._attempt.candidate),
            find_cooldown=partial(read_cooldown, restore_from, self._spec),
        )

    @cached_property
    def saver(self) -> Saver:
        """Returns the checkpoint engine, unless another Saver was assigned here before training began."""
        return self.checkpointer

    def restore(self, state: Any) -> "RestoredState | None":
        """Calls `Checkpointer.restore`, and reports its progress and its result."""
        self._reporter.set_phase("restoring")
        with self._alive_while_transferring(self.saver), PrefetchedFiles(self._scratch).restoring():
            restored = self.checkpointer.restore(state)
        if restored:
            self.on_restore(restored.manifest)
        return restored

    def on_restore(self, manifest: Manifest) -> None:
        self._save_bytes, self._saved_step = manifest.bytes, manifest.step
        self.ranking = manifest.ranking or Ranking()
        if current_rank() == 0:
            status = {"checkpoint_step": manifest.step, "checkpoint_bytes": manifest.bytes}
            self._reporter.send(Report(status=status, downloaded_bytes=manifest.bytes))

    def on_commit(self, manifest: Manifest) -> None:
        self._save_bytes = manifest.bytes
        status = {"checkpoint_step": manifest.step, "checkpoint_bytes": manifest.bytes, "save_s": self.saver.save_s}
        self._reporter.send(Report(status=status, uploaded_bytes=manifest.bytes, saving=False))

    def begin(self, coordinator: StepCoordinator) -> None:
        """Takes the coordinator through which the ranks agree on saves. The session calls this before any save."""
        self._coordinator = coordinator

    def interval_s(self) -> float:
        """Returns the time between saves. It is infinite except on rank 0, which alone knows what a save costs."""
        if current_rank():
            return math.inf
        if self.saver.retry_due:
            return 0.0
        saver = self.saver
        auto_s = intervals.best_interval_s(
            self._attempt.candidate, stall_s=saver.stall_s, save_s=saver.save_s or 0.0, save_gb=self._save_bytes / 1e9
        )
        return intervals.interval_s(self._spec.recipe.checkpoint, auto_s, step_s=math.inf, epoch_s=math.inf)

    def save(self, decision: StepDecision, state: Callable[[], Any], *, force: bool) -> None:
        """Saves a step in the background, or waits for its commit if the job must stop or saves are overdue."""
        current_state = state()
        self.saver.ranking = self.ranking if self.ranking.evaluated_step else None
        if current_rank() == 0:
            # This report goes first, since the commit that ends the save may come before `saver.save` returns.
            self._reporter.send(Report(saving=True))
        if decision.save in ("due", "best", "last"):
            with self._alive_while_transferring(self.saver):
                if self.saver.save(decision.step, current_state, force=force):
                    self._saved_step = decision.step
            self._final_save = (decision.step, current_state) if decision.save == "last" else None
        else:
            self._save_durably(decision, current_state)
            self._saved_step = decision.step
        self._coordinator.record_save()

    def save_now(self, decision: StepDecision, state: Callable[[], Any]) -> None:
        """Saves a step that has already been reported, unless that step is saved."""
        if decision.step != self._saved_step:
            self.save(decision, state, force=True)

    def before_update(self) -> None:
        """Calls `Checkpointer.before_update`, which waits for the upload of whatever RAM could not hold."""
        with self._alive_while_transferring(self.checkpointer):
            self.checkpointer.before_update()

    def wait_for_save(self) -> bool:
        """Waits for the save in flight, and returns whether the latest save is committed."""
        with self._alive_while_transferring(self.saver):
            return self.saver.wait()

    def ensure_committed(self, step: int, state: Callable[[], Any]) -> None:
        """Waits for the save of this step, and saves it again for as long as that fails."""
        if self._coordinator.ranks.any(not self.wait_for_save()):
            self._save_durably(StepDecision(step, save="best"), state())

    def finish(self) -> None:
        """Waits for the save in flight. If that is the last step's save and it fails, it keeps trying.

        If the retries fail too, the job goes on to write its result, and the worker judges by whether there is one.
        """
        self._coordinator.wait_for_vote()
        failed = not self.wait_for_save()
        final_save, self._final_save = self._final_save, None
        if self._coordinator.ranks.any(failed) and final_save:
            step, state = final_save
            try:
                self._save_durably(StepDecision(step, save="last"), state)
            except StoreError as error:
                self._reporter.warn(f"The last step, {step}, has no checkpoint. {error.__cause__}")
                self._reporter.send(Report(unsaved=outcome_of(error), saving=False))

    def record_eval_loss(self, step: int, eval_loss: float) -> bool:
        """Adds a step's held-out loss to the ranking, and returns whether the step is the best but is not saved."""
        self.ranking = self.ranking.with_evaluation(step, eval_loss)
        return self.ranking.best_step == step != self._saved_step

    def best_checkpoint(self) -> Manifest | None:
        """Returns the stored checkpoint with the lowest held-out loss. Call it once no save is in flight."""
        store, run = RetryingStore(self._store, self._retry_timeout_s, self._reporter.on_store_wait), self._spec.name
        step = self.ranking.best_among({manifest.step for manifest in list_checkpoints(store, run)})
        return None if step is None else choose_checkpoint(store, run, step)

    def _save_durably(self, decision: StepDecision, state: Any) -> None:
        self._reporter.set_phase("saving")
        try:
            with self._alive_while_transferring(self.saver):
                self.saver.save_durably(
                    decision.step, state, 0.0 if decision.save == "overdue" else self._retry_timeout_s
                )
        except StoreError as error:
            raise StoreError(
                f"Stopped at step {decision.step}, since saves keep failing (checkpoint.max_unsaved_minutes is "
                f"{self._retry_timeout_s / 60:g}). {error} Earlier checkpoints are intact. Once the store works, run: "
                f"orch resume {self._spec.name}"
            ) from error
        if not decision.stop:
            self._reporter.set_phase("training")

    def _alive_while_transferring(self, saver: Saver) -> AbstractContextManager[None]:
        """Sends signs of life while the saver moves bytes, or retries, since retries end at their own timeout."""
        return self._reporter.alive_while_changing(
            lambda: saver.moved_bytes if saver.error is None else time.monotonic()
        )
