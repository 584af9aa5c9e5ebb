"""The cheapest schedule that hindsight allows, against which policies are measured."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from orchestrator.replay.optimum import optimum_usd
from tests.replay.markets import ON_DEMAND, case_in, trace_of


def by_trying_everything(trace, case):
    """Returns the least cost over every schedule, tick by tick. A move costs money here, but no time."""

    @cache
    def best(tick, left_h, machine, cold_h, region):
        if tick + left_h > case.deadline_h:
            return np.inf
        costs = [best(tick + 1, left_h, None, 0, region)]
        for choice in [(zone, spot) for zone in range(len(trace.zones)) for spot in (True, False)]:
            price = trace.spot_usd_per_hour[tick, choice[0]] if choice[1] else ON_DEMAND
            wait_h = cold_h if choice == machine else case.cold_start_h
            move_usd = 0 if region in (None, choice[0]) else 0.02 * case.checkpoint_gb
            if np.isnan(price) or tick + wait_h + left_h > case.deadline_h:
                continue
            if wait_h + left_h <= 1:
                costs.append(move_usd + price * (wait_h + left_h))
            else:
                rest = best(tick + 1, left_h - max(0, 1 - wait_h), choice, max(0, wait_h - 1), choice[0])
                costs.append(move_usd + price + rest)
        return min(costs)

    return best(0, case.work_h, None, 0, None)


@pytest.mark.parametrize("seed", range(30))
def test_the_optimum_equals_an_exhaustive_search(seed, monkeypatch):
    monkeypatch.setattr("orchestrator.replay.market._MBIT_PER_GB", 0)
    random = np.random.default_rng(seed)
    trace = trace_of(**{name: "".join(random.choice(list("...1239"), 12)) for name in "abc"})
    case = case_in(trace, random.choice([0.5, 3, 5.75, 8]), 10.5, random.choice([0, 0.25, 1, 1.5]), 75)
    assert optimum_usd(trace, case) == pytest.approx(by_trying_everything(trace, case))


def test_a_transfer_that_takes_too_long_is_not_an_option():
    trace = trace_of(a="11......", b="..111111")
    case = case_in(trace, 5, 6.1, checkpoint_gb=10)
    assert optimum_usd(trace, case) == pytest.approx(6 + 0.2, abs=0.01)
    assert optimum_usd(trace, replace(case, checkpoint_gb=500)) == pytest.approx(20 + 4)


def test_an_impossible_case_costs_on_demand_throughout():
    trace = trace_of(a="1111")
    assert optimum_usd(trace, case_in(trace, 4, 4)) == 45
