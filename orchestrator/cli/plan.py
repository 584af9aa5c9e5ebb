"""`orch plan`, and the display of a plan, which `orch launch` and `orch sweep` share."""

import atexit
import gc
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import count, duration, usd
from orchestrator.text.cleaning import strip_control_codes

if TYPE_CHECKING:
    from rich.console import RenderableType

    from orchestrator.planning.estimates.cost import Estimate
    from orchestrator.planning.result import Plan

_FALLBACKS_SHOWN = 4
_REJECTIONS_SHOWN = 3


def plan(
    recipe: common.RecipeArg,
    prices: common.PricesOpt = None,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    optimize: Annotated[Literal["cost", "time"], typer.Option(help="What to rank by.")] = "cost",
    explain: Annotated[bool, typer.Option("--explain", help="Show the arithmetic and every rejection.")] = False,
    project_factor: Annotated[
        float | None,
        typer.Option(min=1, max=1000, metavar="X", help="A project's cost, with trial runs, over one run's: 2.5."),
    ] = None,
    as_json: common.JsonOpt = False,
) -> None:
    """Rank the ways to run a recipe by the cost of finishing it. Rents nothing."""
    # Python's garbage collector would otherwise scan the modules and a large catalog's rows again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Its last scans, as the process ends, would take a tenth of the command's time.
    from orchestrator.lineage.resolve import resolve_recipe
    from orchestrator.planning import planner
    from orchestrator.providers.registry import capabilities_of, with_provider
    from orchestrator.recipe.load import load_recipe
    from orchestrator.runs.locate import store_url

    loaded_recipe = with_provider(resolve_recipe(load_recipe(recipe, sets or ()), store), provider)
    if not any(capabilities.remote for capabilities in capabilities_of(loaded_recipe)):
        raise InputError(
            "A run on this computer rents nothing, so it has no plan. Name another provider, or launch it."
        )
    with output.show_progress("Planning"):
        result = planner.plan(loaded_recipe, prices=prices, store=store_url(store, loaded_recipe), optimize=optimize)
    result = replace(result, project_factor=project_factor or result.project_factor)
    if as_json:
        output.show_json(result.to_json())
    else:
        show_plan(result, explain=explain)
    if result.problem:
        output.say(result.problem, "red")
        raise typer.Exit(1)


def show_plan(plan: "Plan", *, stderr: bool = False, explain: bool = False) -> None:
    console = output.console(stderr=stderr)
    console.print(strip_control_codes(_headline(plan)), style="bold")
    console.print(strip_control_codes(f"Prices: {plan.source}{', not offers' if plan.reference else ''}."))
    for block in _blocks(plan, explain):
        console.print()
        console.print(block)
    if plan.tips or plan.notes:
        console.print()
    for tip in plan.tips:
        console.print(strip_control_codes(tip), soft_wrap=True)  # A tip ends in text to copy, so it is not wrapped.
    for note in plan.notes:
        console.print(strip_control_codes(f"Warning: {note}"), style="yellow")


def _blocks(plan: "Plan", explain: bool) -> Iterator["RenderableType"]:
    """Yields the plan's tables, in the order in which they are shown."""
    from orchestrator.defaults import display as derived
    from orchestrator.planning.guidance.explain import explain as arithmetic

    if plan.job.derived:
        yield output.table(derived.HEADERS, derived.as_rows(plan.job.derived))
    if plan.ranked:
        yield _candidate_table(plan)
        yield output.table(("", ""), _summary(plan))
    if plan.ranked and explain:
        for title, steps in arithmetic(plan, plan.ranked[0]).items():
            if plan.job.has_known_size or title == "Memory":
                yield output.table((title, ">", ""), steps)
    if plan.rejected:
        shown = sorted(plan.rejected, key=lambda rejection: rejection.needed_ratio)[
            : None if explain else _REJECTIONS_SHOWN
        ]
        rows = [(f"{rejection.gpu_count}x {rejection.gpu:.30}", rejection.why) for rejection in shown]
        if hidden := len(plan.rejected) - len(shown):
            rows.append((f"{hidden:,} more", "`orch plan --explain` lists them"))
        yield output.table(("Rejected", ""), rows)


def _candidate_table(plan: "Plan") -> "RenderableType":
    headers = ("", "GPUs", "where", "market", ">$/h", ">tokens/s")
    totals = (">time", ">total") if plan.job.has_known_size else (">$/M tokens",)
    if plan.has_auto_length:
        headers = (*headers[:-1], ">tokens")
    table = output.table((*headers, *totals), (_row(role, estimate, plan) for role, estimate in _highlights(plan)))
    table.padding, table.rows[0].style = (0, 1, 0, 0), "bold"
    for column in table.columns:  # In a narrow terminal, only the "where" column shrinks.
        column.no_wrap, column.overflow = column.header != "where", "ellipsis"
    return table


def _headline(plan: "Plan") -> str:
    job, work = plan.job, plan.job.work
    if work is None:
        return f"{job.recipe.name}: a command of about {duration((job.recipe.compute.hours or 0) * 3600)}"
    about = "" if job.data_spread == (1, 1) else "about "
    amount = f"{about}{job.steps:,} steps, {count(job.steps * work.tokens_per_step)} tokens"
    if plan.has_auto_length:
        amount = f"about {plan.ranked[0].steps:,} steps, {count(plan.tokens(plan.ranked[0]))} tokens"
    elif job.recipe.train.has_auto_steps:
        amount = "as many steps as the limits allow"
    amount = amount if job.has_known_size else "data of unknown size"
    return f"{job.recipe.name}: {work.training.name}, {count(work.model.params)} parameters, {amount}"


