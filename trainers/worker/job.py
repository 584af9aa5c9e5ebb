"""Runs the job on this node, from its preparation to its end: reads its reports, and stops it when asked."""

import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from orchestrator.runs.records.cooldown import TimeLimit
from orchestrator.runs.records.messages import Outcome, StopReason
from orchestrator.system.job_shell import JobShell
from orchestrator.system.threads import start_thread
from trainers.session.failures import outcome_of
from trainers.session.link import LINK_VARIABLE, FileLink, FileTail, Inbox, JobControl, Report
from trainers.worker.commands import Command
from trainers.worker.endings import JobEnding, determine_outcome
from trainers.worker.gpus import Gpus
from trainers.worker.job_log import JobLog
from trainers.worker.preparation import EndedBeforeStart, Standby, WorkerContext, prepare
from trainers.worker.processes import NodeRanks, ProcessTree, host_oom_kills
from trainers.worker.progress import Progress
from trainers.worker.scratch import DiskReserve
from trainers.worker.script_checkpoints.checkpointer import ScriptCheckpointer

_FINAL_REPORTS_S = 3.0  # Once one rank has ended the job, the other ranks get this long to report.
_SCRIPT_GRACE_S = 120.0  # A script that saves by itself gets at most this long between SIGTERM and SIGKILL.
_OWN_COMMAND_GRACE_S = 1.0  # orch's own commands have nothing to save, since they store their work as they go.


