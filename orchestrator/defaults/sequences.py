"""Pure rules for the size of what a step reads: `data.seq_len`, `data.pack` and the number of examples in a batch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.recipe.schema import Data, Recipe
from orchestrator.recipe.training import Objective
from orchestrator.runs.records.training_inputs import DerivedSetting

USUAL_SEQ_LEN = 2048  # A sequence of this length costs little more memory than a shorter one.
OUTLIER_SHARE = 0.01  # At most this share of a source's examples are outliers.
MAX_LOST_SHARE = 0.03  # A derived length may cut or drop at most this share of a source's rows.

_MULTIPLE = 64  # A derived length is a multiple of this.
# An outlier is over this many times the length that 99% of its source's examples stay within.
_OUTLIER_FACTOR = 4
_MIN_ROWS_FOR_AN_OUTLIER = 20
# A short text file is split into about 32 sequences, but into none under 128 tokens.
_MIN_TEXT_TOKENS, _MIN_TEXT_SEQUENCES = 128, 32
_MIN_EXAMPLES_TO_PACK = 2000  # A run on fewer examples is short, however badly it uses the GPU.
_PACKED_SEQUENCES_PER_STEP = 8


class Room(NamedTuple):
    """The most tokens that a derived `data.seq_len` may have. The `repr` of this class is part of a cache key."""

    example: int = USUAL_SEQ_LEN  # This limit applies to any example, and is the model's context length.
    # This limit applies to a row of plain text, which loses no token when it is split.
    text: int = USUAL_SEQ_LEN


@dataclass(frozen=True)
class Lengths:
    """The measured lengths of the examples, before any is cut."""

    # Each counter says how many examples have each length. A side of a pair counts by itself.
    by_source: Sequence[Counter[int]]
    examples: float  # This counts the training examples. A pair counts once.
    tokens: float
    is_sample: bool = False  # If this is set, `by_source` holds only some of the examples.
    is_running_text: bool = False  # The data is text files, which have no rows to keep whole.


def derive_sequences(
    data: Data, lengths: Lengths, room: Room, objective: Objective, batch: int | None
) -> list[DerivedSetting]:
    """Returns whichever of `data.seq_len` and `data.pack` the recipe leaves unset.

    `batch` is the result of `fixed_batch`.
    """
    seq_len, why_seq_len = (data.seq_len, "") if data.seq_len else _needed_length(lengths, room)
    mean_tokens, sides = lengths.tokens / max(1.0, lengths.examples), objective.sides
    step_tokens = (
        mean_tokens * min(MAX_EXAMPLES_FOR_TUNING, examples_per_step(lengths.examples, lengths.tokens)) / sides
    )
    if data.pack is not None:
        pack, why_pack = data.pack, ""
    elif not objective.packs:
        pack, why_pack = False, f"{objective.name} counts its batches in rows"
    elif batch:
        pack = lengths.tokens > (batch - 1) * sides * seq_len
        why_pack = "the steps are set, and get more to read" if pack else "packed, the data would not fill one batch"
    else:
        pack, why_pack = _should_pack(data, lengths, step_tokens / seq_len)
    packed_len = min(room.text, USUAL_SEQ_LEN, int(step_tokens / _PACKED_SEQUENCES_PER_STEP) // _MULTIPLE * _MULTIPLE)
    if pack and not data.seq_len and packed_len > seq_len:
        seq_len, why_seq_len = packed_len, f"several rows fill each sequence, and {why_seq_len}"
    derived = [
        DerivedSetting(key="data.seq_len", value=seq_len, why=why_seq_len),
        DerivedSetting(key="data.pack", value=pack, why=why_pack),
    ]
    return [setting for setting in derived if setting.why]


def fixed_batch(recipe: Recipe) -> int | None:
    """Returns the batch size if the recipe sets it, the steps and the length, and leaves `data.pack` unset.

    Packing then cannot reduce the number of steps. For any other recipe it returns None.
    """
    leaves_only_packing = recipe.data and recipe.data.seq_len and recipe.data.pack is None
    return recipe.train.batch_size if leaves_only_packing and recipe.train.fixed_steps else None


def loses_too_much(lost: int, rows: int) -> bool:
    """Returns whether too many rows are cut or dropped. One lost row is always allowed among 20 or more."""
    return lost > max(MAX_LOST_SHARE * rows, rows >= _MIN_ROWS_FOR_AN_OUTLIER)


def _needed_length(lengths: Lengths, room: Room) -> tuple[int, str]:
    """Returns the sequence length that holds every example but the outliers, and the reason for it."""
    if lengths.is_running_text:
        piece_len = max(_MIN_TEXT_TOKENS, _round_up(lengths.tokens / _MIN_TEXT_SEQUENCES))
        max_len = min(room.text, USUAL_SEQ_LEN)
        why = (
            "a short text is split into enough sequences"
            if piece_len < max_len
            else "plain text is split at this length"
        )
        return min(piece_len, max_len), why
    limits = [_outlier_limit(counts) for counts in lengths.by_source]
    kept = (
        length for counts, limit in zip(lengths.by_source, limits, strict=True) for length in counts if length <= limit
    )
    longest, of_sample = max(kept, default=0), " of a sample" * lengths.is_sample
    wanted = _round_up(max(USUAL_SEQ_LEN, min(2 * longest, max(limits))) if lengths.is_sample else longest)
    if longest >= room.example:
        return room.example, "the model has no room for more"
    if any(max(counts, default=0) > longest for counts in lengths.by_source):
        return min(wanted, room.example), f"but for outliers, the longest example{of_sample} has {longest:,} tokens"
    return min(wanted, room.example), f"the longest example{of_sample} has {longest:,} tokens"


def _outlier_limit(counts: Counter[int]) -> float:
    """Returns the length beyond which a few examples would make every step need more memory."""
    if counts.total() < _MIN_ROWS_FOR_AN_OUTLIER:
        return math.inf
    longer = 0
    for length in sorted(counts, reverse=True):
        if (longer := longer + counts[length]) > max(1, int(OUTLIER_SHARE * counts.total())):
            break
    return max(USUAL_SEQ_LEN, _OUTLIER_FACTOR * length)


def _should_pack(data: Data, lengths: Lengths, sequences_per_step: float) -> tuple[bool, str]:
    """Returns whether to pack, and the reason."""
    if len(data.sources) > 1:
        return True, "the weights of a mixture then share out tokens, however long the rows are"
    if lengths.examples < _MIN_EXAMPLES_TO_PACK or sequences_per_step < 2:
        return False, "packed, this much data would leave too few steps"
    return True, "there is enough data to fill the sequences of every step"


def _round_up(tokens: float) -> int:
    return _MULTIPLE * max(1, math.ceil(tokens / _MULTIPLE))


# A step of fine-tuning sees at most this many examples. Adapters learn less from larger batches, and a fine-tune gains
# little speed from them.
MAX_EXAMPLES_FOR_TUNING = 128
MAX_EXAMPLES_FROM_SCRATCH = 2048


def examples_per_step(examples: float, tokens: float) -> float:
    """Returns how many examples an optimizer step should see, for data with this many examples and tokens.

    The number grows with the square root of the data, as the critical batch size does. Long examples count by their
    tokens.
    """
    return min(math.sqrt(examples) / 4, 4 * examples / math.sqrt(max(1.0, tokens)))


def round_batch_size(sequences: float) -> int:
    """Rounds to a whole number and, from 8 on, to a power of two, which any usual number of GPUs divides."""
    return max(1, round(sequences)) if sequences < 6.5 else 1 << round(math.log2(sequences))
