"""Stream a source's files as chunks of examples.

This process reads the rows, all cores tokenize them, and the chunks come back in the order of the rows.
"""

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

from orchestrator.data.formats import read_rows
from orchestrator.data.formats.row import Passage, Row
from orchestrator.data.prepared.shards import FlaggedTokens
from orchestrator.data.process_pool import ProcessPool, usable_cores
from orchestrator.data.rows.images import IMAGE_SUFFIX
from orchestrator.data.rows.multiple_choice import rewrite_multiple_choice
from orchestrator.data.rows.shapes import could_be_header
from orchestrator.data.tally import Tally
from orchestrator.data.tokenizing.chunks import Chunk, ChunkBuilder
from orchestrator.data.tokenizing.encoder import Encoder
from orchestrator.files.base import InputFile
from orchestrator.files.folder import LocalFile
from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import DataSource
from orchestrator.system.threads import in_background, in_parallel

BATCH_BYTES = 1 << 18  # Batches are small, since the tokenizer holds some 200 bytes for each token.
POOL_FROM_BYTES = 1_500_000  # Less data than this is finished before other processes could start.
FEW_ROWS = 100_000  # Up to this many rows are read from a remote file in place, without downloading it.
TEXT_FILE_SHAPE = "plain text"  # A tally lists a text file under this name among its row shapes.
# Its multiples fall evenly over [0, 1), so rows that are chosen by them follow no pattern in the data.
GOLDEN_RATIO = (5**0.5 - 1) / 2
# A row's images take far more room and time than their paths. So each such word in a row counts for this many bytes.
_IMAGE_WORD, _IMAGE_WORD_BYTES = re.compile(f"image|img|photo|picture|{IMAGE_SUFFIX}".encode(), re.I), BATCH_BYTES // 16
_MAX_SAMPLED_BYTES = 1_000_000_000
_MIN_SAMPLED_FILES = 8
_LINE_START = re.compile(r"^[^\S\n]*\S", re.MULTILINE)


class ChunkCache(Protocol):
    """Keeps the chunks of finished files, so that an interrupted preparation need not tokenize them again."""

    def rows_in(self, file: InputFile) -> int | None:
        """Returns the file's number of rows, or None if its chunks are not kept."""

    def load(self, file: InputFile) -> Iterator[Chunk]: ...

    def add(self, chunk: Chunk) -> None: ...

    def commit(self, file: InputFile) -> None:
        """Keeps the chunks that were added since the last commit as the whole of this file."""


class _Batch(NamedTuple):
    """A unit of work for one process."""

    source: DataSource
    rows: list[bytes]  # The rows are pickled, which also gives their size.
    passages: bool = False  # The items are passages of a text file, and not rows.
    first: bool = False  # The batch begins its file.


class _FileEnd(NamedTuple):
    """Follows the last batch of a file."""

    file: InputFile
    tally: Tally  # This holds the counts and warnings from reading the file.
    is_cached: bool = False  # The file was not read, since the `ChunkCache` has its chunks.


def _work(encoder: Encoder, batch: _Batch) -> Chunk | FlaggedTokens:
    items = map(pickle.loads, batch.rows)
    return encoder.passages(list(items), first=batch.first) if batch.passages else encoder.rows(items, batch.source)


