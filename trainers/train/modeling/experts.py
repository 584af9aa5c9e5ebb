"""Routing in a mixture of experts: the load-balancing loss, and sparse routing for Llama 4."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import numpy as np
import torch
from transformers.integrations.moe import _grouped_mm

from orchestrator.models.dimensions import Dimensions
from orchestrator.models.support import text_settings
from trainers.train.batches import MicroBatch
from trainers.train.hardware import on_device

# gpt-oss's config has a weight of 0.9, which would outweigh the next-token loss.
_DEFAULT_WEIGHT, _MAX_WEIGHT = 0.01, 0.1


class LoadBalance:
    """Switch Transformer's load-balancing loss. From random weights, a router without it starves most experts.

    It is computed for each example separately, so that it does not depend on the micro-batch.
    """

    def __init__(self, lm: Any) -> None:
        settings = text_settings(lm.config.to_dict())
        dimensions, weight = Dimensions(settings, lm.config.model_type), settings.get("router_aux_loss_coef") or 0
        self._experts, self._per_token = dimensions.find("experts"), dimensions.find("per_token") or 1
        self._weight = weight if 0 < weight <= _MAX_WEIGHT else _DEFAULT_WEIGHT
        self._scores: list[torch.Tensor] | None = None
        for path, module in lm.named_modules():
            if path.rpartition(".")[2] in ("gate", "router"):
                module.register_forward_hook(self._record_scores)

    @contextmanager
    def recording(self) -> Iterator[list[torch.Tensor]]:
        """Collects the routers' scores during a forward pass.

        Activation checkpointing's second pass is not recorded.
        """
        self._scores = []
        try:
            yield self._scores
        finally:
            self._scores = None

    def loss(self, scores: list[torch.Tensor], batch: MicroBatch) -> torch.Tensor:
        """Returns the mean over the layers, summed over the trained tokens as the next-token loss is."""
        example_ids, count = on_device(_example_ids(batch), batch.tokens.device), len(batch.lengths)

        def by_example(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(count + 1, *values.shape[1:]).index_add(0, example_ids, values)[:count]

        ones = torch.ones(len(example_ids), device=example_ids.device)
        weights = by_example(torch.zeros_like(ones).index_fill(0, batch.sources, 1)) / by_example(ones) ** 2
        total, layers = ones.new_zeros(()), [layer.float() for layer in scores if len(layer) == len(example_ids)]
        for layer in layers:
            # Some routers have already applied the softmax.
            is_normalised = (layer.amin(1, keepdim=True) >= 0) & ((layer.sum(1, keepdim=True) - 1).abs() < 0.02)
            probabilities = torch.where(is_normalised, layer, layer.softmax(1))
            chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(self._per_token).indices, 1)
            total = total + (weights * (by_example(chosen) * by_example(probabilities)).sum(1)).sum()
        return self._weight * self._experts * total / max(1, len(layers))

    def _record_scores(self, router: Any, inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        tensors = [tensor for tensor in outputs if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()]
        scores = [tensor for tensor in tensors if tensor.ndim > 1 and tensor.shape[-1] == self._experts]
        if scores and self._scores is not None:
            self._scores.append(scores[-1].reshape(-1, self._experts))  # Llama 4 gives its masked scores first.


def _example_ids(batch: MicroBatch) -> np.ndarray:
    """Returns the example's index for each position of the flattened rows. Padding gets the index after the last."""
    lengths, (rows, width) = np.array(batch.lengths), batch.tokens.shape
    if rows != len(lengths):
        return np.repeat(np.arange(len(lengths)), lengths)
    return np.where(np.arange(width) < lengths[:, None], np.arange(rows)[:, None], rows).ravel()


def route_sparsely(lm: Any) -> None:
    """Sends each token of Llama 4 only to its chosen experts. transformers sends it to all, and zeroes most results."""
    for module in lm.modules():
        if type(module).__name__ == "Llama4TextMoe":
            module.forward = MethodType(_llama4_mixture, module)
            module.experts.forward = MethodType(_llama4_experts, module.experts)


def _llama4_mixture(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Replaces the forward pass of Llama 4's mixture block.

    It sorts the tokens by expert, and then restores their order.
    """
    hidden = hidden.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden)
    chosen = logits.topk(block.top_k).indices
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(
        experts, torch.arange(block.num_experts, device=hidden.device), right=True, out_int32=True
    )
    routed = block.experts(hidden[order // block.top_k] * scores.gather(1, chosen).flatten()[order, None], ends)
    return block.shared_expert(hidden) + routed[order.argsort()].unflatten(0, chosen.shape).sum(1), logits


def _llama4_experts(experts: Any, hidden: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Runs the experts on tokens that are sorted by expert. `ends` says where each expert's tokens end."""
    gate, up = _grouped_mm(hidden, experts.gate_up_proj, ends).chunk(2, dim=-1)
    output: torch.Tensor = _grouped_mm(up * experts.act_fn(gate), experts.down_proj, ends)
    return output.to(hidden.dtype)
