"""`orch simulate`: replays jobs over recorded spot capacity."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli import output
from orchestrator.cli.common import JsonOpt
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import usd

if TYPE_CHECKING:
    from orchestrator.replay.compare import Comparison, Total


def simulate(
    traces: Annotated[Path, typer.Option(metavar="DIR", help="A folder with zones.csv, spot.csv and cases.csv.")],
    market: Annotated[
        Literal["auto", "spot", "on-demand", "deadline"],
        typer.Option(case_sensitive=False, help="The policy to replay."),
    ] = "deadline",
    case: Annotated[int | None, typer.Option(metavar="N", min=1, help="Replay only the Nth case.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw that case as .png, .svg or .pdf.")] = None,
    as_json: JsonOpt = False,
) -> None:
    """Replay jobs over recorded spot capacity, and compare their cost with the optimum."""
    from orchestrator.replay.compare import compare, totals
    from orchestrator.replay.playback import policy_for
    from orchestrator.replay.traces import load

    with output.show_progress("Reading the traces") as update:
        trace, cases = load(traces)
        if case and case > len(cases):
            raise InputError(f"--case {case}: {traces / 'cases.csv'} has {len(cases)} cases.")
        cases = cases[case - 1 : case] if case else cases
        if plot and len(cases) > 1:
            raise InputError(f"--plot draws one case. Add --case N, from 1 to {len(cases)}.")
        if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot {plot}: the name must end in .png, .svg or .pdf.")
        policy, compared = policy_for(market), []
        for number, replayed_case in enumerate(cases, 1):
            update(f"Replaying case {number} of {len(cases)}")
            compared.append(compare(trace, replayed_case, policy))
        if plot:
            from orchestrator.replay.plot import draw

            update("Drawing")
            draw(trace, compared[0], plot)
    if plot:
        output.say(f"Wrote {plot}.")
    if as_json:
        rows, sums = [comparison.to_json() for comparison in compared], [asdict(total) for total in totals(compared)]
        output.show_json({"market": market, "cases": rows, "totals": sums})
        return
    if len(compared) == 1:
        _show_machine_periods(compared[0])
    _show_totals(market, totals(compared))
    if infeasible := sum(not comparison.case.feasible for comparison in compared):
        output.show(f"Left out: {infeasible} of {len(compared)} cases, which no policy could finish by the deadline.")


def _show_machine_periods(compared: "Comparison") -> None:
    """Shows which machine the job was on in each period of one case."""
    rows = [
        (
            f"{stay.from_h:.2f}",
            f"{stay.to_h:.2f}",
            stay.zone,
            "spot" if stay.spot else "on-demand",
            "preempted" * stay.preempted,
        )
        for stay in compared.result.machines
    ]
    output.show_table((">from h", ">to h", "zone", "market", ""), rows)
    output.show(f"{usd(compared.result.usd)}, deadline {'met' if compared.result.met_deadline else 'missed'}.\n")


def _show_totals(market: str, totals: "list[Total]") -> None:
    for total in totals[-1:] if len(totals) <= 2 else totals:
        costs = {f"orch, market: {market}": total.usd, "optimum": total.optimum_usd}
        costs |= {f"{name.replace('_', ' ')} (published)": cost for name, cost in total.published_usd.items()}
        costs["on-demand"] = total.on_demand_usd
        base_usd, ratio_header = total.optimum_usd, ">x optimum"
        if total.published_usd.get("optimum"):
            base_usd, ratio_header = total.published_usd["optimum"], ">x published optimum"
        title = "All" if total.group is None else f"Group {total.group}"
        output.show(f"{title}: {total.cases - total.missed} of {total.cases} deadlines met", "bold")
        rows = [
            (name, usd(cost), f"{cost / base_usd:.3f}")
            for name, cost in sorted(costs.items(), key=lambda entry: entry[1])
        ]
        output.show_table(("policy", ">cost", ratio_header), rows)
        output.show()
