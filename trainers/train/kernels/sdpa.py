"""Causal attention with sliding windows and sinks on PyTorch's SDPA, for where FlashAttention cannot be used.

Every tensor is [examples, length, heads, head_dim].
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from orchestrator.models.footprint import SINK_WIDTH, WIDEST_FLASH_HEAD
from trainers.train.hardware import AMPERE

# This takes the query, the key and the value, and a mask or None for causal attention.
_Attend = Callable[[list[torch.Tensor], torch.Tensor | None], torch.Tensor]


def sdpa_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    dropout: float,
    scale: float | None,
    window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Returns the attention's output. With a window, its memory and its work grow only in proportion to the length.

    The queries past the first window go in blocks, each with only the keys within its reach. All blocks share one mask.
    """
    attend: _Attend = partial(_plain, dropout, scale)
    if sinks is not None:
        scale = scale or query.shape[-1] ** -0.5  # SDPA's own default would count the added dimensions.
        attend = partial(_with_sinks, partial(_plain, dropout, scale), sinks, scale)
    examples, length = query.shape[:2]
    if not window or length <= window:
        return attend([query, key, value], None)
    first = attend([query[:, :window], key[:, :window], value[:, :window]], None)
    blocks = math.ceil((length - window) / window)
    size = math.ceil((length - window) / blocks)

    def in_blocks(tensor: torch.Tensor, reach: int) -> torch.Tensor:
        """Returns each block's tokens as an example of its own, after the `reach` tokens that precede them."""
        tensor = pad(tensor[:, window - reach :], (0, 0, 0, 0, 0, window + blocks * size - length))
        return tensor.unfold(1, reach + size, size).movedim(-1, 2).flatten(0, 1)

    band = torch.ones(size, window + size, dtype=torch.bool, device=query.device).tril(window).triu(1)
    later = attend([in_blocks(query, 0), in_blocks(key, window), in_blocks(value, window)], band)
    later = later.reshape(examples, blocks * size, *later.shape[2:])
    return torch.cat([first, later[:, : length - window]], 1)


def _with_sinks(
    attend: _Attend, sinks: torch.Tensor, scale: float, tensors: list[torch.Tensor], mask: torch.Tensor | None
) -> torch.Tensor:
    """Runs `attend` with sinks. A sink is a score that takes part in the softmax and has no value.

    SDPA has no argument for sinks, so the sink becomes a token before each example. That token's key is 1 in an added
    dimension, in which each query holds the sink's score.
    """
    head_dim = tensors[0].shape[-1]
    query, key, value = (pad(tensor, (0, SINK_WIDTH, 0, 0, 1, 0)) for tensor in tensors)
    query[..., head_dim] = (sinks / scale).to(query.dtype)
    key[:, 0, :, head_dim] = 1
    mask = None if mask is None else pad(mask, (1, 0, 1, 0), value=True)
    return attend([query, key, value], mask)[:, 1:, :, :head_dim]


def _plain(dropout: float, scale: float | None, tensors: list[torch.Tensor], mask: torch.Tensor | None) -> torch.Tensor:
    """Attends where the mask allows, or causally if there is none."""
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.is_cuda and (mask is not None or not _has_flash(query)):
        # Only the FlashAttention kernel shares key heads on a GPU. SDPA's fallback would need quadratic memory.
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    output = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=groups > 1
    )
    return output.transpose(1, 2)


def _has_flash(query: torch.Tensor) -> bool:
    fits = query.dtype != torch.float32 and query.shape[-1] <= WIDEST_FLASH_HEAD
    return fits and torch.cuda.get_device_capability(query.device) >= AMPERE
