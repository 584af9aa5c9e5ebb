"""Carry what earlier attempts showed into the next: their speed, their settings, their drills."""

from collections.abc import Sequence

from orchestrator.runs.records.offers import Candidate, ExecutionConfig
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState


def execution_used(attempt: Attempt) -> ExecutionConfig:
    return (
        attempt.heartbeat.execution
        if attempt.heartbeat and attempt.heartbeat.execution
        else attempt.candidate.execution
    )


def measured_hours(spec: RunSpec, attempt: Attempt) -> float | None:
    """How long the whole job would take at this attempt's speed."""
    step_s, total_steps = (
        attempt.measured_step_s,
        spec.total_steps or (attempt.heartbeat and attempt.heartbeat.total_steps),
    )
    return step_s * total_steps / 3600 if step_s and total_steps else None


def corrected(spec: RunSpec, attempts: Sequence[Attempt]) -> Sequence[Candidate]:
    """The planned options, with the last measured error of the estimate applied to all.

    An own host may be throttled, shared or of an unknown model, so its error is applied to that host alone.
    """
    planned_hours, factors = (
        {candidate.offer.key: candidate.work_hours for candidate in spec.candidates},
        dict[str | None, float](),
    )
    for attempt in attempts:
        offer = attempt.candidate.offer
        if (hours := measured_hours(spec, attempt)) and (planned := planned_hours.get(offer.key)):
            factors[offer.place if offer.capabilities.shared else None] = hours / planned
    return [
        _stretched(spec, candidate, factor)
        if (factor := factors.get(candidate.offer.place, factors.get(None)))
        else candidate
        for candidate in spec.candidates
    ]


def _stretched(spec: RunSpec, candidate: Candidate, factor: float) -> Candidate:
    """Saves that go by steps cost the same egress, however long the steps take."""
    every, overhead = spec.recipe.checkpoint.every_steps, candidate.overhead_usd_per_hour
    if isinstance(every, int) and spec.total_steps and candidate.work_hours:
        egress_usd = candidate.transfer_usd(up_gb=candidate.checkpoint_gb * spec.total_steps / every)
        planned = min(overhead, egress_usd / candidate.work_hours)  # Some may have been skipped, for lack of time.
        overhead += min(planned * max(1.0, 1 / factor), egress_usd / candidate.work_hours / factor) - planned
    return candidate.replace(work_hours=candidate.work_hours * factor, overhead_usd_per_hour=overhead)


def like_before(candidate: Candidate, spec: RunSpec, attempts: Sequence[Attempt]) -> Candidate:
    """Precision and micro-batch change the bits, so they stay as they were wherever the machine allows."""
    before = next((execution_used(a) for a in reversed(attempts) if a.step > a.from_step), None)
    if before is None:
        return candidate
    execution, train = candidate.execution, spec.recipe.train
    if before.micro_batch_size and train.micro_batch_size is None:
        execution = execution.replace(
            micro_batch_size=min(before.micro_batch_size, execution.micro_batch_size or 10**9)
        )
    if before.precision == "fp16" and execution.precision == "bf16" and train.precision is None:
        execution = execution.replace(precision="fp16")
    return candidate if execution == candidate.execution else candidate.replace(execution=execution)


def is_narrower(candidate: Candidate, spec: RunSpec, attempts: Sequence[Attempt]) -> bool:
    """A run that has trained in bf16 cannot be trusted to go on in fp16, whose range is far narrower."""
    if candidate.execution.precision != "fp16" or spec.recipe.train.precision:
        return False
    last = next((attempt for attempt in reversed(attempts) if attempt.step > attempt.from_step), None)
    return last is not None and execution_used(last).precision == "bf16"


def forced_changes(candidate: Candidate, ranks: int, attempts: Sequence[Attempt]) -> list[str]:
    """What makes the next attempt's bits differ from an unbroken run's."""
    last = next((a for a in reversed(attempts) if a.step > a.from_step), None)
    if last is None:
        return []
    old, new = execution_used(last), candidate.execution
    pairs = {
        "GPU": (last.candidate.offer.gpu, candidate.offer.gpu),
        "ranks": (last.ranks * last.candidate.offer.nodes, ranks * candidate.offer.nodes),
        "precision": (old.precision, new.precision),
        "micro-batch": (old.micro_batch_size, new.micro_batch_size),
    }
    return [f"{name} {was} to {now}" for name, (was, now) in pairs.items() if was and now and was != now]


def kills_left(spec: RunSpec, state: RunState) -> tuple[int, ...]:
    """Of `--preempt-at`. Each kills once: an attempt that got as far as it has been through that kill."""
    attempts = [attempt for attempt in state.attempts if attempt.started_at >= spec.drill_since]
    return tuple(step for step in spec.preempt_at if not any(a.from_step < step <= a.step for a in attempts))


def drill_ranks(spec: RunSpec, state: RunState) -> int | None:
    """The next attempt's count of processes; the last of the list repeats."""
    done = sum(attempt.started_at >= spec.drill_since for attempt in state.attempts)
    return spec.ranks[min(done, len(spec.ranks) - 1)] if spec.ranks else None
