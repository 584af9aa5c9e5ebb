"""Carries what earlier attempts showed into the next one: their speed, their settings, and their fire drills."""

from collections.abc import Sequence

from orchestrator.runs.records.offers import Candidate, ExecutionConfig
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState


def execution_used(attempt: Attempt) -> ExecutionConfig:
    """Returns the execution config that an attempt's worker reported, or else the planned one."""
    return (
        attempt.heartbeat.execution
        if attempt.heartbeat and attempt.heartbeat.execution
        else attempt.candidate.execution
    )


def measured_hours(spec: RunSpec, attempt: Attempt) -> float | None:
    """Returns how long the whole job would take at this attempt's speed, or None if that is not measured yet."""
    step_s = attempt.measured_step_s
    total_steps = spec.total_steps or (attempt.heartbeat and attempt.heartbeat.total_steps)
    return step_s * total_steps / 3600 if step_s and total_steps else None


def candidates_at_measured_speed(spec: RunSpec, attempts: Sequence[Attempt]) -> Sequence[Candidate]:
    """Returns the planned candidates, with their hours scaled by the latest ratio of measured to planned time.

    An own host may be throttled, shared or of an unknown model, so its ratio is applied to that host alone.
    """
    planned_hours = {candidate.offer.key: candidate.work_hours for candidate in spec.candidates}
    factors: dict[str | None, float] = {}  # The key is an own host's place, or None for all other machines.
    for attempt in attempts:
        offer = attempt.candidate.offer
        if (hours := measured_hours(spec, attempt)) and (planned := planned_hours.get(offer.key)):
            factors[offer.place if offer.capabilities.shared else None] = hours / planned
    return [
        _with_scaled_time(spec, candidate, factor)
        if (factor := factors.get(candidate.offer.place, factors.get(None)))
        else candidate
        for candidate in spec.candidates
    ]


def _with_scaled_time(spec: RunSpec, candidate: Candidate, factor: float) -> Candidate:
    """Returns the candidate with its work taking `factor` times as long.

    Its hourly overhead is adjusted too, because saves at fixed steps cost the same egress however long the steps take.
    """
    every_steps, overhead = spec.recipe.checkpoint.every_steps, candidate.overhead_usd_per_hour
    if isinstance(every_steps, int) and spec.total_steps and candidate.work_hours:
        egress_usd = candidate.transfer_usd(up_gb=candidate.checkpoint_gb * spec.total_steps / every_steps)
        # The plan may have skipped saves for lack of time.
        planned_egress_rate = min(overhead, egress_usd / candidate.work_hours)
        overhead += (
            min(planned_egress_rate * max(1.0, 1 / factor), egress_usd / candidate.work_hours / factor)
            - planned_egress_rate
        )
    return candidate.replace(work_hours=candidate.work_hours * factor, overhead_usd_per_hour=overhead)


def with_previous_numerics(candidate: Candidate, spec: RunSpec, attempts: Sequence[Attempt]) -> Candidate:
    """Returns the candidate with the earlier attempts' precision and micro-batch size, where the machine allows.

    Changing either would change the numerical results.
    """
    previous = next(
        (execution_used(attempt) for attempt in reversed(attempts) if attempt.step > attempt.from_step), None
    )
    if previous is None:
        return candidate
    execution, train = candidate.execution, spec.recipe.train
    if previous.micro_batch_size and train.micro_batch_size is None:
        execution = execution.replace(
            micro_batch_size=min(previous.micro_batch_size, execution.micro_batch_size or 10**9)
        )
    if previous.precision == "fp16" and execution.precision == "bf16" and train.precision is None:
        execution = execution.replace(precision="fp16")
    return candidate if execution == candidate.execution else candidate.replace(execution=execution)


def would_fall_back_to_fp16(candidate: Candidate, spec: RunSpec, attempts: Sequence[Attempt]) -> bool:
    """Returns whether a run that has trained in bf16 would go on in fp16, whose range is too narrow to trust."""
    if candidate.execution.precision != "fp16" or spec.recipe.train.precision:
        return False
    last = next((attempt for attempt in reversed(attempts) if attempt.step > attempt.from_step), None)
    return last is not None and execution_used(last).precision == "bf16"


def numerics_changes(candidate: Candidate, ranks: int, attempts: Sequence[Attempt]) -> list[str]:
    """Describes each change that makes the next attempt's numbers differ from those of an uninterrupted run."""
    last = next((attempt for attempt in reversed(attempts) if attempt.step > attempt.from_step), None)
    if last is None:
        return []
    old, new = execution_used(last), candidate.execution
    pairs: dict[str, tuple[object, ...]] = {
        "GPU": (last.candidate.offer.gpu, candidate.offer.gpu),
        "ranks": (last.ranks * last.candidate.offer.nodes, ranks * candidate.offer.nodes),
        "precision": (old.precision, new.precision),
        "micro-batch": (old.micro_batch_size, new.micro_batch_size),
        "GPUs a sequence": (old.context_parallel, new.context_parallel),
        "MLPs": tuple("tiled" if execution.tiled_mlp else "whole" for execution in (old, new)),
    }
    return [f"{name} {was} to {now}" for name, (was, now) in pairs.items() if was and now and was != now]


def drill_kills_left(spec: RunSpec, state: RunState) -> tuple[int, ...]:
    """Returns the steps of `--preempt-at` that no attempt has reached yet. Each step kills the job only once."""
    attempts = [attempt for attempt in state.attempts if attempt.started_at >= spec.drill_since]
    return tuple(
        step for step in spec.preempt_at if not any(attempt.from_step < step <= attempt.step for attempt in attempts)
    )


def drill_ranks(spec: RunSpec, state: RunState) -> int | None:
    """Returns a fire drill's number of processes for the next attempt. The last number in the list repeats."""
    done = sum(attempt.started_at >= spec.drill_since for attempt in state.attempts)
    return spec.ranks[min(done, len(spec.ranks) - 1)] if spec.ranks else None
