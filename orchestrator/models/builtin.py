"""The configs of popular models, so that they can be planned offline. The figures are from each config.json."""

import re
from typing import Any

from orchestrator.models.support import supported

_TIED = {"tie_word_embeddings": True}
_LLAMA2 = {"vocab_size": 32000, "max_position_embeddings": 4096, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA3 = {
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
_LLAMA31 = _LLAMA3 | {"max_position_embeddings": 131072}
_MISTRAL = _LLAMA2 | {"max_position_embeddings": 32768}
_MIXTRAL = _MISTRAL | {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6}
_SMOL = _TIED | {"vocab_size": 49152, "max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 0}
_SMOLVLM = {"vocab_size": 49280, "max_position_embeddings": 8192, "rope_theta": 1e5, "pad_token_id": 2}
_QWEN = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 151643,
    "eos_token_id": 151643,
}
_QWEN_LARGE = _QWEN | {"vocab_size": 152064}
_QWEN3 = _QWEN | {"head_dim": 128}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_GPT_OSS = {
    "vocab_size": 201088,
    "head_dim": 64,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "eos_token_id": 200002,
    "quantization_config": {"quant_method": "mxfp4"},
}
_GEMMA4 = {
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_TOWER = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}


def _config(
    model_type: str, hidden: int, ffn: int, layers: int, heads: int, kv_heads: int, rest: dict[str, Any]
) -> dict[str, Any]:
    return {
        "architectures": [supported()[model_type].causal],
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    } | rest


_MODELS = {
    "meta-llama/llama-2-7b": _config("llama", 4096, 11008, 32, 32, 32, _LLAMA2),
    "meta-llama/llama-2-13b": _config("llama", 5120, 13824, 40, 40, 40, _LLAMA2),
    "meta-llama/llama-2-70b": _config("llama", 8192, 28672, 80, 64, 8, _LLAMA2),
    "meta-llama/llama-3-8b": _config("llama", 4096, 14336, 32, 32, 8, _LLAMA3),
    "meta-llama/llama-3-70b": _config("llama", 8192, 28672, 80, 64, 8, _LLAMA3),
    "meta-llama/llama-3.1-8b": _config("llama", 4096, 14336, 32, 32, 8, _LLAMA31),
    "meta-llama/llama-3.1-70b": _config("llama", 8192, 28672, 80, 64, 8, _LLAMA31),
    "meta-llama/llama-3.3-70b": _config("llama", 8192, 28672, 80, 64, 8, _LLAMA31),
    "meta-llama/llama-3.2-1b": _config("llama", 2048, 8192, 16, 32, 8, _LLAMA31 | _TIED),
    "meta-llama/llama-3.2-3b": _config("llama", 3072, 8192, 28, 24, 8, _LLAMA31 | _TIED),
    "tinyllama/tinyllama-1.1b": _config("llama", 2048, 5632, 22, 32, 4, _LLAMA2 | {"max_position_embeddings": 2048}),
    "huggingfacetb/smollm2-135m": _config("llama", 576, 1536, 30, 9, 3, _SMOL | {"rope_theta": 1e5}),
    "huggingfacetb/smollm2-360m": _config("llama", 960, 2560, 32, 15, 5, _SMOL | {"rope_theta": 1e5}),
    "huggingfacetb/smollm2-1.7b": _config("llama", 2048, 8192, 24, 32, 32, _SMOL | {"rope_theta": 1.3e5}),
    "mistralai/mistral-7b-v0.1": _config("mistral", 4096, 14336, 32, 32, 8, _MISTRAL),
    "mistralai/mistral-7b-v0.3": _config("mistral", 4096, 14336, 32, 32, 8, _MISTRAL | {"vocab_size": 32768}),
    "mistralai/mixtral-8x7b-v0.1": _config("mixtral", 4096, 14336, 32, 32, 8, _MIXTRAL),
    "qwen/qwen2.5-0.5b": _config("qwen2", 896, 4864, 24, 14, 2, _QWEN | _TIED),
    "qwen/qwen2.5-1.5b": _config("qwen2", 1536, 8960, 28, 12, 2, _QWEN | _TIED),
    "qwen/qwen2.5-7b": _config("qwen2", 3584, 18944, 28, 28, 4, _QWEN_LARGE),
    "qwen/qwen2.5-32b": _config("qwen2", 5120, 27648, 64, 40, 8, _QWEN_LARGE),
    "qwen/qwen2.5-72b": _config("qwen2", 8192, 29568, 80, 64, 8, _QWEN_LARGE),
    "qwen/qwen3-0.6b": _config("qwen3", 1024, 3072, 28, 16, 8, _QWEN3 | _TIED),
    "qwen/qwen3-4b": _config("qwen3", 2560, 9728, 36, 32, 8, _QWEN3 | _TIED),
    "qwen/qwen3-8b": _config("qwen3", 4096, 12288, 36, 32, 8, _QWEN3),
    "qwen/qwen3-30b-a3b": _config("qwen3_moe", 2048, 6144, 48, 32, 4, _QWEN3 | _QWEN3_EXPERTS),
    "openai/gpt-oss-20b": _config("gpt_oss", 2880, 2880, 24, 64, 8, _GPT_OSS | {"num_local_experts": 32}),
    "openai/gpt-oss-120b": _config("gpt_oss", 2880, 2880, 36, 64, 8, _GPT_OSS | {"num_local_experts": 128}),
    "google/gemma-4-31b": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": True,
        "text_config": _config("gemma4_text", 5376, 21504, 60, 32, 16, _GEMMA4 | _TIED),
        "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27} | _GEMMA4_TOWER,
    },
    "huggingfacetb/smolvlm-256m": {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "tie_word_embeddings": False,
        "image_token_id": 49190,
        "scale_factor": 4,
        "text_config": _config("llama", 576, 1536, 30, 9, 3, _SMOLVLM),
        "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
    },
}
# These spellings and suffixes name copies and fine-tunes, which have the dimensions of a model in the table.
_NAME_ALIASES = {"nousresearch/": "meta-llama/", "/meta-llama-": "/llama-", "tinyllama_v1.1": "tinyllama-1.1b"}
_VARIANT_SUFFIX = re.compile(r"-(hf|chat(-v1\.0)?|instruct|it|2507|base|intermediate-step-\w+-[\w.]+)(?=-|$)")


def builtin_config(model_id: str) -> dict[str, Any] | None:
    """Returns enough of the model's config.json to plan with and to build it in transformers, or None if unknown."""
    name = _VARIANT_SUFFIX.sub("", model_id.lower())
    for spelling, usual in _NAME_ALIASES.items():
        name = name.replace(spelling, usual)
    return dict(_MODELS[name]) if name in _MODELS else None
