"""Builds the charts of a run's page."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.messages.units import duration, usd
from orchestrator.report.facts import RunFacts
from orchestrator.report.plot import Chart, Plot, Scale, Tick, scale_around, scale_from_zero
from orchestrator.report.series import MAX_POINTS, Column, Series, downsample, without_overlaps
from orchestrator.runs.billing import ledger
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.state import Attempt

COLOURS = 6  # report.css defines this many colours, as the classes c0 to c5.
# Each entry holds the shortest span that uses a unit, the unit's length in seconds, and its name.
_TIME_UNITS = ((4 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds"))

_TITLES = {
    "loss": "Loss",
    "answer_tokens": "Answer length, tokens",
    "cut_off_share": "Share of answers cut off",
    "varied_share": "Share of prompts whose rewards differ",
}


@dataclass(frozen=True)
class _TimeAxis:
    """Measures time since the launch, in a unit that suits the run's length."""

    start_at: float
    unit_s: float
    label: str
    scale: Scale

    @classmethod
    def of(cls, facts: RunFacts) -> "_TimeAxis":
        start_at = facts.status.spec.created_at
        span_s = max(facts.end_at - start_at, 1.0)
        unit_s, unit = next((unit_s, unit) for above_s, unit_s, unit in _TIME_UNITS if span_s >= above_s)
        return cls(start_at, unit_s, f"{unit} since launch", Scale(0, span_s / unit_s, short_number))

    def position(self, at: Column | list[float]) -> Column:
        return np.clip((np.asarray(at, np.float64) - self.start_at) / self.unit_s, 0, self.scale.high)

    def describe(self, position: float) -> str:
        return f"after {duration(position * self.unit_s)}"


def short_number(value: float) -> str:
    """Formats a number briefly for an axis, such as 12k, 3.5M or 1e-4."""
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e6:.4g}M" if abs(value) >= 1e6 else f"{value / 1e3:.4g}k"
    if 0 < abs(value) < 0.01:
        return np.format_float_scientific(value, precision=2, trim="-", exp_digits=1).replace(".e", "e")
    return f"{value:.4g}"


def _step_scale(last_step: float) -> Scale:
    return Scale(0, max(last_step, 1), short_number, integer_ticks=True)


def curves_chart(
    title: str, curves: Sequence[tuple[str, Series, str]], readout: Sequence[tuple[float, str]] = ()
) -> Chart | None:
    """Plots curves against the step. Each curve comes with its style and its legend text, and the last is on top."""
    if not (drawn := [curve for _, curve, _ in curves if curve]):
        return None
    means = np.concatenate([curve.mean for curve in drawn])
    plot = Plot(_step_scale(max(curve.x[-1] for curve in drawn)), scale_around(means, short_number))
    for style, curve, legend_text in curves:
        plot.line(style, curve.x, curve.mean, legend_text)
        plot.dots(style, curve.x[-1:], curve.mean[-1:])
    return plot.finish(title, "step", readout, "Logarithmic scale." * plot.y.log)


def loss_chart(facts: RunFacts) -> Chart | None:
    """Plots the loss, or the reward of a run that has one."""
    if not (metrics := facts.metrics):
        return None
    name = "reward" if "reward" in facts.others else "loss"
    loss = downsample(*facts.others.get("reward", (metrics.step, metrics.loss)))
    evals = downsample(metrics.step, metrics.eval_loss)
    if name == "reward":
        evals = downsample(*facts.others.get("eval_reward", (metrics.step[:0], metrics.loss[:0])))
    if not loss and not evals:
        return None
    plot = Plot(_step_axis(facts), scale_around(np.r_[loss.low, loss.high, evals.mean], short_number))
    preempted_at = np.array(
        [attempt.step for attempt in facts.status.state.attempts if attempt.ended == "preempted"], float
    )
    plot.series("main", loss, "training")
    if len(evals) > MAX_POINTS // 5:
        plot.line("eval", evals.x, evals.mean, "held out")
    else:
        plot.dots("eval", evals.x, evals.mean, "held out")
    plot.vertical_lines(
        "checkpoint", without_overlaps(np.array(facts.checkpoint_steps, float), plot.x.high), 0.035, "checkpoint"
    )
    plot.vertical_lines("lost", without_overlaps(preempted_at, plot.x.high), 1, "preemption")
    cooldown = _mark_cooldown(plot, facts)
    captions = [f"Mean and range of each {loss.samples_per_point:,} steps."] * (loss.samples_per_point > 1)
    captions += ["Logarithmic scale."] * plot.y.log
    return plot.finish(
        name.capitalize(), "step", _step_readout(loss, name + " {:.4f}"), " ".join([*captions, cooldown]).strip()
    )


