"""The dimensions of a decoder model, in the form that the planner needs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from orchestrator.models.families import Family
from orchestrator.models.tower import Tower


class Linear(NamedTuple):
    """The name and the shape of one linear module."""

    name: str
    inputs: int
    outputs: int

    @property
    def params(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer. transformers keeps them as plain tensors, not as linear modules."""

    number: int = 0
    per_token: int = 0
    ffn: int = 0  # This is the width of one expert's feed-forward block.


@dataclass(frozen=True)
class Layer:
    """The dimensions of one decoder layer."""

    mixer: tuple[Linear, ...]  # These are the projections of the attention, or of what takes its place.
    feed_forward: tuple[Linear, ...] = ()
    heads: int = 0  # This counts only the heads of softmax attention.
    q_width: int = 0
    kv_width: int = 0
    ffn: int = 0  # This is the width of the feed-forward block that every token passes through.
    experts: Experts = Experts()
    # For linear attention (DeltaNet), these are the width of the keys, the width of the values, and the heads.
    delta: tuple[int, int, int] = (0, 0, 0)
    other_params: int = 0  # These parameters are in no linear module, such as those of norms and routers.
    recurrent: int = 0  # The state of a recurrent layer has about this many values, if orch has no formula for it.
    window: int = 0  # A token attends to at most this many tokens. Zero means no limit.

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.mixer + self.feed_forward

    @property
    def active_ffn(self) -> int:
        """Returns the feed-forward width that one token passes through, including its experts."""
        return self.ffn + self.experts.per_token * self.experts.ffn

    def shared_kv_width(self, ranks: int) -> int:
        """Returns the keys' width once their heads are repeated to divide among the ranks that share a sequence."""
        kv_heads = self.heads * self.kv_width // (self.q_width or 1)
        return self.kv_width * ranks // math.gcd(ranks, kv_heads)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family | None  # This is None if there is no formula for the model. Its memory is then a safe estimate.
    hidden: int
    kinds: tuple[tuple[Layer, int], ...]  # This pairs each distinct kind of layer with how many the model has.
    vocabulary: int
    tied: bool  # The output matrix shares its weights with the embeddings.
    table_params: int = 0  # This counts position and per-layer embeddings, which are looked up and never multiplied.
    tower_params: int = 0  # Towers, such as a vision encoder, are loaded even if no row needs them.
    tower: Tower | None = None  # This is the vision tower, if orch can run it.
    packed: bool = True  # The trainer can pack several examples into one sequence.
    most_context_ranks: int = 1  # The ranks that share a sequence must be a divisor of this.
    caps_logits: bool = False
    eager_attention: bool = False
    saved_as: str | None = None  # If the weights were saved quantised, this names their format.
    file_bytes: int | None = None  # This is the size of the stored weights, if their headers were read.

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
        """Each expert has three matrices: gate, up and down."""
        return 3 * self.hidden * layer.experts.ffn * layer.experts.number

    @cached_property
    def expert_params(self) -> int:
        return sum(count * self.expert_params_in(layer) for layer, count in self.kinds)

    @cached_property
    def most_expert_params(self) -> int:
        """Returns the most parameters that the experts of one layer have."""
        return max(self.expert_params_in(layer) for layer, _ in self.kinds)

    @cached_property
    def largest_layer_params(self) -> int:
        sizes = (
            self.expert_params_in(layer) + sum(linear.params for linear in layer.linears) for layer, _ in self.kinds
        )
        return max(sizes)

    @property
    def state_bytes(self) -> int:
        """The size in fp32 of the state that one conversation has in the recurrent layers, whatever its length."""
        sizes = (
            (layer.delta[1] ** 2 // max(1, layer.delta[2]) + layer.recurrent, count) for layer, count in self.kinds
        )
        return 4 * sum(values * count for values, count in sizes)

    def cache_bytes(self, tokens: int) -> int:
        """Returns what one conversation of this length keeps while it is answered: keys, values and any state."""
        return self.state_bytes + 4 * sum(
            count * layer.kv_width * min(tokens, layer.window or tokens) for layer, count in self.kinds
        )

    @property
    def head_params(self) -> int:
        return self.vocabulary * self.hidden

    @cached_property
    def body_params(self) -> int:
        """Returns the number of parameters in the decoder layers."""
        return self.linear_params + self.expert_params + sum(count * layer.other_params for layer, count in self.kinds)

    @cached_property
    def active_body_params(self) -> int:
        """Returns the number of the layers' parameters that one token is multiplied by."""
        chosen = sum(
            count * 3 * self.hidden * layer.experts.ffn * layer.experts.per_token for layer, count in self.kinds
        )
        return self.body_params - self.expert_params + chosen

    @cached_property
    def active_mlp_params(self) -> int:
        """Returns the part of `active_body_params` that lies outside the attention."""
        mixers = sum(count * linear.params for layer, count in self.kinds for linear in layer.mixer)
        return self.active_body_params - mixers

    @cached_property
    def non_layer_params(self) -> int:
        """Returns the number of parameters outside the decoder layers: embeddings, output, final norm and towers."""
        return self.head_params * (1 if self.tied else 2) + self.hidden + self.table_params + self.tower_params

    @property
    def params(self) -> int:
        return self.body_params + self.non_layer_params
