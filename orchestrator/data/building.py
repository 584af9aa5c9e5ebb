"""One pass from source files to shards, in constant memory."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from orchestrator.data import shards
from orchestrator.data.chunks import Chunk
from orchestrator.data.evaluated import HoldOut
from orchestrator.data.packing import Packer
from orchestrator.data.pair_examples import encoder_for
from orchestrator.data.shards import Shard, ShardGroup, ShardIndex, Spool, Words
from orchestrator.data.sources import Feed, file_names
from orchestrator.data.stream import ChunkStream, Finished
from orchestrator.data.summary import SourceCounts, Summary, decoded
from orchestrator.data.tally import Tally
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.defaults.sequences import loses_too_much
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import some
from orchestrator.recipe.schema import Data
from orchestrator.recipe.training import Objective
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo

Progress = Callable[[str], None]

MOST_UNPLACED = 0.1  # Of a source's rows.
_EXAMPLES_SHOWN = 3
_OTHER_TEMPLATE = "or name another template with data.chat_template."


class _Split:
    """A source's training or held-out examples, on their way to shards."""

    def __init__(self, file: BinaryIO, packed_len: int, sides: int, seen: NDArray[np.bool_]) -> None:
        """With a `packed_len` of 0, each example is a sequence."""
        self.spool, self._packer = Spool(file), Packer(packed_len) if packed_len else None
        self._file, self._sides, self._seen = file, sides, seen
        self.examples = self.tokens = self.trained_tokens = self.longest = 0
        self.first_row: list[Words] = []
        self.shards: tuple[Shard, ...] = ()

    def add(self, chunk: Chunk) -> None:
        if not len(chunk.lengths):
            return
        if not self.first_row:
            of_first = np.count_nonzero(np.cumsum(chunk.starts_row) == 1) if chunk.tally.chat else self._sides
            self.first_row = list(islice(chunk.examples(), min(max(1, int(of_first)), _EXAMPLES_SHOWN)))
        self.examples += len(chunk.lengths)
        self.longest = max(self.longest, int(chunk.lengths.max()))
        self.tokens += len(chunk.words)
        self.trained_tokens += int(np.count_nonzero(chunk.words >= shards.TRAINED))
        self._seen[chunk.words & shards.TOKEN] = True
        for example in chunk.examples(self._sides):
            self._store(self._packer.add(example) if self._packer else [example])

    def finish(self, folder: Path, stem: str) -> None:
        self._store(self._packer.flush() if self._packer else [])
        self.shards = self.spool.write_shards(folder, stem)
        self._file.close()  # Which frees its disk for the next source.

    def _store(self, sequences: Iterable[Words]) -> None:
        for words in sequences:
            self.spool.add(words)


@dataclass(frozen=True)
class _Built:
    feed: Feed
    tally: Tally
    train: _Split
    held_out: _Split
    files: list[str]  # Of all the feeds.


