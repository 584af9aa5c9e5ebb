"""In the simulation, a run with `train.steps: auto` ends cooled down and within its limits, and uses most of them."""

import statistics

import pytest

from tests.simulation.auto_steps import AutoScenario, PreemptedScenario

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("laptop_off", "least_used"), [(False, 0.9), (True, 0.6)])
def test_through_preemptions_and_moving_prices(laptop_off, least_used):
    scenarios = [PreemptedScenario(seed, laptop_off).run() for seed in range(12)]
    used = [max(scenario.budget_used, scenario.time_used) for scenario in scenarios]
    assert {scenario.state.state for scenario in scenarios} == {"succeeded"}
    assert max(used) <= 1 and statistics.median(used) >= least_used
    assert any(len(scenario.state.cooldown(scenario.spec).descents) > 1 for scenario in scenarios)


def test_under_every_other_fault_the_usual_invariants_hold():
    for seed in range(12, 24):
        try:
            AutoScenario(seed).run()
        except AssertionError as error:
            pytest.fail(f"{error}. Replay it with: python -m tests.simulation auto {seed}")
