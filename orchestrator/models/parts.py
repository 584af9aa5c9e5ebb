"""Tell a model's parts by their names, alike in its files and in memory."""

import re
from collections.abc import Iterable

EMBEDDING = r"(embed_tokens|wte|embed_in|embeddings?|word_embeddings|tokens_embed)\.weight$"
HEAD = r"(^|\.)(lm_head|embed_out)\.weight$"
_TOWER = re.compile(r"vision|visual|audio|image|speech|vqmodel|perceiver|multi_modal|(^|\.)mtp[._]")
_EXPERTS = re.compile(r"\.experts(\.|$)")
_SCALES = re.compile(r"(_scales|scale_inv|activation_scale|absmax|quant_map)$|\.quant_state\.")
_NUMBERED = re.compile(r"(?:^|\.)(\d+)\.")


def layer_number(name: str) -> int | None:
    """The first number in a tensor's or a module's name."""
    return int(match[1]) if (match := _NUMBERED.search(name + ".")) else None


def is_scale(name: str) -> bool:
    """It only says how to decode a quantised weight."""
    return bool(_SCALES.search(name))


def is_tower(name: str) -> bool:
    """No text passes through it. What lies within a layer of the text model counts as that layer."""
    return bool(_TOWER.search(_NUMBERED.split(name, 1)[0]))


def is_expert(name: str) -> bool:
    return bool(_EXPERTS.search(name))


def is_attention(name: str) -> bool:
    return "attn" in name or "attention" in name


def names_tables(modules: Iterable[str]) -> bool:
    """Whether the embeddings or the output are among them."""
    return any(re.search(f"{EMBEDDING}|{HEAD}", f"{name}.weight") for name in modules)
