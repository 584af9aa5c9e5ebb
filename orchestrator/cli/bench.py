"""`orch bench`: measures a recipe's speed on several kinds of machine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import count, duration, usd

if TYPE_CHECKING:
    from orchestrator.experiments.bench.prepare import Bench
    from orchestrator.experiments.bench.results import BenchResult


def bench(
    recipe: common.RecipeArg,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="Like A100-80GB,H100. Default: the recipe's, or the plan's best."),
    ] = None,
    counts: Annotated[str | None, typer.Option(metavar="N,N", help="GPUs per machine; locally, processes.")] = None,
    seconds: Annotated[int, typer.Option(min=0, max=86400, help="How long to measure each, after warm-up.")] = 60,
    budget: Annotated[
        float | None, typer.Option(min=0.01, max=1e6, metavar="USD", help="The most that the whole bench may spend.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="For the GPU samples. Default: NAME.csv.")] = None,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    prices: common.PricesOpt = None,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Rent each GPU briefly and measure the recipe on it. Later plans use the results."""
    from orchestrator.recipe.load import load_recipe

    loaded_recipe, gpu_counts = load_recipe(recipe, sets or ()), common.parse_numbers(counts, "--counts")
    gpu_names = [name.strip() for name in (gpus or "").split(",") if name.strip()]
    if csv and (csv.is_dir() or not os.access(csv if csv.exists() else csv.parent, os.W_OK)):
        raise InputError(f"--csv: cannot write {csv}. Name a file in a folder that exists.")
    with output.show_progress("Starting") as progress:
        from orchestrator.experiments.bench.prepare import BenchRequest, prepare_bench
        from orchestrator.experiments.bench.results import write_samples
        from orchestrator.launch.options import LaunchOptions

        options = LaunchOptions(store=store, provider=provider, prices=prices)
        planned_bench = prepare_bench(
            BenchRequest(loaded_recipe, gpu_names, gpu_counts, seconds, budget, options), progress
        )
    for warning in planned_bench.base.warnings:
        output.warn(warning)
    if planned_bench.budget_usd is not None:
        _confirm_bench(planned_bench, planned_bench.budget_usd, yes)
    elif gpu_names:
        output.warn("--gpus does not apply on this computer, which uses what it has.")
    results = _run(planned_bench)
    path = csv or (Path(f"{planned_bench.name}.csv") if any(result.samples for result in results) else None)
    if not as_json:
        _show_results(results)
    if path:
        write_samples(path, results)
        output.say(f"GPU samples: {path}")
    if as_json:
        spent_usd = sum(result.spent_usd for result in results)
        rows = [result.to_json() for result in results]
        output.show_json({"results": rows, "spent_usd": spent_usd, "samples_csv": str(path) if path else None})
    if not any(result.tokens_per_second for result in results):
        output.say("Nothing was measured.", "red")
        raise typer.Exit(1)


def _confirm_bench(planned_bench: "Bench", budget_usd: float, yes: bool) -> None:
    """Shows the planned trials and their cost, and asks before renting."""
    rows = []
    for trial in planned_bench.trials:
        if trial.launch_plan is None:
            output.warn(f"{_label(trial.gpu, trial.count)} is left out. {trial.problem}")
            continue
        candidate = trial.launch_plan.spec.candidates[0]
        rate, time = f"{candidate.offer.usd_per_hour:,.2f}", duration(candidate.hours() * 3600)
        place_and_market = candidate.offer.place, candidate.offer.market
        rows.append((_label(trial.gpu, trial.count), *place_and_market, rate, time, usd(candidate.total_usd())))
    output.console(stderr=True).print(output.table(("GPUs", "where", "market", ">$/h", ">time", ">cost"), rows))
    output.say_sent_secrets(planned_bench.base.sent_secrets)
    output.say(
        f"The bench should cost {usd(planned_bench.estimate_usd)}, and spends at most {usd(budget_usd)}.", "bold"
    )
    output.confirm_renting(budget_usd, yes=yes)


def _run(planned_bench: "Bench") -> list["BenchResult"]:
    from orchestrator.cli.live import interrupt_on_hangup
    from orchestrator.cli.summary import activity
    from orchestrator.experiments.bench.prepare import BenchTrial
    from orchestrator.experiments.bench.runner import run_bench
    from orchestrator.runs.status import Status

    interrupt_on_hangup()
    with output.show_progress("Starting the first machine") as progress:

        def observe(trial: BenchTrial, status: Status, notices: Sequence[Notice]) -> None:
            label = _label(trial.gpu, trial.count)
            for notice in notices:
                output.say(f"{label}: {notice}")
            progress(f"{label}: {activity(status)}, step {status.state.step:,}")

        try:
            return run_bench(planned_bench, observer=observe)
        except KeyboardInterrupt:
            output.say("\nThe bench was stopped. `orch status` shows whether any machine is left.")
            raise typer.Exit(130) from None


def _label(gpu: str, count: int) -> str:
    return f"{count}x {gpu}" if gpu else f"{count} {'process' if count == 1 else 'processes'}"


def _format_figure(value: float | None, spec: str = ",.0f") -> str:
    return "-" if value is None else format(value, spec)


def _show_results(results: Sequence["BenchResult"]) -> None:
    measured = [result for result in results if result.tokens_per_second]
    rows = [
        (
            _label(result.gpu, result.gpu_count),
            _format_figure(result.tokens_per_second),
            _format_figure(result.scaling_efficiency, ".0%"),
            duration(result.job_hours * 3600) if result.job_hours else "-",
            _format_figure(result.usd_per_hour, ",.2f")
            + ("*" if (offer := result.job_offer or result.offer) and offer.spot else " "),
            count(result.tokens_per_usd) if result.tokens_per_usd else "-",
            usd(result.job_usd) if result.job_usd else "-",
        )
        for result in measured
    ]
    has_prices = any(result.usd_per_hour for result in measured)
    headers = ["machine", ">tokens/s", ">scaling", ">job time", *[">$/h ", ">tokens/$", ">job cost"] * has_prices]
    if rows:
        output.show_table(headers, [row[: len(headers)] for row in rows])
    if sampled := [result for result in measured if result.samples]:
        output.show()
        output.show_table(
            ("machine", ">busy %", ">peak GiB", ">peak \u00b0C", ">W per GPU"),
            [
                (_label(result.gpu, result.gpu_count), *map(_format_figure, result.gpu_figures.values()))
                for result in sampled
            ],
        )
    for result in results:
        if result.problem:
            output.show(f"{_label(result.gpu, result.gpu_count)}: {result.problem}", "yellow")
    if has_prices:
        spent = usd(sum(result.spent_usd for result in results))
        output.show(f"\n* is spot. The bench cost {spent}. Plans with this store now use these speeds.")
