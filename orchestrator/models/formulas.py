"""The layers of a known family, from its config alone."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.models.architecture import Experts, Layer, Linear
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.families import Family


def layers_by_formula(keys: Dimensions, family: Family) -> Iterator[Layer]:
    hidden, kind, types = keys.need("hidden"), keys.given["model_type"], keys.listed("layer_types") or []
    for index in range(keys.need("layers")):
        layer_type = types[index] if index < len(types) else _usual_type(keys, index)
        own = _gemma4_layer(keys, index, layer_type) if kind.startswith("gemma4") else keys
        ffn, experts = _feed_forward(own, index)
        dense = [*_split(family.up, hidden, (ffn,) * (1 + family.gated)), Linear(family.down, ffn, hidden)] * bool(ffn)
        if side := own.find("hidden_size_per_layer_input"):
            dense += [Linear("per_layer_input_gate", hidden, side), Linear("per_layer_projection", side, hidden)]
        other_params = hidden * (max(2, family.rms_norms) + experts.number + side)
        mixer = _delta(own) if layer_type == "linear_attention" else _attention(own, family)
        yield replace(mixer, feed_forward=tuple(dense), ffn=ffn, experts=experts, other_params=other_params)


def _usual_type(keys: Dimensions, index: int) -> str:
    kind, ordinal = keys.given["model_type"], index + 1
    if kind.startswith("qwen3_5") and ordinal % (keys.find("full_attention_interval") or 4):
        return "linear_attention"
    local = kind.startswith("gemma4") and ordinal % 6 and ordinal < keys.need("layers")
    return "sliding_attention" if local else "full_attention"


def _split(names: tuple[str, ...], inputs: int, widths: tuple[int, ...]) -> list[Linear]:
    fused = widths if len(names) == len(widths) else (sum(widths),)
    return [Linear(name, inputs, width) for name, width in zip(names, fused, strict=True)]


def _attention(keys: Dimensions, family: Family) -> Layer:
    hidden, heads = keys.need("hidden"), keys.need("heads")
    single = keys.given.get("multi_query") and not keys.given.get("new_decoder_architecture")
    head_dim = keys.find("head_dim") or max(1, hidden // heads)
    q_width, kv_width = heads * head_dim, (1 if single else keys.find("kv_heads") or heads) * head_dim
    projections = _split(family.qkv, hidden, (q_width * (1 + family.gated_attention), kv_width, kv_width))
    mixer = *projections[: keys.find("projections") or 3], Linear(family.out, q_width, hidden)
    return Layer(mixer, heads=heads, q_width=q_width, kv_width=kv_width)


def _delta(keys: Dimensions) -> Layer:
    hidden, heads = keys.need("hidden"), keys.need("linear_num_value_heads")
    key_width = keys.need("linear_num_key_heads") * keys.need("linear_key_head_dim")
    values = heads * keys.need("linear_value_head_dim")
    names = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
    mixer = *_split(names, hidden, (2 * key_width + values, values, heads, heads)), Linear("out_proj", values, hidden)
    return Layer(mixer, delta=(key_width, values, heads))


def _gemma4_layer(keys: Dimensions, index: int, layer_type: str) -> Dimensions:
    """Global layers have wider heads, and may use their keys as values. Late layers may borrow both."""
    by_layer, changes = keys.given.get("per_layer_config"), {}
    if layer_type == "full_attention":
        changes["head_dim"] = 0 if isinstance(by_layer, dict) else keys.find("global_head_dim") or 512
        if keys.given.get("attention_k_eq_v"):
            changes |= {"projections": 2, "num_key_value_heads": keys.find("num_global_key_value_heads")}
    if isinstance(by_layer, dict):
        own = next((each for key, each in by_layer.items() if str(key).lstrip("0") == str(index or "")), None)
        changes |= own if isinstance(own, dict) else {}
    if index >= keys.need("layers") - keys.find("num_kv_shared_layers"):
        wide = 1 + bool(keys.given.get("use_double_wide_mlp"))
        changes |= {"projections": 1, "intermediate_size": wide * keys.need("ffn")}
    return keys.replace({key: value for key, value in changes.items() if value})


def _feed_forward(keys: Dimensions, index: int) -> tuple[int, Experts]:
    kind, number = keys.given["model_type"], keys.find("experts")
    ffn = keys.find("ffn") or (keys.find("expansion_ratio") or 4) * keys.need("hidden")
    step, sparse = keys.find("interleave_moe_layer_step", "decoder_sparse_step") or 1, keys.listed("moe_layers")
    is_dense = (index + 1) % step if sparse is None else index not in sparse
    is_dense = is_dense or index in (keys.listed("mlp_only_layers") or ())
    if not number or is_dense or (kind.startswith("gemma4") and not keys.given.get("enable_moe_block")):
        return keys.find("intermediate_size_mlp") or ffn, Experts()
    experts = Experts(number, min(number, keys.need("per_token")), keys.find("expert_ffn") or ffn)
    return ffn if kind.startswith(("gemma4", "llama4")) else keys.find("shared_expert_intermediate_size"), experts
