"""A model's Architecture: exact where there is a formula for it, and otherwise a safe estimate."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.architecture import Architecture
from orchestrator.models.config import can_pack, caps_attention, quantisation
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.estimates import layers_from_config, layers_from_headers
from orchestrator.models.families import FAMILIES
from orchestrator.models.formulas import layers_by_formula
from orchestrator.models.parts import HEAD, is_scale, is_tower, layer_number
from orchestrator.models.support import check_supported, is_multimodal, text_settings, text_support
from orchestrator.models.weights import StoredTensor, WeightFiles

_MARGIN = 1.1  # On a size that comes from neither a formula nor the weights.


def measure_architecture(config: Mapping[str, Any], files: WeightFiles) -> Architecture:
    """The weights' headers are read where the config does not tell all, and if they can be had."""
    tensors: dict[str, StoredTensor] = {}
    if text_support(config)[0] not in FAMILIES or is_multimodal(config) or quantisation(config):
        with suppress(OrchError, OSError):
            tensors = files.tensors()
    return read_architecture(config, files.model, tensors)


def read_architecture(config: Mapping[str, Any], source: str, tensors: Mapping[str, StoredTensor] = {}) -> Architecture:
    check_supported(source, config)
    kind, support = text_support(config)
    keys, family = Dimensions(text_settings(config), source), FAMILIES.get(kind)
    weights = {name: each for name, each in tensors.items() if not is_scale(name)}
    text = {name: each for name, each in weights.items() if not is_tower(name)}
    in_layers = {name: each for name, each in text.items() if layer_number(name) is not None}
    if family:
        layers = layers_by_formula(keys, family)
    elif in_layers:
        layers = layers_from_headers(keys, in_layers)
    else:
        layers = layers_from_config(keys, support.scale * _MARGIN)
    hidden, packed = keys.need("hidden"), can_pack(config)
    side = keys.find("layers") * keys.find("hidden_size_per_layer_input") * keys.find("vocab_size_per_layer_input")
    model = Architecture(
        model_type=kind,
        family=family,
        hidden=hidden,
        kinds=tuple(Counter(layers).items()),
        vocabulary=keys.need("vocabulary"),
        tied=bool(keys.given.get("tie_word_embeddings")),
        table_params=side + (keys.find("positions") * hidden if family and family.learned_positions else 0),
        tower_params=sum(_tower_params(part, source) for key, part in config.items() if is_tower(key)),
        packed=packed,
        caps_logits=bool(keys.given.get("final_logit_softcapping")),
        eager_attention=(support.eager or caps_attention(keys.given)) and not packed,
        saved_as=quantisation(config),
    )
    if not weights:
        return model
    # A tied output is sometimes stored all the same, and transformers does not load a layer that predicts ahead.
    loaded = {n: each for n, each in weights.items() if "mtp" not in n and not (model.tied and re.search(HEAD, n))}
    beyond_text = sum(each.params for each in loaded.values()) - (model.params - model.tower_params)
    towers = (
        beyond_text if family and is_multimodal(config) else sum(loaded[n].params for n in loaded.keys() - text.keys())
    )
    return replace(
        model,
        tower_params=max(0, towers),
        table_params=model.table_params + (0 if family else max(0, beyond_text - towers)),
        file_bytes=sum(each.bytes for each in tensors.values()),
    )


def _tower_params(config: object, source: str) -> int:
    if not isinstance(config, Mapping):
        return 0
    keys = Dimensions(config, source)
    with suppress(InputError):  # Towers differ more than decoders do, and this is only their rough size.
        width = keys.find("embed_dim", "hidden_size")
        return keys.find("num_hidden_layers", "depth") * width * (4 * width + 2 * (keys.find("ffn") or 4 * width))
    return 0
