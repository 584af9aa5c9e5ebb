"""Recognises a model's parts by their names, which are alike in its files and in memory."""

import re
from collections.abc import Iterable

EMBEDDING = r"(embed_tokens|wte|embed_in|embeddings?|word_embeddings|tokens_embed)\.weight$"
HEAD = r"(^|\.)(lm_head|embed_out)\.weight$"
_TOWER = re.compile(r"vision|visual|audio|image|speech|vqmodel|perceiver|multi_modal|(^|\.)mtp[._]")
_EXPERTS = re.compile(r"\.experts(\.|$)")
_SCALES = re.compile(r"(_scales|scale_inv|activation_scale|absmax|quant_map)$|\.quant_state\.")
_NUMBERED = re.compile(r"(?:^|\.)(\d+)\.")


def layer_number(name: str) -> int | None:
    """Returns the first number in a tensor's or a module's name, or None for a name outside the layers."""
    return int(match[1]) if (match := _NUMBERED.search(name + ".")) else None


def is_scale(name: str) -> bool:
    """Returns whether a tensor is no weight, and only says how to decode a quantised one."""
    return bool(_SCALES.search(name))


def is_tower(name: str) -> bool:
    """Returns whether the name is in a part that no text passes through, such as a vision encoder.

    Only the name up to the layer number counts, so anything within a layer of the text model belongs to that layer.
    """
    return bool(_TOWER.search(_NUMBERED.split(name, 1)[0]))


def is_vision(name: str) -> bool:
    """Returns whether a name within a model's towers is in the one for images, or in its projector."""
    return not re.search(r"audio|speech|(^|\.)mtp[._]", name)


def is_expert(name: str) -> bool:
    return bool(_EXPERTS.search(name))


def is_attention(name: str) -> bool:
    return "attn" in name or "attention" in name


def includes_embeddings(modules: Iterable[str]) -> bool:
    """Returns whether the modules include the embeddings or the output matrix."""
    return any(re.search(f"{EMBEDDING}|{HEAD}", f"{name}.weight") for name in modules)
