"""Builds a model's Architecture: exactly if there is a formula for its family, and otherwise as a safe estimate."""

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
from orchestrator.models.families import FAMILIES
from orchestrator.models.layers import layers_by_formula, layers_from_config, layers_from_headers
from orchestrator.models.parts import HEAD, is_scale, is_tower, is_vision, layer_number
from orchestrator.models.support import (
    check_supported,
    is_multimodal,
    most_context_ranks,
    support_of,
    text_settings,
    text_support,
)
from orchestrator.models.tower import read_tower
from orchestrator.models.weights import StoredTensor, WeightFiles

_MARGIN = 1.1  # This factor is applied to a size that comes from neither a formula nor the weights.


def measure_architecture(config: Mapping[str, Any], files: WeightFiles) -> Architecture:
    """Returns the architecture. If the config is not enough, it also reads the weights' headers where it can."""
    tensors: dict[str, StoredTensor] = {}
    if text_support(config)[0] not in FAMILIES or is_multimodal(config) or quantisation(config):
        with suppress(OrchError, OSError):
            tensors = files.tensors()
    return read_architecture(config, files.model, tensors)


def read_architecture(config: Mapping[str, Any], source: str, tensors: Mapping[str, StoredTensor] = {}) -> Architecture:
    """Returns the architecture from the config and any tensors given. `source` names the model in error messages."""
    check_supported(source, config)
    kind, support = text_support(config)
    dimensions, family = Dimensions(text_settings(config), source), FAMILIES.get(kind)
    weights = {name: tensor for name, tensor in tensors.items() if not is_scale(name)}
    text = {name: tensor for name, tensor in weights.items() if not is_tower(name)}
    in_layers = {name: tensor for name, tensor in text.items() if layer_number(name) is not None}
    if family:
        layers = layers_by_formula(dimensions, family)
    elif in_layers:
        layers = layers_from_headers(dimensions, in_layers)
    else:
        layers = layers_from_config(dimensions, support.scale * _MARGIN)
    hidden, packed = dimensions.need("hidden"), can_pack(config)
    per_layer_embedding_params = (
        dimensions.find("layers")
        * dimensions.find("hidden_size_per_layer_input")
        * dimensions.find("vocab_size_per_layer_input")
    )
    # A config may leave out the sizes that its tower has by default.
    if isinstance(vision := config.get("vision_config"), Mapping):
        config = {**config, "vision_config": {**support_of(config).tower, **vision}}
    model = Architecture(
        model_type=kind,
        family=family,
        hidden=hidden,
        kinds=tuple(Counter(layers).items()),
        vocabulary=dimensions.need("vocabulary"),
        tied=bool(dimensions.given.get("tie_word_embeddings")),
        table_params=per_layer_embedding_params
        + (dimensions.find("positions") * hidden if family and family.learned_positions else 0),
        tower_params=sum(_tower_params(part, source) for key, part in config.items() if is_tower(key)),
        packed=packed,
        most_context_ranks=most_context_ranks(config),
        caps_logits=bool(dimensions.given.get("final_logit_softcapping")),
        eager_attention=(support.eager or caps_attention(dimensions.given)) and not packed,
        saved_as=quantisation(config),
    )
    if not weights:
        vision_params = _tower_params(config.get("vision_config"), source)
        return replace(model, tower=read_tower(config, source, vision_params))
    # A tied output matrix is sometimes stored anyway, and transformers does not load multi-token prediction layers.
    loaded = {
        name: tensor
        for name, tensor in weights.items()
        if "mtp" not in name and not (model.tied and re.search(HEAD, name))
    }
    beyond_text = sum(tensor.params for tensor in loaded.values()) - (model.params - model.tower_params)
    towers = (
        beyond_text
        if family and is_multimodal(config)
        else sum(loaded[name].params for name in loaded.keys() - text.keys())
    )
    for_sound = sum(tensor.params for name, tensor in loaded.items() if is_tower(name) and not is_vision(name))
    return replace(
        model,
        tower_params=max(0, towers),
        tower=read_tower(config, source, max(0, towers - for_sound)),
        table_params=model.table_params + (0 if family else max(0, beyond_text - towers)),
        file_bytes=sum(tensor.bytes for tensor in tensors.values()),
    )


def _tower_params(config: object, source: str) -> int:
    if not isinstance(config, Mapping):
        return 0
    dimensions = Dimensions(config, source)
    with suppress(InputError):  # Towers differ more than decoders do, and this is only their rough size.
        width = dimensions.find("embed_dim", "hidden_size")
        return (
            dimensions.find("num_hidden_layers", "depth")
            * width
            * (4 * width + 2 * (dimensions.find("ffn") or 4 * width))
        )
    return 0
