"""Decides when one of the user's own hosts is good enough for a run, and when the run should leave it."""

from collections.abc import Iterable, Sequence

from orchestrator.messages.units import duration
from orchestrator.policy.actions import Stop, Wait
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.state import Attempt

# The remaining time is multiplied by this, for saves and evaluations that a step's time does not show.
_TIME_MARGIN = 1.05


def without_own_hosts(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns the candidates that are not own hosts."""
    return [candidate for candidate in candidates if not candidate.offer.capabilities.shared]


def is_free(candidate: Candidate) -> bool:
    """Returns whether the candidate is an own host that costs nothing, for which a run can wait on any budget."""
    return candidate.offer.capabilities.shared and not candidate.offer.capabilities.billed


def is_good_enough(observation: Observation, best: Candidate, ready: Sequence[Candidate], remaining: float) -> bool:
    """Returns whether the best candidate is an own host that meets the deadline, or that has no alternative."""
    return best.offer.capabilities.shared and (
        _is_in_time(observation, best, remaining) or not without_own_hosts(ready)
    )


def _is_in_time(observation: Observation, candidate: Candidate, remaining: float) -> bool:
    deadline_at = observation.spec.deadline_at
    return deadline_at is None or observation.now + _TIME_MARGIN * candidate.hours(remaining) * 3600 <= deadline_at


def stay_or_leave(
    observation: Observation, attempt: Attempt, current: Candidate, others: Sequence[Candidate]
) -> Stop | Wait:
    """Moves the run off its host if the host would miss the deadline and another machine would meet it.

    `current` must have the measured speed, and `others` must be within the budget and sorted best first.
    """
    remaining = observation.remaining(attempt.step)
    if not attempt.measured_step_s or _is_in_time(observation, current.replace(setup_hours=0), remaining):
        return Wait()
    needed_s = current.work_hours * remaining * 3600
    elsewhere_candidates = (
        candidate
        for candidate in others
        if candidate.offer.place != current.offer.place and not candidate.offer.capabilities.queued
    )
    if faster := next(
        (candidate for candidate in elsewhere_candidates if _is_in_time(observation, candidate, remaining)), None
    ):
        return Stop(
            "move", f"{current.offer} is too slow for the deadline: it would need {duration(needed_s)}.", faster
        )
    return Wait(
        f"{current.offer} may miss the deadline, and no machine within the budget would meet it.", kind="warning"
    )


def has_failed(attempt: Attempt, since: float) -> bool:
    """Returns whether an own host should be tried last after this attempt.

    That is so if its disk was full, which cannot be enlarged, or if it evicted the run or went away after `since`.
    At a cluster, a preemption is routine.
    """
    capabilities = attempt.candidate.offer.capabilities
    was_evicted = attempt.ended == "preempted" and (attempt.ended_at or 0) >= since and not capabilities.queued
    return capabilities.shared and (was_evicted or attempt.cause == "disk")


def offer_keys_of_host(observation: Observation, offer: Offer) -> list[str]:
    """Returns the keys of this offer and of the other offers of the same own host, which its faults affect too."""
    same_host = (
        candidate.offer
        for candidate in observation.spec.candidates
        if offer.capabilities.shared and candidate.offer.place == offer.place
    )
    return [offer.key, *(other.key for other in same_host)]


def is_being_released(observation: Observation, candidate: Candidate) -> bool:
    """Returns whether the run's last allocation on this host still holds GPUs, which would make the host look busy."""
    allocations = (machine for machine in observation.state.live_machines if machine.billed_from is not None)
    return candidate.offer.capabilities.shared and any(
        machine.offer.place == candidate.offer.place for machine in allocations
    )
