"""A refusal rules out what it covers, and nothing else."""

import pytest

from orchestrator.policy.actions import Conclude, Launch, SetAllowance, Wait
from orchestrator.policy.decide import decide
from orchestrator.runs.records.refusals import RefusedLaunch, Scope
from orchestrator.runs.records.state import Event
from tests.policy.cases import NOW, attempt, candidate, heartbeat, observation, refused, spec, state

EAST, EAST_2, EAST_3 = (candidate(region="east", zone=f"east-{n}", price=1 + n / 100) for n in range(3))
WEST, EAST_ON_DEMAND = candidate(region="west", price=1.2), candidate(region="east", spot=False, price=1.1)
ELSEWHERE = candidate("b", price=1.9)
RUN = spec([EAST, EAST_2, EAST_3, EAST_ON_DEMAND, WEST, ELSEWHERE])


def next_candidate(*events, run=RUN, **fields):
    action = decide(observation(*events, run=run, **fields))
    assert isinstance(action, Launch), action
    return action.candidate


def test_a_quota_leaves_other_markets_and_regions_open():
    assert next_candidate(refused(EAST, "quota", scope=Scope(region="east", spot=True))) == EAST_ON_DEMAND
    assert next_candidate(refused(EAST, "denied", scope=Scope(region="east"))) == WEST
    assert next_candidate(refused(EAST, "denied", scope=Scope()), now=NOW + 3000) == ELSEWHERE


def test_a_quota_that_the_first_release_stored_still_covers_its_provider():
    stored = RefusedLaunch.model_validate({"offer": {"provider": "a"}, "kind": "quota", "at": NOW})
    assert next_candidate(Event(refused=stored)) == ELSEWHERE


def test_a_quota_that_the_machine_before_was_still_using_is_tried_again():
    events = attempt(1, EAST, "preempted"), refused(EAST_2, "quota", NOW + 5, Scope(region="east", spot=True))
    assert next_candidate(*events, run=spec([EAST, EAST_2]), now=NOW + 3000).offer.region == "east"


@pytest.mark.parametrize("minutes", [6, 20, 50])
def test_a_quota_is_tried_again_while_a_deleted_machine_may_still_be_shutting_down(minutes):
    quota = refused(EAST, "quota", NOW + 60 * minutes, Scope(region="east", spot=True))
    assert next_candidate(attempt(1, EAST, "preempted"), quota, run=spec([EAST]), now=NOW + 60 * minutes + 601) == EAST


def test_a_quota_that_an_earlier_runs_machine_was_still_using_is_tried_again():
    quota, earlier = refused(EAST, "quota", NOW + 600, Scope(region="east")), state(attempt(1, EAST, "succeeded"))
    assert next_candidate(quota, run=spec([EAST]), now=NOW + 1300, history=[earlier]) == EAST


def test_a_quota_that_outlasts_any_shutdown_rules_its_region_out():
    quota = refused(EAST, "quota", NOW + 3700, Scope(region="east", spot=True))
    assert (
        next_candidate(attempt(1, EAST, "preempted"), quota, run=spec([EAST, ELSEWHERE]), now=NOW + 4400) == ELSEWHERE
    )


def test_an_unrecognised_error_is_tried_three_times_and_then_shown():
    run = spec([EAST])
    assert isinstance(decide(observation(refused(EAST, "rejected"), run=run)), Wait)
    assert next_candidate(*[refused(EAST, "rejected")] * 2, run=run, now=NOW + 601) == EAST
    ending = decide(observation(*[refused(EAST, "rejected")] * 3, run=run, now=NOW + 601))
    assert ending == Conclude("failed", "No way to run is left.\na/east: rejected!")


def test_unrecognised_errors_in_three_regions_give_the_provider_up():
    regions = [candidate(region=f"r{n}") for n in range(5)]
    run, rejections = (
        spec([*regions, ELSEWHERE]),
        [refused(offered, "rejected") for offered in regions for _ in range(3)],
    )
    assert next_candidate(*rejections[:6], run=run, now=NOW + 601).offer.region == "r2"
    assert next_candidate(*rejections[:9], run=run, now=NOW + 601) == ELSEWHERE


def test_an_allowance_follows_the_price_that_is_paid():
    running = attempt(1, EAST, heartbeat=heartbeat(), expires_at=NOW + 600)
    dearer = running.replace(machine=running.machine.replace(offer=EAST.offer.replace(usd_per_hour=1.2)))
    extend = decide(observation(dearer, run=spec([EAST], budget_usd=5)))
    assert isinstance(extend, SetAllowance)
    assert round((extend.expires_at - NOW + 600) / 3600 * 1.2, 6) == 5 - 1.2 / 4
