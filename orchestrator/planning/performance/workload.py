"""Describes what one optimizer step has to compute, whatever machine runs it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from orchestrator.models.architecture import Architecture, Layer, Linear
from orchestrator.models.config import BNB_4BIT, DEQUANTISED_FORMATS
from orchestrator.models.footprint import MOMENT_BLOCK
from orchestrator.models.tower import Tower
from orchestrator.recipe.training import Training
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP, ImageCounts, ModelSetup


@dataclass(frozen=True)
class SamplingWork:
    """What a step samples before it trains. The workload's sequences are the prompts with their answers."""

    new_tokens: int
    samples: int  # Each prompt gets this many answers.
    uses_vllm: bool = False
    teacher: Architecture | None = None


@dataclass(frozen=True)
class ImageWork:
    tower: Tower
    counts: ImageCounts
    share: float  # An average sequence has this share of the counted images.
    learns: bool


@dataclass(frozen=True)
class Workload:
    model: Architecture
    training: Training
    seq_len: int
    batch_size: int
    lora_rank: int = 16
    lora_dropout: float = 0.05
    lora_targets: tuple[str, ...] = ()
    lora_experts: bool = False
    dora: bool = False
    setup: ModelSetup = DEFAULT_SETUP
    new_rows: int = 0  # This many embedding rows are trained even under an adapter.
    compiled: bool = False
    fused: bool = False  # Liger's kernels compute the norms, activations and rotary embeddings.
    adamw8bit: bool = False
    sdpa: bool = False  # The recipe rules FlashAttention's variable-length kernel out.
    deterministic: bool = False
    headroom: float = 0.2  # This margin on activations and logits covers the allocator's fragmentation.
    fill: float = 1.0  # A sequence holds this share of `seq_len` on average. Memory is planned for full sequences.
    # A job has no more ranks than its batch has sequences. If orch chose the batch, this many are allowed anyway.
    ranks_always_allowed: int = 1
    # This share of the tokens is trained. Memory is planned for all, since a batch may be all answers.
    trained_share: float = 1.0
    sampling: SamplingWork | None = None
    images: ImageWork | None = None

    @property
    def tokens_per_step(self) -> float:
        return self.batch_size * self.seq_len * self.fill

    @property
    def attended_tokens(self) -> float:
        """An upper bound on an example's length, and so on how many tokens a token attends to."""
        return self.seq_len * self.fill / self.training.objective.sides

    @cached_property
    def quantised(self) -> bool:
        return self.training.quantised or (self.training.adapter and self.model.saved_as == BNB_4BIT)

    @property
    def quantised_experts(self) -> bool:
        return self.quantised and self.setup.quantises_experts and bool(self.model.experts)

    @cached_property
    def quantised_params(self) -> int:
        return self.model.linear_params * self.quantised + self.model.expert_params * self.quantised_experts

    @cached_property
    def _targets(self) -> set[str]:
        """The names in `lora.targets` that the model has. If it has none of them, all modules count as adapted."""
        names = {target.rpartition(".")[2] for target in self.lora_targets}
        return names & {linear.name for layer, _ in self.model.kinds for linear in layer.linears}

    def adapted(self, layer: Layer) -> tuple[Linear, ...]:
        """Returns the layer's linear modules that get adapters."""
        if not self.training.adapter:
            return ()
        # A known mixture of experts adapts only its attention by default.
        by_default = layer.mixer if self.model.experts and self.model.family else layer.linears
        if not self.lora_targets or "all-linear" in self.lora_targets:
            return tuple(linear for linear in layer.linears if linear in by_default or linear.name in self._targets)
        return tuple(linear for linear in layer.linears if linear.name in self._targets or not self._targets)

    @cached_property
    def trained_params(self) -> int:
        model = self.model
        tower = self.images.tower if self.images and self.images.learns else None
        if not self.training.adapter:
            frozen = model.tower_params - (tower.params if tower else 0)
            return model.params - frozen * (not self.training.from_scratch)
        total = self.new_rows * model.hidden * (1 if model.tied else 2)
        total += self.lora_rank * tower.layers * tower.adapted_width if tower else 0
        for layer, count in model.kinds:
            widths = sum(linear.inputs + linear.outputs for linear in self.adapted(layer))
            widths += layer.experts.number * self.expert_adapter_width(layer)
            total += count * (
                self.lora_rank * widths + self.dora * sum(linear.outputs for linear in self.adapted(layer))
            )
        return total

    @cached_property
    def active_trained_params(self) -> int:
        """The adapter parameters that a token is multiplied by."""
        return self.lora_rank * sum(count * self.adapted_width(layer) for layer, count in self.model.kinds)

    def adapted_width(self, layer: Layer) -> int:
        """Returns the inputs and outputs, added up, of all the adapters that one token passes in a layer."""
        linears = sum(linear.inputs + linear.outputs for linear in self.adapted(layer))
        return linears + layer.experts.per_token * self.expert_adapter_width(layer)

    def expert_adapter_width(self, layer: Layer) -> int:
        """Returns the inputs and outputs, added up, of one expert's two adapters."""
        is_adapted = self.training.adapter and self.lora_experts and layer.experts.number
        return 2 * self.model.hidden + 3 * layer.experts.ffn if is_adapted else 0

    def caveats(self) -> Iterator[str]:
        """Yields notes for the user on how this model is estimated or loaded."""
        model = self.model
        if not model.family:
            source = "its config" if model.file_bytes is None else "its weights' headers"
            yield (
                f"There is no exact formula for {model.model_type:.40}. Its size comes from {source}, and its memory "
                "is a safe estimate, so a smaller GPU may do. `orch bench` measures it."
            )
        if model.saved_as in DEQUANTISED_FORMATS and not self.training.from_scratch:
            more = ", and quantised again in nf4" if self.quantised else ""
            yield f"The weights are saved in {model.saved_as.upper()}, which cannot be trained. They are decoded{more}."
        if self.sampling:
            yield f"Every answer counts as {self.sampling.new_tokens:,} tokens long. Shorter ones take less time."
        if self.quantised and model.experts and not self.quantised_experts:
            yield "The experts stay in 16 bits, as they do under ZeRO-3 and where a layer's are too large for 4."

    @property
    def trained_table_params(self) -> int:
        """The parameters of the trained embedding tables that are only looked up, and not tied to the output."""
        model = self.model
        return 0 if self.training.adapter else model.table_params + model.head_params * (not model.tied)

    @property
    def moment_bytes(self) -> int:
        """The size of AdamW's two moments. Embedding tables keep fp32 moments."""
        trained = self.trained_params
        in_8_bits = (trained - self.trained_table_params) * self.adamw8bit
        return 8 * (trained - in_8_bits) + 2 * in_8_bits + 8 * in_8_bits // MOMENT_BLOCK

    @cached_property
    def checkpoint_bytes(self) -> int:
        """The size of the trained weights in fp32 and their moments. The frozen base is never saved."""
        return 4 * self.trained_params + self.moment_bytes

    @property
    def export_bytes(self) -> int:
        return 4 * self.trained_params if self.training.adapter else 2 * self.model.params

    @property
    def teacher(self) -> Architecture | None:
        return self.sampling.teacher if self.sampling else None

    @property
    def teacher_bytes(self) -> int:
        """The size of the teacher's weights, as downloaded."""
        return self.teacher.file_bytes or 2 * self.teacher.params if self.teacher else 0

    @property
    def base_bytes(self) -> int:
        """The size of the pretrained weights, as downloaded."""
        return 0 if self.training.from_scratch else self.model.file_bytes or 2 * self.model.params
