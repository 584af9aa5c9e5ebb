"""How much a recipe's data will come to, from its files' sizes and a small sample, without preparing it."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from orchestrator.data import shards
from orchestrator.data.building import MOST_UNPLACED
from orchestrator.data.examples import Encoder
from orchestrator.data.files import LocalFile, Source
from orchestrator.data.formats import Passage, Row, format_by_name
from orchestrator.data.packing import pack_lengths
from orchestrator.data.pair_examples import encoder_for
from orchestrator.data.rows.choices import with_options
from orchestrator.data.rows.meaning import Skipped, interpret
from orchestrator.data.rows.shapes import shape_of
from orchestrator.data.rows.turns import Conversation
from orchestrator.data.sampling import RowSample, sample_file
from orchestrator.data.sources import Feed
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.defaults.sequences import Lengths, loses_too_much
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Data, DataSource
from orchestrator.recipe.training import SFT, Objective
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.system.threads import in_parallel

TOKENS_PER_CORE_S = 500_000  # See docs/benchmarks.md.
_PLACES = [0.0, 0.5, 1.0]
_LEAST_ERROR = 0.05
_CHARS_PER_TOKEN, _CHARS_ERROR = 4.0, 0.3  # Of English, where there is no tokenizer to ask.
_TOKENS_PER_TURN = 4
_SEQUENCES_PACKED = 100


@dataclass(frozen=True)
class DataSize:
    info: DataInfo  # With no fingerprint.
    low: float  # The multiples of its tokens and sequences between which the real counts should lie.
    high: float
    remote_bytes: int  # To download.
    core_s: float  # To prepare.
    sampled_rows: int
    problem: str = ""  # Why, by the sample, no run could be launched on it.
    too_long: str = ""  # As in a Summary.


class _Measured(NamedTuple):
    lengths: list[int]  # Of the examples.
    trained: int
    rows: int
    file_bytes: float
    is_tokens: bool = False  # Nothing is left to tokenize.
    unplaced: int = 0
    too_long: int = 0
    sides: Sequence[int] = ()  # The lengths again, with those of a pair apart. A text file has none.


class _Amount(NamedTuple):
    rows: float
    tokens: float
    trained: float
    sequences: float
    error: float  # In tokens, either way.
    remote_bytes: float
    core_s: float
    sampled_rows: float
    unplaced: float = 0  # Of the sampled rows.
    too_long: float = 0  # Of the sampled rows.
    examples: float = 0


class _Layout(NamedTuple):
    seq_len: int
    pack: bool
    encoder: Encoder | None


def estimate_size(
    data: Data, feeds: Sequence[Feed], tokenizer: ModelTokenizer | None, objective: Objective = SFT
) -> DataSize:
    """Raises what preparing the sampled rows would."""
    assert data.seq_len
    encoder = encoder_for(tokenizer, data.seq_len, objective) if tokenizer else None
    if objective.compares and not encoder:
        raise InputError("Pairs can be measured only with the tokenizer.")
    kept, layout = 1 - data.eval_fraction, _Layout(objective.sides * data.seq_len, bool(data.pack), encoder)

    def total(parts: Sequence[tuple[list[Source], DataSource]]) -> _Amount:
        return _sum([each for files, source in parts for each, _ in _amounts(files, source, layout)])

    train = total([(feed.train, feed.source) for feed in feeds])
    held_out = total([(feed.held_out, feed.held_out_source) for feed in feeds])
    if not train.trained:
        raise InputError(
            f"{feeds[0].source.path}: none of the {train.sampled_rows:,} rows that were tried can be trained."
        )
    info = DataInfo(
        fingerprint="",
        rows=round(train.rows + held_out.rows),
        tokens=math.ceil(train.tokens * kept),
        trained_tokens=math.ceil(train.trained * kept),
        skipped=0,
        truncated=0,
        sequences=math.ceil(train.sequences * kept),
        eval_sequences=math.ceil(train.sequences * data.eval_fraction + held_out.sequences),
        seq_len=layout.seq_len,
        examples=math.ceil(train.examples * kept),
    )
    error = 1 + train.error / train.tokens + (0.0 if tokenizer else _CHARS_ERROR)
    remote_bytes, core_s = round(train.remote_bytes + held_out.remote_bytes), train.core_s + held_out.core_s
    problem = (
        f"The chat template cannot hold {train.unplaced:,} of the {train.sampled_rows:,} rows that were tried. "
        "`orch data RECIPE --set data.max_rows=1000` names the causes."
    )
    is_lossy = train.unplaced > MOST_UNPLACED * train.sampled_rows
    tried, too_long = round(train.sampled_rows), round(train.too_long)
    lost = f"{too_long:,} of the {tried:,} rows that were tried" * loses_too_much(too_long, tried)
    return DataSize(info, 1 / error, error, remote_bytes, core_s, tried, problem * is_lossy, lost)


def sample_lengths(feeds: Sequence[Feed], encoder: Encoder, piece_len: int) -> Lengths:
    """Text files count in pieces of `piece_len` tokens."""
    layout, by_source, amounts, has_rows = _Layout(piece_len, False, encoder), [], [], False
    for feed in feeds:
        for files, source in ((feed.train, feed.source), (feed.held_out, feed.held_out_source)):
            found = _amounts(files, source, layout)
            measured = [each for _, of_kind in found for each in of_kind]
            by_source.append(Counter(length for each in measured for length in each.sides or each.lengths))
            has_rows |= any(each.sides for each in measured)
            amounts += [amount for amount, _ in found] if files is feed.train else []
    total = _sum(amounts)
    return Lengths(by_source, total.examples, total.tokens, is_sample=True, is_running_text=not has_rows)


def _sum(amounts: Sequence[_Amount]) -> _Amount:
    return _Amount(*(sum(each[at] for each in amounts) for at in range(len(_Amount._fields))))


def _amounts(files: list[Source], source: DataSource, layout: _Layout) -> list[tuple[_Amount, list[_Measured]]]:
    """A byte holds more tokens in one format or compression than in another, so each has its own sample."""
    left, amounts = source.max_rows, []
    # Where only the first rows count, so does the files' order.
    for _, alike in groupby(files if left else sorted(files, key=_kind), _kind):
        amounts.append(_amount(list(alike), source.model_copy(update={"max_rows": left}), layout))
        if left and (left := left - round(amounts[-1][0].rows)) <= 0:
            break
    return amounts


def _kind(file: Source) -> tuple[str, str]:
    return format_by_name(file.name) or "", file.name.lower().rpartition(".")[2]


def _amount(files: list[Source], source: DataSource, layout: _Layout) -> tuple[_Amount, list[_Measured]]:
    sizes = [files[0].size(), *in_parallel(lambda file: file.size(), files[1:])]
    measured = _measure(files, sizes, source, layout)
    if source.max_rows and measured:  # Then only the files that those rows come from count.
        wanted = (
            source.max_rows * sum(each.file_bytes for each in measured) / max(1, sum(each.rows for each in measured))
        )
        if wanted < sum(sizes):
            count = int(np.searchsorted(np.cumsum(sizes), wanted)) + 1
            measured = _measure(files[:count], sizes[:count], source, layout, wanted / sum(sizes[:count]))
    lengths, rows = [length for each in measured for length in each.lengths], sum(each.rows for each in measured)
    if not lengths:
        return _Amount(0, 0, 0, 0, 0, 0, 0, rows), measured
    sampled_bytes, sampled_tokens = sum(each.file_bytes for each in measured), sum(lengths)
    scale = sum(sizes) / sampled_bytes
    by_rows = bool(source.max_rows and rows and source.max_rows / rows < scale)
    scale = (source.max_rows or 0) / rows if by_rows else scale
    rates = [sum(each.lengths) / max(1, each.rows if by_rows else each.file_bytes) for each in measured]
    mean = sampled_tokens / (rows if by_rows else sampled_bytes)
    # Samples differ from each other, and each from its neighbours by chance.
    chance = 2 * float(np.std(lengths) / np.mean(lengths)) * math.sqrt(max(0.0, 1 - 1 / scale) / len(lengths))
    error = max(abs(rate / mean - 1) for rate in rates) + chance + _LEAST_ERROR
    tokens = scale * sampled_tokens
    amount = _Amount(
        rows=scale * rows,
        tokens=tokens,
        trained=scale * sum(each.trained for each in measured),
        sequences=scale * (_packed(lengths, layout.seq_len) if layout.pack else len(lengths)),
        error=error * tokens,
        remote_bytes=0 if isinstance(files[0], LocalFile) else scale * sampled_bytes,
        core_s=tokens / TOKENS_PER_CORE_S / (20 if measured[0].is_tokens else 1),
        sampled_rows=rows,
        unplaced=sum(each.unplaced for each in measured),
        too_long=sum(each.too_long for each in measured),
        examples=scale * len(lengths),
    )
    return amount, measured


def _measure(
    files: list[Source], sizes: list[int], source: DataSource, layout: _Layout, share: float = 1.0
) -> list[_Measured]:
    """At the start, the middle and the end of the first `share` of all their bytes."""
    ends, places = np.cumsum(sizes), dict[int, list[float]]()
    for place in _PLACES if ends[-1] else ():
        at = int(np.searchsorted(ends, byte := max(1.0, place * share * ends[-1])))
        places.setdefault(at, []).append(place and float(1 - (ends[at] - byte) / sizes[at]))
    samples = in_parallel(lambda at: sample_file(files[at], source, places[at]), places)
    return [_measured(sample, source, layout.seq_len, layout.encoder) for of_file in samples for sample in of_file]


def _measured(sample: RowSample, source: DataSource, seq_len: int, encoder: Encoder | None) -> _Measured:
    rows = [item for item in with_options(sample.items, source) if isinstance(item, Row)]
    if passages := [item for item in sample.items if isinstance(item, Passage)]:
        chars = sum(len(passage.text) for passage in passages)
        tokens = len(encoder.passages(passages, first=True)) if encoder else round(chars / _CHARS_PER_TOKEN)
        return _Measured(_pieces(tokens, seq_len), tokens, sample.rows, sample.file_bytes)
    if encoder is None:
        lengths = [length for row in rows for length in _by_characters(row, source, seq_len)]
        return _Measured(lengths, sum(lengths), sample.rows, sample.file_bytes)
    chunk = encoder.rows(rows, source)
    trained, is_tokens = (
        np.count_nonzero(chunk.words & shards.TRAINED),
        next(iter(chunk.tally.shapes)).startswith("token"),
    )
    lengths = [len(words) for words in chunk.examples(encoder.sides)]
    lost = chunk.tally.unplaced, chunk.tally.too_long + chunk.tally.truncated
    return _Measured(lengths, int(trained), sample.rows, sample.file_bytes, is_tokens, *lost, chunk.lengths.tolist())


def _by_characters(row: Row, source: DataSource, seq_len: int) -> list[int]:
    with suppress(Skipped):
        meaning = interpret(row, shape_of(row, source), lambda clause: None)
        if isinstance(meaning, Conversation):
            chars = sum(len(turn.text + turn.reasoning) + len(str(turn.calls or "")) for turn in meaning.turns)
            return [min(seq_len, round(chars / _CHARS_PER_TOKEN) + _TOKENS_PER_TURN * len(meaning.turns))]
        return _pieces(
            round(len(meaning) / _CHARS_PER_TOKEN) + 1 if isinstance(meaning, str) else len(meaning.ids), seq_len
        )
    return []


def _pieces(tokens: int, seq_len: int) -> list[int]:
    return [min(seq_len, tokens - start) for start in range(0, tokens, seq_len)]


def _packed(lengths: list[int], seq_len: int) -> float:
    """The sequences that these examples take among many of their kind."""
    if max(lengths) * _SEQUENCES_PACKED < seq_len:
        return sum(lengths) / seq_len
    copies = math.ceil(_SEQUENCES_PACKED * seq_len / sum(lengths))
    return len(pack_lengths(lengths * copies, seq_len)) / copies
