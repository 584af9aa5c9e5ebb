"""Stores a run whose workers are processes on this computer, but have a price and a budget."""

from dataclasses import replace

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.recipe.load import load_recipe

USD_PER_S = 0.01


def create_priced(run, seconds, start_s=0):
    """Stores a run whose budget pays for `seconds` and whose start should take `start_s`. Returns the store."""
    launch_plan = prepare_launch(load_recipe(run.recipe), LaunchOptions(provider="local"))
    (free,) = launch_plan.spec.candidates
    offer = free.offer.replace(usd_per_hour=3600 * USD_PER_S, capabilities=free.offer.capabilities.replace(billed=True))
    candidates = (free.replace(offer=offer, setup_hours=start_s / 3600),)
    create_run(
        replace(launch_plan, spec=launch_plan.spec.replace(candidates=candidates, budget_usd=seconds * USD_PER_S))
    )
    return launch_plan.store
