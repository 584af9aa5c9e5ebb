"""Shrinks a model's config to one of the same architecture that is small enough for a smoke test on any computer."""

import re
from typing import Any

from orchestrator.models.config import Settings

_HEAD_DIM = 16
_HEADS = 4
_WIDTH = _HEADS * _HEAD_DIM
_LAYERS = 2
_MAX_LAYERS = 6
_EXPERTS = 4
_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "emb_dim", "embed_dim")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth", "num_blocks")
# Architectures name one quantity in many ways. The first pattern that fits a key gives its value.
_SIZE_BY_KEY_PATTERN = {
    r"(qk|swa_qk)_(nope|rope)_head_dim|rotary_dim": _HEAD_DIM // 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 2 * _HEADS,
    r".*head_(dim|size)|.*_headdim|mamba_d_head|query_pre_attn_scalar|kv_channels|d_kv|d_head": _HEAD_DIM,
    r"(moe|shared|expert|moe_shared)\w*_(intermediate|ffn_hidden)_size": _WIDTH,
    r"\w*intermediate_(size|dim)\w*|n_inner|d_inner|d_ff|dff|\w*ffn_(dim|hidden_size)": 2 * _WIDTH,
    r"mamba_d_ssm|mlp_dim|feed_forward_size|block_ff_dim": 2 * _WIDTH,
    r"\w*_lora_rank|moe_latent_size|hidden_size_per_layer_input": 2 * _HEAD_DIM,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size|time_step_rank|mamba_dt_rank": _HEAD_DIM,
    r"\w*(key_value|kv|kv_n)_heads|linear_num_key_heads": _HEADS // 2,
    r"\w*(attention|num|n|value|query)_heads|n_head": _HEADS,
    r"(num_local|num|n_routed|moe_num)_experts|zero_expert_num": _EXPERTS,
    r"\w*experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k": 2,
    r"n_groups?|mamba_n_?groups|topk_group|num_expert_groups?": 1,
    r"first_k_dense_replace|num_dense_layers|\w+_layer_offset|moe_layer_start_index|encoder_layers": 1,
    r"\w+_layer_period|num_layers_per_stack": 2,
    r"(out|output|mm|text)_hidden_size|word_embed_proj_dim|embedding_(size|dim)|projection_dim|lru_width": _WIDTH,
    r"(base|latent)_channels|image_token_embed_dim|hidden_size_global": _WIDTH,
    r"num_embeddings|encoder_hash_byte_group_vocab|ngram_vocab_size_base": 1024,
}
_METADATA_KEYS = ("_name_or_path", "output_attentions")  # transformers writes these, and DBRX refuses to read them.
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size")
_WINDOW = 24  # This window is shorter than most examples, so that a smoke test exercises it.


def shrink(settings: Settings, text_width: int | None = None) -> Settings:
    """Returns the shrunken contents of a config.json. `text_width` is the text model's width, for a nested config."""
    width = next((settings[name] for name in _WIDTH_KEYS if _is_size(settings.get(name))), None)
    text_width = text_width or (settings.get("text_config") or {}).get("hidden_size") or width
    small = {key: _shrink_setting(key, value, width, text_width) for key, value in settings.items()}
    if settings.get("num_key_value_heads") and settings["num_key_value_heads"] == settings.get("num_attention_heads"):
        small["num_key_value_heads"] = _HEADS
    if settings.get("qk_rope_head_dim") and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if settings.get("expand") and settings.get("num_heads"):  # Mamba 2's heads must divide its inner width.
        small["num_heads"] = _HEADS * settings["expand"]
    small |= _fewer_layers(settings, small)
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(settings.get(name), dict):
            small[name] = _shrink_rope(settings[name], small)
    return small


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def _shrink_setting(key: str, value: Any, width: int | None, text_width: int | None) -> Any:
    if key == "per_layer_config":
        return value
    if isinstance(value, dict) and (key.endswith("_config") or "model_type" in value):
        nested = {name: setting for name, setting in value.items() if name not in _METADATA_KEYS}
        return shrink(nested, text_width)
    size = next((size for pattern, size in _SIZE_BY_KEY_PATTERN.items() if re.fullmatch(pattern, key)), None)
    if size and isinstance(value, list) and all(map(_is_size, value)):
        return [size] * len(value)
    if not _is_size(value):
        return value
    if key in _WINDOW_KEYS:
        return min(value, _WINDOW)
    if key in _WIDTH_KEYS or size:
        return min(value, size) if size and size <= 2 else size or _WIDTH
    if re.search("(hidden_size|_dim|_width|_channels|_features)$", key):
        multiples = (
            _WIDTH * value // full_width for full_width in (width, text_width) if full_width and value % full_width == 0
        )
        return next(multiples, value)
    return value


