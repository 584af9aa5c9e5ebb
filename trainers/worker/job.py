"""The job on this node, from its preparation to its end: what it reports, and how it is stopped."""

import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from orchestrator.runs.records.messages import Outcome, StopReason
from orchestrator.system.job_shell import JobShell
from orchestrator.system.threads import start_thread
from trainers.session.failures import outcome_of
from trainers.session.link import LINK_VARIABLE, FileLink, Inbox, JobControl, Report, Tail
from trainers.worker.commands import Command
from trainers.worker.endings import Evidence, judge
from trainers.worker.gpus import Gpus
from trainers.worker.output import Log
from trainers.worker.preparation import Context, Ended, prepare
from trainers.worker.processes import Tree, host_oom_kills
from trainers.worker.progress import Progress
from trainers.worker.ranks import NodeRanks
from trainers.worker.reserve import Reserve
from trainers.worker.script_checkpoints.keeper import Keeper
from trainers.worker.standby import Standby

_LAST_WORDS_S = 3.0  # For the other ranks to report, once one has ended the job.
_SCRIPT_GRACE_S = 120.0  # Between SIGTERM and SIGKILL, for a script that saves by itself.


class NodeJob:
    """Only the worker's main thread calls it, and no call but `end` waits for the store."""

    def __init__(self, context: Context, progress: Progress, log: Log) -> None:
        self._context, self._progress, self._log = context, progress, log
        self._link = FileLink(context.scratch.link)
        self._inbox, self._lines = Inbox(self._link), Tail(context.scratch.metrics_file)
        self._own_command = context.spec.job.runs_command
        self.keeper = Keeper(context, progress) if self._own_command else None
        self._reserve = Reserve(context.scratch.root, progress, for_script=self._own_command)
        self.ranks = NodeRanks()
        self.standby = Standby(context, progress)
        self.job_control = self._ordered = JobControl()
        self.unsaved: Outcome | None = None  # Why its last step has no checkpoint.
        self.started = False  # The job's own command, past any set-up.
        self.sigterm_reported = self.signalled = self._drill_reported = False
        self._tree: Tree | None = None
        self._starting = threading.Lock()
        self._over = False
        self._not_started: Outcome | None = None
        self._kill_at = math.inf
        self._oom_kills = host_oom_kills()
        self._job_shell = JobShell(context.attempt.machine)
        self._job_shell.lead_to(os.environ, context.scratch.root)

    @property
    def saving(self) -> bool:
        return self._progress.saving or bool(self.keeper and self.keeper.saving)

    @property
    def own_saves(self) -> Keeper | None:
        """Once a script has started, unless it has opened a session, through which it then saves."""
        return self.keeper if self.started and not self.ranks.joined else None

    @property
    def in_shutdown(self) -> bool:
        return bool(self._tree and self._tree.all_got_sigterm)

    def start(self, gpus: Gpus | None) -> None:
        start_thread(self._prepare, gpus)

    def processes(self) -> list[psutil.Process]:
        return self._tree.members() if self._tree else []

    def stop(self, reason: StopReason, gone_at: float | None = None) -> None:
        """The first reason stands, and the earliest end."""
        gone_at = min(filter(None, (gone_at, self.job_control.gone_at)), default=None)
        job_control = self.job_control.replace(stop=self.job_control.stop or reason, gone_at=gone_at)
        if job_control != self.job_control:
            if not self.job_control.stop:
                self._log.say(f"Stopping ({reason}).")
                self._reserve.release_for_save()
            self.job_control = job_control
        if job_control != self._ordered:
            try:
                self._link.order(job_control)
                self._ordered = job_control
            except OSError as error:
                self._progress.warn(f"The job cannot be told to stop yet: {error.strerror}.")

    def save_every(self, seconds: float | None) -> None:
        """A script that saves by itself does not hear this."""
        self.job_control = self.job_control.replace(save_every_s=seconds)
        if self.job_control != self._ordered:
            with suppress(OSError):  # The next look tries again.
                self._link.order(self.job_control)
                self._ordered = self.job_control

    def poll(self) -> Outcome | None:
        """The outcome, once there is no reason to let the job's processes live any longer."""
        exit_code = self._tree.exit_code() if self._tree and self.started else None
        if self.in_shutdown and not self.job_control.stop:
            return None  # The worker must hear of it first, or a script that saved and exited would count as finished.
        self.ranks.look()
        self.read_reports()
        if self.own_saves and exit_code is None:
            self.own_saves.look(self.processes)
        if self._not_started:  # A shutdown also ends the programs that check the host, which is no fault of the host.
            is_notice = self.job_control.stop == "notice"
            return Outcome(kind="stopped", stop_reason="notice") if is_notice else self._not_started
        if self.job_control.stop:
            self._press_stop()
        self._follow_ranks()
        if exit_code is None and time.time() < self._kill_at:
            return None
        self.kill()
        evidence = Evidence(
            exit_code,
            reported=self.ranks.outcomes,
            vanished=self.ranks.vanished,
            output=self._log.tail(),
            oom_killed=host_oom_kills() > self._oom_kills,
            stop=self.job_control.stop,
            signalled=self.signalled,
            own_command=self._own_command,
        )
        # SIGTERM may have reached the job a moment before it reached the worker.
        return judge(replace(evidence, stop=evidence.stop or "notice") if exit_code == 143 else evidence)

    def drill_is_due(self) -> bool:
        if not self.own_saves:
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
            self._over = True
        if self._tree:
            self._tree.kill()
        self._reserve.release_all()
        self.read_reports()

    def commit_own_saves(self, *, alive: bool = False, patient: bool = True) -> None:
        """What a script finished last. With `alive` it is frozen rather than gone, and its open files tell more."""
        if (keeper := self.own_saves) and self._tree:
            frozen = self.processes() if alive else None
            keeper.finish(frozen, clean_exit=self._tree.exit_code() == 0, patient=patient)

    def read_reports(self) -> None:
        for report in self._inbox.reports():
            self._take(report)
        for line in self._lines.lines():
            self._progress.take_line(line)

    def _take(self, report: Report) -> None:
        self.ranks.take(report)
        if report.begun:
            self._progress.set(phase="training")
        self._progress.take(report)
        self._drill_reported |= report.drill
        self.unsaved = report.unsaved or self.unsaved
        # When a rank fails, torchrun sends SIGTERM to the rest. That is no notice.
        if report.sigterm:
            self.sigterm_reported |= not (self.ranks.broken or self.ranks.any_dead())

    def _follow_ranks(self) -> None:
        ranks = self.ranks
        if ranks.broken and (ranks.in_all > 1 or not self._own_command):
            self._kill_by(time.time() + _LAST_WORDS_S)  # The rest would wait for it in a collective.
        if ranks.joined and not ranks.open:
            if not self._own_command and ranks.joined == self._context.attempt.ranks:
                self._kill_by(0.0)  # Python takes seconds to exit with torch loaded.
            elif any(outcome.kind == "stopped" for outcome in ranks.outcomes):
                self._kill_by(time.time() + _LAST_WORDS_S)

    def _press_stop(self) -> None:
        heartbeat, now = self._progress.heartbeat, time.time()
        if self.job_control.stop == "superseded":
            self._kill_by(now + _SCRIPT_GRACE_S + 3 * (heartbeat.save_s or 0) if self.saving else now)
        elif self.ranks.open:
            if not self.ranks.training:
                self._kill_by(now)  # There is nothing to save yet.
        elif not (self._tree and self.started and self._own_command):
            if not self.ranks.joined:
                self._kill_by(now)
        elif not any(outcome.kind == "stopped" for outcome in self.ranks.outcomes):
            if not self.signalled:
                self.signalled = True
                self._tree.terminate()
            left_s = (self.job_control.gone_at or math.inf) - now  # What it saves must still be uploaded.
            self._kill_by(now + min(_SCRIPT_GRACE_S, max(left_s / 2, left_s - 2 * (heartbeat.save_s or math.inf) - 1)))

    def _kill_by(self, at: float) -> None:
        self._kill_at = min(self._kill_at, at)

    def _prepare(self, gpus: Gpus | None) -> None:
        try:
            command = prepare(self._context, self._progress, gpus, self._set_up)
            if self.keeper:
                if not self.standby.turn.is_set():  # A script reads its checkpoint as it starts.
                    self._progress.set(phase="restoring")
                    self.standby.turn.wait()
                self.keeper.restore()
                self._progress.set(phase="training", training_since=time.time())
            self._spawn(command)
            self.started = True
        except Ended as ended:
            self._not_started = ended.outcome
        except Exception as error:
            self._not_started = outcome_of(error)

    def _set_up(self, name: str, command: Command) -> None:
        self._log.say(f"Running the recipe's {name}.")
        tree = self._spawn(command)
        while (exit_code := tree.exit_code()) is None:
            time.sleep(0.1)
        tree.kill()
        if exit_code:
            outcome = judge(Evidence(exit_code, output=self._log.tail(), own_command=True, stop=self.job_control.stop))
            raise Ended(outcome.replace(message=f"The recipe's {name} failed. {outcome.message}"))
        self._log.forget_tail()

    def _spawn(self, command: Command) -> Tree:
        with self._starting:
            if self._over:
                raise Ended(Outcome(kind="stopped", stop_reason=self.job_control.stop))
            # A script that is started by hand must not report, or save, as this attempt.
            self._job_shell.lead_to({name: v for name, v in command.env.items() if name != LINK_VARIABLE}, command.cwd)
            self._tree = Tree(command.argv, command.env, command.cwd, self._log.write)
            return self._tree
