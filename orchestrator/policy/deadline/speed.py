"""How long the rest of a job may take, by what its attempts have shown of their speed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from typing import NamedTuple

from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState

ESTIMATED = 0.45  # An estimate that is 30% short leaves 43% more to do.
OTHER_GPU = 0.10  # The plan's ratio between two GPUs is surer than its hours on either.
TIMED = 0.05  # A few steps hold no evaluation and no save, and the GPU is not yet hot.
ANOTHER_HOST = 0.01  # No time on one machine shows the next one's speed.
_HALVED_AFTER_H = 0.5  # By then the slower parts of training have had their first turn.
_STRETCH_H = 0.5  # Shorter ones differ by whether an evaluation fell in them.
_STRETCHES_FOR_A_TREND = 4
_STEEPEST_TREND = 0.25
_SIGMAS = 2


@dataclass(frozen=True)
class Forecast:
    """Hours for the whole job, at a speed that its remainder may have."""

    likely_h: float
    seen_h: float
    """With the variation and the slowing that have been seen."""
    most_h: float
    """And with what the measurements are still too short to have seen."""


class _Stretch(NamedTuple):
    hours: float
    share: float  # Of the job.
    middle: float  # The share that was done halfway through it.

    @property
    def job_h(self) -> float:
        return self.hours / self.share


def forecasts(spec: RunSpec, state: RunState, candidates: Sequence[Candidate], left: float) -> list[Forecast]:
    """One for each option, whose hours are by the latest steps or else the plan's. `left` is a share of the job."""
    timed: defaultdict[tuple[object, ...], list[_Stretch]] = defaultdict(list)
    if total_steps := state.total_steps(spec):  # Or else a step's time says nothing of the job's.
        for attempt in state.attempts:
            if attempt.measured_step_s and not attempt.candidate.offer.capabilities.shared:
                timed[_hardware(attempt.candidate)] += _stretches(attempt, total_steps)
    measured = {kind: _measured(stretches, left) for kind, stretches in timed.items() if stretches}

    def planned(candidate: Candidate) -> Forecast:
        margin = TIMED if candidate.measured or _hardware(candidate) in timed else OTHER_GPU if timed else ESTIMATED
        return Forecast(
            candidate.work_hours, candidate.work_hours * (1 + ANOTHER_HOST), candidate.work_hours * (1 + margin)
        )

    return [measured.get(_hardware(candidate)) or planned(candidate) for candidate in candidates]


def _measured(stretches: Sequence[_Stretch], left: float) -> Forecast:
    hours, share = sum(each.hours for each in stretches), sum(each.share for each in stretches)
    mean_h, latest_h = hours / share, stretches[-1].job_h
    spread_h = sqrt(sum(each.share * (each.job_h - mean_h) ** 2 for each in stretches) / share)
    slowest_h = max(mean_h + _SIGMAS * spread_h, latest_h, _trend_h(stretches, 1 - left / 2))
    unseen = (TIMED - ANOTHER_HOST) / (1 + hours / _HALVED_AFTER_H)
    return Forecast(min(mean_h, latest_h), slowest_h * (1 + ANOTHER_HOST), slowest_h * (1 + ANOTHER_HOST + unseen))


def _hardware(candidate: Candidate) -> tuple[object, ...]:
    """Providers give one name to different cards."""
    return (
        candidate.offer.provider,
        candidate.offer.gpu,
        candidate.offer.gpu_count,
        candidate.offer.nodes,
        candidate.gpu_gib,
    )


def _stretches(attempt: Attempt, total_steps: int) -> Iterator[_Stretch]:
    """Latest last. They are laid back from the last mark, so that a change of speed shows soon."""
    ends = list(attempt.marks[-1:])
    for mark in reversed(attempt.marks):
        if ends[-1].at - mark.at >= _STRETCH_H * 3600:
            ends.append(mark)
    for first, last in pairwise(reversed(ends)):
        share, middle = (last.step - first.step) / total_steps, (last.step + first.step) / 2 / total_steps
        yield _Stretch((last.at - first.at) / 3600, share, middle)


def _trend_h(stretches: Sequence[_Stretch], done: float) -> float:
    """The job's hours at the speed that it will have when `done`, by as much of a slowing as chance cannot explain."""
    if len(stretches) < _STRETCHES_FOR_A_TREND:
        return 0.0
    share = sum(each.share for each in stretches)
    mean_h = sum(each.hours for each in stretches) / share
    centre = sum(each.share * each.middle for each in stretches) / share
    points = [(each.share, each.middle - centre, each.job_h - mean_h) for each in stretches]
    if not (width := sum(weight * x * x for weight, x, _ in points)):
        return 0.0
    slope = sum(weight * x * y for weight, x, y in points) / width
    error = sqrt(sum(weight * (y - slope * x) ** 2 for weight, x, y in points) / (len(points) - 2) / width)
    rise_h = max(0.0, slope - _SIGMAS * error) * (done - centre)
    return min(mean_h + rise_h, stretches[-1].job_h * (1 + _STEEPEST_TREND))
