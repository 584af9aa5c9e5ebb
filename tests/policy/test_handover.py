"""When a standby is rented, given up or promoted."""

import pytest

from orchestrator.policy import handover
from orchestrator.policy.actions import CutAllowance, End, Launch, PromoteStandby, Release, SetAllowance, Stop, Wait
from orchestrator.policy.decide import decide
from orchestrator.policy.observation import Liveness
from orchestrator.runs.billing import ledger
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Cancel, Outcome
from orchestrator.runs.records.offers import THIS_COMPUTER
from orchestrator.runs.records.state import Event
from tests.policy.cases import (
    NOW,
    ON_DEMAND,
    SPOT,
    SPOT_NEXT_DOOR,
    attempt,
    candidate,
    heartbeat,
    observation,
    refused,
    spec,
    state,
)

TRAINING = heartbeat(step=100, step_s=14.4, save_s=10, training_since=NOW - 500)
AT_RISK = TRAINING.replace(at_risk_since=NOW - 1)
NOTICED = AT_RISK.replace(notice_at=NOW + 120)
READY = heartbeat(training_since=None, standby=True, ready_at=NOW - 1)
HEARD = Liveness(heard_at=NOW, progressed_at=NOW, answered_at=NOW)


def old(last_heartbeat, ended=None, on=SPOT, expires_at=NOW + 50 * 3600, **fields):
    """Returns the event of the attempt that is handing over."""
    return attempt(1, on, ended, heartbeat=last_heartbeat, gone=False, expires_at=expires_at, **fields)


def standby(last_heartbeat=READY, ended=None, number=2, **fields):
    fields = {"standby": True, "prepared_for": spec().digest, "expires_at": NOW + 3600} | fields
    return attempt(number, SPOT_NEXT_DOOR, ended, heartbeat=last_heartbeat, **fields)


def next_action(*events, **fields):
    """Returns the policy's action, except that a change of allowance counts as a wait."""
    action = decide(observation(*events, **{"standby_liveness": HEARD} | fields))
    return Wait() if isinstance(action, SetAllowance) else action


@pytest.mark.parametrize("warned", [NOTICED, AT_RISK])
def test_a_warned_machine_gets_a_standby_in_another_zone_and_stops_only_once_that_is_ready(warned):
    launch = next_action(old(warned))
    assert (launch.candidate.offer, launch.standby) == (SPOT_NEXT_DOOR.offer, True)
    assert next_action(old(warned), standby(READY.replace(ready_at=None))) == Wait()
    assert next_action(old(warned), standby(READY.replace(at=NOW - 60))) == Wait()
    assert next_action(old(warned), standby()).reason == ("notice" if warned.notice_at else "move")


def test_only_a_notice_is_worth_a_dearer_machine():
    run = spec([SPOT, ON_DEMAND])
    assert next_action(old(AT_RISK), run=run) == Wait()
    assert next_action(old(NOTICED), refused(SPOT), run=run).candidate.offer == ON_DEMAND.offer


def test_a_machine_that_is_warned_from_its_start_first_trains_long_enough_to_repay_its_set_up():
    assert next_action(old(AT_RISK.replace(training_since=NOW - 100))) == Wait()


def test_no_standby_is_rented_for_a_job_that_ends_first_or_on_the_same_computer():
    assert next_action(old(NOTICED.replace(step=998))) == Wait()
    here = SPOT.replace(offer=SPOT.offer.replace(capabilities=THIS_COMPUTER))
    assert next_action(old(NOTICED, on=here), run=spec([here])) == Wait()


def test_a_move_that_finds_no_capacity_keeps_its_machine():
    slow, safe = candidate(hours=8), candidate(spot=False, price=2, hours=8)
    running, run = old(TRAINING.replace(step_s=72), on=slow), spec([slow, safe], budget_usd=200)
    assert next_action(running, run=run).standby
    assert next_action(running, refused(safe), run=run) == Wait()


def test_a_move_that_the_budget_cannot_overlap_keeps_its_machine():
    slow, safe = candidate(hours=8), candidate(spot=False, price=2, hours=8)
    running = old(TRAINING.replace(step_s=72), on=slow, expires_at=NOW + 600)
    move = Stop("move", "", safe)
    assert handover.begin_handover(
        observation(running, run=spec([slow, safe], budget_usd=5)), running.attempt, move
    ).standby
    assert (
        handover.begin_handover(observation(running, run=spec([slow, safe], budget_usd=0.6)), running.attempt, move)
        is None
    )


def test_a_script_is_not_stopped_for_a_mere_warning():
    assert next_action(old(AT_RISK), run=spec(command="python job.py")) == Wait()
    assert next_action(old(NOTICED), run=spec(command="python job.py")).standby


def test_a_machine_whose_standby_was_lost_during_its_last_save_goes_on():
    saved, lost = AT_RISK.replace(outcome=Outcome(kind="stopped", stop_reason="move")), standby(ended="preempted")
    assert next_action(old(saved, "moved"), lost).on.name == "m1"
    assert isinstance(next_action(old(saved.replace(at=NOW - 600), "moved"), lost), Release)


