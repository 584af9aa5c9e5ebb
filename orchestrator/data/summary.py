"""All that is known of one preparation beyond its shards."""

from itertools import pairwise

import numpy as np

from orchestrator.data import shards
from orchestrator.data.shards import Words
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo

Runs = tuple[tuple[str, bool], ...]  # An example as runs of text, and whether each is trained.


class SourceCounts(codec.Value):
    """Of one source of a mixture."""

    name: str
    path: str
    weight: float
    share: float  # Of the run's sequences.
    rows: int
    skipped: int
    truncated: int
    tokens: int
    trained_tokens: int
    sequences: int
    eval_sequences: int


class Summary(codec.Record):
    info: DataInfo
    notes: tuple[str, ...]  # Warnings: what was skipped, truncated or left out.
    shapes: tuple[str, ...]
    unused_columns: tuple[str, ...]
    template: str | None = None  # "model", "recipe" or "default"; None for plain text.
    example: Runs
    examples: int
    longest: int  # The longest example, in tokens.
    highest_token: int
    files: dict[str, int]  # Name -> bytes.
    more_examples: tuple[Runs, ...] = ()  # Of the first conversation.
    split: int = 0  # Conversations that became several examples.
    sources: tuple[SourceCounts, ...] = ()
    problem: str = ""  # Why no run may be launched on it.
    too_long: str = ""  # A source and its count of rows that are cut or dropped for their length, if that is high.
    lost_share: float = 0.0  # The highest share of such rows in any source.


def decoded(words: Words, tokenizer: ModelTokenizer) -> Runs:
    ids, trained = (words & shards.TOKEN).tolist(), (words & shards.TRAINED).astype(bool)
    ends = [*(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    # Each from the start, since spaces depend on it.
    texts = ["", *(tokenizer.backend.decode(ids[:end], skip_special_tokens=False) for end in ends)]
    runs = (text[len(before) :] for before, text in pairwise(texts))
    return tuple((text, bool(trained[end - 1])) for text, end in zip(runs, ends, strict=True))
