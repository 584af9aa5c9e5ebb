"""Computes the part of orchestrator/models/support.json that is read from transformers without any training."""

import math
from contextlib import suppress

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from orchestrator.models.dimensions import OTHER_KEYS, SPELLINGS, Dimensions
from orchestrator.models.families import FAMILIES
from orchestrator.models.images import LAYOUTS
from orchestrator.models.layers import layers_from_config
from orchestrator.models.parts import is_tower, layer_number
from orchestrator.models.tower import TOWER_KEYS

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ENCODERS = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"}
KINDS = sorted({*CAUSAL, *MULTIMODAL})
KEYS = sorted({*OTHER_KEYS, *(key for keys in SPELLINGS.values() for key in keys)})


def default_config(kind):
    """Returns the default config of the model type, or None if its defaults do not work."""
    with suppress(Exception):
        return CONFIG_MAPPING[kind]()
    return None


def model_class(kind):
    return getattr(transformers, MULTIMODAL.get(kind) or CAUSAL[kind])


def facts(kind):
    """Returns the model type's entry for support.json, without its scale and its verdict."""
    config = default_config(kind)
    text = getattr(config, "text_config", None)
    text_class = type(text) if text else CONFIG_MAPPING[kind]
    spellings = {usual: spelling for usual, spelling in text_class.attribute_map.items() if usual in KEYS}
    defaults = {key: getattr(text_class, key, None) for key in sorted({*KEYS, *spellings.values()})}
    if text and "tie_word_embeddings" in vars(config):
        defaults["tie_word_embeddings"] = config.tie_word_embeddings
    entry = {
        "causal": CAUSAL.get(kind),
        "multimodal": MULTIMODAL.get(kind),
        "text_type": text and text.model_type,
        "encoder": kind in ENCODERS and "is_decoder" in vars(config or text_class),
        "eager": not _has_sdpa(kind),
        "grouped_experts": _has_grouped_experts(kind),
        "defaults": {key: value for key, value in defaults.items() if value and type(value) in (int, bool)},
        "spellings": spellings,
        "tower": kind in LAYOUTS and _tower_defaults(config),
    }
    return {key: value for key, value in entry.items() if value}


def _tower_defaults(config):
    tower = config.vision_config or config.sub_configs["vision_config"]()
    defaults = {key: value for key, value in tower.to_dict().items() if key in TOWER_KEYS and value}
    return dict(sorted(defaults.items())) | {"image_token_id": config.image_token_id}


def _has_sdpa(kind):
    with suppress(ImportError):
        return model_class(kind)._supports_sdpa
    return False


def _has_grouped_experts(kind):
    with suppress(ImportError):
        return model_class(kind)._can_set_experts_implementation()
    return False


def scale(kind):
    """Returns the parameter count of the default model's layers over the planner's estimate, but at least 1."""
    config = default_config(kind)
    with suppress(Exception), torch.device("meta"):  # Many defaults describe no model that can be built.
        text = config.get_text_config()
        if text.model_type not in FAMILIES:
            weights = model_class(kind)(config).named_parameters()
            real = sum(
                weight.numel() for name, weight in weights if layer_number(name) is not None and not is_tower(name)
            )
            dimensions = Dimensions(text.to_dict(), kind)
            experts = sum(
                3 * dimensions.need("hidden") * layer.experts.ffn * layer.experts.number
                for layer in layers_from_config(dimensions, 1)
            )
            linears = sum(linear.params for layer in layers_from_config(dimensions, 1) for linear in layer.linears)
            return max(1.0, math.ceil(100 * real / (experts + linears)) / 100)
    return 1.0
