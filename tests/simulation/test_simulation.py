"""The real supervisor keeps its invariants under random failures, and the simulation catches bugs that are put in."""

import re

import pytest

from tests.simulation.rare_situations import SITUATIONS, run_observed
from tests.simulation.sabotage import FAULTS, error_with
from tests.simulation.scenario import Scenario

# Each bug of sabotage.py is caught by the seed that is given here.
SEEDS = {
    "trusts any release": 9,
    "ignores the budget": 20,
    "trusts silence": 9,
    "lets a boot outlast the allowance": 244,
    "lets a boot outlast the allowance in an outage": 222,
    "trusts its own clock": 1551,
    "wakes up and goes on": 15,
    "fails at a damaged record": 1,
    "trusts a journal that has lost events": 415,
    "takes a rewrite for progress": 2506,
    "gives up on a short denial": 18,
    "counts on the listed price": 6012,
    "counts on a cap that it never sends": 531,
    "forgets what a price may have been while it was away": 2198,
    "leaves disks off the bill": 68,
}


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, 50))
def test_no_leak_no_overspend_no_lost_commit_and_every_feasible_run_finishes(first):
    for seed in range(first, first + 50):
        try:
            Scenario(seed).run()
        except AssertionError as error:
            pytest.fail(f"{error}. Replay it with: python -m tests.simulation {seed}")


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_rare_situation_occurs_and_the_run_ends_well(situation):
    force, occurred = SITUATIONS[situation]
    scenario = run_observed(force())
    assert occurred(scenario), scenario.timeline()
    assert scenario.state.finished


def test_the_predicates_of_rare_situations_are_false_of_ordinary_seeds():
    """A change to the supervisor can give any one seed a rare situation, so each predicate is allowed one."""
    scenarios = [run_observed(Scenario(seed)) for seed in range(21)]
    assert [situation for situation, (_, occurred) in SITUATIONS.items() if sum(map(occurred, scenarios)) > 1] == []


def test_a_seed_replays_exactly():
    assert Scenario(7).run().bucket.keys == Scenario(7).run().bucket.keys
    assert Scenario(7).run().timeline() == Scenario(7).run().timeline() != Scenario(8).run().timeline()


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_catches_a_bug_in_the_supervisor(fault):
    Scenario(SEEDS[fault]).run()
    caught = re.search(FAULTS[fault][3], error_with(fault, SEEDS[fault]))
    assert caught, f"Find another seed with: python -m tests.simulation.sabotage {fault!r}"
