"""`orch sweep`: parses the options. The rest is in `sweep_view`, which is too slow to import for `orch --help`."""

from typing import Annotated

import typer

from orchestrator.cli import common


def sweep(
    recipe: common.RecipeArg,
    name: Annotated[str | None, typer.Option("--name", metavar="SWEEP", help="The sweep's name.")] = None,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    promote: Annotated[bool, typer.Option("--promote", help="Then run the winner on the full data.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop the sweep and delete its machines.")] = False,
    yes: common.YesOpt = False,
    prices: common.PricesOpt = None,
    preempt_at: common.PreemptAtOpt = None,
    as_json: common.JsonOpt = False,
) -> None:
    """Try settings in short trials under one budget. Repeat the command to continue a sweep."""
    from orchestrator.cli import sweep_view
    from orchestrator.experiments.sweep.prepare import SweepRequest
    from orchestrator.launch.options import LaunchOptions

    sets = [*(sets or ()), *([f"name={name}"] if name else [])]
    preempt_steps = common.parse_numbers(preempt_at, "--preempt-at")
    request = SweepRequest(
        recipe, sets, LaunchOptions(store=store, provider=provider, prices=prices, preempt_at=preempt_steps)
    )
    if cancel:
        sweep_view.cancel(request, as_json=as_json, yes=yes)
    else:
        sweep_view.run_and_report(request, promote=promote, yes=yes, as_json=as_json)
