"""A recorded spot market, a job to run in it, and what moving the job between regions costs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from orchestrator.policy.deadline.capacity import Floats
from orchestrator.policy.deadline.standing import Move

ROUNDING_H = 1e-5
"""Hours in a CSV file are rounded, so a job this close to its deadline has met it."""

# The transfer model of SkyNomad's simulator (NSDI '27), so that costs compare with its published ones.
_USD_PER_GB = 0.02
_NEIGHBOURS_USD_PER_GB = {frozenset({"us-east-1", "us-east-2"}): 0.01}
_MBIT_PER_GB = 8192
_MBIT_PER_S_IN_REGION = 9720
_MBIT_PER_S_IN_CONTINENT = 8200
_MBIT_PER_S_OVERSEAS = 3590


@dataclass(frozen=True)
class Zone:
    name: str
    region: str
    continent: str
    on_demand_usd_per_hour: float


@dataclass(frozen=True, eq=False)
class Trace:
    tick_h: float
    zones: tuple[Zone, ...]
    spot_usd_per_hour: Floats
    """By tick and zone; NaN where there is no capacity."""

    @property
    def hours(self) -> float:
        return len(self.spot_usd_per_hour) * self.tick_h


@dataclass(frozen=True)
class Case:
    group: str
    zones: tuple[str, ...]
    start_h: float
    work_h: float
    deadline_h: float
    """From the start."""
    cold_start_h: float
    checkpoint_gb: float
    published_usd: Mapping[str, float] = field(default_factory=dict)
    """What others' policies cost, by the name of the column without `_usd`."""

    @property
    def feasible(self) -> bool:
        return self.work_h + self.cold_start_h <= self.deadline_h + ROUNDING_H

    def on_demand_usd(self, trace: Trace) -> float:
        usd_per_hour = min(zone.on_demand_usd_per_hour for zone in trace.zones if zone.name in self.zones)
        return (self.cold_start_h + self.work_h) * usd_per_hour


def narrowed(trace: Trace, case: Case) -> tuple[Trace, int]:
    """The trace of the case's own zones, and the tick at which the case starts."""
    column = {zone.name: index for index, zone in enumerate(trace.zones)}
    columns = [column[name] for name in case.zones]
    zones = tuple(trace.zones[index] for index in columns)
    return Trace(trace.tick_h, zones, trace.spot_usd_per_hour[:, columns]), round(case.start_h / trace.tick_h)


def listed_prices(trace: Trace) -> Floats:
    """Each zone's last listed spot price at every tick; NaN until it has listed one."""
    prices = trace.spot_usd_per_hour
    ticks = np.arange(len(prices))[:, None]
    last_listed = np.maximum.accumulate(np.where(np.isnan(prices), 0, ticks), axis=0)
    return np.take_along_axis(prices, last_listed, axis=0)


def moves(zones: Iterable[Zone], checkpoint_gb: float) -> dict[tuple[str | None, str], Move]:
    continents = {zone.region: zone.continent for zone in zones}

    def move(source: str, target: str) -> Move:
        near = continents[source] == continents[target]
        speed = _MBIT_PER_S_IN_CONTINENT if near else _MBIT_PER_S_OVERSEAS
        seconds = checkpoint_gb * _MBIT_PER_GB * (1 / speed - 1 / _MBIT_PER_S_IN_REGION)
        usd_per_gb = _NEIGHBOURS_USD_PER_GB.get(frozenset({source, target}), _USD_PER_GB)
        return Move(checkpoint_gb * usd_per_gb, seconds / 3600)

    return {
        (source, target): move(source, target) for source in continents for target in continents if source != target
    }
