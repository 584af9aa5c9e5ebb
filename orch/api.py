"""The Python API. Each function returns what its command prints with `--json`, and raises OrchError as it fails."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from orchestrator.launch.create import create_run
from orchestrator.launch.prepare import prepare_launch
from orchestrator.launch.resume import resume_run
from orchestrator.lineage.resolve import resolved
from orchestrator.messages.errors import InputError, OrchWarning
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
    draft = prepare_launch(loaded, store=store_url(store), provider=provider, optimize=optimize, detach=detach)
    notes = _told(draft.notes)
    if draft.spec.billed and not yes:
        raise InputError(f"This would rent machines for up to {usd(draft.spec.budget_usd or 0)}. Pass yes=True.")
    return attend(draft.store, create_run(draft).name, detach=detach).to_json(notes)


def resume(run: str, *, sets: Sequence[str] = (), store: File | None = None, detach: bool = False) -> Json:
    opened = find_store(store, run)
    notes = _told(resume_run(opened, run, sets, detach=detach))
    return attend(opened, run, detach=detach).to_json(notes)


def cancel(run: str, *, store: File | None = None) -> Json:
    """Returns once the provider confirms that no machine is left."""
    opened, news = find_store(store, run), list[str]()
    control.cancel(opened, run, observer=lambda _, lines: news.extend(lines))
    _told([line.removeprefix("Warning: ") for line in news if line.startswith("Warning: ")])
    return read_status(opened, run).to_json()


def status(run: str | None = None, *, store: File | None = None) -> Json:
    opened = find_store(store, run)
    return {"store": opened.url, "runs": list_statuses(opened)} if run is None else read_status(opened, run).to_json()


def _told(notes: list[str]) -> list[str]:
    """At once, since the call may go on for hours."""
    for note in notes:
        warnings.warn(note, OrchWarning, stacklevel=3)
    return notes