def build(
    feeds: Sequence[Feed],
    tokenizer: ModelTokenizer,
    data: Data,
    objective: Objective,
    folder: Path,
    progress: Progress,
    finished: Finished | None = None,
    evaluated: Iterable[int] = (),
) -> Summary:
    """Write the shards, the tokenizer and their index into `folder`. Rows with `evaluated` keys are not trained."""
    assert data.seq_len
    tally, seen, hold_out = Tally(), np.zeros(tokenizer.size, np.bool_), HoldOut(data.eval_fraction, evaluated)
    files, sides, sequence_tokens = file_names(feeds), objective.sides, objective.sides * data.seq_len
    encoder = encoder_for(tokenizer, data.seq_len, objective)
    with closing(ChunkStream(encoder, data.seq_len, finished)) as stream, ExitStack() as spools:

        def split() -> _Split:
            file = spools.enter_context(tempfile.TemporaryFile(dir=folder))
            return _Split(file, sequence_tokens if data.pack else 0, sides, seen)

        built = [_Built(feed, Tally(), split(), split(), files) for feed in feeds]
        of_eval_paths = [_fill_held_out(each, stream, hold_out) for each in built]  # A copy may be in any source.
        for number, (each, of_eval_path) in enumerate(zip(built, of_eval_paths, strict=True)):
            _fill(each, stream, hold_out, of_eval_path, progress)
            progress(f"Writing {each.train.tokens + each.held_out.tokens:,} tokens")
            each.train.finish(folder, f"train{number or ''}")
            each.held_out.finish(folder, f"eval{number or ''}")
            tally.add(each.tally)
    if tally.chat and (foreign := tokenizer.foreign_markers()):
        tally.note(
            f"data.chat_template uses tokens that the tokenizer lacks. Put them in data.add_tokens: {some(foreign)}."
        )
    index = _write_index(built, tokenizer.files_for_export(chat=tally.chat), data, folder)
    seen[list(map(tokenizer.backend.token_to_id, data.add_tokens))] = True
    sampled = tally.rows - sum(each.rows for each in of_eval_paths)
    info = DataInfo(
        fingerprint=index.fingerprint(sequence_tokens),
        rows=tally.rows,
        tokens=sum(each.train.tokens for each in built),
        trained_tokens=sum(each.train.trained_tokens for each in built),
        skipped=tally.skipped,
        truncated=tally.truncated,
        sequences=sum(shard.sequences for shard in index.train),
        eval_sequences=sum(shard.sequences for shard in index.held_out),
        seq_len=sequence_tokens,
        stop_tokens=tuple(token for token in sorted(tally.stop_tokens) if seen[token]),
        added_tokens=tuple(token for token in sorted(tokenizer.added_tokens) if seen[token]),
        highest_token=int(np.flatnonzero(seen)[-1]),
        examples=sum(each.train.examples for each in built) // sides,
        removed=tally.removed,
        sampled_share=sampled / (sampled + tally.unsampled - sum(each.unsampled for each in of_eval_paths)),
    )
    first, *more = (decoded(words, tokenizer) for words in built[0].train.first_row)
    template = "recipe" if tokenizer.borrowed else "model" if "default" in tokenizer.own_templates else "default"
    return Summary(
        info=info,
        notes=tuple(tally.notes(files)),
        shapes=tuple(tally.shapes),
        unused_columns=tuple(tally.unused_columns),
        template=template if tally.chat else None,
        example=first,
        more_examples=tuple(more),
        examples=sum(each.train.examples for each in built),
        longest=max(split.longest for each in built for split in (each.train, each.held_out)),
        highest_token=info.highest_token,
        files={path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*.*")},
        split=tally.split,
        sources=tuple(_counts(each, data) for each in built) if data.mix else (),
        problem=next(filter(None, map(_too_much_lost, built)), ""),
        lost_share=max((each.tally.too_long + each.tally.truncated) / max(1, each.tally.rows) for each in built),
        too_long=next(filter(None, map(_too_many_too_long, built)), ""),
    )


def _fill_held_out(built: _Built, stream: ChunkStream, hold_out: HoldOut) -> Tally:
    tally = Tally()
    for chunk in stream.chunks(built.feed.held_out, built.feed.held_out_source):
        tally.add(chunk.tally)
        hold_out.add_evaluated(chunk.keys)
        built.held_out.add(chunk)
    return tally


def _fill(built: _Built, stream: ChunkStream, hold_out: HoldOut, of_eval_path: Tally, progress: Progress) -> None:
    feed, tally, from_eval_path = built.feed, built.tally, built.held_out.examples
    hold_out.next_source()
    for chunk in stream.chunks(feed.train, feed.source):
        tally.add(chunk.tally)
        progress(f"Tokenizing: {tally.rows:,} rows so far")
        held, removed = hold_out.sort(chunk.keys[chunk.starts_row])
        if held.any() or removed.any():
            rows, tally.removed = np.cumsum(chunk.starts_row) - 1, tally.removed + int(removed.sum())
            built.held_out.add(chunk.only(held[rows]))
            chunk = chunk.only(~(held | removed)[rows])
        built.train.add(chunk)
    tally.add(of_eval_path)
    if tally.refused > MOST_UNPLACED * tally.rows:
        others = f" So it does with {tally.refused - 1:,} more." if tally.refused > 1 else ""
        raise InputError(f"{tally.first_refusal}.{others} Correct the row{'s' * bool(others)}, {_OTHER_TEMPLATE}")
    if feed.train and not built.train.examples:
        if built.held_out.examples > from_eval_path:
            raise InputError(
                f"{feed.source.path}: data.eval_fraction holds out all of the data. Lower it, or add rows."
            )
        if tally.removed:
            raise InputError(
                f"{feed.source.path}: all of its rows are evaluated too, and an evaluated row is never trained. "
                "Evaluate on other rows, or hold out a share with data.eval_fraction."
            )
        raise InputError("\n".join([f"{feed.source.path}: there is nothing to train on.", *tally.notes(built.files)]))
    if feed.held_out and not from_eval_path:
        raise InputError(
            "\n".join([f"{feed.source.eval_path}: there is nothing to evaluate on.", *tally.notes(built.files)])
        )


def _write_index(built: Sequence[_Built], files: dict[str, bytes], data: Data, folder: Path) -> ShardIndex:
    groups = (
        ShardGroup(weight=_weight(each), train=len(each.train.shards), held_out=len(each.held_out.shards))
        for each in built
    )
    index = ShardIndex(
        train=tuple(shard for each in built for shard in each.train.shards),
        held_out=tuple(shard for each in built for shard in each.held_out.shards),
        tokenizer={name: shards.digest(content) for name, content in files.items()},
        groups=tuple(groups) if len(built) > 1 else None,
    )
    (folder / shards.TOKENIZER).mkdir()
    for name, content in files.items():
        (folder / shards.TOKENIZER / name).write_bytes(content)
    (folder / shards.INDEX).write_bytes(codec.encode(index))
    return index


def _weight(built: _Built) -> float:
    return built.feed.source.weight if built.feed.train else 0.0


def _counts(built: _Built, data: Data) -> SourceCounts:
    return SourceCounts(
        name=built.feed.name,
        path=built.feed.source.path,
        weight=_weight(built),
        share=_weight(built) / sum(each.weight for each in data.mix),
        rows=built.tally.rows,
        skipped=built.tally.skipped,
        truncated=built.tally.truncated,
        tokens=built.train.tokens,
        trained_tokens=built.train.trained_tokens,
        sequences=len(built.train.spool),
        eval_sequences=len(built.held_out.spool),
    )


def _too_many_too_long(built: _Built) -> str:
    tally, lost = built.tally, built.tally.too_long + built.tally.truncated
    return f"{built.feed.source.path}: {lost:,} of the {tally.rows:,} rows" if loses_too_much(lost, tally.rows) else ""


def _too_much_lost(built: _Built) -> str:
    tally = built.tally
    if tally.unplaced <= MOST_UNPLACED * tally.rows:
        return ""
    causes = [note for note in tally.notes(built.files) if note.startswith("Skipped") and "the chat template" in note]
    return " ".join(
        [
            f"{built.feed.source.path}: the chat template cannot hold {tally.unplaced:,} of the {tally.rows:,} rows.",
            f"Above {MOST_UNPLACED:.0%}, nothing is launched.",
            *causes,
            f"Correct the rows, {_OTHER_TEMPLATE}",
        ]
    )
