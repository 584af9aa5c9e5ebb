"""How a run's bill is computed from its state."""

import pytest

from orchestrator.runs.billing import ledger
from orchestrator.runs.records.state import Event
from tests.policy.cases import NOW, SPOT, attempt, candidate, heartbeat, spec, state


def test_the_bill_splits_into_set_up_useful_and_redone_work():
    # Each machine is billed for 600 s at $3.60/h, and trains for 400 s.
    spot, on_demand = candidate(price=3.6, upload_usd_per_gb=0.1), candidate(spot=False, price=7.2)
    first = heartbeat(step=400, stepped_at=NOW, tokens=4_000_000, uploaded_bytes=2 * 10**9)
    second = heartbeat(step=1000, stepped_at=NOW, tokens=7_000_000)
    run = state(
        attempt(1, spot, "preempted", heartbeat=first), attempt(2, spot, "succeeded", from_step=300, heartbeat=second)
    )
    bill = ledger.bill(spec([spot, on_demand]), run, NOW)
    assert bill.parts == pytest.approx(
        {"set-up": 0.4, "useful work": 0.7, "redone work": 0.1, "supervisor": 0, "storage": 0, "transfer": 0.2}
    )
    assert bill.total_usd == pytest.approx(ledger.spent_usd(spec(), run, NOW)) == pytest.approx(1.4)
    assert (bill.usd_per_step, bill.usd_per_million_tokens) == pytest.approx((0.0014, 0.14))
    assert bill.saving_usd == pytest.approx((200 + 700) * 0.002 + 0.2 - 1.4)


def test_work_past_the_last_checkpoint_of_a_stopped_run_is_not_useful():
    run = state(
        attempt(1, candidate(price=3.6), "hung", heartbeat=heartbeat(step=100, stepped_at=NOW)),
        Event(checkpoint_step=25),
    )
    bill = ledger.bill(spec(), run, NOW)
    assert (bill.useful_usd, bill.redone_usd) == pytest.approx((0.1, 0.3))


def test_a_machine_counts_until_the_provider_says_otherwise():
    asked = attempt(1, SPOT).machine.replace(billed_from=None, answered=False)
    assert ledger.machine_usd(asked, NOW + 3000) == pytest.approx(1)
    assert ledger.machine_usd(asked.replace(answered=True, unconfirmed_until=NOW), NOW + 3000) == pytest.approx(1)
    assert ledger.machine_usd(asked.replace(answered=True), NOW + 3000) == 0


def test_storage_is_the_kept_checkpoints_for_the_length_of_the_run():
    run = state(attempt(1, SPOT, heartbeat=heartbeat(checkpoint_bytes=365 * 10**9)))
    assert ledger.storage_usd(spec().replace(storage_usd_per_gb_month=0.02), run, NOW) == pytest.approx(0.04)
