"""Computes a micro-batch's loss: its trained tokens' summed cross-entropy, or an objective's function of it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

from orchestrator.models.config import can_pack
from trainers.train.batches import LossFunction, MicroBatch
from trainers.train.kernels.attention import Spans, rotate_by_example
from trainers.train.kernels.chunked_cross_entropy import chunked_loss
from trainers.train.modeling.load_balance import LoadBalance
from trainers.train.modeling.parts import text_body
from trainers.train.modeling.token_rows import ROWS, row_logits
from trainers.train.parallel.context import ALONE, ContextGroup


class NextTokenLoss(nn.Module):
    """Wraps `lm`, a causal language model of transformers or a PEFT model around one, to return a loss."""

    def __init__(
        self,
        lm: Any,
        *,
        autocast: torch.dtype | None = None,
        flash: bool = False,
        notes: Sequence[str] = (),
        balance: LoadBalance | None = None,
        context: ContextGroup = ALONE,
    ) -> None:
        super().__init__()
        self.notes = notes  # These warnings tell the user what runs more slowly than was asked for.
        self.lm = lm
        self.autocast = autocast
        self.flash = flash
        self._balance, self._context = balance, context
        self.packed = can_pack(lm.config.to_dict())
        head, cap = lm.get_output_embeddings(), getattr(lm.config.get_text_config(), "final_logit_softcapping", None)
        self.cap: float | None = cap
        self.fused = self.packed and type(head) is nn.Linear and head.bias is None
        if self.fused:
            # The loss is computed inside the head's forward pass, since that is when ZeRO-3 has gathered its weight.
            head.forward = partial(_head_forward, head, cap)
        self._body = [text_body(lm)[1]]  # The list keeps torch from registering the body as a second submodule.
        if self.packed:
            rotate_by_example(self._body[0], context)

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        if not (self._balance and self.training):
            return self._loss(batch)
        with self._balance.recording() as scores:
            loss = self._loss(batch)
        imbalance = self._balance.loss(scores, batch, self._context)
        # Only the gradient of the load-balancing loss is added, so that the logged losses stay comparable.
        return loss + (imbalance - imbalance.detach())

    def _loss(self, batch: MicroBatch) -> torch.Tensor:
        device, loss_function = batch.tokens.device, batch.loss_function
        if loss_function and self._context.size > 1:
            loss_function = partial(self._context.joint_loss, loss_function, batch.other_targets)
        with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
            if self.packed:
                spans = Spans(batch.lengths, device, self.flash, self._context)
                output = self._body[0](
                    input_ids=batch.tokens, position_ids=batch.positions, use_cache=False, spans=spans
                )
                hidden = output.last_hidden_state.squeeze(0).index_select(0, batch.sources)
                head = self.lm.get_output_embeddings()
                if self.fused:
                    loss: torch.Tensor = head(
                        hidden.to(self.autocast or hidden.dtype), batch.targets, loss_function=loss_function
                    )
                    return loss
                logits = self.cap * torch.tanh(head(hidden) / self.cap) if self.cap else head(hidden)
            else:  # Padding lies to the right, where a causal model does not look.
                logits = self.lm(input_ids=batch.tokens, use_cache=False).logits
                logits = logits.flatten(0, 1).index_select(0, batch.sources)
        if loss_function:
            return loss_function(cross_entropy(logits.float(), batch.targets, reduction="none"))
        return cross_entropy(logits.float(), batch.targets, reduction="sum")


def _head_forward(
    head: Any,
    cap: float | None,
    hidden: torch.Tensor,
    targets: torch.Tensor | None = None,
    loss_function: LossFunction | None = None,
) -> torch.Tensor:
    """Returns the loss if there are targets, and otherwise the logits."""
    if targets is None:
        return linear(hidden, head.weight)
    columns, added = (head.row_ids, row_logits(head, hidden)) if hasattr(head, ROWS) else (None, None)
    return chunked_loss(hidden, head.weight, targets, cap, columns, added, loss_function)
