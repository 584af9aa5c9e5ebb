"""Runs one attempt on one node: starts the job, obeys the control record and the allowance, and stores the outcome."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.messages.errors import OrchError
from orchestrator.recipe.secrets import redactor_for
from orchestrator.runs.records.cooldown import TimeLimit
from orchestrator.runs.records.messages import Heartbeat, Outcome, WorkerControl
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.retrying import with_retries
from orchestrator.system.threads import start_thread
from trainers.session.failures import outcome_of
from trainers.session.link import rewrite_file
from trainers.trackers.feed import Trackers
from trainers.worker import preemption, store_keys
from trainers.worker.allowance import Allowance, compute_allowance, limits_for_job, stop_lead_s
from trainers.worker.channel import StoreChannel
from trainers.worker.gpus import Gpus, IdleGpuDetector, find_gpus
from trainers.worker.job import NodeJob
from trainers.worker.job_log import JobLog
from trainers.worker.nodes import (
    gather_outcome,
    merge_heartbeats,
    outcome_from_peers,
    peer_activity,
    peer_notice_at,
    peer_stop_reason,
)
from trainers.worker.preemption import can_keep_training
from trainers.worker.preparation import WorkerContext
from trainers.worker.progress import Progress
from trainers.worker.stall import StallDetector
from trainers.worker.wrap_up import KeepFailed, ResultUploader, run_evaluation

_TICK_S = 0.05
_POLL_S = 1.0  # The worker samples the GPUs and updates the watchdog's file at this interval.
_TRACKERS_WAIT_S = 300.0


class Worker:
    def __init__(self, context: WorkerContext, heartbeat_store: Store) -> None:
        """`heartbeat_store` is the run's store with a short retry timeout, so that an outage is noticed quickly."""
        self._context, recipe = context, context.spec.recipe
        self._channel = StoreChannel(heartbeat_store, context.keys, context.nodes, context.attempt.heartbeat_s)
        self._redact = redactor_for(recipe)
        self._log = JobLog(self._redact, self._write_log_line)
        self._progress = Progress(self._write_metrics_row, self._log.write_message)
        self._channel.allocated_at = self._progress.heartbeat.set_up_began_at
        self._trackers = Trackers(context.store, context.spec, context.scratch.root, self._progress.warn)
        self._job = NodeJob(context, self._progress, self._log)
        self._stall = StallDetector(recipe, self._job, self._progress, self._log)
        self._gone_at: float | None = None  # After a notice, the provider takes the machine at this time.
        self._was_terminated = False
        self._noticed_at = math.inf
        self._channel.holds_logs, self._channel.leaves_time_to_save = context.attempt.standby, self._leaves_time_to_save
        self._sigterm_grace_s = 0.0
        self._time_limit_at = preemption.time_limit_at()
        self._has_reached_time_limit = False

    def run(self) -> bool:
        """Runs the attempt to its end, and returns whether the outcome was stored."""
        # A shutdown sends SIGHUP with its SIGTERM. Every process that the worker starts inherits this setting.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._channel.start(self._heartbeat, self._progress.heartbeat_due, self._log.write_message)
        try:
            outcome = self._run_job()
            self._job.kill()
            outcome = self._wrap_up(outcome)
        except Exception as error:
            self._job.kill()
            self._run_within_allowance(self._commit_after_crash)
            outcome = outcome_of(error)
        keep_failed = KeepFailed(self._context.spec, outcome, self._allowance())
        # The folder is released first, since the machine may get its next job as soon as the outcome is known.
        if keep_failed.until is None:
            self._context.scratch.release_checkpoints()
        self._progress.set(stays_until=keep_failed.until)
        if stored := self._store_outcome(outcome):
            keep_failed.wait(lambda: self._was_terminated)
        self._context.scratch.release_checkpoints()
        return stored

    def _run_job(self) -> Outcome:
        context = self._context
        self._sigterm_grace_s = preemption.sigterm_grace_s(context.attempt.candidate.offer.provider)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._on_sigterm())
        with suppress(OrchError):
            self._channel.poll_once()
        start_thread(self._update_watchdog)
        offer = context.attempt.candidate.offer
        if url := preemption.metadata_url(offer):
            callbacks = self._on_notice, self._progress.warn, self._mark_at_risk
            start_thread(preemption.watch_for_notice, offer.provider, url, self._channel.closed, *callbacks)
        if gpus := find_gpus():
            start_thread(self._sample_gpus, gpus)
        self._apply_controls()
        if not self._job.job_control.stop:
            self._job.start(gpus)
        while True:
            outcome = (
                self._apply_controls()
                or self._job.poll()
                or self._job.standby.poll()
                or self._check_for_hang_or_lost_node()
            )
            if self._job.drill_is_due():
                self._run_fire_drill()
            if outcome:
                return outcome
            time.sleep(_TICK_S)

    def _apply_controls(self) -> Outcome | None:
        """Passes notices, stop requests and deadlines on to the job. Returns an outcome if the allowance is used up."""
        job, channel = self._job, self._channel
        channel.holds_logs = not job.standby.promoted.is_set()
        if job.sigterm_reported or job.in_shutdown:
            self._on_sigterm()
        self._check_time_limit()
        if gone_at := min(filter(None, (self._gone_at, peer_notice_at(channel.peers))), default=None):
            self._handle_notice(gone_at)
        else:
            job.save_every(channel.control.save_every_s)
        if channel.control.limits:
            job.end_by(self._time_limits())
        if reason := channel.control.stop or peer_stop_reason(channel.peers):
            job.stop(reason)
        if channel.superseded:
            job.stop("superseded")
        if not job.job_control.stop and self._key_expires_soon():
            self._progress.warn(store_keys.NOT_RENEWED_WARNING)
            job.stop("move")
        if (deadlines := self._allowance()) and time.time() >= deadlines.stop_at:
            job.stop("budget", deadlines.kill_at)
            if time.time() >= deadlines.kill_at:
                return Outcome(kind="stopped", stop_reason=job.job_control.stop)
        return None

    def _check_time_limit(self) -> None:
        """Takes the end of a cluster's allocation for a notice, once the job must stop in order to save by then."""
        if not self._time_limit_at or self._has_reached_time_limit:
            return
        length_s = self._time_limit_at - self._channel.allocated_at
        lead_s = preemption.time_limit_lead_s(self._context.attempt.candidate, self._node_0_heartbeat(), length_s)
        if time.time() >= self._time_limit_at - lead_s:
            self._has_reached_time_limit = True
            self._on_notice(self._time_limit_at)

    def _time_limits(self) -> tuple[TimeLimit, ...]:
        """Returns the job's limits on this machine's clock. They leave time for the `eval` section, which follows."""
        candidate, ahead_s, allowance = self._context.attempt.candidate, self._channel.store_ahead_s, self._allowance()
        stop_at = allowance.stop_at + ahead_s if allowance else math.inf
        lead_s = stop_lead_s(candidate, self._node_0_heartbeat())
        limits = limits_for_job(self._channel.control.limits, stop_at, lead_s, time.time() + ahead_s)
        # The times are rounded, since each change is written to the job's control file.
        sooner_s = ahead_s + candidate.evaluation_hours * 3600
        return tuple(limit.replace(ends_at=math.floor(limit.ends_at - sooner_s)) for limit in limits)

    def _handle_notice(self, gone_at: float) -> None:
        """Has the job save at once, since the machine may go early.

        The job then trains on for as long as time allows.
        """
        context, job, now = self._context, self._job, time.time()
        self._mark_at_risk()
        self._progress.set(notice_at=gone_at)
        self._channel.polls_fast, self._noticed_at = True, min(self._noticed_at, now)
        has_time = can_keep_training(
            context.spec.recipe, context.attempt.candidate, self._node_0_heartbeat(), gone_at - now
        )
        if has_time and not (self._was_terminated or self._has_reached_time_limit or job.job_control.stop):
            # With this interval a save is due only if the last one came before the notice.
            job.save_every(math.ceil(now - self._noticed_at) + 1)
        else:
            job.stop("notice", gone_at)

    def _check_for_hang_or_lost_node(self) -> Outcome | None:
        channel, context = self._channel, self._context
        waits_for_store = 0 < channel.outage_s < context.retry_timeout_s or self._is_ready_standby()
        self._stall.clock.limit_s = 60 * (channel.control.stall_minutes or context.spec.recipe.limits.stall_minutes)
        hung = self._stall.poll(peer_progress=peer_activity(channel.peers), waits_for_store=waits_for_store)
        if hung and context.nodes.rank == 0:
            self._job.ranks.show_stacks()
            return hung
        step_s = self._progress.heartbeat.step_s
        return outcome_from_peers(channel.peers, context.attempt.heartbeat_s, self._stall.clock.no_progress_s, step_s)

    def _is_ready_standby(self) -> bool:
        """Returns whether this is a standby that only waits for promotion. Only node 0 knows that the job is ready."""
        return not self._job.standby.promoted.is_set() and self._node_0_heartbeat().ready_at is not None

    def _wrap_up(self, outcome: Outcome) -> Outcome:
        """Commits and delivers what the job left, for as long as the allowance lasts, and returns the final outcome."""
        context, results = self._context, ResultUploader(self._context, self._job, self._progress, outcome)

        def finish() -> None:
            results.begin_last_save()
            if outcome.kind == "succeeded":
                if self._job.drill_is_due():  # The script passed the drill's step and ended between two polls.
                    self._run_fire_drill()
                results.deliver()
            results.end_last_save()
            if outcome.kind == "succeeded" and "eval" in context.spec.uploads and not context.nodes.rank:
                self._evaluate()

        in_time = outcome.stop_reason == "superseded" or self._run_within_allowance(finish)
        if not in_time and outcome.kind == "succeeded":
            return results.outcome
        self._warn_of_nothing_saved()
        result = results.outcome
        if context.nodes.rank == 0:
            result = gather_outcome(result, self._channel.peers, context.attempt.heartbeat_s)
        # The next attempt sends the trackers whatever they lack.
        has_successor = outcome.stop_reason in ("superseded", "notice", "move")
        if self._job.standby.promoted.is_set() and not has_successor:
            self._run_within_allowance(partial(self._trackers.close, _TRACKERS_WAIT_S))
        return result

    def _evaluate(self) -> None:
        def is_stopped() -> bool:
            self._check_time_limit()
            control = self._channel.control
            told_to_stop = self._gone_at or control.stop or self._channel.superseded
            return bool(told_to_stop) or not self._leaves_time_to_save(control) or self._key_expires_soon()

        self._progress.set(phase="evaluating")
        try:
            step = self._progress.heartbeat.result_step or self._progress.heartbeat.step
            problem = run_evaluation(self._context, self._log, step, is_stopped)
        except (OrchError, OSError) as error:
            problem = str(error)
        if problem:
            run = self._context.spec.name
            self._progress.warn(
                f"The model is stored, but not evaluated: {problem.rstrip('.')}. Try `orch eval {run}`."
            )

    def _commit_after_crash(self) -> None:
        """Tries once more to commit the script's last finished save, after an error in the worker itself."""
        with suppress(OrchError):
            if not self._channel.superseded:
                self._job.commit_last_script_save(retrying=False)

    def _run_within_allowance(self, task: Callable[[], None]) -> bool:
        """Runs a task on another thread. Returns False if the allowance ends before the task does."""
        thread = start_thread(task)
        while True:
            thread.join(_POLL_S / 4)
            if not thread.is_alive():
                return True
            # Each of the task's requests has a time limit, so the task is not hanging.
            self._progress.add(activity=1)
            if (deadlines := self._allowance()) and time.time() >= deadlines.kill_at:
                return False

    def _warn_of_nothing_saved(self) -> None:
        if (checkpointer := self._job.active_script_checkpointer) and self._context.nodes.rank == 0:
            checkpointer.warn_if_nothing_saved()

    def _store_outcome(self, outcome: Outcome) -> bool:
        """Stores the logs and metrics, and then the outcome, at which the supervisor deletes the machine."""
        if outcome.stop_reason == "notice" and self._has_reached_time_limit:
            outcome = outcome.replace(message="Its allocation reached its time limit.")
        outcome = outcome.replace(message=self._redact(outcome.message))
        reason = f" ({outcome.stop_reason})" if outcome.stop_reason else ""
        self._log.write_message(f"Ended: {outcome.kind}{reason}. {outcome.message.partition(chr(10))[0]}".strip())
        deadline = time.monotonic() + max(self._context.retry_timeout_s, 600)
        while time.monotonic() < deadline:
            with suppress(StoreError):
                self._channel.flush()
            try:
                self._channel.write_final_heartbeat(self._heartbeat().replace(outcome=outcome))
                with suppress(StoreError):
                    self._channel.flush()  # The store may have come back since the first flush.
                return True
            except StoreError as error:
                failure = error
                time.sleep(_POLL_S)
        print(self._redact(f"The outcome ({outcome.kind}) could not be stored. {failure}"), file=sys.stderr)
        return False

    def _run_fire_drill(self) -> None:
        """Dies as a preempted machine does, but only after the store knows how far the job came."""
        self._job.freeze()
        self._job.read_reports()
        with suppress(OrchError):
            self._job.commit_last_script_save(alive=True)
        self._warn_of_nothing_saved()
        self._log.write_message(f"Fire drill: SIGKILL after step {self._progress.heartbeat.step}.")
        self._job.kill()
        with_retries(self._channel.flush, self._context.retry_timeout_s)
        with_retries(lambda: self._channel.write_final_heartbeat(self._heartbeat()), self._context.retry_timeout_s)
        os.kill(os.getpid(), signal.SIGKILL)

    def _heartbeat(self) -> Heartbeat:
        heartbeat, channel = self._progress.heartbeat, self._channel
        uploaded_bytes = heartbeat.uploaded_bytes + channel.logs.uploaded_bytes + channel.metrics.uploaded_bytes
        heartbeat = heartbeat.replace(uploaded_bytes=uploaded_bytes)
        heartbeat = heartbeat if self._context.nodes.rank else merge_heartbeats(heartbeat, channel.peers)
        return heartbeat.replace(warnings=tuple(map(self._redact, heartbeat.warnings)))

    def _node_0_heartbeat(self) -> Heartbeat:
        """Returns the heartbeat of node 0, which times the steps and saves, and counts the transfers of all nodes."""
        return (self._channel.peers[0].heartbeat if self._context.nodes.rank else None) or self._heartbeat()

    def _allowance(self, control: WorkerControl | None = None) -> Allowance | None:
        expires_at = (control or self._channel.control).expires_at
        if expires_at is None:
            return None
        candidate, heartbeat = self._context.attempt.candidate, self._node_0_heartbeat()
        return compute_allowance(
            expires_at - self._channel.store_ahead_s, candidate, heartbeat, saving=self._job.saving
        )

    def _leaves_time_to_save(self, control: WorkerControl) -> bool:
        return (deadlines := self._allowance(control)) is None or time.time() < deadlines.stop_at

    def _key_expires_soon(self) -> bool:
        save_lead_s = stop_lead_s(self._context.attempt.candidate, self._node_0_heartbeat())
        return store_keys.expires_soon(time.time() + self._channel.store_ahead_s, save_lead_s)

    def _on_sigterm(self) -> None:
        # The guard forwards the worker's own SIGTERM back to the worker.
        is_echo = self._job.signalled and not self._job.in_shutdown
        if not (self._was_terminated or is_echo):
            self._was_terminated = True
            self._on_notice(time.time() + self._sigterm_grace_s)

    def _on_notice(self, gone_at: float) -> None:
        self._gone_at = min(gone_at, self._gone_at or gone_at)

    def _mark_at_risk(self) -> None:
        if self._progress.heartbeat.at_risk_since is None:
            self._progress.set(at_risk_since=time.time())
            self._progress.heartbeat_due.set()

    def _write_log_line(self, line: bytes) -> bool:
        # The line is also printed, for anyone who logs in to the machine.
        if self._context.capabilities.remote:
            with suppress(OSError):
                os.write(1, line)
        return self._channel.logs.append(line)

    def _write_metrics_row(self, step: int, at: float, values: Mapping[str, float]) -> None:
        if self._context.nodes.rank == 0:
            self._channel.metrics.add(step, at, values)
            self._trackers.add(step, at, values)

    def _update_watchdog(self) -> None:
        """Keeps writing the allowance's end to the watchdog's file, and shows the watchdog that the worker is alive.

        The heartbeat confirms a cut of the allowance only once the watchdog's file has the new end.
        """
        file, written_ends_at = os.environ.get("ORCH_WATCHDOG_FILE"), None
        while True:
            control = self._channel.control
            with suppress(OSError):
                deadlines = self._allowance(control)
                if (
                    file
                    and deadlines
                    and (ends_at := int(deadlines.ends_at + self._channel.store_ahead_s)) != written_ends_at
                ):
                    rewrite_file(Path(file), f"{ends_at}\n")
                    written_ends_at = ends_at
                if control.cuts != self._progress.heartbeat.cuts:
                    self._progress.set(cuts=control.cuts)
                    self._progress.heartbeat_due.set()
            with suppress(OSError):
                if file:
                    Path(f"{file}.alive").touch()
            time.sleep(min(_POLL_S, self._context.attempt.heartbeat_s))

    def _sample_gpus(self, gpus: Gpus) -> None:
        idle, in_use = IdleGpuDetector(), self._context.attempt.candidate.offer.gpu_count or self._context.attempt.ranks
        while not self._channel.closed.wait(_POLL_S - time.time() % _POLL_S):
            # A standby's idle GPUs would lower the run's averages.
            samples = gpus.sample() if self._job.standby.promoted.is_set() else []
            for index, sample in enumerate(samples):
                self._channel.metrics.add_gpu(time.time(), index, sample)
            if self._progress.heartbeat.phase == "training" and (warning := idle.add(samples, in_use)):
                self._progress.warn(warning, "idle")