def _fewer_layers(settings: Settings, small: Settings) -> Settings:
    """Returns the changes that keep only the first two layers, and the first layer of each other kind."""
    depth = next((settings[name] for name in _DEPTH_KEYS if _is_size(settings.get(name))), None)
    depth = depth or len(settings.get("layers_block_type") or ())
    if not depth:
        return {}
    lists = {key: value for key, value in small.items() if isinstance(value, list)}
    numbered = {key: value for key, value in lists.items() if _lists_layer_numbers(key, value, depth)}
    per_layer = {
        key: value
        for key, value in lists.items()
        if len(value) == depth and key not in numbered and _may_be_per_layer(key)
    }
    first_kv_shared = depth - (settings.get("num_kv_shared_layers") or 0)
    kinds = [
        repr(
            [
                [values[layer] for values in per_layer.values()],
                [layer in ids for ids in numbered.values()],
                layer >= first_kv_shared,
            ]
        )
        for layer in range(depth)
    ]
    # Zamba ties the weights of its hybrid layers together, so two of them are kept.
    hybrid_layers = [layer for layer, kind in enumerate(kinds) if "'hybrid'" in kind][:2]
    kept = sorted({*range(min(depth, _LAYERS)), *map(kinds.index, kinds), *hybrid_layers})[:_MAX_LAYERS]
    changes: Settings = {name: len(kept) for name in _DEPTH_KEYS if _is_size(settings.get(name))}
    changes |= {key: [values[layer] for layer in kept] for key, values in per_layer.items()}
    changes |= {key: [new for new, old in enumerate(kept) if old in ids] for key, ids in numbered.items()}
    if first_kv_shared < depth:
        changes["num_kv_shared_layers"] = sum(layer >= first_kv_shared for layer in kept)
    if isinstance(overrides := settings.get("per_layer_config"), dict):
        by_number = {int(number): shrink(differences) for number, differences in overrides.items()}
        changes["per_layer_config"] = {str(new): by_number[old] for new, old in enumerate(kept) if old in by_number}
    return changes


def _may_be_per_layer(key: str) -> bool:
    return bool(re.search("layer|block|_types$|_pattern$|_size$|_ratios$|_heads$|topk$", key))


def _lists_layer_numbers(key: str, values: list[Any], depth: int) -> bool:
    """Returns whether a setting lists layers by their numbers, rather than holding a flag for each layer."""
    rising = all(type(value) is int for value in values) and values == sorted(set(values))
    is_named = re.search("(layers|_idxs?|_indices|_indexes|layer_ids)$", key) and key != "no_rope_layers"
    return bool(is_named) and rising and all(0 <= value <= depth for value in values)


def _shrink_rope(rope: Settings, small: Settings) -> Settings:
    """Fits the RoPE settings to the smaller heads.

    Some have a factor for each pair of rotated dimensions, or divide the pairs among time, height and width.
    """
    rope = {key: _shrink_rope(value, small) if isinstance(value, dict) else value for key, value in rope.items()}
    share = rope.get("partial_rotary_factor") or small.get("partial_rotary_factor") or 1
    pairs = int(_HEAD_DIM * share) // 2
    if "long_factor" in rope:
        rope |= {key: rope[key][:pairs] for key in ("long_factor", "short_factor")}
    if sections := rope.get("mrope_section"):
        part = pairs // len(sections)
        rope["mrope_section"] = [*[part] * (len(sections) - 1), pairs - part * (len(sections) - 1)]
    return rope
