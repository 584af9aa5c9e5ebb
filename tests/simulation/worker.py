"""A stand-in for the worker, which reads and writes the real records in the store."""

from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import (
    STANDBY_TIMEOUT_S,
    AttemptSpec,
    Heartbeat,
    Outcome,
    WorkerControl,
    find_attempt_spec,
)
from orchestrator.storage.base import Missing, StoreError
from tests.simulation.store import MemoryStore
from trainers.worker.allowance import accept_control
from trainers.worker.channel import has_successor

SAVE_S = 10.0
CHECKPOINT_BYTES = 200_000_000


class Worker:
    def __init__(self, cloud, instance, job):
        self.cloud, self.instance, self.world = cloud, instance, cloud.world
        self.store = MemoryStore(cloud.bucket, cloud.before_request)
        self.control, self.superseded = WorkerControl(expires_at=instance.expires_at), False
        self.spec, self.keys = job.spec, RunKeys(job.spec.name).attempt(job.attempt)
        self.heartbeat = Heartbeat(count=0, at=self.world.now(), started_at=self.world.now(), cuts=0)
        self.candidate = None
        self.progress, self.hung, self.ended, self.failure = 0.0, False, False, None
        self.stop_delayed_s = 0.0  # Outages of the store have kept the worker from obeying a stop for this long.

    @property
    def is_told_to_stop(self):
        """Whether the stored control record holds a stop, which the worker may not have read yet."""
        return b'"stop"' in self.cloud.bucket.objects.get(self.keys.control, [b""])[0]

    @property
    def last_step(self):
        return self.spec.total_steps

    @property
    def healthy(self):
        """Whether the worker is training, with nothing wrong and no preemption notice."""
        return self.trains and not self.instance.notice_at

    @property
    def trains(self):
        return self.heartbeat.training_since and not (self.hung or self.heartbeat.outcome or self.instance.paused)

    def run(self):
        period_s = self.cloud.timeouts.heartbeat_s
        while self.instance.exists and not self.ended:
            if not self.instance.paused:
                self._tick(period_s)
            yield period_s

    def _tick(self, period_s):
        if self.trains:
            self.progress += period_s / self.step_s
        try:
            if not self.heartbeat.outcome:
                outcome = self._work() if self.heartbeat.training_since else self._start()
                self.heartbeat = self.heartbeat.replace(outcome=outcome)
            self.heartbeat = self.heartbeat.replace(
                count=self.heartbeat.count + 1, at=self.world.now(), notice_at=self.instance.notice_at
            )
            if self.instance.notice_at or self.instance.at_risk:
                self.heartbeat = self.heartbeat.replace(at_risk_since=self.heartbeat.at_risk_since or self.world.now())
            codec.write(self.store, self.keys.heartbeat, self.heartbeat)
            self.ended = self.heartbeat.outcome is not None
        except (Missing, DamagedRecord):  # The worker cannot read its attempt's spec.
            self.ended = True
        except StoreError:
            self.stop_delayed_s += period_s if self.is_told_to_stop else 0
            return
        if self.ended:
            self.instance.job_ended()

    def _start(self):
        """Sets up, stands by or begins to train. Returns an outcome if the attempt ends here."""
        if self.hung or self.failure:
            return self.failure
        if self.candidate is None and (failure := self._prepare()):
            return failure
        if self._superseded():
            return Outcome(kind="stopped", stop_reason="superseded")
        if self.heartbeat.standby and not codec.read_if_intact(self.store, self.keys.spec, AttemptSpec):
            return self._stand_by()
        if self.heartbeat.standby:
            self._check_nobody_trains()
        self.heartbeat = self.heartbeat.replace(standby=False)
        self.store.put(f"{self.keys.logs}first", b"")
        step = self.cloud.restore(self.keys.attempt)
        planned = next(
            candidate for candidate in self.spec.candidates if candidate.offer.key == self.candidate.offer.key
        )
        self.progress, self.step_s = step, planned.work_hours * 3600 / self.spec.total_steps * self.cloud.slowness
        self.hang_at = (
            self.world.random.uniform(step, self.spec.total_steps) if self.cloud.fault_occurs("hang") else None
        )
        self.heartbeat = self.heartbeat.replace(
            from_step=step, step=step, checkpoint_step=step or None, execution=self.candidate.execution
        )
        self.heartbeat = self.heartbeat.replace(
            training_since=self.world.now(), phase="training", step_s=self.step_s, save_s=SAVE_S
        )
        return None

    def _prepare(self):
        attempt = find_attempt_spec(self.store, self.keys)
        self.candidate, self.heartbeat = attempt.candidate, self.heartbeat.replace(standby=attempt.standby)
        if self.cloud.fault_occurs("bad_host"):
            return Outcome(kind="bad_host", message="No GPU is visible.")
        return Outcome(kind="out_of_memory") if self.cloud.overflows(self.candidate) else None

    def _stand_by(self):
        now = self.world.now()
        self.heartbeat = self.heartbeat.replace(
            ready_at=self.heartbeat.ready_at or now, activity=self.heartbeat.activity + 1
        )
        if self.instance.notice_at:
            return Outcome(kind="stopped", stop_reason="notice")
        return (
            Outcome(kind="stopped", stop_reason="move") if now - self.heartbeat.ready_at > STANDBY_TIMEOUT_S else None
        )

    def _apply_control(self):
        paid_s = self.candidate.offer.allowance_s_for(self.heartbeat.transfer_usd(self.candidate))
        if new := codec.read_if_intact(self.store, self.keys.control, WorkerControl):
            self.control = accept_control(
                self.control, new, has_time_to_save=not self._is_near(new.expires_at - paid_s)
            )
        self.instance.expires_at, self.heartbeat = (
            self.control.expires_at - paid_s,
            self.heartbeat.replace(cuts=self.control.cuts),
        )
        return self.control

    def _is_near(self, end):
        """Returns whether the worker must save now in order to finish by the time `end`."""
        return end - self.world.now() < SAVE_S + 2 * self.cloud.timeouts.heartbeat_s

    def _work(self):
        """Reports progress, and saves or stops if that is due. Returns an outcome if the attempt ends here."""
        control = self._apply_control()
        self.hung = self.hung or (self.hang_at is not None and self.progress >= self.hang_at)
        if self.hung:
            return None
        step = min(int(self.progress), self.last_step)
        self.heartbeat = self.heartbeat.replace(step=step, activity=step, stepped_at=self.world.now())
        if control.stop == "move":
            self._check_successor_was_ready()
        if self.cloud.crashes:  # The job rewrites the same save, which is stored under the next number.
            self.cloud.commit(self.store, self.keys, step := self.heartbeat.from_step + 1, self._superseded())
            self.heartbeat = self.heartbeat.replace(step=step, checkpoint_step=step, saves_lack_steps=True)
            return Outcome(kind="crashed", message="SIGSEGV")
        if self.cloud.transient_error_cause and step >= self.spec.total_steps // 2:
            self.failure, self.cloud.transient_error_cause = (
                Outcome(kind="error", cause=self.cloud.transient_error_cause),
                None,
            )
        if self.failure:
            return self.failure
        if self.cloud.error_step is not None and step >= self.cloud.error_step:
            return Outcome(kind="error", message="ZeroDivisionError")
        if self._superseded():
            return Outcome(kind="stopped", stop_reason="superseded")
        reason = "notice" if self.instance.notice_at and self._is_near(self.instance.notice_at) else control.stop
        reason = reason or ("budget" if self._is_near(self.instance.expires_at) else None)
        must_save = self._pace(step, control)
        every, saved = self.spec.recipe.checkpoint.every_steps, self.heartbeat.checkpoint_step or 0
        save_requested = control.save_every_s and (step - saved) * self.step_s >= control.save_every_s
        if step > saved and (
            reason or save_requested or must_save or step // every > saved // every or step == self.last_step
        ):
            self.cloud.commit(self.store, self.keys, step, self._superseded())
            self.instance.transfer_usd += CHECKPOINT_BYTES / 1e9 * self.candidate.upload_usd_per_gb
            uploaded = self.heartbeat.uploaded_bytes + CHECKPOINT_BYTES
            self.heartbeat = self.heartbeat.replace(
                checkpoint_step=step, checkpoint_bytes=CHECKPOINT_BYTES, uploaded_bytes=uploaded
            )
        if step == self.last_step:  # Finishing is worth more than stopping.
            return Outcome(kind="succeeded") if self._has_exported() else None
        return Outcome(kind="stopped", stop_reason=reason) if reason else None

    def _pace(self, step, control):
        """Lets a job that chooses its own length do so. Returns whether this step must be saved."""
        return False

    def _has_exported(self):
        return True

    def _check_nobody_trains(self):
        """Checks that no other worker trains. One that was paused or is past its allowance may have been given up."""
        for other in self.cloud.workers():
            is_current = (
                other.instance.exists and not other.instance.was_paused and self.world.now() < other.instance.expires_at
            )
            assert not (is_current and other.trains), (
                f"{self.keys.attempt} took over while {other.keys.attempt} trained"
            )

    def _check_successor_was_ready(self):
        ready = any(
            worker.heartbeat.ready_at and worker.keys.attempt[:6] > self.keys.attempt[:6]
            for worker in self.cloud.workers()
        )
        assert ready, f"{self.keys.attempt} was told to move before its successor was ready"

    def _superseded(self):
        self.superseded = self.superseded or has_successor(self.store, self.keys)
        return self.superseded
