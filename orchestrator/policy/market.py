"""The 12-hour rule: which candidates may be rented, in which order, and why.

Under `compute.market: auto`, spot is allowed only for a job that needs at most `compute.spot_max_hours`, which is 12 by
default. In each function, `remaining` is the share of the job that is left.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from orchestrator.recipe.schema import Compute
from orchestrator.runs.records.offers import Candidate

# Two costs count as the same if they differ by less than this share: the first where a speed is only estimated, and the
# second where both are measured. Estimates err by more, but much of a job's error is the same on every machine.
_ESTIMATED_TOLERANCE, _MEASURED_TOLERANCE = 0.05, 0.02
_FASTER_RATIO = 0.8  # A machine counts as faster only if it needs at most this share of the time.


def is_allowed(candidate: Candidate, compute: Compute, remaining: float = 1.0) -> bool:
    if candidate.offer.capabilities.owned:
        return True
    if candidate.offer.spot and compute.market == "auto":
        return candidate.hours(remaining) <= compute.spot_max_hours
    return compute.market != ("on-demand" if candidate.offer.spot else "spot")


def cost_usd(candidate: Candidate, remaining: float) -> float:
    """Returns the cost by which candidates are ranked. A free machine counts as 0, whatever the bucket charges."""
    return candidate.total_usd(remaining) if candidate.offer.capabilities.billed else 0.0


def rank(
    candidates: Iterable[Candidate],
    compute: Compute,
    remaining: float = 1.0,
    optimize: Literal["cost", "time"] = "cost",
) -> list[Candidate]:
    """Returns the candidates that the market setting allows, best first."""

    def score(candidate: Candidate) -> tuple[float, float, bool]:
        usd, hours = cost_usd(candidate, remaining), candidate.hours_with_wait(remaining)
        return (usd, hours, candidate.offer.spot) if optimize == "cost" else (hours, usd, candidate.offer.spot)

    return sorted((candidate for candidate in candidates if is_allowed(candidate, compute, remaining)), key=score)


def prefer_faster(candidates: Sequence[Candidate], remaining: float = 1.0) -> list[Candidate]:
    """Takes candidates that begin with the cheapest, and puts a clearly faster one first if it costs about the same."""
    if not candidates:
        return []
    cheapest = candidates[0]

    def is_as_cheap_and_faster(candidate: Candidate) -> bool:
        tolerance = _MEASURED_TOLERANCE if cheapest.measured and candidate.measured else _ESTIMATED_TOLERANCE
        is_faster = candidate.hours_with_wait(remaining) < _FASTER_RATIO * cheapest.hours_with_wait(remaining)
        return is_faster and cost_usd(candidate, remaining) <= (1 + tolerance) * cost_usd(cheapest, remaining)

    faster = filter(is_as_cheap_and_faster, candidates)
    best = min(faster, key=lambda candidate: candidate.hours_with_wait(remaining), default=cheapest)
    return [best, *(candidate for candidate in candidates if candidate is not best)]


def reason(candidate: Candidate, compute: Compute, remaining: float = 1.0) -> str:
    """Explains to the user why this candidate is on spot or on-demand."""
    hours, max_hours = candidate.hours(remaining), compute.spot_max_hours
    if candidate.offer.capabilities.owned:
        return "your own cluster" if candidate.offer.queue else "your own machine"
    if compute.market != "auto":
        return f"{candidate.offer.market}, under market: {compute.market}"
    if candidate.offer.spot:
        return f"spot, since {hours:.1f} h is within the {max_hours:g}-hour rule"
    if hours > max_hours:
        return f"on-demand, since {hours:.1f} h is over the {max_hours:g}-hour rule"
    return "on-demand, since no spot offer within the rule is cheaper"
