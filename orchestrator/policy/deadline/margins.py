"""A live run as the deadline policy sees it, with margins for what a replay takes as certain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from orchestrator.checkpoints.intervals import MIN_INTERVAL_S, interval_s
from orchestrator.policy.deadline import history as past
from orchestrator.policy.deadline.safety import slack_h
from orchestrator.policy.deadline.speed import forecasts
from orchestrator.policy.deadline.standing import Rental, Standing
from orchestrator.runs.jobs.base import Checkpointing
from orchestrator.runs.records.messages import STEPS_TO_MEASURE
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState

INTERVAL_H = 1 / 60  # The supervisor asks more often, but a refused launch keeps it this long.
SAVE_EVERY_H = 0.5  # Assumed of `every_steps: auto`; the work really unsaved counts once it is more.
_UNFORESEEN = 0.10  # Of the work left. Waiting is a choice, so it leaves room for a slowing that comes unannounced.
_TRIAL_SHARE = 0.05  # Of the job. A slower machine can lose little time in it.
_CAPACITY_WAIT_H = 2.0  # Kept in hand where every on-demand launch has been refused.
_DROUGHT_SHARE = 0.03  # Of the whole time. No wait takes this much either: the first refusal comes unannounced too.
_HANG_SHARE = 0.04  # The most of the whole time that is kept in hand for a hang.
_UNDONE_SHARE = 1 / 40  # Of the slack, the most that one preemption should undo.
_EGRESS_SHARE = 0.1  # Of what spot saves, the most that may go on saving more often.
_SAVES_APART = 2  # Times a save's length, so that none waits for the one before.
_SCRIPT_SAVES_APART = 20  # A script may stand still while it saves.
_TINY_H = 1e-6


@dataclass(frozen=True)
class Picture:
    standing: Standing
    candidates: dict[Rental, Candidate]
    likely_work_h: float
    """The work left, without a margin."""
    save_every_s: float | None
    """Set when the running machine must save more often than its recipe says."""


def picture(spec: RunSpec, states: Sequence[RunState], candidates: Sequence[Candidate], now: float) -> Picture:
    """The last of `states` is the run's. Work is counted in hours of the cheapest on-demand machine that can finish."""
    state, active = states[-1], states[-1].active
    time_left_h = ((spec.deadline_at or now) - now) / 3600 - min(candidate.evaluation_hours for candidate in candidates)
    left, unsaved = _shares(spec, state, now)
    speeds, colds_h = forecasts(spec, state, candidates, left), _cold_starts_h(states, candidates)
    running_key = active and active.candidate.offer.key
    running = next((at for at, candidate in enumerate(candidates) if candidate.offer.key == running_key), None)
    on_trial = _is_on_trial(spec, state)
    works_h = [left * (speed.seen_h if on_trial else speed.most_h) for speed in speeds]

    def rank(at: int) -> tuple[bool, float, float]:
        hours, offer = works_h[at] + (0.0 if at == running else colds_h[at]), candidates[at].offer
        return offer.spot, max(0.0, hours - time_left_h), hours * offer.total_usd_per_hour

    chosen = min(range(len(candidates)), key=rank)
    reference, speed, work_h = candidates[chosen], speeds[chosen], max(works_h[chosen], _TINY_H)
    rentals = {
        at: rental(at, candidate, reference, colds_h[at], restores=state.checkpoint_step > 0)
        for at, candidate in enumerate(candidates)
        if at == running or _worth_considering(candidate, reference)
    }
    cold_left_h = 0.0
    if active and running is not None and not (active.heartbeat and active.heartbeat.training_since):
        cold_left_h = max(0.0, colds_h[running] - (now - active.started_at) / 3600)
    span_h = max(time_left_h + (now - spec.created_at) / 3600, _TINY_H)
    slowed_h = left * max(speed.most_h, speed.likely_h * (1 + _UNFORESEEN))
    standing = Standing(
        work_left_h=work_h,
        time_left_h=time_left_h,
        interval_h=min(INTERVAL_H, span_h / 100),
        rentals=tuple(rentals.values()),
        running=None if running is None else rentals[running],
        cold_left_h=cold_left_h,
        reserve_h=_reserve_h(spec, states, candidates, now, span_h=span_h, cold_h=colds_h[chosen]),
        doubt_h=max(slowed_h - work_h, min(_CAPACITY_WAIT_H, _DROUGHT_SHARE * span_h)),
        overlaps=True,
    )

    spot = [candidates[at] for at in rentals if candidates[at].offer.spot]
    on_spot = running is not None and candidates[running].offer.spot
    saver = candidates[running or 0] if on_spot else min(spot, key=Candidate.total_usd, default=reference)
    usual_h, wanted_h = _usual_save_h(spec, reference), _wanted_save_h(spec, state, standing, saver, reference)
    # A script that saves by itself hears no order, so none is counted on.
    every_h = min(usual_h, wanted_h) if spec.job.checkpointing is Checkpointing.ON_REQUEST else usual_h
    return Picture(
        replace(standing, rework_h=max(unsaved * reference.work_hours, min(every_h, work_h))),
        {rentals[at]: candidates[at] for at in rentals},
        likely_work_h=left * speed.likely_h,
        save_every_s=wanted_h * 3600 if on_spot and wanted_h < usual_h else None,
    )


