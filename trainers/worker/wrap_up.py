"""Wraps up after a job has ended: stores its last save and its output, evaluates, and obeys --keep-failed."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress

from orchestrator.checkpoints.outputs import put_output
from orchestrator.evaluation.records import REQUEST_FILE
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import Outcome
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system.threads import in_background
from trainers.session.failures import outcome_of
from trainers.worker import commands, weights_cache
from trainers.worker.allowance import Allowance
from trainers.worker.job import NodeJob
from trainers.worker.job_log import JobLog
from trainers.worker.preparation import WorkerContext
from trainers.worker.processes import ProcessTree
from trainers.worker.progress import Progress

_SAVE_POLL_S = 0.1

# The tries of all attempts count, since the evaluation may be what takes their machines down.
_MAX_EVALUATION_TRIES = 2
_EVALUATION_POLL_S = 0.2
_KEEP_FAILED_POLL_S = 0.5


class ResultUploader:
    """Stores an ended job's last save and its output, so that neither is held up or lost by the other's failure.

    Call `begin_last_save`, `deliver` and `end_last_save` in that order, on one thread. Another thread may read
    `outcome` at any time.
    """

    def __init__(self, context: WorkerContext, job: NodeJob, progress: Progress, job_outcome: Outcome) -> None:
        self._context, self._job, self._progress, self._job_outcome = context, job, progress, job_outcome
        self._delivered = self._done = False
        self._failure: Outcome | None = None

    @property
    def outcome(self) -> Outcome:
        """Returns the attempt's outcome, given what has been stored so far.

        A job that succeeded keeps that outcome if its output is stored, or if it has none and its last save is stored.
        """
        if self._job_outcome.kind != "succeeded" or self._delivered:
            return self._job_outcome
        unfinished = None if self._done else Outcome(kind="stopped", stop_reason="budget")
        return self._failure or unfinished or self._job_outcome

    def begin_last_save(self) -> None:
        """Commits the last save before the output.

        If a try fails, this returns and the retries go on in the background.
        """
        self._last_save = in_background(self._job.commit_last_script_save)
        while wait([self._last_save], _SAVE_POLL_S).not_done and not (
            self._job.script_checkpointer and self._job.script_checkpointer.failing
        ):
            pass

    def deliver(self) -> None:
        context, progress = self._context, self._progress
        # Only node 0 delivers, and the built-in trainer has delivered its result itself.
        if context.nodes.rank or not context.spec.job.runs_command:
            self._delivered = True
            if context.capabilities.remote and not context.nodes.rank:
                with suppress(OrchError):  # Deleting the run also removes the cached weights.
                    weights_cache.delete_weights(context.store, context.spec.name)
            return
        try:
            progress.set(phase="exporting")
            output = put_output(context.retrying_store(progress), context.keys, context.scratch.output, progress.warn)
        except Exception as error:
            self._fail("The output was not stored.", error)
        else:
            progress.add(uploaded_bytes=output.bytes if output else 0)
            self._delivered = bool(output and output.files)

    def end_last_save(self) -> None:
        if error := self._last_save.exception():
            self._fail("The last save was not committed.", error)
        self._failure, self._done = self._failure or self._job.last_save_failure, True

    def _fail(self, summary: str, error: BaseException) -> None:
        self._failure = self._failure or outcome_of(error)
        self._progress.warn(f"{summary} {error}")


def run_evaluation(context: WorkerContext, log: JobLog, step: int, is_stopped: Callable[[], bool]) -> str | None:
    """Evaluates the stored result of `step`. Returns None once the answers are stored, or else what went wrong.

    The evaluation runs in a process of its own, so that no failure in it can fail the run.
    """
    spec, scratch, tries_prefix = context.spec, context.scratch, f"{RunKeys(context.spec.name).evaluations}begun/"
    if context.nodes.count > 1:
        return "it would keep the other nodes waiting"
    if len(context.store.list(f"{tries_prefix}{step}/")) >= _MAX_EVALUATION_TRIES:
        return f"it was begun on {_MAX_EVALUATION_TRIES} machines that were then lost"
    context.store.put(f"{tries_prefix}{step}/{context.attempt.id}", b"")
    options = {"store": context.store.url, "run": spec.name, "step": step, "scratch": scratch.root}
    options |= {"order": scratch / "uploads" / "eval" / REQUEST_FILE, "result": scratch / "export"}
    command = commands.evaluator_command(spec, context.attempt, context.nodes, scratch, options)
    log.forget_tail()
    tree = ProcessTree(command.argv, command.env, command.cwd, log.write)
    try:
        seen_bytes, changed_at = log.bytes_seen, time.monotonic()
        while (code := tree.exit_code()) is None:
            if log.bytes_seen != seen_bytes:
                seen_bytes, changed_at = log.bytes_seen, time.monotonic()
            if is_stopped():
                return "the machine had to stop"
            if time.monotonic() - changed_at > spec.recipe.limits.stall_minutes * 60:
                return "it printed nothing for limits.stall_minutes"
            time.sleep(_EVALUATION_POLL_S)
    finally:
        tree.kill()
    return (log.tail().strip().rpartition("\n")[2] or f"it ended with status {code}") if code else None


class KeepFailed:
    """Keeps a failed worker alive for `--keep-failed`, and with it its machine, its folder and its environment."""

    def __init__(self, spec: RunSpec, outcome: Outcome, allowance: Allowance | None) -> None:
        self.until: float | None = None
        # After running out of memory, the same machine gets the next attempt, so the worker must leave.
        if spec.keep_failed_s and outcome.kind not in ("succeeded", "stopped", "out_of_memory"):
            self.until = min(time.time() + spec.keep_failed_s, allowance.kill_at if allowance else float("inf"))

    def wait(self, should_exit: Callable[[], bool]) -> None:
        while self.until and time.time() < self.until and not should_exit():
            time.sleep(_KEEP_FAILED_POLL_S)
