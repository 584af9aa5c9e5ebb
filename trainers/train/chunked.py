"""Cross-entropy without the logits, which are the largest tensor in training: tokens x vocabulary.

Here they exist one chunk at a time, and are turned into their gradient on the spot.
"""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from orchestrator.models.footprint import LOGITS_PER_CHUNK
from trainers.train.batches import LossFunction


def chunked_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    cap: float | None = None,
    columns: torch.Tensor | None = None,
    added: torch.Tensor | None = None,
    loss_function: LossFunction | None = None,
) -> torch.Tensor:
    """The sum, or `score`, of `cross_entropy(hidden @ weight.T, targets)`, with products in `hidden`'s precision.

    First `added` goes onto the logits' `columns`, and then they become `cap * tanh(logits / cap)`.
    """
    task = _Task(targets, cap, columns, loss_function, torch.is_grad_enabled())
    with torch.autocast(hidden.device.type, enabled=False):
        loss: torch.Tensor = _ChunkedLoss.apply(hidden, weight, added, task)  # type: ignore[no-untyped-call]
    return loss


class _Task(NamedTuple):
    targets: torch.Tensor
    cap: float | None
    columns: Any
    loss_function: LossFunction | None
    learn: bool


class _Gradients(NamedTuple):
    """Those that are there are filled."""

    hidden: torch.Tensor | None = None
    weight: torch.Tensor | None = None
    added: torch.Tensor | None = None


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, added: torch.Tensor | None, task: _Task) -> Any:
        matrix = weight.to(hidden.dtype)
        to = _Gradients(
            torch.empty_like(hidden) if task.learn and ctx.needs_input_grad[0] else None,
            torch.zeros_like(weight, dtype=torch.float32) if task.learn and ctx.needs_input_grad[1] else None,
            torch.empty_like(added) if task.learn and added is not None else None,
        )
        ctx.weight_dtype, ctx.factors = weight.dtype, 1.0
        # A token's factor is known only once all are scored, and the matrix's gradient mixes the tokens.
        twice = task.loss_function is not None and to.weight is not None
        losses = _through_chunks(hidden, matrix, added, task, _Gradients() if twice else to)
        if task.loss_function is None:
            loss = sum((each.sum() for each in losses), hidden.new_zeros((), dtype=torch.float32))
        else:
            with torch.enable_grad():
                of_tokens = torch.cat([hidden.new_zeros(0, 1, dtype=torch.float32), *losses]).requires_grad_()
                loss = task.loss_function(of_tokens.squeeze(1))
                (factors,) = torch.autograd.grad(loss, of_tokens)
            if twice:
                _through_chunks(hidden, matrix, added, task, to, factors)
            else:
                ctx.factors = factors
        ctx.save_for_backward(*to)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        to, of_rows = _Gradients(*ctx.saved_tensors), scale * ctx.factors
        return (
            # In fp32, since fp16's loss scale alone can be too large for fp16.
            None if to.hidden is None else (to.hidden.float() * of_rows).to(to.hidden.dtype),
            None if to.weight is None else to.weight.mul_(scale).to(ctx.weight_dtype),
            None if to.added is None else (to.added.float() * of_rows).to(to.added.dtype),
            None,
        )


def _through_chunks(
    hidden: torch.Tensor,
    matrix: torch.Tensor,
    added: torch.Tensor | None,
    task: _Task,
    to: _Gradients,
    factors: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Returns each chunk's losses, as a column. `to` gets the gradients of their sum, each times its factor."""
    step, cap, losses = max(1, LOGITS_PER_CHUNK // len(matrix)), task.cap, []
    for chunk in (slice(start, start + step) for start in range(0, len(hidden), step)):
        rows, wanted = hidden[chunk], task.targets[chunk, None]
        scores = linear(rows, matrix).float()
        if added is not None:
            scores.index_add_(1, task.columns, added[chunk].float())
        slope = None
        if cap:
            slope = scores.div_(cap).tanh_().square().neg_().add_(1)
            scores.mul_(cap)
        right = scores.gather(1, wanted)
        top = scores.amax(1, keepdim=True)
        total = scores.sub_(top).exp_().sum(1, keepdim=True)
        losses.append(total.log() + (top - right))
        if any(each is not None for each in to):  # The gradient of the loss by the logits is softmax minus one-hot.
            scores.div_(total)
            scores.scatter_(1, wanted, scores.gather(1, wanted) - 1)
            scores = scores if factors is None else scores.mul_(factors[chunk])
            scores = (scores if slope is None else scores.mul_(slope)).to(hidden.dtype)
        if to.added is not None:
            to.added[chunk] = scores[:, task.columns]
        if to.hidden is not None:
            torch.mm(scores, matrix, out=to.hidden[chunk])
        if to.weight is not None and hidden.dtype == torch.float32:
            to.weight.addmm_(scores.T, rows)
        elif to.weight is not None:
            to.weight.add_(scores.T @ rows)
        del scores, slope  # Before the next chunk's are made.
    return losses
