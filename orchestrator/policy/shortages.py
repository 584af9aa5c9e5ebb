"""Answer what an earlier machine was short of, by its cause: GPU memory, RAM, disk or a fast link."""

from collections.abc import Iterator, Sequence

from orchestrator.policy.carry_over import execution_used
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import Attempt

_LEAST_GROWN_DISK_GB = 120
_SLOW_LINKS_BELIEVED = 2  # After so many hosts, it is the plan that was wrong.


def remedied(candidate: Candidate, recipe: Recipe, attempts: Sequence[Attempt]) -> Candidate | None:
    """The least change to an option that answers these attempts' shortages. None if no change would."""
    if full := [
        attempt.candidate.disk_gb
        for attempt in attempts
        if attempt.cause == "disk" and not attempt.candidate.offer.capabilities.shared
    ]:
        candidate = candidate.replace(disk_gb=max(candidate.disk_gb, 2 * max(full), _LEAST_GROWN_DISK_GB))
    if sum(attempt.cause == "link" for attempt in attempts) >= _SLOW_LINKS_BELIEVED:
        candidate = candidate.replace(least_link_gb_s=0.0)
    overflows = [attempt for attempt in attempts if attempt.ended == "out_of_memory"]
    return next((each for each in _leaner(candidate, recipe) if not any(_repeats(each, a) for a in overflows)), None)


def advice(attempts: Sequence[Attempt]) -> list[str]:
    """For when no option is left."""
    overflows = [attempt for attempt in attempts if attempt.ended == "out_of_memory"]
    if overflows and _was_host_ram(overflows[-1]):
        return ["Out of RAM, and no machine with more is allowed. Widen compute.gpus, or set train.offload=false."]
    hint = "Allow more or bigger GPUs in compute.gpus, or lower data.seq_len."
    return [f"Out of memory with the leanest settings, and no bigger GPU is allowed. {hint}"] if overflows else []


def _leaner(candidate: Candidate, recipe: Recipe) -> Iterator[Candidate]:
    """From the option itself: smaller micro-batches, then activation checkpointing, then more sharding."""
    yield candidate
    if recipe.command:
        return
    execution, size = candidate.execution, candidate.execution.micro_batch_size or recipe.train.batch_size or 1
    for smaller in range(size - (execution.micro_batch_size is not None), 0, -1):
        yield candidate.replace(execution=execution.replace(micro_batch_size=smaller))
    if recipe.train.activation_checkpointing is None:
        yield candidate.replace(execution=execution.replace(micro_batch_size=1, activation_checkpointing=True))
    for fallback in candidate.fallbacks:
        sharded = fallback.execution.replace(precision=execution.precision)
        yield candidate.replace(execution=sharded, work_hours=candidate.work_hours * fallback.slowdown)


def _was_host_ram(attempt: Attempt) -> bool:
    """Where there is no GPU, the RAM holds what a GPU's memory would."""
    return attempt.cause == "ram" and attempt.candidate.offer.gpu_count > 0


def _repeats(candidate: Candidate, overflow: Attempt) -> bool:
    """Whether it would overflow as that attempt did."""
    new, old = candidate.execution, execution_used(overflow)
    here, there = candidate.offer, overflow.candidate.offer
    new_layout, old_layout = ParallelLayout.of(new, here.total_gpus), ParallelLayout.of(old, there.total_gpus)
    if _was_host_ram(overflow):
        if here.ram_gib and there.ram_gib:
            has_more = here.ram_gib / max(1, here.gpu_count) > there.ram_gib / there.gpu_count
            # Offloaded state is divided among a node's GPUs, so the node's total RAM counts too.
            has_more |= here.ram_gib > there.ram_gib and new_layout.offloads_optimizer
        else:
            has_more = (here.provider, here.instance_type) != (there.provider, there.instance_type)
        return not has_more and new_layout.offloads_optimizer >= old_layout.offloads_optimizer
    if (candidate.gpu_gib or here.ram_gib or 0) > (overflow.candidate.gpu_gib or there.ram_gib or 0):
        return False
    if (new_layout.sharding_order, new_layout.shard_count) > (old_layout.sharding_order, old_layout.shard_count):
        return False
    if overflow.heartbeat and overflow.heartbeat.phase in ("downloading", "restoring"):  # No batch had been made yet.
        return True
    halved = new.micro_batch_size is not None and 2 * new.micro_batch_size <= (old.micro_batch_size or 1)
    return not halved and new.activation_checkpointing <= old.activation_checkpointing
