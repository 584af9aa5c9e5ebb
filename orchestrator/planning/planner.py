"""Makes a plan, which ranks the ways to run a recipe by the cost of finishing it within its limits."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import duration, list_some, usd, utc_time
from orchestrator.planning import auto_length
from orchestrator.planning.estimates.estimator import UNKNOWN_GPU, Rejection, Survey, survey
from orchestrator.planning.estimates.more_nodes import survey_more_nodes
from orchestrator.planning.guidance import advice
from orchestrator.planning.guidance.remedies import what_would_fit
from orchestrator.planning.history.store_history import read_history
from orchestrator.planning.job import JobProfile, describe_job
from orchestrator.planning.market.offers import Market, listings_in_places, open_market
from orchestrator.planning.result import LEAST_BUDGET_USD, Plan
from orchestrator.policy.auto_steps import LimitsLeft
from orchestrator.policy.market import prefer_faster, rank
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.values import deadline_time
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.training_inputs import DataInfo, DerivedSetting, ModelSetup
from orchestrator.storage.base import Store

MAX_CANDIDATES = 200
_NOTABLE_GAIN = 1.1
_MAX_FALLBACK_COST_RATIO = 4.0  # A fallback may cost at most this many times the cheapest way to finish on-demand.


class NothingFits(OrchError):
    """No machine on offer can run the job."""

    def __init__(self, reasons: Sequence[str], advice: Sequence[str]) -> None:
        super().__init__("\n".join([*reasons, *advice]))
        self.summary = " ".join(reasons[:2])  # This is short enough for a table's cell.


def plan(
    recipe: Recipe,
    *,
    prices: Path | None = None,
    to_rent: bool = False,
    store: Store | str | None = None,
    data: DataInfo | None = None,
    optimize: Literal["cost", "time"] = "cost",
    setup: ModelSetup | None = None,
    derived: Sequence[DerivedSetting] = (),
    needs_cuda_13: bool = False,
    with_more_nodes: bool = False,
    expected_steps: int | None = None,
) -> Plan:
    """Returns the plan. If nothing can run the recipe, the plan has a `problem`, which `to_rent` raises instead.

    `derived` says which of the recipe's values a launch has filled in. `with_more_nodes` searches node counts even if
    nothing in the recipe calls for that. A resume of `train.steps: auto`, which is planned without its limits, gives
    `expected_steps`.
    """
    job = describe_job(recipe, data, setup, derived)
    recipe = job.recipe
    if recipe.train.has_auto_steps:
        job = replace(job, steps=min(job.steps, expected_steps)) if expected_steps else auto_length.at_first_guess(job)
    market = open_market(recipe.compute, prices, to_rent=to_rent, needs_cuda_13=needs_cuda_13)
    history = read_history(store, recipe)
    notes = [*market.notes, *history.notes, *job.notes]
    result = Plan(job, history.site, market.source, market.reference, optimize, notes=notes)
    now = store.now() if isinstance(store, Store) else time.time()
    limits = auto_length.limits_at_launch(recipe, now)

    def survey_for(job: JobProfile) -> Survey:
        listings = listings_in_places(market, recipe.compute)
        surveyed = survey(job, listings, history, market.host_offers)
        if not (with_more_nodes or optimize == "time" or _is_short_of_time(job, surveyed, limits, now)):
            return surveyed
        more = survey_more_nodes(job, listings, history, surveyed.estimates)
        return replace(surveyed, estimates=[*surveyed.estimates, *more])

    try:
        surveyed = survey_for(job)
        reaches = auto_length.reaches_of(job, surveyed.estimates, limits) if limits else []
        if ranked := auto_length.rank_by_reach(job, reaches, optimize):  # The length is now known well enough.
            result = replace(result, job=(job := auto_length.sized_for(job, ranked[0].steps)))
            surveyed = survey_for(job)
        unfit = [f"Left out {address}: {why}." for address, why in surveyed.unfit_hosts.items()]
        result = replace(result, rejected=surveyed.rejected, notes=[*notes, *unfit])
        if not surveyed.estimates:
            raise _nothing_fits(job, market, surveyed)
        if unknown := sorted({rejection.gpu for rejection in surveyed.rejected if rejection.why == UNKNOWN_GPU.why}):
            result = replace(result, notes=[*result.notes, f"Left out as unknown GPUs: {list_some(unknown, 6)}."])
        if limits:
            return _choose_furthest(result, surveyed, limits)
        result = _choose(result, surveyed, to_rent, now)
        if recipe.train.has_auto_steps:
            return replace(result, candidates=[auto_length.for_most_steps(job, found) for found in result.candidates])
        return result
    except OrchError as error:
        if to_rent or error.exit_code != OrchError.exit_code:  # Bad input is an error even for a plan.
            raise
        return replace(result, problem=str(error))


def _is_short_of_time(job: JobProfile, surveyed: Survey, limits: LimitsLeft | None, now: float) -> bool:
    """Returns whether the deadline holds back the machine that would otherwise be the best."""
    if not (deadline := job.recipe.limits.deadline) or not job.has_known_size:
        return False
    if limits:
        return auto_length.is_held_back_by_deadline(job, surveyed.estimates, limits)
    cheapest = min((estimate.candidate for estimate in surveyed.estimates), key=Candidate.total_usd, default=None)
    return not cheapest or now + cheapest.hours() * 3600 > deadline_time(deadline, now)


def _choose_furthest(result: Plan, surveyed: Survey, limits: LimitsLeft) -> Plan:
    """Completes the plan of `train.steps: auto`, whose best machine is the one that trains the most."""
    job, notes = result.job, list(result.notes)
    reaches = auto_length.reaches_of(job, surveyed.estimates, limits)
    if limits.budget_usd == math.inf and any(reach.candidate.offer.capabilities.billed for reach in reaches):
        raise InputError("train.steps: auto spends what it is given, so renting for it needs limits.budget_usd.")
    if not (by_reach := auto_length.rank_by_reach(job, reaches, result.optimize)):
        raise _nothing_within_limits(job, reaches)
    free = {id(candidate) for candidate in _not_busy([reach.candidate for reach in by_reach], notes)}
    by_reach = [reach for reach in by_reach if id(reach.candidate) in free]
    ranked = [auto_length.at_its_length(job, reach, result.site) for reach in by_reach]
    fallbacks = _best_and_fallbacks([reach.candidate for reach in by_reach], [reach.candidate for reach in reaches])
    tips = [*advice.why_not_cheapest(ranked[: sum(reach.cause == "data" for reach in by_reach) or 1])]
    gain = max((reach.steps for reach in reaches if reach.candidate.offer.spot), default=0) / by_reach[0].steps
    if gain >= _NOTABLE_GAIN and job.recipe.compute.market == "auto":
        rule = f"{job.recipe.compute.spot_max_hours:g}-hour rule"
        tips.append(f"Spot beyond the {rule} would train {gain:.1f}x as many tokens: --set compute.market=spot")
    return replace(
        result,
        ranked=ranked,
        candidates=fallbacks,
        notes=[*notes, *advice.warnings(job, result.site, ranked)],
        tips=[*tips, *advice.tips(job, ranked, fallbacks)],
    )


def _nothing_within_limits(job: JobProfile, reaches: Sequence[auto_length.Reach]) -> OrchError:
    if (furthest := max(reaches, key=lambda reach: reach.steps)).steps:
        return _only_on_other_market(job.recipe, furthest.candidate)
    first = min((reach.candidate for reach in reaches), key=lambda candidate: candidate.total_usd(0))
    return OrchError(
        f"The limits leave nothing for training. The cheapest start, on {first.offer}, takes "
        f"{duration(first.hours(0) * 3600)} and {usd(first.total_usd(0))}. Raise the budget, or move the deadline."
    )


def _only_on_other_market(recipe: Recipe, candidate: Candidate) -> OrchError:
    other_market = candidate.offer.market
    return OrchError(
        f"The machines that fit are offered only {other_market}, which compute.market: {recipe.compute.market} "
        f"rules out for this job. Use --set compute.market={other_market}."
    )


def _choose(result: Plan, surveyed: Survey, to_rent: bool, now: float) -> Plan:
    recipe, notes = result.job.recipe, list(result.notes)
    estimate_of = {id(estimate.candidate): estimate for estimate in surveyed.estimates}
    candidates = rank((estimate.candidate for estimate in surveyed.estimates), recipe.compute, optimize=result.optimize)
    if not candidates:
        raise _only_on_other_market(recipe, surveyed.estimates[0].candidate)
    candidates = _not_busy(candidates, notes)
    if not result.job.has_known_size:
        # The limits cannot be checked, and nothing says how much the cost of starting weighs.
        if result.optimize == "cost":
            candidates.sort(key=_running_usd)
        return replace(
            result, ranked=[estimate_of[id(candidate)] for candidate in candidates], candidates=candidates, notes=notes
        )
    hosts = {candidate.offer.region for candidate in candidates if candidate.offer.capabilities.shared}
    candidates, late = _in_time(candidates, recipe, now)
    too_slow = sorted(hosts - {candidate.offer.region for candidate in candidates})
    notes += [f"{address} is too slow for limits.deadline." for address in too_slow]
    candidates, over_budget = _within_budget(candidates, recipe, notes, to_rent)
    weighs_time = result.optimize == "cost" and candidates[0].total_usd() <= (recipe.limits.budget_usd or math.inf)
    candidates = prefer_faster(candidates) if weighs_time else candidates
    ranked = [estimate_of[id(candidate)] for candidate in candidates]
    notes += advice.about_the_queue(recipe, candidates)
    fallbacks = _best_and_fallbacks(candidates, [estimate.candidate for estimate in surveyed.estimates])
    return replace(
        result,
        ranked=ranked,
        candidates=fallbacks,
        rejected=[*surveyed.rejected, *_excluded_gpus([*late, *over_budget], candidates)],
        notes=[*notes, *advice.warnings(result.job, result.site, ranked)],
        tips=[*(advice.why_not_cheapest(ranked) if weighs_time else ()), *advice.tips(result.job, ranked, fallbacks)],
    )


def _running_usd(candidate: Candidate) -> float:
    """Returns the cost of the work without that of starting a machine. It is zero for a machine that is not billed."""
    return candidate.total_usd() - candidate.total_usd(0) if candidate.offer.capabilities.billed else 0.0


def _not_busy(candidates: list[Candidate], notes: list[str]) -> list[Candidate]:
    """Returns the candidates whose GPUs are free, or all of them if none is. It adds a note for each busy host.

    Busy GPUs remain among the plan's fallbacks, since they may be free when a machine is next needed.
    """
    free = [
        candidate for candidate in candidates if not (candidate.offer.allocation and candidate.offer.allocation.busy)
    ]
    hosts = {candidate.offer.region for candidate in candidates if candidate.offer.capabilities.shared}
    waiting_note = "" if free else " The run waits for them, for up to limits.capacity_wait_hours."
    notes += [
        f"The GPUs of {host} are busy now.{waiting_note}"
        for host in sorted(hosts - {candidate.offer.region for candidate in free})
    ]
    return free or candidates


def _in_time(candidates: list[Candidate], recipe: Recipe, now: float) -> tuple[list[Candidate], list[Rejection]]:
    """Returns the candidates that can meet the deadline, and rejections of the others. It raises if none can."""
    if recipe.limits.deadline is None:
        return candidates, []
    left_s = deadline_time(recipe.limits.deadline, now) - now
    fastest = min(candidates, key=Candidate.hours)
    if (earliest_s := fastest.hours() * 3600) > left_s:
        raise OrchError(
            f"limits.deadline {recipe.limits.deadline} cannot be met. The earliest finish is in "
            f"{duration(earliest_s)}, at {utc_time(now + earliest_s)}, on {fastest.offer}. "
            "Move the deadline, allow more or faster GPUs, or shorten the job."
        )
    late = [
        _rejection(candidate, f"takes {duration(taken_s)}: {duration(taken_s - left_s)} past limits.deadline")
        for candidate in candidates
        if (taken_s := candidate.hours() * 3600) > left_s
    ]
    return [candidate for candidate in candidates if candidate.hours() * 3600 <= left_s], late


def _within_budget(
    candidates: list[Candidate], recipe: Recipe, notes: list[str], to_rent: bool
) -> tuple[list[Candidate], list[Rejection]]:
    """Returns the candidates that can finish within the budget, and rejections of the others.

    If none can, a launch still goes ahead, since the run saves when the budget is spent and can be resumed.
    """
    budget_usd = recipe.limits.budget_usd or math.inf
    by_cost = sorted(candidates, key=Candidate.total_usd)
    if (least_usd := by_cost[0].total_usd()) > budget_usd:
        text = (
            f"The cheapest way to finish costs {usd(least_usd)}, on {by_cost[0].offer}: {usd(least_usd - budget_usd)} "
            f"over limits.budget_usd. A run would save and stop when its {usd(budget_usd)} is spent."
        )
        if not to_rent:
            raise OrchError(f"{text} Raise the budget, or shorten the job.")
        notes.append(text)
        return by_cost, []
    over_budget = [
        _rejection(candidate, f"costs {usd(total_usd)}: {usd(total_usd - budget_usd)} over limits.budget_usd")
        for candidate in by_cost
        if (total_usd := candidate.total_usd()) > budget_usd
    ]
    return [candidate for candidate in candidates if candidate.total_usd() <= budget_usd], over_budget


def _rejection(candidate: Candidate, why: str) -> Rejection:
    return Rejection(candidate.offer.gpu, candidate.offer.gpu_count, why)


def _excluded_gpus(rejections: Sequence[Rejection], candidates: Sequence[Candidate]) -> list[Rejection]:
    """Returns the first rejection of each model and number of GPUs that the limits rule out at every price."""
    kept = {(candidate.offer.gpu, candidate.offer.gpu_count) for candidate in candidates}
    first_rejections = {(rejection.gpu, rejection.gpu_count): rejection for rejection in reversed(rejections)}
    return [rejection for gpus, rejection in first_rejections.items() if gpus not in kept][::-1]


def _best_and_fallbacks(ranked: Sequence[Candidate], all_candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns what the supervisor may rent, beginning with the best candidate.

    Then comes each provider's cheapest machine of each GPU size, market and number of nodes, then their second
    cheapest, and so on.
    """
    best = ranked[0]
    on_demand_usd = min(
        (candidate.total_usd() for candidate in all_candidates if candidate.offer.is_on_demand), default=0.0
    )
    limit_usd = max(LEAST_BUDGET_USD, _MAX_FALLBACK_COST_RATIO * max(best.total_usd(), on_demand_usd))
    count_in_group: Counter[tuple[str, bool, float, int]] = Counter()
    with_rank_in_group = []
    for candidate in sorted(all_candidates, key=Candidate.total_usd):
        # A run that began in bf16 cannot be trusted to go on in fp16, whose range is far narrower.
        drops_to_fp16 = candidate.execution.precision == "fp16" != best.execution.precision
        if (
            (candidate.offer.capabilities.owned or candidate.total_usd() <= limit_usd)
            and candidate is not best
            and not drops_to_fp16
        ):
            group = candidate.offer.provider, candidate.offer.spot, candidate.gpu_gib, candidate.offer.nodes
            with_rank_in_group.append((count_in_group[group], candidate))
            count_in_group[group] += 1
    return [
        best,
        *(candidate for _, candidate in sorted(with_rank_in_group, key=lambda entry: entry[0])[: MAX_CANDIDATES - 1]),
    ]


