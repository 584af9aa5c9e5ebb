"""Keeps a run to its length: times its steps, and decides and stores the cooldown of a `wsd` schedule."""

import statistics
import time
from collections import deque

from orchestrator.checkpoints.cooldowns import read_cooldown, write_cooldown
from orchestrator.defaults.training import steps_to_evaluate
from orchestrator.runs.records import codec
from orchestrator.runs.records.cooldown import Cooldown
from orchestrator.runs.records.messages import STEPS_TO_MEASURE, WARM_UP_STEPS
from trainers.runtime.ranks import Ranks
from trainers.session.session import Session
from trainers.train.job import TrainingJob
from trainers.train.length import Timing, ends_within, next_descent

_STEPS_TIMED = 500
# An export is taken to need this long, plus one load of the model for its check and two saves for its files.
_LEAST_EXPORT_S, _SAVES_PER_EXPORT = 10.0, 2
_FORECAST_TOLERANCE = 0.01  # A forecast of the last step is reported again once it has moved by this share.


class Pacer:
    """Says at which step the run ends, and what each step's rate is. Its constructor and `advance` are collective.

    Only rank 0 reads the clock and the limits. The other ranks take its decisions once they are stored.
    """

    def __init__(self, session: Session, job: TrainingJob) -> None:
        self._session, self._job, self._train = session, job, job.recipe.train
        self._steps_s: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._steps_timed = 0
        self._evaluation_s: float | None = None
        self._forecast = 0
        self.cooldown = Cooldown()
        if self._train.cools_down:
            self._ranks = Ranks()
            self._adopt(self._ranks.run_on_first(self._take_over))

    @property
    def last_step(self) -> int:
        return min(self.cooldown.last_step or self._job.end.step, self._job.end.step)

    def rate(self, step: int) -> float:
        return self._job.schedule.rate(step, self.cooldown.spans)

    def record_step(self, seconds: float) -> None:
        self._steps_timed += 1
        if self._steps_timed == WARM_UP_STEPS + 1:
            self._steps_s.clear()
        self._steps_s.append(seconds)

    def record_evaluation(self, seconds: float) -> None:
        self._evaluation_s = seconds

    def advance(self, step: int, *, stops_early: bool) -> None:
        """Begins or shortens the cooldown, if that is due once `step` is trained and evaluated."""
        may_change = self._train.cools_down and not self._train.cooldown and 0 < step < self.last_step
        if may_change and (decided := self._ranks.run_on_first(lambda: self._decide(step, stops_early))):
            self._adopt(decided)

    def _take_over(self) -> bytes:
        return self._store(read_cooldown(self._session.retrying_store, self._session.spec) or Cooldown())

    def _decide(self, step: int, stops_early: bool) -> bytes | None:
        """Returns the new cooldown once it is stored, or None if there is no change."""
        cooldown, ratio, ends = self.cooldown, self._train.cooldown_ratio, [self._job.end]
        if timing := self._timing(step):
            ends += ends_within(self._session.time_limits(), cooldown, step, ratio, timing, time.time())
        if (descent := next_descent(cooldown, step, ratio, ends, stops_early=stops_early)) is None:
            return None
        if cooldown.descents or descent.after_step == step:
            return self._store(cooldown.with_descent(descent, step))
        if timing:
            self._report_forecast(descent.last_step, step)
        return None

    def _timing(self, step: int) -> Timing | None:
        """Returns the measured times, once there are any.

        The first steps are slow, and a decision cannot be taken back. So until enough are timed, the quickest counts.
        """
        if self._steps_timed < 2:
            return None
        step_s = (min if self._steps_timed < STEPS_TO_MEASURE else statistics.fmean)(self._steps_s)
        held_out_steps = steps_to_evaluate(self._job.recipe, self._job.feed.data.info.eval_sequences)
        evaluation_s = self._evaluation_s or held_out_steps * step_s
        saves = _SAVES_PER_EXPORT + (step <= (self.cooldown.after_step or step))  # One save precedes the cooldown.
        saves_s = saves * (self._session.checkpoints.saver.save_s or 0.0)
        every = self._train.eval_every_steps
        return Timing(
            step_s + (evaluation_s / every if every else 0.0),
            evaluation_s + saves_s + _LEAST_EXPORT_S + self._job.load_s,
        )

    def _report_forecast(self, last_step: int, step: int) -> None:
        if abs(last_step - self._forecast) > _FORECAST_TOLERANCE * last_step or self._forecast <= step + 1:
            self._forecast = last_step
            self._session.reporter.set_status(total_steps=last_step)

    def _store(self, cooldown: Cooldown) -> bytes:
        session = self._session
        write_cooldown(session.retrying_store, session.spec.name, session.attempt.id, cooldown)
        if cooldown.descents:
            print(cooldown.describe(), flush=True)
        return codec.encode(cooldown)

    def _adopt(self, stored: bytes) -> None:
        session, self.cooldown = self._session, Cooldown.model_validate_json(stored)
        session.checkpoints.checkpointer.cooldown = self.cooldown.spans or None
        session.end_at(self.last_step)
        expected = self.cooldown.last_step or session.spec.planned_steps or self.last_step
        session.reporter.set_status(cooldown=self.cooldown.model_dump(), total_steps=expected)