class NodeJob:
    """Controls the job's processes on this node.

    Only the worker's main thread calls it while the job runs, and only `commit_last_script_save` waits for the store.
    """

    def __init__(self, context: WorkerContext, progress: Progress, log: JobLog) -> None:
        self._context, self._progress, self._log = context, progress, log
        self._link = FileLink(context.scratch.link)
        self._inbox, self._metrics_tail = Inbox(self._link), FileTail(context.scratch.metrics_file)
        self._runs_command = context.spec.job.runs_command
        self.script_checkpointer = ScriptCheckpointer(context, progress) if self._runs_command else None
        self._disk_reserve = DiskReserve(context.scratch.root, progress, for_script=self._runs_command)
        self.ranks = NodeRanks()
        self.standby = Standby(context, progress)
        self.job_control = self._written_control = JobControl()
        self.last_save_failure: Outcome | None = None  # If the last step has no checkpoint, this says why.
        self.started = False  # Set-up is over, and the job's own command has been started.
        # `sigterm_reported` means that a rank got SIGTERM, and `signalled` that the worker has sent SIGTERM to the job.
        self.sigterm_reported = self.signalled = self._drill_reported = False
        self._tree: ProcessTree | None = None
        self._starting = threading.Lock()
        self._killed = False
        self._start_failure: Outcome | None = None
        self._kill_at = math.inf
        self._oom_kills_before = host_oom_kills()
        self._job_shell = JobShell(context.attempt.machine)
        self._job_shell.set_job(os.environ, context.scratch.root)

    @property
    def saving(self) -> bool:
        return self._progress.saving or bool(self.script_checkpointer and self.script_checkpointer.saving)

    @property
    def active_script_checkpointer(self) -> ScriptCheckpointer | None:
        """Returns the script's checkpointer once the script has started, unless the script saves through a session."""
        return self.script_checkpointer if self.started and not self.ranks.joined_count else None

    @property
    def in_shutdown(self) -> bool:
        """Returns whether the machine is shutting down, which shows in a SIGTERM to every process."""
        return bool(self._tree and self._tree.all_got_sigterm)

    def start(self, gpus: Gpus | None) -> None:
        start_thread(self._prepare_and_start, gpus)

    def processes(self) -> list[psutil.Process]:
        return self._tree.members() if self._tree else []

    def stop(self, reason: StopReason, gone_at: float | None = None) -> None:
        """Tells the job to save and stop. `gone_at` is the time after which it can do nothing more.

        Of several calls, the first reason and the earliest `gone_at` apply.
        """
        gone_at = min(filter(None, (gone_at, self.job_control.gone_at)), default=None)
        job_control = self.job_control.replace(stop=self.job_control.stop or reason, gone_at=gone_at)
        if job_control != self.job_control:
            if not self.job_control.stop:
                self._log.write_message(f"Stopping ({reason}).")
                self._disk_reserve.release_for_save()
            self.job_control = job_control
        if job_control != self._written_control:
            try:
                self._link.write_control(job_control)
                self._written_control = job_control
            except OSError as error:
                self._progress.warn(f"The job cannot be told to stop yet: {error.strerror}.")

    def save_every(self, seconds: float | None) -> None:
        """Asks the job to save at least this often. A script that saves by itself does not get the request."""
        self._update_control(save_every_s=seconds)

    def end_by(self, limits: tuple[TimeLimit, ...]) -> None:
        """Tells a job that chooses its own length when it must have ended."""
        self._update_control(limits=limits)

    def _update_control(self, **changes: object) -> None:
        self.job_control = self.job_control.replace(**changes)
        if self.job_control != self._written_control:
            with suppress(OSError):  # The next call tries again.
                self._link.write_control(self.job_control)
                self._written_control = self.job_control

    def poll(self) -> Outcome | None:
        """Reads the job's reports, and enforces any stop. Returns the outcome once the job has ended or been killed."""
        exit_code = self._tree.exit_code() if self._tree and self.started else None
        if self.in_shutdown and not self.job_control.stop:
            # The worker must notice the shutdown first, or a script that saved and exited would count as finished.
            return None
        self.ranks.poll()
        self.read_reports()
        if self.active_script_checkpointer and exit_code is None:
            self.active_script_checkpointer.poll(self.processes)
        # A shutdown also kills the programs that check the host, which is not the host's fault.
        if self._start_failure:
            is_notice = self.job_control.stop == "notice"
            return Outcome(kind="stopped", stop_reason="notice") if is_notice else self._start_failure
        if self.job_control.stop:
            self._enforce_stop()
        self._kill_if_ranks_ended()
        if exit_code is None and time.time() < self._kill_at:
            return None
        self.kill()
        ending = JobEnding(
            exit_code,
            reported=self.ranks.outcomes,
            vanished=self.ranks.vanished,
            output=self._log.tail(),
            oom_killed=host_oom_kills() > self._oom_kills_before,
            stop=self.job_control.stop,
            signalled=self.signalled,
            runs_command=self._runs_command,
        )
        # Status 143 means SIGTERM, which may have reached the job a moment before it reached the worker.
        return determine_outcome(replace(ending, stop=ending.stop or "notice") if exit_code == 143 else ending)

    def drill_is_due(self) -> bool:
        """Returns whether the job has reached a step after which the fire drill kills it."""
        if not self.active_script_checkpointer:
            return self._drill_reported
        heartbeat = self._progress.heartbeat
        return any(
            (heartbeat.from_step or 0) < step <= heartbeat.step for step in self._context.attempt.kill_after_steps
        )

    def freeze(self) -> None:
        if self._tree:
            self._tree.freeze()

    def kill(self) -> None:
        with self._starting:
            self._killed = True
        if self._tree:
            self._tree.kill()
        self._disk_reserve.release_all()
        self.read_reports()

    def commit_last_script_save(self, *, alive: bool = False, retrying: bool = True) -> None:
        """Commits the last save that a script finished.

        With `alive`, the script is frozen and not dead, so its open files show which saves are unfinished.
        """
        if (checkpointer := self.active_script_checkpointer) and self._tree:
            frozen = self.processes() if alive else None
            checkpointer.finish(frozen, clean_exit=self._tree.exit_code() == 0, retrying=retrying)

    def read_reports(self) -> None:
        for report in self._inbox.reports():
            self._apply_report(report)
        for line in self._metrics_tail.lines():
            self._progress.apply_metrics_line(line)

    def _apply_report(self, report: Report) -> None:
        self.ranks.apply_report(report)
        if report.begun:
            self._progress.set(phase="training")
        self._progress.apply_report(report)
        self._drill_reported |= report.drill
        self.last_save_failure = report.unsaved or self.last_save_failure
        # When a rank fails, torchrun sends SIGTERM to the other ranks. That SIGTERM is not a preemption notice.
        if report.sigterm:
            self.sigterm_reported |= not (self.ranks.any_failed or self.ranks.any_dead())

    def _kill_if_ranks_ended(self) -> None:
        ranks = self.ranks
        if ranks.any_failed and (ranks.world_size > 1 or not self._runs_command):
            # The other ranks would wait for the failed rank in a collective.
            self._kill_by(time.time() + _FINAL_REPORTS_S)
        if ranks.joined_count and not ranks.any_running:
            if not self._runs_command and ranks.joined_count == self._context.attempt.ranks:
                self._kill_by(0.0)  # Python takes seconds to exit with torch loaded.
            elif any(outcome.kind == "stopped" for outcome in ranks.outcomes):
                self._kill_by(time.time() + _FINAL_REPORTS_S)

    def _enforce_stop(self) -> None:
        """Sets when a job that was told to stop is killed, and sends SIGTERM to a script that has no open session."""
        heartbeat, now = self._progress.heartbeat, time.time()
        if self.job_control.stop == "superseded":
            self._kill_by(now + _SCRIPT_GRACE_S + 3 * (heartbeat.save_s or 0) if self.saving else now)
        elif self.ranks.any_running:
            if not self.ranks.training:
                self._kill_by(now)  # There is nothing to save yet.
        elif not (self._tree and self.started and self._runs_command):
            if not self.ranks.joined_count:
                self._kill_by(now)
        elif not any(outcome.kind == "stopped" for outcome in self.ranks.outcomes):
            if not self.signalled:
                self.signalled = True
                self._tree.terminate()
            # Part of this time is kept for uploading what the script saves.
            left_s = (self.job_control.gone_at or math.inf) - now
            grace_s = _SCRIPT_GRACE_S if self._context.spec.job.runs_users_script else _OWN_COMMAND_GRACE_S
            self._kill_by(now + min(grace_s, max(left_s / 2, left_s - 2 * (heartbeat.save_s or math.inf) - 1)))

    def _kill_by(self, at: float) -> None:
        self._kill_at = min(self._kill_at, at)

    def _prepare_and_start(self, gpus: Gpus | None) -> None:
        try:
            command = prepare(self._context, self._progress, gpus, self._run_set_up)
            if self.script_checkpointer:
                # A script reads its checkpoint as it starts, so a standby must not start it before promotion.
                if not self.standby.promoted.is_set():
                    self._progress.set(phase="restoring")
                    self.standby.promoted.wait()
                self.script_checkpointer.restore()
                self._progress.set(phase="training", training_since=time.time())
            self._spawn(command)
            self.started = True
        except EndedBeforeStart as not_started:
            self._start_failure = not_started.outcome
        except Exception as error:
            self._start_failure = outcome_of(error)

    def _run_set_up(self, name: str, command: Command) -> None:
        self._log.write_message(f"Running the recipe's {name}.")
        tree = self._spawn(command)
        while (exit_code := tree.exit_code()) is None:
            time.sleep(0.1)
        tree.kill()
        if exit_code:
            outcome = determine_outcome(
                JobEnding(exit_code, output=self._log.tail(), runs_command=True, stop=self.job_control.stop)
            )
            raise EndedBeforeStart(outcome.replace(message=f"The recipe's {name} failed. {outcome.message}"))
        self._log.forget_tail()

    def _spawn(self, command: Command) -> ProcessTree:
        with self._starting:
            if self._killed:
                raise EndedBeforeStart(Outcome(kind="stopped", stop_reason=self.job_control.stop))
            # A script that is started by hand must not report, or save, as this attempt.
            shell_env = {name: value for name, value in command.env.items() if name != LINK_VARIABLE}
            self._job_shell.set_job(shell_env, command.cwd)
            self._tree = ProcessTree(command.argv, command.env, command.cwd, self._log.write)
            return self._tree
