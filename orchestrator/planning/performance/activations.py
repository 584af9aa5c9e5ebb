"""Estimates the memory that one layer holds in a step, beyond its weights.

Sizes are in bytes per token, except in the properties whose names end in `_bytes`.
"""

from dataclasses import dataclass

from orchestrator.models.architecture import Layer
from orchestrator.models.footprint import SINK_WIDTH
from orchestrator.planning.performance.workload import Workload

_DELTA_CHUNK = 64  # Linear attention's delta rule works on chunks of this many tokens.
# A layer of an unknown model family is assumed to keep this many copies of each matrix's inputs and outputs, and this
# many fp32 copies of a recurrence's state.
_ESTIMATED_COPIES = 6
_ESTIMATED_STATES = 6


@dataclass(frozen=True)
class LayerMemory:
    work: Workload
    layer: Layer
    value_bytes: int  # A value in a matrix product takes this many bytes.
    residual_bytes: int  # A value in the residual stream takes this many bytes.

    @property
    def trains_all(self) -> bool:
        return not self.work.training.adapter

    @property
    def kept(self) -> float:
        """The activations that the forward pass keeps for the backward pass."""
        model, layer, family = self.work.model, self.layer, self.work.model.family
        # Autocast does not reach the experts, which therefore work in the residual stream's precision.
        terms = (family.expert_terms if family else 8) + self.trains_all
        experts = (
            layer.experts.per_token
            * self.residual_bytes
            * ((1 + self.trains_all) * model.hidden + terms * layer.experts.ffn)
        )
        if family is None:
            touched = sum(linear.inputs + linear.outputs for linear in layer.linears) + 4 * model.hidden
            recurrence = 4 * _ESTIMATED_STATES * layer.recurrent
            return _ESTIMATED_COPIES * self.residual_bytes * touched + 2 * experts + recurrence + self._scores
        # RMSNorm keeps its input in fp32, and also its output if its weight is trained.
        norm = 4 + (4 if family.fp32_norms else self.residual_bytes) * self.trains_all
        in_parallel = bool(layer.experts.number) and family.rms_norms > 2  # Gemma's experts have norms of their own.
        norms = (family.rms_norms + 4 * in_parallel) * norm * model.hidden or 2 * self.residual_bytes * model.hidden
        per_layer_input = sum(linear.outputs for linear in layer.feed_forward if linear.name == "per_layer_input_gate")
        norms += norm * model.hidden * bool(per_layer_input) + 2 * self.value_bytes * per_layer_input
        feed_forward = self.value_bytes * layer.ffn * (family.gelu_terms + 2 * family.gated)
        masks = 2 * self.value_bytes * model.hidden * family.residual_dropout
        mixer = self._attention if layer.heads else self._linear_attention
        return norms + mixer + feed_forward + experts + masks + self._inputs + self._dora

    def in_backward(self, sequences: int) -> float:
        """Returns the size of the activations' gradients that exist at once in the backward pass."""
        layer, hidden, family = self.layer, self.work.model.hidden, self.work.model.family
        _, values, heads = layer.delta
        # Linear attention needs its kernel's buffers or, without the kernel, one example recomputed in fp32.
        state = heads and values * values / heads / _DELTA_CHUNK
        delta = max(
            14 * self.value_bytes * values, 4 * (15 * values + 6 * heads * _DELTA_CHUNK + 3 * state) / sequences
        )
        gate = (family.expert_terms - 3) * layer.experts.ffn if family else 0
        experts = self.residual_bytes * layer.experts.per_token * (3 * hidden + gate)
        head_norms = 16 * layer.q_width * bool(family and family.head_norms) - self.value_bytes * 4 * layer.active_ffn
        dense = 2 * self.value_bytes * (layer.active_ffn + hidden) + self._scores
        # This was measured for Gemma 4, whose experts run beside its dense block.
        if family and family.head_norms == 3:
            return max(head_norms, dense + experts) + 24 * hidden
        return max(delta, experts, head_norms, dense)

    @property
    def decoded_bytes(self) -> float:
        """The expert weights that are dequantised or adapted in the forward pass, and kept for the backward pass."""
        work = self.work
        is_materialised = work.quantised_experts or (work.training.adapter and work.lora_experts)
        return self.value_bytes * work.model.expert_params_in(self.layer) * is_materialised

    @property
    def temporary_bytes(self) -> float:
        """The largest short-lived tensor: a dequantised weight, or the gradient of experts that have adapters."""
        work = self.work
        largest = max((linear.params for linear in self.layer.linears), default=0)
        experts = 2 / 3 * self.decoded_bytes * work.lora_experts
        return max(self.value_bytes * largest * work.quantised + 8 * largest * work.dora, experts)

    @property
    def _attention(self) -> float:
        layer, family, value_bytes = self.layer, self.work.model.family, self.value_bytes
        assert family
        qk_width = layer.q_width + layer.kv_width
        padding = 1 + family.sinks * SINK_WIDTH * layer.heads / layer.q_width
        kept = (
            2 * value_bytes * qk_width * padding
            + self._scores
            + 2 * value_bytes * layer.q_width * family.gated_attention
        )
        # The values are a view of the fused projection, which keeps its queries and keys alive too.
        if len(family.qkv) == 1 and not family.learned_positions:
            kept += value_bytes * qk_width
        if family.head_norms:
            kept += (4 + (4 if family.fp32_norms else value_bytes) * self.trains_all) * qk_width
        return kept + 4 * layer.kv_width * (family.head_norms == 3)

    @property
    def _linear_attention(self) -> float:
        """The activations that linear attention keeps."""
        key_width, values, _ = self.layer.delta
        convolved = 3 * self.value_bytes * (2 * key_width + values)
        # Queries and keys are repeated for each value head.
        repeated = 2 * self.value_bytes * values * (key_width < values)
        return convolved + repeated + (12 + self.residual_bytes + self.value_bytes * self.trains_all) * values

    @property
    def _inputs(self) -> float:
        """The inputs that trained matrices keep. Projections share one input, unless a cast or dropout copies it."""
        work, layer, value_bytes = self.work, self.layer, self.value_bytes
        adapted = work.adapted(layer)
        linears = adapted if work.training.adapter else layer.linears
        separate = sum(linear.inputs for linear in linears)
        if work.training.adapter and work.lora_dropout:
            # Dropout keeps a mask too. It takes one byte on a GPU, but two are counted, as measured on a CPU.
            return value_bytes * (2 * separate + work.lora_rank * len(linears))
        shared = min(separate, 2 * work.model.hidden + layer.q_width + layer.delta[1] + layer.ffn)
        return value_bytes * (
            (separate if self.residual_bytes > value_bytes else shared) + work.lora_rank * len(adapted)
        )

    @property
    def _dora(self) -> float:
        return 2 * self.value_bytes * sum(linear.outputs for linear in self.work.adapted(self.layer)) * self.work.dora

    @property
    def _scores(self) -> float:
        """The attention matrix, which only eager attention keeps."""
        return (4 + self.value_bytes) * self.layer.heads * self.work.seq_len * self.work.model.eager_attention
