"""Estimates how long an optimizer step takes: arithmetic, memory traffic, fixed costs and communication.

The constants hold for every GPU and model. benchmarks/planner.py checks them against published runs, and
benchmarks/gpu.py against this trainer.
"""

import math
from dataclasses import dataclass

from orchestrator.models.architecture import Layer
from orchestrator.models.footprint import LOGITS_PER_CHUNK, MLP_TILES
from orchestrator.planning.performance.memory import base_weight_bytes, host_activation_bytes
from orchestrator.planning.performance.sampling import DEQUANTISE_BYTES, sampling_s, teacher_s
from orchestrator.planning.performance.tower import tower_accesses, tower_flops, tower_passes
from orchestrator.planning.performance.workload import Workload
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.system.gpus import Gpu

SUSTAINED = 0.9  # A whole step reaches this share of a GPU's attainable FLOPS and bandwidths.
ATTENTION_EFFICIENCY = 0.4  # Attention kernels reach this share of the speed of plain matrix products.
ACCESSES_PER_ACTIVATION = 10  # Unfused kernels read or write each activation this many times in one pass.
# An adapter reads or writes its layer's inputs and outputs this many times in one pass, without dropout and with it.
ACCESSES_PER_ADAPTED, ACCESSES_WITH_DROPOUT = 2, 6
FUSED_TRAFFIC = 0.4  # Liger's kernels leave this share of the traffic of norms, activations and rotations.
COMPILED_TRAFFIC = 0.25  # `torch.compile` leaves this share of all activations' traffic.
# In fp8 a linear layer runs this many times as fast, compiled and not, as torchao's users measured at a width of 4,096.
# Uncompiled, its casts cost more than it saves.
FP8_COMPILED, FP8_UNCOMPILED = 1.65, 0.88
MLP_LAUNCHES = 0.3  # An MLP has this share of a layer's kernels.
TOWER_LAUNCHES = 0.5  # A layer of a vision tower has this share of a text layer's kernels.
# A typical host takes this long to launch the kernels of one pass through a layer, whatever the batch size.
LAYER_LAUNCH_S = 0.0017
ADAPTER_LAUNCHES, ZERO3_LAUNCHES = 1.2, 1.25  # Adapters and ZeRO-3's hooks multiply that time by these.
# The host launches kernels while the GPU runs earlier ones. A norm of this order lies between the sum of their times,
# which would be no overlap, and the larger of them, which would be a perfect one.
LAUNCH_NORM = 1.5
OVERLAP = 0.5  # Transfers can overlap with this share of a pass's compute.
PCIE_SHARE = 0.4  # Collectives that cross the host reach this share of one PCIe link's bandwidth.
ETHERNET_GB_S = 3.0
CPU_ADAM_PARAMS_PER_S = 1.5e9  # Each rank updates this many offloaded parameters in a second.
_NOTICEABLE_SHARE = 0.25  # A slow link matters once it adds this share to a step's time.
_SLOWEST_LINK_GB_S = 0.1


@dataclass(frozen=True)
class Cluster:
    """The GPUs that train together, and the network between their nodes."""

    gpu: Gpu
    count: int  # Each node has this many GPUs.
    nodes: int = 1
    network_gb_s: float | None = None  # This is each node's bandwidth. None means what is usual on such machines.

    @property
    def ranks(self) -> int:
        return self.count * self.nodes

    @property
    def link(self) -> tuple[str, float]:
        """The slowest hop between ranks, and its GB/s. Nodes of 8 GPUs with NVLink usually have a fast network."""
        gpu = self.gpu
        if self.nodes > 1:
            usual_gb_s = math.inf if gpu.link_gb_s and self.count >= 8 else ETHERNET_GB_S
            return "the network", min(gpu.pcie_gb_s, self.network_gb_s or usual_gb_s)
        return ("NVLink", gpu.link_gb_s * SUSTAINED) if gpu.link_gb_s else ("PCIe", gpu.pcie_gb_s * PCIE_SHARE)


