"""Measure a recipe's data without preparing it: its total size from a sample, and the lengths of its examples."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from orchestrator.data.formats import format_by_name
from orchestrator.data.formats.row import Passage, Row
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.build import MAX_UNPLACED_SHARE, Progress
from orchestrator.data.prepared.image_packs import count_images
from orchestrator.data.prepared.packing import pack_lengths
from orchestrator.data.rows.multiple_choice import rewrite_multiple_choice
from orchestrator.data.rows.parse import Skipped, parse_row
from orchestrator.data.rows.shapes import shape_of
from orchestrator.data.rows.turns import Conversation
from orchestrator.data.sampling import RowSample, sample_file
from orchestrator.data.sources import Feed
from orchestrator.data.tokenizing.encoder import Encoder
from orchestrator.data.tokenizing.objective_encoders import encoder_for
from orchestrator.data.tokenizing.stream import TEXT_FILE_SHAPE, ChunkStream
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.defaults.sequences import USUAL_SEQ_LEN, Lengths, Room, loses_too_much
from orchestrator.files.base import InputFile
from orchestrator.files.folder import LocalFile
from orchestrator.messages.errors import InputError
from orchestrator.models.images import Cost
from orchestrator.recipe.schema import Data, DataSource
from orchestrator.recipe.training import SFT, Objective
from orchestrator.runs.records.training_inputs import DataInfo, ImageCounts
from orchestrator.system.threads import in_parallel

TOKENS_PER_CORE_S = 500_000  # One core prepares this many tokens a second. See docs/benchmarks.md.
IMAGE_BYTES_PER_CORE_S = 10_000_000  # One core checks and stores about this much of photographs in a second.
_SAMPLE_FRACTIONS = [0.0, 0.5, 1.0]  # Samples are taken at these fractions of the way through the data.
_MIN_ERROR = 0.05  # Every estimate is given at least this relative error.
# Without a tokenizer, the ratio of English text is assumed, with this further relative error.
_CHARS_PER_TOKEN, _CHARS_ERROR = 4.0, 0.3
_TOKENS_PER_TURN = 4  # A chat template adds about this many tokens to a turn.
_SEQUENCES_PACKED = 100  # A sample is repeated until it fills this many sequences, to see how well it packs.


@dataclass(frozen=True)
class DataSize:
    """An estimate of what preparing the data would give, and cost."""

    info: DataInfo  # Its fingerprint is empty.
    # The real counts of tokens and sequences should lie between `low` and `high` times the estimates.
    low: float
    high: float
    remote_bytes: int  # Preparing would download this much.
    core_s: float  # Preparing would take one core this long.
    sampled_rows: int
    problem: str = ""  # This says why, judging by the sample, a launch would be refused.
    too_long: str = ""  # This counts the sampled rows that were cut or dropped, if they are too many.
    has_image_files: bool = False  # Some images are files of their own, on this computer or in a bucket.


class _SampleCounts(NamedTuple):
    """The counts of one sample of rows."""

    lengths: list[int]  # These are the lengths of the examples. The two sides of a pair are added up.
    trained_tokens: int
    rows: int
    file_bytes: float
    is_tokens: bool = False  # The rows hold token ids, so nothing is left to tokenize.
    unplaced: int = 0  # The chat template cannot hold this many of the rows.
    too_long: int = 0
    side_lengths: Sequence[int] = ()  # Here each side of a pair counts by itself. A text file has none.
    images: Sequence[Sequence[Cost]] = ()  # This is empty, or has the costs of the images for each of `lengths`.
    image_bytes: int = 0
    has_image_files: bool = False


class _Estimate(NamedTuple):
    """The counts of some samples, scaled up to the files that they were taken from."""

    rows: float
    tokens: float
    trained_tokens: float
    sequences: float
    error: float  # The real number of tokens may differ by this many, either way.
    remote_bytes: float
    core_s: float
    sampled_rows: float
    unplaced: float = 0  # This count and the next are of the sampled rows, and are not scaled.
    too_long: float = 0
    examples: float = 0
    image_scale: float = 0  # The files have this many times the images of their samples.


class _Layout(NamedTuple):
    """How examples are made and put into sequences. Without an encoder, tokens are estimated from characters."""

    seq_len: int
    pack: bool
    encoder: Encoder | None


def estimate_size(
    data: Data, feeds: Sequence[Feed], tokenizer: ModelTokenizer | None, objective: Objective = SFT
) -> DataSize:
    """Estimates the data's size from its files' sizes and a few samples. Raises the errors of the sampled rows."""
    assert data.seq_len
    encoder = encoder_for(tokenizer, data.seq_len, objective).for_measuring() if tokenizer else None
    if not (objective.imitates or encoder):
        raise InputError(f"Data for {objective.name} can be measured only with the tokenizer.")
    train_share, layout = 1 - data.eval_fraction, _Layout(objective.sides * data.seq_len, bool(data.pack), encoder)

    of_train = [part for feed in feeds for part in _estimate_by_kind(feed.train, feed.source, layout)]
    of_held_out = [part for feed in feeds for part in _estimate_by_kind(feed.held_out, feed.held_out_source, layout)]
    train, held_out = (_sum([amount for amount, _ in parts]) for parts in (of_train, of_held_out))
    if not (train.tokens if objective.samples_answers else train.trained_tokens):
        raise InputError(
            f"{feeds[0].source.path}: none of the {train.sampled_rows:,} rows that were tried can be trained."
        )
    info = DataInfo(
        fingerprint="",
        rows=round(train.rows + held_out.rows),
        tokens=math.ceil(train.tokens * train_share),
        trained_tokens=math.ceil(train.trained_tokens * train_share),
        skipped=0,
        truncated=0,
        sequences=math.ceil(train.sequences * train_share),
        eval_sequences=math.ceil(train.sequences * data.eval_fraction + held_out.sequences),
        seq_len=layout.seq_len,
        examples=math.ceil(train.examples * train_share),
        images=_estimate_images(of_train, layout, train_share),
    )
    error = 1 + train.error / train.tokens + (0.0 if tokenizer else _CHARS_ERROR)
    remote_bytes, core_s = round(train.remote_bytes + held_out.remote_bytes), train.core_s + held_out.core_s
    problem = (
        f"The chat template cannot hold {train.unplaced:,} of the {train.sampled_rows:,} rows that were tried. "
        "`orch data RECIPE --set data.max_rows=1000` names the causes."
    )
    is_lossy = train.unplaced > MAX_UNPLACED_SHARE * train.sampled_rows
    sampled_rows, too_long = round(train.sampled_rows), round(train.too_long)
    overlong_rows = f"{too_long:,} of the {sampled_rows:,} rows that were tried" * loses_too_much(
        too_long, sampled_rows
    )
    has_image_files = any(sample.has_image_files for _, samples in (*of_train, *of_held_out) for sample in samples)
    problems = problem * is_lossy, overlong_rows
    return DataSize(info, 1 / error, error, remote_bytes, core_s, sampled_rows, *problems, has_image_files)


def _estimate_images(
    parts: Sequence[tuple[_Estimate, list[_SampleCounts]]], layout: _Layout, train_share: float
) -> ImageCounts | None:
    """Scales the samples' images up to their files. A packed sequence is taken to be as full of them as any example."""
    totals, largest = Counter[str](), ImageCounts()
    for amount, sample in ((amount, sample) for amount, samples in parts for sample in samples if sample.images):
        counts = ImageCounts(stored=sum(map(len, sample.images)), stored_bytes=sample.image_bytes)
        for costs, length in zip(sample.images, sample.lengths, strict=True):
            counts = count_images(counts, costs, is_trained=True)
            largest = count_images(
                largest, [*costs] * (layout.seq_len // length if layout.pack else 1), is_trained=False
            )
        for name, value in counts.model_dump(exclude={"most_patches", "most_patches_in_sequence"}).items():
            totals[name] += math.ceil(value * amount.image_scale * train_share)
    return largest.replace(**totals) if totals else None


def sample_lengths(feeds: Sequence[Feed], encoder: Encoder, piece_len: int) -> Lengths:
    """Measures the lengths of a sample of the examples. Text files count as pieces of `piece_len` tokens."""
    layout, by_source, amounts, has_rows = _Layout(piece_len, False, encoder), [], [], False
    for feed in feeds:
        for files, source in ((feed.train, feed.source), (feed.held_out, feed.held_out_source)):
            estimates = _estimate_by_kind(files, source, layout)
            samples = [sample for _, kind_samples in estimates for sample in kind_samples]
            by_source.append(Counter(length for sample in samples for length in sample.side_lengths or sample.lengths))
            has_rows |= any(sample.side_lengths for sample in samples)
            amounts += [amount for amount, _ in estimates] if files is feed.train else []
    total = _sum(amounts)
    return Lengths(by_source, total.examples, total.tokens, is_sample=True, is_running_text=not has_rows)


def _sum(amounts: Sequence[_Estimate]) -> _Estimate:
    return _Estimate(*(sum(amount[field] for amount in amounts) for field in range(len(_Estimate._fields))))


def _estimate_by_kind(
    files: list[InputFile], source: DataSource, layout: _Layout
) -> list[tuple[_Estimate, list[_SampleCounts]]]:
    """Estimates each kind of file by its own samples, since tokens per byte vary with format and compression."""
    rows_left, amounts = source.max_rows, []
    # Under `max_rows` only the first rows count, so the files must stay in their order.
    for _, same_kind in groupby(files if rows_left else sorted(files, key=_kind), _kind):
        amounts.append(_estimate_files(list(same_kind), source.model_copy(update={"max_rows": rows_left}), layout))
        if rows_left and (rows_left := rows_left - round(amounts[-1][0].rows)) <= 0:
            break
    return amounts


def _kind(file: InputFile) -> tuple[str, str]:
    """Returns the file's format, and its last suffix, which tells its compression."""
    return format_by_name(file.name) or "", file.name.lower().rpartition(".")[2]


def _estimate_files(
    files: list[InputFile], source: DataSource, layout: _Layout
) -> tuple[_Estimate, list[_SampleCounts]]:
    """Returns the estimate for files of one kind, and the samples that it rests on."""
    sizes = [files[0].size(), *in_parallel(lambda file: file.size(), files[1:])]
    samples = _sample_files(files, sizes, source, layout)
    # Only the files that the first `max_rows` rows come from are sampled.
    if source.max_rows and samples:
        wanted_bytes = (
            source.max_rows
            * sum(sample.file_bytes for sample in samples)
            / max(1, sum(sample.rows for sample in samples))
        )
        if wanted_bytes < sum(sizes):
            count = int(np.searchsorted(np.cumsum(sizes), wanted_bytes)) + 1
            samples = _sample_files(files[:count], sizes[:count], source, layout, wanted_bytes / sum(sizes[:count]))
    lengths, rows = [length for sample in samples for length in sample.lengths], sum(sample.rows for sample in samples)
    if not lengths:
        return _Estimate(0, 0, 0, 0, 0, 0, 0, rows), samples
    sampled_bytes, sampled_tokens = sum(sample.file_bytes for sample in samples), sum(lengths)
    scale = sum(sizes) / sampled_bytes
    by_rows = bool(source.max_rows and rows and source.max_rows / rows < scale)
    scale = (source.max_rows or 0) / rows if by_rows else scale
    rates = [sum(sample.lengths) / max(1, sample.rows if by_rows else sample.file_bytes) for sample in samples]
    mean = sampled_tokens / (rows if by_rows else sampled_bytes)
    # The error has two parts: how far the samples differ from each other, and the chance variation within them.
    chance = 2 * float(np.std(lengths) / np.mean(lengths)) * math.sqrt(max(0.0, 1 - 1 / scale) / len(lengths))
    error = max(abs(rate / mean - 1) for rate in rates) + chance + _MIN_ERROR
    tokens = scale * sampled_tokens
    amount = _Estimate(
        rows=scale * rows,
        tokens=tokens,
        trained_tokens=scale * sum(sample.trained_tokens for sample in samples),
        sequences=scale * (_packed_sequences(lengths, layout.seq_len) if layout.pack else len(lengths)),
        error=error * tokens,
        remote_bytes=0 if isinstance(files[0], LocalFile) else scale * sampled_bytes,
        core_s=tokens / TOKENS_PER_CORE_S / (20 if samples[0].is_tokens else 1)
        + scale * sum(sample.image_bytes for sample in samples) / IMAGE_BYTES_PER_CORE_S,
        sampled_rows=rows,
        unplaced=sum(sample.unplaced for sample in samples),
        too_long=sum(sample.too_long for sample in samples),
        examples=scale * len(lengths),
        image_scale=scale,
    )
    return amount, samples


def _sample_files(
    files: list[InputFile], sizes: list[int], source: DataSource, layout: _Layout, share: float = 1.0
) -> list[_SampleCounts]:
    """Samples the files at the start, the middle and the end of the first `share` of all their bytes."""
    ends, fractions = np.cumsum(sizes), dict[int, list[float]]()
    for fraction in _SAMPLE_FRACTIONS if ends[-1] else ():
        index = int(np.searchsorted(ends, byte := max(1.0, fraction * share * ends[-1])))
        fractions.setdefault(index, []).append(fraction and float(1 - (ends[index] - byte) / sizes[index]))
    samples = in_parallel(lambda index: sample_file(files[index], source, fractions[index]), fractions)
    return [
        _count_sample(sample, source, layout.seq_len, layout.encoder)
        for file_samples in samples
        for sample in file_samples
    ]


def _count_sample(sample: RowSample, source: DataSource, seq_len: int, encoder: Encoder | None) -> _SampleCounts:
    rows = [item for item in rewrite_multiple_choice(sample.items, source) if isinstance(item, Row)]
    if passages := [item for item in sample.items if isinstance(item, Passage)]:
        chars = sum(len(passage.text) for passage in passages)
        tokens = len(encoder.passages(passages, first=True)) if encoder else round(chars / _CHARS_PER_TOKEN)
        return _SampleCounts(_piece_lengths(tokens, seq_len), tokens, sample.rows, sample.file_bytes)
    if encoder is None:
        lengths = [length for row in rows for length in _lengths_by_characters(row, source, seq_len)]
        return _SampleCounts(lengths, sum(lengths), sample.rows, sample.file_bytes)
    chunk = encoder.rows(rows, source)
    trained, is_tokens = (
        np.count_nonzero(chunk.flagged_tokens & shards.TRAINED_FLAG),
        next(iter(chunk.tally.shapes)).startswith("token"),
    )
    lengths = [len(example) for example in chunk.examples(encoder.sides)]
    lost_rows = chunk.tally.unplaced, chunk.tally.too_long + chunk.tally.truncated
    counts = _SampleCounts(
        lengths, int(trained), sample.rows, sample.file_bytes, is_tokens, *lost_rows, chunk.lengths.tolist()
    )
    rows_images = (chain(*chunk.images[at : at + encoder.sides]) for at in range(0, len(chunk.images), encoder.sides))
    return counts._replace(
        images=[[encoder.images.layout.cost(image.size) for image in images] for images in rows_images],
        image_bytes=sum({image.key: len(image.content) for image in chain(*chunk.images)}.values()),
        has_image_files=bool(chunk.tally.image_folders),
    )


def _lengths_by_characters(row: Row, source: DataSource, seq_len: int) -> list[int]:
    """Estimates the lengths of a row's examples from its characters."""
    with suppress(Skipped):
        content = parse_row(row, shape_of(row, source), lambda clause: None)
        if isinstance(content, Conversation):
            chars = sum(len(turn.text + turn.reasoning) + len(str(turn.calls or "")) for turn in content.turns)
            return [min(seq_len, round(chars / _CHARS_PER_TOKEN) + _TOKENS_PER_TURN * len(content.turns))]
        return _piece_lengths(
            round(len(content) / _CHARS_PER_TOKEN) + 1 if isinstance(content, str) else len(content.ids), seq_len
        )
    return []


def _piece_lengths(tokens: int, seq_len: int) -> list[int]:
    """Returns the lengths of the pieces that a text of this many tokens is split into."""
    return [min(seq_len, tokens - start) for start in range(0, tokens, seq_len)]


def _packed_sequences(lengths: list[int], seq_len: int) -> float:
    """Returns how many sequences these examples take when they are packed with many others like them."""
    if max(lengths) * _SEQUENCES_PACKED < seq_len:
        return sum(lengths) / seq_len
    copies = math.ceil(_SEQUENCES_PACKED * seq_len / sum(lengths))
    return len(pack_lengths(lengths * copies, seq_len)) / copies


# Measuring every row tokenizes the data a second time, so larger data is sampled.
MEASURE_ALL_UP_TO_BYTES = 16_000_000
_MEASURE_ALL_UP_TO_ROWS = 10_000  # A source with a `max_rows` up to this is small, whatever its files' sizes.


def measure_lengths(
    feeds: Sequence[Feed],
    tokenizer: ModelTokenizer,
    room: Room,
    objective: Objective,
    progress: Progress,
    *,
    measure_all: bool = False,
) -> Lengths:
    """Measures the examples' lengths before any is cut, so that `data.seq_len` can be derived.

    Every row of small data is measured. Of large data only a sample is, unless `measure_all` is given.
    """
    _ = tokenizer.size  # This reports a broken tokenizer before any row can be blamed.
    encoder = encoder_for(tokenizer, room.example, objective, room.text).for_measuring()
    piece_len = min(room.text, USUAL_SEQ_LEN)
    # A sweep's trial on `data.sample_rows` must get the settings that all of the data would.
    feeds = [feed._replace(source=feed.source.model_copy(update={"sample_rows": None})) for feed in feeds]
    large_feeds = [feed for feed in feeds if not 0 < (feed.source.max_rows or 0) <= _MEASURE_ALL_UP_TO_ROWS]
    files = [file for feed in large_feeds for file in (*feed.train, *feed.held_out)]
    n_bytes = sum(in_parallel(lambda file: file.size(), files))
    if not measure_all and n_bytes > MEASURE_ALL_UP_TO_BYTES:
        lengths = sample_lengths(feeds, encoder, piece_len)
        # Files that are large only for their images are quick to measure.
        is_small = lengths.examples <= _MEASURE_ALL_UP_TO_ROWS and all(isinstance(file, LocalFile) for file in files)
        if not (is_small and encoder.images.has_loaded):
            return lengths
    return _lengths_of_every_row(feeds, encoder, piece_len, progress)


def _lengths_of_every_row(feeds: Sequence[Feed], encoder: Encoder, piece_len: int, progress: Progress) -> Lengths:
    by_source, shapes = [], set[str]()
    rows = examples = tokens = 0
    with closing(ChunkStream(encoder, piece_len)) as stream:
        for feed in feeds:
            for files, source in ((feed.train, feed.source), (feed.held_out, feed.held_out_source)):
                by_source.append(Counter[int]())
                for chunk in stream.chunks(files, source):
                    by_source[-1].update(chunk.lengths.tolist())
                    shapes.update(chunk.tally.shapes)
                    progress(f"Measuring: {(rows := rows + chunk.tally.rows):,} rows so far")
                    if files is feed.train:
                        examples, tokens = (
                            examples + len(chunk.lengths) // encoder.sides,
                            tokens + len(chunk.flagged_tokens),
                        )
    return Lengths(by_source, examples, tokens, is_running_text=shapes == {TEXT_FILE_SHAPE})