def _mark_cooldown(plot: Plot, facts: RunFacts) -> str:
    """Draws a line where the cooldown began and wherever it was shortened, and returns a caption with the causes."""
    cooldown = facts.status.cooldown
    steps = [descent.after_step for descent in cooldown.descents if descent.after_step <= plot.x.high]
    plot.vertical_lines("cooldown", without_overlaps(np.array(steps, float), plot.x.high), 1, "cooldown")
    return cooldown.describe()


def timeline_chart(facts: RunFacts) -> Chart | None:
    """Plots the attempts over time, in a lane for each provider and market."""
    attempts, axis = facts.status.state.attempts, _TimeAxis.of(facts)
    lanes = list(dict.fromkeys(_lane_name(attempt.candidate.offer) for attempt in attempts))
    if not lanes:
        return None
    plot, colours = Plot(axis.scale, Scale(len(lanes) - 0.5, -0.5, short_number)), provider_colours(facts)
    for row, lane in enumerate(lanes):
        lane_attempts = [attempt for attempt in attempts if _lane_name(attempt.candidate.offer) == lane]
        start, training, trained, end = axis.position(
            np.array([_phase_times(attempt, facts.end_at) for attempt in lane_attempts])
        ).T
        colour = colours[lane_attempts[0].candidate.offer.provider]
        plot.segments(f"bar faint {colour}", (start, end), (row, row))
        plot.segments(f"bar {colour}", (training, trained), (row, row))
        preempted_at = end[[attempt.ended == "preempted" for attempt in lane_attempts]]
        plot.segments("cut", (preempted_at, preempted_at), (row - 0.38, row + 0.38), "preemption")
    readout = [
        (
            float(at),
            f"{attempt_number(attempt.id)}: {attempt.candidate.offer}, steps {attempt.from_step:,} to {attempt.step:,}",
        )
        for attempt in attempts[-MAX_POINTS:]
        for at in axis.position(np.linspace(attempt.started_at, attempt.ended_at or facts.end_at, 5)[1:-1])
    ]
    chart = plot.finish("Attempts", axis.label, readout)
    legend = [("bar key", "training"), ("bar faint key", "set-up, restore and export"), *chart.legend]
    return replace(chart, y_ticks=[Tick(plot.y.percent(row), lane) for row, lane in enumerate(lanes)], legend=legend)


def provider_colours(facts: RunFacts) -> dict[str, str]:
    providers = dict.fromkeys(attempt.candidate.offer.provider for attempt in facts.status.state.attempts)
    return {provider: f"c{index % COLOURS}" for index, provider in enumerate(providers)}


def spend_chart(facts: RunFacts) -> Chart | None:
    spent, budget = facts.status.spent_usd, facts.status.spec.budget_usd
    if not spent:
        return None
    axis = _TimeAxis.of(facts)
    times = np.linspace(axis.start_at, facts.end_at, MAX_POINTS)
    x, y = axis.position(times), spend_over_time(facts, times)
    plot = Plot(axis.scale, scale_from_zero(max(spent, budget or 0), lambda value: usd(value).removesuffix(".00")))
    plot.area("main", x, 0, y)
    plot.line("main", x, y, "spent")
    if budget:
        plot.line("budget", [0, axis.scale.high], [budget, budget], f"budget, {usd(budget)}")
    return plot.finish(
        "Spend", axis.label, [(at, f"{usd(so_far)} {axis.describe(at)}") for at, so_far in zip(x, y, strict=True)]
    )


def spend_over_time(facts: RunFacts, times: Column) -> Column:
    """Returns the spend up to each time, with each item of the ledger spread evenly over the time in which it arose."""
    spec, state, now = facts.status.spec, facts.status.state, facts.status.at
    items = [(spec.created_at, facts.end_at, ledger.storage_usd(spec, state, now))]
    items += [(attempt.started_at, attempt.ended_at or now, ledger.transfer_usd(attempt)) for attempt in state.attempts]
    items += [
        (machine.billed_from or machine.requested_at, machine.billed_until or now, ledger.machine_usd(machine, now))
        for machine in state.machines
    ]
    total = np.zeros_like(times)
    for start, end, amount in items:
        end = min(end, facts.end_at)
        total += np.interp(times, [min(start, end - 1e-3), end], [0, amount])
    return total


