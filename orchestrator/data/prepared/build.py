"""Write the shards of a recipe's data, in one pass over its source files and in constant memory."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from statistics import fmean
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.hold_out import HoldOut
from orchestrator.data.images.folders import folder_version
from orchestrator.data.images.loading import LoadedImage
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.image_packs import PackWriter
from orchestrator.data.prepared.packing import Packer
from orchestrator.data.prepared.shards import FlaggedTokens, ImagePack, Shard, ShardGroup, ShardIndex, Spool
from orchestrator.data.prepared.summary import SourceCounts, Summary, decode_example
from orchestrator.data.rows.images import STRAY_MARK
from orchestrator.data.rows.turns import TYPED_MARK
from orchestrator.data.sources import Feed, file_names
from orchestrator.data.tally import Tally
from orchestrator.data.tokenizing.chunks import Chunk
from orchestrator.data.tokenizing.objective_encoders import encoder_for
from orchestrator.data.tokenizing.stream import ChunkCache, ChunkStream
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.defaults.sequences import loses_too_much
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some
from orchestrator.recipe.schema import Data
from orchestrator.recipe.training import Objective
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo

Progress = Callable[[str], None]  # This callback takes a line of progress to show the user.

# A launch is refused if the chat template cannot hold more than this share of a source's rows.
MAX_UNPLACED_SHARE = 0.1
_EXAMPLES_SHOWN = 3
_TEMPLATE_ADVICE = "or name another template with data.chat_template."


class _SplitWriter:
    """Collects one source's training examples, or its held-out ones, and writes them as shards."""

    def __init__(
        self, file: BinaryIO, packed_len: int, sides: int, seen: NDArray[np.bool_], packs: PackWriter, is_trained: bool
    ) -> None:
        """With a `packed_len` of 0, nothing is packed and each example is a sequence.

        `sides` examples in a row stay together, which is 2 for preference pairs. `seen` has a flag for each token id,
        which is set once that token occurs in the data.
        """
        self.spool, self._packer = Spool(file), Packer(packed_len) if packed_len else None
        self._file, self._sides, self._seen, self._packs, self._is_trained = file, sides, seen, packs, is_trained
        self.examples = self.tokens = self.trained_tokens = self.longest = 0
        # These examples of the first row are shown to the user, with their images.
        self.first_row: list[tuple[FlaggedTokens, Sequence[LoadedImage]]] = []
        self.shards: tuple[Shard, ...] = ()

    def add(self, chunk: Chunk) -> None:
        if not len(chunk.lengths):
            return
        if not self.first_row:
            first_row_examples = np.count_nonzero(np.cumsum(chunk.starts_row) == 1) if chunk.tally.chat else self._sides
            self.first_row = list(islice(chunk.with_images(), min(max(1, int(first_row_examples)), _EXAMPLES_SHOWN)))
        self.examples += len(chunk.lengths)
        self.longest = max(self.longest, int(chunk.lengths.max()))
        self.tokens += len(chunk.flagged_tokens)
        self.trained_tokens += int(np.count_nonzero(chunk.flagged_tokens >= shards.TRAINED_FLAG))
        self._seen[chunk.flagged_tokens & shards.TOKEN_MASK] = True
        lengths = chunk.lengths.reshape(-1, self._sides).sum(1).tolist()
        for row, length in zip(self._with_attachments(chunk), lengths, strict=True):
            self._store(self._packer.add(row, length) if self._packer else [row])

    def _with_attachments(self, chunk: Chunk) -> Iterable[FlaggedTokens]:
        """Returns the examples as they are stored, with those that stay together joined."""
        if not (chunk.attachments or chunk.images):
            return chunk.examples(self._sides)
        examples = [
            shards.attach(example, self._packs.attach(attachment or b"", images))
            for (example, images), attachment in zip_longest(chunk.with_images(), chunk.attachments)
        ]
        return (np.concatenate(examples[at : at + self._sides]) for at in range(0, len(examples), self._sides))

    def finish(self, folder: Path, stem: str) -> None:
        self._store(self._packer.flush() if self._packer else [])
        self.shards = self.spool.write_shards(folder, stem)
        self._file.close()  # Closing the file frees its disk space for the next source.

    def _store(self, sequences: Iterable[FlaggedTokens]) -> None:
        for sequence in sequences:
            self.spool.add(sequence)
            self._packs.count(sequence, is_trained=self._is_trained)


