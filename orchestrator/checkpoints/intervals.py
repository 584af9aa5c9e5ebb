"""When a recipe's checkpoints fall. The planner, the deadline policy and the trainer all ask here."""

import math

from orchestrator.recipe.schema import Checkpoint
from orchestrator.runs.records.offers import Candidate

MIN_INTERVAL_S = 60.0
MAX_INTERVAL_S = 6 * 3600.0
_UNRATED_LOSSES_PER_HOUR = 0.1  # Nobody preempts one's own computer, but it is shut, or the job is interrupted.


def interval_s(rules: Checkpoint, auto_s: float, *, step_s: float | None, epoch_s: float | None) -> float:
    """The time between saves, under whichever rule fires most often. One that cannot be timed counts as `auto_s`."""
    intervals = [rules.every_minutes * 60] if rules.every_minutes else []
    intervals += [every * step_s if step_s else auto_s for every in _step_counts(rules)]
    intervals += [epoch_s or auto_s] if rules.every_epoch else []
    intervals += [auto_s] if rules.every_steps == "auto" or not has_interval(rules) else []
    return min(intervals)


def best_interval_s(candidate: Candidate, *, stall_s: float, save_s: float, save_gb: float = 0.0) -> float:
    """Young's rule, in dollars: saving costs `cost / interval`, and each loss wastes half an interval.

    A save halts training for `stall_s`, takes `save_s` to commit, and moves `save_gb` or what was planned.
    """
    cost_s = stall_s + candidate.offer.seconds_for(candidate.transfer_usd(up_gb=save_gb or candidate.checkpoint_gb))
    best_s = math.sqrt(2 * cost_s * 3600 / (candidate.preemptions_per_hour or _UNRATED_LOSSES_PER_HOUR))
    return max(min(best_s, MAX_INTERVAL_S), MIN_INTERVAL_S, save_s)


def due_by_step(rules: Checkpoint, step: int, steps_per_epoch: float | None) -> bool:
    """Every rank reaches the same answer on its own."""
    if any(step % every == 0 for every in _step_counts(rules)):
        return True
    if rules.every_epoch and steps_per_epoch:
        return _epochs(step, steps_per_epoch) > _epochs(step - 1, steps_per_epoch)
    return False


def has_interval(rules: Checkpoint) -> bool:
    return bool(rules.every_steps or rules.every_minutes or rules.every_epoch)


def _epochs(step: int, steps_per_epoch: float) -> int:
    return math.floor(step / steps_per_epoch + 1e-9)  # An epoch may end inside a step; the quotient is inexact.


def _step_counts(rules: Checkpoint) -> list[int]:
    return [every for every in (rules.every_steps, rules.keep_every_steps) if isinstance(every, int)]
