"""Loads a folder of traces: zones.csv, spot.csv and cases.csv. Each error names the file, the line and the cause."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.replay.market import Case, Trace, Zone
from orchestrator.text.table import parse_number, read_sheet

MAX_BYTES = 200_000_000
MAX_ZONES_PER_CASE = 100
MAX_TICKS_PER_CASE = 50_000
MAX_CASES = 10_000
_CASE_COLUMNS = ("group", "zones", "start_h", "work_h", "deadline_h", "cold_start_h", "checkpoint_gb")
_TICK_TOLERANCE = 0.01


@dataclass(frozen=True)
class _Row:
    where: str  # This is the location, as `file:line`.
    cells: dict[str, str]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def text(self, column: str) -> str:
        if not self.cells[column]:
            raise self.error(f"{column} is empty.")
        return self.cells[column]

    def number(self, column: str, *, allow_zero: bool = False) -> float:
        """Returns a cell's number, which must be above zero unless `allow_zero` is set."""
        text = self.text(column)
        try:
            value = parse_number(None, column, text)
        except ValueError as error:
            raise self.error(f"{error}.") from error
        if not math.isfinite(value):
            raise self.error(f"{column} is {text!r:.40}, which is not a plain number like 1234.5.")
        if value < 0 or (value == 0 and not allow_zero):
            raise self.error(f"{column} is {text:.40}, and must be {'0 or more' if allow_zero else 'above 0'}.")
        return value


def _column_name(heading: str) -> str:
    return "_".join(heading.lower().split())


def _read_rows(path: Path, required: Sequence[str]) -> Iterator[_Row]:
    """Yields a table's rows. Raises InputError if there are none."""
    table, line = read_sheet(path, "the table", MAX_BYTES, required, _column_name), None
    named = [name for name in table.columns if name]
    if duplicates := [name for name, count in Counter(named).items() if count > 1]:
        raise InputError(f"{path}:{table.header_line}: the header names {duplicates[0]} twice.")
    min_cells = table.columns.index(named[-1]) + 1
    for line, cells in table:
        if len(cells) < min_cells:
            raise table.cell_count_error(line, cells)
        yield _Row(f"{path}:{line}", dict(zip(table.columns, map(str.strip, cells), strict=False)))
    if line is None:
        raise InputError(f"{path}:{table.header_line}: there are no rows under the header.")


def load(folder: Path) -> tuple[Trace, list[Case]]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give one that holds zones.csv, spot.csv and cases.csv.")
    trace = _read_spot(folder / "spot.csv", _read_zones(folder / "zones.csv"))
    cases: list[Case] = []
    for row in _read_rows(folder / "cases.csv", _CASE_COLUMNS):
        if len(cases) == MAX_CASES:
            raise row.error(f"there are over {MAX_CASES:,} cases. Split the file.")
        cases.append(_read_case(row, trace))
    return trace, cases


def _read_zones(path: Path) -> dict[str, Zone]:
    """Returns the zones by the names of their columns in spot.csv."""
    zones: dict[str, Zone] = {}
    continents: dict[str, str] = {}
    for row in _read_rows(path, ("zone", "region", "continent", "on_demand_usd_h")):
        zone = Zone(row.text("zone"), row.text("region"), row.text("continent"), row.number("on_demand_usd_h"))
        if zones.setdefault(_column_name(zone.name), zone) is not zone:
            raise row.error(f"zone {zone.name} is listed twice.")
        if (first := continents.setdefault(zone.region, zone.continent)) != zone.continent:
            raise row.error(f"region {zone.region} is in {zone.continent} here, and in {first} above.")
    return zones


def _read_spot(path: Path, zones: dict[str, Zone]) -> Trace:
    times: list[float] = []
    prices = array("d")
    columns: list[str] = []
    for row in _read_rows(path, ("seconds",)):
        if not times:
            columns = [name for name in row.cells if name not in ("seconds", "")]
            if unknown := next((name for name in columns if name not in zones), None):
                raise InputError(f"{path}:1: column {unknown} is not in zones.csv.{did_you_mean(unknown, zones)}")
        times.append(row.number("seconds", allow_zero=True))
        if len(times) > 1:
            step_s, tick_s = times[-1] - times[-2], times[1] - times[0]
            if step_s <= 0:
                raise row.error(f"seconds must increase, and {times[-1]:.12g} follows {times[-2]:.12g}.")
            if abs(step_s - tick_s) > _TICK_TOLERANCE * tick_s:
                raise row.error(f"ticks must be even: this one comes after {step_s:g} s, the first after {tick_s:g} s.")
        prices.extend(row.number(name) if row.cells[name] else math.nan for name in columns)
    if len(times) < 2:
        raise row.error("one row does not show the length of a tick. A trace needs two or more.")
    tick_h = (times[-1] - times[0]) / (len(times) - 1) / 3600
    return Trace(tick_h, tuple(zones[name] for name in columns), np.array(prices).reshape(len(times), len(columns)))


def _read_case(row: _Row, trace: Trace) -> Case:
    names = {_column_name(zone.name): zone.name for zone in trace.zones}
    wanted = dict.fromkeys(row.text("zones").lower().split())
    for name in wanted:
        if name not in names:
            raise row.error(f"zone {name} has no column in spot.csv.{did_you_mean(name, names)}")
    if len(wanted) > MAX_ZONES_PER_CASE:
        raise row.error(f"a case may have {MAX_ZONES_PER_CASE} zones at most, and this has {len(wanted)}.")
    published = [name for name, cell in row.cells.items() if name.endswith("_usd") and cell]
    case = Case(
        group=row.cells["group"],
        zones=tuple(names[name] for name in wanted),
        start_h=row.number("start_h", allow_zero=True),
        work_h=row.number("work_h"),
        deadline_h=row.number("deadline_h"),
        cold_start_h=row.number("cold_start_h", allow_zero=True),
        checkpoint_gb=row.number("checkpoint_gb", allow_zero=True),
        published_usd={name.removesuffix("_usd"): row.number(name, allow_zero=True) for name in published},
    )
    if case.start_h + case.deadline_h > trace.hours + trace.tick_h:
        end_h = case.start_h + case.deadline_h
        raise row.error(f"the deadline falls at hour {end_h:g}, and spot.csv ends at hour {trace.hours:g}.")
    ticks = max(case.deadline_h, case.work_h + case.cold_start_h) / trace.tick_h
    if ticks > MAX_TICKS_PER_CASE:
        raise row.error(f"this case spans {ticks:,.0f} ticks, and the limit is {MAX_TICKS_PER_CASE:,}.")
    return case
