"""Runs a bench's trials one after another, and measures their speed.

Each trial is a run of its own, which is cancelled as soon as it has been measured for long enough.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orchestrator.experiments.bench.prepare import Bench, BenchTrial
from orchestrator.experiments.bench.results import BenchResult, with_scaling
from orchestrator.experiments.group_runner import GroupRunner
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import Notice
from orchestrator.planning import planner
from orchestrator.planning.history.measurements import Measurement, machine_kind, save_measurement
from orchestrator.providers.base import Provider
from orchestrator.providers.registry import with_provider
from orchestrator.recipe.load import override
from orchestrator.runs.records.messages import STEPS_TO_MEASURE, WARM_UP_STEPS
from orchestrator.runs.records.state import Attempt
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.streams.metrics import Metrics, read_gpu_samples, read_metrics
from orchestrator.storage.base import StoreError
from orchestrator.supervisor.control import request_cancel, supervise


class Speed(NamedTuple):
    tokens_per_second: float
    step_s: float | None


class Stopwatch:
    """Tells when a trial has been measured for long enough.

    It uses the worker's clock, and restarts with each attempt.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._warm_at: dict[str, float] = {}

    def has_measured_enough(self, attempt: Attempt | None) -> bool:
        """Returns whether the attempt has run for the required time after its warm-up, and for enough steps."""
        if attempt is None or attempt.heartbeat is None or not attempt.heartbeat.tokens_per_second:
            return False
        steps = attempt.step - attempt.from_step  # A command may report speeds and no steps.
        if 0 < steps < WARM_UP_STEPS:
            return False
        warm_at = self._warm_at.setdefault(attempt.id, attempt.heartbeat.at)
        return attempt.heartbeat.at - warm_at >= self._seconds and not 0 < steps < STEPS_TO_MEASURE


def steady_speed(metrics: Metrics, attempt: Attempt) -> Speed | None:
    """Returns the attempt's speed over the steps after its warm-up, or else the last speed that it reported."""
    steady = (metrics.step > attempt.from_step + WARM_UP_STEPS) & (metrics.step <= attempt.step)
    steady &= np.isfinite(metrics.tokens_per_second) & (metrics.tokens_per_second > 0)
    speeds, step_s = metrics.tokens_per_second[steady], metrics.step_s[steady]
    if len(speeds) and np.isfinite(step_s).all():
        return Speed(float(np.average(speeds, weights=step_s)), float(step_s.mean()))
    if len(speeds):
        return Speed(float(np.median(speeds)), None)
    heartbeat = attempt.heartbeat
    if heartbeat and (heartbeat.tokens_per_second or 0) > 0:
        return Speed(heartbeat.tokens_per_second or 0.0, heartbeat.step_s)
    return None


Observer = Callable[[BenchTrial, Status, Sequence[Notice]], None]

_NO_SPEED_MESSAGE = 'It reported no speed. Have it append lines like {"tokens_per_second": 1234} to $ORCH_METRICS_FILE.'


def run_bench(bench: Bench, *, provider: Provider | None = None, observer: Observer | None = None) -> list[BenchResult]:
    """Runs the trials, and returns their results once every machine is gone.

    The result of a trial that fails has a `problem`, and the other trials go on.
    """
    runner = _BenchRunner(bench, provider, observer)
    try:
        if errors := runner.run():
            raise OrchError("\n".join(errors))
    except KeyboardInterrupt:  # Unlike a real run, a trial is not worth leaving running.
        runner.abandon()
        raise
    results = [
        _read_result(bench, trial, trial.launch_plan)
        if trial.launch_plan and trial.launch_plan.spec.name in runner.statuses
        else BenchResult(trial.gpu, trial.count, problem=trial.problem or "The bench's budget is spent.")
        for trial in bench.trials
    ]
    # The whole job is projected only after all trials, since a command's hours are scaled against its first GPU, which
    # may have been measured last.
    return with_scaling([_with_job_estimate(result, bench) for result in results])


