"""`orch status`: shows the state of one run, or of every run in a store."""

from typing import Any

from orchestrator.cli import common, output
from orchestrator.messages.units import usd
from orchestrator.runs.people import current_user

_RUNS_SHOWN = 50


def status(run: common.AnyRunArg = None, store: common.StoreOpt = None, as_json: common.JsonOpt = False) -> None:
    """Show one run, or all."""
    from orchestrator.cli import summary
    from orchestrator.runs.locate import find_store
    from orchestrator.runs.status import list_statuses, read_status

    opened_store = find_store(store, run)
    if run is None:
        with output.show_progress(f"Reading {opened_store.url}"):
            rows = list_statuses(opened_store)
        if as_json:
            output.show_json({"store": opened_store.url, "runs": rows})
        else:
            _show_all(rows, opened_store.url)
        return
    with output.show_progress(f"Reading {run}"):
        run_status = read_status(opened_store, run)
        if run_status.state.finished and run_status.may_still_be_billing:
            from orchestrator.cleanup.delete import confirm_gone

            run_status = confirm_gone(opened_store, run_status)
        elif not run_status.supervised and run_status.shown_state == "queued":
            from orchestrator.supervisor.control import with_queue_reason

            run_status = with_queue_reason(run_status)
    summary.report(opened_store, run_status, as_json)


def _show_all(rows: list[dict[str, Any]], url: str) -> None:
    from orchestrator.runs.jobs.base import Job
    from orchestrator.runs.jobs.kinds import JOB_KINDS

    def note(row: dict[str, Any]) -> str:
        notes = ["supervisor dead"] if row["supervisor"] == "dead" else []
        return ", ".join(notes + (["may still be billing"] if row["may_still_be_billing"] else []))

    def owner(row: dict[str, Any]) -> str:
        return "" if (by := row.get("launched_by")) in (None, current_user()) else f"by {by}"

    def purpose(row: dict[str, Any]) -> str:
        """Returns what the run's job does, or nothing for a training run, which is the usual kind."""
        kind = JOB_KINDS.get(row["job"])
        if kind and not kind.module:
            return ""
        return " ".join(filter(None, (kind.activity if kind else row["job"], row["source_run"])))

    def step(row: dict[str, Any]) -> str:
        return f"{row['step']:,}" if JOB_KINDS.get(row["job"], Job).counts_steps else ""

    def remarks(row: dict[str, Any]) -> str:
        return ", ".join(filter(None, (purpose(row), owner(row), note(row))))

    def loss(row: dict[str, Any]) -> str:
        if row["reward"] is not None:
            return f"reward {row['reward']:.4f}"
        return "" if row["loss"] is None else f"{row['loss']:.4f}"

    runs = [row for row in rows if "error" not in row]
    first_recent = len(runs) - _RUNS_SHOWN
    shown = [row for index, row in enumerate(runs) if index >= first_recent or row["supervisor"] or note(row)]
    output.show(f"{len(runs):,} {'run' if len(runs) == 1 else 'runs'} in {url}", "bold")
    if shown:
        output.show_table(
            ("run", "state", ">step", ">loss", ">spent", ">attempts", ""),
            (
                (
                    row["run"],
                    row["state"],
                    step(row),
                    loss(row),
                    usd(row["spent_usd"]),
                    len(row["attempts"]),
                    remarks(row),
                )
                for row in shown
            ),
        )
    if len(shown) < len(runs):
        output.show(f"{len(runs) - len(shown):,} older runs, all finished, are in --json.")
    for row in rows:
        for problem in [row["error"]] if "error" in row else row.get("damage", ()):
            output.warn(problem)
