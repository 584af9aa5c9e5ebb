"""`orch cancel`: stops a run and releases its machines."""

from typing import Annotated

import typer

from orchestrator.cli import common, output


def cancel(
    run: common.RunArg,
    store: common.StoreOpt = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a last checkpoint.")] = False,
    as_json: common.JsonOpt = False,
    yes: common.YesOpt = False,
) -> None:
    """Save, stop, and confirm that no machine is left."""
    from orchestrator.cli import live, summary
    from orchestrator.runs.journal import load_any_spec
    from orchestrator.runs.locate import find_store
    from orchestrator.runs.status import read_status
    from orchestrator.supervisor import control

    opened_store = find_store(store, run)
    spec = load_any_spec(opened_store, run)
    output.confirm_if_not_owner(spec.launched_by, run, yes=yes)
    with live.watch_run(opened_store, run) as observer:
        control.cancel(opened_store, run, save=not now, observer=observer, run_uid=None if spec.lost else spec.run_uid)
    summary.report(opened_store, read_status(opened_store, run), as_json)