class _BenchRunner(GroupRunner):
    def __init__(self, bench: Bench, provider: Provider | None, observer: Observer | None) -> None:
        super().__init__(bench.base.store, bench.budget_usd, 1, provider)
        self.waiting = [trial.launch_plan for trial in bench.trials if trial.launch_plan]
        self._trials = {trial.launch_plan.spec.name: trial for trial in bench.trials if trial.launch_plan}
        self._stopwatch, self._observer = Stopwatch(bench.request.seconds), observer
        self._stopping: set[str] = set()

    def on_status(self, status: Status, notices: Sequence[Notice]) -> None:
        run = status.state.run
        if run not in self._stopping and self._stopwatch.has_measured_enough(status.state.active):
            with suppress(StoreError):  # The supervisor's next poll tries again.
                request_cancel(self.store, run, save=False)
                self._stopping.add(run)
        if self._observer:
            self._observer(self._trials[run], status, () if run in self._stopping else notices)

    def abandon(self) -> None:
        """Cancels the running trial, and waits until every machine is gone."""
        self._observer = None
        for run in self.threads:
            request_cancel(self.store, run, save=False)
        wait([thread.future for thread in self.threads.values()])
        for run in self.statuses:
            supervise(self.store, run, provider=self._provider)  # This releases a machine that the trial kept.


def _read_result(bench: Bench, trial: BenchTrial, launch_plan: LaunchPlan) -> BenchResult:
    """Reads a finished trial's result from the store. A speed measured on a GPU is saved for later plans."""
    store, spec = launch_plan.store, launch_plan.spec
    status, metrics = read_status(store, spec.name), read_metrics(store, spec.name)
    state = status.state
    result = BenchResult(trial.gpu, trial.count, spec.name, spent_usd=status.spent_usd)
    attempt = next(
        (attempt for attempt in reversed(state.attempts) if attempt.heartbeat and attempt.heartbeat.tokens_per_second),
        None,
    )
    speed = steady_speed(metrics, attempt) if attempt and state.state != "failed" else None
    if attempt is None or attempt.heartbeat is None or speed is None:
        return replace(result, problem=_NO_SPEED_MESSAGE if state.state == "succeeded" else state.message)
    warm_times = metrics.at[metrics.step == attempt.from_step + WARM_UP_STEPS]
    result = replace(
        result,
        gpu=attempt.candidate.offer.gpu,
        offer=attempt.candidate.offer,
        tokens_per_second=speed.tokens_per_second,
        samples=read_gpu_samples(store, spec.name),
        warm_at=float(warm_times[0])
        if len(warm_times)
        else attempt.heartbeat.training_since or attempt.heartbeat.started_at,
    )
    if not attempt.candidate.offer.gpu:
        steps = bench.request.recipe.train.fixed_steps if spec.total_steps else attempt.heartbeat.total_steps
        steps = steps or spec.total_steps
        return replace(result, job_hours=steps * speed.step_s / 3600 if steps and speed.step_s else None)
    measurement = Measurement(
        offer=attempt.candidate.offer, run=spec.name, execution=attempt.heartbeat.execution, **speed._asdict()
    )
    save_measurement(store, spec.recipe, measurement)
    return result


def _with_job_estimate(result: BenchResult, bench: Bench) -> BenchResult:
    """Returns the result with the whole job's time and cost on its kind of machine, as `orch plan` would show them."""
    request, base, offer = bench.request, bench.base, result.offer
    if offer is None or not offer.gpu:
        return result
    recipe = with_provider(request.recipe, request.options.provider)
    # A command's `compute.hours` refer to the first of its GPUs, so that GPU stays first in the list.
    gpus = [*(recipe.compute.gpus or base.spec.recipe.compute.gpus)[:1], f"{offer.gpu}:{offer.gpu_count}"]
    with suppress(OrchError):  # A command may have no `compute.hours`.
        changed = override(recipe.without_limits(), [f"compute.gpus={','.join(gpus)}"])
        plan = planner.plan(
            changed,
            prices=request.options.prices,
            to_rent=True,
            store=base.store,
            data=base.spec.data,
            setup=base.spec.setup,
        )
        if best := next(
            (candidate for candidate in plan.options if machine_kind(candidate.offer) == machine_kind(offer)), None
        ):
            return replace(result, job_offer=best.offer, job_hours=best.hours(), job_usd=best.total_usd())
    return result
