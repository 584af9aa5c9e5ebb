"""Store what an ended job has left: its last save and its output. Neither waits for the other, or falls with it."""

from concurrent.futures import wait
from contextlib import suppress

from orchestrator.checkpoints.outputs import put_output
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.messages import Outcome
from orchestrator.system.threads import in_background
from trainers.session.failures import outcome_of
from trainers.worker import kept_weights
from trainers.worker.job import NodeJob
from trainers.worker.preparation import Context
from trainers.worker.progress import Progress

_LOOK_S = 0.1


class Results:
    """Call the steps in order, on one thread. Another may ask for `outcome` at any time."""

    def __init__(self, context: Context, job: NodeJob, progress: Progress, ended: Outcome) -> None:
        self._context, self._job, self._progress, self._ended = context, job, progress, ended
        self._delivered = self._done = False
        self._failure: Outcome | None = None

    @property
    def outcome(self) -> Outcome:
        """A job that succeeded still has if its output is stored, or else if it had none and its last save is."""
        if self._ended.kind != "succeeded" or self._delivered:
            return self._ended
        unfinished = None if self._done else Outcome(kind="stopped", stop_reason="budget")
        return self._failure or unfinished or self._ended

    def begin_last_save(self) -> None:
        """It goes first, unless it fails. Then it keeps trying beside the output."""
        self._saving = in_background(self._job.commit_own_saves)
        while wait([self._saving], _LOOK_S).not_done and not (self._job.keeper and self._job.keeper.failing):
            pass

    def deliver(self) -> None:
        context, progress = self._context, self._progress
        if context.nodes.rank or not context.spec.job.runs_command:  # The built-in trainer has delivered by itself.
            self._delivered = True
            if context.capabilities.remote and not context.nodes.rank:
                with suppress(OrchError):  # Deleting the run removes them too.
                    kept_weights.discard(context.store, context.spec.name)
            return
        try:
            progress.set(phase="exporting")
            delivery = put_output(context.retrying_store(progress), context.keys, context.scratch.output, progress.warn)
        except Exception as error:
            self._fail("The output was not stored.", error)
        else:
            progress.add(uploaded_bytes=delivery.bytes if delivery else 0)
            self._delivered = bool(delivery and delivery.files)

    def end_last_save(self) -> None:
        if error := self._saving.exception():
            self._fail("The last save was not committed.", error)
        self._failure, self._done = self._failure or self._job.unsaved, True

    def _fail(self, what: str, error: BaseException) -> None:
        self._failure = self._failure or outcome_of(error)
        self._progress.warn(f"{what} {error}")
