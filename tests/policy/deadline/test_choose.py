"""The deadline policy's choices, over hand-written and generated traces."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.policy.deadline.choose import choose
from orchestrator.replay.optimum import optimum_usd
from orchestrator.replay.playback import replay
from tests.replay.markets import case_in, random_case, trace_of


def places_rented(trace, *args, **kwargs):
    """Replays a case, checks its deadline, and returns each machine's spot zone or "on-demand"."""
    result = replay(trace, case_in(trace, *args, **kwargs), choose)
    assert result.met_deadline
    return [machine.zone if machine.spot else "on-demand" for machine in result.machines]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spells", "no spot", "dies after every cold start", "price spikes"])
def test_a_feasible_deadline_is_never_missed(kind):
    for seed in range(120):
        trace, case = random_case(seed, kind)
        result = replay(trace, case, choose)
        assert result.met_deadline, f"seed {seed}"
        worked_h = sum(max(0, machine.to_h - machine.working_from_h) for machine in result.machines)
        assert worked_h == pytest.approx(case.work_h), f"seed {seed}"
        if seed % 4 == 0:
            assert result.usd >= optimum_usd(trace, case) * (1 - 1e-6), f"seed {seed}"


@pytest.mark.parametrize("seed", range(25))
def test_changing_the_future_changes_nothing_that_the_policy_sees_or_decides_before_it(seed):
    def decisions(trace):
        history = []

        def recorded(now, beliefs):
            history.append((now, beliefs.weights.tobytes(), choose(now, beliefs)))
            return history[-1][2]

        replay(trace, case, recorded)
        return history

    trace, case = random_case(seed)
    original = decisions(trace)
    tick, prices = len(original) // 2, trace.spot_usd_per_hour.copy()
    prices[tick:] = np.where(np.isnan(prices[tick:]), 0.5, np.nan)
    changed = decisions(replace(trace, spot_usd_per_hour=prices))
    assert changed[:tick] == original[:tick]
    assert changed[tick:] != original[tick:]


def test_with_slack_the_policy_waits_out_an_outage():
    assert places_rented(trace_of(0.5, a="2" * 8 + "..." + "2" * 49), 10, 30, 0.2) == ["a", "a"]


def test_the_policy_goes_on_demand_in_time_when_spot_never_returns():
    assert places_rented(trace_of(0.5, a="2" * 8 + "." * 40), 20, 24, 0.2) == ["a", "on-demand"]


def test_the_policy_returns_from_on_demand_to_spot():
    assert places_rented(trace_of(0.25, a="2" * 8 + "." * 60 + "2" * 140), 46, 50, 0.1) == ["a", "on-demand", "a"]


@pytest.mark.parametrize(("checkpoint_gb", "zones"), [(10, ["a", "b"]), (5000, ["a"])])
def test_the_policy_moves_to_a_cheaper_zone_only_if_that_repays_the_transfer(checkpoint_gb, zones):
    assert places_rented(trace_of(0.5, a="4" * 80, b="." * 10 + "3" * 70), 36, 40, 0.1, checkpoint_gb) == zones


def test_the_policy_leaves_a_machine_whose_price_spikes():
    trace = trace_of(0.5, a="1" * 6 + "9" * 10 + "1" * 44, b="2" * 60)
    assert replay(trace, case_in(trace, 20, 30, 0.1), choose).usd < 30


def test_the_policy_learns_to_shun_a_zone_that_keeps_preempting():
    trace = trace_of(0.25, a="33." * 60, b="4" * 180)
    machines = replay(trace, case_in(trace, 40, 44, 0.2), choose).machines
    assert (
        all(machine.spot for machine in machines)
        and sum(machine.to_h - machine.from_h for machine in machines if machine.zone == "b") > 38
    )


@pytest.mark.parametrize("work_h", [0.05, 0.75, 5])
def test_with_time_to_spare_the_policy_still_takes_the_best_zone_at_once(work_h):
    trace = trace_of(0.5, a="2" * 100, b="3" * 100)
    (machine,) = replay(trace, case_in(trace, work_h, 50), choose).machines
    assert (machine.zone, machine.spot, machine.from_h) == ("a", True, 0)


def test_a_machine_that_has_lasted_will_probably_last_and_old_observations_fade():
    def lifetime_h(beliefs):
        return beliefs.outlooks(48, 0.1)[0].lifetime_h

    launched = Beliefs.prior(1).observe(0, up=True)
    flaky = launched
    for _ in range(3):
        flaky = flaky.after(0.2, held=0).observe(0, up=False).after(0.2).observe(0, up=True)
    assert (
        lifetime_h(flaky)
        < lifetime_h(flaky.after(5, held=0))
        < lifetime_h(launched)
        < lifetime_h(launched.after(24, held=0))
    )
    assert lifetime_h(flaky.after(2000)) == pytest.approx(lifetime_h(launched), rel=0.01)
    assert 0 < lifetime_h(launched.after(5000, held=0)) <= 48
