"""Reads the numbers in a config's text part, whichever keys the architecture uses for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.messages.errors import InputError

_MAX_DIMENSION = 10**8
_MAX_LAYERS = 10_000
SPELLINGS = {
    "hidden": ("hidden_size", "n_embd", "d_model", "n_embed", "emb_dim"),
    "layers": ("decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "heads": ("decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim", "kv_channels"),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim"),
    "vocabulary": ("vocab_size",),
    "positions": ("n_positions", "max_position_embeddings"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "per_token": ("num_experts_per_tok", "experts_per_token", "top_k_experts", "num_experts_per_token", "moe_topk"),
    "expert_ffn": ("moe_intermediate_size", "expert_ffn_hidden_size"),
    "state": ("state_size", "ssm_state_size", "mamba_d_state"),
}
# The planner reads these keys too, so support.json holds their defaults.
OTHER_KEYS = (
    *("tie_word_embeddings", "is_encoder_decoder", "is_decoder", "multi_query", "expansion_ratio"),
    *("shared_expert_intermediate_size", "intermediate_size_mlp", "interleave_moe_layer_step"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    *("hidden_size_per_layer_input", "vocab_size_per_layer_input", "attention_k_eq_v"),
)


@dataclass(frozen=True)
class Dimensions:
    """A config's settings, with checked access to its numbers. `source` names the model in error messages."""

    given: Mapping[str, Any]
    source: str

    def find(self, *names: str) -> int:
        """Returns the value of the first key that is set, or 0. A name in SPELLINGS stands for all its spellings."""
        keys = (key for name in names for key in SPELLINGS.get(name, (name,)))
        key = next((key for key in keys if self.given.get(key) is not None), None)
        value = self.given[key] if key else 0
        # Some configs give a value for each layer.
        if isinstance(value, list) and all(type(item) is int for item in value):
            value = max(value, default=0)
        maximum = _MAX_LAYERS if key in SPELLINGS["layers"] else _MAX_DIMENSION
        if type(value) not in (int, float) or not 0 <= value <= maximum or value != int(value):
            raise InputError(f"{self.source}: {key} must be a whole number of a plausible size, not {value!r:.40}.")
        return int(value)

    def need(self, name: str) -> int:
        """Returns the value as `find` does, but raises InputError if it is missing or 0."""
        if value := self.find(name):
            return value
        raise InputError(f"{self.source}: its config.json gives no {' or '.join(SPELLINGS.get(name, (name,))[:2])}.")

    def listed(self, key: str) -> list[Any] | None:
        """Returns the key's value if that is a list, and otherwise None."""
        value = self.given.get(key)
        return value if isinstance(value, list) else None

    def replace(self, changes: Mapping[str, Any]) -> "Dimensions":
        return replace(self, given={**self.given, **changes})


def kv_cache_bytes(model: Dimensions, tokens: int) -> int:
    """Returns the size of one conversation's KV cache in 16 bits."""
    heads = model.find("heads")
    width = 2 * (model.find("kv_heads") or heads) * (model.find("head_dim") or model.find("hidden") // (heads or 1))
    if latent := model.find("kv_lora_rank"):
        width = latent + model.find("qk_rope_head_dim")
    cached_tokens = {"full_attention": tokens, "sliding_attention": min(tokens, model.find("sliding_window") or tokens)}
    kinds = model.listed("layer_types") or ["full_attention"] * model.find("layers")
    return 2 * width * sum(cached_tokens.get(kind, 0) for kind in kinds)
