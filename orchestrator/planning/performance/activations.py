"""Estimates the memory that one layer holds in a step, beyond its weights.

Sizes are in bytes per token, except in the properties whose names end in `_bytes`.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from orchestrator.models.architecture import Layer, Linear
from orchestrator.models.footprint import MLP_TILES, SINK_WIDTH, WIDEST_FLASH_HEAD
from orchestrator.planning.performance.workload import Workload
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig

_DELTA_CHUNK = 64  # Linear attention's delta rule works on chunks of this many tokens.
# A layer of an unknown model family is assumed to keep this many copies of each matrix's inputs and outputs, and this
# many fp32 copies of a recurrence's state.
_ESTIMATED_COPIES = 6
_ESTIMATED_STATES = 6
_NORM_GRADIENT_BYTES = 16  # The backward pass of a plain RMSNorm adds this many bytes for each value.
_MOST_MULTIPROCESSORS = 188  # The RTX PRO 6000 has this many, and an H100 has 132.
_PLAIN = ExecutionConfig()


@dataclass(frozen=True)
class LayerMemory:
    work: Workload
    layer: Layer
    value_bytes: int  # A value in a matrix product takes this many bytes.
    residual_bytes: int  # A value in the residual stream takes this many bytes.
    execution: ExecutionConfig = _PLAIN

    @property
    def trains_all(self) -> bool:
        return not self.work.training.adapter

    @cached_property
    def kept(self) -> float:
        """The activations that the forward pass keeps for the backward pass."""
        model, layer, family = self.work.model, self.layer, self.work.model.family
        if family is None:
            touched = sum(linear.inputs + linear.outputs for linear in layer.linears) + 4 * model.hidden
            recurrence = 4 * _ESTIMATED_STATES * layer.recurrent
            return _ESTIMATED_COPIES * self.residual_bytes * touched + 2 * self._experts + recurrence + self._scores
        # RMSNorm keeps its input in fp32, and also its output if its weight is trained.
        norm = 4 + (4 if family.fp32_norms else self.residual_bytes) * self.trains_all
        in_parallel = bool(layer.experts.number) and family.rms_norms > 2  # Gemma's experts have norms of their own.
        norms = (family.rms_norms + 4 * in_parallel) * norm * model.hidden or 2 * self.residual_bytes * model.hidden
        per_layer_input = sum(linear.outputs for linear in layer.feed_forward if linear.name == "per_layer_input_gate")
        norms += norm * model.hidden * bool(per_layer_input) + 2 * self.value_bytes * per_layer_input
        masks = 2 * self.value_bytes * model.hidden * family.residual_dropout
        mixer = self._attention if layer.heads else self._linear_attention
        # A tiled MLP keeps only its input.
        mlp = self.residual_bytes * model.hidden if self.execution.tiled_mlp else self._mlp
        return norms + mixer + mlp + masks + self._inputs_of(layer.mixer, model.hidden + layer.q_width + layer.delta[1])

    @property
    def kept_before_mlp(self) -> float:
        return self.kept - (self._mlp if self.work.model.family and not self.execution.tiled_mlp else 0)

    def in_backward(self, sequences: int) -> float:
        """Returns the most that the backward pass adds to `kept`: gradients and temporaries, less what it has freed."""
        layer, hidden, family = self.layer, self.work.model.hidden, self.work.model.family
        _, values, heads = layer.delta
        # Linear attention needs its kernel's buffers or, without the kernel, one example recomputed in fp32.
        state = heads and values * values / heads / _DELTA_CHUNK
        delta = max(
            14 * self.value_bytes * values, 4 * (15 * values + 6 * heads * _DELTA_CHUNK + 3 * state) / sequences
        )
        gate = (family.expert_terms - 3) * layer.experts.ffn if family else 0
        experts = self.residual_bytes * layer.experts.per_token * (3 * hidden + gate)
        normalised_heads = layer.q_width * bool(family and family.head_norms)
        dense = 2 * self.value_bytes * (layer.active_ffn + hidden) + self._scores
        is_gemma4 = bool(family and family.head_norms == 3)  # Its experts run beside its dense block.
        mlp = dense + experts if is_gemma4 else max(dense, experts)
        if self.execution.tiled_mlp:
            # The residual's gradient exists throughout, and the input's is collected from the tiles.
            tile = (self._mlp + mlp) / MLP_TILES + self.residual_bytes * hidden
            norms = (_NORM_GRADIENT_BYTES + 4 * bool(family and family.fp32_norms)) * max(hidden, normalised_heads)
            return max(tile, norms, delta, self._attention_gradients) + self.value_bytes * hidden
        freed = self.value_bytes * 4 * layer.active_ffn
        mixer = max(_NORM_GRADIENT_BYTES * normalised_heads, self._attention_gradients) - freed
        return max(mlp, delta, mixer) + 24 * hidden * is_gemma4

    @property
    def held_bytes(self) -> float:
        """The copies of weights that the forward pass keeps for the backward pass."""
        work, layer = self.work, self.layer
        # A family without a formula may have experts that only PEFT can adapt, which it does on a copy.
        if not work.model.family and (work.quantised_experts or work.expert_adapter_width(layer)):
            return self.value_bytes * work.model.expert_params_in(layer)
        # Without DeepSpeed, the copies of the experts' adapters count among the casts.
        adapters = work.lora_rank * layer.experts.number * work.expert_adapter_width(layer)
        return self.value_bytes * adapters * ParallelLayout.of(self.execution).uses_deepspeed

    @property
    def temporary_bytes(self) -> float:
        """The largest short-lived tensor: a dequantised weight, or the gradient of PEFT's copy of the experts."""
        work = self.work
        largest = max((linear.params for linear in self.layer.linears), default=0)
        has_temporary_experts = work.quantised_experts or (not work.model.family and self.held_bytes > 0)
        experts = 2 / 3 * self.value_bytes * work.model.expert_params_in(self.layer) * has_temporary_experts
        return max(self.value_bytes * largest * work.quantised + 8 * largest * work.dora, experts)

    @property
    def _mlp(self) -> float:
        """The activations that the dense block and the experts keep, if they are not tiled."""
        layer, family = self.layer, self.work.model.family
        assert family
        dense = self.value_bytes * layer.ffn * (family.gelu_terms + 2 * family.gated)
        return dense + self._experts + self._inputs_of(layer.feed_forward, self.work.model.hidden + layer.ffn)

    @property
    def _experts(self) -> float:
        """What the experts keep. Autocast does not reach them, so they work in the residual stream's precision."""
        work, experts, family = self.work, self.layer.experts, self.work.model.family
        is_reread = work.quantised_experts or ParallelLayout.of(self.execution).shards_parameters
        keeps_inputs = self.trains_all or work.lora_experts or is_reread
        terms = (family.expert_terms if family else 8) + keeps_inputs
        return experts.per_token * self.residual_bytes * ((1 + keeps_inputs) * work.model.hidden + terms * experts.ffn)

    @property
    def _uses_flash(self) -> bool:
        fits = self.work.model.packed and self.layer.q_width <= WIDEST_FLASH_HEAD * self.layer.heads
        return fits and self.execution.precision in ("bf16", "fp8") and not self.work.sdpa

    @property
    def _attention(self) -> float:
        layer, family, value_bytes = self.layer, self.work.model.family, self.value_bytes
        assert family
        qk_width = layer.q_width + layer.kv_width
        attended = 2.0 * (layer.q_width + layer.shared_kv_width(self.execution.context_parallel))
        if not self._uses_flash:
            # Each block of a window has its own copy of the keys and values in its reach, on a GPU for every head.
            attended += 4 * layer.q_width * (self.work.model.packed and 0 < layer.window < self.work.seq_len)
            attended *= 1 + family.sinks * SINK_WIDTH * layer.heads / layer.q_width
        kept = value_bytes * (attended + 2 * layer.q_width * family.gated_attention) + self._scores
        # The values are a view of the fused projection, which keeps its queries and keys alive too.
        if len(family.qkv) == 1 and not family.learned_positions:
            kept += value_bytes * qk_width
        if family.head_norms:
            kept += (4 + (4 if family.fp32_norms else value_bytes) * self.trains_all) * qk_width
        return kept + 4 * layer.kv_width * (family.head_norms == 3)

    @property
    def _attention_gradients(self) -> float:
        """The gradients of the attention's output and inputs, with FlashAttention's workspace.

        That holds the queries' gradient in fp32, and where heads share keys, the other two gradients for every head.
        """
        layer = self.layer
        if not layer.heads:
            return 0
        # The deterministic kernel has a copy for each of the GPU's multiprocessors that work on one head.
        copies = math.ceil(_MOST_MULTIPROCESSORS * self.execution.context_parallel / layer.heads)
        workspace = (
            4 * (copies if self.work.deterministic else 1) + 4 * (layer.kv_width < layer.q_width)
        ) * layer.q_width
        gradients = 2 * self.value_bytes * (layer.q_width + layer.kv_width)
        return gradients + workspace - 4 * self.work.model.hidden  # The norm that follows has been freed.

    @property
    def _linear_attention(self) -> float:
        """The activations that linear attention keeps."""
        key_width, values, _ = self.layer.delta
        convolved = 3 * self.value_bytes * (2 * key_width + values)
        # Queries and keys are repeated for each value head.
        repeated = 2 * self.value_bytes * values * (key_width < values)
        return convolved + repeated + (12 + self.residual_bytes + self.value_bytes * self.trains_all) * values

    def _inputs_of(self, linears: tuple[Linear, ...], distinct_width: int) -> float:
        """Returns what these matrices keep if they learn. They share inputs, unless a cast or dropout copies them.

        `distinct_width` is the width of their inputs, with each counted once.
        """
        work, value_bytes = self.work, self.value_bytes
        adapted = [linear for linear in work.adapted(self.layer) if linear in linears]
        separate = sum(linear.inputs for linear in (adapted if work.training.adapter else linears))
        if work.training.adapter and work.lora_dropout:
            inputs = 2 * separate  # Dropout's mask takes one byte on a GPU, but is counted as measured on a CPU.
        else:
            inputs = separate if self.residual_bytes > value_bytes else min(separate, distinct_width)
        dora = 2 * sum(linear.outputs for linear in adapted) * work.dora
        return value_bytes * (inputs + work.lora_rank * len(adapted) + dora)

    @property
    def _scores(self) -> float:
        """The attention matrix, which only eager attention keeps."""
        return (4 + self.value_bytes) * self.layer.heads * self.work.seq_len * self.work.model.eager_attention
