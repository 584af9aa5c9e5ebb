"""Tests which machine a run with `train.steps: auto` rents, and the limits in time that its job is given."""

import pytest

from orchestrator.policy.actions import Conclude, End, Launch, Wait
from orchestrator.policy.auto_steps import time_limits, worth_sending
from orchestrator.policy.decide import decide
from orchestrator.runs.records.state import Event
from tests.policy.cases import NOW, attempt, candidate, heartbeat, observation, refused, spec

CHEAP = candidate(price=1.0, hours=1000, setup_hours=0.1)
FAST = candidate("b", spot=False, price=8.0, hours=250, setup_hours=0.1)


def auto(budget_usd, deadline_h=None, candidates=(CHEAP, FAST), **recipe):
    run = spec(candidates, budget_usd, train={"steps": "auto", "schedule": "wsd"}, **recipe)
    return run.replace(created_at=NOW, deadline_at=deadline_h and NOW + 3600 * deadline_h)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (auto(10), CHEAP),
        (auto(10, deadline_h=1.5), FAST),
        (auto(100), FAST),  # Spot would run for longer than the 12-hour rule allows.
        (auto(100, compute={"market": "spot"}), CHEAP),
        (auto(100, 200, compute={"market": "deadline"}), CHEAP),
    ],
)
def test_the_machine_that_trains_the_most_is_rented(run, expected):
    assert decide(observation(run=run)).candidate.offer.key == expected.offer.key


def test_a_much_dearer_machine_is_rented_only_after_a_wait_or_when_the_deadline_presses():
    def after(seconds, run):
        refusals = [refused(CHEAP, at=NOW + at) for at in (*range(0, seconds, 600), seconds)]
        return decide(observation(*refusals, run=run, now=NOW + seconds + 1))

    assert isinstance(after(600, auto(10)), Wait)
    assert after(3700, auto(10)).candidate.offer.key == FAST.offer.key
    assert after(600, auto(10, deadline_h=4)).candidate.offer.key == FAST.offer.key
    slower = candidate("b", spot=False, price=2.0, hours=1600, setup_hours=0.1)
    assert isinstance(after(60, auto(100, 1, (CHEAP, slower))), Wait)
    assert after(200, auto(100, 1, (CHEAP, slower))).candidate.offer.key == slower.offer.key


def test_nothing_starts_or_goes_on_starting_when_the_deadline_leaves_no_time():
    conclusion = decide(observation(run=auto(100, deadline_h=0.05)))
    assert isinstance(conclusion, Conclude) and "deadline" in conclusion.message
    assert isinstance(decide(observation(run=auto(100, deadline_h=0.2))), Launch)
    assert isinstance(decide(observation(attempt(1, CHEAP), run=auto(100, 1e-6))), End)
    assert not isinstance(decide(observation(attempt(1, CHEAP, heartbeat=heartbeat()), run=auto(100, 1e-6))), End)


def test_the_budget_limit_follows_the_price_and_is_sent_again_only_when_it_matters():
    def budget_limit(usd_per_hour, later_s=0):
        event = attempt(1, CHEAP, heartbeat=heartbeat(), expires_at=NOW + 8 * 3600)
        machine = event.machine.replace(offer=CHEAP.offer.replace(usd_per_hour=usd_per_hour), priced=True)
        return time_limits(observation(event, Event(machine=machine), run=auto(10), now=NOW + later_s), event.attempt)

    (limit,), (dearer,) = sent, _ = budget_limit(1.0), budget_limit(2.0)
    assert (limit.ends_at - NOW) / 3600 == pytest.approx(10 - 600 / 3600 - 0.25, abs=0.01)
    assert (dearer.ends_at - NOW) / 3600 == pytest.approx(5 - 600 / 3600 - 0.25, abs=0.01)
    assert limit.valid_until == NOW + 2 * 3600
    assert worth_sending(sent, budget_limit(1.0, 600), NOW + 600) is sent
    assert worth_sending(sent, budget_limit(1.0, 3600), NOW + 3600) is not sent
    assert worth_sending(sent, (dearer,), NOW) == (dearer,)
    assert time_limits(observation(event := attempt(1, CHEAP)), event.attempt) == ()


def test_the_supervisor_also_takes_the_faster_of_two_machines_that_cost_about_the_same():
    slow, fast = candidate(price=1.0, hours=8), candidate("b", price=4.1, hours=2)
    assert decide(observation(run=spec((slow, fast)))).candidate.offer.key == fast.offer.key
    dear = candidate("b", price=4.5, hours=2)
    assert decide(observation(run=spec((slow, dear)))).candidate.offer.key == slow.offer.key
