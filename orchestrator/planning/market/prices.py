"""Reads a price file, as a spreadsheet or a person may have saved it, into listings."""

import math
import re
from collections.abc import Iterator
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.messages.units import list_some
from orchestrator.text.table import find_decimal_mark, is_blank, parse_number, read_sheet

REFERENCE = "reference"  # This is the provider's name in the bundled prices.
MAX_BYTES = 64_000_000
_REQUIRED = ("provider", "gpu", "gpu_count", "on_demand_usd_h")
_TEXTS = ("provider", "region", "zone", "instance_type", "gpu")
_NUMBERS = ("gpu_count", "vcpus", "ram_gib", "on_demand_usd_h", "spot_usd_h")
_MAX_REPORTED = 10
_MAX_USD_PER_HOUR = 100_000


class Listing(NamedTuple):
    """A machine and its prices. It is lighter than an Offer, since most of a large catalog never becomes one."""

    provider: str
    region: str
    zone: str | None
    instance_type: str | None
    gpu: str
    gpu_count: int
    vcpus: float | None
    ram_gib: float | None
    on_demand_usd_h: float | None
    spot_usd_h: float | None
    in_catalog: bool = False


def read_prices(path: Path) -> list[Listing]:
    rows = list(_rows(path))
    mark = find_decimal_mark({cell for _, cells in rows for cell in cells[len(_TEXTS) :]})
    listings, problems, number = [], [], cache(partial(_number, mark))
    for line, (provider, region, zone, instance_type, gpu, *cells) in rows:
        try:
            count, vcpus, ram_gib, on_demand, spot = map(number, _NUMBERS, cells)
            if not provider or not gpu or not count:
                raise ValueError(f"{'provider' if not provider else 'gpu' if not gpu else 'gpu_count'} is missing or 0")
            if not on_demand and not spot and is_blank(cells[-2]) and is_blank(cells[-1]):
                raise ValueError("on_demand_usd_h and spot_usd_h are both empty")
            where = (provider.lower(), region, zone or None, instance_type or None)
            listings.append(Listing(*where, gpu, int(count), vcpus, ram_gib, on_demand, spot))
        except ValueError as error:
            problems.append(f"{path}:{line}: {error}.")
    if problems:
        raise InputError(list_some(problems, _MAX_REPORTED, "\n"))
    if not listings:
        raise InputError(f"{path}: there are no prices under the header. Add a row for each machine.")
    return listings


def reference_prices() -> list[Listing]:
    """Returns the bundled price of each GPU, as listings of machines with 1, 2, 4 and 8 of them."""
    return [
        row._replace(
            gpu_count=count,
            ram_gib=row.ram_gib and row.ram_gib * count,
            on_demand_usd_h=row.on_demand_usd_h and round(row.on_demand_usd_h * count, 2),
            spot_usd_h=row.spot_usd_h and round(row.spot_usd_h * count, 2),
        )
        for row in read_prices(Path(__file__).with_name("reference_prices.csv"))
        for count in (1, 2, 4, 8)
    ]


def _column(cell: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", cell.lower()).strip("_")


def _positions(names: list[str], where: str) -> list[int]:
    """Returns the index of each known column. An absent column gets -1, where `_rows` appends an empty cell."""
    known = _TEXTS + _NUMBERS
    absent = [name for name in known if name not in names and name != "zone"]
    for name in names:
        if name in known and names.count(name) > 1:
            raise InputError(f"{where}: the column {name} appears twice. Keep one.")
        if name and name not in known and (hint := did_you_mean(name, absent)):
            raise InputError(f"{where}: {name:.40} is not a column of a price file.{hint}")
    return [names.index(name) if name in names else -1 for name in known]


def _rows(path: Path) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yields each row's line number and its cells, in the order of `_TEXTS` and `_NUMBERS`."""
    table = read_sheet(path, "the prices", MAX_BYTES, _REQUIRED, _column, comments=True)
    positions = _positions(table.columns, f"{path}:{table.header_line}")
    # Some programs leave out the empty cells at the end of a row, which here is the spot price.
    least_cells, pick = max(positions) + (positions[-1] != max(positions)), itemgetter(*positions)
    for line, cells in table:
        if len(cells) < least_cells:
            raise table.cell_count_error(line, cells)
        yield line, pick([*map(str.strip, cells), "", ""])


def _number(decimal_mark: str | None, column: str, cell: str) -> float | None:
    """Parses a cell. It returns None for an empty cell and for 0, which catalogs write for "none"."""
    value = 0.0 if is_blank(cell) else parse_number(decimal_mark, column, cell)
    if not 0 <= value < math.inf:
        raise ValueError(f"{column} must be a number that is not negative, not {cell!r:.40}")
    if column == "gpu_count" and not (value == int(value) and value <= 1024):
        raise ValueError(f"gpu_count must be a whole number up to 1,024, not {cell!r:.40}")
    if value > _MAX_USD_PER_HOUR and column.endswith("usd_h"):
        raise ValueError(f"{column} is {cell:.40}, which is no price per hour in dollars")
    return value or None
