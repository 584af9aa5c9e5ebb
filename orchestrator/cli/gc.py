"""`orch gc`: lists and removes the machines and stored data that no run needs."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import common, output
from orchestrator.messages.units import size

if TYPE_CHECKING:
    from orchestrator.cleanup.garbage import Garbage


def gc(
    run: common.AnyRunArg = None,
    store: common.StoreOpt = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list it.")] = False,
    machines: Annotated[
        list[str] | None, typer.Option("--machine", metavar="NAME", help="Also delete this unclaimed machine.")
    ] = None,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Remove orphaned machines, unfinished uploads and old versions.

    In a terminal it asks first. It never touches a committed checkpoint, a live worker, or a machine of another store.
    """
    from orchestrator.cleanup.garbage import find_garbage, remove_garbage
    from orchestrator.runs.locate import find_store

    opened_store = find_store(store, run)
    with output.show_progress(f"Searching {opened_store.url} and the providers"):
        garbage = find_garbage(opened_store, run, machines or ())
    for note in garbage.notes:
        output.warn(note)
    print_line = output.say if as_json else output.show
    for machine in garbage.machines:
        print_line(f"{machine.handle.get('leftover', 'machine'):<8} {machine.name} ({machine.offer})")
    for path, n_bytes in garbage.bytes_by_path.items():
        print_line(f"data     {path} ({size(n_bytes)})")
    if not garbage.machines and not garbage.bytes_by_path:
        print_line("Nothing to clean up.")
    elif dry_run:
        print_line("Nothing was removed (--dry-run).")
    else:
        if sys.stdin.isatty():  # A scheduled clean-up has nobody to ask, and must not leave machines billing.
            output.confirm(f"Remove {_amount(garbage)}?", yes=yes, action="clean up")
        with output.show_progress("Removing, until the providers confirm it"):
            garbage = remove_garbage(opened_store, garbage)
        print_line(f"Removed {_amount(garbage)}.")
    if as_json:
        output.show_json(
            {
                "dry_run": dry_run,
                "machines": [machine.name for machine in garbage.machines],
                "unclaimed": [machine.name for machine in garbage.unclaimed],
                "leftovers": [{"path": path, "bytes": n_bytes} for path, n_bytes in garbage.bytes_by_path.items()],
            }
        )


def _amount(garbage: "Garbage") -> str:
    return f"{len(garbage.machines)} machines and {size(sum(garbage.bytes_by_path.values()))}"
