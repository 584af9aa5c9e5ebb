"""A decoder's dimensions, as the planner needs them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from orchestrator.models.families import Family


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int

    @property
    def params(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Experts:
    """transformers keeps them as plain tensors, not as linear modules."""

    number: int = 0
    per_token: int = 0
    ffn: int = 0


@dataclass(frozen=True)
class Layer:
    mixer: tuple[Linear, ...]  # Of the attention, or of what stands in for it.
    feed_forward: tuple[Linear, ...] = ()
    heads: int = 0  # Of softmax attention.
    q_width: int = 0
    kv_width: int = 0
    ffn: int = 0  # The width of the feed-forward block that every token passes.
    experts: Experts = Experts()
    delta: tuple[int, int, int] = (0, 0, 0)  # Linear attention: its keys' width, its values' width, and its heads.
    other_params: int = 0
    recurrent: int = 0  # In an estimate: the values in a recurrence's state.

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.mixer + self.feed_forward

    @property
    def active_ffn(self) -> int:
        return self.ffn + self.experts.per_token * self.experts.ffn


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family | None  # None where there is no formula for it, and its memory is a safe estimate.
    hidden: int
    kinds: tuple[tuple[Layer, int], ...]  # Each kind of layer, and how many there are.
    vocabulary: int
    tied: bool
    table_params: int = 0  # Embeddings of positions, or for each layer: looked up, and never multiplied.
    tower_params: int = 0  # Loaded and frozen, but never run.
    packed: bool = True
    caps_logits: bool = False
    eager_attention: bool = False
    saved_as: str | None = None  # The format of quantised weights.
    file_bytes: int | None = None  # Where the weights' headers were read.

    @cached_property
    def layers(self) -> int:
        return sum(count for _, count in self.kinds)

    @cached_property
    def experts(self) -> int:
        return max(layer.experts.number for layer, _ in self.kinds)

    @cached_property
    def linear_params(self) -> int:
        return sum(count * linear.params for layer, count in self.kinds for linear in layer.linears)

    def expert_params_in(self, layer: Layer) -> int:
        return 3 * self.hidden * layer.experts.ffn * layer.experts.number

    @cached_property
    def expert_params(self) -> int:
        return sum(count * self.expert_params_in(layer) for layer, count in self.kinds)

    @property
    def head_params(self) -> int:
        return self.vocabulary * self.hidden

    @cached_property
    def body_params(self) -> int:
        return self.linear_params + self.expert_params + sum(count * layer.other_params for layer, count in self.kinds)

    @cached_property
    def active_body_params(self) -> int:
        """Those that one token is multiplied by."""
        chosen = sum(count * 3 * self.hidden * each.experts.ffn * each.experts.per_token for each, count in self.kinds)
        return self.body_params - self.expert_params + chosen

    @cached_property
    def end_params(self) -> int:
        """All but the layers."""
        return self.head_params * (1 if self.tied else 2) + self.hidden + self.table_params + self.tower_params

    @property
    def params(self) -> int:
        return self.body_params + self.end_params