def _highlights(plan: "Plan") -> list[tuple[str, "Estimate"]]:
    """Returns the estimates to show, each with its label.

    They are the choice, the cheapest and the fastest, and as fallbacks the best on the other market, at other providers
    and on other GPUs.
    """
    ranked = plan.ranked
    # For data of unknown size, the cheapest is judged without the fixed cost of starting.
    setup_weight = 0 if plan.job.has_known_size else 1
    free = [estimate for estimate in ranked if not estimate.candidate.offer.capabilities.billed][:1]
    cheapest = min(
        free or ranked,
        key=lambda estimate: estimate.candidate.total_usd() - setup_weight * estimate.candidate.total_usd(0),
    )
    # Among equally fast ones, the best ranked is taken.
    fastest = min(ranked, key=lambda estimate: estimate.candidate.hours())
    extremes = [("cheapest", cheapest), ("fastest", fastest)]
    extremes = sorted(
        extremes if plan.optimize == "cost" else extremes[::-1], key=lambda extreme: extreme[1] is not ranked[0]
    )
    # Where each machine trains another number of tokens, the cheapest and the fastest would be those that do least.
    extremes = extremes[: 0 if plan.has_auto_length else 1 if cheapest is fastest else 2]
    if not any(estimate is ranked[0] for _, estimate in extremes):
        extremes.insert(0, ("choice", ranked[0]))
    shown, fallbacks = [estimate.candidate.offer for _, estimate in extremes], set[int]()
    for trait in ("spot", "provider", "gpu", "key"):
        seen = {getattr(offer, trait) for offer in shown}
        for rank, estimate in enumerate(ranked):
            if len(fallbacks) < _FALLBACKS_SHOWN and (value := getattr(estimate.candidate.offer, trait)) not in seen:
                seen.add(value)
                shown.append(estimate.candidate.offer)
                fallbacks.add(rank)
    return [*extremes, *(("fallback", ranked[rank]) for rank in sorted(fallbacks))]


def _row(role: str, estimate: "Estimate", plan: "Plan") -> tuple[str, ...]:
    candidate, offer = estimate.candidate, estimate.candidate.offer
    speed = (
        f"{'' if candidate.measured else '~'}{candidate.tokens_per_second:,.0f}" if candidate.tokens_per_second else "-"
    )
    if plan.has_auto_length:
        speed = f"{'' if candidate.measured else '~'}{count(plan.tokens(estimate))}"
    # Of a region like Vast's "Norway, NO, EU", only the country's code is shown.
    region = (offer.zone or offer.region).split(", ")[-2:][0]
    totals = [duration(candidate.hours() * 3600), usd(candidate.total_usd())]
    return (
        role,
        f"{f'{offer.nodes}x' if offer.nodes > 1 else ''}{offer.gpu_count}x {offer.gpu:.15}",
        (region if offer.allocation else "/".join(filter(None, (offer.provider, region))))[:40],
        "your own" if offer.capabilities.owned else offer.market,
        f"{offer.usd_per_hour:,.2f}",
        speed,
        *(totals if plan.job.has_known_size else [f"{plan.usd_per_million_tokens(estimate) or 0:,.3f}"]),
    )


def _summary(plan: "Plan") -> Iterator[tuple[str, str]]:
    """Yields the labelled lines that describe the best candidate."""
    from orchestrator.planning.guidance.explain import describe_execution
    from orchestrator.policy.market import reason

    best, work = plan.ranked[0], plan.job.work
    candidate, (low, high) = best.candidate, best.spread
    yield "Choice", str(candidate.offer)
    if plan.job.has_known_size:
        yield "Market", reason(candidate, plan.job.recipe.compute)
    if work:
        yield (
            "Fit",
            f"{candidate.peak_gib_per_gpu:,.1f} of {candidate.gpu_gib} GiB with {describe_execution(work, candidate)}",
        )
    if candidate.evaluation_hours:
        yield "Eval", f"{duration(candidate.evaluation_hours * 3600)} after the last step, which the figures include"
    if extras_usd := candidate.offer.extras_usd_per_hour:
        yield "Extras", f"{usd(extras_usd)}/h for disks and addresses, beside the machine's price"
    basis = (
        "from compute.hours" if not work else "measured speed" if candidate.measured else "~ marks an estimated speed"
    )
    if not plan.job.has_known_size:
        rate = plan.usd_per_million_tokens(best) or 0
        yield "Cost", f"{usd(rate * low)} to {usd(rate * high)} for a million tokens ({basis})"
        return
    if best.ends_by in ("budget", "deadline"):
        tokens = " to ".join(count(plan.tokens(best) / share) for share in (high, low))
        yield "Length", f"the most that any machine trains within the limits; it cools down for the {best.ends_by}"
        yield "Range", f"{tokens} tokens ({basis})"
    else:
        if plan.has_auto_length:
            yield "Length", "the data ends the run before the limits do, and the rest is left unspent"
        hours = " to ".join(duration(candidate.hours(share) * 3600) for share in (low, high))
        costs = " to ".join(map(usd, plan.range_usd(best)))
        yield "Range", f"{costs} in {hours} ({basis})"
    if per_million := plan.usd_per_million_tokens(best):
        yield "Tokens", f"{usd(per_million)} a million, without the start"
    if candidate.offer.capabilities.billed:
        yield "Project", f"{usd(plan.project_usd or 0)}, allowing {plan.project_factor:g}x for trial runs"
