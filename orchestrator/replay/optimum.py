"""Computes the least that a case could cost with full knowledge of the trace, by dynamic programming.

The state is the machine (or the region that holds the checkpoint) and the time lost so far to waiting and cold starts.
Lost time lies on a grid of cells and each delay is rounded down to it, so the result is a lower bound, and exact where
the delays fall on the grid.
"""

from math import floor

import numpy as np

from orchestrator.policy.deadline.job_state import NO_MOVE
from orchestrator.replay.market import ROUNDING_H, Case, Trace, moves, trace_for_case

_MAX_CELLS = 640
"""The grid is as fine as this many cells allow, and never coarser than a tick."""


def optimum_usd(trace: Trace, case: Case) -> float:
    """Returns the optimum, or the cost of on-demand throughout if the case cannot meet its deadline."""
    trace, first_tick = trace_for_case(trace, case)
    if not case.feasible:
        return case.on_demand_usd(trace)
    slack_h = case.deadline_h - case.work_h + ROUNDING_H
    cells_per_tick = _cells_per_tick(trace.tick_h, slack_h, case.cold_start_h)
    cell_h = trace.tick_h / cells_per_tick
    cells = floor(slack_h / cell_h) + 1

    regions = list(dict.fromkeys(zone.region for zone in trace.zones))
    # `usd` below holds the least cost of reaching each state, indexed by region, machine and cell of lost time. A
    # region's machines are its spot zones (padded to `width`), then on-demand, and last no machine at all.
    zones_by_region = [[i for i, zone in enumerate(trace.zones) if zone.region == region] for region in regions]
    width = max(map(len, zones_by_region))
    ticks = floor((case.deadline_h + ROUNDING_H) / trace.tick_h) + 1
    prices = np.full((ticks, len(regions), width + 1), np.inf)
    for row, zones in enumerate(zones_by_region):
        spot = trace.spot_usd_per_hour[first_tick : first_tick + ticks, zones]
        prices[: len(spot), row, : len(zones)] = np.where(np.isnan(spot), np.inf, spot)
        prices[:, row, width] = min(trace.zones[zone].on_demand_usd_per_hour for zone in zones)

    transfers = moves(trace.zones, case.checkpoint_gb)
    table = [[transfers.get((source, target), NO_MOVE) for target in regions] for source in regions]
    move_usd = np.array([[move.usd for move in row] for row in table])[:, :, None]
    delay_cells = np.array([[_cells(case.cold_start_h + move.hours, cell_h) for move in row] for row in table])
    # For each source region, target region and cell, this is the flat index into `cheapest` of the state that a launch
    # came from. The extra last cell of each region is infinite, and stands for an impossible launch.
    came_from = np.arange(cells) - delay_cells[:, :, None]
    came_from = np.where(came_from < 0, cells, came_from) + (cells + 1) * np.arange(len(regions))[:, None, None]

    usd = np.full((len(regions), width + 2, cells), np.inf)
    running, idle = usd[:, :-1], usd[:, -1]
    cheapest = np.full((len(regions), cells + 1), np.inf)
    finish_h = case.work_h + np.arange(cells) * cell_h
    finish_tick = np.maximum(0, np.ceil((finish_h - ROUNDING_H / 2) / trace.tick_h) - 1)
    best_usd = np.inf
    finished_cells = 0
    for tick in range(ticks):
        usd.min(axis=1, out=cheapest[:, :cells])
        launched = (cheapest.take(came_from) + move_usd).min(axis=0)
        if (first_launch := tick * cells_per_tick + delay_cells[0, 0]) < cells:
            launched[:, first_launch] = 0.0
        np.minimum(running, launched[:, None], out=running)
        finishing = slice(finished_cells, int(np.searchsorted(finish_tick, tick, side="right")))
        if finishing.stop > finished_cells:
            billed_h = finish_h[finishing] - tick * trace.tick_h
            best_usd = min(best_usd, (running[:, :, finishing] + prices[tick][:, :, None] * billed_h).min())
            finished_cells = finishing.stop
        running += prices[tick][:, :, None] * trace.tick_h
        idle[:, cells_per_tick:] = cheapest[:, : max(0, cells - cells_per_tick)]
    return float(best_usd)


def _cells(hours: float, cell_h: float) -> int:
    return floor(hours / cell_h + 1e-9)


def _cells_per_tick(tick_h: float, slack_h: float, cold_start_h: float) -> int:
    """Returns the number of cells in a tick that rounds the least off a cold start. A tie goes to the finest grid."""
    max_parts = min(_MAX_CELLS, max(1, floor(_MAX_CELLS * tick_h / slack_h)))

    def rounded_off_h(parts: int) -> float:
        return round(cold_start_h - _cells(cold_start_h, tick_h / parts) * tick_h / parts, 9)

    return min(range(max_parts, 0, -1), key=rounded_off_h)
