"""The load-balancing loss of a mixture of experts. From random weights, a router without one starves most experts.

It is Switch Transformer's, taken over each example by itself, so that it does not depend on the micro-batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from orchestrator.models.dimensions import Dimensions
from orchestrator.models.support import text_settings
from trainers.train.batches import MicroBatch
from trainers.train.hardware import on_device

_USUAL_WEIGHT, _MOST_WEIGHT = 0.01, 0.1  # gpt-oss's config has 0.9, which would drown the next-token loss.


class LoadBalance:
    def __init__(self, lm: Any) -> None:
        settings = text_settings(lm.config.to_dict())
        keys, weight = Dimensions(settings, lm.config.model_type), settings.get("router_aux_loss_coef") or 0
        self._experts, self._per_token = keys.find("experts"), keys.find("per_token") or 1
        self._weight = weight if 0 < weight <= _MOST_WEIGHT else _USUAL_WEIGHT
        self._scores: list[torch.Tensor] | None = None
        for path, module in lm.named_modules():
            if path.rpartition(".")[2] in ("gate", "router"):
                module.register_forward_hook(self._note)

    @contextmanager
    def recording(self) -> Iterator[list[torch.Tensor]]:
        """Around a forward pass. What activation checkpointing runs again is not recorded."""
        self._scores = []
        try:
            yield self._scores
        finally:
            self._scores = None

    def loss(self, scores: list[torch.Tensor], batch: MicroBatch) -> torch.Tensor:
        """Returns the mean over the layers, summed over the trained tokens as the next-token loss is."""
        owners, count = on_device(_owners(batch), batch.tokens.device), len(batch.lengths)

        def by_example(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(count + 1, *values.shape[1:]).index_add(0, owners, values)[:count]

        ones = torch.ones(len(owners), device=owners.device)
        weights = by_example(torch.zeros_like(ones).index_fill(0, batch.sources, 1)) / by_example(ones) ** 2
        total, layers = ones.new_zeros(()), [each.float() for each in scores if len(each) == len(owners)]
        for layer in layers:
            is_normalised = (layer.amin(1, keepdim=True) >= 0) & ((layer.sum(1, keepdim=True) - 1).abs() < 0.02)
            chances = torch.where(is_normalised, layer, layer.softmax(1))  # Some routers have applied the softmax.
            chosen = torch.zeros_like(chances).scatter(1, chances.topk(self._per_token).indices, 1)
            total = total + (weights * (by_example(chosen) * by_example(chances)).sum(1)).sum()
        return self._weight * self._experts * total / max(1, len(layers))

    def _note(self, router: Any, inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        tensors = [each for each in outputs if isinstance(each, torch.Tensor) and each.is_floating_point()]
        scores = [each for each in tensors if each.ndim > 1 and each.shape[-1] == self._experts]
        if scores and self._scores is not None:
            self._scores.append(scores[-1].reshape(-1, self._experts))  # Llama 4 gives its masked scores first.


def _owners(batch: MicroBatch) -> np.ndarray:
    """Returns the example of each place in the flattened rows. Padding belongs to one past the last."""
    lengths, (rows, width) = np.array(batch.lengths), batch.tokens.shape
    if rows != len(lengths):
        return np.repeat(np.arange(len(lengths)), lengths)
    return np.where(np.arange(width) < lengths[:, None], np.arange(rows)[:, None], rows).ravel()