class ChunkStream:
    """Encodes files in batches. The result does not depend on the number of processes."""

    def __init__(self, encoder: Encoder, seq_len: int, chunk_cache: ChunkCache | None = None) -> None:
        """Text files are split into pieces of `seq_len` tokens."""
        self._encoder, self._seq_len, self._chunk_cache = encoder, seq_len, chunk_cache
        self._work, self._cores = partial(_work, encoder), usable_cores()
        self._pool: ProcessPool[_Batch, Chunk | FlaggedTokens] | None = None
        self._bytes = 0

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def chunks(self, files: Sequence[InputFile], source: DataSource) -> Iterator[Chunk]:
        # This is the tail of a text file's tokens so far, which is too short to fill a sequence.
        tail = np.empty(0, np.uint32)
        for result in self._results(self._batches(files, source)):
            if isinstance(result, _FileEnd) and result.is_cached and self._chunk_cache:
                yield from self._chunk_cache.load(result.file)
                continue
            if isinstance(result, Chunk):
                chunk = result
            else:
                ended, builder = isinstance(result, _FileEnd), ChunkBuilder()
                tokens = tail if isinstance(result, _FileEnd) else np.concatenate([tail, result])
                ready_len = len(tokens) if ended else len(tokens) - len(tokens) % self._seq_len
                builder.add_text(tokens[:ready_len], self._seq_len, starts_row=True, pieces_are_rows=True)
                chunk, tail = (
                    builder.finish(result.tally if isinstance(result, _FileEnd) else Tally()),
                    tokens[ready_len:],
                )
            if self._chunk_cache:
                self._chunk_cache.add(chunk)
                if isinstance(result, _FileEnd):
                    self._chunk_cache.commit(result.file)
            yield chunk

    def _results(self, batches: Generator[_Batch | _FileEnd, None, None]) -> Iterator[Chunk | FlaggedTokens | _FileEnd]:
        """Yields each batch's result in order. An error in reading is raised after any error in the rows before it."""
        waiting: deque[_Batch | _FileEnd | Future[Chunk | FlaggedTokens]] = deque()

        def take() -> Chunk | FlaggedTokens | _FileEnd:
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
                if self._cores > 1 and self._bytes > POOL_FROM_BYTES:
                    self._pool = self._pool or ProcessPool(self._work, self._cores)
                    waiting = deque(
                        self._pool.submit(queued) if isinstance(queued, _Batch) else queued for queued in waiting
                    )
                while len(waiting) > 4 * self._cores + 4:
                    yield take()
        while waiting:
            yield take()

    def _batches(self, files: Sequence[InputFile], source: DataSource) -> Generator[_Batch | _FileEnd, None, None]:
        if source.sample_rows:
            yield from self._sampled_batches(files, source, source.sample_rows)
            return
        rows_left = source.max_rows
        for index, file in enumerate(files):
            if rows_left == 0:
                return
            if self._chunk_cache and (rows := self._chunk_cache.rows_in(file)) is not None:
                yield _FileEnd(file, Tally(), is_cached=True)
            else:
                next_file = files[index + 1] if rows_left is None and index + 1 < len(files) else None
                is_cached = next_file and self._chunk_cache and self._chunk_cache.rows_in(next_file) is not None
                rows = yield from self._file_batches(file, source, rows_left, None if is_cached else next_file)
            rows_left = None if rows_left is None else rows_left - rows

    def _sampled_batches(
        self, files: Sequence[InputFile], source: DataSource, wanted: int
    ) -> Iterator[_Batch | _FileEnd]:
        """Yields about `wanted` rows that are spread over the files, which are first read once to count their rows.

        Of large data in many files, only some evenly spaced files are read.
        """
        stride, rows_left, counts = 1 if source.max_rows else _stride(files), source.max_rows, list[int]()
        for file in files[::stride]:
            items = rows_of(file, source, lambda note: None, few=bool(rows_left and rows_left <= FEW_ROWS))
            counts.append(0 if rows_left == 0 else sum(lines for _, lines in with_row_counts(items, rows_left)))
            rows_left = rows_left and rows_left - counts[-1]
        share = wanted / max(1, sum(counts))
        for file, rows in zip(files[::stride], counts, strict=True):
            if self._chunk_cache and self._chunk_cache.rows_in(file) is not None:
                yield _FileEnd(file, Tally(), is_cached=True)
            elif rows:
                for batch in self._file_batches(file, source, rows if source.max_rows else None, None, share):
                    if isinstance(batch, _FileEnd):
                        batch.tally.unsampled += round(rows * (len(files) / len(counts) - 1))
                    yield batch

    def _file_batches(
        self, file: InputFile, source: DataSource, max_rows: int | None, next_file: InputFile | None, share: float = 1.0
    ) -> Generator[_Batch | _FileEnd, None, int]:
        """Yields a `share` of the file's first `max_rows` rows, and returns how many that was.

        `next_file` is downloaded meanwhile.
        """
        tally, batch, n_bytes, rows = Tally(), _Batch(source, [], first=True), 0, 0
        try:
            items = with_row_counts(
                rows_of(file, source, tally.note, few=bool(max_rows and max_rows <= FEW_ROWS)), max_rows
            )
            for index, (item, lines) in enumerate(items):
                if index * GOLDEN_RATIO % 1 >= share:
                    tally.unsampled += lines
                    continue
                if next_file and not isinstance(next_file, LocalFile):
                    in_background(next_file.fetch)
                rows, next_file = rows + lines, None
                # A text file's rows are counted here, and not by the encoder.
                if isinstance(item, Passage):
                    tally.rows, tally.shapes[TEXT_FILE_SHAPE], batch = rows, None, batch._replace(passages=True)
                    tally.stop_tokens.add(self._encoder.eos_id)
                batch.rows.append(pickle.dumps(item))
                self._bytes += (row_bytes := self._work_bytes(batch.rows[-1]))
                if (n_bytes := n_bytes + row_bytes) >= BATCH_BYTES:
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

    def _work_bytes(self, pickled: bytes) -> int:
        """Returns how much a row counts towards a batch."""
        may_name_images = self._encoder.reads_images and len(pickled) < BATCH_BYTES
        return len(pickled) + (_IMAGE_WORD_BYTES * len(_IMAGE_WORD.findall(pickled)) if may_name_images else 0)


def _stride(files: Sequence[InputFile]) -> int:
    """Returns n, such that a sample needs to read only every nth file."""
    n_bytes = sum(in_parallel(lambda file: file.size(), files))
    return max(1, min(math.ceil(n_bytes / _MAX_SAMPLED_BYTES), len(files) // _MIN_SAMPLED_FILES))


def rows_of(file: InputFile, source: DataSource, note: Callable[[str], None], *, few: bool) -> Iterator[Row | Passage]:
    """Yields a file's rows, with multiple choice rewritten as prompts. With `few`, it is not downloaded whole."""
    with file.open(few) as opened:
        yield from rewrite_multiple_choice(read_rows(opened, file.name, partial(could_be_header, source), note), source)


def with_row_counts(items: Iterable[Row | Passage], max_rows: int | None) -> Iterator[tuple[Row | Passage, int]]:
    """Yields each item with the number of rows that start in it, and stops at `max_rows`.

    In a text file, a row is a line that is not blank.
    """
    rows, mid_line = 0, False
    for item in items:
        lines = 1
        if isinstance(item, Passage):
            # This stands for the start of a line that was in the previous passage.
            lead = "x" if mid_line else ""
            starts = [match.start() - len(lead) for match in _LINE_START.finditer(lead + item.text)][len(lead) :]
            mid_line, lines = not item.last and bool((lead + item.text).rpartition("\n")[2].strip()), len(starts)
            if max_rows is not None and rows + lines > max_rows:
                item, lines = (
                    item._replace(text=item.text[: starts[max_rows - rows]].rstrip(), last=True),
                    max_rows - rows,
                )
        yield item, lines
        rows += lines
        if rows == max_rows and (isinstance(item, Row) or item.last):
            return
