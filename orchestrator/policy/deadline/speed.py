"""Forecasts how long the rest of a job may take, from the speed that its attempts have shown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from typing import NamedTuple

from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState

# Each margin is a share of the time that is added to it. Which one applies depends on what has been measured.
_ESTIMATED_MARGIN = 0.45  # Nothing is measured. An estimate that is 30% short leaves 43% more to do.
_OTHER_GPU_MARGIN = 0.10  # Another GPU is measured, and the plan's ratio between two GPUs is surer than its hours.
_FEW_STEPS_MARGIN = 0.05  # A few steps are measured. They hold no evaluation or save, and the GPU is not yet hot.
_OTHER_HOST_MARGIN = 0.01  # This always applies, since no measurement on one machine shows the next one's speed.
# Measuring for this long halves the margin, since evaluations and saves have occurred by then.
_HALVED_AFTER_H = 0.5
# Speed is compared over windows of this length. Shorter ones differ by whether they hold an evaluation.
_WINDOW_H = 0.5
_WINDOWS_FOR_A_TREND = 4
_STEEPEST_TREND = 0.25  # A trend may predict at most this share more time than the latest window shows.
_SIGMAS = 2


@dataclass(frozen=True)
class Forecast:
    """Three estimates of the hours that the whole job would take at the speed of its remainder."""

    likely_h: float
    """The best estimate."""
    upper_h: float
    """An upper estimate, which allows for the variation and the slowdown that have been measured."""
    most_h: float
    """The highest estimate, which also allows for what the measurements are still too short to show."""


class _Window(NamedTuple):
    """A period of training over which the speed is averaged."""

    hours: float
    share: float  # This share of the job was done in it.
    middle: float  # This share of the job was complete halfway through it.

    @property
    def job_h(self) -> float:
        """The hours that the whole job would take at this window's speed."""
        return self.hours / self.share


def forecasts(spec: RunSpec, state: RunState, candidates: Sequence[Candidate], left: float) -> list[Forecast]:
    """Returns a forecast for each candidate, from measured steps on its hardware or else from the plan.

    `left` is the share of the job that remains.
    """
    windows_by_hardware: defaultdict[tuple[object, ...], list[_Window]] = defaultdict(list)
    if total_steps := state.total_steps(spec):  # Without a total, a step's time says nothing about the job's.
        for attempt in state.attempts:
            if attempt.measured_step_s and not attempt.candidate.offer.capabilities.shared:
                windows_by_hardware[_hardware_key(attempt.candidate)] += _windows(attempt, total_steps)
    measured = {
        hardware: _forecast_from_windows(windows, left) for hardware, windows in windows_by_hardware.items() if windows
    }

    def from_plan(candidate: Candidate) -> Forecast:
        margin = (
            _FEW_STEPS_MARGIN
            if candidate.measured or _hardware_key(candidate) in windows_by_hardware
            else _OTHER_GPU_MARGIN
            if windows_by_hardware
            else _ESTIMATED_MARGIN
        )
        return Forecast(
            candidate.work_hours, candidate.work_hours * (1 + _OTHER_HOST_MARGIN), candidate.work_hours * (1 + margin)
        )

    return [measured.get(_hardware_key(candidate)) or from_plan(candidate) for candidate in candidates]


def _forecast_from_windows(windows: Sequence[_Window], left: float) -> Forecast:
    hours, share = sum(window.hours for window in windows), sum(window.share for window in windows)
    mean_h, latest_h = hours / share, windows[-1].job_h
    spread_h = sqrt(sum(window.share * (window.job_h - mean_h) ** 2 for window in windows) / share)
    slowest_h = max(mean_h + _SIGMAS * spread_h, latest_h, _trend_h(windows, 1 - left / 2))
    unmeasured_margin = (_FEW_STEPS_MARGIN - _OTHER_HOST_MARGIN) / (1 + hours / _HALVED_AFTER_H)
    return Forecast(
        min(mean_h, latest_h),
        slowest_h * (1 + _OTHER_HOST_MARGIN),
        slowest_h * (1 + _OTHER_HOST_MARGIN + unmeasured_margin),
    )


def _hardware_key(candidate: Candidate) -> tuple[object, ...]:
    """Returns a key for machines of equal speed.

    It holds the provider, since providers give one name to different GPUs.
    """
    return (
        candidate.offer.provider,
        candidate.offer.gpu,
        candidate.offer.gpu_count,
        candidate.offer.nodes,
        candidate.gpu_gib,
    )


def _windows(attempt: Attempt, total_steps: int) -> Iterator[_Window]:
    """Yields an attempt's windows in order. They are counted back from the end, so that a new speed shows soon."""
    ends = list(attempt.marks[-1:])
    for mark in reversed(attempt.marks):
        if ends[-1].at - mark.at >= _WINDOW_H * 3600:
            ends.append(mark)
    for first, last in pairwise(reversed(ends)):
        share, middle = (last.step - first.step) / total_steps, (last.step + first.step) / 2 / total_steps
        yield _Window((last.at - first.at) / 3600, share, middle)


def _trend_h(windows: Sequence[_Window], done: float) -> float:
    """Returns the job's hours at the speed that it will have once the share `done` is complete.

    The speed comes from a weighted linear regression, and only the part of its slope that chance cannot explain counts.
    """
    if len(windows) < _WINDOWS_FOR_A_TREND:
        return 0.0
    share = sum(window.share for window in windows)
    mean_h = sum(window.hours for window in windows) / share
    centre = sum(window.share * window.middle for window in windows) / share
    points = [(window.share, window.middle - centre, window.job_h - mean_h) for window in windows]
    if not (sum_xx := sum(weight * x * x for weight, x, _ in points)):
        return 0.0
    slope = sum(weight * x * y for weight, x, y in points) / sum_xx
    slope_error = sqrt(sum(weight * (y - slope * x) ** 2 for weight, x, y in points) / (len(points) - 2) / sum_xx)
    rise_h = max(0.0, slope - _SIGMAS * slope_error) * (done - centre)
    return min(mean_h + rise_h, windows[-1].job_h * (1 + _STEEPEST_TREND))
