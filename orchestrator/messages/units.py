"""Formats money, times, sizes and long lists for messages."""

import time
from collections.abc import Sequence

HOURS_PER_MONTH = 730


def usd(amount: float) -> str:
    return f"${amount:,.4f}" if 0 < abs(amount) < 0.01 else f"${amount:,.2f}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def size(n_bytes: float) -> str:
    return _scaled(n_bytes, (" TB", " GB", " MB", " kB"), " B")


def count(number: float) -> str:
    """Formats a number of parameters or tokens, such as `7.2B`."""
    return _scaled(number, ("T", "B", "M", "k"), "")


def _scaled(number: float, units: Sequence[str], base_unit: str) -> str:
    scales = zip(units, (1e12, 1e9, 1e6, 1e3), strict=True)
    return next(
        (f"{number / scale:,.1f}{unit}" for unit, scale in scales if number >= scale), f"{number:.0f}{base_unit}"
    )


def utc_time(at: float) -> str:
    """Formats a Unix time as a date and time in UTC."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(at, 2**35)))


def list_some(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """Joins the first `most` items, and says how many more there are."""
    return separator.join([*items[:most], *([f"and {len(items) - most:,} more"] if len(items) > most else [])])


def usd_of_budget(spent_usd: float, budget_usd: float | None) -> str:
    """Formats an amount spent with its budget, such as `$3.00 of $10.00`."""
    return usd(spent_usd) + (f" of {usd(budget_usd)}" if budget_usd else "")
