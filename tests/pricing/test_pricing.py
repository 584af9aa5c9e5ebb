"""Tests how the ledger and the allowances count disks, soft deletion and readings of a spot price."""

import random

import pytest

from orchestrator.policy.decide import decide
from orchestrator.pricing import spot
from orchestrator.runs.billing import ledger
from orchestrator.runs.billing.stages import goodput
from tests.policy.cases import NOW, attempt, candidate, heartbeat, observation, spec, state


def test_a_long_lived_machine_keeps_a_small_record_and_an_exact_cost():
    rng, machine = random.Random(0), attempt(1, candidate("nebius")).machine
    prices = [rng.uniform(0.5, 2) for _ in range(500)]
    history = [(machine.began_at + 900 * number, price) for number, price in enumerate(prices)]
    machine = spot.with_history(machine, history, end := machine.began_at + 900 * len(prices))
    assert len(machine.price_spans) < 50
    assert ledger.machine_usd(machine, end) == pytest.approx(sum(prices) / 4)


def test_a_machine_with_no_recorded_price_ceiling_has_no_price_uncertainty():
    machine = spot.with_reading(attempt(1, candidate("nebius")).machine, 1.0, NOW + 36_000)
    assert ledger.price_uncertainty_usd(machine, NOW + 40_000) == 0


def test_a_fixed_price_is_taken_where_the_budget_could_not_start_a_spot_machine_at_its_ceiling():
    cheap, fixed = candidate("gcp", hours=0.05, setup_hours=0.1), candidate("lambda", spot=False, price=1.2, hours=0.05)
    fixed = fixed.replace(setup_hours=0.1)
    cheap = cheap.replace(offer=cheap.offer.replace(max_usd_per_hour=5.0))
    assert decide(observation(run=spec([cheap, fixed], budget_usd=0.5))).candidate.offer.provider == "lambda"
    assert decide(observation(run=spec([cheap, fixed], budget_usd=5))).candidate.offer.spot


def test_a_disk_that_grows_after_a_full_one_is_priced_at_its_new_size():
    small = candidate("verda", spot=False, disk_gb=500)
    full = attempt(1, small, "failed", heartbeat=heartbeat(outcome={"kind": "error", "cause": "disk"}))
    launch = decide(observation(full, run=spec([small])))
    assert launch.candidate.offer.disk_usd_per_hour == pytest.approx(1000 * 0.2 / 730)


def test_soft_deletion_is_billed_as_storage_and_spends_the_allowance():
    on_gcs = candidate(spot=False, price=0.0, soft_delete_usd_per_gb=0.005, upload_usd_per_gb=0.02)
    run_state = state(attempt(1, on_gcs, heartbeat=heartbeat(uploaded_bytes=1000 * 10**9)))
    bill = ledger.bill(spec([on_gcs]), run_state, NOW)
    assert (bill.storage_usd, bill.transfer_usd) == pytest.approx((5, 20))
    assert run_state.attempts[0].heartbeat.transfer_usd(on_gcs) == pytest.approx(25)


def test_goodput_is_in_hours_whatever_the_prices_were():
    event = attempt(1, candidate("nebius"), heartbeat=heartbeat(step=100, stepped_at=NOW))
    machine = event.machine.replace(offer=event.machine.offer.replace(disk_usd_per_hour=3.0))
    machine = spot.with_reading(machine, 9.0, NOW - 300)
    assert goodput(spec(), state(event.replace(machine=machine)), NOW) == pytest.approx(400 / 600)
