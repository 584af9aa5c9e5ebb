"""The architectures that the planner has exact formulas for, and the facts about them that no config holds."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """How an architecture builds a layer. If `qkv` or `up` has one name for several projections, they are fused."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    gated: bool = True
    rms_norms: int = 2  # A layer has this many RMS norms. Families with none use LayerNorm, which is one kernel.
    fp32_norms: bool = False  # The norms apply their weight in fp32.
    head_norms: int = 0  # This is 2 if queries and keys are normalised, and 3 if values are too.
    gelu_terms: int = 1  # The activation function keeps this many tensors. Some compute GELU in several steps.
    expert_terms: int = 3  # An expert's activation function and its gate keep this many tensors.
    gated_attention: bool = False
    sinks: bool = False  # Each head has a learned attention sink.
    residual_dropout: bool = False  # Dropout is applied to each block's output before the residual is added.
    learned_positions: bool = False


def _ungated_family(qkv: tuple[str, ...], out: str, up: str, down: str, **capabilities: Any) -> Family:
    """Returns a family with LayerNorm and a feed-forward block without a gate, as in GPT-2."""
    return Family(qkv, out, (up,), down, gated=False, rms_norms=0, **capabilities)


_QKV = Family().qkv
_NEOX = (("query_key_value",), "dense", "dense_h_to_4h", "dense_4h_to_h")
_GPT2 = (("c_attn",), "c_proj", "c_fc", "c_proj")
_GEMMA3 = Family(rms_norms=4, fp32_norms=True, head_norms=2)
_LIKE_LLAMA = ("llama", "mistral", "ministral", "ministral3", "mixtral", "qwen2", "qwen2_moe", "smollm3")
FAMILIES = {
    **dict.fromkeys((*_LIKE_LLAMA, "qwen2_vl_text", "qwen2_5_vl_text", "olmo", "granite", "stablelm"), Family()),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"), Family(head_norms=2)),
    **dict.fromkeys(("llama4_text", "olmo2", "olmo3", "olmoe"), Family(head_norms=2)),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Family(fp32_norms=True, head_norms=2, gated_attention=True)),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), replace(_GEMMA3, head_norms=3)),
    "gemma": Family(fp32_norms=True),
    "gemma2": Family(rms_norms=4, fp32_norms=True),
    "gemma3_text": _GEMMA3,
    "gpt_oss": Family(fp32_norms=True, expert_terms=6, sinks=True),
    "phi3": Family(qkv=("qkv_proj",), up=("gate_up_proj",)),
    "phi": _ungated_family(_QKV, "dense", "fc1", "fc2", gelu_terms=4),
    "starcoder2": _ungated_family(_QKV, "o_proj", "c_fc", "c_proj"),
    "opt": _ungated_family(_QKV, "out_proj", "fc1", "fc2", learned_positions=True),
    "gptj": _ungated_family(_QKV, "out_proj", "fc_in", "fc_out", gelu_terms=4),
    "mpt": _ungated_family(("Wqkv",), "out_proj", "up_proj", "down_proj"),
    "gpt2": _ungated_family(*_GPT2, learned_positions=True, gelu_terms=4, residual_dropout=True),
    "gpt_bigcode": _ungated_family(*_GPT2, learned_positions=True),
    "gpt_neox": _ungated_family(*_NEOX),
    "falcon": _ungated_family(*_NEOX),
    "bloom": _ungated_family(*_NEOX),
}
