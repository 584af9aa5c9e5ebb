"""Computes a micro-batch's loss: its trained tokens' summed cross-entropy, or an objective's function of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear
from transformers import GenerationConfig

from orchestrator.models.config import can_pack
from trainers.train.batches import LossFunction, MicroBatch, Predictions
from trainers.train.images.tower import VisionTower
from trainers.train.kernels.attention import PACKED_ATTENTION, Spans, rotate_by_example, rotate_by_row
from trainers.train.kernels.chunked_cross_entropy import chunked_loss, divergence
from trainers.train.modeling.load_balance import LoadBalance
from trainers.train.modeling.parts import text_body, unwrap_peft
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
        tower: VisionTower | None = None,
    ) -> None:
        super().__init__()
        self.notes = notes  # These warnings tell the user what runs more slowly than was asked for.
        self.lm = lm
        self.autocast = autocast
        self.flash = flash
        self.tower = tower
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
        with self._autocast(device):
            features = self._features(batch)
            if self.fused:
                head, hidden = self.lm.get_output_embeddings(), features.to(self.autocast or features.dtype)
                loss: torch.Tensor = head(hidden, batch, loss_function=loss_function)
                return loss
            logits = self._logits(features)
        logits = logits.float() if batch.temperature == 1 else logits.float() / batch.temperature
        if batch.teacher:
            return divergence(logits, batch.teacher(slice(None)))[0].sum()
        if loss_function:
            return loss_function(cross_entropy(logits, batch.targets, reduction="none"))
        return cross_entropy(logits, batch.targets, reduction="sum")

    @torch.no_grad()
    def predictions(self, batch: MicroBatch) -> Predictions:
        """Runs the model as a teacher. Its logits are computed a slice at a time, where the architecture allows."""
        # A student may sample one of the rows that only pad its own vocabulary.
        tokens = batch.tokens.clamp(max=self.lm.config.get_text_config().vocab_size - 1)
        with self._autocast(tokens.device):
            features = self._features(replace(batch, tokens=tokens))

        def logits_of(chunk: slice) -> torch.Tensor:
            with self._autocast(tokens.device):
                return self._logits(features[chunk])

        return logits_of

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Makes `lm` a plain model for the time of the block, whose `generate` takes padded rows and keeps a cache."""
        lm, was_training = unwrap_peft(self.lm), self.training
        lm.generation_config = GenerationConfig()  # The model's own settings may narrow the choice of tokens.
        if self.packed:
            lm.config._attn_implementation = lm.get_correct_attn_implementation(None)
            rotate_by_row(self._body[0])
        self.eval()
        try:
            # Compiled layers would be compiled again for the cache, and for each number of rows.
            with torch.no_grad(), self._autocast(lm.device), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.train(was_training)
            if self.packed:
                lm.config._attn_implementation = PACKED_ATTENTION
                rotate_by_example(self._body[0], self._context)

    def _autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.autocast, enabled=self.autocast is not None)

    def _features(self, batch: MicroBatch) -> torch.Tensor:
        """Returns a row for each trained token: the last hidden state of a packed model, and any other's logits."""
        if self.packed:
            inputs, blocks = {"input_ids": batch.tokens, "position_ids": batch.positions}, None
            if self.tower:
                inputs, blocks = self.tower.text_inputs(batch, self._body[0], self._context), self.tower.blocks(batch)
            spans = Spans(batch.lengths, batch.tokens.device, self.flash, self._context, blocks)
            features: torch.Tensor = self._body[0](**inputs, use_cache=False, spans=spans).last_hidden_state
        else:  # Padding lies to the right, where a causal model does not look.
            features = self.lm(input_ids=batch.tokens, use_cache=False).logits
        return features.flatten(0, 1).index_select(0, batch.sources)

    def _logits(self, features: torch.Tensor) -> torch.Tensor:
        if not self.packed:
            return features
        logits: torch.Tensor = self.lm.get_output_embeddings()(features)
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


def _head_forward(
    head: Any,
    cap: float | None,
    hidden: torch.Tensor,
    batch: MicroBatch | None = None,
    loss_function: LossFunction | None = None,
) -> torch.Tensor:
    """Returns the loss if there is a batch, and otherwise the logits."""
    if batch is None:
        return linear(hidden, head.weight)
    if batch.temperature != 1:  # Capped logits are divided too if their cap is.
        hidden, cap = hidden / batch.temperature, cap and cap / batch.temperature
    columns, added = (head.row_ids, row_logits(head, hidden)) if hasattr(head, ROWS) else (None, None)
    return chunked_loss(hidden, head.weight, batch.targets, cap, columns, added, loss_function, batch.teacher)
