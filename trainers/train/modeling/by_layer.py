"""Loads a base one layer at a time, so that only one layer is ever held whole before it is quantised or sharded.

transformers can neither decode one format into another nor quantise experts. Under ZeRO-3 it joins all the experts in
each rank's RAM, and leaves a quantised model whole on each GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.deepspeed import deepspeed_config

from trainers.train.modeling.base import Base
from trainers.train.modeling.stored_weights import StoredWeights, assign_tensors, model_without_weights

# Given a model without weights and its files, this returns a function that quantises the weight of a given name.
Quantiser = Callable[[Any, StoredWeights], Callable[[str], None]]


def load_by_layer(
    base: Base,
    dtype: torch.dtype,
    device: torch.device,
    options: dict[str, Any],
    *,
    sharded: bool = False,
    quantiser: Quantiser | None = None,
) -> Any:
    """Returns the model, with any MXFP4 or FP8 weights decoded. `sharded` is for ZeRO-3, and makes this collective."""
    lm = model_without_weights(base.without_new_tokens(), dtype, device, **options)
    stored = StoredWeights(base, dtype, device)
    quantise = quantiser(lm, stored) if quantiser else None
    for tensors in stored.layers():
        assign_tensors(lm, tensors)
        names = list(tensors)
        tensors.clear()  # The reader would otherwise keep them alive while it converts the next layer.
        if quantise:
            for name in names:
                quantise(name)
        if sharded:
            _shard_loaded_weights(lm)
    lm.tie_weights()
    return base.with_new_tokens(lm)


def _shard_loaded_weights(lm: Any) -> None:
    """Keeps only this rank's shard of each weight that has been loaded since the last call."""
    from deepspeed import zero

    loaded = [weight for weight in lm.parameters() if not (weight.is_meta or hasattr(weight, "ds_id"))]
    zero.Init(torch.nn.ParameterList(loaded), config_dict_or_path=deepspeed_config())
