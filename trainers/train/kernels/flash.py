"""Causal attention with sliding windows and sinks on PyTorch's variable-length FlashAttention kernel.

One call serves all the examples of a row. Every tensor is [tokens, heads, head_dim].
"""

import inspect
from typing import Any

import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from orchestrator.models.footprint import WIDEST_FLASH_HEAD

# Some versions of torch lack this argument.
_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


def flash_supports(head_dim: int, value_dim: int) -> bool:
    """Returns whether FlashAttention supports these head sizes. Between 192 and 256 some GPUs have no backward pass."""
    return head_dim == value_dim and head_dim % 8 == 0 and (head_dim <= 192 or head_dim == WIDEST_FLASH_HEAD)


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: torch.Tensor,
    longest: int,
    *,
    scale: float | None,
    window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Returns the attention's output. `bounds` has the examples' cumulative lengths, and `longest` the largest."""
    groups = query.shape[1] // key.shape[1]
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window and longest > window else -1, 0)}
    if groups > 1 and _SHARES_HEADS:
        options["enable_gqa"] = True
    elif groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    rows = bounds, bounds, longest, longest
    if sinks is None:
        output = varlen_attn(query, key, value, *rows, **options)
    else:
        output = _WithSinks.apply(query, key, value, sinks, rows, options)  # type: ignore[no-untyped-call]
    assert isinstance(output, torch.Tensor)
    return output


class _WithSinks(torch.autograd.Function):
    """Adds sinks to a kernel that has none.

    A sink only adds a term to the softmax's denominator, whose logarithm the kernel returns. So the output is rescaled.
    The backward kernel rebuilds the probabilities from that logarithm, and is exact when given the enlarged one.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Any, key: Any, value: Any, sinks: torch.Tensor, rows: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        output, log_sums = varlen_attn(query, key, value, *rows, return_aux=AuxRequest(lse=True), **options)
        with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])  # The shape is [heads, tokens].
        output.mul_((log_sums - with_sinks).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, with_sinks, sinks)
        ctx.rows, ctx.options = rows, options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        query, key, value, output, log_sums, sinks = ctx.saved_tensors
        window, unused_random_state = ctx.options["window_size"], query.new_zeros(2, dtype=torch.uint64)
        gradients = torch.ops.torch_attn._varlen_attn_backward(
            *(gradient, query, key, value, output, log_sums, *ctx.rows),
            *(window == (-1, 0), unused_random_state, ctx.options["scale"], list(window)),
        )
        sinks_gradient = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - log_sums).exp()
            sinks_gradient = -(shares * (gradient * output).sum(-1).T).sum(1).to(sinks.dtype)
        return *gradients, sinks_gradient, None, None
