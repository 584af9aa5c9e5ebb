"""Prepares the texts, figures and charts of a run's page."""

import os
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator.evaluation.scoring import ScoredEvaluation
from orchestrator.messages.units import duration, usd, utc_time
from orchestrator.recipe.load import dump_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import without_secrets
from orchestrator.report import charts
from orchestrator.report.facts import RunFacts
from orchestrator.runs.billing import ledger, stages
from orchestrator.runs.records.layout import attempt_number

ROWS_SHOWN = 200
_STAGE_NAMES = {
    "starting": "checks and imports",
    stages.USER_SETUP: "the recipe's set-up",
    "downloading": "loading model and data",
    "scoring": "scoring rows with the starting weights",
    stages.FIRST_STEP: "the first step",
}


class Tile(NamedTuple):
    """Holds one headline figure at the top of a page."""

    label: str
    value: str
    detail: str = ""
    share: float | None = None  # If it is set, a bar under the figure is filled to this share.


def run_view(facts: RunFacts) -> dict[str, Any]:
    """Returns the variables of run.html."""
    status, recipe = facts.status, facts.status.spec.recipe
    bill = ledger.bill(status.spec, status.state, status.at)
    group = [f"part of {status.spec.group}"] if status.spec.group else []
    return {
        "kind": "run",
        "name": status.state.run,
        "state": status.state.state,
        "live": not status.state.finished,
        "about": [
            *describe_recipe(recipe),
            *(f"from {ancestor}" for ancestor in facts.ancestors),
            f"launched {utc_time(status.spec.created_at)}",
            *group,
        ],
        "written": utc_time(status.at),
        "alerts": list(_alerts(facts)),
        "tiles": list(_tiles(facts, bill)),
        "loss": charts.loss_chart(facts),
        "timeline": charts.timeline_chart(facts),
        "spend": charts.spend_chart(facts),
        "details": list(charts.detail_charts(facts)),
        "samples": facts.samples,
        "bill": bill,
        "stages": _stages(facts),
        "attempts": list(_attempts(facts)),
        "attempt_count": len(status.state.attempts),
        "events": [(utc_time(event.at), str(event.notice)) for event in facts.events if event.text][-ROWS_SHOWN:],
        "log": "\n".join(facts.log_tail),
        "recipe": shareable_recipe(recipe),
        "recipes": [recipe],
    }


def describe_recipe(recipe: Recipe) -> list[str]:
    model = os.path.basename(recipe.model) if recipe.model and os.path.isabs(recipe.model) else recipe.model
    return [part for part in (recipe.training.name, model) if part]


def shareable_recipe(recipe: Recipe) -> str:
    return dump_recipe(without_secrets(recipe))


def _alerts(facts: RunFacts) -> Iterator[str]:
    status = facts.status
    if status.state.verdict in ("failed", "over_budget") and status.state.message:
        yield status.state.message
    for machine in status.may_still_be_billing:
        yield f"{machine} may still be billing: its deletion is not confirmed. Run `orch cancel {status.state.run}`."
    if status.supervisor == "dead":
        yield f"No supervisor is watching this run. Take over with `orch resume {status.state.run}`."
    yield from facts.problems


def _tiles(facts: RunFacts, bill: ledger.Bill) -> Iterator[Tile]:
    status, state, heartbeat = facts.status, facts.status.state, facts.status.heartbeat
    total, budget = status.total_steps, status.spec.budget_usd
    yield Tile("Step", f"{state.step:,}", f"of {total:,}" if total else "", state.step / total if total else None)
    if heartbeat and heartbeat.reward is not None:
        yield Tile("Reward", f"{heartbeat.reward:.4g}")
    elif heartbeat and heartbeat.loss is not None:
        yield Tile("Loss", f"{heartbeat.loss:.4g}")
    if heartbeat and heartbeat.answer_tokens is not None:
        yield Tile(
            "Answer length", f"{heartbeat.answer_tokens:,.0f}", f"tokens; {heartbeat.cut_off_share or 0:.0%} cut off"
        )
    if (held_out := status.held_out) is not None:
        before, name = status.held_out_before, status.spec.recipe.training.objective.held_out_name
        yield Tile(f"Held-out {name}", f"{held_out:.4g}", "" if before is None else f"from {before:.4g} at the start")
    if (evaluation := facts.evaluation) and (score := ScoredEvaluation(evaluation).score(evaluation.tuned)):
        base, (low, high) = ScoredEvaluation(evaluation).score(evaluation.base), score.interval
        yield Tile(
            "Score",
            f"{score.value:.0%}",
            f"{low:.0%} to {high:.0%}" + (f"; the base has {base.value:.0%}" if base else ""),
        )
    spent = status.spent_usd
    yield Tile("Spent", usd(spent), f"of {usd(budget)}" if budget else "", spent / budget if budget else None)
    time_left = f"{duration(status.eta_s)} to go" if status.eta_s and status.supervised else ""
    yield Tile("Time", duration(max(0.0, facts.end_at - status.spec.created_at)), time_left)
    redone = sum(
        max(0, earlier.step - later.from_step)
        for earlier, later in zip(state.attempts, state.attempts[1:], strict=False)
    )
    preemptions = sum(attempt.ended == "preempted" for attempt in state.attempts)
    yield Tile(
        "Preemptions",
        f"{preemptions:,}",
        f"{redone:,} step{'s' * (redone != 1)} redone" if preemptions or redone else "",
    )
    if goodput := stages.goodput(status.spec, state, status.at):
        yield Tile("Goodput", f"{goodput:.0%}", "of machine time", goodput)
    if bill.on_demand_usd and bill.saving_usd and any(attempt.candidate.offer.spot for attempt in state.attempts):
        label = "Saved by spot" if bill.saving_usd > 0 else "Lost by spot"
        yield Tile(label, usd(abs(bill.saving_usd)), f"on-demand: {usd(bill.on_demand_usd)}")


def _stages(facts: RunFacts) -> list[dict[str, Any]]:
    """Returns a row for each stage of starting an attempt, with its median and longest time."""
    starts = [stages.stages_of(attempt) for attempt in facts.status.state.attempts]
    seconds = {
        name: times_s for name in stages.STAGES if (times_s := [start[name] for start in starts if name in start])
    }
    total_s = sum(map(statistics.median, seconds.values())) or 1.0
    return [
        {
            "name": _STAGE_NAMES.get(name, name),
            "percent": 100 * statistics.median(times_s) / total_s,
            "median": duration(statistics.median(times_s)),
            "longest": duration(max(times_s)),
        }
        for name, times_s in seconds.items()
    ]


def _attempts(facts: RunFacts) -> Iterator[dict[str, Any]]:
    colours, offers = charts.provider_colours(facts), facts.status.state.offers
    for attempt in facts.status.state.attempts[-ROWS_SHOWN:]:
        offer = offers.get(attempt.machine, attempt.candidate.offer)
        yield {
            "number": attempt_number(attempt.id),
            "colour": colours[offer.provider],
            "machine": str(offer),
            "price": f"{usd(offer.usd_per_hour)}/h" if offer.capabilities.billed else "",
            "time": duration(max(0.0, (attempt.ended_at or facts.end_at) - attempt.started_at)),
            "steps": f"{attempt.from_step:,} to {attempt.step:,}",
            "ended": attempt.ended or "running",
        }
