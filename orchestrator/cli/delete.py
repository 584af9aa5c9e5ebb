"""`orch delete`: removes a stopped run or sweep from its store."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import common, output
from orchestrator.messages.units import size

if TYPE_CHECKING:
    from orchestrator.storage.base import Store


def delete(
    run: common.RunArg,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Delete the sweep of that name, and give up its unstarted trials.")
    ] = False,
    store: common.StoreOpt = None,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Remove a stopped run's checkpoints, model and logs."""
    from orchestrator.runs.locate import find_store

    n_bytes = (_delete_sweep if sweep else _delete_run)(find_store(store, run), run, yes)
    if as_json:
        output.show_json({"run": run, "deleted_bytes": n_bytes})
    else:
        output.show(f"Deleted {'the sweep ' * sweep}{run} ({size(n_bytes)}).")


def _delete_run(store: "Store", run: str, yes: bool) -> int:
    from orchestrator.cleanup.delete import check_deletable, delete_run
    from orchestrator.runs.journal import load_any_spec

    spec, n_bytes = load_any_spec(store, run), check_deletable(store, run)
    question = f"Delete {run} from {store.url} for good, with its checkpoints and model ({size(n_bytes)})?"
    _confirm(question, run, spec.launched_by, yes)
    with output.show_progress(f"Deleting {run}"):
        delete_run(store, run, None if spec.lost else spec.run_uid, output.warn)
    return n_bytes


def _delete_sweep(store: "Store", name: str, yes: bool) -> int:
    from orchestrator.cleanup.delete import check_sweep_deletable, delete_sweep
    from orchestrator.experiments.sweep.records import Sweep
    from orchestrator.runs.records import codec
    from orchestrator.runs.records.layout import SweepKeys

    n_bytes, sweep = check_sweep_deletable(store, name), codec.read_if_intact(store, SweepKeys(name).record, Sweep)
    question = f"Delete the sweep {name} from {store.url} for good? The trials that have started stay, as runs."
    _confirm(question, name, sweep.launched_by if sweep else None, yes)
    with output.show_progress(f"Deleting the sweep {name}"):
        delete_sweep(store, name)
    return n_bytes


def _confirm(question: str, name: str, owner: str | None, yes: bool) -> None:
    from orchestrator.runs.people import current_user

    if owner not in (None, current_user()):
        question = f"{name} was launched by {owner}. {question}"
    output.confirm(question, yes=yes, action=f"delete {name}")
