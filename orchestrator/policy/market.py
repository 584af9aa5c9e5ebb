"""The 12-hour rule: which options may be rented, in which order, and why."""

from collections.abc import Iterable
from typing import Literal

from orchestrator.recipe.schema import Compute
from orchestrator.runs.records.offers import Option


def allowed(option: Option, compute: Compute, remaining: float = 1.0) -> bool:
    if option.offer.traits.owned:
        return True
    if option.offer.spot and compute.market == "auto":
        return option.hours(remaining) <= compute.spot_max_hours
    return compute.market != ("on-demand" if option.offer.spot else "spot")


def cost_usd(option: Option, remaining: float) -> float:
    """What options are ranked by. A machine that costs nothing comes first, whatever the bucket charges meanwhile."""
    return option.total_usd(remaining) if option.offer.traits.billed else 0.0


def rank(
    options: Iterable[Option], compute: Compute, remaining: float = 1.0, optimize: Literal["cost", "time"] = "cost"
) -> list[Option]:
    """The options that the market setting allows for the remaining share of the job, best first."""

    def score(option: Option) -> tuple[float, float, bool]:
        usd, hours = cost_usd(option, remaining), option.hours(remaining)
        return (usd, hours, option.offer.spot) if optimize == "cost" else (hours, usd, option.offer.spot)

    return sorted((option for option in options if allowed(option, compute, remaining)), key=score)


def reason(option: Option, compute: Compute, remaining: float = 1.0) -> str:
    """Why this option is on spot or on-demand."""
    hours, line = option.hours(remaining), compute.spot_max_hours
    if option.offer.traits.owned:
        return "your own machine"
    if compute.market != "auto":
        return f"{option.offer.market}, under market: {compute.market}"
    if option.offer.spot:
        return f"spot, since {hours:.1f} h is within the {line:g}-hour rule"
    if hours > line:
        return f"on-demand, since {hours:.1f} h is over the {line:g}-hour rule"
    return "on-demand, since no spot offer within the rule is cheaper"
