"""Make a plan: rank the ways to run a recipe by the cost of finishing it, within its limits."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import duration, some, usd, when
from orchestrator.planning.estimates.estimator import UNKNOWN_GPU, Rejection, Survey, survey
from orchestrator.planning.guidance import advice
from orchestrator.planning.guidance.remedies import what_would_fit
from orchestrator.planning.history.experience import consult
from orchestrator.planning.job import JobProfile, describe_job
from orchestrator.planning.market.offers import Market, in_places, open_market
from orchestrator.planning.result import LEAST_BUDGET_USD, Plan
from orchestrator.policy.market import rank
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import deadline_time
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.training_inputs import DataInfo, Derived, ModelSetup
from orchestrator.storage.base import Store

MAX_CANDIDATES = 200
_DEAREST_CANDIDATE = 4.0  # Times the cheapest way to finish on-demand.


class NothingFits(OrchError):
    """No machine on offer can run the job."""

    def __init__(self, reasons: Sequence[str], advice: Sequence[str]) -> None:
        super().__init__("\n".join([*reasons, *advice]))
        self.summary = " ".join(reasons[:2])  # This one line suits a table.


def plan(
    recipe: Recipe,
    *,
    prices: Path | None = None,
    to_rent: bool = False,
    store: Store | str | None = None,
    data: DataInfo | None = None,
    optimize: Literal["cost", "time"] = "cost",
    setup: ModelSetup | None = None,
    derived: Sequence[Derived] = (),
) -> Plan:
    """With no way to run the recipe, the plan has a `problem`; with `to_rent` that is raised instead.

    `derived` says which of the recipe's values a launch has filled in.
    """
    job = describe_job(recipe, data, setup, derived)
    recipe = job.recipe
    market, experience = open_market(recipe.compute, prices, to_rent=to_rent), consult(store, recipe)
    notes = [*market.notes, *experience.notes, *job.notes]
    result = Plan(job, experience.site, market.source, market.reference, optimize, notes=notes)
    try:
        found = survey(job, in_places(market, recipe.compute), experience, market.own)
        unfit = [f"Left out {address}: {why}." for address, why in found.unfit_hosts.items()]
        result = replace(result, rejected=found.rejected, notes=[*notes, *unfit])
        if not found.estimates:
            raise _nothing_fits(job, market, found)
        return _choose(result, found, to_rent, store.now() if isinstance(store, Store) else time.time())
    except OrchError as error:
        if to_rent or error.exit_code != 1:
            raise
        return replace(result, problem=str(error))


def _choose(result: Plan, found: Survey, to_rent: bool, now: float) -> Plan:
    recipe, notes = result.job.recipe, list(result.notes)
    if unknown := sorted({rejection.gpu for rejection in found.rejected if rejection.why == UNKNOWN_GPU.why}):
        notes.append(f"Left out as unknown GPUs: {some(unknown, 6)}.")
    by_option = {id(estimate.candidate): estimate for estimate in found.estimates}
    options = rank((estimate.candidate for estimate in found.estimates), recipe.compute, optimize=result.optimize)
    if not options:
        other = found.estimates[0].candidate.offer.market
        raise OrchError(
            f"The machines that fit are offered only {other}, which compute.market: {recipe.compute.market} rules "
            f"out for this job. Use --set compute.market={other}."
        )
    options = _not_busy(options, notes)
    if not result.job.is_sized:  # Then no limit can be weighed, and the start counts for nothing.
        if result.optimize == "cost":
            options.sort(
                key=lambda candidate: (
                    candidate.offer.capabilities.billed * (candidate.total_usd() - candidate.total_usd(0))
                )
            )
        return replace(
            result, ranked=[by_option[id(candidate)] for candidate in options], candidates=options, notes=notes
        )
    hosts = {candidate.offer.region for candidate in options if candidate.offer.capabilities.shared}
    options, late = _in_time(options, recipe, now)
    too_slow = sorted(hosts - {candidate.offer.region for candidate in options})
    notes += [f"{address} is too slow for limits.deadline." for address in too_slow]
    options, dear = _within_budget(options, recipe, notes, to_rent)
    ranked = [by_option[id(candidate)] for candidate in options]
    candidates = _candidates(options, [estimate.candidate for estimate in found.estimates])
    return replace(
        result,
        ranked=ranked,
        candidates=candidates,
        rejected=[*found.rejected, *_unranked([*late, *dear], options)],
        notes=[*notes, *advice.warnings(result.job, result.site, ranked)],
        tips=list(advice.tips(result.job, ranked, candidates)),
    )


def _not_busy(options: list[Candidate], notes: list[str]) -> list[Candidate]:
    """Busy GPUs remain among the candidates, since they may have come free when a machine is next needed."""
    free = [candidate for candidate in options if not (candidate.offer.allocation and candidate.offer.allocation.busy)]
    hosts = {candidate.offer.region for candidate in options if candidate.offer.capabilities.shared}
    then = "" if free else " The run waits for them, for up to limits.capacity_wait_hours."
    notes += [
        f"The GPUs of {host} are busy now.{then}" for host in sorted(hosts - {each.offer.region for each in free})
    ]
    return free or options


def _in_time(options: list[Candidate], recipe: Recipe, now: float) -> tuple[list[Candidate], list[Rejection]]:
    if recipe.limits.deadline is None:
        return options, []
    left_s = deadline_time(recipe.limits.deadline, now) - now
    earliest_s = min(candidate.hours() for candidate in options) * 3600
    if earliest_s > left_s:
        raise OrchError(
            f"limits.deadline {recipe.limits.deadline} cannot be met. The earliest finish is in "
            f"{duration(earliest_s)}, at {when(now + earliest_s)}. "
            "Move the deadline, allow more or faster GPUs, or shorten the job."
        )
    late = [
        _rejection(candidate, f"takes {duration(taken_s)}: {duration(taken_s - left_s)} past limits.deadline")
        for candidate in options
        if (taken_s := candidate.hours() * 3600) > left_s
    ]
    return [candidate for candidate in options if candidate.hours() * 3600 <= left_s], late


def _within_budget(
    options: list[Candidate], recipe: Recipe, notes: list[str], to_rent: bool
) -> tuple[list[Candidate], list[Rejection]]:
    """A launch may go ahead on too small a budget, since the run saves when it is spent and can be resumed."""
    budget_usd = recipe.limits.budget_usd or math.inf
    by_cost = sorted(options, key=Candidate.total_usd)
    if (least_usd := by_cost[0].total_usd()) > budget_usd:
        text = (
            f"The cheapest way to finish costs {usd(least_usd)}, on {by_cost[0].offer}: {usd(least_usd - budget_usd)} "
            f"over limits.budget_usd. A run would save and stop when its {usd(budget_usd)} is spent."
        )
        if not to_rent:
            raise OrchError(f"{text} Raise the budget, or shorten the job.")
        notes.append(text)
        return by_cost, []
    dear = [
        _rejection(candidate, f"costs {usd(total_usd)}: {usd(total_usd - budget_usd)} over limits.budget_usd")
        for candidate in by_cost
        if (total_usd := candidate.total_usd()) > budget_usd
    ]
    return [candidate for candidate in options if candidate.total_usd() <= budget_usd], dear


def _rejection(candidate: Candidate, why: str) -> Rejection:
    return Rejection(candidate.offer.gpu, candidate.offer.gpu_count, why)


def _unranked(rejections: Sequence[Rejection], options: Sequence[Candidate]) -> list[Rejection]:
    """One reason for each kind of machine that the limits rule out at every price."""
    kept = {(candidate.offer.gpu, candidate.offer.gpu_count) for candidate in options}
    by_kind = {(each.gpu, each.gpu_count): each for each in reversed(rejections)}
    return [each for kind, each in by_kind.items() if kind not in kept][::-1]


def _candidates(ranked: Sequence[Candidate], everything: Sequence[Candidate]) -> list[Candidate]:
    """The choice, then each provider's best machine of each size and market, then their second best, and so on."""
    best = ranked[0]
    on_demand_usd = min(
        (candidate.total_usd() for candidate in everything if candidate.offer.is_on_demand), default=0.0
    )
    limit_usd = max(LEAST_BUDGET_USD, _DEAREST_CANDIDATE * max(best.total_usd(), on_demand_usd))
    seen: Counter[tuple[str, bool, float]] = Counter()
    turns = []
    for candidate in sorted(everything, key=Candidate.total_usd):
        # A run that began in bf16 cannot be trusted to go on in fp16, whose range is far narrower.
        narrower = candidate.execution.precision == "fp16" != best.execution.precision
        if (
            (candidate.offer.capabilities.owned or candidate.total_usd() <= limit_usd)
            and candidate is not best
            and not narrower
        ):
            kind = candidate.offer.provider, candidate.offer.spot, candidate.gpu_gib
            turns.append((seen[kind], candidate))
            seen[kind] += 1
    return [best, *(candidate for _, candidate in sorted(turns, key=lambda turn: turn[0])[: MAX_CANDIDATES - 1])]


