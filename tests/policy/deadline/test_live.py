"""What a live run adds to the deadline policy: margins, history and estimates."""

import pytest

from orchestrator.policy.deadline.history import preemptions_per_hour
from orchestrator.policy.deadline.live import advise, likely_saving_usd
from tests.policy.cases import NOW, attempt, candidate, heartbeat, refused, spec, state

SPOT = candidate(price=1.0, hours=20, setup_hours=0.1)
NEXT_DOOR = candidate(zone="z2", price=1.05, hours=20, setup_hours=0.1)
ON_DEMAND = candidate(spot=False, price=4.0, hours=20, setup_hours=0.1)
FAST = candidate("b", spot=False, price=12.0, hours=10, setup_hours=0.1, gib=80)


def advice(left_h, *events, usable=(SPOT, ON_DEMAND), history=(), **recipe):
    """Returns the policy's advice with `left_h` hours left until the deadline."""
    run = spec((SPOT, NEXT_DOOR, ON_DEMAND, FAST), **recipe).replace(deadline_at=NOW + left_h * 3600)
    return advise(run, state(*events), usable, NOW, history)


def halfway(on, saved_step=500, **fields):
    """Returns the event of an attempt that has ten hours of work left."""
    return attempt(1, on, heartbeat=heartbeat(step=500, step_s=72, **fields)).replace(checkpoint_step=saved_step)


def test_an_estimated_speed_gets_a_wider_margin_than_a_measured_one():
    lost = attempt(1, SPOT, "preempted")
    assert advice(32, lost).candidate == SPOT
    assert advice(28, lost).candidate == ON_DEMAND
    assert advice(24, lost, usable=[SPOT.replace(measured=True), ON_DEMAND.replace(measured=True)]).candidate.offer.spot


def test_the_first_machine_may_be_spot_if_it_will_measure_the_speed():
    assert (advice(22).candidate, advice(20.5).candidate) == (SPOT, ON_DEMAND)
    stepless = spec((SPOT, ON_DEMAND)).replace(deadline_at=NOW + 22 * 3600, total_steps=None)
    assert advise(stepless, state(), [SPOT, ON_DEMAND], NOW).candidate == ON_DEMAND


def test_a_spot_machine_saves_more_often_as_slack_shrinks():
    assert [advice(left_h, halfway(SPOT)).save_every_s for left_h in (60, 20, 13, 11.5)] == [None, 780, 180, 60]
    assert advice(11, halfway(ON_DEMAND)).save_every_s is None


def test_slow_saves_and_costly_egress_limit_how_often_a_machine_saves():
    assert advice(13, halfway(SPOT, save_s=150)).save_every_s == 300
    assert advice(13, halfway(SPOT, save_s=30), command="train").save_every_s == 600
    # Spot saves $3 an hour, and a tenth of that pays for three uploads an hour.
    costly_egress = SPOT.replace(checkpoint_gb=1, upload_usd_per_gb=0.1)
    assert advice(13, halfway(costly_egress), usable=[costly_egress, ON_DEMAND]).save_every_s == 1200


def test_a_run_moves_off_spot_before_unsaved_work_could_cost_the_deadline():
    assert advice(12, halfway(SPOT)).candidate == SPOT
    moved = advice(12, halfway(SPOT, saved_step=400))
    assert moved.candidate == ON_DEMAND and "to meet the deadline" in moved.why and not moved.miss_warning


def test_a_measured_slow_cold_start_sends_the_run_to_on_demand_sooner():
    slow = attempt(1, SPOT, started_at=NOW - 5000, heartbeat=heartbeat(step=500, step_s=72)).replace(
        checkpoint_step=500
    )
    assert advice(12, slow).candidate == ON_DEMAND


def test_on_demand_refusals_in_earlier_runs_keep_more_time_in_hand():
    history = [state(*(refused(ON_DEMAND, at=NOW - 9000 - n) for n in range(9)))]
    assert advice(12, halfway(SPOT), history=history).candidate == ON_DEMAND


def test_with_spot_refused_the_run_waits_while_there_is_slack():
    assert advice(60, refused(SPOT), usable=[ON_DEMAND]).candidate is None
    assert advice(29.5, refused(SPOT), usable=[ON_DEMAND]).candidate == ON_DEMAND


def test_every_promising_offer_is_tried_once_before_any_is_tried_again():
    usable = [SPOT, NEXT_DOOR, ON_DEMAND]
    first, second, third = (refused(tried, at=NOW - ago_s) for tried, ago_s in zip(usable, (90, 60, 30), strict=True))
    assert advice(22, first, usable=usable).candidate == NEXT_DOOR
    assert advice(22, first, second, usable=usable).candidate == ON_DEMAND
    assert advice(25, first, second, third, usable=usable).candidate == SPOT


