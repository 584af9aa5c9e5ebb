"""`orch report`: writes a run, a sweep or a comparison of runs as an HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import common, output


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The name of a run or a sweep.", show_default=False)],
    others: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs to compare it with.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="FILE", help="Default: RUN.html.")] = None,
    store: common.StoreOpt = None,
    as_json: common.JsonOpt = False,
) -> None:
    """Write a run, a sweep or a comparison of runs as one HTML page."""
    from orchestrator.runs.locate import find_store

    for other in others or ():
        find_store(store, other)  # This raises an error if the name is not valid.
    opened_store, stem = find_store(store, run), f"{run}-compared" if others else run
    path = out if out and not out.is_dir() else (out or Path()) / f"{stem}.html"
    with output.show_progress(f"Drawing {run}"):
        from orchestrator.report.page import write_report

        write_report(opened_store, run, path, others or ())
    if as_json:
        output.show_json({"path": str(path.resolve())})
    else:
        output.show(f"Wrote {path}. Open it in a browser: {path.resolve().as_uri()}")
