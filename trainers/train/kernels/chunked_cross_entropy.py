"""Cross-entropy that never holds all the logits, which would be training's largest tensor: tokens x vocabulary.

The logits exist one chunk of tokens at a time, and each chunk is turned into its gradient at once.
"""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear, pad

from orchestrator.models.footprint import LOGITS_PER_CHUNK
from trainers.train.batches import LossFunction, Predictions


def chunked_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    cap: float | None = None,
    columns: torch.Tensor | None = None,
    added: torch.Tensor | None = None,
    loss_function: LossFunction | None = None,
    teacher: Predictions | None = None,
) -> torch.Tensor:
    """Returns the sum, or the `loss_function`, of the tokens' `cross_entropy(hidden @ weight.T, targets)`.

    The products are in `hidden`'s precision. First `added` is added to the logits' `columns`, and then the logits
    become `cap * tanh(logits / cap)`. With a `teacher`, the `divergence` from it takes the cross-entropy's place.
    """
    arguments = _LossArguments(targets, cap, columns, loss_function, teacher, torch.is_grad_enabled())
    with torch.autocast(hidden.device.type, enabled=False):
        loss: torch.Tensor = _ChunkedLoss.apply(hidden, weight, added, arguments)  # type: ignore[no-untyped-call]
    return loss


def divergence(logits: torch.Tensor, teacher_logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's KL divergence from the teacher as a column, and its gradient with respect to the logits.

    Models of one tokenizer may pad their vocabularies to different sizes, so only the common columns count.
    """
    size = min(logits.shape[1], teacher_logits.shape[1])
    log_probs = logits[:, :size].float().log_softmax(1)
    log_ratios, probs = log_probs - teacher_logits[:, :size].float().log_softmax(1), log_probs.exp()
    del log_probs
    losses = (probs * log_ratios).sum(1, keepdim=True)
    gradient = (log_ratios.detach() - losses.detach()).mul_(probs.detach())
    return losses, pad(gradient, (0, logits.shape[1] - size)) if size < logits.shape[1] else gradient


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor, *, with_gradient: bool) -> torch.Tensor:
    """Returns each row's loss as a column. It overwrites the logits, and may leave their gradient there."""
    target_logits = logits.gather(1, targets)
    max_logits = logits.amax(1, keepdim=True)
    exp_sums = logits.sub_(max_logits).exp_().sum(1, keepdim=True)
    if with_gradient:  # That is softmax minus one-hot.
        logits.div_(exp_sums)
        logits.scatter_(1, targets, logits.gather(1, targets) - 1)
    return exp_sums.log() + (max_logits - target_logits)


class _LossArguments(NamedTuple):
    """The arguments of `chunked_loss` that need no gradient."""

    targets: torch.Tensor
    cap: float | None
    columns: Any
    loss_function: LossFunction | None
    teacher: Predictions | None
    needs_gradients: bool


class _Gradients(NamedTuple):
    """Buffers into which the inputs' gradients are written. None means that the gradient is not needed."""

    hidden: torch.Tensor | None = None
    weight: torch.Tensor | None = None
    added: torch.Tensor | None = None


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, added: torch.Tensor | None, arguments: _LossArguments
    ) -> Any:
        matrix = weight.to(hidden.dtype)
        gradients = _Gradients(
            torch.empty_like(hidden) if arguments.needs_gradients and ctx.needs_input_grad[0] else None,
            torch.zeros_like(weight, dtype=torch.float32)
            if arguments.needs_gradients and ctx.needs_input_grad[1]
            else None,
            torch.empty_like(added) if arguments.needs_gradients and added is not None else None,
        )
        ctx.weight_dtype, ctx.factors = weight.dtype, 1.0
        # A token's factor is the derivative of the loss function by that token's loss, and is known only once all
        # tokens are scored. The matrix's gradient mixes the tokens, so it cannot be scaled afterwards.
        needs_two_passes = arguments.loss_function is not None and gradients.weight is not None
        losses = _run_chunks(hidden, matrix, added, arguments, _Gradients() if needs_two_passes else gradients)
        if arguments.loss_function is None:
            loss = sum((chunk_losses.sum() for chunk_losses in losses), hidden.new_zeros((), dtype=torch.float32))
        else:
            with torch.enable_grad():
                token_losses = torch.cat([hidden.new_zeros(0, 1, dtype=torch.float32), *losses]).requires_grad_()
                loss = arguments.loss_function(token_losses.squeeze(1))
                (factors,) = torch.autograd.grad(loss, token_losses)
            if needs_two_passes:
                _run_chunks(hidden, matrix, added, arguments, gradients, factors)
            else:
                ctx.factors = factors
        ctx.save_for_backward(*gradients)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        gradients, row_scales = _Gradients(*ctx.saved_tensors), scale * ctx.factors
        return (
            # The products are in fp32, since fp16's loss scale alone can be too large for fp16.
            None if gradients.hidden is None else (gradients.hidden.float() * row_scales).to(gradients.hidden.dtype),
            None if gradients.weight is None else gradients.weight.mul_(scale).to(ctx.weight_dtype),
            None if gradients.added is None else (gradients.added.float() * row_scales).to(gradients.added.dtype),
            None,
        )


def _run_chunks(
    hidden: torch.Tensor,
    matrix: torch.Tensor,
    added: torch.Tensor | None,
    arguments: _LossArguments,
    gradients: _Gradients,
    factors: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Returns each chunk's token losses as a column. `gradients` gets those of their sum, weighted by `factors`."""
    chunk_tokens, cap, losses = max(1, LOGITS_PER_CHUNK // len(matrix)), arguments.cap, []
    for chunk in (slice(start, start + chunk_tokens) for start in range(0, len(hidden), chunk_tokens)):
        rows, targets = hidden[chunk], arguments.targets[chunk, None]
        logits = linear(rows, matrix).float()
        if added is not None:
            logits.index_add_(1, arguments.columns, added[chunk].float())
        cap_derivative = None
        if cap:
            cap_derivative = logits.div_(cap).tanh_().square().neg_().add_(1)
            logits.mul_(cap)
        with_gradient = any(gradient is not None for gradient in gradients)
        if arguments.teacher:
            chunk_losses, logits = divergence(logits, arguments.teacher(chunk))
        else:
            chunk_losses = _cross_entropy(logits, targets, with_gradient=with_gradient)
        losses.append(chunk_losses)
        if with_gradient:
            logits = logits if factors is None else logits.mul_(factors[chunk])
            logits = (logits if cap_derivative is None else logits.mul_(cap_derivative)).to(hidden.dtype)
        if gradients.added is not None:
            gradients.added[chunk] = logits[:, arguments.columns]
        if gradients.hidden is not None:
            torch.mm(logits, matrix, out=gradients.hidden[chunk])
        if gradients.weight is not None and hidden.dtype == torch.float32:
            gradients.weight.addmm_(logits.T, rows)
        elif gradients.weight is not None:
            gradients.weight.add_(logits.T @ rows)
        del logits, cap_derivative  # This frees them before the next chunk's are allocated.
    return losses
