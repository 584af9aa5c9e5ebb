"""When the user's own host will do for a run, and when the run should leave it."""

from collections.abc import Iterable, Sequence

from orchestrator.messages.units import duration
from orchestrator.policy.actions import Stop, Wait
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.state import Attempt

_MARGIN = 1.05  # On the time that is left, for saves and evaluations that a step's time does not show.


def elsewhere(candidates: Iterable[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if not candidate.offer.capabilities.shared]


def is_free(candidate: Candidate) -> bool:
    """Then the run can wait for it, however little is left of the budget."""
    return candidate.offer.capabilities.shared and not candidate.offer.capabilities.billed


def will_do(observation: Observation, best: Candidate, ready: Sequence[Candidate], remaining: float) -> bool:
    """Whether the best option is a host that is in time, or is late with nothing else to be had."""
    return best.offer.capabilities.shared and (_is_in_time(observation, best, remaining) or not elsewhere(ready))


def _is_in_time(observation: Observation, candidate: Candidate, remaining: float) -> bool:
    deadline_at = observation.spec.deadline_at
    return deadline_at is None or observation.now + _MARGIN * candidate.hours(remaining) * 3600 <= deadline_at


def stay_or_leave(
    observation: Observation, attempt: Attempt, here: Candidate, others: Sequence[Candidate]
) -> Stop | Wait:
    """`here` has the measured speed, and `others` are within the budget, best first. Only a deadline makes it leave."""
    remaining = observation.remaining(attempt.step)
    if not attempt.measured_step_s or _is_in_time(observation, here.replace(setup_hours=0), remaining):
        return Wait()
    needed_s = here.work_hours * remaining * 3600
    away = (candidate for candidate in others if candidate.offer.place != here.offer.place)
    if faster := next((candidate for candidate in away if _is_in_time(observation, candidate, remaining)), None):
        return Stop("move", f"{here.offer} is too slow for the deadline: it would need {duration(needed_s)}.", faster)
    return Wait(f"{here.offer} may miss the deadline, and no machine within the budget would meet it.", kind="warning")


def has_failed(attempt: Attempt, since: float) -> bool:
    """Its disk, which cannot be made larger, was full. Or it has just turned the run out, or gone away."""
    turned_out = attempt.ended == "preempted" and (attempt.ended_at or 0) >= since
    return attempt.candidate.offer.capabilities.shared and (turned_out or attempt.cause == "disk")


def keys_sharing(observation: Observation, offer: Offer) -> list[str]:
    """Of the offers that a fault of this one is likely to strike too. Fewer of a host's GPUs are the same host."""
    alike = (
        candidate.offer
        for candidate in observation.spec.candidates
        if offer.capabilities.shared and candidate.offer.place == offer.place
    )
    return [offer.key, *(each.key for each in alike)]


def is_being_cleared(observation: Observation, candidate: Candidate) -> bool:
    """The run's last stay there still holds its GPUs, and would make the host look busy."""
    stays = (machine for machine in observation.state.live_machines if machine.billed_from is not None)
    return candidate.offer.capabilities.shared and any(
        machine.offer.place == candidate.offer.place for machine in stays
    )
