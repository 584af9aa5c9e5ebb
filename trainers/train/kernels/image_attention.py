"""Lets the tokens of an image attend to each other in both directions, as Gemma's do, within a packed row."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from trainers.train.hardware import on_device


class ImageBlocks(NamedTuple):
    spans: tuple[tuple[int, int], ...]  # Each image has the tokens from its start to its stop in the whole row.
    in_full_layers: bool  # The layers without a sliding window attend in both directions too.
    window_applies: bool  # The window also hides an image's own earlier tokens.


def attend_within_images(
    causal: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    lengths: Sequence[int],
    blocks: ImageBlocks,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    """Returns the causal attention's output with the images' rows computed again, so the row needs no mask.

    `tensors` are the query, the key and the value. They and the output are [tokens, heads, head_dim].
    """
    if not blocks.spans or not (window or blocks.in_full_layers):
        return causal
    # Slices are taken from an example and not from the row, since each has a gradient as large as what it is cut from.
    queries, keys, values = (torch.split(tensor, list(lengths)) for tensor in tensors)
    starts, outputs = list(accumulate(lengths, initial=0)), []
    for span in blocks.spans:
        example = bisect_right(starts, span[0]) - 1
        start, stop = (position - starts[example] for position in span)
        first, mask = max(0, start - window + 1) if window else 0, None
        if window and stop > window:
            key_at, query_at = (torch.arange(at, stop, device=causal.device) for at in (first, start))
            mask = (key_at > query_at[:, None] - window) | ((key_at >= start) & (not blocks.window_applies))
        outputs.append(
            _attend(queries[example][start:stop], keys[example][first:stop], values[example][first:stop], mask, scale)
        )
    rows = on_device(np.concatenate([np.arange(*span) for span in blocks.spans]), causal.device)
    return causal.index_copy(0, rows, torch.cat(outputs))


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """Heads that share a key become further queries of one head, so that no kernel needs copies of the keys."""
    tokens, groups = len(query), query.shape[1] // key.shape[1]
    query = query.transpose(0, 1).reshape(1, key.shape[1], groups * tokens, -1)
    key, value = (tensor.transpose(0, 1)[None] for tensor in (key, value))
    output = scaled_dot_product_attention(
        query, key, value, None if mask is None else mask.repeat(groups, 1), scale=scale
    )
    return output.reshape(-1, tokens, output.shape[-1]).transpose(0, 1)
