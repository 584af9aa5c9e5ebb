"""Merges an adapter into its base, one layer at a time, and rounds the result without losing the adapter's effect."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from peft.tuners.lora import LoraLayer
from torch import nn

from orchestrator.models.parts import includes_embeddings
from trainers.export.blueprint import Origin
from trainers.train.modeling.adapters import adapter_weights, add_adapters
from trainers.train.modeling.stored_weights import StoredWeights, Tensors, assign_tensors
from trainers.train.modeling.token_rows import ROWS, rows_in_adapter

_MIN_SHARE_FOR_NEAREST = 0.98  # Rounding to the nearest value is used if it keeps this share of a tensor's change.
_PIECE_ELEMENTS = 1 << 22


@dataclass
class Rounding:
    """Rounds merged weights to 16 bits without losing a change that is smaller than the gap between 16-bit values.

    A tensor is rounded stochastically wherever rounding to the nearest value would undo its change.
    """

    seed: int = 0  # A seed above 0 marks a retry, in which every 16-bit tensor is rounded stochastically.
    is_stochastic: bool = False  # This is set once any tensor has been rounded stochastically.
    _kept: float = 0.0
    _total: float = 0.0

    @property
    def share(self) -> float:
        """The share of the change in all weights so far that has survived the rounding."""
        return self._kept / self._total if self._total else 1.0

    def apply(self, name: str, before: torch.Tensor, merged: torch.Tensor) -> torch.Tensor:
        """Rounds `merged`, which is in fp32 and may be overwritten, and returns it in the dtype of `before`.

        A GPU reads an fp32 export in bf16, so an fp32 tensor is rounded for bf16 if the base's values all fit bf16.
        """
        dtype_16_bit = torch.bfloat16 if before.dtype == torch.float32 else before.dtype
        pieces = list(
            zip(
                torch.split(before.flatten(), _PIECE_ELEMENTS),
                torch.split(merged.view(-1), _PIECE_ELEMENTS),
                strict=True,
            )
        )
        total = sum(float((new - old).square().sum()) for old, new in pieces)
        kept = sum(_kept_change(old, new, new.to(dtype_16_bit)) for old, new in pieces)
        if not all(torch.equal(old.to(dtype_16_bit).to(old.dtype), old) for old, _ in pieces):
            # The base's values lie anywhere between 16-bit values, so rounding to the nearest is already unbiased.
            kept = total
        elif kept < _MIN_SHARE_FOR_NEAREST * total or (self.seed and before.dtype == dtype_16_bit):
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{self.seed} {name}".encode()))
            self.is_stochastic, kept = True, 0.0
            for old, new in pieces:
                rounded = _round_stochastically(new, dtype_16_bit, generator)
                kept += _kept_change(old, new, rounded)
                new.copy_(rounded)
        self._kept, self._total = self._kept + kept, self._total + total
        return merged.to(before.dtype)


def _kept_change(old: torch.Tensor, new: torch.Tensor, rounded: torch.Tensor) -> float:
    """Returns the dot product of the change after rounding with the exact change."""
    return float(((rounded.float() - old.to(rounded.dtype).float()) * (new - old)).sum())


def _round_stochastically(values: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Rounds each value to one of its two neighbours in `dtype`, with probabilities that make the mean exact."""
    nearest = values.to(dtype)
    remainder = values - nearest.float()
    neighbour = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(remainder).to(dtype))
    probability = remainder / (neighbour.float() - nearest.float())
    return torch.where(torch.rand(values.shape, generator=generator) < probability, neighbour, nearest)


def set_adapter_weights(adapted: Any, adapter: Tensors) -> None:
    """Puts the trained tensors into a model to which `add_adapters` has added an empty adapter."""
    by_identity = {id(weight): adapter[name] for name, weight in adapter_weights(adapted).items()}
    weights = adapted.named_parameters(remove_duplicate=False)
    assign_tensors(
        adapted, {name: by_identity[id(weight)] for name, weight in list(weights) if id(weight) in by_identity}
    )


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
        model.all_tied_weights_keys[name]: name for name in heads if includes_embeddings(origin.recipe.lora.targets)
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
        assign_tensors(module, {parameter: tensor.to(torch.float32, copy=True)})
        for layer in layers[module, parameter]:
            layer.merge(safe_merge=True)
        merged = getattr(module, parameter).data.contiguous()
        assign_tensors(module, {parameter: tensor.to("meta")})
        return name, rounding.apply(name, tensor, merged)

    for tensors in stored.layers():
        for name in list(tensors):
            if name in untied_heads:
                yield merge(untied_heads[name], tensors[name].clone())
            yield merge(name, tensors.pop(name))
