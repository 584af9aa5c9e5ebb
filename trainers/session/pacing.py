"""Decide after each step, the same on every rank, whether to save and whether to stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from orchestrator.checkpoints import intervals
from orchestrator.recipe.schema import Checkpoint
from orchestrator.runs.records.messages import StopReason
from trainers.runtime.ranks import Ranks
from trainers.session.link import JobControl

_STOPS: tuple[StopReason | None, ...] = (None, *get_args(StopReason))
_LONG_STEP_S = 1.0  # Beside such a step a vote costs nothing, while acting a step later could miss a notice.


@dataclass(frozen=True)
class AfterStep:
    step: int
    save: Literal["due", "best", "last", "before_stop", "overdue"] | None = None  # Overdue: saves have long failed.
    stop: StopReason | None = None


class _Vote(NamedTuple):
    stop: int  # An index into _STOPS.
    no_time_to_save: int
    due: int  # The number of the save that is due, so that a vote which arrives after that save is void.
    overdue: int
    at_once: int  # Later votes are waited for.
    best_step: int


class Pacer:
    def __init__(self, rules: Checkpoint, total_steps: int | None, steps_per_epoch: float | None) -> None:
        self.ranks = Ranks()
        self._in_flight: Callable[[], list[int]] | None = None
        self._rules, self._total_steps, self._steps_per_epoch = rules, total_steps, steps_per_epoch
        self._saves = 0
        self._saved_at = self._stepped_at = time.monotonic()
        self._at_once = False

    def saved(self) -> None:
        self._saves += 1
        self._saved_at = time.monotonic()

    def decide(
        self, step: int, control: JobControl, *, interval_s: float, save_s: float, unsaved_s: float, best_step: int = 0
    ) -> AfterStep:
        """`best_step` is for a script, which may tell only one rank its held-out loss."""
        now, interval_s = time.monotonic(), min(interval_s, control.save_every_s or interval_s)
        mine = _Vote(
            stop=_STOPS.index(control.stop),
            # Once that time has passed and the machine is still here, the warning was too short.
            no_time_to_save=control.gone_at is not None and 0 < control.gone_at - time.time() < save_s,
            due=self._saves + 1 if now - self._saved_at >= interval_s else 0,
            overdue=self._saves + 1 if unsaved_s > self._rules.max_unsaved_minutes * 60 else 0,
            at_once=now - self._stepped_at > _LONG_STEP_S or best_step > 0,
            best_step=best_step,
        )
        self._stepped_at = now
        vote = self._agree(mine)
        stop = _STOPS[vote.stop]
        if stop == "superseded":
            return AfterStep(step, stop=stop)
        if self._total_steps is not None and step >= self._total_steps:
            return AfterStep(step, save="last")  # Finishing is worth more than stopping.
        if stop:
            return AfterStep(step, save=None if vote.no_time_to_save else "before_stop", stop=stop)
        if vote.overdue > self._saves:
            return AfterStep(step, save="overdue")
        if vote.best_step == step > 0:
            return AfterStep(step, save="best")
        due = vote.due > self._saves or intervals.due_by_step(self._rules, step, self._steps_per_epoch)
        return AfterStep(step, save="due" if due else None)

    def drain(self) -> list[int] | None:
        """Wait for the vote that is on its way."""
        earlier, self._in_flight = self._in_flight, None
        return earlier() if earlier else None

    def _agree(self, mine: _Vote) -> _Vote:
        """Between short steps a vote travels while the ranks work, and counts a step later."""
        numbers, self._in_flight = self.drain(), self.ranks.vote(mine)
        if self._at_once or self.ranks.count == 1:
            numbers = self.drain()
        vote = _Vote(*(numbers or [0] * len(mine)))
        self._at_once = bool(vote.at_once)
        return vote
