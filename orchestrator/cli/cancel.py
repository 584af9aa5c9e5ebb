"""`orch cancel`."""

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

    opened = find_store(store, run)
    spec = load_any_spec(opened, run)
    output.confirm_if_anothers(spec.launched_by, run, yes=yes)
    with live.watching(opened, run) as observer:
        control.cancel(opened, run, save=not now, observer=observer, run_uid=None if spec.lost else spec.run_uid)
    summary.report(opened, read_status(opened, run), as_json)
