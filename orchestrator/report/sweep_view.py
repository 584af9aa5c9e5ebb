"""Prepares the texts, figures and charts of a sweep's page."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.experiments.sweep.records import Sweep
from orchestrator.experiments.sweep.results import TrialResult, load_trials, winner
from orchestrator.messages.units import usd, utc_time
from orchestrator.recipe.training import Objective
from orchestrator.report.charts import COLOURS, curves_chart, short_number
from orchestrator.report.plot import Chart, Plot, Scale, scale_around
from orchestrator.report.run_view import Tile, describe_recipe, shareable_recipe
from orchestrator.report.series import downsample
from orchestrator.runs import lease
from orchestrator.runs.records.layout import SweepKeys
from orchestrator.storage.base import Store

_LIVE_STATES = ("pending", "running", "recovering")


def sweep_view(store: Store, sweep: Sweep) -> dict[str, Any]:
    """Returns the variables of sweep.html."""
    now, trials = store.now(), load_trials(store, sweep.name)
    objective = sweep.recipe.training.objective
    # The trials are ranked already, so their losses can now become the figures that the objective shows.
    trials = [
        replace(trial, curve={step: objective.held_out_value(loss) for step, loss in trial.curve.items()})
        for trial in trials
    ]
    best, keys = winner(trials), list(dict.fromkeys(key for trial in trials for key in trial.values))
    live = lease.holder(store, SweepKeys(sweep.name).lease, now) or any(trial.state in _LIVE_STATES for trial in trials)
    unfinished = any(trial.state in ("not_started", "cancelled", "over_budget") for trial in trials)
    return {
        "kind": "sweep",
        "name": sweep.name,
        "state": "running" if live else "stopped" if unfinished else "succeeded" if best else "failed",
        "live": bool(live),
        "about": [f"a sweep of {len(trials):,} trials", *describe_recipe(sweep.recipe)],
        "written": utc_time(now),
        "alerts": [f"{trial.run}: {trial.message}" for trial in trials if trial.state == "failed"][:3],
        "tiles": list(_tiles(sweep, trials)),
        "curves": _curves_chart(sweep, trials),
        "effects": [chart for key in keys if (chart := _effect_chart(key, trials, objective))],
        "trials": [(trial, _label(sweep, trial), _colour(rank)) for rank, trial in enumerate(trials)],
        "best": best,
        "figure": objective.held_out_name,
        "recipe": shareable_recipe(sweep.recipe),
        "recipes": [sweep.recipe],
    }


def _label(sweep: Sweep, trial: TrialResult) -> str:
    return trial.run.removeprefix(f"{sweep.name}-")


def _colour(rank: int) -> str:
    return f"c{rank}" if rank < COLOURS else "other"


def _tiles(sweep: Sweep, trials: Sequence[TrialResult]) -> Iterator[Tile]:
    ended = sum(trial.state not in (*_LIVE_STATES, "not_started") for trial in trials)
    yield Tile("Trials ended", f"{ended:,}", f"of {len(trials):,}", ended / len(trials) if trials else None)
    if best := winner(trials):
        yield Tile(
            f"Best held-out {sweep.recipe.training.objective.held_out_name}",
            f"{best.eval_loss:.4g}",
            _label(sweep, best),
        )
    spent, budget = sum(trial.spent_usd for trial in trials), sweep.budget_usd
    yield Tile("Spent", usd(spent), f"of {usd(budget)}" if budget else "", spent / budget if budget else None)
    yield Tile("Stopped early", f"{sum(trial.state == 'stopped_early' for trial in trials):,}")
    yield Tile("Preemptions", f"{sum(trial.preemptions for trial in trials):,}")


def _curves_chart(sweep: Sweep, trials: Sequence[TrialResult]) -> Chart | None:
    tables = (np.array(sorted(trial.curve.items()), float).reshape(-1, 2) for trial in trials)
    curves = [downsample(table[:, 0], table[:, 1], max_points=100) for table in tables]
    if not curves:
        return None
    readout = [
        (x, f"step {x:,.0f}: {_label(sweep, trials[0])} {y:.4f}")
        for x, y in zip(curves[0].x, curves[0].mean, strict=True)
    ]
    best_last = [(_colour(rank), curve, "") for rank, curve in enumerate(curves)][::-1]
    return curves_chart(f"Held-out {sweep.recipe.training.objective.held_out_name} of each trial", best_last, readout)


def _effect_chart(key: str, trials: Sequence[TrialResult], objective: Objective) -> Chart | None:
    """Plots each trial's last held-out figure against one of its settings."""
    known = [
        (rank, trial.values[key], loss)
        for rank, trial in enumerate(trials)
        if key in trial.values and (loss := trial.eval_loss) is not None and np.isfinite(loss)
    ]
    choices = sorted({value for _, value, _ in known})
    if len(choices) < 2:
        return None
    try:
        positions = {choice: float(choice) for choice in choices}
        x = scale_around(np.asarray_chkfinite(list(positions.values())), short_number)
    except ValueError:
        positions = {choice: float(index) for index, choice in enumerate(choices)}
        x = Scale(-0.5, len(choices) - 0.5, lambda position: f"{choices[round(position)]:.12}", integer_ticks=True)
    plot = Plot(x, scale_around(np.array([loss for _, _, loss in known]), short_number))
    for rank, value, loss in reversed(known):
        plot.dots(_colour(rank), positions[value], loss)
    better = max if objective.has_reward else min
    best = {value: better(loss for _, other, loss in known if other == value) for value in choices}
    readout = [(positions[value], f"{value}: at best {loss:.4f}") for value, loss in best.items()]
    return plot.finish(
        f"By {key}", key.rpartition(".")[2], readout, f"Each trial's last held-out {objective.held_out_name}."
    )
