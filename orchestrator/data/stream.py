"""A source's files as chunks of examples: read here, tokenized on every core, and given back in order."""

import math
import pickle
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from orchestrator.data.chunks import Chunk, ChunkBuilder
from orchestrator.data.examples import Encoder
from orchestrator.data.files import LocalFile, Source
from orchestrator.data.formats import Passage, Row, read_rows
from orchestrator.data.pool import ProcessPool, usable_cores
from orchestrator.data.rows.choices import with_options
from orchestrator.data.rows.shapes import recognises
from orchestrator.data.shards import Words
from orchestrator.data.tally import Tally
from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import DataSource
from orchestrator.system.threads import in_background, in_parallel

BATCH_BYTES = 1 << 18  # The tokenizer holds some 200 bytes a token.
POOL_FROM_BYTES = 1_500_000  # Less is done by the time that other processes have started.
FEW_ROWS = 100_000  # Up to so many are read from where they are, without fetching the file.
RUNNING_TEXT = "plain text"  # The shape of a text file.
GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples fall evenly over [0, 1), and in step with no pattern in the rows.
_MOST_BYTES_FOR_A_SAMPLE = 1_000_000_000
_LEAST_FILES_FOR_A_SAMPLE = 8
_LINE_START = re.compile(r"^[^\S\n]*\S", re.MULTILINE)


class Finished(Protocol):
    """Keeps each file's chunks, so that a preparation which is cut short need not make them again."""

    def rows_in(self, file: Source) -> int | None:
        """None if it is not kept."""

    def load(self, file: Source) -> Iterator[Chunk]: ...

    def add(self, chunk: Chunk) -> None: ...

    def commit(self, file: Source) -> None:
        """What was added since the last commit is all of this file."""


class _Batch(NamedTuple):
    source: DataSource
    rows: list[bytes]  # Pickled, which also measures them.
    passages: bool = False
    first: bool = False


class _FileEnd(NamedTuple):
    file: Source
    tally: Tally  # What reading it showed.
    kept: bool = False


def _work(encoder: Encoder, batch: _Batch) -> Chunk | Words:
    items = map(pickle.loads, batch.rows)
    return encoder.passages(list(items), first=batch.first) if batch.passages else encoder.rows(items, batch.source)


