"""Connects a training process to its run: opens and closes it, and decides after each step to save or to stop.

The built-in trainer, `orch.Loop` and `orch.OrchCallback` all use a Session.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from orchestrator.checkpoints.outputs import put_output
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.cooldown import TimeLimit
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import Outcome, StopReason
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.runtime.fence import Fence, FencedStore
from trainers.runtime.ranks import distributed
from trainers.runtime.store_cache import download_cache
from trainers.session import signals
from trainers.session.checkpoints import Checkpoints
from trainers.session.decisions import StepCoordinator, StepDecision
from trainers.session.failures import outcome_of
from trainers.session.link import LINK_VARIABLE, Assignment, FileLink, JobControl, Link, Report
from trainers.session.reporter import Reporter, current_rank


class Session:
    """Represents one rank's part in an attempt. Every rank makes the same calls in the same order.

    `reporter` tells the worker what the rank is doing, and `checkpoints` restores and saves.
    """

    def __init__(self, assignment: Assignment, link: Link) -> None:
        self.spec, self.attempt, self.scratch = assignment.spec, assignment.attempt, assignment.scratch
        self.store = open_store(assignment.store_url)
        if isinstance(link, FileLink):  # A worker started this process.
            self.store = FencedStore(self.store, Fence(self.spec, self.attempt))
        self.retry_timeout_s = self.spec.recipe.checkpoint.max_unsaved_minutes * 60
        self.reporter = Reporter(link)
        self.checkpoints = Checkpoints(assignment, self.store, self.retry_timeout_s, self.reporter)
        self.stopped: StopReason | None = None
        self._uploads, self._link = assignment.uploads, link
        self._got_sigterm = self._has_begun = self._closed = False
        self._restore_signal_handlers: Callable[[], None] = lambda: None

    @classmethod
    def from_env(cls) -> Self:
        """Returns the session of a process that a worker has started."""
        if LINK_VARIABLE not in os.environ:
            raise OrchError("This program is started by a worker. Use `orch launch RECIPE`.")
        link = FileLink(Path(os.environ[LINK_VARIABLE]))
        return cls(link.assignment(), link)

    @property
    def rank(self) -> int:
        return current_rank()

    @property
    def retrying_store(self) -> Store:
        """Returns a store that waits out an outage, for requests that training cannot go on without."""
        return RetryingStore(self.store, self.retry_timeout_s, self.reporter.on_store_wait)

    @property
    def download_cache(self) -> Path:
        """Returns the folder for this rank's downloads from the store, whose size counts against the allowance."""
        return download_cache(self.scratch, self.rank)

    def uploaded_folder(self, kind: str) -> Path | None:
        """Returns the local copy of a folder that the launch uploaded, such as "model", if there is one."""
        return self._uploads.get(kind)

    def open(self) -> Self:
        """Takes over SIGTERM, and tells the worker that this rank has joined."""
        self._restore_signal_handlers = signals.handle_sigterm(self._on_sigterm)
        if isinstance(self._link, FileLink):
            signals.show_stacks_on_request()
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        self.reporter.send(Report(rank=self.rank, pid=os.getpid(), ranks=ranks))
        return self

    def begin(self, step: int, total_steps: int | None, steps_per_epoch: float | None = None) -> None:
        """Starts training, with `step` steps already done."""
        self._coordinator = StepCoordinator(self.spec.recipe.checkpoint, total_steps, steps_per_epoch)
        self.checkpoints.begin(self._coordinator)
        self._has_begun = True
        self.reporter.set_status(
            phase="training", from_step=step, step=step, total_steps=total_steps, training_since=time.time()
        )
        self.reporter.send(Report(begun=True))

    def end_at(self, step: int) -> None:
        """Makes another step the last than the one that `begin` was given."""
        self._coordinator.total_steps = step

    def time_limits(self) -> tuple[TimeLimit, ...]:
        """Returns when the job must have ended, on this machine's clock. Only `train.steps: auto` has such limits."""
        return self._link.control().limits

    def after_step(self, step: int, metrics: Mapping[str, float], state: Callable[[], Any]) -> bool:
        """Reports a step, and saves it if due. Returns False if training must stop, after saving what it can."""
        return self.act(self.decide(step, metrics), state)

    def decide(self, step: int, metrics: Mapping[str, float]) -> StepDecision:
        """Reports a step, and agrees with the other ranks on whether to save it and whether to stop."""
        self.reporter.report_step(step, metrics, self.download_cache)
        control, checkpoints = self._control(), self.checkpoints
        if "eval_loss" in metrics:
            checkpoints.record_eval_loss(step, metrics["eval_loss"])
        saver = checkpoints.saver
        best_step = checkpoints.ranking.best_step if self.rank == 0 and self.spec.job.runs_command else None
        return self._coordinator.decide(
            step,
            control,
            interval_s=checkpoints.interval_s(),
            save_s=saver.save_s or 0.0,
            unsaved_s=saver.unsaved_s,
            best_step=best_step or 0,
        )

    def act(self, decision: StepDecision, state: Callable[[], Any]) -> bool:
        """Carries out a decision, and returns whether training goes on."""
        is_fire_drill = decision.step in self.attempt.kill_after_steps
        if decision.save:
            self.checkpoints.save(decision, state, force=is_fire_drill or decision.save in ("best", "last"))
        if is_fire_drill:
            self._wait_for_fire_drill()
        self.stopped = decision.stop
        return decision.stop is None

    def stop_request(self) -> StopReason | None:
        """Returns why this rank has been asked to stop, if it has. Long work between steps may then be given up."""
        return self._control().stop

    def stop_after(self, step: int, state: Callable[[], Any] | None) -> None:
        """Stops at a step that is reported already, as some rank was asked to. With no `state`, nothing is saved."""
        self.stopped = self._coordinator.agree_on_stop(self.stop_request()) or "notice"
        if state and self.stopped != "superseded":
            self.checkpoints.save_now(StepDecision(step, save="before_stop", stop=self.stopped), state)

    def deliver(self, folder: Path) -> None:
        """Uploads the run's result. Only rank 0 calls this."""
        keys = AttemptKeys(self.spec.name, self.attempt.id)
        with self.reporter.alive_while(lambda: True):  # Each request has a time limit, so the upload cannot hang.
            output = put_output(self.retrying_store, keys, folder, self.reporter.warn)
        self.reporter.send(Report(uploaded_bytes=output.bytes if output else 0))

    def close(self, error: BaseException | None = None) -> None:
        """Waits for any save, and reports the outcome. After an error it waits for no other rank, which may be gone."""
        if self._closed:
            return
        try:
            if self._has_begun and error is None:
                self.checkpoints.finish()
            elif self._has_begun and not distributed() and isinstance(error, Exception):
                with suppress(Exception):
                    self.checkpoints.wait_for_save()  # A sound checkpoint may still be in flight.
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            self._closed = True
            ending = Outcome(kind="stopped", stop_reason=self.stopped) if self.stopped else Outcome(kind="succeeded")
            self.reporter.send(Report(rank=self.rank, outcome=outcome_of(error) if error else ending))
            self._restore_signal_handlers()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """Prints and reports any failure, and then ends the process with status 1. The built-in trainer uses this."""
        if error is not None:
            print(
                error if isinstance(error, OrchError) else "".join(traceback.format_exception(error)), file=sys.stderr
            )
        self.close(error)
        if error is not None:
            raise SystemExit(1)

    def _control(self) -> JobControl:
        control = self._link.control()
        return JobControl(stop="notice") if self._got_sigterm and not control.stop else control

    def _wait_for_fire_drill(self) -> None:
        """Tells the worker that every rank's save has ended, and blocks until the worker kills this process."""
        self.checkpoints.wait_for_save()
        self._coordinator.ranks.any()
        if self.rank == 0:
            self.reporter.send(Report(drill=True))
        threading.Event().wait()

    def _on_sigterm(self) -> None:
        self._got_sigterm = True
        self.reporter.send(Report(sigterm=True))
