"""The real supervisor on small markets, where the run's speed and on-demand capacity are not what it was told."""

import numpy as np
import pytest

from orchestrator.replay.market import Case, Trace, Zone
from tests.policy.deadline.live_market import Conditions, LiveRun

SPOT_USD, ON_DEMAND_USD, COLD_H = 1.0, 4.0, 0.1


def run(work_h, deadline_h, *outages_h, **conditions):
    """Runs a job in one zone, which has spot capacity except during the (from, to) spans of `outages_h`."""
    hours = np.arange(0, 2 * deadline_h, 1 / 6)
    prices = np.array([[np.nan if any(a <= hour < b for a, b in outages_h) else SPOT_USD] for hour in hours])
    trace = Trace(1 / 6, (Zone("z", "r", "c", ON_DEMAND_USD),), prices)
    return LiveRun(trace, Case("", ("z",), 0.0, work_h, deadline_h, COLD_H, 0.0), Conditions(**conditions)).run(1200)


def markets(finished):
    return [attempt.candidate.offer.market for attempt in finished.state.attempts]


def test_a_tight_deadline_stays_on_spot_and_loses_little_to_a_preemption():
    finished = run(20, 21.6, (9.9, 10.1))
    first, second = finished.state.attempts[:2]
    assert first.candidate.offer.spot and first.ended == "preempted"
    assert (first.step - second.from_step) * 10 <= 150, "the recipe saves every 600 s"
    assert markets(finished)[-1] == "spot" and finished.spare_h > 0
    assert finished.usd < 1.25 * SPOT_USD * 20


def test_a_run_does_not_wait_for_spot_while_its_speed_is_only_estimated():
    finished = run(8, 8.4, (0, 99), estimate=0.7)
    assert markets(finished) == ["on-demand"] and finished.spare_h > 0


@pytest.mark.parametrize(
    "conditions",
    [{"estimate": 0.7}, {"estimate": 1.3}, {"drift": lambda done: 1 + 0.2 * done}, {"refused": 0.5, "droughts": 0.5}],
    ids=["underestimated", "overestimated", "slowing", "refused"],
)
def test_the_deadline_holds_when_spot_ends_for_good(conditions):
    finished = run(10, 13, (4, 99), **conditions)
    assert "spot" in markets(finished) and markets(finished)[-1] == "on-demand"
    assert finished.spare_h > 0, finished.timeline()
