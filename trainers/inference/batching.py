"""Answers prompts with transformers' `generate`, in batches of similar length from which finished rows are dropped."""

import inspect
import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from orchestrator.data.images.decoding import upright_size
from orchestrator.evaluation.generation import Sampling
from orchestrator.models.config import longest_input
from orchestrator.models.dimensions import Dimensions, kv_cache_bytes
from orchestrator.runs.records.training_inputs import ImageProcessor
from trainers.inference.engine import Completion, Engine, Question
from trainers.train.images.pixels import Pixels
from trainers.train.modeling.parts import unwrap_peft

_CPU_BATCH_ROWS, _GPU_BATCH_ROWS = 32, 256
_BATCHES_PER_PART = 4
# A batch's prompts are read in one pass, in which a token takes about this many values for each of the model's hidden
# dimensions, and one for each token that it may attend to.
_PASS_VALUES_PER_DIMENSION = 32
# The cache may take this much memory, and so may that pass. These limits do not depend on what is free just now,
# since other batches would round differently.
_LEAST_CACHE_BYTES, _GPU_CACHE_SHARE = 2 * 2**30, 0.3
# A batch ends where prompts fall below this share of its longest, unless the padding is still only a few tokens.
_LEAST_WIDTH_SHARE, _FREE_PADDING = 0.6, 16
_DROPPED_SHARE = 1 / 8  # Finished rows are dropped once they are this share of a batch, since that copies the cache.
_BATCH_PATCHES = 65_536  # A batch's images have about this many patches, or a quarter where they share a mask.
_MAX_TOKENS_PER_CALL = 64  # Progress is reported between calls of `generate`.


@dataclass
class _Row:
    """A question that is being answered."""

    index: int
    prompt: Sequence[int]
    limit: int  # The row is cut off at this many new tokens.
    random: np.random.Generator
    images: Sequence[Path] = ()
    patches: int = 0
    new: list[int] = field(default_factory=list)


