"""`orch serve`: serves a run's model, and forwards a port of this computer to it."""

import sys
from typing import Annotated

import typer

from orchestrator.cli import common, output


def serve(
    run: common.RunArg,
    step: common.StepOpt = None,
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", min=1, max=65535, help="Default: a free one.")
    ] = None,
    idle_minutes: Annotated[
        float,
        typer.Option("--idle-minutes", metavar="M", min=0.1, max=1440, help="End after this long without a request."),
    ] = 15,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    prices: common.PricesOpt = None,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Serve a run's model on localhost, with OpenAI's API."""
    with output.show_progress("Planning"):
        from orchestrator.cli.inference import run_inference
        from orchestrator.launch.options import LaunchOptions
        from orchestrator.results.serve import new_key, plan_server, tunnel_to_server
        from orchestrator.runs.locate import find_store
        from orchestrator.system.ports import HOST, free_port

        opened_store, port, key = find_store(store, run), free_port(port or 0), new_key()
        launch_plan = plan_server(
            opened_store,
            run,
            step,
            port,
            key,
            idle_minutes,
            LaunchOptions(provider=provider, prices=prices),
            sets or (),
        )
    ending = f"It ends after {idle_minutes:g} minutes without a request"

    def announce() -> None:
        url = f"http://{HOST}:{port}/v1"
        if as_json:
            output.show_json({"url": url, "model": run, "api_key": key, "run": launch_plan.spec.name})
        else:
            output.show(f"Serving the model {run} at {url}. {ending}, or at Ctrl-C.", "bold green")
            output.show(f"Its API key is {key}")
        sys.stdout.flush()

    if launch_plan.cost_plan:
        output.say(
            f"The plan is for {launch_plan.spec.recipe.compute.hours:g} hours. {ending}, also with this computer off."
        )
    with tunnel_to_server(opened_store, launch_plan.spec.name, port, key, announce):
        run_inference(launch_plan, yes)
