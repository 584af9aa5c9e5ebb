"""The 12-hour rule: which candidates may be rented, in which order, and why.

Under `compute.market: auto`, spot is allowed only for a job that needs at most `compute.spot_max_hours`, which is 12 by
default. In each function, `remaining` is the share of the job that is left.
"""

from collections.abc import Iterable
from typing import Literal

from orchestrator.recipe.schema import Compute
from orchestrator.runs.records.offers import Candidate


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
        usd, hours = cost_usd(candidate, remaining), candidate.hours(remaining)
        return (usd, hours, candidate.offer.spot) if optimize == "cost" else (hours, usd, candidate.offer.spot)

    return sorted((candidate for candidate in candidates if is_allowed(candidate, compute, remaining)), key=score)


def reason(candidate: Candidate, compute: Compute, remaining: float = 1.0) -> str:
    """Explains to the user why this candidate is on spot or on-demand."""
    hours, max_hours = candidate.hours(remaining), compute.spot_max_hours
    if candidate.offer.capabilities.owned:
        return "your own machine"
    if compute.market != "auto":
        return f"{candidate.offer.market}, under market: {compute.market}"
    if candidate.offer.spot:
        return f"spot, since {hours:.1f} h is within the {max_hours:g}-hour rule"
    if hours > max_hours:
        return f"on-demand, since {hours:.1f} h is over the {max_hours:g}-hour rule"
    return "on-demand, since no spot offer within the rule is cheaper"
