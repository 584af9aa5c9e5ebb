"""Attention over examples that are packed end to end in one row, where each example attends only to itself.

No mask is built, since a mask's memory and wasted work grow with the square of the row's length.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from orchestrator.models.footprint import SINK_WIDTH
from trainers.train.hardware import AMPERE, on_device
from trainers.train.kernels.agreement import kernels_agree, seeded_tensors

PACKED_ATTENTION = "orch_packed"
_WIDEST_FLASH_HEAD = 256
# Some versions of torch lack this argument.
_FLASH_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


@dataclass(frozen=True)
class Spans:
    """The lengths of the examples in a packed row. The model passes this down to every layer."""

    lengths: tuple[int, ...]
    device: torch.device
    flash: bool = False

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The (count, length) of each run of equally long neighbours. A run can share one kernel call."""
        return [(len(list(equals)), length) for length, equals in groupby(self.lengths)]

    @cached_property
    def bounds(self) -> torch.Tensor:
        """The cumulative lengths from 0, which FlashAttention calls `cu_seqlens`."""
        return on_device(np.array([0, *accumulate(self.lengths)], np.int32), self.device)

    @cached_property
    def example_of_token(self) -> torch.Tensor:
        return on_device(np.repeat(np.arange(len(self.lengths)), self.lengths), self.device)

    def by_run(self, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """Yields each of `runs`' part of every tensor, reshaped from [tokens, ...] to [examples, length, ...]."""
        sizes = [count * length for count, length in self.runs]
        for run, *parts in zip(self.runs, *(torch.split(tensor, sizes) for tensor in tensors), strict=True):
            yield [part.unflatten(0, run) for part in parts]

    def in_chunks(self, size: int) -> "Spans":
        """Returns these spans with every example cut into chunks of at most `size` tokens."""
        chunks = (min(size, length - start) for length in self.lengths for start in range(0, length, size))
        return replace(self, lengths=tuple(chunks)) if max(self.lengths) > size else self


def rotate_by_example(body: torch.nn.Module) -> None:
    """Makes length-dependent rotary embeddings treat each example of a row separately.

    Some, like Phi's, choose their frequencies by the longest input that they have seen.
    """
    for module in body.modules():
        if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
            module.forward = partial(_rotation_per_example, module)


def _rotation_per_example(rotary: Any, hidden: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    plain, rotations = partial(type(rotary).forward, rotary, hidden), []
    starts = (position_ids.flatten(0, -2)[0] == 0).nonzero().flatten().tolist()
    for positions in position_ids.tensor_split(starts[1:], -1):
        plain(positions[..., :1])  # A short input resets the frequencies that longer inputs chose.
        rotations.append(plain(positions))
    return tuple(torch.cat(parts, -2) for parts in zip(*rotations, strict=True))


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    spans: Spans,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, head_dim] and returns [1, tokens, heads, head_dim], as transformers expects."""
    # Rotary embeddings and 4-bit layers can leave the inputs in fp32, and autocast skips the variable-length kernel.
    device_type = value.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    if hasattr(module, "floor_scale"):
        query, spans = _adapt_to_llama4(module, query, spans)
    # PyTorch's variable-length kernel supports neither dropout nor attention sinks, which `s_aux` holds.
    if spans.flash and not dropout and s_aux is None and _flash_supports(query.shape[-1], value.shape[-1]):
        return _flash(query, key, value, spans, scaling, sliding_window).unsqueeze(0), None
    attend = _sdpa if s_aux is None else partial(_with_sinks, s_aux)
    outputs = [attend(run, dropout, scaling, sliding_window).flatten(0, 1) for run in spans.by_run(query, key, value)]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).unsqueeze(0), None


def _adapt_to_llama4(module: Any, query: torch.Tensor, spans: Spans) -> tuple[torch.Tensor, Spans]:
    """Adapts the query and the spans to Llama 4, whose local layers attend only within chunks.

    Its global layers scale each query by its position, but count from the row's start and not from the example's.
    """
    config = module.config
    if config.layer_types[module.layer_idx] == "chunked_attention":
        spans = spans.in_chunks(config.attention_chunk_size)
    if module.attn_temperature_tuning and not module.use_rope and len(query) >= module.floor_scale:
        row_positions = torch.arange(len(query), device=query.device)
        positions = torch.stack([row_positions - spans.bounds[spans.example_of_token], row_positions])
        correct_scale, applied_scale = ((positions + 1) // module.floor_scale).log1p() * module.attn_scale + 1
        query = (query * (correct_scale / applied_scale)[:, None, None]).to(query.dtype)
    return query, spans


def _with_sinks(
    sinks: torch.Tensor, tensors: list[torch.Tensor], dropout: float, scale: float | None, window: int | None
) -> torch.Tensor:
    """Computes attention with sinks. A sink is a score that takes part in the softmax and has no value.

    Fused kernels have no argument for sinks, so the sink becomes a token before each example. That token's key is 1 in
    an added dimension, in which each query holds the sink's score.
    """
    head_dim = tensors[0].shape[-1]
    scale = scale or head_dim**-0.5
    query, key, value = (pad(tensor, (0, SINK_WIDTH, 0, 0, 1, 0)) for tensor in tensors)
    query[..., head_dim] = (sinks / scale).to(query.dtype)
    key[:, 0, :, head_dim] = 1
    return _sdpa([query, key, value], dropout, scale, window, sees_first=True)[:, 1:, :, :head_dim]


def _sdpa(
    tensors: list[torch.Tensor], dropout: float, scale: float | None, window: int | None, *, sees_first: bool = False
) -> torch.Tensor:
    """Attends over [examples, length, heads, head_dim]. With `sees_first`, every window includes the first token."""
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    length, mask = query.shape[2], None
    if window and length > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        mask[:, 0] |= sees_first
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.is_cuda and (mask is not None or not _has_flash(query)):
        # Only the FlashAttention kernel shares key heads on a GPU. SDPA's fallback would need quadratic memory.
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    output = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=groups > 1
    )
    return output.transpose(1, 2)


def _has_flash(query: torch.Tensor) -> bool:
    fits = query.dtype != torch.float32 and query.shape[-1] <= _WIDEST_FLASH_HEAD
    return fits and torch.cuda.get_device_capability(query.device) >= AMPERE


def _flash_supports(head_dim: int, value_dim: int) -> bool:
    """Returns whether FlashAttention supports these head sizes. Between 192 and 256 some GPUs have no backward pass."""
    return head_dim == value_dim and head_dim % 8 == 0 and (head_dim <= 192 or head_dim == _WIDEST_FLASH_HEAD)


def flash_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why FlashAttention does not work here, or None. It is compared with SDPA, with GQA and a window."""
    lengths, module = (5, 1, 26), torch.nn.Module()

    def attend(flash: bool, *tensors: Any) -> torch.Tensor:
        query, key, value = tensors
        spans = Spans(lengths, device, flash)
        return packed_attention(module, query, key, value, None, spans=spans, sliding_window=9)[0]

    inputs = seeded_tensors(device, dtype, *((1, heads, sum(lengths), 64) for heads in (4, 2, 2)))
    try:
        return None if kernels_agree(partial(attend, False), partial(attend, True), inputs) else "its result differs."
    except (RuntimeError, TypeError) as error:
        return str(error).splitlines()[0]


def _flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spans: Spans, scale: float | None, window: int | None
) -> torch.Tensor:
    longest, groups = max(spans.lengths), query.shape[1] // key.shape[1]
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window and longest > window else -1, 0)}
    if groups > 1 and _FLASH_SHARES_HEADS:
        options["enable_gqa"] = True
    elif groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    output = varlen_attn(query, key, value, spans.bounds, spans.bounds, longest, longest, **options)
    assert isinstance(output, torch.Tensor)
    return output


# The function is kept out of compiled graphs, which would be rebuilt for every new set of lengths.
AttentionInterface.register(PACKED_ATTENTION, torch.compiler.disable(packed_attention))  # type: ignore[no-untyped-call]
