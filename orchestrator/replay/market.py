"""A recorded spot market, a job to run in it, and what moving the job between regions costs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from orchestrator.policy.deadline.capacity import Floats
from orchestrator.policy.deadline.job_state import Move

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
    """The recorded spot prices and capacity of some zones, at evenly spaced times ("ticks")."""

    tick_h: float
    zones: tuple[Zone, ...]
    spot_usd_per_hour: Floats
    """The prices, with a row for each tick and a column for each zone. NaN means that there is no capacity."""

    @property
    def hours(self) -> float:
        return len(self.spot_usd_per_hour) * self.tick_h


@dataclass(frozen=True)
class Case:
    """One job to replay, which starts `start_h` into the trace and may use the named zones."""

    group: str
    zones: tuple[str, ...]
    start_h: float
    work_h: float
    deadline_h: float
    """The time from the job's start to its deadline."""
    cold_start_h: float
    checkpoint_gb: float
    published_usd: Mapping[str, float] = field(default_factory=dict)
    """What published policies cost on this case, by the name of their column in cases.csv without `_usd`."""

    @property
    def feasible(self) -> bool:
        """Whether the deadline can be met at all."""
        return self.work_h + self.cold_start_h <= self.deadline_h + ROUNDING_H

    def on_demand_usd(self, trace: Trace) -> float:
        usd_per_hour = min(zone.on_demand_usd_per_hour for zone in trace.zones if zone.name in self.zones)
        return (self.cold_start_h + self.work_h) * usd_per_hour


def trace_for_case(trace: Trace, case: Case) -> tuple[Trace, int]:
    """Returns the trace of only the case's zones, and the tick at which the case starts."""
    column = {zone.name: index for index, zone in enumerate(trace.zones)}
    columns = [column[name] for name in case.zones]
    zones = tuple(trace.zones[index] for index in columns)
    return Trace(trace.tick_h, zones, trace.spot_usd_per_hour[:, columns]), round(case.start_h / trace.tick_h)


def listed_prices(trace: Trace) -> Floats:
    """Returns each zone's last listed spot price at every tick, which is NaN until the zone has listed one."""
    prices = trace.spot_usd_per_hour
    ticks = np.arange(len(prices))[:, None]
    last_listed = np.maximum.accumulate(np.where(np.isnan(prices), 0, ticks), axis=0)
    return np.take_along_axis(prices, last_listed, axis=0)


def moves(zones: Iterable[Zone], checkpoint_gb: float) -> dict[tuple[str | None, str], Move]:
    """Returns the cost and the time of moving the checkpoint, for each (source, target) pair of regions."""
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