class TransformersEngine(Engine):
    def __init__(self, model: Any, batch_rows: int | None = None, images: ImageProcessor | None = None) -> None:
        """A caller that gives `batch_rows` has planned the memory for that many. Otherwise their length decides."""
        self._model, self._config = model, model.config.get_text_config().to_dict()
        self._pixels = Pixels(images) if images else None
        self._takes_cache = "past_key_values" in inspect.signature(unwrap_peft(model).forward).parameters
        on_gpu = model.device.type == "cuda"
        self._batch_rows = batch_rows or (_GPU_BATCH_ROWS if on_gpu else _CPU_BATCH_ROWS)
        self.part_rows = _BATCHES_PER_PART * self._batch_rows
        gpu_bytes = torch.cuda.get_device_properties(model.device).total_memory if on_gpu else 0
        spare_bytes = sys.maxsize if batch_rows else _GPU_CACHE_SHARE * (gpu_bytes - model.get_memory_footprint())
        self._cache_bytes = max(_LEAST_CACHE_BYTES, spare_bytes)

    def complete(
        self, questions: Sequence[Question], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[Completion]:
        limit, positions = sampling.max_new_tokens, longest_input(self._config)
        rows = [
            _Row(
                index,
                question.tokens,
                min(limit, positions - len(question.tokens) + 1) if positions else limit,
                np.random.default_rng([sampling.seed, question.number]),
                question.images,
                sum(map(self._patches_of, question.images)),
            )
            for index, question in enumerate(questions)
        ]
        done = 0
        # The model would take a row's stray image token for an image, if other rows of its batch had any.
        kinds = [row for row in rows if row.images], [row for row in rows if not row.images]
        for batch in (batch for kind in kinds for batch in self._batches(kind, limit)):
            for unfinished in self._generate(batch, sampling):
                progress(done + len(batch) - unfinished)
            done += len(batch)
        ends = [next((at + 1 for at, token in enumerate(row.new) if token in sampling.stops), None) for row in rows]
        return [Completion(row.new[:end]) for row, end in zip(rows, ends, strict=True)]

    def _patches_of(self, image: Path) -> int:
        assert self._pixels
        return self._pixels.layout.cost(upright_size(image.read_bytes())).patches

    def _batches(self, rows: Sequence[_Row], new_tokens: int) -> Iterator[list[_Row]]:
        """Yields the rows in batches, longest first, so that a lack of memory shows at once."""
        remaining = sorted(rows, key=lambda row: -len(row.prompt))
        dimensions, value_bytes = Dimensions(self._config, "the model"), self._model.dtype.itemsize
        while remaining:
            width = len(remaining[0].prompt)
            row_bytes = kv_cache_bytes(dimensions, width + new_tokens) * value_bytes // 2
            pass_bytes = width * (_PASS_VALUES_PER_DIMENSION * dimensions.find("hidden") + width) * value_bytes
            most = max(1, min(self._batch_rows, int(self._cache_bytes // max(row_bytes, pass_bytes))))
            # A GPU pads for nothing, since it is mostly waiting for the next token's kernels.
            shortest = 0 if self._model.device.type == "cuda" else _LEAST_WIDTH_SHARE * width - _FREE_PADDING
            batch = [row for row in remaining[:most] if len(row.prompt) >= shortest]
            if self._pixels:
                most = _BATCH_PATCHES if self._pixels.layout.joins_along is not None else _BATCH_PATCHES // 4
                batch = batch[: max(1, bisect_right(list(accumulate(row.patches for row in batch)), most))]
            remaining = remaining[len(batch) :]
            yield batch

    def _generate(self, rows: list[_Row], sampling: Sampling) -> Iterator[int]:
        """Fills in the rows' new tokens. After each call of `generate`, it yields how many rows are unfinished."""
        device, pad, cache = self._model.device, sampling.stops[0], None
        while rows:
            if cache is None:
                width = max(len(row.prompt) + len(row.new) for row in rows)
                padding = [width - len(row.prompt) - len(row.new) for row in rows]
            tokens = torch.tensor(
                [[pad] * gap + [*row.prompt, *row.new] for gap, row in zip(padding, rows, strict=True)]
            )
            tokens, mask = (
                tokens.to(device),
                (torch.arange(tokens.shape[1]) >= torch.tensor(padding)[:, None]).long().to(device),
            )
            if not (rows[0].new or rows[0].images):
                cache = self._read_shared_prompts(rows, tokens, mask, pad)
            images = [image.read_bytes() for row in rows for image in row.images] if cache is None else []
            output = self._model.generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=min(_MAX_TOKENS_PER_CALL, *(row.limit - len(row.new) for row in rows)),
                do_sample=False,
                eos_token_id=list(sampling.stops),
                pad_token_id=pad,
                logits_processor=_sampler(rows, sampling),
                stopping_criteria=_when_enough_end(tokens.shape[1], sampling),
                return_dict_in_generate=True,
                **(self._pixels.model_inputs(tokens, images) if self._pixels else {}),
                **({} if cache is None else {"past_key_values": cache}),
            )
            kept = []
            for at, (row, new) in enumerate(zip(rows, output.sequences[:, tokens.shape[1] :].tolist(), strict=True)):
                row.new += new
                kept += [at] if len(row.new) < row.limit and set(new).isdisjoint(sampling.stops) else []
            # A model with a cache of its own kind reads the unfinished rows again from their start.
            is_plain = self._takes_cache and type(output.past_key_values) is DynamicCache
            cache = output.past_key_values if is_plain else None
            if cache is not None and 0 < len(kept) < len(rows):
                self._keep_rows(cache, torch.tensor(kept, device=device))
            rows, padding = [rows[at] for at in kept], [padding[at] for at in kept]
            yield len(rows)

    def _read_shared_prompts(self, rows: list[_Row], tokens: torch.Tensor, mask: torch.Tensor, pad: int) -> Any:
        """Returns the cache of all but the prompts' last tokens, if rows share prompts, which are then read once."""
        first_rows: dict[tuple[int, ...], int] = {}
        owners = [first_rows.setdefault(tuple(row.prompt), at) for at, row in enumerate(rows)]
        if not self._takes_cache or len(first_rows) == len(rows) or min(map(len, first_rows)) < 2:
            return None
        distinct = list(first_rows.values())
        cache = self._model.generate(
            input_ids=tokens[distinct, :-1],
            attention_mask=mask[distinct, :-1],
            max_new_tokens=1,
            do_sample=False,
            pad_token_id=pad,
            return_dict_in_generate=True,
        ).past_key_values
        if type(cache) is not DynamicCache:
            return None
        self._keep_rows(cache, torch.tensor(list(map(distinct.index, owners)), device=tokens.device))
        return cache

    def _keep_rows(self, cache: Any, kept: torch.Tensor) -> None:
        cache.reorder_cache(kept)
        for module in self._model.modules():  # Qwen's multimodal models keep an offset of each row's positions.
            if (offsets := vars(module).get("rope_deltas")) is not None:
                module.rope_deltas = offsets[kept.to(offsets.device)]


def _sampler(rows: Sequence[_Row], sampling: Sampling) -> LogitsProcessorList:
    """Returns processors that draw each row's token with the row's own random numbers, and rule out all others."""

    def draw(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        cumulative = scores.double().softmax(-1).cumsum(-1)
        uniform = cumulative.new_tensor([[row.random.random()] for row in rows])
        drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
        return torch.full_like(scores, -math.inf).scatter(1, drawn, 0.0)

    if not sampling.temperature:
        return LogitsProcessorList()
    filters = [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    filters += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    return LogitsProcessorList([TemperatureLogitsWarper(sampling.temperature), *filters, draw])


def _when_enough_end(width: int, sampling: Sampling) -> StoppingCriteriaList:
    """Returns a criterion that ends a call of `generate` once enough rows have a stop token after column `width`."""

    def enough_have_ended(tokens: torch.Tensor, _: Any, **options: Any) -> torch.Tensor:
        ended = torch.isin(tokens[:, width:], tokens.new_tensor(sampling.stops)).any(1)
        return (ended.float().mean() >= _DROPPED_SHARE).expand(len(tokens))

    return StoppingCriteriaList([enough_have_ended])
