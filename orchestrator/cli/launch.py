"""`orch launch`: plans a recipe, asks before renting, and supervises the run."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli import common, output
from orchestrator.messages.units import duration, size, usd

if TYPE_CHECKING:
    from orchestrator.launch.prepare import LaunchPlan


def launch(
    recipe: common.RecipeArg,
    name: common.NameOpt = None,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Try it here: a few steps, a tiny model, one kill.")] = False,
    detach: common.DetachOpt = False,
    yes: common.YesOpt = False,
    prices: common.PricesOpt = None,
    optimize: Annotated[Literal["cost", "time"], typer.Option(help="What to choose machines by.")] = "cost",
    preempt_at: common.PreemptAtOpt = None,
    ranks: common.RanksOpt = None,
    as_json: common.JsonOpt = False,
    keep_failed: common.KeepFailedOpt = None,
) -> None:
    """Plan a recipe, ask, and run it to the end."""
    from orchestrator.recipe.load import load_recipe, override

    loaded_recipe = load_recipe(recipe, [*(sets or ()), *([f"name={name}"] if name else [])])
    preempt_steps, rank_counts = (
        common.parse_numbers(preempt_at, "--preempt-at"),
        common.parse_numbers(ranks, "--ranks"),
    )
    with output.show_progress("Starting") as progress:
        from orchestrator.cli.live import supervise_and_report
        from orchestrator.launch.options import LaunchOptions
        from orchestrator.launch.prepare import prepare_launch
        from orchestrator.launch.smoke import smoke_name

        options = LaunchOptions(
            store=store,
            provider=provider,
            prices=prices,
            optimize=optimize,
            smoke=smoke,
            detach=detach,
            preempt_at=preempt_steps,
            ranks=rank_counts,
            keep_failed_minutes=keep_failed,
        )
        if smoke and not name:
            loaded_recipe = override(loaded_recipe, [f"name={smoke_name(loaded_recipe)}"])
        launch_plan = prepare_launch(loaded_recipe, options, progress=progress, advise=output.warn)
    confirm_and_create(launch_plan, detach, yes)
    supervise_and_report(launch_plan.store, launch_plan.spec.name, launch_plan.notes, detached=detach, as_json=as_json)


def confirm_and_create(launch_plan: "LaunchPlan", detach: bool, yes: bool) -> None:
    """Shows the plan and its warnings, asks before anything is rented, and stores the run."""
    from orchestrator.cli.plan import show_plan
    from orchestrator.defaults import display
    from orchestrator.launch.create import create_run

    for warning in launch_plan.warnings:
        output.warn(warning)
    if launch_plan.cost_plan:
        show_plan(launch_plan.cost_plan, stderr=True)
        _confirm_launch(launch_plan, detach, yes)
    elif launch_plan.spec.job.cpu_work:
        _show_cpu_plan(launch_plan)
        _confirm_launch(launch_plan, detach, yes)
    elif launch_plan.spec.derived:
        output.console(stderr=True).print(output.table(display.HEADERS, display.as_rows(launch_plan.spec.derived)))
    with output.show_progress(f"Uploading to {launch_plan.store.url}"):
        create_run(launch_plan)
    output.say(f"Run {launch_plan.spec.name} is stored in {launch_plan.store.url}.")


def _show_cpu_plan(launch_plan: "LaunchPlan") -> None:
    """Says what converting a model on the best machine without GPUs costs, and what fetching the result does."""
    from orchestrator.planning.history.store_history import read_history

    spec, work = launch_plan.spec, launch_plan.spec.job.cpu_work
    assert work
    best = spec.candidates[0]
    output.say(f"{spec.name} {spec.job.describe()}, which makes about {size(work.output_bytes)}.", "bold")
    output.say(
        f"On {best.offer}, at {usd(best.offer.usd_per_hour)}/h: about {duration(best.hours() * 3600)} "
        f"and {usd(best.total_usd())}."
    )
    if fetch_usd := read_history(launch_plan.store, spec.recipe).site.egress_usd_per_gb * work.output_bytes / 1e9:
        output.say(f"The bucket charges about {usd(fetch_usd)} more for the download to this computer.")


def _confirm_launch(launch_plan: "LaunchPlan", detach: bool, yes: bool) -> None:
    """Says what machines will be sent and what the run may cost, and asks if it is billed."""
    from orchestrator.supervisor.detach import supervisor_offers

    spec = launch_plan.spec
    output.say_sent_secrets(launch_plan.sent_secrets)
    if not spec.billed:
        output.say("Nothing is rented.")
        return
    if not all(candidate.offer.capabilities.remote for candidate in spec.candidates):
        output.say("It starts on this computer, which must stay on, and rents only if it cannot run here.")
    elif any(candidate.offer.capabilities.queued for candidate in spec.candidates):
        output.say("At your cluster the run goes on by itself. This computer must be on to move it anywhere else.")
    elif spec.needs_this_computer:
        output.say("Only this computer can reach your hosts, so it must stay on to move the run if one is lost.")
    elif detach:
        offer, *others = supervisor_offers(spec)
        output.say(f"The supervisor runs on {offer}, for {usd(offer.total_usd_per_hour)}/h out of the same budget.")
        if (
            max_usd_per_hour := max(fallback.total_usd_per_hour for fallback in (offer, *others))
        ) > offer.total_usd_per_hour:
            output.say(f"If that is sold out, another machine for it costs up to {usd(max_usd_per_hour)}/h.")
    output.say_budget(spec.budget_usd or 0, is_set=bool(spec.recipe.limits.budget_usd))
    output.confirm_renting(spec.budget_usd or 0, yes=yes)
