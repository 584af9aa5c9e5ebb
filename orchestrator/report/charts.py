"""A run's charts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.messages.units import duration, usd
from orchestrator.report.facts import RunFacts
from orchestrator.report.plot import Chart, Plot, Scale, Tick, around, from_zero
from orchestrator.report.series import MAX_POINTS, Column, Series, reduced, thinned
from orchestrator.runs.billing import ledger
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.state import Attempt

COLOURS = 6  # Classes c0 to c5 of report.css.
_TIME_UNITS = ((4 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds"))


@dataclass(frozen=True)
class _Clock:
    """Time since the launch, in a unit that suits the run."""

    start_at: float
    unit_s: float
    label: str
    scale: Scale

    @classmethod
    def of(cls, facts: RunFacts) -> "_Clock":
        start_at = facts.status.spec.created_at
        span_s = max(facts.end_at - start_at, 1.0)
        unit_s, unit = next((unit_s, unit) for above_s, unit_s, unit in _TIME_UNITS if span_s >= above_s)
        return cls(start_at, unit_s, f"{unit} since launch", Scale(0, span_s / unit_s, short))

    def place(self, at: Column | list[float]) -> Column:
        return np.clip((np.asarray(at, np.float64) - self.start_at) / self.unit_s, 0, self.scale.high)

    def say(self, place: float) -> str:
        return f"after {duration(place * self.unit_s)}"


def short(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e6:.4g}M" if abs(value) >= 1e6 else f"{value / 1e3:.4g}k"
    if 0 < abs(value) < 0.01:
        return np.format_float_scientific(value, precision=2, trim="-", exp_digits=1).replace(".e", "e")
    return f"{value:.4g}"


def _step_scale(last_step: float) -> Scale:
    return Scale(0, max(last_step, 1), short, whole=True)


def curves_chart(
    title: str, curves: Sequence[tuple[str, Series, str]], readout: Sequence[tuple[float, str]] = ()
) -> Chart | None:
    """Curves by step, each with its style and its meaning. The last is on top."""
    if not (drawn := [curve for _, curve, _ in curves if curve]):
        return None
    means = np.concatenate([curve.mean for curve in drawn])
    plot = Plot(_step_scale(max(curve.x[-1] for curve in drawn)), around(means, short))
    for style, curve, meaning in curves:
        plot.line(style, curve.x, curve.mean, meaning)
        plot.dots(style, curve.x[-1:], curve.mean[-1:])
    return plot.finish(title, "step", readout, "Logarithmic scale." * plot.y.log)


def loss_chart(facts: RunFacts) -> Chart | None:
    if not facts.metrics:
        return None
    loss, evals = (reduced(facts.metrics.step, column) for column in (facts.metrics.loss, facts.metrics.eval_loss))
    if not loss and not evals:
        return None
    plot = Plot(_steps(facts), around(np.r_[loss.low, loss.high, evals.mean], short))
    lost = np.array([attempt.step for attempt in facts.status.state.attempts if attempt.ended == "preempted"], float)
    plot.series("main", loss, "training")
    if len(evals) > MAX_POINTS // 5:
        plot.line("eval", evals.x, evals.mean, "held out")
    else:
        plot.dots("eval", evals.x, evals.mean, "held out")
    plot.rules("checkpoint", thinned(np.array(facts.checkpoint_steps, float), plot.x.high), 0.035, "checkpoint")
    plot.rules("lost", thinned(lost, plot.x.high), 1, "preemption")
    captions = [f"Mean and range of each {loss.samples_per_point:,} steps."] * (loss.samples_per_point > 1)
    captions += ["Logarithmic scale."] * plot.y.log
    return plot.finish("Loss", "step", _by_step(loss, "loss {:.4f}"), " ".join(captions))


def timeline_chart(facts: RunFacts) -> Chart | None:
    """A lane for each provider and market."""
    attempts, clock = facts.status.state.attempts, _Clock.of(facts)
    lanes = list(dict.fromkeys(_lane(attempt.candidate.offer) for attempt in attempts))
    if not lanes:
        return None
    plot, colours = Plot(clock.scale, Scale(len(lanes) - 0.5, -0.5, short)), provider_colours(facts)
    for row, lane in enumerate(lanes):
        mine = [attempt for attempt in attempts if _lane(attempt.candidate.offer) == lane]
        start, training, trained, end = clock.place(np.array([_phases(attempt, facts.end_at) for attempt in mine])).T
        colour = colours[mine[0].candidate.offer.provider]
        plot.segments(f"bar faint {colour}", (start, end), (row, row))
        plot.segments(f"bar {colour}", (training, trained), (row, row))
        lost = end[[attempt.ended == "preempted" for attempt in mine]]
        plot.segments("cut", (lost, lost), (row - 0.38, row + 0.38), "preemption")
    readout = [
        (float(at), f"{attempt_number(a.id)}: {a.candidate.offer}, steps {a.from_step:,} to {a.step:,}")
        for a in attempts[-MAX_POINTS:]
        for at in clock.place(np.linspace(a.started_at, a.ended_at or facts.end_at, 5)[1:-1])
    ]
    chart = plot.finish("Attempts", clock.label, readout)
    legend = [("bar key", "training"), ("bar faint key", "set-up, restore and export"), *chart.legend]
    return replace(chart, y_ticks=[Tick(plot.y.percent(row), lane) for row, lane in enumerate(lanes)], legend=legend)


def provider_colours(facts: RunFacts) -> dict[str, str]:
    providers = dict.fromkeys(attempt.candidate.offer.provider for attempt in facts.status.state.attempts)
    return {provider: f"c{index % COLOURS}" for index, provider in enumerate(providers)}


def spend_chart(facts: RunFacts) -> Chart | None:
    spent, budget = facts.status.spent_usd, facts.status.spec.budget_usd
    if not spent:
        return None
    clock = _Clock.of(facts)
    times = np.linspace(clock.start_at, facts.end_at, MAX_POINTS)
    x, y = clock.place(times), spend_over_time(facts, times)
    plot = Plot(clock.scale, from_zero(max(spent, budget or 0), lambda value: usd(value).removesuffix(".00")))
    plot.area("main", x, 0, y)
    plot.line("main", x, y, "spent")
    if budget:
        plot.line("budget", [0, clock.scale.high], [budget, budget], f"budget, {usd(budget)}")
    return plot.finish(
        "Spend", clock.label, [(at, f"{usd(so_far)} {clock.say(at)}") for at, so_far in zip(x, y, strict=True)]
    )


def spend_over_time(facts: RunFacts, times: Column) -> Column:
    """Each item of the ledger, spread evenly over the time in which it arose."""
    spec, state, now = facts.status.spec, facts.status.state, facts.status.at
    items = [(spec.created_at, facts.end_at, ledger.storage_usd(spec, state, now))]
    items += [(a.started_at, a.ended_at or now, ledger.transfer_usd(a)) for a in state.attempts]
    items += [
        (m.billed_from or m.requested_at, m.billed_until or now, ledger.machine_usd(m, now)) for m in state.machines
    ]
    total = np.zeros_like(times)
    for start, end, amount in items:
        end = min(end, facts.end_at)
        total += np.interp(times, [min(start, end - 1e-3), end], [0, amount])
    return total


def detail_charts(facts: RunFacts) -> Iterator[Chart]:
    if metrics := facts.metrics:
        for title, column, unit in (
            ("Throughput, tokens a second", metrics.tokens_per_second, "{:,.0f} tokens/s"),
            ("Learning rate", metrics.learning_rate, "{:.3g}"),
        ):
            if series := reduced(metrics.step, column):
                plot = Plot(_steps(facts), from_zero(series.high.max(), short))
                plot.series("main", series)
                yield plot.finish(title, "step", _by_step(series, unit))
    if gpus := facts.gpus:
        clock, capacity = _Clock.of(facts), max((a.candidate.gpu_gib for a in facts.status.state.attempts), default=0)
        yield from _gpu_chart("GPU use", clock, gpus.at, gpus.utilization_percent, 100, "{:.0f}%".format)
        yield from _gpu_chart("GPU memory, GiB", clock, gpus.at, gpus.memory_gib, capacity, "{:.3g}".format)


def _gpu_chart(
    title: str, clock: _Clock, at: Column, values: Column, most: float, write: Callable[[float], str]
) -> Iterator[Chart]:
    """The line breaks where there was no machine."""
    stretches = np.flatnonzero(np.diff(at) > max(30.0, clock.scale.high * clock.unit_s / MAX_POINTS)) + 1
    parts = [
        reduced(x, y, max(2, MAX_POINTS * len(x) // len(at)))
        for x, y in zip(np.split(clock.place(at), stretches), np.split(values, stretches), strict=True)
    ]
    if parts := [part for part in parts if part]:
        plot = Plot(clock.scale, from_zero(max(most, *(part.high.max() for part in parts)), write))
        for part in parts:
            plot.series("main", part)
        points = [(x, f"{write(y)} {clock.say(x)}") for part in parts for x, y in zip(part.x, part.mean, strict=True)]
        yield plot.finish(title, clock.label, points)


def _steps(facts: RunFacts) -> Scale:
    """A live run's curve grows across the chart. One that has ended fills it."""
    status = facts.status
    reached = [attempt.step for attempt in status.state.attempts] + facts.checkpoint_steps
    reached += [int(facts.metrics.step[-1])] if facts.metrics else []
    last = max(reached, default=0)
    return _step_scale(last if status.state.finished else max(last, min(status.total_steps or 0, 2 * last)))


def _by_step(series: Series, unit: str) -> list[tuple[float, str]]:
    return [(x, f"step {x:,.0f}: {unit.format(y)}") for x, y in zip(series.x, series.mean, strict=True)]


def _lane(offer: Offer) -> str:
    return f"{offer.provider} {offer.market}" if offer.capabilities.billed else str(offer)


def _phases(attempt: Attempt, end_at: float) -> tuple[float, float, float, float]:
    """When it began, began training, took its last step and ended. The worker's clock is not the supervisor's."""
    start, end, heartbeat = attempt.started_at, attempt.ended_at or end_at, attempt.heartbeat
    training = min(max(heartbeat.training_since, start), end) if heartbeat and heartbeat.training_since else end
    return start, training, min(max(heartbeat.stepped_at or end, training), end) if heartbeat else end, end
