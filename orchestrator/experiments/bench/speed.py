"""Tells when a trial has been measured for long enough, and computes its speed without the warm-up."""

from typing import NamedTuple

import numpy as np

from orchestrator.runs.records.messages import STEPS_TO_MEASURE, WARM_UP_STEPS
from orchestrator.runs.records.state import Attempt
from orchestrator.runs.streams.metrics import Metrics


class Speed(NamedTuple):
    tokens_per_second: float
    step_s: float | None


class Stopwatch:
    """Tells when a trial has been measured for long enough.

    It uses the worker's clock, and restarts with each attempt.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._warm_at: dict[str, float] = {}

    def enough(self, attempt: Attempt | None) -> bool:
        """Returns whether the attempt has run for the required time after its warm-up, and for enough steps."""
        if attempt is None or attempt.heartbeat is None or not attempt.heartbeat.tokens_per_second:
            return False
        steps = attempt.step - attempt.from_step  # A command may report speeds and no steps.
        if 0 < steps < WARM_UP_STEPS:
            return False
        warm_at = self._warm_at.setdefault(attempt.id, attempt.heartbeat.at)
        return attempt.heartbeat.at - warm_at >= self._seconds and not 0 < steps < STEPS_TO_MEASURE


def steady_speed(metrics: Metrics, attempt: Attempt) -> Speed | None:
    """Returns the attempt's speed over the steps after its warm-up, or else the last speed that it reported."""
    steady = (metrics.step > attempt.from_step + WARM_UP_STEPS) & (metrics.step <= attempt.step)
    steady &= np.isfinite(metrics.tokens_per_second) & (metrics.tokens_per_second > 0)
    speeds, step_s = metrics.tokens_per_second[steady], metrics.step_s[steady]
    if len(speeds) and np.isfinite(step_s).all():
        return Speed(float(np.average(speeds, weights=step_s)), float(step_s.mean()))
    if len(speeds):
        return Speed(float(np.median(speeds)), None)
    heartbeat = attempt.heartbeat
    if heartbeat and (heartbeat.tokens_per_second or 0) > 0:
        return Speed(heartbeat.tokens_per_second or 0.0, heartbeat.step_s)
    return None
