"""What one optimizer step has to compute, apart from the machine that does it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from orchestrator.models.architecture import Architecture, Layer, Linear
from orchestrator.models.config import BNB_4BIT, WIDENED_FORMATS
from orchestrator.models.footprint import MOMENT_BLOCK
from orchestrator.recipe.training import Training
from orchestrator.runs.records.training_inputs import USUAL_SETUP, ModelSetup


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
    setup: ModelSetup = USUAL_SETUP
    new_rows: int = 0  # Of the embeddings, which learn under an adapter too.
    compiled: bool = False
    adamw8bit: bool = False
    headroom: float = 0.2  # On activations and logits, for the allocator's fragmentation.
    fill: float = 1.0  # The share of `seq_len` that a sequence holds on average. Memory ignores it.
    least_ranks: int = 1  # So many ranks are allowed even if the batch leaves some of them idle.
    trained_share: float = 1.0  # Of the tokens. Memory ignores it too: some batch may be all answers.

    @property
    def tokens_per_step(self) -> float:
        return self.batch_size * self.seq_len * self.fill

    @property
    def attended_tokens(self) -> float:
        """At most: an example attends only to itself."""
        return self.seq_len * self.fill / self.training.objective.sides

    @property
    def quantised(self) -> bool:
        return self.training.quantised or (self.training.adapter and self.model.saved_as == BNB_4BIT)

    @property
    def quantised_experts(self) -> bool:
        return self.quantised and self.setup.quantises_experts and bool(self.model.experts)

    @property
    def quantised_params(self) -> int:
        return self.model.linear_params * self.quantised + self.model.expert_params * self.quantised_experts

    @cached_property
    def _targets(self) -> set[str]:
        """Names that match no module count as all, the dearer case."""
        names = {target.rpartition(".")[2] for target in self.lora_targets}
        return names & {linear.name for layer, _ in self.model.kinds for linear in layer.linears}

    def adapted(self, layer: Layer) -> tuple[Linear, ...]:
        """Its linear modules that get adapters."""
        if not self.training.adapter:
            return ()
        usual = layer.mixer if self.model.experts and self.model.family else layer.linears
        if not self.lora_targets or "all-linear" in self.lora_targets:
            return tuple(linear for linear in layer.linears if linear in usual or linear.name in self._targets)
        return tuple(linear for linear in layer.linears if linear.name in self._targets or not self._targets)

    @cached_property
    def trained_params(self) -> int:
        model = self.model
        if not self.training.adapter:
            return model.params - model.tower_params * (not self.training.from_scratch)
        total = self.new_rows * model.hidden * (1 if model.tied else 2)
        for layer, count in model.kinds:
            widths = sum(linear.inputs + linear.outputs for linear in self.adapted(layer))
            widths += layer.experts.number * (2 * model.hidden + 3 * layer.experts.ffn) * self.lora_experts
            total += count * (self.lora_rank * widths + self.dora * sum(each.outputs for each in self.adapted(layer)))
        return total

    @cached_property
    def active_trained_params(self) -> int:
        """Those of an adapter that one token is multiplied by. The experts' are added to their weights first."""
        layers = self.model.kinds
        return self.lora_rank * sum(
            n * (each.inputs + each.outputs) for layer, n in layers for each in self.adapted(layer)
        )

    def caveats(self) -> Iterator[str]:
        model = self.model
        if not model.family:
            source = "its config" if model.file_bytes is None else "its weights' headers"
            yield (
                f"There is no exact formula for {model.model_type:.40}. Its size comes from {source}, and its memory "
                "is a safe estimate, so a smaller GPU may do. `orch bench` measures it."
            )
        if model.saved_as in WIDENED_FORMATS and not self.training.from_scratch:
            then = ", and quantised again in nf4" if self.quantised else ""
            yield f"The weights are saved in {model.saved_as.upper()}, which cannot be trained. They are decoded{then}."
        if self.quantised and model.experts and not self.quantised_experts:
            yield "The experts stay in 16 bits, as they do under ZeRO-3 and where a layer's are too large for 4."

    @property
    def moment_bytes(self) -> int:
        """AdamW's two. Embeddings that are only looked up keep theirs in fp32."""
        model, trained = self.model, self.trained_params
        tables = 0 if self.training.adapter else model.table_params + model.head_params * (not model.tied)
        narrow = (trained - tables) * self.adamw8bit
        return 8 * (trained - narrow) + 2 * narrow + 8 * narrow // MOMENT_BLOCK

    @property
    def checkpoint_bytes(self) -> int:
        """The trained weights in fp32 and their moments; never the frozen base."""
        return 4 * self.trained_params + self.moment_bytes

    @property
    def export_bytes(self) -> int:
        return 4 * self.trained_params if self.training.adapter else 2 * self.model.params

    @property
    def base_bytes(self) -> int:
        """The pretrained weights, as downloaded."""
        return 0 if self.training.from_scratch else self.model.file_bytes or 2 * self.model.params
