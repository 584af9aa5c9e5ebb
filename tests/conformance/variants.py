"""Provides config settings that override the defaults of transformers.

They are needed where the defaults leave a feature out, or describe a model that cannot be built. Most follow published
models. A comment marks those that are scaled, so that a feature has an effect in a tiny model on short sequences.
"""

# The published soft cap is 30, which a tiny model's logits never come near.
_GEMMA4_SHARED_KV = {"num_kv_shared_layers": 12, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 704,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_ROUTED_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
# In sparse attention, the indexer is the small network that picks the tokens to attend to. Here it picks only 16.
_SPARSE_ATTENTION = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_COHERE_COMPASS_ROPE = {
    "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}}
}


def _with_mrope_sections(**more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}
    return {"text_config": {"rope_parameters": rope} | more}


VARIANTS = {
    **{
        kind: _with_mrope_sections() for kind in ("ernie4_5_vl_moe", "glm46v", "glm4v", "glm4v_moe", "glm_ocr", "glmga")
    },
    **{kind: _with_mrope_sections() for kind in ("paddleocr_vl", "qwen2_5_omni_thinker", "qwen2_5_vl", "qwen2_vl")},
    **{kind: {"head_dim": 128} for kind in ("hunyuan_v1_dense", "ministral")},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass": {"text_config": _COHERE_COMPASS_ROPE},
    "cohere_compass_text": _COHERE_COMPASS_ROPE,
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8, "kv_n_heads": 8}},
    "deepseek_ocr2": {"text_config": _ROUTED_EXPERTS | {"mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "deepseek_v2": _ROUTED_EXPERTS | {"first_k_dense_replace": 1},
    "dots1": _ROUTED_EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "granite4_vision": {
        "text_config": {"model_type": "granite4_vision_text"},
        "deepstack_layer_map": [],
        "downsample_rate": "4/8",
    },
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "hunyuan_vl": _with_mrope_sections(head_dim=128),
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _SPARSE_ATTENTION},
    "qwen4_exp_text": _SPARSE_ATTENTION,
    "step3p7": {"text_config": {"sliding_window": 512}},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "gemma4": {"text_config": _GEMMA4_SHARED_KV, "vision_config": {}, "audio_config": {}},
    "gemma4/experts": {"text_config": _GEMMA4_EXPERTS, "vision_config": {}},
    # Llama 4 scales its queries up by `attn_scale` from position `floor_scale` on. It is published with 0.1 and 8192.
    "llama4": {"text_config": {"floor_scale": 8, "attn_scale": 0.5}},
    "llama4_text": {"floor_scale": 8, "attn_scale": 0.5, "interleave_moe_layer_step": 2},
}
