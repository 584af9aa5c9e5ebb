"""A few rows from here and there in a file, and how many such rows its bytes hold."""

import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.data.formats import Passage, Row, arrow, format_by_name, read_rows
from orchestrator.data.rows.shapes import recognises
from orchestrator.data.stream import counted
from orchestrator.files.base import Source
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource
from orchestrator.text.decoding import unpacked_start, without_partial_character
from orchestrator.text.expansion import Expansion

_SAMPLE_BYTES = 1 << 18
_MOST_BYTES = 1 << 26
_ENOUGH_ROWS = 20
_MOST_ROWS = 400
_MOST_HELD = 100_000


class RowSample(NamedTuple):
    items: list[Row | Passage]
    rows: int  # Those that the items hold.
    file_bytes: float  # What the items take of their file.


def sample_file(file: Source, source: DataSource, places: list[float]) -> list[RowSample]:
    """`places` are shares of the way through it. A format that can only be read from its start gives one sample."""
    with file.open(few_rows=True) as opened, opened.open("rb") if isinstance(opened, Path) else opened as stream:
        start, size = stream.peek(8), file.size()
        if arrow.starts_as_parquet(start):
            return list(_of_parquet(stream, file.name, size, places))
        samples = [_of_start(stream, file.name, source, size)]
        if format_by_name(file.name) == "jsonl" and start.startswith(b'{"') and size > 4 * _SAMPLE_BYTES:
            for place in filter(None, places):
                stream.seek(int(place * (size - _SAMPLE_BYTES)))
                lines = stream.read(_SAMPLE_BYTES).partition(b"\n")[2].rpartition(b"\n")[0]
                with suppress(InputError):  # Its rows take several lines.
                    samples.append(_parsed(lines, len(lines), file.name, source, whole=True))
        return [sample for sample in samples if sample.items]


def _of_parquet(stream: Any, name: str, size: int, places: list[float]) -> Iterator[RowSample]:
    """Its footer counts its rows."""
    rows, groups = arrow.parquet_counts(stream, name)
    for group in sorted({int(place * (groups - 1)) for place in places}) if rows else ():
        items: list[Row | Passage] = []
        n_bytes = 0
        for row in arrow.read_parquet(stream, Expansion(name, size), [group]):
            items.append(row)
            if (n_bytes := n_bytes + len(pickle.dumps(row))) > 2 * _SAMPLE_BYTES or len(items) == _MOST_ROWS:
                break
        if items:
            yield RowSample(items, len(items), size * len(items) / rows)


def _of_start(stream: Any, name: str, source: DataSource, size: int) -> RowSample:
    head = stream.read(_SAMPLE_BYTES)
    while True:
        whole = len(head) >= size
        content = head if whole else unpacked_start(head, name)
        if not whole and not arrow.starts_as_arrow(content):
            content = without_partial_character(content)
        sample = _parsed(content, len(head), name, source, whole=whole)
        if whole or sample.rows >= _ENOUGH_ROWS or (sample.items and len(head) >= 16 * _SAMPLE_BYTES):
            return sample
        if len(head) >= _MOST_BYTES:
            return _parsed(content, len(head), name, source, whole=True)  # Which says what is wrong with it.
        head += stream.read(3 * len(head))


def _parsed(content: bytes, file_bytes: float, name: str, source: DataSource, *, whole: bool) -> RowSample:
    stream, found, read_bytes = io.BufferedReader(io.BytesIO(content)), [], len(content)
    seen, stride = 0, 1
    try:
        for each in counted(read_rows(stream, name, partial(recognises, source), lambda text: None), None):
            if seen % stride == 0:
                found.append(each)
            seen += 1
            if len(found) > _MOST_HELD:  # A few compressed bytes can hold millions of rows.
                found, stride = found[::2], 2 * stride
            read_bytes = stream.tell() if arrow.starts_as_arrow(content) else read_bytes  # It comes in batches.
    except InputError:
        if whole:
            raise
    if not whole and format_by_name(name) == "table":
        del found[-1:]  # It may lack its last cells.
    step = max(1, len(found) // _MOST_ROWS)
    # Not every nth, which could fall in step with a pattern in the rows.
    kept = [found[start + (start // step) ** 2 // 3 % step] for start in range(0, len(found) - step + 1, step)]
    share = len(kept) / max(1, len(found) * stride) * read_bytes / max(1, len(content))
    return RowSample([item for item, _ in kept], sum(rows for _, rows in kept), file_bytes * share)
