"""Builds the deadline policy's input from a live run, with safety margins for what a replay knows exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from orchestrator.checkpoints.intervals import MIN_INTERVAL_S, interval_s
from orchestrator.policy.deadline import history as market_history
from orchestrator.policy.deadline.job_state import JobState, Rental
from orchestrator.policy.deadline.safety import slack_h
from orchestrator.policy.deadline.speed import forecasts
from orchestrator.runs.jobs.base import Checkpointing
from orchestrator.runs.records.messages import STEPS_TO_MEASURE
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState

# The supervisor decides more often than this, but a refused launch can hold it up for this long.
INTERVAL_H = 1 / 60
# This interval is assumed for `every_steps: auto`. Where more work is really unsaved, that counts instead.
SAVE_EVERY_H = 0.5
# A voluntary wait leaves room for the remaining work to slow down by this share without warning.
_SLOWDOWN_MARGIN = 0.10
# The speed is measured in this first share of the job, in which a slower machine can lose little time.
_MEASURING_SHARE = 0.05
_CAPACITY_WAIT_H = 2.0  # This much time is reserved if every recent on-demand launch has been refused.
# A voluntary wait also leaves this share of the whole time, in case on-demand capacity runs out without warning.
_NO_CAPACITY_SHARE = 0.03
_HANG_SHARE = 0.04  # At most this share of the whole time is reserved for a hang.
_UNDONE_SHARE = 1 / 40  # One preemption should undo at most this share of the slack.
# At most this share of what spot saves may be spent on the egress of more frequent checkpoints.
_EGRESS_SHARE = 0.1
_SAVES_APART = 2  # Saves are at least this many save durations apart, so that none waits for the one before.
_SCRIPT_SAVES_APART = 20  # A script's saves are further apart, since it may stand still while it saves.
_TINY_H = 1e-6


@dataclass(frozen=True)
class PolicyInput:
    """A live run in the deadline policy's terms, with what is needed to translate the decision back."""

    job: JobState
    candidates: dict[Rental, Candidate]
    likely_work_h: float
    """The work left, without a margin."""
    save_every_s: float | None
    """The interval between saves, which is set when the machine must save more often than its recipe says."""


def policy_input(spec: RunSpec, states: Sequence[RunState], candidates: Sequence[Candidate], now: float) -> PolicyInput:
    """Describes the run whose state is the last of `states`. The other states are earlier runs to learn from.

    Work is counted in hours of the reference machine, which is the cheapest on-demand one that can finish in time.
    """
    state, active = states[-1], states[-1].active
    time_left_h = ((spec.deadline_at or now) - now) / 3600 - min(candidate.evaluation_hours for candidate in candidates)
    share_left, share_unsaved = _shares_left_and_unsaved(spec, state, now)
    speeds, colds_h = forecasts(spec, state, candidates, share_left), _cold_starts_h(states, candidates)
    running_key = active and active.candidate.offer.key
    running = next((index for index, candidate in enumerate(candidates) if candidate.offer.key == running_key), None)
    is_measuring = _is_measuring_speed(spec, state)
    works_h = [share_left * (speed.upper_h if is_measuring else speed.most_h) for speed in speeds]

    def rank(index: int) -> tuple[bool, float, float]:
        hours, offer = works_h[index] + (0.0 if index == running else colds_h[index]), candidates[index].offer
        return offer.spot, max(0.0, hours - time_left_h), hours * offer.total_usd_per_hour

    chosen = min(range(len(candidates)), key=rank)
    reference, speed, work_h = candidates[chosen], speeds[chosen], max(works_h[chosen], _TINY_H)
    rentals = {
        index: rental_for(index, candidate, reference, colds_h[index], restores=state.checkpoint_step > 0)
        for index, candidate in enumerate(candidates)
        if index == running or _worth_considering(candidate, reference)
    }
    cold_left_h = 0.0
    if active and running is not None and not (active.heartbeat and active.heartbeat.training_since):
        cold_left_h = max(0.0, colds_h[running] - (now - active.started_at) / 3600)
    total_time_h = max(time_left_h + (now - spec.created_at) / 3600, _TINY_H)
    slowed_h = share_left * max(speed.most_h, speed.likely_h * (1 + _SLOWDOWN_MARGIN))
    job = JobState(
        work_left_h=work_h,
        time_left_h=time_left_h,
        interval_h=min(INTERVAL_H, total_time_h / 100),
        rentals=tuple(rentals.values()),
        running=None if running is None else rentals[running],
        cold_left_h=cold_left_h,
        reserve_h=_reserve_h(spec, states, candidates, now, total_time_h=total_time_h, cold_h=colds_h[chosen]),
        contingency_h=max(slowed_h - work_h, min(_CAPACITY_WAIT_H, _NO_CAPACITY_SHARE * total_time_h)),
        overlaps=True,
    )

    spot = [candidates[index] for index in rentals if candidates[index].offer.spot]
    on_spot = running is not None and candidates[running].offer.spot
    spot_candidate = candidates[running or 0] if on_spot else min(spot, key=Candidate.total_usd, default=reference)
    usual_h, wanted_h = _usual_save_h(spec, reference), _wanted_save_h(spec, state, job, spot_candidate, reference)
    # A script that saves by itself cannot be told to save more often.
    every_h = min(usual_h, wanted_h) if spec.job.checkpointing is Checkpointing.ON_REQUEST else usual_h
    return PolicyInput(
        replace(job, rework_h=max(share_unsaved * reference.work_hours, min(every_h, work_h))),
        {rentals[index]: candidates[index] for index in rentals},
        likely_work_h=share_left * speed.likely_h,
        save_every_s=wanted_h * 3600 if on_spot and wanted_h < usual_h else None,
    )


