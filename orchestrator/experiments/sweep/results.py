"""Reads a sweep's trials from the store, and compares them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from orchestrator.experiments.sweep.records import Charge, Sweep, Trial
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.layout import SweepKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.status import read_status
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel

Curve = Mapping[int, float]  # A curve maps steps to evaluation losses.

_MIN_PEERS = 2  # A trial is stopped early only if this many others have a loss at the same step.
_LOSING_MARGIN = 0.05  # Its loss must also be worse than their best by this share.


@dataclass(frozen=True)
class TrialResult:
    run: str
    values: dict[str, str]
    state: str  # This is a run's state, or one of stopped_early, not_started and deleted.
    step: int = 0
    spent_usd: float = 0.0
    preemptions: int = 0
    message: str = ""
    curve: Curve = field(default_factory=dict)

    @property
    def eval_loss(self) -> float | None:
        return self.curve[max(self.curve)] if self.curve else None

    @property
    def can_win(self) -> bool:
        return self.state == "succeeded" and self.eval_loss is not None

    def to_json(self) -> dict[str, Any]:
        keys = ("run", "values", "state", "eval_loss", "step", "spent_usd", "preemptions", "message")
        return {key: getattr(self, key) for key in keys}


def load_sweep(store: Store, name: str) -> Sweep | None:
    """Returns the sweep's record, or None. `name` is the `group` in the specs of its trials and its promoted run."""
    try:
        return codec.read_optional(store, SweepKeys(name).record, Sweep)
    except codec.DamagedRecord as error:
        advice = "`orch sweep --cancel` still stops its trials, which stay as runs. Start a new sweep with --name."
        raise codec.DamagedRecord(f"{error} {advice}") from error


def load_trials(store: Store, name: str) -> list[TrialResult]:
    """Returns the sweep's trials, or none if there is no such sweep.

    Those that ran to their end come first, ordered by evaluation loss.
    """
    sweep = load_sweep(store, name)
    results = in_parallel(lambda trial: read_trial(store, name, trial), sweep.trials if sweep else ())
    return sorted(
        results, key=lambda result: (not result.can_win, math.inf if result.eval_loss is None else result.eval_loss)
    )


def unfinished_specs(store: Store) -> list[RunSpec]:
    """Returns the planned specs of all sweeps' unfinished trials, whose data and uploads must not be deleted."""
    specs = []
    for name in store.folders(layout.SWEEPS):
        sweep, keys = load_sweep(store, name), SweepKeys(name)
        done = {entry.key for entry in store.list(keys.charges)}
        runs = [trial.run for trial in sweep.trials if keys.charged(trial.run) not in done] if sweep else []
        specs += [codec.read(store, keys.planned(run), RunSpec) for run in runs]
    return specs


def winner(ranked: Sequence[TrialResult]) -> TrialResult | None:
    return ranked[0] if ranked and ranked[0].can_win else None


def read_trial(store: Store, sweep: str, trial: Trial) -> TrialResult:
    spec = find_spec(store, trial.run)
    if spec is None or spec.group != sweep:
        charge = codec.read_optional(store, SweepKeys(sweep).charged(trial.run), Charge)
        state = "deleted" if charge else "not_started"
        return TrialResult(trial.run, trial.values, state, spent_usd=charge.usd if charge else 0.0)
    status = read_status(store, trial.run)
    return TrialResult(
        run=trial.run,
        values=trial.values,
        state="stopped_early" if trial.stopped_early and status.state.state == "cancelled" else status.state.state,
        step=status.state.step,
        spent_usd=status.spent_usd,
        preemptions=sum(attempt.ended == "preempted" for attempt in status.state.attempts),
        message=status.state.message,
        curve=read_curve(store, trial.run),
    )


def read_curve(store: Store, run: str) -> Curve:
    metrics = read_metrics(store, run)
    pairs = zip(metrics.step.tolist(), metrics.eval_loss.tolist(), strict=True)
    return {step: loss for step, loss in pairs if not math.isnan(loss)}


def sweep_json(sweep: Sweep, ranked: Sequence[TrialResult]) -> dict[str, Any]:
    best = winner(ranked)
    return {
        "sweep": sweep.name,
        "best": best.run if best else None,
        "spent_usd": sum(trial.spent_usd for trial in ranked),
        "budget_usd": sweep.budget_usd,
        "trials": [trial.to_json() for trial in ranked],
        "recipe": None,
        "promoted": None,
    }


def is_losing(curve: Curve, peers: Sequence[Curve]) -> bool:
    """Returns whether a trial's latest loss is worse than its peers' median at that step, and far from their best."""
    if not curve:
        return False
    step = max(curve)
    others = [peer[step] for peer in peers if step in peer]
    if len(others) < _MIN_PEERS:
        return False
    return curve[step] > max(median(others), min(others) + _LOSING_MARGIN * abs(min(others)))
