"""Samples a few rows from several places in a file, and measures how many of the file's bytes they take."""

import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.data.formats import arrow, format_by_name, read_rows
from orchestrator.data.formats.row import Passage, Row
from orchestrator.data.rows.shapes import could_be_header
from orchestrator.data.tokenizing.stream import with_row_counts
from orchestrator.files.base import InputFile
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource
from orchestrator.text.decoding import unpack_start, without_partial_character
from orchestrator.text.expansion import Expansion

_SAMPLE_BYTES = 1 << 18
_MAX_HEAD_BYTES = 1 << 26
_ENOUGH_ROWS = 20
_MAX_SAMPLE_ROWS = 400
_MAX_ITEMS_IN_MEMORY = 100_000


class RowSample(NamedTuple):
    items: list[Row | Passage]
    rows: int  # This counts the rows in the items. A passage of text may hold many.
    file_bytes: float  # The items take this many bytes of their file.


def sample_file(file: InputFile, source: DataSource, places: list[float]) -> list[RowSample]:
    """Returns a sample from each of `places`, which are fractions of the way through the file.

    A format that can only be read from its start gives one sample.
    """
    with file.open(few_rows=True) as opened, opened.open("rb") if isinstance(opened, Path) else opened as stream:
        start, size = stream.peek(8), file.size()
        if arrow.starts_as_parquet(start):
            return list(_sample_parquet(stream, file.name, size, places))
        samples = [_sample_start(stream, file.name, source, size)]
        if format_by_name(file.name) == "jsonl" and start.startswith(b'{"') and size > 4 * _SAMPLE_BYTES:
            for place in filter(None, places):
                stream.seek(int(place * (size - _SAMPLE_BYTES)))
                lines = stream.read(_SAMPLE_BYTES).partition(b"\n")[2].rpartition(b"\n")[0]
                with suppress(InputError):  # This fails if the file's rows take several lines each.
                    samples.append(_parse_sample(lines, len(lines), file.name, source, whole=True))
        return [sample for sample in samples if sample.items]


def _sample_parquet(stream: Any, name: str, size: int, places: list[float]) -> Iterator[RowSample]:
    """Samples one row group for each place. The size of a row comes from the footer's count of rows."""
    rows, groups = arrow.parquet_counts(stream, name)
    for group in sorted({int(place * (groups - 1)) for place in places}) if rows else ():
        items: list[Row | Passage] = []
        n_bytes = 0
        for row in arrow.read_parquet(stream, Expansion(name, size), [group]):
            items.append(row)
            n_bytes += len(pickle.dumps(row))
            most_bytes = 2 * _SAMPLE_BYTES if len(items) >= _ENOUGH_ROWS else 64 * _SAMPLE_BYTES
            if n_bytes > most_bytes or len(items) == _MAX_SAMPLE_ROWS:
                break
        if items:
            yield RowSample(items, len(items), size * len(items) / rows)


def _sample_start(stream: Any, name: str, source: DataSource, size: int) -> RowSample:
    """Reads ever more of the file's start, until that holds enough rows."""
    head = stream.read(_SAMPLE_BYTES)
    while True:
        whole = len(head) >= size
        content = head if whole else unpack_start(head, name)
        if not whole and not arrow.starts_as_arrow(content):
            content = without_partial_character(content)
        sample = _parse_sample(content, len(head), name, source, whole=whole)
        if whole or sample.rows >= _ENOUGH_ROWS or (sample.items and len(head) >= 16 * _SAMPLE_BYTES):
            return sample
        if len(head) >= _MAX_HEAD_BYTES:
            # This raises the error that says what is wrong with the file.
            return _parse_sample(content, len(head), name, source, whole=True)
        head += stream.read(3 * len(head))


def _parse_sample(content: bytes, file_bytes: float, name: str, source: DataSource, *, whole: bool) -> RowSample:
    """Samples the rows in `content`, which takes `file_bytes` of its file.

    Unless the content is `whole`, it is cut at some point, so an error in parsing only ends the sample.
    """
    stream, items, read_bytes = io.BufferedReader(io.BytesIO(content)), [], len(content)
    seen, stride = 0, 1
    try:
        for counted_item in with_row_counts(
            read_rows(stream, name, partial(could_be_header, source), lambda text: None), None
        ):
            if seen % stride == 0:
                items.append(counted_item)
            seen += 1
            if len(items) > _MAX_ITEMS_IN_MEMORY:  # A few compressed bytes can hold millions of rows.
                items, stride = items[::2], 2 * stride
            # Arrow comes in batches, so the rows that were read may end well before the content does.
            read_bytes = stream.tell() if arrow.starts_as_arrow(content) else read_bytes
    except InputError:
        if whole:
            raise
    if not whole and format_by_name(name) == "table":
        del items[-1:]  # The last row may lack its last cells.
    step = max(1, len(items) // _MAX_SAMPLE_ROWS)
    # The offset within each step varies, since every nth row could fall in step with a pattern in the rows.
    kept = [items[start + (start // step) ** 2 // 3 % step] for start in range(0, len(items) - step + 1, step)]
    share = len(kept) / max(1, len(items) * stride) * read_bytes / max(1, len(content))
    return RowSample([item for item, _ in kept], sum(rows for _, rows in kept), file_bytes * share)
