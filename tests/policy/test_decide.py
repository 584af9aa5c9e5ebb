"""The policy's response to each kind of failure."""

import math

import pytest

from orchestrator.policy import carry_over
from orchestrator.policy.actions import Conclude, End, Finish, Launch, Probe, Release, SetAllowance, Stop, Wait
from orchestrator.policy.decide import decide
from orchestrator.policy.observation import Liveness
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Cancel, Outcome
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.runs.records.state import Event
from tests.policy.cases import (
    BIG,
    CANDIDATES,
    NOW,
    ON_DEMAND,
    SPOT,
    SPOT_ELSEWHERE,
    SPOT_NEXT_DOOR,
    attempt,
    candidate,
    heartbeat,
    observation,
    refused,
    spec,
)


def launched(*events, **fields):
    """Checks that the policy decides to launch, and returns the candidate that it chose."""
    action = decide(observation(*events, **fields))
    assert isinstance(action, Launch), action
    return action.candidate


@pytest.mark.parametrize(("hours", "spot"), [(11, True), (13, False)])
def test_a_job_goes_on_spot_only_if_it_takes_under_12_hours(hours, spot):
    run = spec([candidate(hours=hours), candidate(spot=False, price=2, hours=hours)])
    assert launched(run=run).offer.spot is spot


def test_the_12_hour_rule_counts_only_the_remaining_work():
    run = spec([candidate(hours=13), candidate(spot=False, price=2, hours=13)])
    assert launched(Event(checkpoint_step=500), run=run).offer.spot


def test_a_preemption_prefers_another_zone():
    assert launched(attempt(1, SPOT, "preempted")) == SPOT_NEXT_DOOR


def test_repeated_kills_without_progress_go_on_demand_but_with_progress_stay_on_spot():
    kills = [attempt(number, SPOT, "preempted") for number in (1, 2, 3)]
    assert launched(*kills) == ON_DEMAND
    assert launched(*kills, Event(checkpoint_step=10)).offer.spot


def test_no_capacity_tries_every_offer_then_waits_then_gives_up():
    for count, expected in enumerate(CANDIDATES):
        assert launched(*map(refused, CANDIDATES[:count])) == expected
    assert isinstance(decide(observation(*map(refused, CANDIDATES))), Wait)
    assert launched(*map(refused, CANDIDATES), now=NOW + 601) == SPOT
    for every_s in (1800, 60):  # The state keeps only the last hour or so of the more frequent refusals.
        tries = [
            refused(offered, at=NOW + after_s) for after_s in range(0, 7 * 3600 + 1, every_s) for offered in CANDIDATES
        ]
        assert decide(observation(*tries, now=NOW + 7 * 3600)).verdict == "failed"


def test_hours_in_which_the_supervisor_slept_do_not_count_as_waiting_for_capacity():
    woke = NOW + 5 * 3600
    tries = [refused(SPOT), *(refused(offered, at=woke) for offered in CANDIDATES)]
    assert isinstance(decide(observation(*tries, now=woke)), Wait)
    assert isinstance(decide(observation(*tries[1:], now=woke)), Wait)
    tries += [refused(offered, at=woke + minutes * 60) for minutes in range(30, 400, 30) for offered in CANDIDATES]
    assert decide(observation(*tries, now=woke + 390 * 60)).verdict == "failed"


def test_a_fallback_that_cannot_finish_within_the_budget_is_not_rented():
    assert isinstance(decide(observation(*map(refused, CANDIDATES[:4]), run=spec(budget_usd=10))), Wait)


@pytest.mark.parametrize("kind", ["quota", "credentials"])
def test_a_provider_that_refuses_us_is_skipped_and_named(kind):
    assert launched(refused(SPOT, kind)) == SPOT_ELSEWHERE
    action = decide(observation(refused(SPOT, kind), refused(BIG, kind)))
    assert action.verdict == "failed" and f"a: {kind}!" in action.message and f"b: {kind}!" in action.message


def test_a_bad_host_is_avoided():
    assert launched(attempt(1, SPOT, "bad_host", ended_at=NOW - 3000), attempt(2, BIG, "preempted")) == SPOT_NEXT_DOOR


def test_out_of_memory_halves_the_micro_batch_on_the_same_machine():
    overflow = heartbeat(outcome=Outcome(kind="out_of_memory"))
    action = decide(observation(attempt(1, SPOT, "out_of_memory", gone=False, heartbeat=overflow)))
    assert (action.on.name, action.candidate.execution.micro_batch_size) == ("m1", 4)


def test_the_micro_batch_and_precision_stay_as_they_were():
    before = heartbeat(step=5, execution=ExecutionConfig(micro_batch_size=2, precision="fp16"))
    assert launched(attempt(1, SPOT, "preempted", heartbeat=before)).execution == before.execution


def test_the_users_error_is_not_retried_and_the_machine_is_released():
    failed = attempt(
        1, SPOT, "failed", gone=False, message="Traceback", heartbeat=heartbeat(outcome=Outcome(kind="error"))
    )
    assert decide(observation(failed)) == Conclude("failed", "Traceback")
    assert isinstance(decide(observation(failed, Event(verdict="failed"))), Release)


