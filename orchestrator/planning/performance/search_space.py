"""Lists the layouts and execution configs that a recipe allows, and that are worth trying for a job."""

import math
from itertools import product

from orchestrator.planning.performance.workload import Workload
from orchestrator.recipe.schema import Precision, Train
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig

_MAX_MICRO_BATCH_TOKENS = 65536
_LEAST_STRETCH_TOKENS = 4096  # With fewer of a sequence's tokens on each, GPUs mostly wait for each other.


def context_sizes(work: Workload, train: Train, ranks: int) -> list[int]:
    """Returns how many ranks may share a sequence. Sizes that would leave a group without any sequence are left out."""
    most = 1 if work.sampling else math.gcd(ranks, work.model.most_context_ranks)
    planned = range(1, max(1, min(most, work.seq_len // _LEAST_STRETCH_TOKENS)) + 1)
    sizes = [train.context_parallel] if train.context_parallel else planned
    most_groups = max(work.batch_size, work.ranks_always_allowed)
    return [size for size in sizes if most % size == 0 and ranks // size <= most_groups]


def layouts(work: Workload, train: Train, ranks: int, context_size: int) -> list[ParallelLayout]:
    """Returns the layouts that the recipe allows and that can help. If none can, it returns the simplest allowed."""
    allowed = [
        layout
        for layout in ParallelLayout.choices(ranks, context_size)
        if train.zero_stage in (None, layout.zero_stage) and train.offload in (None, layout.offloads_optimizer)
        if not (work.quantised_experts and layout.shards_parameters)  # ZeRO-3 cannot shard 4-bit experts.
        if not (work.sampling and layout.shards_parameters)  # Each rank samples from a whole model of its own.
    ]
    return [layout for layout in allowed if _can_help(work, layout)] or allowed[:1]


def executions(
    work: Workload, train: Train, layout: ParallelLayout, precision: Precision
) -> list[list[ExecutionConfig]]:
    """Returns a series of growing micro-batches for each allowed way of keeping activations.

    Tiles and offload cost more time than a larger micro-batch saves. So unless the recipe asks for them, they come
    only with the smallest one and with activation checkpointing.
    """
    plain, sizes = layout.applied_to(ExecutionConfig(precision=precision)), _micro_batch_sizes(work, train, layout)
    recomputing = _allowed(train.activation_offload or train.activation_checkpointing)
    tiling = _allowed(train.tiled_mlp if work.model.packed else False)
    series = []
    for offloads, tiles, recomputes in product(_allowed(train.activation_offload), tiling, recomputing):
        is_last_resort = (tiles and not train.tiled_mlp) or (offloads and not train.activation_offload)
        needs_recomputing = offloads or (is_last_resort and True in recomputing)
        if recomputes or not needs_recomputing:
            execution = plain.replace(activation_checkpointing=recomputes, tiled_mlp=tiles, activation_offload=offloads)
            series.append([execution.replace(micro_batch_size=size) for size in sizes[: 1 if is_last_resort else None]])
    return series


def _allowed(setting: bool | None) -> tuple[bool, ...]:
    return (False, True) if setting is None else (setting,)


def _can_help(work: Workload, layout: ParallelLayout) -> bool:
    if layout.shards_parameters and layout.shard_count == 1:
        return False
    if work.training.adapter:  # Beside the frozen weights, only adapters on experts are large enough to shard.
        shards_enough = layout.shards_parameters or (work.lora_experts and layout.shard_count > 1)
        return not layout.offloads_optimizer and (shards_enough or not layout.uses_deepspeed)
    if layout.offloads_optimizer and work.adamw8bit:  # On the host, 8-bit AdamW takes several times as long as AdamW.
        return False
    if work.model.experts:  # Without DeepSpeed, trained experts would compute in fp32.
        return layout.uses_deepspeed
    return not layout.uses_deepspeed or layout.shard_count > 1 or layout.offloads_optimizer


def _micro_batch_sizes(work: Workload, train: Train, layout: ParallelLayout) -> list[int]:
    """Returns the sizes to try: powers of two, each reduced so that it splits a rank's sequences evenly."""
    share = math.ceil(work.batch_size / layout.data_parallel_size)
    if train.micro_batch_size:
        return [min(train.micro_batch_size, share)]
    most = max(1, min(share, _MAX_MICRO_BATCH_TOKENS * layout.context_parallel // work.seq_len))
    return sorted({math.ceil(share / math.ceil(share / min(2**power, most))) for power in range(most.bit_length() + 1)})
