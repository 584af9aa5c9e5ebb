"""Draws one case: where there was capacity, where the job ran, and its progress against the deadline."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from orchestrator.messages.errors import InputError
from orchestrator.messages.units import usd
from orchestrator.replay.compare import Comparison
from orchestrator.replay.market import Trace, listed_prices, trace_for_case

_CAPACITY, _SPOT, _ON_DEMAND, _COLD = "#dde5ec", "#0072b2", "#d55e00", "#f0c442"


def draw(trace: Trace, comparison: Comparison, path: Path) -> None:
    case, result = comparison.case, comparison.result
    end_h = max(case.deadline_h, result.finished_h or 0.0)
    zones_inches = 0.6 + 0.3 * len(case.zones)
    figure = Figure(figsize=(10, 3 + zones_inches), layout="constrained")
    zones, progress = figure.subplots(2, sharex=True, height_ratios=(zones_inches, 2))
    _draw_zones(zones, trace, comparison, end_h)
    _draw_progress(progress, comparison)
    progress.set(xlim=(0, end_h * 1.01), xlabel="hours from the start", ylabel="hours of work done")
    figure.suptitle(
        f"{usd(result.usd)}, deadline {'met' if result.met_deadline else 'missed'} "
        f"(optimum {usd(comparison.optimum_usd)}, on-demand {usd(comparison.on_demand_usd)})",
        parse_math=False,
    )
    colours = {"spot capacity": _CAPACITY, "cold start": _COLD, "on spot": _SPOT, "on-demand": _ON_DEMAND}
    preempted = Line2D([], [], color="black", marker="x", linestyle="", label="preempted")
    handles = [*(Patch(color=colour, label=label) for label, colour in colours.items()), preempted]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise InputError(f"{path}: cannot write the plot: {error.strerror}.") from error


def _draw_zones(axes: Axes, trace: Trace, comparison: Comparison, end_h: float) -> None:
    trace, first_tick = trace_for_case(trace, comparison.case)
    window = slice(first_tick, first_tick + int(end_h / trace.tick_h) + 1)
    labels = []
    for row, zone in enumerate(trace.zones):
        up = ~np.isnan(trace.spot_usd_per_hour[window, row])
        edges = np.flatnonzero(np.diff(up, prepend=False, append=False)).reshape(-1, 2) * trace.tick_h
        axes.broken_barh([(start, end - start) for start, end in edges], (row - 0.45, 0.9), color=_CAPACITY)
        listed = listed_prices(trace)[window, row]
        listed = listed[~np.isnan(listed)]
        labels.append(f"{zone.name} ({usd(listed.mean())}/h)" if len(listed) else zone.name)
    for machine in comparison.result.machines:
        row, warm_h = comparison.case.zones.index(machine.zone), min(machine.working_from_h, machine.to_h)
        spans = [(machine.from_h, warm_h - machine.from_h), (warm_h, machine.to_h - warm_h)]
        axes.broken_barh(spans, (row - 0.25, 0.5), facecolors=(_COLD, _SPOT if machine.spot else _ON_DEMAND))
        if machine.preempted:
            axes.plot(machine.to_h, row, "x", color="black", markersize=5)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.invert_yaxis()


def _draw_progress(axes: Axes, comparison: Comparison) -> None:
    case = comparison.case
    hours, done = [0.0], [0.0]
    for machine in comparison.result.machines:
        if machine.to_h > machine.working_from_h:
            hours += [machine.working_from_h, machine.to_h]
            done += [done[-1], done[-1] + machine.to_h - machine.working_from_h]
    axes.plot(hours, done, color=_SPOT, label="progress")
    latest = (case.deadline_h - case.work_h, case.deadline_h)
    axes.plot(latest, (0, case.work_h), "--", color="grey", label="the least that meets the deadline")
    axes.legend(frameon=False, loc="upper left")
