"""Adjusts candidates for what earlier attempts ran short of: GPU memory, RAM, disk or link speed."""

from collections.abc import Iterator, Sequence

from orchestrator.policy.carry_over import execution_used
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.parallel_layout import ParallelLayout, saves_more
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import Attempt

_LEAST_GROWN_DISK_GB = 120
_MAX_SLOW_LINKS = 2  # Once this many hosts have had slow links, the plan's expectation is taken to be wrong.


def adjust_for_shortages(candidate: Candidate, recipe: Recipe, attempts: Sequence[Attempt]) -> Candidate | None:
    """Returns the candidate with the least change that avoids these attempts' shortages, or None if no change would."""
    if full_disks_gb := [
        attempt.candidate.disk_gb
        for attempt in attempts
        if attempt.cause == "disk" and not attempt.candidate.offer.capabilities.shared
    ]:
        candidate = candidate.replace(disk_gb=max(candidate.disk_gb, 2 * max(full_disks_gb), _LEAST_GROWN_DISK_GB))
    if sum(attempt.cause == "link" for attempt in attempts) >= _MAX_SLOW_LINKS:
        candidate = candidate.replace(least_link_gb_s=0.0)
    overflows = [attempt for attempt in attempts if attempt.ended == "out_of_memory"]
    return next(
        (
            variant
            for variant in _leaner_variants(candidate, recipe)
            if not any(_would_overflow_again(variant, overflow) for overflow in overflows)
        ),
        None,
    )


def out_of_memory_advice(attempts: Sequence[Attempt]) -> list[str]:
    """Returns what to tell the user when running out of memory has ruled out every candidate."""
    overflows = [attempt for attempt in attempts if attempt.ended == "out_of_memory"]
    if overflows and _was_host_ram(overflows[-1]):
        key = "activation_offload" if execution_used(overflows[-1]).activation_offload else "offload"
        return [f"Out of RAM, and no machine with more is allowed. Widen compute.gpus, or set train.{key}=false."]
    hint = "Allow more or bigger GPUs in compute.gpus, or lower data.seq_len."
    return [f"Out of memory with the leanest settings, and no bigger GPU is allowed. {hint}"] if overflows else []


def _leaner_variants(candidate: Candidate, recipe: Recipe) -> Iterator[Candidate]:
    """Yields the candidate, then variants with smaller micro-batches, activation checkpointing, and its fallbacks."""
    yield candidate
    if recipe.command:
        return
    execution, size = candidate.execution, candidate.execution.micro_batch_size or recipe.train.batch_size or 1
    for smaller in range(size - (execution.micro_batch_size is not None), 0, -1):
        yield candidate.replace(execution=execution.replace(micro_batch_size=smaller))
    if recipe.train.activation_checkpointing is None:
        yield candidate.replace(execution=execution.replace(micro_batch_size=1, activation_checkpointing=True))
    for fallback in candidate.fallbacks:
        leaner = fallback.execution.replace(precision=execution.precision)
        yield candidate.replace(execution=leaner, work_hours=candidate.work_hours * fallback.slowdown)


def _was_host_ram(attempt: Attempt) -> bool:
    """Returns whether the attempt ran out of RAM beside a GPU. With no GPU, the RAM counts as GPU memory."""
    return attempt.cause == "ram" and attempt.candidate.offer.gpu_count > 0


def _would_overflow_again(candidate: Candidate, overflow: Attempt) -> bool:
    """Returns whether the candidate would run out of memory as that attempt did."""
    new, old = candidate.execution, execution_used(overflow)
    new_offer, old_offer = candidate.offer, overflow.candidate.offer
    new_layout, old_layout = ParallelLayout.of(new, new_offer.total_gpus), ParallelLayout.of(old, old_offer.total_gpus)
    old_share = (old.micro_batch_size or 1) / old.context_parallel  # A GPU had this many sequences' tokens at once.
    halves_tokens = new.micro_batch_size is not None and 2 * new.micro_batch_size / new.context_parallel <= old_share
    if _was_host_ram(overflow):
        if new_offer.ram_gib and old_offer.ram_gib:
            has_more_ram = new_offer.ram_gib / max(1, new_offer.gpu_count) > old_offer.ram_gib / old_offer.gpu_count
            # Offloaded state is divided among a node's GPUs, so the node's total RAM counts too.
            has_more_ram |= new_offer.ram_gib > old_offer.ram_gib and new_layout.offloads_optimizer
        else:
            has_more_ram = (new_offer.provider, new_offer.instance_type) != (
                old_offer.provider,
                old_offer.instance_type,
            )
        offloads_less = (new.offload, new.activation_offload) < (old.offload, old.activation_offload)
        offloads_less |= old.activation_offload and halves_tokens and new.offload <= old.offload
        return not (has_more_ram or offloads_less)
    if (candidate.gpu_gib or new_offer.ram_gib or 0) > (overflow.candidate.gpu_gib or old_offer.ram_gib or 0):
        return False
    new_sharding, old_sharding = ((layout.sharding_order, layout.shard_count) for layout in (new_layout, old_layout))
    shards_more = new_sharding > old_sharding
    # The attempt failed before its first batch, so fewer activations cannot help.
    if overflow.heartbeat and overflow.heartbeat.phase in ("downloading", "restoring"):
        return not shards_more
    if shards_more or saves_more(new, old):
        return False
    if saves_more(old, new):
        return True
    return not halves_tokens and new.activation_checkpointing <= old.activation_checkpointing