@dataclass(frozen=True)
class StepTime:
    """The seconds of one optimizer step, by what they are spent on."""

    matrices: float
    attention: float
    memory_traffic: float
    overhead: float  # The GPU waits this long for the host to launch kernels.
    communication: float  # This is only the part that does not overlap with compute.
    optimizer: float
    offload: float = 0.0  # The GPU waits this long while activations move to host RAM and back.
    sampling: float = 0.0
    teacher: float = 0.0
    tower: float = 0.0

    @property
    def compute_s(self) -> float:
        return self.matrices + self.attention + self.memory_traffic + self.overhead + self.tower

    @property
    def total_s(self) -> float:
        return self.compute_s + self.communication + self.optimizer + self.offload + self.sampling + self.teacher


def accumulation_steps(work: Workload, execution: ExecutionConfig, ranks: int) -> int:
    """Returns the number of micro-batches that the busiest rank runs in a step."""
    sequences = math.ceil(work.batch_size / ParallelLayout.of(execution, ranks).data_parallel_size)
    return math.ceil(sequences / (execution.micro_batch_size or 1))


def step_time(work: Workload, execution: ExecutionConfig, cluster: Cluster) -> StepTime:
    """Returns the time of a step, which is that of the busiest rank."""
    gpu, model, layout = cluster.gpu, work.model, ParallelLayout.of(execution, cluster.ranks)
    tokens = _tokens_per_rank(work, layout)
    micro_batches, recompute = (
        accumulation_steps(work, execution, cluster.ranks),
        int(execution.activation_checkpointing),
    )
    flops_per_s = gpu.peak_tflops * 1e12 * gpu.attainable * SUSTAINED / (8 if execution.precision == "fp32" else 1)
    bytes_per_s = gpu.memory_gb_s * 1e9 * SUSTAINED

    products = 2 if work.training.adapter else 3  # Frozen weights need no gradient of their own.
    fp8_speed = FP8_COMPILED if _is_compiled(work, execution) else FP8_UNCOMPILED
    saved_by_fp8 = model.linear_params * (1 - 1 / fp8_speed) * (execution.precision == "fp8")  # Experts stay in bf16.
    body = (products + recompute) * (model.active_body_params - saved_by_fp8)
    body += model.active_mlp_params * execution.tiled_mlp  # Each tile is recomputed once more.
    adapters = (3 + recompute) * work.active_trained_params
    matrices = 2 * (body + adapters + products * model.head_params * work.trained_share) * tokens / flops_per_s
    # Attention has two products in the forward pass, and five in the backward pass.
    attended = sum(count * layer.q_width * _mean_keys(work, layer) for layer, count in model.kinds)
    attention = (3.5 + recompute) * 4 * attended * tokens / (flops_per_s * ATTENTION_EFFICIENCY)
    traffic = (
        _activation_bytes(work, execution) * tokens + _weight_bytes(work, execution) * micro_batches
    ) / bytes_per_s
    launches = ADAPTER_LAUNCHES**work.training.adapter * ZERO3_LAUNCHES**layout.shards_parameters
    passes = 2 + recompute + MLP_LAUNCHES * MLP_TILES * (3 + recompute) * execution.tiled_mlp
    launch_s = LAYER_LAUNCH_S * launches * passes * model.layers * micro_batches
    busy_s = matrices + attention + traffic
    compute_s = (busy_s**LAUNCH_NORM + launch_s**LAUNCH_NORM) ** (1 / LAUNCH_NORM)
    overhead = compute_s - busy_s
    communication = _communication_s(work, execution, cluster, cluster.link[1], compute_s)
    offload = 0.0
    if execution.activation_offload:
        moved_bytes = 2 * host_activation_bytes(work, execution) * work.fill * micro_batches
        offload = moved_bytes / (gpu.pcie_gb_s * 1e9 * PCIE_SHARE)
    optimizer = _optimizer_s(work, execution, cluster)
    sampling = sampling_s(work, execution, cluster.ranks, flops_per_s, bytes_per_s)
    teacher = teacher_s(work, tokens, micro_batches, flops_per_s, bytes_per_s)
    tower = _tower_s(work, execution, layout, micro_batches, flops_per_s, bytes_per_s)
    return StepTime(matrices, attention, traffic, overhead, communication, optimizer, offload, sampling, teacher, tower)