@pytest.mark.parametrize(
    ("silent_s", "presence", "expected"),
    [
        (1, None, Wait),
        (10, None, Probe),
        (10, Presence.UNREACHABLE, Wait),
        (100, Presence.UNREACHABLE, End),
        (1000, Presence.WORKING, Wait),
        (10, Presence.GONE, End),
        (10, Presence.STOPPED, End),
        (10, Presence.IDLE, End),
    ],
)
def test_silence_loses_a_machine_only_when_a_probe_agrees(silent_s, presence, expected):
    then = NOW - silent_s
    liveness = Liveness(
        heard_at=then, progressed_at=then, answered_at=then, presence=presence, probed_at=NOW if presence else 0
    )
    assert isinstance(decide(observation(attempt(1, SPOT, heartbeat=heartbeat()), liveness=liveness)), expected)


@pytest.mark.parametrize(("stalled_s", "ending"), [(1700, None), (2000, "hung")])
def test_heartbeats_without_progress_are_a_hang(stalled_s, ending):
    liveness = Liveness(heard_at=NOW, progressed_at=NOW - stalled_s)
    assert (
        getattr(decide(observation(attempt(1, SPOT, heartbeat=heartbeat()), liveness=liveness)), "ending", None)
        == ending
    )


def test_the_replacement_does_not_wait_for_the_teardown_unless_the_budget_does():
    dying, releasing = attempt(1, SPOT, "preempted", gone=False, expires_at=NOW + 6 * 3600), {"m1": math.inf}
    assert isinstance(decide(observation(dying, release_after=releasing)), Launch)
    assert "reserved" in decide(observation(dying, release_after=releasing, run=spec(budget_usd=6.5))).why


def test_an_allowance_fits_the_budget_and_grows_as_it_is_used():
    # A machine counts as $1.25/h until its price is known, and a quarter of an hour is held back for its deletion.
    assert decide(observation(run=spec(budget_usd=5))).expires_at == pytest.approx(NOW + 3.75 * 3600)
    action = decide(observation(attempt(1, SPOT, heartbeat=heartbeat(), expires_at=NOW + 600), run=spec(budget_usd=5)))
    assert isinstance(action, SetAllowance) and action.expires_at == pytest.approx(NOW - 600 + 4.75 * 3600)
    assert decide(observation(attempt(1, SPOT, "over_budget"), run=spec(budget_usd=0.2))).verdict == "over_budget"


def test_cancel_saves_first_and_is_not_final_until_the_machine_is_gone():
    assert isinstance(decide(observation(attempt(1, SPOT, heartbeat=heartbeat()), cancel=Cancel())), Stop)
    assert decide(observation(attempt(1, SPOT), cancel=Cancel(), launching=frozenset({"m1"}))) == End("cancelled")
    ended = (attempt(1, SPOT, "cancelled", gone=False), Event(verdict="cancelled"))
    assert decide(observation(*ended, release_after={"m1": NOW + 5})) == Wait()
    assert decide(observation(attempt(1, SPOT, "cancelled"), Event(verdict="cancelled"))) == Finish()


@pytest.mark.parametrize(
    ("spot", "planned_h", "real_h", "moves"),
    [(True, 8, 20, True), (True, 11, 13, False), (False, 20, 6, True), (False, 8, 3, False)],
)
def test_the_12_hour_rule_is_applied_again_when_the_estimate_was_far_off(spot, planned_h, real_h, moves):
    candidates = {True: candidate(hours=planned_h), False: candidate(spot=False, price=2, hours=planned_h)}
    running = attempt(
        1, candidates[spot], heartbeat=heartbeat(step=20, step_s=real_h * 3.6), expires_at=NOW + 48 * 3600
    )
    action = decide(observation(running, run=spec(list(candidates.values()), 150)))
    assert isinstance(action, Launch if moves else Wait | SetAllowance)


@pytest.mark.parametrize(("every_steps", "slower", "usd"), [(100, 10, 10), (100, 0.5, 10), ("auto", 10, 100)])
def test_a_corrected_speed_changes_the_egress_only_of_saves_that_go_by_time(every_steps, slower, usd):
    planned = candidate(hours=1, checkpoint_gb=10, upload_usd_per_gb=0.1, overhead_usd_per_hour=10)
    timed = attempt(1, planned, heartbeat=heartbeat(step=100, step_s=3.6 * slower)).attempt
    (corrected,) = carry_over.candidates_at_measured_speed(
        spec([planned], checkpoint={"every_steps": every_steps}), [timed]
    )
    assert corrected.overhead_usd_per_hour * corrected.work_hours == pytest.approx(usd)


@pytest.mark.parametrize("between", [[], ["out_of_memory"], ["preempted", "bad_host"]])
@pytest.mark.parametrize(("saves_lack_steps", "action"), [(True, Conclude), (False, Launch)])
def test_a_late_machines_save_counts_as_progress_in_a_crash_loop_only_if_it_names_its_step(
    between, saves_lack_steps, action
):
    crash = {"heartbeat": heartbeat(saves_lack_steps=saves_lack_steps, outcome=Outcome(kind="crashed"))}
    steps = (2, 3) if saves_lack_steps else (2, 2)
    history = [
        ("crashed", crash | {"from_step": 0}),
        ("launch_failed", {"from_step": 1, "heartbeat": heartbeat()}),
        # These ended before their first step, so they did not learn of the late machine's save.
        *((ending, {"from_step": 1}) for ending in between),
        *(("crashed", crash | {"from_step": step}) for step in steps),
    ]
    events = (attempt(number, SPOT, ended, **fields) for number, (ended, fields) in enumerate(history, 1))
    last_save = Event(checkpoint_step=4 if saves_lack_steps else 2)
    assert isinstance(decide(observation(*events, last_save)), action)
