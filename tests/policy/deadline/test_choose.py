"""The deadline policy over written-out and generated traces."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.policy.deadline.choose import choose
from orchestrator.replay.optimum import optimum_usd
from orchestrator.replay.playback import replay
from tests.replay.markets import case_in, drawn, generated


def where(trace, *args, **kwargs):
    result = replay(trace, case_in(trace, *args, **kwargs), choose)
    assert result.met_deadline
    return [stay.zone if stay.spot else "on-demand" for stay in result.machines]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spells", "no spot", "dies after every cold start", "price spikes"])
def test_a_feasible_deadline_is_never_missed(kind):
    for seed in range(120):
        trace, case = generated(seed, kind)
        result = replay(trace, case, choose)
        assert result.met_deadline, f"seed {seed}"
        worked_h = sum(max(0, stay.to_h - stay.working_from_h) for stay in result.machines)
        assert worked_h == pytest.approx(case.work_h), f"seed {seed}"
        if seed % 4 == 0:
            assert result.usd >= optimum_usd(trace, case) * (1 - 1e-6), f"seed {seed}"


@pytest.mark.parametrize("seed", range(25))
def test_changing_the_future_changes_nothing_that_the_policy_sees_or_decides_before_it(seed):
    def story(trace):
        told = []

        def recorded(now, beliefs):
            told.append((now, beliefs.weights.tobytes(), choose(now, beliefs)))
            return told[-1][2]

        replay(trace, case, recorded)
        return told

    trace, case = generated(seed)
    original = story(trace)
    tick, prices = len(original) // 2, trace.spot_usd_per_hour.copy()
    prices[tick:] = np.where(np.isnan(prices[tick:]), 0.5, np.nan)
    changed = story(replace(trace, spot_usd_per_hour=prices))
    assert changed[:tick] == original[:tick]
    assert changed[tick:] != original[tick:]


def test_with_slack_it_waits_out_an_outage():
    assert where(drawn(0.5, a="2" * 8 + "..." + "2" * 49), 10, 30, 0.2) == ["a", "a"]


def test_it_goes_on_demand_in_time_when_spot_never_returns():
    assert where(drawn(0.5, a="2" * 8 + "." * 40), 20, 24, 0.2) == ["a", "on-demand"]


def test_it_returns_from_on_demand_to_spot():
    assert where(drawn(0.25, a="2" * 8 + "." * 60 + "2" * 140), 46, 50, 0.1) == ["a", "on-demand", "a"]


@pytest.mark.parametrize(("checkpoint_gb", "zones"), [(10, ["a", "b"]), (5000, ["a"])])
def test_it_moves_to_a_cheaper_zone_only_if_that_repays_the_transfer(checkpoint_gb, zones):
    assert where(drawn(0.5, a="4" * 80, b="." * 10 + "3" * 70), 36, 40, 0.1, checkpoint_gb) == zones


def test_it_leaves_a_machine_whose_price_spikes():
    trace = drawn(0.5, a="1" * 6 + "9" * 10 + "1" * 44, b="2" * 60)
    assert replay(trace, case_in(trace, 20, 30, 0.1), choose).usd < 30


def test_it_learns_to_shun_a_zone_that_keeps_preempting():
    trace = drawn(0.25, a="33." * 60, b="4" * 180)
    stays = replay(trace, case_in(trace, 40, 44, 0.2), choose).machines
    assert all(stay.spot for stay in stays) and sum(s.to_h - s.from_h for s in stays if s.zone == "b") > 38


@pytest.mark.parametrize("work_h", [0.05, 0.75, 5])
def test_with_time_to_spare_it_still_takes_the_best_zone_at_once(work_h):
    trace = drawn(0.5, a="2" * 100, b="3" * 100)
    (stay,) = replay(trace, case_in(trace, work_h, 50), choose).machines
    assert (stay.zone, stay.spot, stay.from_h) == ("a", True, 0)


def test_a_machine_that_has_lasted_will_probably_last_and_old_news_fades():
    def life_h(beliefs):
        return beliefs.outlooks(48, 0.1)[0].lifetime_h

    launched = Beliefs.prior(1).observe(0, up=True)
    flaky = launched
    for _ in range(3):
        flaky = flaky.after(0.2, held=0).observe(0, up=False).after(0.2).observe(0, up=True)
    assert life_h(flaky) < life_h(flaky.after(5, held=0)) < life_h(launched) < life_h(launched.after(24, held=0))
    assert life_h(flaky.after(2000)) == pytest.approx(life_h(launched), rel=0.01)
    assert 0 < life_h(launched.after(5000, held=0)) <= 48
