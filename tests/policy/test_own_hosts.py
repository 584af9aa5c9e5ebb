"""An own host comes first while it is free, reachable and fast enough, and then the cloud, within the budget."""

import pytest

from orchestrator.experiments.group_runner import estimate_usd, share_usd
from orchestrator.policy import carry_over
from orchestrator.policy.actions import Conclude, Launch, Release, Wait
from orchestrator.policy.decide import decide
from orchestrator.runs.records.messages import Cancel, Outcome
from orchestrator.runs.records.offers import Capabilities, HostAllocation
from orchestrator.runs.records.state import Event
from tests.policy.cases import NOW, ON_DEMAND, SPOT, attempt, candidate, heartbeat, observation, refused, spec, state


def host(count=1, price=0.0, hours=10.0, **fields):
    base = candidate("host", None, region="me@box", spot=False, price=price, hours=hours, **fields)
    allocation = HostAllocation(folder="~", gpu_uuids=("a", "b"), gpu_gib=24, capability=8.9, disk_gb=500)
    return base.replace(
        offer=base.offer.replace(
            gpu_count=count, allocation=allocation, capabilities=Capabilities(billed=price > 0, owned=True)
        )
    )


ONE, TWO = host(), host(2, hours=6.0)
ALL = (SPOT, ON_DEMAND, ONE, TWO)


def launched(*events, run=None, **fields):
    action = decide(observation(*events, run=run or spec(ALL), **fields))
    assert isinstance(action, Launch), action
    return action


def due_in(hours, market="auto", **fields):
    return spec(ALL, compute={"market": market}, **fields).replace(deadline_at=NOW + hours * 3600)


@pytest.mark.parametrize("market", ["auto", "spot", "on-demand", "deadline"])
def test_a_free_host_comes_first_on_any_market_unless_it_would_be_late(market):
    assert (launched(run=due_in(20, market)).candidate, launched(run=due_in(20, market)).expires_at) == (TWO, None)
    assert not launched(run=due_in(5.9, market)).candidate.offer.allocation


def test_the_buckets_charges_do_not_send_a_run_away_from_a_free_host():
    assert launched(run=spec([SPOT, host(fixed_usd=50)])).candidate.offer.allocation


def test_a_host_with_a_price_is_weighed_by_it_and_held_to_the_budget():
    assert launched(run=spec([SPOT, host(price=0.5)])).candidate == SPOT
    cheap = launched(run=spec([SPOT, host(price=0.3)], budget_usd=3.5))
    assert cheap.candidate.offer.allocation and (cheap.expires_at - NOW) / 3600 * 0.3 < 3.5


def test_a_busy_host_gives_way_to_its_fewer_gpus_and_then_to_the_cloud():
    assert launched(refused(TWO)).candidate == ONE
    assert launched(refused(TWO), refused(ONE)).candidate == SPOT
    assert isinstance(decide(observation(refused(ONE), run=spec([ONE], budget_usd=None))), Wait)


def test_a_host_that_went_away_is_tried_again_only_after_the_next_machine():
    lost = attempt(1, TWO, "preempted", heartbeat=heartbeat())
    assert launched(lost).candidate == SPOT
    assert (
        launched(lost, attempt(2, SPOT, "preempted", heartbeat=heartbeat(), ended_at=NOW + 50), now=NOW + 60).candidate
        == TWO
    )


def test_a_run_leaves_a_lost_host_only_if_the_budget_pays_for_the_rest_and_otherwise_waits():
    lost = attempt(1, TWO, "preempted", heartbeat=heartbeat())
    assert (launched(lost, run=spec(ALL, budget_usd=6)).expires_at - NOW) / 3600 * SPOT.offer.usd_per_hour < 6
    for run in (spec(ALL, budget_usd=2), spec([TWO, candidate(hours=0.001)], budget_usd=0.01)):
        assert isinstance(decide(observation(lost, run=run)), Wait)
        assert launched(lost, run=run, now=NOW + 60).candidate == TWO
    priced = host(price=0.4)
    assert isinstance(decide(observation(refused(priced), run=spec([priced, candidate(hours=50)], budget_usd=5))), Wait)


