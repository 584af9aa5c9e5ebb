"""Works out a model's layers: by formula for a known family, or else from its weights' headers or its config."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from orchestrator.models.architecture import Experts, Layer, Linear
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.families import Family
from orchestrator.models.parts import is_attention, is_expert, layer_number
from orchestrator.models.weights import StoredTensor

_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_WINDOW_IN_EVERY_LAYER = ("mistral", "ministral3", "mixtral", "phi3")  # They have one if their config gives its size.


def layers_by_formula(config: Dimensions, family: Family) -> Iterator[Layer]:
    """Yields the layers of a model of a known family, from its config alone."""
    hidden, kind, types = (config.need("hidden"), config.given["model_type"], config.listed("layer_types") or [])
    for index in range(config.need("layers")):
        layer_type = types[index] if index < len(types) else _default_layer_type(config, index)
        layer = _gemma4_layer(config, index, layer_type) if kind.startswith("gemma4") else config
        ffn, experts = _feed_forward(layer, index)
        dense = [
            *_projections(family.up, hidden, (ffn,) * (1 + family.gated)),
            Linear(family.down, ffn, hidden),
        ] * bool(ffn)
        if input_width := layer.find("hidden_size_per_layer_input"):
            dense += [
                Linear("per_layer_input_gate", hidden, input_width),
                Linear("per_layer_projection", input_width, hidden),
            ]
        other_params = hidden * (max(2, family.rms_norms) + experts.number + input_width)
        mixer = _linear_attention(layer) if layer_type == "linear_attention" else _attention(layer, family)
        window = layer.find(_WINDOW_KEYS[layer_type]) if layer_type in _WINDOW_KEYS else 0
        yield replace(
            mixer, feed_forward=tuple(dense), ffn=ffn, experts=experts, other_params=other_params, window=window
        )


def _default_layer_type(config: Dimensions, index: int) -> str:
    kind, ordinal = config.given["model_type"], index + 1
    if kind.startswith("qwen3_5") and ordinal % (config.find("full_attention_interval") or 4):
        return "linear_attention"
    local = kind.startswith("gemma4") and ordinal % 6 and ordinal < config.need("layers")
    local = local or (kind == "gemma3_text" and ordinal % (config.find("sliding_window_pattern") or 6))
    local = local or (kind == "gpt_oss" and ordinal % 2) or kind in _WINDOW_IN_EVERY_LAYER
    return "sliding_attention" if local else "full_attention"


def _projections(names: tuple[str, ...], inputs: int, widths: tuple[int, ...]) -> list[Linear]:
    """Returns a linear module for each width, or one fused module if there is only one name."""
    fused = widths if len(names) == len(widths) else (sum(widths),)
    return [Linear(name, inputs, width) for name, width in zip(names, fused, strict=True)]


def _attention(config: Dimensions, family: Family) -> Layer:
    hidden, heads = config.need("hidden"), config.need("heads")
    single = config.given.get("multi_query") and not config.given.get("new_decoder_architecture")
    head_dim = config.find("head_dim") or max(1, hidden // heads)
    q_width, kv_width = heads * head_dim, (1 if single else config.find("kv_heads") or heads) * head_dim
    projections = _projections(family.qkv, hidden, (q_width * (1 + family.gated_attention), kv_width, kv_width))
    mixer = *projections[: config.find("projections") or 3], Linear(family.out, q_width, hidden)
    return Layer(mixer, heads=heads, q_width=q_width, kv_width=kv_width)


def _linear_attention(config: Dimensions) -> Layer:
    hidden, heads = config.need("hidden"), config.need("linear_num_value_heads")
    key_width = config.need("linear_num_key_heads") * config.need("linear_key_head_dim")
    values = heads * config.need("linear_value_head_dim")
    names = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
    mixer = (
        *_projections(names, hidden, (2 * key_width + values, values, heads, heads)),
        Linear("out_proj", values, hidden),
    )
    return Layer(mixer, delta=(key_width, values, heads))


def _gemma4_layer(config: Dimensions, index: int, layer_type: str) -> Dimensions:
    """Returns the dimensions of one Gemma 4 layer.

    Global layers have wider heads, and may use their keys as values. Late layers may reuse an earlier layer's keys
    and values. `projections` is our own key, which counts how many of the query, key and value projections exist.
    """
    by_layer, changes = config.given.get("per_layer_config"), {}
    if layer_type == "full_attention":
        changes["head_dim"] = 0 if isinstance(by_layer, dict) else config.find("global_head_dim") or 512
        if config.given.get("attention_k_eq_v"):
            changes |= {"projections": 2, "num_key_value_heads": config.find("num_global_key_value_heads")}
    if isinstance(by_layer, dict):
        overrides = next(
            (settings for key, settings in by_layer.items() if str(key).lstrip("0") == str(index or "")), None
        )
        changes |= overrides if isinstance(overrides, dict) else {}
    if index >= config.need("layers") - config.find("num_kv_shared_layers"):
        wide = 1 + bool(config.given.get("use_double_wide_mlp"))
        changes |= {"projections": 1, "intermediate_size": wide * config.need("ffn")}
    return config.replace({key: value for key, value in changes.items() if value})


def _feed_forward(config: Dimensions, index: int) -> tuple[int, Experts]:
    """Returns the width of a layer's dense or shared feed-forward block, and the layer's routed experts."""
    kind, number = config.given["model_type"], config.find("experts")
    ffn = config.find("ffn") or (config.find("expansion_ratio") or 4) * config.need("hidden")
    step, sparse = (config.find("interleave_moe_layer_step", "decoder_sparse_step") or 1, config.listed("moe_layers"))
    is_dense = (index + 1) % step if sparse is None else index not in sparse
    is_dense = is_dense or index in (config.listed("mlp_only_layers") or ())
    if not number or is_dense or (kind.startswith("gemma4") and not config.given.get("enable_moe_block")):
        return config.find("intermediate_size_mlp") or ffn, Experts()
    experts = Experts(number, min(number, config.need("per_token")), config.find("expert_ffn") or ffn)
    return ffn if kind.startswith(("gemma4", "llama4")) else config.find("shared_expert_intermediate_size"), experts


_USUAL_HEAD_DIM = 64
_USUAL_STATE_SIZE = 16
_DEFAULT_EXPERTS_PER_TOKEN = 8  # A token is assumed to use this many experts, if the config does not say.
# A 3-D tensor is a convolution's if one of its last two dimensions is at most this, and otherwise holds experts.
_MAX_CONVOLUTION_WIDTH = 8
_RECURRENT_TENSORS = ("A_log", "time_decay", "dt_bias", "recurrent_param")


def layers_from_headers(config: Dimensions, tensors: Mapping[str, StoredTensor]) -> Iterator[Layer]:
    """Estimates each layer from the shapes of its tensors. `tensors` holds only those in the text model's layers."""
    by_layer: dict[int | None, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        by_layer[layer_number(name)][name] = tensor
    hidden = config.need("hidden")
    for members in by_layer.values():
        routed = {name: tensor.params for name, tensor in members.items() if _is_routed(name, tensor)}
        matrices = {name: tensor for name, tensor in members.items() if len(tensor.shape) == 2 and name not in routed}
        mixer = tuple(
            _linear_from_tensor(name, tensor, hidden) for name, tensor in matrices.items() if is_attention(name)
        )
        dense = tuple(
            _linear_from_tensor(name, tensor, hidden) for name, tensor in matrices.items() if not is_attention(name)
        )
        experts = _estimate_experts(config, sum(routed.values()))
        counted = sum(linear.params for linear in mixer + dense) + 3 * hidden * experts.ffn * experts.number
        other_params = sum(tensor.params for tensor in members.values()) - counted
        yield _estimate_layer(
            config,
            mixer,
            dense,
            experts,
            other_params,
            recurs=any(name.endswith(_RECURRENT_TENSORS) for name in members),
        )


def layers_from_config(config: Dimensions, scale: float) -> Iterator[Layer]:
    """Estimates the layers as Llama's, made heavier by `scale`. In a mixture of experts, every layer has experts."""
    hidden, number = config.need("hidden"), config.find("experts")
    width = max(hidden, config.find("heads") * config.find("head_dim"))
    ffn = config.find("ffn") or 4 * hidden
    mixer = *(Linear(name, hidden, width) for name in ("q_proj", "k_proj", "v_proj")), Linear("o_proj", width, hidden)
    dense = Linear("gate_proj", hidden, ffn), Linear("up_proj", hidden, ffn), Linear("down_proj", ffn, hidden)
    experts = _estimate_experts(config, math.ceil(scale * number * 3 * hidden * (config.find("expert_ffn") or ffn)))
    other_params = math.ceil((scale - 1) * sum(linear.params for linear in mixer + dense))
    layer = _estimate_layer(
        config, mixer, dense, experts, other_params, recurs=bool(config.find("state", "linear_key_head_dim"))
    )
    pattern = config.listed("layers_block_type") or str(config.given.get("hybrid_override_pattern") or "")
    yield from [layer] * (config.find("layers") or len(pattern) or config.need("layers"))


def _is_routed(name: str, tensor: StoredTensor) -> bool:
    return is_expert(name) or (len(tensor.shape) == 3 and min(tensor.shape[1:]) > _MAX_CONVOLUTION_WIDTH)


def _linear_from_tensor(name: str, tensor: StoredTensor, hidden: int) -> Linear:
    """Returns the module that a weight belongs to. bitsandbytes stores a matrix as one column, losing its shape."""
    inputs = hidden if tensor.dtype == "U8" else tensor.shape[1]
    return Linear(name.removesuffix(".weight").rpartition(".")[2], inputs, tensor.params // max(1, inputs))


def _estimate_experts(config: Dimensions, params: int) -> Experts:
    if not params:
        return Experts()
    number = config.find("experts") or 1
    per_token = min(number, config.find("per_token") or _DEFAULT_EXPERTS_PER_TOKEN)
    return Experts(number, per_token, params // (3 * number * config.need("hidden")))


def _estimate_layer(
    config: Dimensions,
    mixer: tuple[Linear, ...],
    dense: tuple[Linear, ...],
    experts: Experts,
    other_params: int,
    *,
    recurs: bool,
) -> Layer:
    hidden = config.need("hidden")
    heads = config.find("heads") or max(1, hidden // _USUAL_HEAD_DIM)
    widest = max((linear.outputs for linear in mixer + dense), default=hidden)
    recurrent = max(2 * hidden, widest // 2) * (config.find("state") or _USUAL_STATE_SIZE) * recurs
    width = max(hidden, heads * config.find("head_dim"))
    return Layer(mixer, dense, heads, width, width, widest, experts, other_params=other_params, recurrent=recurrent)
