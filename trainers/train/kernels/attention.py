"""Attention over examples that are packed end to end in one row, where each example attends only to itself.

No mask of the row is built, since a mask's memory and wasted work grow with the square of the row's length.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from trainers.train.hardware import on_device
from trainers.train.kernels.agreement import kernels_agree, seeded_tensors
from trainers.train.kernels.flash import flash_attention, flash_supports
from trainers.train.kernels.image_attention import ImageBlocks, attend_within_images
from trainers.train.kernels.sdpa import sdpa_attention
from trainers.train.parallel.context import ALONE, ContextGroup

PACKED_ATTENTION = "orch_packed"


@dataclass(frozen=True)
class Spans:
    """The lengths of the examples in a packed row. The model passes this down to every layer."""

    lengths: tuple[int, ...]
    device: torch.device
    flash: bool = False
    context: ContextGroup = ALONE  # These ranks share the row. `lengths` describes all of it.
    images: ImageBlocks | None = None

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


def rotate_by_example(body: torch.nn.Module, context: ContextGroup) -> None:
    """Makes length-dependent rotary embeddings treat each example of a row separately.

    Some, like Phi's, choose their frequencies by the longest input that they have seen.
    """
    for module in _length_dependent_rotaries(body):
        module.forward = partial(_rotation_per_example, module, context)


def rotate_by_row(body: torch.nn.Module) -> None:
    """Undoes `rotate_by_example`."""
    for module in _length_dependent_rotaries(body):
        del module.forward


def _length_dependent_rotaries(body: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in body.modules() if getattr(module, "rope_type", None) in ("longrope", "dynamic")]


def _rotation_per_example(
    rotary: Any, context: ContextGroup, hidden: torch.Tensor, position_ids: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    plain, rotations = partial(type(rotary).forward, rotary, hidden), []
    position_ids = context.whole(position_ids, -1)
    starts = (position_ids.flatten(0, -2)[0] == 0).nonzero().flatten().tolist()
    for positions in position_ids.tensor_split(starts[1:], -1):
        plain(positions[..., :1])  # A short input resets the frequencies that longer inputs chose.
        rotations.append(plain(positions))
    return tuple(context.own(torch.cat(parts, -2), -2) for parts in zip(*rotations, strict=True))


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
    context = spans.context
    query, key, value = map(context.split_by_head, (query, key, value))
    if hasattr(module, "floor_scale"):
        query, spans = _adapt_to_llama4(module, query, spans)
    options: dict[str, Any] = {"scale": scaling, "window": sliding_window}
    options["sinks"] = None if s_aux is None else context.own(s_aux)
    if spans.flash and not dropout and flash_supports(query.shape[-1], value.shape[-1]):
        output = flash_attention(query, key, value, spans.bounds, max(spans.lengths), **options)
    else:
        runs = spans.by_run(query, key, value)
        outputs = [sdpa_attention(*run, dropout=dropout, **options).flatten(0, 1) for run in runs]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    if spans.images:
        output = attend_within_images(output, (query, key, value), spans.lengths, spans.images, scaling, sliding_window)
    return context.split_by_token(output).unsqueeze(0), None


def _adapt_to_llama4(module: Any, query: torch.Tensor, spans: Spans) -> tuple[torch.Tensor, Spans]:
    """Adapts the query and the spans to Llama 4, whose local layers attend only within chunks.

    Its global layers scale each query by its position, but count from the start of a rank's tokens, not the example's.
    """
    config = module.config
    if config.layer_types[module.layer_idx] == "chunked_attention":
        spans = spans.in_chunks(config.attention_chunk_size)
    if module.attn_temperature_tuning and not module.use_rope and len(query) >= module.floor_scale:
        row_positions = torch.arange(len(query), device=query.device)
        own_positions = row_positions % (len(query) // spans.context.size)
        positions = torch.stack([row_positions - spans.bounds[spans.example_of_token], own_positions])
        correct_scale, applied_scale = ((positions + 1) // module.floor_scale).log1p() * module.attn_scale + 1
        query = (query * (correct_scale / applied_scale)[:, None, None]).to(query.dtype)
    return query, spans


def flash_problem(device: torch.device, dtype: torch.dtype, *, with_sinks: bool = False) -> str | None:
    """Returns why FlashAttention does not work here, or None. It is compared with SDPA, with GQA and a window."""
    lengths, module = (5, 1, 26), torch.nn.Module()

    def attend(flash: bool, *tensors: Any) -> list[torch.Tensor]:
        query, key, value, *sinks = tensors
        options: dict[str, Any] = {"spans": Spans(lengths, device, flash), "s_aux": sinks[0] if sinks else None}
        return [packed_attention(module, query, key, value, None, sliding_window=w, **options)[0] for w in (9, None)]

    shapes = [(1, heads, sum(lengths), 64) for heads in (4, 2, 2)]
    inputs = seeded_tensors(device, dtype, *shapes, *[(4,)] * with_sinks)
    try:
        return None if kernels_agree(partial(attend, False), partial(attend, True), inputs) else "its result differs."
    except (RuntimeError, TypeError) as error:
        return str(error).splitlines()[0]


# The function is kept out of compiled graphs, which would be rebuilt for every new set of lengths.
AttentionInterface.register(PACKED_ATTENTION, torch.compiler.disable(packed_attention))  # type: ignore[no-untyped-call]