def _nothing_fits(job: JobProfile, market: Market, surveyed: Survey) -> NothingFits:
    wanted = ", ".join(job.recipe.compute.gpus)
    if surveyed.unfit_hosts and not market.listings:
        unfit = (f"{address}: {why}." for address, why in surveyed.unfit_hosts.items())
        own = "none of compute.hosts" if job.recipe.compute.hosts else "nothing in your cluster"
        lines = [f"The job fits {own}, and no cloud is on offer.", *unfit]
    elif surveyed.rejected:
        lines = [f"The job fits no machine in {market.source}{f' among {wanted}' if wanted else ''}."]
        nearest = min(surveyed.rejected, key=lambda rejection: rejection.needed_ratio)
        lines.append(f"The nearest is {nearest.gpu_count}x {nearest.gpu}: {nearest.why}.")
    else:
        kinds = sorted({(row.gpu, row.gpu_count) for row in listings_in_places(market, job.recipe.compute)})
        on_offer = list_some([f"{gpu}:{count}" for gpu, count in kinds], 40)
        lines = [f"No machine in {market.source} has a price{f' and compute.gpus: {wanted}' if wanted else ''}."]
        lines += [f"There are {on_offer}."] if wanted and kinds else []
    if remedies := what_would_fit(job, market):
        return NothingFits(lines, ["What would work:", *(f"  {remedy}" for remedy in remedies)])
    return NothingFits(lines, ["Use a smaller model, or more nodes with compute.nodes."] if job.work else [])
