"""The margin on a run's speed follows what it has measured."""

from math import sin

import pytest

from orchestrator.policy.deadline.speed import forecasts
from orchestrator.runs.records.state import ProgressMark, add_progress_mark
from tests.policy.cases import attempt, candidate, heartbeat, spec, state

STEPS = 100_000
PLANNED, OTHER = candidate(hours=50), candidate(hours=25, gib=80)


def forecast_after(hours, slowness=lambda hour: 1.0, asked=PLANNED):
    """Returns the most hours forecast for `asked`, over its planned hours, after PLANNED has trained for `hours`."""
    marks, step = (), 0.0
    for minute in range(round(hours * 60) + 1):
        marks = add_progress_mark(marks, ProgressMark(minute * 60.0, int(step)))
        step += STEPS / (50 * 60) / slowness(minute / 60)
    events = [attempt(1, PLANNED, heartbeat=heartbeat(step=int(step), step_s=1.8), marks=marks)] if hours else []
    (forecast,) = forecasts(spec().replace(total_steps=STEPS), state(*events), [asked], 1 - step / STEPS)
    return forecast.most_h / asked.work_hours


def test_the_margin_shrinks_with_the_time_measured():
    margins = [forecast_after(hours) - 1 for hours in (0, 0.1, 1.1, 4, 30)]
    assert margins == pytest.approx([0.45, 0.05, 0.023, 0.015, 0.011], abs=0.002)
    assert forecast_after(0, asked=PLANNED.replace(measured=True)) == pytest.approx(1.05)


def test_timed_steps_say_nothing_of_a_script_that_does_not_tell_how_many_it_has():
    timed = state(attempt(1, PLANNED, heartbeat=heartbeat(step=500, step_s=1.8)))
    (forecast,) = forecasts(spec().replace(total_steps=None), timed, [PLANNED], 0.5)
    assert forecast.most_h / PLANNED.work_hours == pytest.approx(1.45)


def test_hours_on_one_gpu_say_less_of_another():
    assert forecast_after(30, asked=OTHER) == pytest.approx(1.10)


def test_pauses_that_the_latest_steps_do_not_show_are_counted():
    assert forecast_after(10, lambda hour: 1e9 if hour % 0.25 < 0.04 else 1.0) > 1.2


def test_an_unsteady_speed_keeps_a_wide_margin():
    assert forecast_after(10, lambda hour: 1 + 0.08 * sin(hour)) > forecast_after(10) + 0.08


def test_a_slowing_is_carried_forward_and_a_quickening_is_not():
    rest = 1 + 0.004 * (8 + 55) / 2  # This is the mean slowness of the remaining hours.
    assert rest <= forecast_after(8, lambda hour: 1 + 0.004 * hour) < rest + 0.02
    assert forecast_after(8, lambda hour: 1 - 0.004 * hour) >= 1.0


def test_a_sudden_slowing_counts_within_the_hour():
    assert forecast_after(21, lambda hour: 1.3 if hour > 20 else 1.0) > 1.3


def test_progress_marks_stay_few_and_keep_the_first_and_the_recent():
    marks = ()
    for minute in range(6000):
        marks = add_progress_mark(marks, ProgressMark(minute * 60.0, minute))
    assert len(marks) == 16 and marks[0] == (0, 0) and marks[-1].at - marks[-2].at <= 900