@dataclass(frozen=True)
class _SourceBuild:
    """The state of the build for one source."""

    feed: Feed
    tally: Tally
    train: _SplitWriter
    held_out: _SplitWriter
    files: list[str]  # These are the file names of all sources, by which warnings shorten their paths.


def build(
    feeds: Sequence[Feed],
    tokenizer: ModelTokenizer,
    data: Data,
    objective: Objective,
    folder: Path,
    progress: Progress,
    chunk_cache: ChunkCache | None = None,
    eval_keys: Iterable[int] = (),
) -> Summary:
    """Writes the shards, the tokenizer and their index into `folder`.

    Rows whose `row_key` is in `eval_keys` are left out of training. With a `chunk_cache`, the files that an earlier
    attempt finished are not tokenized again.
    """
    assert data.seq_len
    tally, seen, hold_out = Tally(), np.zeros(tokenizer.size, np.bool_), HoldOut(data.eval_fraction, eval_keys)
    files, sides, sequence_tokens = file_names(feeds), objective.sides, objective.sides * data.seq_len
    encoder = encoder_for(tokenizer, data.seq_len, objective)
    with closing(ChunkStream(encoder, data.seq_len, chunk_cache)) as stream, ExitStack() as spools:
        packs = spools.enter_context(closing(PackWriter(folder, encoder.images)))

        def split(*, is_trained: bool) -> _SplitWriter:
            file = spools.enter_context(tempfile.TemporaryFile(dir=folder))
            return _SplitWriter(file, sequence_tokens if data.pack else 0, sides, seen, packs, is_trained)

        sources = [
            _SourceBuild(feed, Tally(), split(is_trained=True), split(is_trained=False), files) for feed in feeds
        ]
        # Every `eval_path` is read first, since a copy of one of its rows may be in any source's training files.
        eval_tallies = [_read_eval_files(source, stream, hold_out) for source in sources]
        for number, (source, eval_tally) in enumerate(zip(sources, eval_tallies, strict=True)):
            _read_training_files(source, stream, hold_out, eval_tally, progress)
            progress(f"Writing {source.train.tokens + source.held_out.tokens:,} tokens")
            source.train.finish(folder, f"train{number or ''}")
            source.held_out.finish(folder, f"eval{number or ''}")
            tally.add(source.tally)
        image_packs = packs.finish()
    if image_packs and (where := tally.first_place_of(STRAY_MARK)):
        raise InputError(f"{where}: this row has an {TYPED_MARK} mark, and no image.")
    if image_packs:  # The rows of these tokens must stay as the tower knows them, however unused they look.
        seen[encoder.images.marker_ids()] = False
    if tally.chat and (missing := tokenizer.missing_markers()):
        tally.note(
            "data.chat_template uses tokens that the tokenizer lacks. "
            f"Put them in data.add_tokens: {list_some(missing)}."
        )
    index = _write_index(sources, tokenizer.files_for_export(chat=tally.chat), image_packs, folder)
    seen[list(map(tokenizer.backend.token_to_id, data.add_tokens))] = True
    if objective.samples_answers:  # Its answers will have the stop tokens, although no prompt need have them.
        seen[list(tally.stop_tokens)] = True
    sampled_rows = tally.rows - sum(counts.rows for counts in eval_tallies)
    info = DataInfo(
        fingerprint=index.fingerprint(sequence_tokens),
        rows=tally.rows,
        tokens=sum(source.train.tokens for source in sources),
        trained_tokens=sum(source.train.trained_tokens for source in sources),
        skipped=tally.skipped,
        truncated=tally.truncated,
        sequences=sum(shard.sequences for shard in index.train),
        eval_sequences=sum(shard.sequences for shard in index.held_out),
        seq_len=sequence_tokens,
        stop_tokens=tuple(token for token in sorted(tally.stop_tokens) if seen[token]),
        added_tokens=tuple(token for token in sorted(tokenizer.added_tokens) if seen[token]),
        highest_token=int(np.flatnonzero(seen)[-1]),
        images=packs.counts,
        examples=sum(source.train.examples for source in sources) // sides,
        removed=tally.removed,
        undesirable_share=_undesirable_share(sources),
        sampled_share=sampled_rows
        / (sampled_rows + tally.unsampled - sum(counts.unsampled for counts in eval_tallies)),
    )
    first, *more = (decode_example(example, tokenizer, images) for example, images in sources[0].train.first_row)
    template = (
        "recipe" if tokenizer.recipe_templates else "model" if "default" in tokenizer.chat_templates else "default"
    )
    return Summary(
        info=info,
        notes=tuple(tally.notes(files)),
        shapes=tuple(tally.shapes),
        unused_columns=tuple(tally.unused_columns),
        template=template if tally.chat else None,
        example=first,
        more_examples=tuple(more),
        examples=sum(source.train.examples for source in sources),
        longest=max(split.longest for source in sources for split in (source.train, source.held_out)),
        highest_token=info.highest_token,
        files={path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*.*")},
        split=tally.split,
        sources=tuple(_source_counts(source, data) for source in sources) if data.mix else (),
        problem=next(filter(None, map(_template_problem, sources)), ""),
        lost_share=max(
            (source.tally.too_long + source.tally.truncated) / max(1, source.tally.rows) for source in sources
        ),
        too_long=next(filter(None, map(_describe_overlong_rows, sources)), ""),
        image_folders={folder: folder_version(folder) for folder in sorted(tally.image_folders)},
    )


def _read_eval_files(source: _SourceBuild, stream: ChunkStream, hold_out: HoldOut) -> Tally:
    """Reads the files of the source's `eval_path`, and returns the tally of their rows."""
    tally = Tally()
    for chunk in stream.chunks(source.feed.held_out, source.feed.held_out_source):
        tally.add(chunk.tally)
        hold_out.add_evaluated(chunk.keys)
        source.held_out.add(chunk)
    return tally


def _read_training_files(
    source: _SourceBuild, stream: ChunkStream, hold_out: HoldOut, eval_tally: Tally, progress: Progress
) -> None:
    """Reads the source's training files, and holds out `data.eval_fraction` of their rows.

    Raises InputError if the chat template refuses too many rows, or if nothing is left to train or to evaluate on.
    """
    feed, tally, eval_path_examples = source.feed, source.tally, source.held_out.examples
    hold_out.next_source()
    for chunk in stream.chunks(feed.train, feed.source):
        tally.add(chunk.tally)
        progress(f"Tokenizing: {tally.rows:,} rows so far")
        is_held_out, is_removed = hold_out.classify(chunk.keys[chunk.starts_row])
        if is_held_out.any() or is_removed.any():
            rows, tally.removed = np.cumsum(chunk.starts_row) - 1, tally.removed + int(is_removed.sum())
            source.held_out.add(chunk.select(is_held_out[rows]))
            chunk = chunk.select(~(is_held_out | is_removed)[rows])
        source.train.add(chunk)
    tally.add(eval_tally)
    if tally.refused > MAX_UNPLACED_SHARE * tally.rows:
        others = f" So it does with {tally.refused - 1:,} more." if tally.refused > 1 else ""
        raise InputError(f"{tally.first_refusal}.{others} Correct the row{'s' * bool(others)}, {_TEMPLATE_ADVICE}")
    if feed.train and not source.train.examples:
        if source.held_out.examples > eval_path_examples:
            raise InputError(
                f"{feed.source.path}: data.eval_fraction holds out all of the data. Lower it, or add rows."
            )
        if tally.removed:
            raise InputError(
                f"{feed.source.path}: all of its rows are evaluated too, and an evaluated row is never trained. "
                "Evaluate on other rows, or hold out a share with data.eval_fraction."
            )
        raise InputError("\n".join([f"{feed.source.path}: there is nothing to train on.", *tally.notes(source.files)]))
    if feed.held_out and not eval_path_examples:
        raise InputError(
            "\n".join([f"{feed.source.eval_path}: there is nothing to evaluate on.", *tally.notes(source.files)])
        )


def _write_index(
    sources: Sequence[_SourceBuild], tokenizer_files: dict[str, bytes], images: tuple[ImagePack, ...], folder: Path
) -> ShardIndex:
    groups = (
        ShardGroup(weight=_weight(source), train=len(source.train.shards), held_out=len(source.held_out.shards))
        for source in sources
    )
    index = ShardIndex(
        train=tuple(shard for source in sources for shard in source.train.shards),
        held_out=tuple(shard for source in sources for shard in source.held_out.shards),
        tokenizer={name: shards.digest(content) for name, content in tokenizer_files.items()},
        groups=tuple(groups) if len(sources) > 1 else None,
        images=images or None,
    )
    (folder / shards.TOKENIZER_FOLDER).mkdir()
    for name, content in tokenizer_files.items():
        (folder / shards.TOKENIZER_FOLDER / name).write_bytes(content)
    (folder / shards.INDEX_FILE).write_bytes(codec.encode(index))
    return index


def _weight(source: _SourceBuild) -> float:
    return source.feed.source.weight if source.feed.train else 0.0


def _undesirable_share(sources: Sequence[_SourceBuild]) -> float:
    """Returns the share of rows that are labelled false, as often as training reads each source."""
    shares = [source.tally.undesirable / max(1, source.tally.rows - source.tally.skipped) for source in sources]
    return min(1.0, fmean(shares, list(map(_weight, sources)) if len(sources) > 1 else None))


def _source_counts(source: _SourceBuild, data: Data) -> SourceCounts:
    return SourceCounts(
        name=source.feed.name,
        path=source.feed.source.path,
        weight=_weight(source),
        share=_weight(source) / sum(entry.weight for entry in data.mix),
        rows=source.tally.rows,
        skipped=source.tally.skipped,
        truncated=source.tally.truncated,
        tokens=source.train.tokens,
        trained_tokens=source.train.trained_tokens,
        sequences=len(source.train.spool),
        eval_sequences=len(source.held_out.spool),
    )


def _describe_overlong_rows(source: _SourceBuild) -> str:
    """Returns the source's path with its count of cut or dropped rows, or "" if those are few enough."""
    tally, lost = source.tally, source.tally.too_long + source.tally.truncated
    return f"{source.feed.source.path}: {lost:,} of the {tally.rows:,} rows" if loses_too_much(lost, tally.rows) else ""


def _template_problem(source: _SourceBuild) -> str:
    """Returns why a launch is refused if the chat template cannot hold enough of the rows, and otherwise ""."""
    tally = source.tally
    if tally.unplaced <= MAX_UNPLACED_SHARE * tally.rows:
        return ""
    causes = [note for note in tally.notes(source.files) if note.startswith("Skipped") and "the chat template" in note]
    return " ".join(
        [
            f"{source.feed.source.path}: the chat template cannot hold {tally.unplaced:,} of the {tally.rows:,} rows.",
            f"Above {MAX_UNPLACED_SHARE:.0%}, nothing is launched.",
            *causes,
            f"Correct the rows, {_TEMPLATE_ADVICE}",
        ]
    )
