"""Decides when a recipe's checkpoints are due, for the planner, the deadline policy and the trainer alike."""

import math

from orchestrator.recipe.schema import Checkpoint
from orchestrator.runs.records.offers import Candidate

MIN_INTERVAL_S = 60.0
MAX_INTERVAL_S = 6 * 3600.0
# This rate applies where no preemption rate is known. Even the user's own computer is shut down or interrupted.
_DEFAULT_INTERRUPTIONS_PER_HOUR = 0.1


def interval_s(settings: Checkpoint, auto_s: float, *, step_s: float | None, epoch_s: float | None) -> float:
    """Returns the time between saves under the setting that saves most often.

    A setting that cannot be converted to time counts as `auto_s`.
    """
    intervals = [settings.every_minutes * 60] if settings.every_minutes else []
    intervals += [every * step_s if step_s else auto_s for every in _step_intervals(settings)]
    intervals += [epoch_s or auto_s] if settings.every_epoch else []
    intervals += [auto_s] if settings.every_steps == "auto" or not has_interval(settings) else []
    return min(intervals)


def best_interval_s(candidate: Candidate, *, stall_s: float, save_s: float, save_gb: float = 0.0) -> float:
    """Returns the interval that best balances the cost of saves against work lost to preemptions (Young's formula).

    A save halts training for `stall_s`, takes `save_s` to commit, and uploads `save_gb`. If that is 0, the planned
    size applies.
    """
    cost_s = stall_s + candidate.offer.seconds_for(candidate.transfer_usd(up_gb=save_gb or candidate.checkpoint_gb))
    best_s = math.sqrt(2 * cost_s * 3600 / (candidate.preemptions_per_hour or _DEFAULT_INTERRUPTIONS_PER_HOUR))
    return max(min(best_s, MAX_INTERVAL_S), MIN_INTERVAL_S, save_s)


def due_by_step(settings: Checkpoint, step: int, steps_per_epoch: float | None) -> bool:
    """Returns whether a save is due at this step or epoch. Every rank reaches the same answer without a vote."""
    if any(step % every == 0 for every in _step_intervals(settings)):
        return True
    if settings.every_epoch and steps_per_epoch:
        return _whole_epochs(step, steps_per_epoch) > _whole_epochs(step - 1, steps_per_epoch)
    return False


def has_interval(settings: Checkpoint) -> bool:
    return bool(settings.every_steps or settings.every_minutes or settings.every_epoch)


def _whole_epochs(step: int, steps_per_epoch: float) -> int:
    # An epoch may end inside a step, so the quotient is inexact.
    return math.floor(step / steps_per_epoch + 1e-9)


def _step_intervals(settings: Checkpoint) -> list[int]:
    return [every for every in (settings.every_steps, settings.keep_every_steps) if isinstance(every, int)]
