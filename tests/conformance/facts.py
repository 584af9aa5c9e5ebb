"""The part of orchestrator/models/support.json that is read off transformers, without training anything."""

import math
from contextlib import suppress

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from orchestrator.models.dimensions import OTHER_KEYS, SPELLINGS, Dimensions
from orchestrator.models.families import FAMILIES
from orchestrator.models.layers import layers_from_config
from orchestrator.models.parts import is_tower, layer_number

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ENCODERS = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"}
KINDS = sorted({*CAUSAL, *MULTIMODAL})
KEYS = sorted({*OTHER_KEYS, *(key for keys in SPELLINGS.values() for key in keys)})


def default_config(kind):
    """None where it has no defaults that work."""
    with suppress(Exception):
        return CONFIG_MAPPING[kind]()
    return None


def model_class(kind):
    return getattr(transformers, MULTIMODAL.get(kind) or CAUSAL[kind])


def facts(kind):
    config = default_config(kind)
    text = getattr(config, "text_config", None)
    text_class = type(text) if text else CONFIG_MAPPING[kind]
    spellings = {usual: own for usual, own in text_class.attribute_map.items() if usual in KEYS}
    defaults = {key: getattr(text_class, key, None) for key in sorted({*KEYS, *spellings.values()})}
    if text and "tie_word_embeddings" in vars(config):
        defaults["tie_word_embeddings"] = config.tie_word_embeddings
    entry = {
        "causal": CAUSAL.get(kind),
        "multimodal": MULTIMODAL.get(kind),
        "text_type": text and text.model_type,
        "encoder": kind in ENCODERS and "is_decoder" in vars(config or text_class),
        "eager": not _has_sdpa(kind),
        "defaults": {key: value for key, value in defaults.items() if value and type(value) in (int, bool)},
        "spellings": spellings,
    }
    return {key: value for key, value in entry.items() if value}


def _has_sdpa(kind):
    with suppress(ImportError):
        return model_class(kind)._supports_sdpa
    return False


def scale(kind):
    """How much more its default model's layers weigh than the planner makes of its config alone."""
    config = default_config(kind)
    with suppress(Exception), torch.device("meta"):  # Many defaults describe no model that can be built.
        text = config.get_text_config()
        if text.model_type not in FAMILIES:
            weights = model_class(kind)(config).named_parameters()
            real = sum(each.numel() for name, each in weights if layer_number(name) is not None and not is_tower(name))
            keys = Dimensions(text.to_dict(), kind)
            experts = sum(
                3 * keys.need("hidden") * e.experts.ffn * e.experts.number for e in layers_from_config(keys, 1)
            )
            linears = sum(linear.params for layer in layers_from_config(keys, 1) for linear in layer.linears)
            return max(1.0, math.ceil(100 * real / (experts + linears)) / 100)
    return 1.0
