"""The 12-hour rule: which options may be rented, in which order, and why."""

from collections.abc import Iterable
from typing import Literal

from orchestrator.recipe.schema import Compute
from orchestrator.runs.records.offers import Candidate


def allowed(candidate: Candidate, compute: Compute, remaining: float = 1.0) -> bool:
    if candidate.offer.capabilities.owned:
        return True
    if candidate.offer.spot and compute.market == "auto":
        return candidate.hours(remaining) <= compute.spot_max_hours
    return compute.market != ("on-demand" if candidate.offer.spot else "spot")


def cost_usd(candidate: Candidate, remaining: float) -> float:
    """What options are ranked by. A machine that costs nothing comes first, whatever the bucket charges meanwhile."""
    return candidate.total_usd(remaining) if candidate.offer.capabilities.billed else 0.0


def rank(
    candidates: Iterable[Candidate],
    compute: Compute,
    remaining: float = 1.0,
    optimize: Literal["cost", "time"] = "cost",
) -> list[Candidate]:
    """The options that the market setting allows for the remaining share of the job, best first."""

    def score(candidate: Candidate) -> tuple[float, float, bool]:
        usd, hours = cost_usd(candidate, remaining), candidate.hours(remaining)
        return (usd, hours, candidate.offer.spot) if optimize == "cost" else (hours, usd, candidate.offer.spot)

    return sorted((candidate for candidate in candidates if allowed(candidate, compute, remaining)), key=score)


def reason(candidate: Candidate, compute: Compute, remaining: float = 1.0) -> str:
    """Why this option is on spot or on-demand."""
    hours, line = candidate.hours(remaining), compute.spot_max_hours
    if candidate.offer.capabilities.owned:
        return "your own machine"
    if compute.market != "auto":
        return f"{candidate.offer.market}, under market: {compute.market}"
    if candidate.offer.spot:
        return f"spot, since {hours:.1f} h is within the {line:g}-hour rule"
    if hours > line:
        return f"on-demand, since {hours:.1f} h is over the {line:g}-hour rule"
    return "on-demand, since no spot offer within the rule is cheaper"
