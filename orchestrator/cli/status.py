"""`orch status`."""

from typing import Any

from orchestrator.cli import common, output
from orchestrator.messages.units import usd
from orchestrator.runs.people import this_person

_RUNS_SHOWN = 50


def status(run: common.AnyRunArg = None, store: common.StoreOpt = None, as_json: common.JsonOpt = False) -> None:
    """Show one run, or all."""
    from orchestrator.cli import summary
    from orchestrator.runs.locate import find_store
    from orchestrator.runs.status import list_statuses, read_status

    opened = find_store(store, run)
    if run is None:
        with output.working(f"Reading {opened.url}"):
            rows = list_statuses(opened)
        if as_json:
            output.show_json({"store": opened.url, "runs": rows})
        else:
            _show_all(rows, opened.url)
        return
    with output.working(f"Reading {run}"):
        found = read_status(opened, run)
        if found.state.finished and found.may_still_be_billing:
            from orchestrator.cleanup.delete import confirm_gone

            found = confirm_gone(opened, found)
    summary.report(opened, found, as_json)


def _show_all(rows: list[dict[str, Any]], url: str) -> None:
    from orchestrator.runs.jobs.base import Job
    from orchestrator.runs.jobs.kinds import JOB_KINDS

    def note(row: dict[str, Any]) -> str:
        notes = ["supervisor dead"] if row["supervisor"] == "dead" else []
        return ", ".join(notes + (["may still be billing"] if row["may_still_be_billing"] else []))

    def owner(row: dict[str, Any]) -> str:
        return "" if (by := row.get("launched_by")) in (None, this_person()) else f"by {by}"

    def purpose(row: dict[str, Any]) -> str:
        """Training is what a run is taken to be, so only the other kinds of job are named."""
        kind = JOB_KINDS.get(row["job"])
        if kind and not kind.module:
            return ""
        return " ".join(filter(None, (kind.activity if kind else row["job"], row["source_run"])))

    def step(row: dict[str, Any]) -> str:
        return f"{row['step']:,}" if JOB_KINDS.get(row["job"], Job).counts_steps else ""

    def remarks(row: dict[str, Any]) -> str:
        return ", ".join(filter(None, (purpose(row), owner(row), note(row))))

    def loss(row: dict[str, Any]) -> str:
        return "" if row["loss"] is None else f"{row['loss']:.4f}"

    runs = [row for row in rows if "error" not in row]
    latest = len(runs) - _RUNS_SHOWN
    shown = [row for index, row in enumerate(runs) if index >= latest or row["supervisor"] or note(row)]
    output.show(f"{len(runs):,} {'run' if len(runs) == 1 else 'runs'} in {url}", "bold")
    if shown:
        output.show_table(
            ("run", "state", ">step", ">loss", ">spent", ">attempts", ""),
            (
                (r["run"], r["state"], step(r), loss(r), usd(r["spent_usd"]), len(r["attempts"]), remarks(r))
                for r in shown
            ),
        )
    if len(shown) < len(runs):
        output.show(f"{len(runs) - len(shown):,} older runs, all finished, are in --json.")
    for row in rows:
        for problem in [row["error"]] if "error" in row else row.get("damage", ()):
            output.warn(problem)