def test_near_the_end_no_wait_takes_the_time_that_a_first_refusal_would_need():
    lost = attempt(1, SPOT, "preempted", heartbeat=heartbeat(step=990, step_s=72)).replace(checkpoint_step=990)
    run = spec((SPOT, ON_DEMAND)).replace(created_at=NOW - 50 * 3600)

    def chosen(left_h):
        return advise(
            run.replace(deadline_at=NOW + left_h * 3600), state(lost, refused(SPOT)), [ON_DEMAND], NOW
        ).candidate

    assert (chosen(4), chosen(2)) == (None, ON_DEMAND)


def test_a_run_does_not_wait_for_spot_that_is_no_cheaper():
    assert advice(60, usable=[candidate(price=5.0, hours=20), ON_DEMAND]).candidate == ON_DEMAND


def test_a_run_returns_to_spot_once_it_is_ahead_of_schedule():
    assert advice(11, halfway(ON_DEMAND)).candidate == ON_DEMAND
    assert advice(12.3, halfway(ON_DEMAND)).candidate == SPOT


def test_after_moves_that_gained_nothing_the_run_stays_put_for_longer():
    failed = [attempt(number, ON_DEMAND, "moved") for number in (2, 3)]
    assert advice(14, halfway(ON_DEMAND)).candidate == SPOT
    assert advice(14, *failed, halfway(ON_DEMAND)).candidate == ON_DEMAND


def test_a_faster_dearer_machine_is_used_only_when_the_deadline_needs_it():
    assert advice(25.2, usable=[ON_DEMAND, FAST]).candidate == ON_DEMAND
    assert advice(15, usable=[ON_DEMAND, FAST]).candidate == FAST
    assert advice(7, halfway(ON_DEMAND), usable=[ON_DEMAND, FAST]).candidate == FAST


@pytest.mark.parametrize("left_h", [4, -1])
def test_a_deadline_that_slips_is_announced_and_buys_no_dearer_machine(left_h):
    late = advice(left_h, halfway(ON_DEMAND), usable=[SPOT, ON_DEMAND, FAST])
    assert late.candidate == ON_DEMAND and "will be missed" in late.miss_warning
    assert advice(left_h).candidate == ON_DEMAND


def test_waiting_is_never_advised_when_only_spot_can_be_had():
    assert advice(60, usable=[SPOT]).candidate == SPOT


def test_a_free_local_machine_starts_at_once():
    free = candidate("local", spot=False, price=0, hours=0)
    assert advice(1, usable=[free]).candidate == free


def quickly_preempted(on, count):
    """Returns the state of an earlier run whose `count` machines were each preempted after 15 minutes."""
    starts = [NOW - 1200 * n for n in range(count, 0, -1)]
    timings = [{"started_at": at, "heartbeat": heartbeat(at=at + 900, training_since=at + 300)} for at in starts]
    return state(*(attempt(n, on, "preempted", **timing) for n, timing in enumerate(timings, 1)))


def test_a_zone_where_earlier_runs_were_preempted_is_passed_over():
    usable = [SPOT, NEXT_DOOR, ON_DEMAND]
    assert advice(30, usable=usable).candidate == SPOT
    assert advice(30, usable=usable, history=[quickly_preempted(SPOT, 4)]).candidate == NEXT_DOOR


def test_a_zone_whose_machines_were_lost_during_set_up_is_passed_over():
    lost = [attempt(n, SPOT, "launch_failed", started_at=NOW - 900 * n) for n in range(1, 4)]
    assert advice(30, usable=[SPOT, NEXT_DOOR, ON_DEMAND], history=[state(*lost)]).candidate == NEXT_DOOR


def test_spot_is_avoided_for_longer_each_time_that_a_machine_saves_nothing():
    def after(losses, ago_s):
        ended = {"started_at": NOW - ago_s - 60, "ended_at": NOW - ago_s}
        return advice(60, *(attempt(number, SPOT, "preempted", **ended) for number in range(losses))).candidate

    assert (after(2, 1), after(3, 500), after(3, 700), after(4, 700)) == (SPOT, None, SPOT, None)


def test_a_run_neither_waits_for_spot_that_is_too_risky_nor_gives_up_a_machine_to_wait():
    assert advice(30, checkpoint={"every_steps": 500}, command="train").candidate == ON_DEMAND
    assert advice(90, halfway(ON_DEMAND), refused(SPOT), usable=[ON_DEMAND]).candidate == ON_DEMAND


def test_the_preemption_rate_comes_from_the_zone_or_else_the_provider():
    history = [quickly_preempted(SPOT, 8)]
    assert preemptions_per_hour(history, SPOT.offer) == preemptions_per_hour(history, NEXT_DOOR.offer) == 8.5 / 2
    assert preemptions_per_hour(history, candidate("b").offer) is None
    assert preemptions_per_hour([quickly_preempted(SPOT, 1)], SPOT.offer) is None


def test_the_likely_saving_grows_with_slack_and_zones_up_to_the_gap_in_list_prices():
    tight, loose = (likely_saving_usd([SPOT, ON_DEMAND], slack) for slack in (1.1, 1.5))
    assert 0 < tight < loose < likely_saving_usd([SPOT, NEXT_DOOR, ON_DEMAND], 1.5) < 3 * 20
    assert likely_saving_usd([ON_DEMAND, FAST], 1.5) is None