@pytest.mark.parametrize(("ended", "cause"), [("failed", "disk"), ("failed", "machine"), ("hung", None)])
def test_a_fault_on_a_host_is_not_tried_again_on_fewer_of_its_gpus(ended, cause):
    last = heartbeat(outcome=Outcome(kind="error" if cause else "hung", cause=cause))
    assert launched(attempt(1, TWO, ended, heartbeat=last), run=spec(ALL, compute={"disk_gb": 100})).candidate == SPOT


def test_a_run_that_has_trained_in_bf16_does_not_return_to_a_host_with_only_fp16():
    old = ONE.replace(execution=ONE.execution.replace(precision="fp16"))
    assert launched(run=spec([old, SPOT])).candidate == old
    assert launched(attempt(1, SPOT, "preempted", heartbeat=heartbeat(step=5)), run=spec([old, SPOT])).candidate == SPOT


def test_a_sweeps_trial_is_never_too_dear_while_it_can_wait_for_a_host():
    assert (estimate_usd(spec(ALL)), estimate_usd(spec([SPOT]))) == (0, 4)
    assert share_usd(1.0, [0.0] * 8, 2) > 0


def test_after_a_crash_the_run_waits_for_its_own_gpus_and_rents_nothing():
    crashed = attempt(1, TWO, "crashed", gone=False, heartbeat=heartbeat())
    assert decide(observation(crashed, run=spec(ALL), release_after={"m1": float("inf")})) == Wait()
    assert launched(attempt(1, TWO, "crashed", heartbeat=heartbeat())).candidate == TWO


def test_a_host_that_proves_too_slow_for_the_deadline_hands_over_to_a_machine_that_is_not():
    slow = attempt(1, TWO, heartbeat=heartbeat(step=20, step_s=3 * 6 * 3.6), expires_at=None)
    assert decide(observation(slow, run=spec(ALL))) == Wait()
    assert decide(observation(slow, run=due_in(19))) == Wait()
    for market in ("auto", "deadline"):
        move = launched(slow, run=due_in(8, market))
        assert (move.candidate, move.standby) == (SPOT, True) and "too slow for the deadline" in move.why
    assert "may miss the deadline" in decide(observation(slow, run=due_in(8, budget_usd=1))).why


def test_a_hosts_slowness_is_not_held_against_the_cloud():
    slow = attempt(1, TWO, "preempted", heartbeat=heartbeat(step=20, step_s=3 * 6 * 3.6))
    hours = [
        corrected.work_hours for corrected in carry_over.candidates_at_measured_speed(spec(ALL), state(slow).attempts)
    ]
    assert hours == pytest.approx([4, 4, 30, 18])


def test_a_full_disk_on_a_host_moves_the_run_only_where_a_cloud_was_agreed_to():
    full = attempt(1, ONE, "failed", message="Full.", heartbeat=heartbeat(outcome=Outcome(kind="error", cause="disk")))
    assert launched(full, run=spec([ONE, SPOT])).candidate.offer == SPOT.offer
    assert decide(observation(full, run=spec([ONE], budget_usd=None))) == Conclude("failed", "Full.")


class TestKeepingAFailedMachine:
    def failed(self, cause=None, **fields):
        last = heartbeat(outcome=Outcome(kind="error", cause=cause), stays_until=NOW + 600)
        return attempt(1, SPOT, "failed", gone=False, message="Boom.", heartbeat=last, **fields)

    def test_the_machine_is_kept_until_its_time_a_cancel_or_the_end_of_its_allowance(self):
        assert decide(observation(self.failed())) == Conclude("failed", "Boom.")
        over = Event(verdict="failed")
        assert "orch ssh run" in decide(observation(self.failed(), over, now=NOW + 599)).why
        assert isinstance(decide(observation(self.failed(), over, now=NOW + 600)), Release)
        assert isinstance(decide(observation(self.failed(), over, cancel=Cancel())), Release)
        assert isinstance(decide(observation(self.failed(expires_at=NOW + 100), over, now=NOW + 100)), Release)

    def test_the_machine_is_released_at_once_if_the_run_goes_on(self):
        assert isinstance(decide(observation(self.failed("machine"))), Release)
        resumed = Event(resumed=True, at=NOW + 1)
        assert isinstance(decide(observation(self.failed(), Event(verdict="failed"), resumed, now=NOW + 2)), Release)
