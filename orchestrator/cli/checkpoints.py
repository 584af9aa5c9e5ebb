"""`orch checkpoints`: lists a run's checkpoints, and checks them."""

from typing import Annotated

import typer

from orchestrator.cli import output
from orchestrator.cli.common import JsonOpt, RunArg, StoreOpt
from orchestrator.messages.units import size


def checkpoints(
    run: RunArg,
    verify: Annotated[bool, typer.Option("--verify", help="Download every file and check its hash.")] = False,
    store: StoreOpt = None,
    as_json: JsonOpt = False,
) -> None:
    """List a run's checkpoints, oldest first."""
    from orchestrator.checkpoints.audit import audit_checkpoints
    from orchestrator.runs.locate import find_store

    with output.show_progress(f"Listing the checkpoints of {run}") as progress:
        rows = audit_checkpoints(find_store(store, run), run, rehash=verify, progress=progress)
    damaged = [row for row in rows if not row.ok]
    if as_json:
        output.show_json({"run": run, "verified": verify, "checkpoints": [row._asdict() for row in rows]})
    elif rows:
        ok_label = "verified" if verify else "complete"
        output.show_table(
            [">step", ">attempt", ">size", "state", "kept"],
            [
                (row.step, row.attempt, size(row.bytes), ok_label if row.ok else "DAMAGED", "for good" * row.milestone)
                for row in rows
            ],
        )
    else:
        output.show(f"{run} has no checkpoints yet.")
    for row in damaged:
        output.warn(f"Step {row.step} is damaged: {row.problem} in {row.path}.")
    if damaged:
        usable = [row.step for row in rows if row.ok]
        output.say(f"A resume would go on from step {usable[-1]}." if usable else "None of them can be resumed from.")
    if damaged and verify:
        raise typer.Exit(1)
