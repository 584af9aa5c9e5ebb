"""`orch cost`: shows what one run, or a whole store, has cost."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import usd, utc_time

if TYPE_CHECKING:
    from orchestrator.runs.status import Status

_RUNS_SHOWN = 20


def cost(
    run: common.AnyRunArg = None,
    store: common.StoreOpt = None,
    as_json: common.JsonOpt = False,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Count from a time ago like 30d, or a day like 2027-03-01.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Count up to then, that day included.")] = None,
) -> None:
    """Show a run's bill, or the whole store's by run, person and provider."""
    from orchestrator.runs.billing.spending import period_of, spending
    from orchestrator.runs.locate import find_store
    from orchestrator.runs.status import read_status

    opened_store = find_store(store, run)
    if run is not None:
        if since or until:
            raise InputError("--since and --until are for the whole store. Leave out the run's name.")
        _show_run(read_status(opened_store, run), as_json)
        return
    with output.show_progress(f"Reading {opened_store.url}"):
        totals = spending(opened_store, period_of(since, until, opened_store.now()))
    if as_json:
        output.show_json(totals)
    else:
        _show_store(totals)


def _show_store(totals: dict[str, Any]) -> None:
    def rate(run: dict[str, Any]) -> str:
        return usd(run["usd_per_million_tokens"]) if run["usd_per_million_tokens"] else ""

    period = "".join(f" {word} {utc_time(totals[word])}" for word in ("since", "until") if totals[word] is not None)
    runs = totals["runs"]
    counted = f"{len(runs):,} {'run' if len(runs) == 1 else 'runs'}"
    output.show(f"{totals['store']}: {usd(totals['total_usd'])} for {counted}{period}", "bold")
    if totals["total_usd"]:
        rows = [(run["run"], run["state"], run["launched_by"] or "", usd(run["total_usd"]), rate(run)) for run in runs]
        output.show()
        output.show_table(("run", "state", "by", ">cost", ">per M tokens"), rows[:_RUNS_SHOWN])
        if len(rows) > _RUNS_SHOWN:
            output.show(f"{len(rows) - _RUNS_SHOWN:,} cheaper runs are in --json.")
        for key, group in (("person", "people"), ("provider", "providers")):
            output.show()
            output.show_table((key, ">cost"), ((entry[key], usd(entry["total_usd"])) for entry in totals[group]))
    billing = totals["billing_now"]
    output.show(f"\nBilling now: {usd(totals['usd_per_hour_now'])}/h" if billing else "\nNo machine is billing now.")
    for machine in billing:
        unwatched = (
            "" if machine["supervised"] else f" No supervisor is watching it: see `orch status {machine['run']}`."
        )
        output.show(f"  {machine['run']}: {machine['offer']}, {usd(machine['usd_per_hour'])}/h.{unwatched}")
    for warning in totals["warnings"]:
        output.warn(warning)


def _show_run(status: "Status", as_json: bool) -> None:
    from orchestrator.runs.billing import ledger
    from orchestrator.runs.billing.uncertainty import bill_range

    run = status.state.run
    bill = ledger.bill(status.spec, status.state, status.at)
    bounds = bill_range(status.state, bill.total_usd, status.at, supervised=status.supervised)
    if as_json:
        derived = ("total_usd", "usd_per_step", "usd_per_million_tokens", "saving_usd")
        figures = {name: getattr(bill, name) for name in derived} | asdict(bill)
        figures |= {"low_usd": bounds.low_usd, "high_usd": bounds.high_usd, "unsure_because": bounds.reasons}
        output.show_json({"run": run, "budget_usd": status.spec.budget_usd} | figures)
        return
    total = bill.total_usd
    budget = f" of a {usd(status.spec.budget_usd)} budget" if status.spec.budget_usd else ""
    amount = f"{usd(bounds.low_usd)} to {usd(bounds.high_usd)}" if bounds.reasons else usd(total)
    output.show(f"{run}: {amount}{budget}{'' if status.state.finished else ' so far'}", "bold")
    for line in (*bounds.reasons, *status.damage):
        output.show(line)
    if bounds.reasons:
        output.show(f"The best guess is {usd(total)}. The provider's invoice has the exact figure.")
    elif not total:
        output.show("It ran on this computer, which costs nothing." if status.spec.local else "Nothing was rented.")
    if not total:
        return
    output.show_table(
        ("for", ">cost", ">share"),
        ((purpose, usd(part_usd), f"{part_usd / total:.0%}") for purpose, part_usd in bill.parts.items()),
    )
    if bill.disks_and_addresses_usd:
        output.show(f"Machine time includes {usd(bill.disks_and_addresses_usd)} for disks and public addresses.")
    rates = {"step": bill.usd_per_step, "million tokens": bill.usd_per_million_tokens}
    output.show("\n" + ", ".join(f"{usd(rate)} per {unit}" for unit, rate in rates.items() if rate))
    if bill.on_demand_usd and bill.saving_usd is not None:
        word = "saved" if bill.saving_usd >= 0 else "lost"
        output.show(
            f"On-demand and unbroken it would cost {usd(bill.on_demand_usd)}: {usd(abs(bill.saving_usd))} {word}."
        )
    for name in status.may_still_be_billing:
        output.warn(f"{name} may still be billing.")
