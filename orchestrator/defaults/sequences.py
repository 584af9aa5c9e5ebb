"""Derive `data.seq_len` and `data.pack` from the lengths of the examples. Pure."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.defaults.batch import MOST_FOR_TUNING, examples_per_step
from orchestrator.recipe.schema import Data, Recipe
from orchestrator.runs.records.training_inputs import Derived

USUAL_TOKENS = 2048  # A sequence of this length costs little more memory than a shorter one.
OUTLIER_SHARE = 0.01  # At most so many of a source's examples are outliers.
MOST_LOST = 0.03  # The share of a source's rows that a derived length may cut or drop.

_MULTIPLE = 64
_OUTLIER_FACTOR = 4  # Times the length that 99% of a source's examples keep within.
_LEAST_ROWS_FOR_AN_OUTLIER = 20
_LEAST_TEXT_TOKENS, _LEAST_TEXT_SEQUENCES = 128, 32
_LEAST_EXAMPLES_TO_PACK = 2000  # A run on fewer is short however it uses the GPU.
_PACKED_SEQUENCES_PER_STEP = 8


class Room(NamedTuple):
    """The most tokens that a derived length may have."""

    example: int = USUAL_TOKENS  # The model's context.
    text: int = USUAL_TOKENS  # For a row of plain text, which loses no token when it is split.


@dataclass(frozen=True)
class Lengths:
    by_source: Sequence[Counter[int]]  # How many examples have each length. A side of a pair counts by itself.
    examples: float  # To train on. A pair counts once.
    tokens: float
    is_sample: bool = False  # Then `by_source` holds only some of the examples.
    is_running_text: bool = False  # Text files, which have no rows to keep whole.


def derive_sequences(data: Data, lengths: Lengths, room: Room, sides: int, batch: int | None) -> list[Derived]:
    """Returns whichever of the two the recipe leaves unset. `batch` is as `fixed_batch` gives it."""
    needed, why_needed = (data.seq_len, "") if data.seq_len else _needed(lengths, room)
    mean = lengths.tokens / max(1.0, lengths.examples)
    step_tokens = mean * min(MOST_FOR_TUNING, examples_per_step(lengths.examples, lengths.tokens)) / sides
    if data.pack is not None:
        pack, why_pack = data.pack, ""
    elif batch:
        pack = lengths.tokens > (batch - 1) * sides * needed
        why_pack = "the steps are set, and get more to read" if pack else "packed, the data would not fill one batch"
    else:
        pack, why_pack = _packs(data, lengths, step_tokens / needed)
    filled = min(room.text, USUAL_TOKENS, int(step_tokens / _PACKED_SEQUENCES_PER_STEP) // _MULTIPLE * _MULTIPLE)
    if pack and not data.seq_len and filled > needed:
        needed, why_needed = filled, f"several rows fill each sequence, and {why_needed}"
    derived = [
        Derived(key="data.seq_len", value=needed, why=why_needed),
        Derived(key="data.pack", value=pack, why=why_pack),
    ]
    return [each for each in derived if each.why]


def fixed_batch(recipe: Recipe) -> int | None:
    """Returns the batch of a recipe that sets its steps and their size, from which packing can take no step."""
    leaves_only_packing = recipe.data and recipe.data.seq_len and recipe.data.pack is None
    return recipe.train.batch_size if leaves_only_packing and recipe.train.steps else None


def loses_too_much(lost: int, rows: int) -> bool:
    return lost > max(MOST_LOST * rows, rows >= _LEAST_ROWS_FOR_AN_OUTLIER)


def _needed(lengths: Lengths, room: Room) -> tuple[int, str]:
    if lengths.is_running_text:
        share = max(_LEAST_TEXT_TOKENS, _rounded_up(lengths.tokens / _LEAST_TEXT_SEQUENCES))
        most = min(room.text, USUAL_TOKENS)
        why = "a short text is split into enough sequences" if share < most else "plain text is split at this length"
        return min(share, most), why
    limits = [_outlier_limit(counts) for counts in lengths.by_source]
    kept = (n for counts, limit in zip(lengths.by_source, limits, strict=True) for n in counts if n <= limit)
    longest, among = max(kept, default=0), " of a sample" * lengths.is_sample
    wanted = _rounded_up(max(USUAL_TOKENS, min(2 * longest, max(limits))) if lengths.is_sample else longest)
    if longest >= room.example:
        return room.example, "the model has no room for more"
    if any(max(counts, default=0) > longest for counts in lengths.by_source):
        return min(wanted, room.example), f"but for outliers, the longest example{among} has {longest:,} tokens"
    return min(wanted, room.example), f"the longest example{among} has {longest:,} tokens"


def _outlier_limit(counts: Counter[int]) -> float:
    """Returns the length beyond which a few examples would make every step need more memory."""
    if counts.total() < _LEAST_ROWS_FOR_AN_OUTLIER:
        return math.inf
    longer = 0
    for length in sorted(counts, reverse=True):
        if (longer := longer + counts[length]) > max(1, int(OUTLIER_SHARE * counts.total())):
            break
    return max(USUAL_TOKENS, _OUTLIER_FACTOR * length)


def _packs(data: Data, lengths: Lengths, sequences_per_step: float) -> tuple[bool, str]:
    if len(data.sources) > 1:
        return True, "the weights of a mixture then share out tokens, however long the rows are"
    if lengths.examples < _LEAST_EXAMPLES_TO_PACK or sequences_per_step < 2:
        return False, "packed, this much data would leave too few steps"
    return True, "there is enough data to fill the sequences of every step"


def _rounded_up(tokens: float) -> int:
    return _MULTIPLE * max(1, math.ceil(tokens / _MULTIPLE))