def rental(zone: int, candidate: Candidate, reference: Candidate, cold_h: float, *, restores: bool) -> Rental:
    """The checkpoint lies in the store, so a move costs what any launch does."""
    return Rental(
        zone=zone,
        region=candidate.offer.place,
        spot=candidate.offer.spot,
        usd_per_hour=candidate.offer.total_usd_per_hour + candidate.overhead_usd_per_hour,
        cold_start_h=cold_h,
        speed=max(reference.work_hours, _TINY_H) / max(candidate.work_hours, _TINY_H),
        launch_usd=candidate.transfer_usd(down_gb=candidate.checkpoint_gb) if restores else 0.0,
    )


def _is_on_trial(spec: RunSpec, state: RunState) -> bool:
    """A spot machine measures the speed as well as any, and losing it costs one start. That much is risked once."""
    if not spec.total_steps or any(attempt.ended not in (None, "moved") for attempt in state.attempts):
        return False
    return state.step <= max(_TRIAL_SHARE * spec.total_steps, STEPS_TO_MEASURE)


def _cold_starts_h(states: Sequence[RunState], candidates: Sequence[Candidate]) -> list[float]:
    offers = {(candidate.offer.provider, candidate.offer.gpu): candidate.offer for candidate in candidates}
    own = {model: past.cold_start_h(states[-1:], offer) for model, offer in offers.items()}
    others = {model: past.cold_start_h(states, offer) for model, offer in offers.items() if not own[model]}
    # Another run's quick start says little of this one's, which may load a bigger model.
    return [
        own[model := (candidate.offer.provider, candidate.offer.gpu)]
        or max(candidate.setup_hours, others[model] or 0.0)
        for candidate in candidates
    ]


def _reserve_h(
    spec: RunSpec,
    states: Sequence[RunState],
    candidates: Sequence[Candidate],
    now: float,
    *,
    span_h: float,
    cold_h: float,
) -> float:
    """The on-demand machine may fail once, at the very end of its set-up or by hanging. And it may not be had."""
    refused = past.on_demand_refused_share(states, {candidate.offer.provider for candidate in candidates}, now)
    hang_h = min(spec.recipe.limits.stall_minutes / 60, _HANG_SHARE * span_h)
    return _save_s(states[-1]) / 3600 + cold_h + hang_h + refused * min(_CAPACITY_WAIT_H, span_h / 4)


def _worth_considering(candidate: Candidate, reference: Candidate) -> bool:
    """Faster on-demand machines stay out, so that no plan comes to depend on the dearest of them."""
    if reference.offer.spot:
        return True
    if candidate.offer.spot:
        return candidate.offer.usd_per_hour * candidate.work_hours < reference.offer.usd_per_hour * reference.work_hours
    return candidate.work_hours >= reference.work_hours


def _shares(spec: RunSpec, state: RunState, now: float) -> tuple[float, float]:
    """The share of the job that is left, and the share that a preemption now would undo."""
    active = state.active
    if total := state.total_steps(spec):
        step = active.step if active else state.checkpoint_step
        return max(0.0, 1 - step / total), max(0, step - state.checkpoint_step) / total
    # A script that reports no steps: only the running attempt's hours are known, and none as saved.
    if active and active.heartbeat and active.heartbeat.training_since and active.candidate.work_hours:
        done = min(1.0, max(0.0, now - active.heartbeat.training_since) / 3600 / active.candidate.work_hours)
        return 1 - done, done
    return 1.0, 0.0


def _usual_save_h(spec: RunSpec, reference: Candidate) -> float:
    step_s = reference.work_hours * 3600 / spec.total_steps if spec.total_steps else None
    return interval_s(spec.recipe.checkpoint, SAVE_EVERY_H * 3600, step_s=step_s, epoch_s=None) / 3600


def _wanted_save_h(spec: RunSpec, state: RunState, standing: Standing, spot: Candidate, reference: Candidate) -> float:
    """The time between saves that the slack calls for, as far as the link and the price of egress allow."""
    saving_usd_per_hour = reference.offer.usd_per_hour * reference.work_hours / max(spot.work_hours, _TINY_H)
    saving_usd_per_hour -= spot.offer.usd_per_hour
    if saving_usd_per_hour <= 0 or not (slack := slack_h(standing)) > -inf:
        return inf
    seconds = max(
        slack * _UNDONE_SHARE * 3600,
        _save_s(state) * (_SAVES_APART if spec.job.checkpointing is Checkpointing.ON_REQUEST else _SCRIPT_SAVES_APART),
        spot.transfer_usd(up_gb=spot.checkpoint_gb) / (_EGRESS_SHARE * saving_usd_per_hour) * 3600,
        spot.work_hours * 3600 / (state.total_steps(spec) or inf),
    )
    return max(1, round(seconds / MIN_INTERVAL_S)) * MIN_INTERVAL_S / 3600  # Each change is a new order to store.


def _save_s(state: RunState) -> float:
    return next((a.heartbeat.save_s for a in reversed(state.attempts) if a.heartbeat and a.heartbeat.save_s), 0.0)
