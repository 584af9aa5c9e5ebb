"""Draws charts that stay sharp and legible at any width.

matplotlib scales and draws the data, as an SVG that stretches. Labels are set as HTML beside it, and colours by the
style sheet, so one drawing serves a phone and a monitor, in light and in dark.
"""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from orchestrator.report.series import Series

_RC_PARAMS: Any = {"path.simplify": False, "path.snap": False}
_LOG_ABOVE_RATIO = 8


class Tick(NamedTuple):
    """Places a label at a percentage of an axis's length."""

    percent: float
    label: str


@dataclass(frozen=True)
class Chart:
    """Holds what chart.html needs to show one chart."""

    title: str
    svg: Markup
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    legend: list[tuple[str, str]]  # Each entry is a style and its legend text.
    readout: list[Tick]  # The page shows each label while the pointer is near its position.
    caption: str = ""


@dataclass(frozen=True)
class Scale:
    """Describes one axis: its range, and how its labels are formatted."""

    low: float
    high: float
    format_value: Callable[[float], str]
    log: bool = False
    integer_ticks: bool = False  # Ticks fall only on whole numbers.

    def percent(self, value: float) -> float:
        low, high, at = np.log([self.low, self.high, value]) if self.log else (self.low, self.high, value)
        return round(float((at - low) / (high - low) * 100), 2)

    def ticks(self) -> list[Tick]:
        locator: ticker.Locator = ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=self.integer_ticks)
        if self.log:
            ratio = self.high / self.low
            locator = ticker.LogLocator(subs=(1, 2, 5) if ratio < 50 else (1, 3) if ratio < 500 else (1,), numticks=8)
        values = locator.tick_values(self.low, self.high)
        return [
            Tick(self.percent(value), self.format_value(value)) for value in values if self.low <= value <= self.high
        ]


def scale_from_zero(high: float, format_value: Callable[[float], str]) -> Scale:
    return Scale(0, high * 1.08 if high > 0 else 1, format_value)


def scale_around(values: ArrayLike, format_value: Callable[[float], str]) -> Scale:
    """Returns a scale that fits the values. It is logarithmic where a curve's start would flatten the rest of it."""
    low, high = float(np.min(values)), float(np.max(values))
    if low > 0 and high / low > _LOG_ABOVE_RATIO:
        margin = (high / low) ** 0.07
        return Scale(low / margin, high * margin, format_value, log=True)
    margin = max((high - low) * 0.08, abs(high) * 1e-3) or 1
    return Scale(low - margin, high + margin, format_value)


class Plot:
    """Draws one chart. Each method takes a `style`, which names classes in report.css."""

    def __init__(self, x: Scale, y: Scale) -> None:
        self.x, self.y = x, y
        self._figure = Figure(figsize=(10, 4))
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set(xscale="log" if x.log else "linear", yscale="log" if y.log else "linear")
        self._axes.set(xlim=(x.low, x.high), ylim=(y.low, y.high))
        self._axes.set_axis_off()
        self._legend: dict[str, str] = {}

    def line(self, style: str, x: ArrayLike, y: ArrayLike, legend_text: str = "", **options: Any) -> None:
        if np.size(x):
            with matplotlib.rc_context(_RC_PARAMS):
                self._axes.plot(x, y, gid=f"style {style}", clip_on=False, scalex=False, scaley=False, **options)
            self._legend |= {style: legend_text} if legend_text else {}

    def segments(
        self, style: str, x: Sequence[ArrayLike], y: Sequence[ArrayLike], legend_text: str = "", **options: Any
    ) -> None:
        """Draws a line from (x[0], y[0]) to (x[1], y[1]) for each element of those arrays."""
        x0, x1, y0, y1 = np.broadcast_arrays(*map(np.atleast_1d, (*x, *y)))
        gap = np.full(x0.shape, np.nan)
        self.line(
            style,
            np.column_stack([x0, x1, gap]).ravel(),
            np.column_stack([y0, y1, gap]).ravel(),
            legend_text,
            **options,
        )

    def dots(self, style: str, x: ArrayLike, y: ArrayLike, legend_text: str = "") -> None:
        """Draws dots as very short lines with round ends, which stay round when the drawing is stretched."""
        length = np.multiply(x, 1e-4) if self.x.log else (self.x.high - self.x.low) * 1e-5
        self.segments(f"dot {style}", (x, np.add(x, length)), (y, y), legend_text)

    def vertical_lines(self, style: str, x: ArrayLike, height: float, legend_text: str = "") -> None:
        """Draws vertical lines from the bottom up to the share `height` of the chart."""
        self.segments(style, (x, x), (0, height), legend_text, transform=self._axes.get_xaxis_transform())

    def area(self, style: str, x: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        x, low, high = np.broadcast_arrays(x, low, high)
        self.line(f"area {style}", np.r_[x, x[::-1]], np.r_[high, low[::-1]])

    def series(self, style: str, series: Series, legend_text: str = "") -> None:
        if series.samples_per_point > 1:
            self.area(style, series.x, series.low, series.high)
        (self.dots if len(series) == 1 else self.line)(style, series.x, series.mean, legend_text)

    def finish(self, title: str, x_label: str, readout: Sequence[tuple[float, str]] = (), caption: str = "") -> Chart:
        drawing = io.StringIO()
        with matplotlib.rc_context(_RC_PARAMS):
            self._figure.patch.set_visible(False)
            self._figure.savefig(drawing, format="svg", metadata={"Date": None})
        points = [Tick(self.x.percent(x), text) for x, text in readout]
        legend = list(self._legend.items())
        return Chart(
            title, _inline_svg(drawing.getvalue()), x_label, self.x.ticks(), self.y.ticks(), legend, points, caption
        )


def _inline_svg(svg: str) -> Markup:
    """Returns the SVG without ids, styles or a fixed size, so that one page can hold several."""
    body = svg[svg.index('<g id="figure_1">') :].replace('id="style ', 'class="')
    body = re.sub(r' (id|style)="[^"]*"', "", body)
    body = re.sub(r"\s+", " ", re.sub(r"(\.\d{3})\d+", r"\1", body))
    return Markup(f'<svg viewBox="0 0 720 288" preserveAspectRatio="none" aria-hidden="true">{body}')
