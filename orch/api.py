"""The Python API. Each function returns what its command prints with `--json`, and raises OrchError on failure."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.launch.resume import resume_run
from orchestrator.lineage.resolve import resolve_recipe
from orchestrator.messages.errors import InputError, OrchWarning
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd
from orchestrator.planning import planner
from orchestrator.providers.registry import with_provider
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.locate import find_store, store_url
from orchestrator.runs.status import list_statuses, read_status
from orchestrator.supervisor import control
from orchestrator.supervisor.control import supervise_or_detach

File = str | os.PathLike[str]
Json = dict[str, Any]


def plan(
    recipe: File,
    *,
    sets: Sequence[str] = (),
    prices: File | None = None,
    store: File | None = None,
    provider: str | None = None,
    optimize: Literal["cost", "time"] = "cost",
) -> Json:
    """Ranks the ways to run a recipe. If none fits, `options` is empty and `error` says why."""
    loaded = with_provider(resolve_recipe(load_recipe(recipe, sets), store), provider)
    url = store_url(store, loaded)
    return planner.plan(loaded, prices=Path(prices) if prices else None, store=url, optimize=optimize).to_json()


def launch(
    recipe: File,
    *,
    name: str | None = None,
    sets: Sequence[str] = (),
    store: File | None = None,
    provider: str | None = None,
    optimize: Literal["cost", "time"] = "cost",
    detach: bool = False,
    yes: bool = False,
) -> Json:
    """Runs a recipe to its end, or until it is detached. Renting needs `yes=True`. Check the result's `state`."""
    loaded = load_recipe(recipe, [*sets, *([f"name={name}"] if name else [])])
    launch_plan = prepare_launch(
        loaded, LaunchOptions(store=store_url(store), provider=provider, optimize=optimize, detach=detach)
    )
    notes = _warn(launch_plan.notes)
    if launch_plan.spec.billed and not yes:
        raise InputError(f"This would rent machines for up to {usd(launch_plan.spec.budget_usd or 0)}. Pass yes=True.")
    return supervise_or_detach(launch_plan.store, create_run(launch_plan).name, detach=detach).to_json(notes)


def resume(run: str, *, sets: Sequence[str] = (), store: File | None = None, detach: bool = False) -> Json:
    """Continues a run that has stopped, to its end or until it is detached. Check the result's `state`."""
    run_store = find_store(store, run)
    notes = _warn([str(notice) for notice in resume_run(run_store, run, sets, LaunchOptions(detach=detach))])
    return supervise_or_detach(run_store, run, detach=detach).to_json(notes)


def cancel(run: str, *, store: File | None = None) -> Json:
    """Cancels a run, and returns once the provider confirms that no machine is left."""
    run_store, received = find_store(store, run), list[Notice]()
    control.cancel(run_store, run, observer=lambda _, notices: received.extend(notices))
    _warn([notice.text for notice in received if notice.kind == "warning"])
    return read_status(run_store, run).to_json()


def status(run: str | None = None, *, store: File | None = None) -> Json:
    """Returns the status of one run or, without `run`, of every run in the store."""
    run_store = find_store(store, run)
    return (
        {"store": run_store.url, "runs": list_statuses(run_store)}
        if run is None
        else read_status(run_store, run).to_json()
    )


def _warn(notes: list[str]) -> list[str]:
    """Warns of each note at once, since the call may go on for hours, and returns the notes."""
    for note in notes:
        warnings.warn(note, OrchWarning, stacklevel=3)
    return notes
