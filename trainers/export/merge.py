"""Merges an adapter into its base, one layer at a time, and rounds the result without losing the adapter's effect."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from orchestrator.models.parts import names_tables
from trainers.export.blueprint import Origin
from trainers.export.rounding import Rounding
from trainers.train.adapters import adapter_weights, add_adapters
from trainers.train.rows import ROWS, rows_in_adapter
from trainers.train.stored import StoredWeights, Tensors, assign


def set_adapter_weights(adapted: Any, adapter: Tensors) -> None:
    """Puts the trained tensors into a model to which `add_adapters` has added an empty adapter."""
    by_identity = {id(weight): adapter[name] for name, weight in adapter_weights(adapted).items()}
    weights = adapted.named_parameters(remove_duplicate=False)
    assign(adapted, {name: by_identity[id(weight)] for name, weight in list(weights) if id(weight) in by_identity})


def pad_rows(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Returns the tensor padded to `shape` with rows of zeros, which stand for the tokens that the run added."""
    missing_rows = shape[0] - len(tensor) if tensor.ndim else 0
    return torch.cat([tensor, tensor.new_zeros(missing_rows, *tensor.shape[1:])]) if missing_rows > 0 else tensor


@torch.no_grad()
def merged_weights(
    origin: Origin, stored: StoredWeights, adapter: Tensors, rounding: Rounding
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the merged model's weights by name.

    An output layer that is tied to the embeddings gets a tensor of its own if either of the two has an adapter.
    """
    model = origin.base.skeleton(origin.dtype)
    shapes, modules = {name: tensor.shape for name, tensor in model.state_dict().items()}, dict(model.named_modules())
    heads = [
        name
        for name in model.all_tied_weights_keys
        if modules[name.rpartition(".")[0]] is model.get_output_embeddings()
    ]
    untied_heads = {
        model.all_tied_weights_keys[name]: name for name in heads if names_tables(origin.recipe.lora.targets)
    }
    with torch.device("meta"):
        adapted = add_adapters(model, origin.base, origin.recipe)
    set_adapter_weights(adapted, adapter)
    layers: dict[tuple[nn.Module, str], list[Any]] = defaultdict(list)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            layers[layer.get_base_layer(), getattr(layer, "parameter_name", "weight")].append(layer)

    def merge(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        path, _, parameter = name.rpartition(".")
        module, tensor = modules[path], pad_rows(tensor, shapes[name])
        if parameter == "weight" and hasattr(module, ROWS):
            tokens = torch.tensor(rows_in_adapter(origin.base, origin.recipe))
            tensor = tensor.index_copy(0, tokens, getattr(module, ROWS).to(tensor.dtype))
        if (module, parameter) not in layers:
            return name, tensor.contiguous()
        assign(module, {parameter: tensor.to(torch.float32, copy=True)})
        for layer in layers[module, parameter]:
            layer.merge(safe_merge=True)
        merged = getattr(module, parameter).data.contiguous()
        assign(module, {parameter: tensor.to("meta")})
        return name, rounding.apply(name, tensor, merged)

    for tensors in stored.layers():
        for name in list(tensors):
            if name in untied_heads:
                yield merge(untied_heads[name], tensors[name].clone())
            yield merge(name, tensors.pop(name))
