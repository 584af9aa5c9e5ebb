"""Decides after each step, identically on every rank, whether to save and whether to stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from orchestrator.checkpoints import intervals
from orchestrator.recipe.schema import Checkpoint
from orchestrator.runs.records.messages import StopReason
from trainers.runtime.ranks import Ranks
from trainers.session.link import JobControl

_STOP_REASONS: tuple[StopReason | None, ...] = (None, *get_args(StopReason))
# After a step this long, waiting for the vote costs nothing, while acting a step later could miss a notice.
_LONG_STEP_S = 1.0


@dataclass(frozen=True)
class StepDecision:
    """Says whether to save and whether to stop after a step, and why."""

    step: int
    # "overdue" means that saves have failed for longer than the recipe allows.
    save: Literal["due", "best", "last", "before_stop", "overdue"] | None = None
    stop: StopReason | None = None


class _Vote(NamedTuple):
    """Holds one rank's vote. The ranks agree on the highest value of each field."""

    stop: int  # This is an index into _STOP_REASONS.
    no_time_to_save: int
    # This is the number of the save that is due, so that a vote which arrives after that save is ignored.
    due: int
    overdue: int
    # If this is set, the ranks wait for the next vote instead of acting on it a step later.
    wait_for_votes: int
    best_step: int


class StepCoordinator:
    """Has the ranks vote after each step, so that all of them save and stop at the same step."""

    def __init__(self, settings: Checkpoint, total_steps: int | None, steps_per_epoch: float | None) -> None:
        self.ranks = Ranks()
        self._pending_vote: Callable[[], list[int]] | None = None
        self._settings, self.total_steps, self._steps_per_epoch = settings, total_steps, steps_per_epoch
        self._save_count = 0
        self._saved_at = self._stepped_at = time.monotonic()
        self._waits_for_votes = False

    def record_save(self) -> None:
        self._save_count += 1
        self._saved_at = time.monotonic()

    def decide(
        self, step: int, control: JobControl, *, interval_s: float, save_s: float, unsaved_s: float, best_step: int = 0
    ) -> StepDecision:
        """Returns the ranks' joint decision.

        `best_step` is for a script, which may give its held-out loss to one rank.
        """
        now, interval_s = time.monotonic(), min(interval_s, control.save_every_s or interval_s)
        own_vote = _Vote(
            stop=_STOP_REASONS.index(control.stop),
            # If `gone_at` has passed and the machine is still here, the notice understated the time, so a save is
            # tried.
            no_time_to_save=control.gone_at is not None and 0 < control.gone_at - time.time() < save_s,
            due=self._save_count + 1 if now - self._saved_at >= interval_s else 0,
            overdue=self._save_count + 1 if unsaved_s > self._settings.max_unsaved_minutes * 60 else 0,
            wait_for_votes=now - self._stepped_at > _LONG_STEP_S or best_step > 0,
            best_step=best_step,
        )
        self._stepped_at = now
        vote = self._agree(own_vote)
        stop = _STOP_REASONS[vote.stop]
        if stop == "superseded":
            return StepDecision(step, stop=stop)
        if self.total_steps is not None and step >= self.total_steps:
            return StepDecision(step, save="last")  # Finishing is worth more than stopping.
        if stop:
            return StepDecision(step, save=None if vote.no_time_to_save else "before_stop", stop=stop)
        if vote.overdue > self._save_count:
            return StepDecision(step, save="overdue")
        if vote.best_step == step > 0:
            return StepDecision(step, save="best")
        due = vote.due > self._save_count or intervals.due_by_step(self._settings, step, self._steps_per_epoch)
        return StepDecision(step, save="due" if due else None)

    def agree_on_stop(self, reason: StopReason | None) -> StopReason | None:
        """Returns at once the weightiest reason to stop that any rank has."""
        return _STOP_REASONS[self.ranks.vote([_STOP_REASONS.index(reason)])()[0]]

    def wait_for_vote(self) -> list[int] | None:
        """Waits for the pending vote, if there is one, and returns its result."""
        earlier, self._pending_vote = self._pending_vote, None
        return earlier() if earlier else None

    def _agree(self, own_vote: _Vote) -> _Vote:
        """Sends this rank's vote, and returns the result.

        Between short steps a vote is sent while training goes on, and counts one step later.
        """
        numbers, self._pending_vote = self.wait_for_vote(), self.ranks.vote(own_vote)
        if self._waits_for_votes or self.ranks.count == 1:
            numbers = self.wait_for_vote()
        vote = _Vote(*(numbers or [0] * len(own_vote)))
        self._waits_for_votes = bool(vote.wait_for_votes)
        return vote
