"""Reduces a series of any length to what a chart can show."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]

MAX_POINTS = 300


@dataclass(frozen=True)
class Series:
    """Each point stands for several consecutive samples. Their extremes are kept, so that no spike is averaged away."""

    x: Column
    mean: Column
    low: Column
    high: Column
    samples_per_point: int

    def __len__(self) -> int:
        return len(self.x)


def downsample(x: NDArray[Any], y: Column, max_points: int = MAX_POINTS) -> Series:
    """Returns at most `max_points` points, for `x` in ascending order. Samples that are not finite are left out."""
    known = np.isfinite(y) & np.isfinite(x)
    x, y = x[known].astype(np.float64), np.clip(y[known], -1e100, 1e100)
    if len(x) <= max_points:
        return Series(x, y, y, y, 1)
    starts = np.linspace(0, len(x), max_points, endpoint=False).astype(np.int64)
    counts = np.diff(starts, append=len(x))
    middles, means = (np.add.reduceat(column, starts) / counts for column in (x, y))
    middles[0], middles[-1] = x[0], x[-1]
    return Series(
        middles, means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts), round(len(x) / max_points)
    )


def without_overlaps(positions: Column, width: float) -> Column:
    """Returns the positions without those that would be drawn on top of an earlier one."""
    _, first = np.unique(np.round(positions / width * MAX_POINTS), return_index=True)
    return positions[first]
