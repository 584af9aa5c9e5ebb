"""The loss that makes the routers of a mixture of experts share the tokens out evenly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from orchestrator.models.dimensions import Dimensions
from orchestrator.models.support import text_settings
from trainers.train.batches import MicroBatch
from trainers.train.hardware import on_device
from trainers.train.parallel.context import ContextGroup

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

    def loss(self, scores: list[torch.Tensor], batch: MicroBatch, context: ContextGroup) -> torch.Tensor:
        """Returns this rank's share of the mean over the layers. Like the loss, it is a sum over trained tokens."""
        example_ids, count = context.own(on_device(_example_ids(batch), batch.tokens.device)), len(batch.lengths)

        def by_example(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(count + 1, *values.shape[1:]).index_add(0, example_ids, values)[:count]

        ones = torch.ones(len(example_ids), device=example_ids.device)
        trained = context.sum(by_example(torch.zeros_like(ones).index_fill(0, batch.sources, 1)))
        weights = trained / context.sum(by_example(ones)) ** 2
        total, layers = ones.new_zeros(()), [layer.float() for layer in scores if len(layer) == len(example_ids)]
        for layer in layers:
            # Some routers have already applied the softmax.
            is_normalised = (layer.amin(1, keepdim=True) >= 0) & ((layer.sum(1, keepdim=True) - 1).abs() < 0.02)
            probabilities = torch.where(is_normalised, layer, layer.softmax(1))
            chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(self._per_token).indices, 1)
            total = total + (weights * (context.sum(by_example(chosen)) * by_example(probabilities)).sum(1)).sum()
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
    if rows == 1 and lengths.sum() >= width:  # The examples fill one row, which several ranks may share.
        return np.repeat(np.arange(len(lengths)), lengths)
    return np.where(np.arange(width) < lengths[:, None], np.arange(rows)[:, None], rows).ravel()
