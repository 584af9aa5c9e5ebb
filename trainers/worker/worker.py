"""One attempt on one node: run the job, obey the orders and the allowance, and store the outcome."""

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
from orchestrator.runs.records.messages import Heartbeat, Outcome, WorkerControl
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.retrying import with_retries
from orchestrator.system.threads import start_thread
from trainers.session.failures import outcome_of
from trainers.session.link import rewrite
from trainers.trackers.feed import Trackers
from trainers.worker import group, preemption, store_keys
from trainers.worker.allowance import Allowance, allowance, lead_s
from trainers.worker.channel import Channel
from trainers.worker.evaluation import evaluation_problem
from trainers.worker.gpus import Gpus, IdleWatch, find_gpus
from trainers.worker.job import NodeJob
from trainers.worker.keep_failed import Lingering
from trainers.worker.output import Log
from trainers.worker.preemption import may_train_on
from trainers.worker.preparation import Context
from trainers.worker.progress import Progress
from trainers.worker.results import Results
from trainers.worker.stall import StallWatch

_TICK_S = 0.05
_LOOK_S = 1.0  # Between looks at the GPUs and the watchdog's file.
_TRACKERS_WAIT_S = 300.0


class Worker:
    def __init__(self, context: Context, impatient_store: Store) -> None:
        self._context, recipe = context, context.spec.recipe
        self._channel = Channel(impatient_store, context.keys, context.nodes, context.attempt.heartbeat_s)
        self._redact = redactor_for(recipe)
        self._log = Log(self._redact, self._keep_line)
        self._progress = Progress(self._keep_row, self._log.say)
        self._trackers = Trackers(context.store, context.spec, context.scratch.root, self._progress.warn)
        self._job = NodeJob(context, self._progress, self._log)
        self._stall = StallWatch(recipe, self._job, self._progress, self._log)
        self._gone_at: float | None = None
        self._was_terminated = False
        self._noticed_at = math.inf
        self._channel.holds_logs, self._channel.leaves_time = context.attempt.standby, self._leaves_time
        self._sigterm_grace_s = 0.0

    def run(self) -> bool:
        """Whether the outcome was stored."""
        # A shutdown sends SIGHUP with its SIGTERM. Every process that this one starts inherits the ignoring.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._channel.start(self._heartbeat, self._progress.news, self._log.say)
        try:
            outcome = self._follow()
            self._job.kill()
            outcome = self._wrap_up(outcome)
        except Exception as error:
            self._job.kill()
            self._within_allowance(self._rescue)
            outcome = outcome_of(error)
        stay = Lingering(self._context.spec, outcome, self._allowance())
        if stay.until is None:  # At once, since the machine may get its next job as soon as the outcome is known.
            self._context.scratch.release_checkpoints()
        self._progress.set(stays_until=stay.until)
        if stored := self._store_outcome(outcome):
            stay.wait(lambda: self._was_terminated)
        self._context.scratch.release_checkpoints()
        return stored

    def _follow(self) -> Outcome:
        context = self._context
        self._sigterm_grace_s = preemption.sigterm_grace_s(context.attempt.candidate.offer.provider)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._terminated())
        with suppress(OrchError):
            self._channel.listen()
        start_thread(self._keep_watchdog)
        offer = context.attempt.candidate.offer
        if url := preemption.metadata_url(offer):
            hear = self._notice, self._progress.warn, self._at_risk
            start_thread(preemption.watch, offer.provider, url, self._channel.closed, *hear)
        if gpus := find_gpus():
            start_thread(self._sample, gpus)
        self._obey()
        if not self._job.job_control.stop:
            self._job.start(gpus)
        while True:
            outcome = self._obey() or self._job.poll() or self._job.standby.look() or self._watch()
            if self._job.drill_is_due():
                self._drill()
            if outcome:
                return outcome
            time.sleep(_TICK_S)

    def _obey(self) -> Outcome | None:
        job, channel = self._job, self._channel
        channel.holds_logs = not job.standby.turn.is_set()
        if job.sigterm_reported or job.in_shutdown:
            self._terminated()
        if gone_at := min(filter(None, (self._gone_at, group.notice_at(channel.peers))), default=None):
            self._depart(gone_at)
        else:
            job.save_every(channel.control.save_every_s)
        if reason := channel.control.stop or group.stop_reason(channel.peers):
            job.stop(reason)
        if channel.superseded:
            job.stop("superseded")
        if not job.job_control.stop and self._key_expires_soon():
            self._progress.warn(store_keys.NOT_RENEWED)
            job.stop("move")
        if (limit := self._allowance()) and time.time() >= limit.stop_at:
            job.stop("budget", limit.kill_at)
            if time.time() >= limit.kill_at:
                return Outcome(kind="stopped", stop_reason=job.job_control.stop)
        return None

    def _depart(self, gone_at: float) -> None:
        """Save at once, since a notice may be cut short. Then train on, if time allows, until told to stop."""
        context, job, now = self._context, self._job, time.time()
        self._at_risk()
        self._progress.set(notice_at=gone_at)
        self._channel.hurried, self._noticed_at = True, min(self._noticed_at, now)
        has_time = may_train_on(context.spec.recipe, context.attempt.candidate, self._first_nodes_beat(), gone_at - now)
        if has_time and not (self._was_terminated or job.job_control.stop):
            job.save_every(math.ceil(now - self._noticed_at) + 1)  # Due only if the last save came before the notice.
        else:
            job.stop("notice", gone_at)

    def _watch(self) -> Outcome | None:
        """Ends a job that hangs, or that has lost a node."""
        channel, context = self._channel, self._context
        waits_for_store = 0 < channel.down_s < context.retry_timeout_s or self._is_spare_at_rest()
        self._stall.clock.limit_s = 60 * (channel.control.stall_minutes or context.spec.recipe.limits.stall_minutes)
        hung = self._stall.look(elsewhere=group.activity(channel.peers), waits_for_store=waits_for_store)
        if hung and context.nodes.rank == 0:
            self._job.ranks.show_stacks()
            return hung
        step_s = self._progress.heartbeat.step_s
        return group.ending(channel.peers, context.attempt.heartbeat_s, self._stall.clock.no_progress_s, step_s)

    def _is_spare_at_rest(self) -> bool:
        """Only node 0 knows that the job is ready."""
        return not self._job.standby.turn.is_set() and self._first_nodes_beat().ready_at is not None

    def _wrap_up(self, outcome: Outcome) -> Outcome:
        """Commit and deliver what the job left, for as long as the allowance lasts."""
        context, results = self._context, Results(self._context, self._job, self._progress, outcome)

        def finish() -> None:
            results.begin_last_save()
            if outcome.kind == "succeeded":
                if self._job.drill_is_due():  # The script was quicker than our looks.
                    self._drill()
                results.deliver()
            results.end_last_save()
            if outcome.kind == "succeeded" and "eval" in context.spec.uploads and not context.nodes.rank:
                self._evaluate()

        in_time = outcome.stop_reason == "superseded" or self._within_allowance(finish)
        if not in_time and outcome.kind == "succeeded":
            return results.outcome
        self._warn_of_nothing_saved()
        result = results.outcome
        if context.nodes.rank == 0:
            result = group.settle(result, self._channel.peers, context.attempt.heartbeat_s)
        has_successor = outcome.stop_reason in ("superseded", "notice", "move")  # It fills in what is missing.
        if self._job.standby.turn.is_set() and not has_successor:
            self._within_allowance(partial(self._trackers.close, _TRACKERS_WAIT_S))
        return result

    def _evaluate(self) -> None:
        def is_stopped() -> bool:
            control = self._channel.control
            is_told = self._gone_at or control.stop or self._channel.superseded
            return bool(is_told) or not self._leaves_time(control) or self._key_expires_soon()

        self._progress.set(phase="evaluating")
        try:
            step = self._progress.heartbeat.result_step or self._progress.heartbeat.step
            problem = evaluation_problem(self._context, self._log, step, is_stopped)
        except (OrchError, OSError) as error:
            problem = str(error)
        if problem:
            run = self._context.spec.name
            self._progress.warn(
                f"The model is stored, but not evaluated: {problem.rstrip('.')}. Try `orch eval {run}`."
            )

    def _rescue(self) -> None:
        """Whatever has broken the worker, the script's last finished save gets one more try."""
        with suppress(OrchError):
            if not self._channel.superseded:
                self._job.commit_own_saves(patient=False)

    def _within_allowance(self, task: Callable[[], None]) -> bool:
        thread = start_thread(task)
        while True:
            thread.join(_LOOK_S / 4)
            if not thread.is_alive():
                return True
            self._progress.add(activity=1)  # Each of its requests has a time limit, so it is not hanging.
            if (limit := self._allowance()) and time.time() >= limit.kill_at:
                return False

    def _warn_of_nothing_saved(self) -> None:
        if (keeper := self._job.own_saves) and self._context.nodes.rank == 0:
            keeper.warn_if_nothing_saved()

    def _store_outcome(self, outcome: Outcome) -> bool:
        """Logs and metrics go first, since the supervisor deletes the machine when it sees the outcome."""
        outcome = outcome.replace(message=self._redact(outcome.message))
        reason = f" ({outcome.stop_reason})" if outcome.stop_reason else ""
        self._log.say(f"Ended: {outcome.kind}{reason}. {outcome.message.partition(chr(10))[0]}".strip())
        deadline = time.monotonic() + max(self._context.retry_timeout_s, 600)
        while time.monotonic() < deadline:
            with suppress(StoreError):
                self._channel.flush()
            try:
                self._channel.write_last(self._heartbeat().replace(outcome=outcome))
                with suppress(StoreError):
                    self._channel.flush()  # The store may have come back between the two.
                return True
            except StoreError as error:
                failure = error
                time.sleep(_LOOK_S)
        print(self._redact(f"The outcome ({outcome.kind}) could not be stored. {failure}"), file=sys.stderr)
        return False

    def _drill(self) -> None:
        """Die as a preempted machine does, but only after the store knows how far the job came."""
        self._job.freeze()
        self._job.read_reports()
        with suppress(OrchError):
            self._job.commit_own_saves(alive=True)
        self._warn_of_nothing_saved()
        self._log.say(f"Fire drill: SIGKILL after step {self._progress.heartbeat.step}.")
        self._job.kill()
        with_retries(self._channel.flush, self._context.retry_timeout_s)
        with_retries(lambda: self._channel.write_last(self._heartbeat()), self._context.retry_timeout_s)
        os.kill(os.getpid(), signal.SIGKILL)

    def _heartbeat(self) -> Heartbeat:
        heartbeat, channel = self._progress.heartbeat, self._channel
        uploaded_bytes = heartbeat.uploaded_bytes + channel.logs.uploaded_bytes + channel.metrics.uploaded_bytes
        heartbeat = heartbeat.replace(uploaded_bytes=uploaded_bytes)
        heartbeat = heartbeat if self._context.nodes.rank else group.merged(heartbeat, channel.peers)
        return heartbeat.replace(warnings=tuple(map(self._redact, heartbeat.warnings)))

    def _first_nodes_beat(self) -> Heartbeat:
        """Node 0 times the steps and saves, and counts the transfers of all."""
        return (self._channel.peers[0].heartbeat if self._context.nodes.rank else None) or self._heartbeat()

    def _allowance(self, control: WorkerControl | None = None) -> Allowance | None:
        expires_at = (control or self._channel.control).expires_at
        if expires_at is None:
            return None
        candidate, heartbeat = self._context.attempt.candidate, self._first_nodes_beat()
        return allowance(expires_at - self._channel.ahead_s, candidate, heartbeat, saving=self._job.saving)

    def _leaves_time(self, control: WorkerControl) -> bool:
        return (limit := self._allowance(control)) is None or time.time() < limit.stop_at

    def _key_expires_soon(self) -> bool:
        save_lead_s = lead_s(self._context.attempt.candidate, self._first_nodes_beat())
        return store_keys.expires_soon(time.time() + self._channel.ahead_s, save_lead_s)

    def _terminated(self) -> None:
        is_echo = self._job.signalled and not self._job.in_shutdown  # The guard passes our own SIGTERM back.
        if not (self._was_terminated or is_echo):
            self._was_terminated = True
            self._notice(time.time() + self._sigterm_grace_s)

    def _notice(self, gone_at: float) -> None:
        self._gone_at = min(gone_at, self._gone_at or gone_at)

    def _at_risk(self) -> None:
        if self._progress.heartbeat.at_risk_since is None:
            self._progress.set(at_risk_since=time.time())
            self._progress.news.set()

    def _keep_line(self, line: bytes) -> bool:
        if self._context.capabilities.remote:  # For someone who logs in to the machine.
            with suppress(OSError):
                os.write(1, line)
        return self._channel.logs.append(line)

    def _keep_row(self, step: int, at: float, values: Mapping[str, float]) -> None:
        if self._context.nodes.rank == 0:
            self._channel.metrics.add(step, at, values)
            self._trackers.add(step, at, values)

    def _keep_watchdog(self) -> None:
        """A cut of the allowance is confirmed only once the watchdog has it."""
        file, written = os.environ.get("ORCH_WATCHDOG_FILE"), None
        while True:
            control = self._channel.control
            with suppress(OSError):
                limit = self._allowance(control)
                if file and limit and (ends_at := int(limit.ends_at + self._channel.ahead_s)) != written:
                    rewrite(Path(file), f"{ends_at}\n")
                    written = ends_at
                if control.cuts != self._progress.heartbeat.cuts:
                    self._progress.set(cuts=control.cuts)
                    self._progress.news.set()
            with suppress(OSError):
                if file:
                    Path(f"{file}.alive").touch()
            time.sleep(min(_LOOK_S, self._context.attempt.heartbeat_s))

    def _sample(self, gpus: Gpus) -> None:
        idle, in_use = IdleWatch(), self._context.attempt.candidate.offer.gpu_count or self._context.attempt.ranks
        while not self._channel.closed.wait(_LOOK_S - time.time() % _LOOK_S):
            samples = gpus.sample() if self._job.standby.turn.is_set() else []  # A spare's would dilute the run's.
            for index, sample in enumerate(samples):
                self._channel.metrics.add_gpu(time.time(), index, sample)
            if self._progress.heartbeat.phase == "training" and (warning := idle.add(samples, in_use)):
                self._progress.warn(warning, "idle")
