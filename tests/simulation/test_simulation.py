"""The real supervisor keeps its invariants under random failures, and the simulation catches bugs that are put in."""

import re

import pytest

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
RARE = {
    "the supervisor is away for longer than the wait for capacity, before its first try": 1318,
    "the store is down while a worker has to stop": 4023,
    "egress makes a spot machine's saves too rare for the deadline": 5172,
    "a cancelled worker trains on and uploads while the supervisor is dead": 21475,
    "the supervisor sleeps just before its orders, and the run is deleted": 21720,
    "it sleeps in a renewal, and a successor comes, launches, dies and loses its claim": 49676,
    "a machine exits during a long outage of the store, with no supervisor": 58255,
    "a machine comes and goes within an outage of the store": 110915,
}


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, 50))
def test_no_leak_no_overspend_no_lost_commit_and_every_feasible_run_finishes(first):
    for seed in range(first, first + 50):
        try:
            Scenario(seed).run()
        except AssertionError as error:
            pytest.fail(f"{error}. Replay it with: python -m tests.simulation {seed}")


@pytest.mark.parametrize("story", RARE)
def test_a_rare_story_ends_well(timeline):
    assert Scenario(RARE[timeline]).run().state.finished


def test_a_seed_replays_exactly():
    assert Scenario(7).run().bucket.keys == Scenario(7).run().bucket.keys
    assert Scenario(7).run().timeline() == Scenario(7).run().timeline() != Scenario(8).run().timeline()


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_catches_a_bug_in_the_supervisor(fault):
    Scenario(SEEDS[fault]).run()
    caught = re.search(FAULTS[fault][3], error_with(fault, SEEDS[fault]))
    assert caught, f"Find another seed with: python -m tests.simulation.sabotage {fault!r}"
