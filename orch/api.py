"""The Python API. Each function returns what its command prints with `--json`, and raises OrchError as it fails."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.launch.resume import resume_run
from orchestrator.lineage.resolve import resolved
from orchestrator.messages.errors import InputError, OrchWarning
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd
from orchestrator.planning import planner
from orchestrator.providers.registry import with_provider
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.locate import find_store, store_url
from orchestrator.runs.status import list_statuses, read_status
from orchestrator.supervisor import control
from orchestrator.supervisor.control import attend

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
    """Rank the ways to run a recipe. Where none fits, `options` is empty and `error` says why."""
    loaded = with_provider(resolved(load_recipe(recipe, sets), store), provider)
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
    """Run a recipe to its end, or until it is detached. Renting needs `yes=True`. Check the result's `state`."""
    loaded = load_recipe(recipe, [*sets, *([f"name={name}"] if name else [])])
    launch_plan = prepare_launch(
        loaded, LaunchOptions(store=store_url(store), provider=provider, optimize=optimize, detach=detach)
    )
    notes = _warn(launch_plan.notes)
    if launch_plan.spec.billed and not yes:
        raise InputError(f"This would rent machines for up to {usd(launch_plan.spec.budget_usd or 0)}. Pass yes=True.")
    return attend(launch_plan.store, create_run(launch_plan).name, detach=detach).to_json(notes)


def resume(run: str, *, sets: Sequence[str] = (), store: File | None = None, detach: bool = False) -> Json:
    opened = find_store(store, run)
    notes = _warn([str(notice) for notice in resume_run(opened, run, sets, LaunchOptions(detach=detach))])
    return attend(opened, run, detach=detach).to_json(notes)


def cancel(run: str, *, store: File | None = None) -> Json:
    """Returns once the provider confirms that no machine is left."""
    opened, news = find_store(store, run), list[Notice]()
    control.cancel(opened, run, observer=lambda _, notices: news.extend(notices))
    _warn([notice.text for notice in news if notice.kind == "warning"])
    return read_status(opened, run).to_json()


def status(run: str | None = None, *, store: File | None = None) -> Json:
    opened = find_store(store, run)
    return {"store": opened.url, "runs": list_statuses(opened)} if run is None else read_status(opened, run).to_json()


def _warn(notes: list[str]) -> list[str]:
    """Warns of each note at once, since the call may go on for hours, and returns the notes."""
    for note in notes:
        warnings.warn(note, OrchWarning, stacklevel=3)
    return notes