def _tower_s(
    work: Workload,
    execution: ExecutionConfig,
    layout: ParallelLayout,
    micro_batches: int,
    flops_per_s: float,
    bytes_per_s: float,
) -> float:
    """Returns the seconds in the vision tower. Each of the ranks that share a sequence reads all of its images."""
    (matrices, attention), value_bytes = tower_flops(work, execution), 4 if execution.precision == "fp32" else 2
    traffic = ACCESSES_PER_ACTIVATION * value_bytes * tower_accesses(work, execution)
    sequence_s = (matrices + attention / ATTENTION_EFFICIENCY) / flops_per_s + traffic / bytes_per_s
    busy_s = sequence_s * math.ceil(work.batch_size / layout.data_parallel_size)
    launch_s = TOWER_LAUNCHES * LAYER_LAUNCH_S * tower_passes(work, execution) * micro_batches
    return float((busy_s**LAUNCH_NORM + launch_s**LAUNCH_NORM) ** (1 / LAUNCH_NORM))


def _tokens_per_rank(work: Workload, layout: ParallelLayout) -> float:
    return math.ceil(work.batch_size / layout.data_parallel_size) * work.seq_len * work.fill / layout.context_parallel


def _mean_keys(work: Workload, layer: Layer) -> float:
    """Returns how many tokens a token of the longest example attends to on average."""
    reach = min(layer.window or math.inf, work.attended_tokens)
    return reach * (1 - reach / work.attended_tokens / 2)


def _is_compiled(work: Workload, execution: ExecutionConfig) -> bool:
    """Returns whether whole layers are compiled. Both ZeRO-3 and tiles break up their graphs."""
    return work.compiled and not (ParallelLayout.of(execution).shards_parameters or execution.tiled_mlp)


def least_link_gb_s(work: Workload, execution: ExecutionConfig, cluster: Cluster) -> float:
    """Returns the link speed below which a host is worth replacing.

    Such a host has under half of the planned speed, and is slow enough to lengthen a step noticeably.
    """
    if cluster.ranks == 1:
        return 0.0
    planned, gb_s = step_time(work, execution, cluster), cluster.link[1] / 2
    most_s = planned.communication + _NOTICEABLE_SHARE * planned.total_s
    while gb_s > _SLOWEST_LINK_GB_S and _communication_s(work, execution, cluster, gb_s, planned.compute_s) < most_s:
        gb_s /= 1.25
    return gb_s


def _casts(work: Workload, execution: ExecutionConfig) -> bool:
    """Returns whether all weights are held in fp32 and cast to 16 bits for each product, as without DeepSpeed."""
    return (
        not work.training.adapter and not ParallelLayout.of(execution).uses_deepspeed and execution.precision != "fp32"
    )


def _activation_bytes(work: Workload, execution: ExecutionConfig) -> float:
    """Returns the memory traffic per token of norms, residuals, rotations, activations, adapters and the loss."""
    model, value_bytes = work.model, 4 if execution.precision == "fp32" else 2
    fusable = 4 * model.hidden * model.layers * (1.5 if _casts(work, execution) else 1)
    experts = adapted = 0.0
    for layer, count in model.kinds:
        mixer = layer.q_width + layer.kv_width + 2 * sum(layer.delta) + layer.recurrent
        fusable += count * (mixer + layer.ffn / 2)
        # Tokens are also gathered for each expert and scattered back.
        terms = model.family.expert_terms if model.family else 3
        experts += count * layer.experts.per_token * 2 * (model.hidden + terms * layer.experts.ffn / 3)
        adapted += count * work.adapted_width(layer)
    accesses = ACCESSES_PER_ACTIVATION * (fusable * (FUSED_TRAFFIC if work.fused else 1) + experts)
    accesses += adapted * (ACCESSES_WITH_DROPOUT if work.lora_dropout else ACCESSES_PER_ADAPTED)
    accesses *= 3 + execution.activation_checkpointing
    accesses += ACCESSES_PER_ACTIVATION * 2 * model.vocabulary * work.trained_share
    # Each chunk of logits adds to the head's whole gradient.
    head = (
        0
        if work.training.adapter
        else 12 * model.head_params * work.trained_share * model.vocabulary / LOGITS_PER_CHUNK
    )
    return accesses * value_bytes * (COMPILED_TRAFFIC if _is_compiled(work, execution) else 1) + head


