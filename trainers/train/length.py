"""Pure rules for when a `wsd` run begins its cooldown, and for when it must shorten that."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.runs.records.cooldown import Cause, Cooldown, Descent, TimeLimit

_SLOWDOWN_MARGIN = 0.05  # A cooldown is planned for steps that are this much slower than they have been.
# Close to a limit, time is worth more as steps than as insurance. So a shortened cooldown leaves the first of these
# shares of the time unused at most, and is shortened again only when less than the second is to spare.
_MAX_MARGIN_SHARE, _MAX_RESERVE_SHARE = 1 / 3, 1 / 4


class End(NamedTuple):
    """A step beyond which the run must not go, and why."""

    step: int
    cause: Cause


class Timing(NamedTuple):
    step_s: float  # This includes a step's share of the saves and evaluations.
    ending_s: float  # This is the time of all that the job has to do beside its steps, such as the export.


def next_descent(
    cooldown: Cooldown, step: int, ratio: float, ends: Iterable[End], *, stops_early: bool = False
) -> Descent | None:
    """Returns the descent that the nearest of the ends calls for after `step`, or None if the cooldown can stay.

    While nothing is decided, a descent that begins later than `step` is only a forecast.
    """
    ends = list(ends)
    if begins_now := stops_early and not cooldown.descents:
        ends.append(End(step + max(1, round(step * ratio / (1 - ratio))), "early_stop"))
    end = min(ends, key=lambda end: end.step)
    last_step = max(end.step, step + 1)
    if last_step >= (cooldown.last_step or math.inf):
        return None
    has_begun = cooldown.after_step is not None and cooldown.after_step < step
    after_step = step if has_begun or begins_now else max(step, last_step - max(1, round(ratio * last_step)))
    return Descent(after_step=after_step, last_step=last_step, cause=end.cause)


def ends_within(
    limits: Iterable[TimeLimit], cooldown: Cooldown, step: int, ratio: float, timing: Timing, now: float
) -> list[End]:
    """Returns the last step that each limit allows with a margin. A limit that the cooldown keeps to is left out."""
    ends = []
    for limit in limits:
        left_s = max(0.0, limit.ends_at - now - timing.ending_s)
        spare_s = left_s - ((cooldown.last_step or math.inf) - step) * timing.step_s
        if spare_s >= min(limit.reserve_s, _MAX_RESERVE_SHARE * left_s):
            continue
        if cooldown.after_step is not None and cooldown.after_step < step:
            margin_s = min(limit.margin_s + _SLOWDOWN_MARGIN * left_s, _MAX_MARGIN_SHARE * left_s)
        else:
            # In a short run the margin is held to the cooldown's own length, or it would leave no time to train.
            cooldown_s = ratio * (step * timing.step_s + left_s) / (1 + ratio)
            margin_s = min(limit.margin_s + _SLOWDOWN_MARGIN * cooldown_s, cooldown_s, left_s / 2)
        ends.append(End(step + int((left_s - margin_s) / timing.step_s), limit.cause))
    return ends
