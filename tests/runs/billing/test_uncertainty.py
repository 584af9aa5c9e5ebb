"""The range that a bill is given when nobody saw a machine's start, end or price."""

import pytest

from orchestrator.runs.billing import ledger
from orchestrator.runs.billing.uncertainty import bill_range
from orchestrator.runs.records.state import Event
from tests.policy.cases import NOW, SPOT, attempt, heartbeat, spec, state

USD_PER_S = SPOT.offer.usd_per_hour / 3600


@pytest.mark.parametrize(
    ("facts", "seconds", "reason"),
    [
        ({"created_at": NOW - 600}, (600, 600), None),
        ({}, (500, 600), "did not see when it was made"),
        ({"created_at": NOW - 600, "gone_by": NOW}, (400, 600), "nobody saw when it went"),
        ({"created_at": NOW - 600, "billed_until": None, "gone_at": None}, (400, 600), "no supervisor is watching"),
        ({"created_at": NOW - 600, "priced": False}, (480, 750), "not asked for its price"),
    ],
)
def test_what_nobody_saw_makes_a_range(facts, seconds, reason):
    event = attempt(1, SPOT, "preempted", heartbeat=heartbeat(at=NOW - 200))
    run = state(event, Event(machine=event.machine.replace(**facts)))
    bounds = bill_range(run, ledger.spent_usd(spec(), run, NOW), NOW, supervised=False)
    assert (bounds.low_usd / USD_PER_S, bounds.high_usd / USD_PER_S) == pytest.approx(seconds)
    assert [reason in text for text in bounds.reasons] == ([True] if reason else [])