def _nothing_fits(job: JobProfile, market: Market, found: Survey) -> NothingFits:
    wanted = ", ".join(job.recipe.compute.gpus)
    if found.unfit_hosts and not market.listings:
        unfit = (f"{address}: {why}." for address, why in found.unfit_hosts.items())
        lines = ["The job fits none of compute.hosts, and no cloud is on offer.", *unfit]
    elif found.rejected:
        lines = [f"The job fits no machine in {market.source}{f' among {wanted}' if wanted else ''}."]
        nearest = min(found.rejected, key=lambda rejection: rejection.excess)
        lines.append(f"The nearest is {nearest.gpu_count}x {nearest.gpu}: {nearest.why}.")
    else:
        kinds = sorted({(row.gpu, row.gpu_count) for row in in_places(market, job.recipe.compute)})
        on_offer = some([f"{gpu}:{count}" for gpu, count in kinds], 40)
        lines = [f"No machine in {market.source} has a price{f' and compute.gpus: {wanted}' if wanted else ''}."]
        lines += [f"There are {on_offer}."] if wanted and kinds else []
    if remedies := what_would_fit(job, market):
        return NothingFits(lines, ["What would work:", *(f"  {remedy}" for remedy in remedies)])
    return NothingFits(lines, ["Use a smaller model, or more nodes with compute.nodes."] if job.work else [])