class ChunkStream:
    """The result does not depend on the number of processes."""

    def __init__(self, encoder: Encoder, seq_len: int, finished: Finished | None = None) -> None:
        """Text files are split into pieces of `seq_len` tokens."""
        self._encoder, self._seq_len, self._finished = encoder, seq_len, finished
        self._work, self._cores = partial(_work, encoder), usable_cores()
        self._pool: ProcessPool[_Batch, Chunk | Words] | None = None
        self._bytes = 0

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def chunks(self, files: Sequence[Source], source: DataSource) -> Iterator[Chunk]:
        held = np.empty(0, np.uint32)  # The end of a text file's tokens so far, which does not fill a sequence.
        for result in self._results(self._batches(files, source)):
            if isinstance(result, _FileEnd) and result.kept and self._finished:
                yield from self._finished.load(result.file)
                continue
            if isinstance(result, Chunk):
                chunk = result
            else:
                ended, built = isinstance(result, _FileEnd), ChunkBuilder()
                tokens = held if isinstance(result, _FileEnd) else np.concatenate([held, result])
                ready = len(tokens) if ended else len(tokens) - len(tokens) % self._seq_len
                built.add_text(tokens[:ready], self._seq_len, starts_row=True, each=True)
                chunk, held = built.finish(result.tally if isinstance(result, _FileEnd) else Tally()), tokens[ready:]
            if self._finished:
                self._finished.add(chunk)
                if isinstance(result, _FileEnd):
                    self._finished.commit(result.file)
            yield chunk

    def _results(self, batches: Generator[_Batch | _FileEnd, None, None]) -> Iterator[Chunk | Words | _FileEnd]:
        """A fault in reading is raised after those of the rows before it."""
        waiting: deque[_Batch | _FileEnd | Future[Chunk | Words]] = deque()

        def take() -> Chunk | Words | _FileEnd:
            item = waiting.popleft()
            return (
                self._work(item) if isinstance(item, _Batch) else item if isinstance(item, _FileEnd) else item.result()
            )

        with closing(batches):
            while True:
                try:
                    item = next(batches, None)
                except OrchError:
                    while waiting:
                        yield take()
                    raise
                if item is None:
                    break
                waiting.append(item)
                self._bytes += sum(map(len, item.rows)) if isinstance(item, _Batch) else 0
                if self._cores > 1 and self._bytes > POOL_FROM_BYTES:
                    self._pool = self._pool or ProcessPool(self._work, self._cores)
                    waiting = deque(self._pool.submit(each) if isinstance(each, _Batch) else each for each in waiting)
                while len(waiting) > 4 * self._cores + 4:
                    yield take()
        while waiting:
            yield take()

    def _batches(self, files: Sequence[Source], source: DataSource) -> Generator[_Batch | _FileEnd, None, None]:
        if source.sample_rows:
            yield from self._sampled(files, source, source.sample_rows)
            return
        left = source.max_rows
        for at, file in enumerate(files):
            if left == 0:
                return
            if self._finished and (rows := self._finished.rows_in(file)) is not None:
                yield _FileEnd(file, Tally(), kept=True)
            else:
                coming = files[at + 1] if left is None and at + 1 < len(files) else None
                is_kept = coming and self._finished and self._finished.rows_in(coming) is not None
                rows = yield from self._of_file(file, source, left, None if is_kept else coming)
            left = None if left is None else left - rows

    def _sampled(self, files: Sequence[Source], source: DataSource, wanted: int) -> Iterator[_Batch | _FileEnd]:
        """Counts the rows first. Of much data in many files, it reads only some files, spread evenly."""
        stride, left, counts = 1 if source.max_rows else _stride(files), source.max_rows, list[int]()
        for file in files[::stride]:
            items = rows_of(file, source, lambda note: None, few=bool(left and left <= FEW_ROWS))
            counts.append(0 if left == 0 else sum(lines for _, lines in counted(items, left)))
            left = left and left - counts[-1]
        share = wanted / max(1, sum(counts))
        for file, rows in zip(files[::stride], counts, strict=True):
            if self._finished and self._finished.rows_in(file) is not None:
                yield _FileEnd(file, Tally(), kept=True)
            elif rows:
                for each in self._of_file(file, source, rows if source.max_rows else None, None, share):
                    if isinstance(each, _FileEnd):
                        each.tally.unsampled += round(rows * (len(files) / len(counts) - 1))
                    yield each

    def _of_file(
        self, file: Source, source: DataSource, most: int | None, coming: Source | None, share: float = 1.0
    ) -> Generator[_Batch | _FileEnd, None, int]:
        """Yields that `share` of its rows, and returns their number. The `coming` file is downloaded meanwhile."""
        tally, batch, n_bytes, rows = Tally(), _Batch(source, [], first=True), 0, 0
        try:
            items = counted(rows_of(file, source, tally.note, few=bool(most and most <= FEW_ROWS)), most)
            for at, (item, lines) in enumerate(items):
                if at * GOLDEN_RATIO % 1 >= share:
                    tally.unsampled += lines
                    continue
                if coming and not isinstance(coming, LocalFile):
                    in_background(coming.prefetch)
                rows, coming = rows + lines, None
                if isinstance(item, Passage):  # Its rows are counted here, and not where it is tokenized.
                    tally.rows, tally.shapes[RUNNING_TEXT], batch = rows, None, batch._replace(passages=True)
                    tally.stop_tokens.add(self._encoder.eos_id)
                batch.rows.append(pickle.dumps(item))
                if (n_bytes := n_bytes + len(batch.rows[-1])) >= BATCH_BYTES:
                    yield batch
                    batch, n_bytes = _Batch(source, []), 0
        except OrchError:
            yield from [batch] if batch.rows else ()
            raise
        yield from [batch] if batch.rows else ()
        if not rows:
            tally.note(f"{file.name} has no rows.")
        yield _FileEnd(file, tally)
        return rows


def _stride(files: Sequence[Source]) -> int:
    n_bytes = sum(in_parallel(lambda file: file.size(), files))
    return max(1, min(math.ceil(n_bytes / _MOST_BYTES_FOR_A_SAMPLE), len(files) // _LEAST_FILES_FOR_A_SAMPLE))


def rows_of(file: Source, source: DataSource, note: Callable[[str], None], *, few: bool) -> Iterator[Row | Passage]:
    with file.open(few) as opened:
        yield from with_options(read_rows(opened, file.name, partial(recognises, source), note), source)


def counted(items: Iterable[Row | Passage], most: int | None) -> Iterator[tuple[Row | Passage, int]]:
    """Each with the rows that start in it, up to `most`. A row of a text file is a line that is not blank."""
    rows, mid_line = 0, False
    for item in items:
        lines = 1
        if isinstance(item, Passage):
            lead = "x" if mid_line else ""  # Stands for the part of the line that the last passage held.
            starts = [match.start() - len(lead) for match in _LINE_START.finditer(lead + item.text)][len(lead) :]
            mid_line, lines = not item.last and bool((lead + item.text).rpartition("\n")[2].strip()), len(starts)
            if most is not None and rows + lines > most:
                item, lines = item._replace(text=item.text[: starts[most - rows]].rstrip(), last=True), most - rows
        yield item, lines
        rows += lines
        if rows == most and (isinstance(item, Row) or item.last):
            return