def detail_charts(facts: RunFacts) -> Iterator[Chart]:
    yield from _other_charts(facts)
    if metrics := facts.metrics:
        for title, column, value_format in (
            ("Throughput, tokens a second", metrics.tokens_per_second, "{:,.0f} tokens/s"),
            ("Learning rate", metrics.learning_rate, "{:.3g}"),
        ):
            if series := downsample(metrics.step, column):
                plot = Plot(_step_axis(facts), scale_from_zero(series.high.max(), short_number))
                plot.series("main", series)
                caption = _mark_cooldown(plot, facts) if column is metrics.learning_rate else ""
                yield plot.finish(title, "step", _step_readout(series, value_format), caption)
    if gpus := facts.gpus:
        axis = _TimeAxis.of(facts)
        capacity_gib = max((attempt.candidate.gpu_gib for attempt in facts.status.state.attempts), default=0)
        yield from _gpu_chart("GPU use", axis, gpus.at, gpus.utilization_percent, 100, "{:.0f}%".format)
        yield from _gpu_chart("GPU memory, GiB", axis, gpus.at, gpus.memory_gib, capacity_gib, "{:.3g}".format)


def _other_charts(facts: RunFacts) -> Iterator[Chart]:
    """Yields a chart of each further metric, such as a script's own, with its held-out values if it has some."""
    others, metrics = facts.others, facts.metrics
    if metrics and "reward" in others and not facts.status.spec.recipe.training.objective.has_reward:
        # A script's reward has taken the main chart, and its loss may mean something too.
        steps = metrics.step.astype(np.float64)
        others = {"loss": (steps, metrics.loss), "eval_loss": (steps, metrics.eval_loss), **others}
    for name, columns in others.items():
        is_drawn_elsewhere = name == "reward" or (name.startswith("eval_") and name[5:] in others)
        if is_drawn_elsewhere or not (series := downsample(*columns)):
            continue
        evals = downsample(*others.get(f"eval_{name}", (series.x[:0], series.mean[:0])))
        plot = Plot(_step_axis(facts), scale_around(np.r_[series.low, series.high, evals.mean], short_number))
        plot.series("main", series, "training" * bool(evals))
        if len(series) == 1:
            plot.dots("main", series.x, series.mean)
        plot.dots("eval", evals.x, evals.mean, "held out")
        yield plot.finish(
            _TITLES.get(name, f"{name:.80}"), "step", _step_readout(series, "{:.4g}"), "Logarithmic scale." * plot.y.log
        )


def _gpu_chart(
    title: str, axis: _TimeAxis, at: Column, values: Column, min_top: float, format_value: Callable[[float], str]
) -> Iterator[Chart]:
    """Yields the chart of one GPU measure, if it has samples. The line breaks where there was no machine."""
    gaps = np.flatnonzero(np.diff(at) > max(30.0, axis.scale.high * axis.unit_s / MAX_POINTS)) + 1
    parts = [
        downsample(x, y, max(2, MAX_POINTS * len(x) // len(at)))
        for x, y in zip(np.split(axis.position(at), gaps), np.split(values, gaps), strict=True)
    ]
    if parts := [part for part in parts if part]:
        plot = Plot(axis.scale, scale_from_zero(max(min_top, *(part.high.max() for part in parts)), format_value))
        for part in parts:
            plot.series("main", part)
        points = [
            (x, f"{format_value(y)} {axis.describe(x)}")
            for part in parts
            for x, y in zip(part.x, part.mean, strict=True)
        ]
        yield plot.finish(title, axis.label, points)


def _step_axis(facts: RunFacts) -> Scale:
    """Returns the step axis. A live run's curve grows across the chart, and an ended run's curve fills it."""
    status = facts.status
    reached = [attempt.step for attempt in status.state.attempts] + facts.checkpoint_steps
    reached += [int(facts.metrics.step[-1])] if facts.metrics else []
    last = max(reached, default=0)
    return _step_scale(last if status.state.finished else max(last, min(status.total_steps or 0, 2 * last)))


def _step_readout(series: Series, value_format: str) -> list[tuple[float, str]]:
    return [(x, f"step {x:,.0f}: {value_format.format(y)}") for x, y in zip(series.x, series.mean, strict=True)]


def _lane_name(offer: Offer) -> str:
    return f"{offer.provider} {offer.market}" if offer.capabilities.billed else str(offer)


def _phase_times(attempt: Attempt, end_at: float) -> tuple[float, float, float, float]:
    """Returns when an attempt began, began training, took its last step and ended.

    The worker's times are clamped to the attempt's, since the worker's clock is not the supervisor's.
    """
    start, end, heartbeat = attempt.started_at, attempt.ended_at or end_at, attempt.heartbeat
    training = min(max(heartbeat.training_since, start), end) if heartbeat and heartbeat.training_since else end
    return start, training, min(max(heartbeat.stepped_at or end, training), end) if heartbeat else end, end
