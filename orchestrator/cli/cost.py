"""`orch cost`."""

from dataclasses import asdict

from orchestrator.cli import common, output
from orchestrator.units import usd


def cost(run: common.RunArg, store: common.StoreOpt = None, as_json: common.JsonOpt = False) -> None:
    """Show a run's bill, and what it went on."""
    from orchestrator.runs.books.status import read_status
    from orchestrator.runs.locate import find_store
    from orchestrator.runs.records import ledger
    from orchestrator.runs.records.doubt import bill_range

    status = read_status(find_store(store, run), run)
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
        output.show("Nothing was rented." if status.spec.billed else "It ran on this computer, which costs nothing.")
    if not total:
        return
    output.show_table(("for", ">cost", ">share"), ((k, usd(v), f"{v / total:.0%}") for k, v in bill.parts.items()))
    rates = {"step": bill.usd_per_step, "million tokens": bill.usd_per_million_tokens}
    output.show("\n" + ", ".join(f"{usd(rate)} per {unit}" for unit, rate in rates.items() if rate))
    if bill.on_demand_usd and bill.saving_usd is not None:
        word = "saved" if bill.saving_usd >= 0 else "lost"
        output.show(
            f"On-demand and unbroken it would cost {usd(bill.on_demand_usd)}: {usd(abs(bill.saving_usd))} {word}."
        )
    for name in status.may_still_be_billing:
        output.warn(f"{name} may still be billing.")