def test_an_allowance_that_is_given_back_counts_only_once_the_worker_confirms_it():
    run, holds_all = spec(budget_usd=6), old(NOTICED, expires_at=NOW + 5.5 * 3600)
    cut = decide(observation(holds_all, run=run))
    assert isinstance(cut, CutAllowance) and NOW + 3600 < cut.expires_at < NOW + 3 * 3600
    asked = Event(machine=cut.machine.replace(cut_to=cut.expires_at, cuts=1))
    assert decide(observation(holds_all, asked, run=run)) == Wait()
    confirmed = old(NOTICED.replace(cuts=1))
    assert decide(observation(confirmed, asked, run=run)) == SetAllowance(asked.machine, cut.expires_at)
    launch = decide(observation(old(NOTICED, expires_at=cut.expires_at), run=run))
    assert launch.expires_at == pytest.approx(cut.expires_at)
    withdrawn = decide(observation(holds_all, asked, run=run, now=cut.expires_at))
    assert withdrawn == SetAllowance(asked.machine, cut.machine.expires_at)


@pytest.mark.parametrize(
    ("second", "fields", "ending"),
    [
        (standby(), {"cancel": Cancel()}, "cancelled"),
        (standby(prepared_for="other settings"), {}, "cancelled"),
        (standby(READY.replace(ready_at=NOW - 1100)), {}, "cancelled"),
        (standby(READY.replace(ready_at=None), started_at=NOW - 2000), {}, "hung"),
        (standby(READY.replace(at_risk_since=NOW)), {}, "preempted"),
        (standby(READY.replace(outcome=Outcome(kind="bad_host"))), {}, "bad_host"),
        (standby(), {"standby_liveness": Liveness(presence=Presence.GONE)}, "preempted"),
    ],
)
def test_an_unusable_standby_is_given_up_and_the_attempt_goes_on(second, fields, ending):
    action = next_action(old(AT_RISK), second, **fields)
    assert (type(action), action.ending, action.standby) == (End, ending, True)
    assert next_action(old(AT_RISK), standby(ended=ending, gone=False)) == Release(standby().machine)


def test_standbys_that_keep_failing_are_tried_less_and_less():
    failed = [standby(None, "bad_host", number, ended_at=NOW - 700) for number in range(2, 6)]
    assert isinstance(next_action(old(NOTICED), *failed[:3]), Launch)
    assert next_action(old(NOTICED), *failed) == Wait()
    assert next_action(old(NOTICED), *failed, run=spec([ON_DEMAND])).standby


@pytest.mark.parametrize("last_heartbeat", [READY, None])
@pytest.mark.parametrize(
    ("ended", "takes_over"),
    [("preempted", True), ("moved", True), ("succeeded", False), ("failed", False), ("out_of_memory", False)],
)
def test_the_standby_takes_over_only_where_the_next_attempt_runs_as_the_last_did(last_heartbeat, ended, takes_over):
    action = next_action(old(NOTICED, ended), standby(last_heartbeat))
    assert action == PromoteStandby() if takes_over else action.standby


@pytest.mark.parametrize(("cause", "takes_over"), [("machine", True), ("disk", False)])
def test_the_standby_is_the_one_more_machine_that_is_tried_after_a_machine_error(cause, takes_over):
    action = next_action(old(AT_RISK.replace(outcome=Outcome(kind="error", cause=cause)), "failed"), standby())
    assert action == PromoteStandby() if takes_over else action.standby


def test_no_standby_takes_over_from_a_job_that_has_made_its_last_step():
    assert next_action(old(AT_RISK.replace(step=1000)), standby()) == End(
        "cancelled", "The last step is done.", standby=True
    )


def test_a_stop_that_is_not_obeyed_under_notice_ends_as_a_preemption():
    ignored = Liveness(heard_at=NOW, progressed_at=NOW, stop="notice", stop_at=NOW - 300)
    assert isinstance(next_action(old(NOTICED), standby(), liveness=ignored), End)
    assert not isinstance(
        next_action(old(NOTICED), standby(), liveness=Liveness(NOW, NOW, stop="notice", stop_at=NOW)), Stop
    )


def test_a_standby_that_was_given_up_is_billed_as_set_up_with_its_downloads():
    dropped = standby(READY.replace(downloaded_bytes=2_000_000_000), "cancelled")
    dropped = dropped.replace(
        attempt=dropped.attempt.replace(candidate=SPOT_NEXT_DOOR.replace(download_usd_per_gb=0.09))
    )
    alone, both = (ledger.bill(spec(), state(old(TRAINING), *more), NOW) for more in ([], [dropped]))
    assert (both.setup_usd - alone.setup_usd, both.transfer_usd) == pytest.approx((1.1 / 6, 0.18))


def test_the_wait_of_a_standby_is_no_part_of_its_set_up():
    last_heartbeat = heartbeat(ready_at=NOW - 500, training_since=NOW - 95)
    assert attempt(2, SPOT, heartbeat=last_heartbeat, took_over_at=NOW - 100).attempt.setup_s == 105