def _weight_bytes(work: Workload, execution: ExecutionConfig) -> float:
    """Returns the memory traffic per micro-batch of reading the weights in each pass and accumulating gradients."""
    read = 2 * work.model.params + DEQUANTISE_BYTES * work.quantised_params
    passes = 2 + execution.activation_checkpointing
    if execution.tiled_mlp:  # Each tile reads the MLP's weights, which are most of a model's.
        passes = (passes + 1) * MLP_TILES
    # With autocast, weights are also cast to 16 bits, and gradients are summed in fp32.
    added = 24 if _casts(work, execution) else 8
    return passes * read + added * work.trained_params


def _communication_s(
    work: Workload, execution: ExecutionConfig, cluster: Cluster, link_gb_s: float, compute_s: float
) -> float:
    """Returns the seconds of a step's communication that do not overlap with compute."""
    layout, passes = ParallelLayout.of(execution, cluster.ranks), accumulation_steps(work, execution, cluster.ranks)
    seconds, sharing = _state_transfer_s(work, layout, link_gb_s, compute_s, passes), layout.context_parallel
    if sharing == 1:
        return seconds
    # Attention waits for its queries, keys and values, and the next layer for its output.
    width = sum(
        count * (2 * layer.q_width + 2 * layer.shared_kv_width(sharing) + 4 * layer.delta[0] + 6 * layer.delta[1])
        for layer, count in work.model.kinds
    )
    sent = 2 * width * (2 + execution.activation_checkpointing) * _tokens_per_rank(work, layout) * (1 - 1 / sharing)
    stays_in_node = cluster.nodes > 1 and cluster.count % sharing == 0
    return seconds + sent / (1e9 * (Cluster(cluster.gpu, cluster.count).link[1] if stays_in_node else link_gb_s))


def _state_transfer_s(
    work: Workload, layout: ParallelLayout, link_gb_s: float, compute_s: float, micro_batches: int
) -> float:
    """Returns the seconds for which the ranks wait for each other's weights and gradients."""
    trained, ranks = work.trained_params, layout.ranks
    s_per_byte = (ranks - 1) / ranks / (link_gb_s * 1e9)  # This is the cost of a ring all-gather or reduce-scatter.
    if not layout.shards_gradients:  # There is one all-reduce, which overlaps only with the last micro-batch.
        return max(0.0, 2 * 4 * trained * s_per_byte - OVERLAP * compute_s / micro_batches)
    # The weights are gathered for both the forward and the backward pass.
    gathered = 2 * base_weight_bytes(work) if layout.shards_parameters else 0
    exposed_s = max(0.0, (gathered + 2 * trained) * micro_batches * s_per_byte - OVERLAP * compute_s)
    return exposed_s + (0 if layout.shards_parameters else 2 * trained * s_per_byte)


def _optimizer_s(work: Workload, execution: ExecutionConfig, cluster: Cluster) -> float:
    layout = ParallelLayout.of(execution, cluster.ranks)
    params = work.trained_params / layout.shard_count
    if layout.offloads_optimizer:
        moved_bytes_per_param = 4 * accumulation_steps(work, execution, cluster.ranks) + 2
        return params / CPU_ADAM_PARAMS_PER_S + params * moved_bytes_per_param / (
            cluster.gpu.pcie_gb_s * 1e9 * PCIE_SHARE
        )
    # The 40 bytes are for clipping the gradient, and then reading and writing four fp32 values.
    return params * 40 / (cluster.gpu.memory_gb_s * 1e9 * SUSTAINED)
