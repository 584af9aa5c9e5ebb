"""Estimates the memory that the trainer needs on each GPU, in the host's RAM and on its disk.

The formulas count the tensors that trainers/train really holds. benchmarks/planner.py measures them against it.
"""

import math
from dataclasses import dataclass

from orchestrator.models import footprint
from orchestrator.models.config import DEQUANTISED_FORMATS
from orchestrator.planning.performance import sampling
from orchestrator.planning.performance.activations import LayerMemory
from orchestrator.planning.performance.tower import TowerMemory, host_pixel_bytes
from orchestrator.planning.performance.workload import Workload
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig

GIB = 2**30
RUNTIME_GIB = 1.0  # This covers the CUDA context, kernels' workspaces and NCCL's buffers.
SLACK = 0.01  # This margin is on all tensors, since a peak without activations would otherwise have none.
# A weight takes 4 bits, plus a scale per 64 weights and a second scale per 256 scales.
_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
_PROCESS_GIB = 2.0
_PER_LAYER_INPUT = "per_layer_input_gate"  # The inputs of these modules are computed for all layers at once.


@dataclass(frozen=True)
class GpuMemory:
    """The GiB on one GPU at one moment of a step."""

    weights: float = 0.0
    gradients: float = 0.0
    optimizer: float = 0.0
    activations: float = 0.0
    logits: float = 0.0
    buffers: float = 0.0  # These are gathered, cast or dequantised weights, and gradients that are being reduced.
    sampling: float = 0.0  # This is a teacher, vLLM, or the cache of answers that are being sampled.

    @property
    def total_gib(self) -> float:
        state = self.weights + self.gradients + self.optimizer
        return state + self.activations + self.logits + self.buffers + self.sampling

    def needed_gib(self, headroom: float) -> float:
        return (1 + SLACK) * self.total_gib + headroom * (self.activations + self.logits) + RUNTIME_GIB


def base_weight_bytes(work: Workload, value_bytes: int = 2) -> float:
    """Returns the size of the base's weights in memory, where an unquantised weight takes `value_bytes`."""
    return work.quantised_params * _NF4_BYTES + (work.model.params - work.quantised_params) * value_bytes


def gpu_memory(work: Workload, execution: ExecutionConfig, ranks: int) -> tuple[GpuMemory, float]:
    """Returns the fullest moment of a step, and the GiB that a GPU must have for every moment to be safe."""
    moments = _StepMemory(work, execution, ranks).moments()
    needed_gib = max(moment.needed_gib(work.headroom) for moment in moments)
    return max(moments, key=lambda moment: moment.total_gib), needed_gib


