"""When the user's own host will do for a run, and when the run should leave it."""

from collections.abc import Iterable, Sequence

from orchestrator.messages.units import duration
from orchestrator.policy.actions import Stop, Wait
from orchestrator.policy.observation import Situation
from orchestrator.runs.records.offers import Offer, Option
from orchestrator.runs.records.state import Attempt

_MARGIN = 1.05  # On the time that is left, for saves and evaluations that a step's time does not show.


def elsewhere(options: Iterable[Option]) -> list[Option]:
    return [option for option in options if not option.offer.lodging]


def is_free(option: Option) -> bool:
    """Then the run can wait for it, however little is left of the budget."""
    return bool(option.offer.lodging) and not option.offer.traits.billed


def will_do(situation: Situation, best: Option, ready: Sequence[Option], remaining: float) -> bool:
    """Whether the best option is a host that is in time, or is late with nothing else to be had."""
    return bool(best.offer.lodging) and (_is_in_time(situation, best, remaining) or not elsewhere(ready))


def _is_in_time(situation: Situation, option: Option, remaining: float) -> bool:
    deadline_at = situation.spec.deadline_at
    return deadline_at is None or situation.now + _MARGIN * option.hours(remaining) * 3600 <= deadline_at


def stay_or_leave(situation: Situation, attempt: Attempt, here: Option, others: Sequence[Option]) -> Stop | Wait:
    """`here` has the measured speed, and `others` are within the budget, best first. Only a deadline makes it leave."""
    remaining = situation.remaining(attempt.step)
    if not attempt.measured_step_s or _is_in_time(situation, here.but(setup_hours=0), remaining):
        return Wait()
    needed_s = here.work_hours * remaining * 3600
    away = (option for option in others if option.offer.place != here.offer.place)
    if faster := next((option for option in away if _is_in_time(situation, option, remaining)), None):
        return Stop("move", f"{here.offer} is too slow for the deadline: it would need {duration(needed_s)}.", faster)
    return Wait(f"Warning: {here.offer} may miss the deadline, and no machine within the budget would meet it.")


def has_failed(attempt: Attempt, since: float) -> bool:
    """Its disk, which cannot be made larger, was full. Or it has just turned the run out, or gone away."""
    turned_out = attempt.ended == "preempted" and (attempt.ended_at or 0) >= since
    return bool(attempt.option.offer.lodging) and (turned_out or attempt.cause == "disk")


def keys_sharing(situation: Situation, offer: Offer) -> list[str]:
    """Of the offers that a fault of this one is likely to strike too. Fewer of a host's GPUs are the same host."""
    alike = (option.offer for option in situation.spec.options if offer.lodging and option.offer.place == offer.place)
    return [offer.key, *(each.key for each in alike)]


def is_being_cleared(situation: Situation, option: Option) -> bool:
    """The run's last stay there still holds its GPUs, and would make the host look busy."""
    stays = (machine for machine in situation.state.live_machines if machine.billed_from is not None)
    return bool(option.offer.lodging) and any(machine.offer.place == option.offer.place for machine in stays)
