"""A training process's dealings with its run: reporting, saving when due, and stopping when told.

The built-in loop, the Trainer callback and the public API all stand on this.
"""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from orchestrator.checkpoints import intervals
from orchestrator.checkpoints.catalog import choose_checkpoint, list_checkpoints
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.checkpoints.outputs import put_output
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import Outcome, Phase, StopReason
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.runtime.fence import Fence, FencedStore
from trainers.runtime.ranks import distributed
from trainers.runtime.store_cache import Copies, StoreWithCopies, download_cache
from trainers.session import signals
from trainers.session.failures import encodable, outcome_of
from trainers.session.link import LINK_VARIABLE, Assignment, FileLink, JobControl, Link, Report
from trainers.session.pacing import AfterStep, Pacer
from trainers.session.pulse import Pulse
from trainers.session.saver import Saver
from trainers.session.usage import RankUsage

if TYPE_CHECKING:
    from trainers.checkpoint.engine import Checkpointer
    from trainers.checkpoint.state import Restored

_SAVE_PATIENCE_S = 60.0  # For one request of a save.


class Session:
    """Every rank makes the same calls in the same order."""

    def __init__(self, assignment: Assignment, link: Link) -> None:
        self.spec, self.attempt, self.scratch = assignment.spec, assignment.attempt, assignment.scratch
        self.store = open_store(assignment.store_url)
        if isinstance(link, FileLink):  # Under a worker.
            self.store = FencedStore(self.store, Fence(self.spec, self.attempt))
        self.retry_timeout_s = self.spec.recipe.checkpoint.max_unsaved_minutes * 60
        self.stopped: StopReason | None = None
        self._uploads, self._link, self._pulse = assignment.uploads, link, Pulse(link)
        self._terminated = self._closed = False
        self._give_back_sigterm: Callable[[], None] = lambda: None
        self._usage = RankUsage()
        self._last_save: tuple[int, Any] | None = None
        self._save_bytes = 0
        self._saved_step: int | None = None
        self.ranking = Ranking()

    @classmethod
    def from_env(cls) -> Self:
        if LINK_VARIABLE not in os.environ:
            raise OrchError("This program is started by a worker. Use `orch launch RECIPE`.")
        link = FileLink(Path(os.environ[LINK_VARIABLE]))
        return cls(link.assignment(), link)

    @property
    def rank(self) -> int:
        dist = distributed()
        return int(dist.get_rank() if dist else os.environ.get("RANK", "0"))

    @property
    def retrying_store(self) -> Store:
        """For what training cannot go on without."""
        return RetryingStore(self.store, self.retry_timeout_s, self._pulse.waits_for_store)

    @cached_property
    def checkpointer(self) -> "Checkpointer":
        from trainers.checkpoint.compression import egress_s_per_gb
        from trainers.checkpoint.engine import Checkpointer

        rules, copies = self.spec.recipe.checkpoint, Copies(self.scratch)
        return Checkpointer(
            self.store,
            self.spec.name,
            self.attempt.id,
            keep=rules.keep,
            keep_every_steps=rules.keep_every_steps,
            on_commit=self.committed,
            on_warning=self.warn,
            retry_timeout_s=min(_SAVE_PATIENCE_S, self.retry_timeout_s),
            restore_from=StoreWithCopies(self.store, self.retry_timeout_s, self._pulse.waits_for_store, copies),
            egress_s_per_gb=egress_s_per_gb(self.attempt.candidate),
        )

    @cached_property
    def saver(self) -> Saver:
        """Assign another before `begin` to save something other than tensors."""
        return self.checkpointer

    @property
    def download_cache(self) -> Path:
        """For this rank's copies of what it reads from the store. Their size counts against the allowance."""
        return download_cache(self.scratch, self.rank)

    def upload(self, kind: str) -> Path | None:
        return self._uploads.get(kind)

    def phase(self, name: Phase) -> None:
        self._status(phase=name)

    def resolved(self, execution: ExecutionConfig) -> None:
        self._status(execution=execution.model_dump())

    def warn(self, text: str) -> None:
        self._link.send(Report(warning=encodable(text)))

    def alive(self) -> None:
        """Call during long work between steps, which would otherwise look like a hang."""
        self._pulse.heartbeat()

    def alive_while_changing(self, measure: Callable[[], object]) -> AbstractContextManager[None]:
        """For long work inside a library, which shows its progress only in `measure`."""
        return self._pulse.while_changing(measure)

    def before_update(self) -> None:
        """As `Checkpointer.before_update`, which waits for the upload of whatever RAM could not hold."""
        with self._pulse.while_working(self.checkpointer):
            self.checkpointer.before_update()

    def wait_for_save(self) -> bool:
        with self._pulse.while_working(self.saver):
            return self.saver.wait()

    def restore(self, state: Any) -> "Restored | None":
        """As `Checkpointer.restore`."""
        self.phase("restoring")
        with self._pulse.while_working(self.saver), Copies(self.scratch).used_up():
            restored = self.checkpointer.restore(state)
        if restored:
            self.restored(restored.manifest)
        return restored

    def restored(self, manifest: Manifest) -> None:
        self._save_bytes, self._saved_step = manifest.bytes, manifest.step
        self.ranking = manifest.ranking or Ranking()
        if self.rank == 0:
            status = {"checkpoint_step": manifest.step, "checkpoint_bytes": manifest.bytes}
            self._link.send(Report(status=status, downloaded_bytes=manifest.bytes))

    def begin(self, step: int, total_steps: int | None, steps_per_epoch: float | None = None) -> None:
        """Training starts, with `step` steps behind it."""
        self._pacer = Pacer(self.spec.recipe.checkpoint, total_steps, steps_per_epoch)
        self._status(phase="training", from_step=step, step=step, total_steps=total_steps, training_since=time.time())
        self._link.send(Report(begun=True))

    def downloaded(self, n_bytes: int) -> None:
        self._link.send(Report(downloaded_bytes=n_bytes))

    def began_with(self, eval_loss: float) -> None:
        self._status(eval_loss_before=eval_loss)

    def is_best(self, step: int, eval_loss: float) -> bool:
        """Notes a step's held-out loss, and returns whether the step must be saved for it."""
        self.ranking = self.ranking.after(step, eval_loss)
        return self.ranking.best_step == step != self._saved_step

    def save_now(self, decision: AfterStep, state: Callable[[], Any]) -> None:
        """For a step that has been reported already. It does nothing if that step is saved."""
        if decision.step != self._saved_step:
            self._save(decision, state, force=True)

    def secure(self, step: int, state: Callable[[], Any]) -> None:
        """Waits for the save of this step, and saves it again for as long as that fails."""
        if self._pacer.ranks.any(not self.wait_for_save()):
            self._save_durably(AfterStep(step, save="best"), state())

    def best_checkpoint(self) -> Manifest | None:
        """Returns the stored one with the lowest held-out loss. Call once no save is in flight."""
        store, run = self.retrying_store, self.spec.name
        step = self.ranking.best_among({manifest.step for manifest in list_checkpoints(store, run)})
        return None if step is None else choose_checkpoint(store, run, step)

    def ends_with(self, step: int, eval_loss: float) -> None:
        """The run's result is this step, which need not be its last."""
        self._status(result_step=step, eval_loss=eval_loss)

    def after_step(self, step: int, metrics: Mapping[str, float], state: Callable[[], Any]) -> bool:
        """Report, and save if it is time. False means stop now; what could be saved has been."""
        return self.act(self.decide(step, metrics), state)

    def decide(self, step: int, metrics: Mapping[str, float]) -> AfterStep:
        if self.rank == 0:
            self._link.send(Report(step=step, at=time.time(), values=dict(metrics), status=self._usage.new_peak()))
        if grown := self._usage.new_download_bytes(self.download_cache):
            self._link.send(Report(downloaded_bytes=grown))
        control = self._link.control()
        if self._terminated and not control.stop:
            control = JobControl(stop="notice")
        if "eval_loss" in metrics:
            self.ranking = self.ranking.after(step, metrics["eval_loss"])
        saver, best_step = self.saver, self.ranking.best_step if self.rank == 0 and self.spec.job.runs_command else None
        times = {"interval_s": self._interval_s(), "save_s": saver.save_s or 0.0, "unsaved_s": saver.unsaved_s}
        return self._pacer.decide(step, control, best_step=best_step or 0, **times)

    def act(self, decision: AfterStep, state: Callable[[], Any]) -> bool:
        drill = decision.step in self.attempt.kill_after_steps
        if decision.save:
            self._save(decision, state, force=drill or decision.save in ("best", "last"))
        if drill:
            self._be_killed()
        self.stopped = decision.stop
        return decision.stop is None

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Values of a step that has been reported already."""
        if self.rank == 0:
            self._link.send(Report(step=step, at=time.time(), values=dict(metrics), late=True))

    def committed(self, manifest: Manifest) -> None:
        self._save_bytes = manifest.bytes
        status = {"checkpoint_step": manifest.step, "checkpoint_bytes": manifest.bytes, "save_s": self.saver.save_s}
        self._link.send(Report(status=status, uploaded_bytes=manifest.bytes, saving=False))

    def deliver(self, folder: Path) -> None:
        """Upload the run's result. For rank 0."""
        keys = AttemptKeys(self.spec.name, self.attempt.id)
        with self._pulse.as_long_as(lambda: True):  # Each request has a time limit, so this cannot hang.
            delivery = put_output(self.retrying_store, keys, folder, self.warn)
        self._link.send(Report(uploaded_bytes=delivery.bytes if delivery else 0))

    def settle(self) -> None:
        """Wait for the save in flight. If it is the last step's and it fails, keep trying.

        If that fails too, the job goes on to write its result, and the worker judges by whether there is one.
        """
        self._pacer.drain()
        failed = not self.wait_for_save()
        last_save, self._last_save = self._last_save, None
        if self._pacer.ranks.any(failed) and last_save:
            try:
                self._save_durably(AfterStep(last_save[0], save="last"), last_save[1])
            except StoreError as error:
                self.warn(f"The last step, {last_save[0]}, has no checkpoint. {error.__cause__}")
                self._link.send(Report(unsaved=outcome_of(error), saving=False))

    def open(self) -> Self:
        self._give_back_sigterm = signals.take_sigterm(self._on_sigterm)
        if isinstance(self._link, FileLink):
            signals.show_stacks_on_request()
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        self._link.send(Report(rank=self.rank, pid=os.getpid(), ranks=ranks))
        return self

    def close(self, error: BaseException | None = None) -> None:
        """Wait for saves and report the outcome. After an error the other ranks may be gone, so it waits for none."""
        if self._closed:
            return
        try:
            if hasattr(self, "_pacer") and error is None:
                self.settle()
            elif hasattr(self, "_pacer") and not distributed() and isinstance(error, Exception):
                with suppress(Exception):
                    self.wait_for_save()  # A sound checkpoint may still be in flight.
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            self._closed = True
            ending = Outcome(kind="stopped", stop_reason=self.stopped) if self.stopped else Outcome(kind="succeeded")
            self._link.send(Report(rank=self.rank, outcome=outcome_of(error) if error else ending))
            self._give_back_sigterm()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """For the built-in trainer: a failure is printed, reported, and ends the process."""
        if error is not None:
            print(
                error if isinstance(error, OrchError) else "".join(traceback.format_exception(error)), file=sys.stderr
            )
        self.close(error)
        if error is not None:
            raise SystemExit(1)

    def _save(self, decision: AfterStep, state: Callable[[], Any], *, force: bool) -> None:
        current = state()
        self.saver.ranking = self.ranking if self.ranking.evaluated_step else None
        if self.rank == 0:
            self._link.send(Report(saving=True))  # Until the next commit, which may come before `save` returns.
        if decision.save in ("due", "best", "last"):
            with self._pulse.while_working(self.saver):
                if self.saver.save(decision.step, current, force=force):
                    self._saved_step = decision.step
            self._last_save = (decision.step, current) if decision.save == "last" else None
        else:
            self._save_durably(decision, current)
            self._saved_step = decision.step
        self._pacer.saved()

    def _save_durably(self, decision: AfterStep, state: Any) -> None:
        self.phase("saving")
        try:
            with self._pulse.while_working(self.saver):
                self.saver.save_durably(
                    decision.step, state, 0.0 if decision.save == "overdue" else self.retry_timeout_s
                )
        except StoreError as error:
            raise StoreError(
                f"Stopped at step {decision.step}, since saves keep failing (checkpoint.max_unsaved_minutes is "
                f"{self.retry_timeout_s / 60:g}). {error} Earlier checkpoints are intact. Once the store works, run: "
                f"orch resume {self.spec.name}"
            ) from error
        if not decision.stop:
            self.phase("training")

    def _be_killed(self) -> None:
        self.wait_for_save()
        self._pacer.ranks.any()
        if self.rank == 0:
            self._link.send(Report(drill=True))
        threading.Event().wait()

    def _interval_s(self) -> float:
        """Only rank 0 knows what a save costs."""
        if self.rank:
            return math.inf
        if self.saver.retry_due:
            return 0.0
        saver = self.saver
        auto_s = intervals.best_interval_s(
            self.attempt.candidate, stall_s=saver.stall_s, save_s=saver.save_s or 0.0, save_gb=self._save_bytes / 1e9
        )
        return intervals.interval_s(self.spec.recipe.checkpoint, auto_s, step_s=math.inf, epoch_s=math.inf)

    def _on_sigterm(self) -> None:
        self._terminated = True
        self._link.send(Report(sigterm=True))

    def _status(self, **fields: Any) -> None:
        if self.rank == 0:
            self._link.send(Report(status=fields))