class _StepMemory:
    """Works out one GPU's memory through a training step. Sizes are in bytes until they become a `GpuMemory`."""

    def __init__(self, work: Workload, execution: ExecutionConfig, ranks: int) -> None:
        self.work, self.model, self.execution = work, work.model, execution
        self.layout = ParallelLayout.of(execution, ranks)
        self.value_bytes = 4 if execution.precision == "fp32" else 2
        self.trains_all = not work.training.adapter
        # Without DeepSpeed, trained weights are fp32, and autocast makes a 16-bit copy of each as it is used.
        self.casts = self.value_bytes == 2 and not self.layout.uses_deepspeed
        self.residual_bytes = 4 if self.casts and self.trains_all else self.value_bytes
        self.tokens = (execution.micro_batch_size or 1) * work.seq_len / self.layout.context_parallel
        self.layer_input_bytes = self.residual_bytes * self.model.hidden * self.tokens

    def moments(self) -> list[GpuMemory]:
        """Returns the memory at each moment that may be the peak.

        In order, they are the loss, the last layer's backward pass, the arrival of gathered weights, the backward
        passes of the first layer and the embeddings, the update, the export, loading, sampling, teaching and the
        vision tower.
        """
        model, execution, layout, tokens = self.model, self.execution, self.layout, self.tokens
        weights, optimizer, forward_gradients, gradients, zero_buffers = self._state()
        kinds = [
            (LayerMemory(self.work, layer, self.value_bytes, self.residual_bytes, execution), count)
            for layer, count in model.kinds
        ]
        if execution.activation_checkpointing:
            kept, held = self.layer_input_bytes * (1 if execution.activation_offload else model.layers), 0.0
        else:
            kept = sum(count * layer_memory.kept for layer_memory, count in kinds) * tokens
            held = sum(count * layer_memory.held_bytes for layer_memory, count in kinds)
        kept += 10 * tokens * model.layers * _per_layer_input_width(self.work)
        # All layers share the rotary embeddings' sines and cosines.
        kept += 2 * self.residual_bytes * tokens * max(layer.q_width // (layer.heads or 1) for layer, _ in model.kinds)
        tower = None
        if self.work.images:
            tower = TowerMemory(self.work, self.work.images, execution, self.value_bytes, self.residual_bytes)
            weights, kept, held = weights + tower.weight_change(layout), kept + tower.kept, held + tower.cast_bytes
        sequences, recomputes = execution.micro_batch_size or 1, execution.activation_checkpointing
        fullest = max(
            (layer_memory for layer_memory, _ in kinds),
            key=lambda layer_memory: layer_memory.in_backward(sequences) + layer_memory.kept * recomputes,
        )
        # The embeddings and the last norm keep these activations.
        outside_layers = (4 + self.residual_bytes * (1 + self.trains_all)) * model.hidden * tokens
        in_backward = fullest.in_backward(sequences) * tokens
        # The embeddings and the output layer each have a gradient of this size.
        table_gradient = self.residual_bytes * model.head_params * self.trains_all
        cast = 2 * (self.work.trained_params if self.work.training.adapter else model.body_params) * self.casts
        dequantised = max(
            layer_memory.temporary_bytes + layer_memory.held_bytes * recomputes for layer_memory, _ in kinds
        )
        in_layer, arriving = self._gathered_in_passing()
        reduced = self._bucket_bytes * (layout.uses_deepspeed and not layout.shards_parameters)
        recomputed = fullest.kept * tokens if execution.activation_checkpointing else 0

        lasting = sampling.lasting_bytes(self.work, execution, layout.ranks)

        def moment(gradients: float, activations: float, logits: float, buffers: float) -> GpuMemory:
            parts = weights, gradients, optimizer, activations, logits, zero_buffers + buffers, lasting
            return GpuMemory(*(part / GIB for part in parts))

        layer_cast = cast / model.layers if recomputed else cast
        # A tower that learns comes last in the backward pass, so it keeps its activations and has no gradients yet.
        text_gradients, waiting = gradients, 0.0
        if tower and tower.images.learns:
            waiting = tower.kept
            if forward_gradients < gradients and not layout.shards_gradients:
                text_gradients *= 1 - tower.images.tower.params / model.params
        # ZeRO allocates a rank's whole share of the gradients at once.
        last_layer_gradients = first_layer_gradients = gradients if layout.shards_gradients else forward_gradients
        if forward_gradients < gradients and recomputed and not layout.shards_gradients:
            first_layer_gradients = text_gradients - table_gradient
        first_input = self.layer_input_bytes * (recomputes and self.residual_bytes < 4)  # In fp32 its norm keeps it.
        # ZeRO-2 takes the norm of each offloaded gradient in fp64.
        table_copies = bool(forward_gradients or layout.shards_gradients) + 2 * model.tied
        table_copies += 6 * (layout.offloads_optimizer and not layout.shards_parameters)
        moments = [
            moment(forward_gradients, kept + outside_layers, self._logits_bytes(), cast + held + self._head_bytes()),
            moment(
                last_layer_gradients,
                kept + recomputed + in_backward,
                0,
                layer_cast + held + dequantised + in_layer + reduced + table_gradient,
            ),
            moment(last_layer_gradients, kept + fullest.kept_before_mlp * tokens * recomputes, 0, held + arriving),
            moment(
                first_layer_gradients,
                first_input + recomputed + in_backward + waiting,
                0,
                layer_cast * bool(recomputed) + table_gradient,
            ),
            moment(text_gradients, waiting, 0, reduced + table_gradient * table_copies),
            moment(gradients, 0, 0, self._update_bytes()),
            moment(gradients, 0, 0, self._export_bytes()),
            GpuMemory(weights=self._loaded_bytes() / GIB),
        ]
        if self.work.sampling:  # The cache counts as activations, since it too comes and goes in pieces of many sizes.
            working = sampling.working_bytes(self.work, execution, layout.ranks)
            moments.append(moment(gradients * (layout.ranks > 1), working, 0, cast + dequantised))
            moments.append(moment(forward_gradients, sampling.teacher_pass_bytes(self.work, execution), 0, 0))
        if tower and tower.images.learns:
            moments.append(moment(text_gradients, tower.working, 0, tower.cast_bytes))
            moments.append(moment(gradients, tower.working - tower.kept_by_pass, 0, 0))
        elif tower:
            moments.append(moment(forward_gradients, tower.working, 0, 0))
        return moments

    def _loaded_bytes(self) -> float:
        """Returns the peak while the model loads. Under ZeRO-3, each layer is sharded before the next is read.

        Saving has no such peak, since it copies from the tensors in use straight to the host.
        """
        work, layout, model = self.work, self.layout, self.model
        whole = base_weight_bytes(work, self.value_bytes)
        # DeepSpeed clones a rank's shard on the GPU before it moves the shard to the host.
        is_cloned = layout.offloads_optimizer and layout.uses_deepspeed and not layout.shards_parameters
        cloned = self.value_bytes * work.trained_params / layout.shard_count * is_cloned
        # One layer exists twice while it is converted from its saved form.
        converted = 2 * self.value_bytes * model.largest_layer_params
        if layout.shards_parameters and not (work.quantised and work.setup.first_release):
            return self._sharded(whole) + max(converted, self.value_bytes * model.non_layer_params)
        is_converted = work.quantised or model.saved_as in DEQUANTISED_FORMATS or model.experts > 0
        return whole + max(cloned, converted * (is_converted and not work.training.from_scratch))

    def _export_bytes(self) -> float:
        """Returns the buffer for exporting, in which ZeRO gathers one weight at a time in fp32."""
        model = self.model
        largest = max(model.head_params, 2 * model.most_expert_params / 3)
        return (
            4 * (largest if self.trains_all else self.work.trained_params / model.layers) * self.layout.shards_optimizer
        )

    def _state(self) -> tuple[float, float, float, float, float]:
        """Returns the weights, the optimizer, the gradients before and after a backward pass, and ZeRO's buffers."""
        work, execution, layout, value_bytes = self.work, self.execution, self.layout, self.value_bytes
        trained = work.trained_params
        frozen = (
            base_weight_bytes(work, value_bytes)
            if work.training.adapter
            else self.residual_bytes * (work.model.params - trained)
        )
        accumulates = work.batch_size > (execution.micro_batch_size or 1) * layout.data_parallel_size
        if not layout.uses_deepspeed:
            # A single process frees its gradients after each step. DDP keeps them, since they are its buckets.
            keeps_gradients = layout.ranks > 1 or accumulates
            return frozen + 4 * trained, work.moment_bytes, 4 * trained * keeps_gradients, 4 * trained, 0
        shard = 0 if layout.offloads_optimizer else trained / layout.shard_count
        optimizer = 0 if layout.offloads_optimizer else work.checkpoint_bytes / layout.shard_count
        weights, bucket = frozen + value_bytes * trained, self._bucket_bytes
        if not layout.shards_parameters:  # ZeRO-2 has its gradients and its bucket only from the first backward pass.
            # It cuts the state by position, so that one rank may get all the tables, whose moments stay in fp32.
            tables = work.trained_table_params * work.adamw8bit
            optimizer += 6 * max(0.0, min(shard, tables) - tables / layout.shard_count)
            return weights, optimizer, value_bytes * shard * accumulates, value_bytes * shard, 0
        return (
            self._sharded(weights),
            optimizer,
            value_bytes * shard,
            value_bytes * shard,
            bucket + self._gathered_bytes,
        )

    @property
    def _gathered_bytes(self) -> float:
        """The weights that ZeRO-3 may keep gathered at any moment."""
        most_params = max(footprint.ZERO_MAX_LIVE_PARAMS, footprint.ZERO_BUCKET + self.model.head_params)
        return min(base_weight_bytes(self.work, self.value_bytes), self.value_bytes * most_params)

    def _gathered_in_passing(self) -> tuple[float, float]:
        """Returns what ZeRO-3 adds to those while a layer runs backward, and while the largest weights arrive."""
        if not self.layout.shards_parameters:
            return 0, 0
        model, value_bytes = self.model, self.value_bytes
        others = base_weight_bytes(self.work, value_bytes) - self._gathered_bytes
        # A layer's experts are gathered all at once, and their gradient is whole until it is reduced.
        experts, bucket = value_bytes * model.most_expert_params, value_bytes * footprint.ZERO_BUCKET
        in_layer = min(others, max(2 * bucket, experts)) + experts * self.trains_all
        # Weights exist twice while they arrive. Large experts take the place of most other gathered weights.
        largest = max(value_bytes * model.head_params, min(bucket, value_bytes * model.body_params))
        return in_layer, max(largest, experts + min(others, max(0, experts - 3 * bucket)))

    def _sharded(self, weight_bytes: float) -> float:
        """Returns what ZeRO-3 leaves of these weights on each rank. The scales of 4-bit weights are not sharded."""
        scales = self.work.quantised_params * (_NF4_BYTES - 0.5)
        return scales + (weight_bytes - scales) / self.layout.shard_count

    @property
    def _bucket_bytes(self) -> int:
        return self.value_bytes * min(footprint.ZERO_BUCKET, self.model.params)

    def _update_bytes(self) -> float:
        """Returns the fp32 gradients for the optimizer. ZeRO-2 converts a rank's whole shard, and ZeRO-3 one bucket."""
        layout = self.layout
        if layout.offloads_optimizer or not layout.uses_deepspeed:
            return 0
        shard = self.work.trained_params / layout.shard_count
        return 4 * min(shard, footprint.ZERO_BUCKET) if layout.shards_parameters else (4 + self.value_bytes) * shard

    def _logits_bytes(self) -> float:
        model, taught = self.model, sampling.divergence_bytes(self.work, self.execution)
        if not model.packed:
            return (14 + 4 * model.caps_logits) * model.vocabulary * self.tokens + taught
        chunk = min(self.tokens * model.vocabulary, footprint.LOGITS_PER_CHUNK)
        bytes_per_logit = (4 if self.value_bytes == 4 else 6) + 4 * model.caps_logits
        return bytes_per_logit * chunk + 2 * self.value_bytes * model.hidden * self.tokens + taught

    def _head_bytes(self) -> float:
        """Returns what the loss needs for a trained output layer: its fp32 gradient, and 16-bit copies on the way."""
        copies = 4 + 2 * self.casts + 2 * (self.value_bytes == 2) if self.model.packed else 2 * self.casts
        return copies * self.model.head_params * self.trains_all


def _per_layer_input_width(work: Workload) -> int:
    return sum(linear.outputs for linear in work.model.kinds[0][0].linears if linear.name == _PER_LAYER_INPUT)


def offloaded_bytes(work: Workload, execution: ExecutionConfig) -> int:
    """Returns the host RAM that offloading takes over all ranks.

    It holds the optimizer's state, the gradients both in fp32 and as they arrive, and under ZeRO-2 the updated weights
    on their way back.
    """
    layout, value_bytes = ParallelLayout.of(execution), 4 if execution.precision == "fp32" else 2
    staged = 4 + value_bytes + value_bytes * (layout.uses_deepspeed and not layout.shards_parameters)
    return (work.checkpoint_bytes + staged * work.trained_params) * layout.offloads_optimizer


def host_activation_bytes(work: Workload, execution: ExecutionConfig) -> float:
    """Returns the host RAM that one rank's offloaded activations take."""
    if not execution.activation_offload:
        return 0
    step_bytes = _StepMemory(work, execution, execution.context_parallel).layer_input_bytes
    return work.model.layers * step_bytes * (1 + _per_layer_input_width(work) / work.model.hidden)


def host_ram_gib(work: Workload, execution: ExecutionConfig, count: int, nodes: int) -> float:
    """Returns the RAM that a node needs for its processes, what is offloaded, and the peak of loading or exporting.

    A restore needs none, since it streams into the tensors in use. A save uses only spare RAM: see `buffered_share`.
    """
    offloaded = offloaded_bytes(work, execution) / nodes
    if execution.activation_offload:
        # The last block of each layer's input is partly empty, and the cache keeps smaller ones from shorter batches.
        offloaded += count * (
            host_activation_bytes(work, execution) + 2 * footprint.PINNED_BLOCK_BYTES * work.model.layers
        )
    offloaded += count * host_pixel_bytes(work)
    # Under ZeRO-3 each rank reads a layer at a time.
    loading = count * 2 * work.model.largest_layer_params * ParallelLayout.of(execution).shards_parameters
    checked = 2 * work.model.non_layer_params + min(2 * work.model.body_params, footprint.CHECKED_BYTES)
    exporting = min(work.export_bytes, footprint.EXPORT_SHARD_BYTES) + checked
    return _PROCESS_GIB * (1 + count) + max(loading, offloaded + exporting) / GIB


def buffered_share(work: Workload, needed_gib: float, ram_gib: float | None, nodes: int) -> float:
    """Returns the share of a checkpoint that is copied to spare RAM. Training waits while the rest is uploaded."""
    if ram_gib is None:
        return 1.0
    return min(1.0, footprint.SNAPSHOT_RAM_SHARE * max(0.0, ram_gib - needed_gib) * GIB * nodes / work.checkpoint_bytes)


def files_gb(work: Workload, data_bytes: float) -> float:
    # vLLM reads the trained weights from a file, which exists twice while it is replaced.
    copies = 3 if work.sampling and work.sampling.uses_vllm else 1
    return 1.1 * (work.base_bytes + work.teacher_bytes + copies * work.export_bytes + data_bytes) / 1e9


def disk_gb(work: Workload, data_bytes: float) -> int:
    """Returns the disk to rent: the job's files and 40 GB for software, rounded up to 10 GB."""
    return 10 * math.ceil((40 + files_gb(work, data_bytes)) / 10)