def rental_for(zone: int, candidate: Candidate, reference: Candidate, cold_h: float, *, restores: bool) -> Rental:
    """Converts a candidate to a rental. The checkpoint is in the store, so a move costs the same as any launch."""
    return Rental(
        zone=zone,
        region=candidate.offer.place,
        spot=candidate.offer.spot,
        usd_per_hour=candidate.offer.total_usd_per_hour + candidate.overhead_usd_per_hour,
        cold_start_h=cold_h,
        speed=max(reference.work_hours, _TINY_H) / max(candidate.work_hours, _TINY_H),
        launch_usd=candidate.transfer_usd(down_gb=candidate.checkpoint_gb) if restores else 0.0,
    )


def _is_measuring_speed(spec: RunSpec, state: RunState) -> bool:
    """Returns whether the run is still measuring its speed, and so does without the margin for an unmeasured one.

    A spot machine measures the speed as well as any, and losing it costs one start. That much is risked once.
    """
    if not spec.total_steps or any(attempt.ended not in (None, "moved") for attempt in state.attempts):
        return False
    return state.step <= max(_MEASURING_SHARE * spec.total_steps, STEPS_TO_MEASURE)


def _cold_starts_h(states: Sequence[RunState], candidates: Sequence[Candidate]) -> list[float]:
    """Returns each candidate's time from request to first step, as this run measured it or else as estimated."""
    offers = {(candidate.offer.provider, candidate.offer.gpu): candidate.offer for candidate in candidates}
    this_run_h = {kind: market_history.cold_start_h(states[-1:], offer) for kind, offer in offers.items()}
    all_runs_h = {
        kind: market_history.cold_start_h(states, offer) for kind, offer in offers.items() if not this_run_h[kind]
    }
    # Another run's start can only lengthen the estimate, since this run may load a bigger model.
    return [
        this_run_h[kind := (candidate.offer.provider, candidate.offer.gpu)]
        or max(candidate.setup_hours, all_runs_h[kind] or 0.0)
        for candidate in candidates
    ]


def _reserve_h(
    spec: RunSpec,
    states: Sequence[RunState],
    candidates: Sequence[Candidate],
    now: float,
    *,
    total_time_h: float,
    cold_h: float,
) -> float:
    """Returns the time to reserve for trouble with the final on-demand machine.

    That machine may fail once, at the very end of its set-up or by hanging, and there may be no capacity for it at
    first.
    """
    refused_share = market_history.on_demand_refused_share(
        states, {candidate.offer.provider for candidate in candidates}, now
    )
    hang_h = min(spec.recipe.limits.stall_minutes / 60, _HANG_SHARE * total_time_h)
    return _last_save_s(states[-1]) / 3600 + cold_h + hang_h + refused_share * min(_CAPACITY_WAIT_H, total_time_h / 4)


def _worth_considering(candidate: Candidate, reference: Candidate) -> bool:
    """Returns whether the policy may use a candidate.

    Spot must be cheaper than the reference. Faster on-demand machines are left out, so that no plan comes to depend on
    the most expensive of them.
    """
    if reference.offer.spot:
        return True
    if candidate.offer.spot:
        return candidate.offer.usd_per_hour * candidate.work_hours < reference.offer.usd_per_hour * reference.work_hours
    return candidate.work_hours >= reference.work_hours


def _shares_left_and_unsaved(spec: RunSpec, state: RunState, now: float) -> tuple[float, float]:
    """Returns the share of the job that is left, and the share that a preemption now would undo."""
    active = state.active
    if total := state.total_steps(spec):
        step = active.step if active else state.checkpoint_step
        return max(0.0, 1 - step / total), max(0, step - state.checkpoint_step) / total
    # For a script that reports no steps, only the running attempt's hours are known, and none of them count as saved.
    if active and active.heartbeat and active.heartbeat.training_since and active.candidate.work_hours:
        done = min(1.0, max(0.0, now - active.heartbeat.training_since) / 3600 / active.candidate.work_hours)
        return 1 - done, done
    return 1.0, 0.0


def _usual_save_h(spec: RunSpec, reference: Candidate) -> float:
    step_s = reference.work_hours * 3600 / spec.total_steps if spec.total_steps else None
    return interval_s(spec.recipe.checkpoint, SAVE_EVERY_H * 3600, step_s=step_s, epoch_s=None) / 3600


def _wanted_save_h(spec: RunSpec, state: RunState, job: JobState, spot: Candidate, reference: Candidate) -> float:
    """Returns the time between saves that the slack calls for, as far as upload speed and egress prices allow."""
    saving_usd_per_hour = reference.offer.usd_per_hour * reference.work_hours / max(spot.work_hours, _TINY_H)
    saving_usd_per_hour -= spot.offer.usd_per_hour
    if saving_usd_per_hour <= 0 or not (slack := slack_h(job)) > -inf:
        return inf
    seconds = max(
        slack * _UNDONE_SHARE * 3600,
        _last_save_s(state)
        * (_SAVES_APART if spec.job.checkpointing is Checkpointing.ON_REQUEST else _SCRIPT_SAVES_APART),
        spot.transfer_usd(up_gb=spot.checkpoint_gb) / (_EGRESS_SHARE * saving_usd_per_hour) * 3600,
        spot.work_hours * 3600 / (state.total_steps(spec) or inf),
    )
    # The interval is rounded because each change of it is another write of the control record.
    return max(1, round(seconds / MIN_INTERVAL_S)) * MIN_INTERVAL_S / 3600


def _last_save_s(state: RunState) -> float:
    return next(
        (
            attempt.heartbeat.save_s
            for attempt in reversed(state.attempts)
            if attempt.heartbeat and attempt.heartbeat.save_s
        ),
        0.0,
    )
