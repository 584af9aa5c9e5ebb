"""Plans the full run of a sweep's winner, and writes its recipe to a file."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from orchestrator.defaults.training import without_derived_settings
from orchestrator.experiments.sweep.prepare import SweepRequest
from orchestrator.experiments.sweep.results import TrialResult
from orchestrator.experiments.sweep.space import as_sets
from orchestrator.launch.prepare import GroupMembership, LaunchPlan, prepare_launch
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import usd
from orchestrator.recipe.keys import differences, setting_of
from orchestrator.recipe.load import dump_recipe, override
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.migrations import with_former_defaults
from orchestrator.storage.base import Store
from orchestrator.system.cache import replacing


def promoted_name(sweep: str) -> str:
    return f"{sweep}-best"


def winning_recipe(request: SweepRequest, best: TrialResult) -> Recipe:
    """Returns the user's recipe with the winner's values, and with the full run's data, steps and market."""
    recipe = request.recipe(*as_sets(best.values))
    recipe = with_former_defaults(recipe) if request.has_former_defaults else recipe
    return override(recipe, ["sweep=null", f"name={promoted_name(recipe.name)}"])


def write_recipe(recipe: Recipe, beside: Path) -> Path:
    """Writes the recipe next to the file `beside`, and returns its path.

    A file with other content is never replaced.
    """
    text = dump_recipe(recipe).encode()
    for number in itertools.count(1):
        path = beside.with_name(f"{recipe.name}{f'-{number}' if number > 1 else ''}.yaml")
        try:
            if not path.exists():
                with replacing(path) as partial:
                    partial.write_bytes(text)
            if path.read_bytes() == text:
                break
        except OSError as error:
            raise OrchError(f"Cannot write the winner's recipe to {path}: {error.strerror}.") from error
    return path


def prepare_promotion(
    request: SweepRequest, store: Store, best: TrialResult, spent_usd: float, progress: Callable[[str], None]
) -> LaunchPlan | None:
    """Plans the winner's full run, whose budget is what the trials have left of `limits.budget_usd`.

    Returns None if an earlier command has already stored that run.
    """
    recipe, sweep = winning_recipe(request, best), request.recipe().name
    started = find_spec(store, recipe.name)
    if started and started.group == sweep:
        as_written = without_derived_settings(started.recipe, started.derived or ())
        if differences(as_written, recipe).keys() & set(map(setting_of, best.values)):
            raise OrchError(
                f"{recipe.name} exists, with an earlier winner's settings. Delete it, or launch the recipe."
            )
        return None
    if limit_usd := recipe.limits.budget_usd:
        if spent_usd >= limit_usd:
            raise OrchError(f"The trials spent all of limits.budget_usd ({usd(limit_usd)}). Raise it, and repeat.")
        recipe = override(recipe, [f"limits.budget_usd={limit_usd - spent_usd!r}"])
    return prepare_launch(
        recipe, replace(request.options, preempt_at=()), group=GroupMembership(sweep), progress=progress
    )
