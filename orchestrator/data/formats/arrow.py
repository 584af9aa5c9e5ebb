"""Parquet and Arrow files, a few rows at a time. `datasets` saves a folder of the second kind."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from orchestrator.data.formats.arrow_sizes import decompressed_bytes, expanded_bytes
from orchestrator.data.formats.row import Row, check_depth
from orchestrator.messages.errors import InputError
from orchestrator.text.expansion import Expansion
from orchestrator.text.table import MAX_ROW_CHARS, too_long

_BATCH_ROWS, _PARQUET_BATCH_ROWS = 64, 256
_BATCH_BYTES = 256_000_000  # What a batch could take at worst. Real ones take a thousandth of it.
_SMALL_COLUMN_BYTES = 4_000_000
_MAX_PARQUET_RATIO = 5000  # Padding and a shared prompt take next to no room there, even before compression.
_ROW_BYTES = 100  # A row counts for this much beside its cells, since making one is far slower than copying text.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_MOST_PADDING_BYTES = 128  # Before the first message of an Arrow file.
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"

_Batch = tuple[Any, Any]  # The rows, and the schema that the file gives them.


class _Piece(NamedTuple):
    rows: Any
    schema: Any
    n_bytes: int


def starts_as_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1\x15")


def starts_as_arrow(start: bytes) -> bool:
    return start.startswith((_ARROW_FILE, _ARROW_STREAM))


def _open_parquet(stream: BinaryIO, **options: Any) -> Any:
    import pyarrow.parquet  # Slow to import, and most data is not Parquet.

    # With a buffer, a row group is read page by page: one group may be the whole file.
    return pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 18, pre_buffer=False, **options)


def parquet_counts(stream: BinaryIO, name: str) -> tuple[int, int]:
    """Its rows and its row groups."""
    try:
        footer = _open_parquet(stream).metadata
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: cannot read this as Parquet: {error}") from error
    return footer.num_rows, footer.num_row_groups


def read_parquet(stream: BinaryIO, expansion: Expansion, row_groups: list[int] | None = None) -> Iterator[Row]:
    """`expansion` limits the pages, which are held whole. Their values are made a few at a time, and may be larger."""
    values = Expansion(expansion.name, expansion.stored_bytes, _MAX_PARQUET_RATIO)
    return _rows(partial(_parquet_batches, stream, expansion, values, row_groups), stream, values, "Parquet")


def read_arrow(stream: BinaryIO, expansion: Expansion) -> Iterator[Row]:
    return _rows(partial(_arrow_batches, stream, expansion), stream, expansion, "Arrow")


def _parquet_batches(
    stream: BinaryIO, pages: Expansion, values: Expansion, row_groups: list[int] | None
) -> Iterator[_Batch]:
    """The footer says what each row group unpacks to, but not how long the values in its dictionaries are."""
    file = _open_parquet(stream)
    footer, schema, total = file.metadata, file.schema_arrow, 0
    for index in range(footer.num_row_groups) if row_groups is None else row_groups:
        group = footer.row_group(index)
        rows, chunks = max(1, group.num_rows), list(map(group.column, range(group.num_columns)))
        widths = (_WIDTHS.get(chunk.physical_type) or file.schema.column(at).length for at, chunk in enumerate(chunks))
        n_bytes = sum(
            max(chunk.total_uncompressed_size, chunk.num_values * width)
            for chunk, width in zip(chunks, widths, strict=True)
        )
        if n_bytes > 2 * MAX_ROW_CHARS * rows:
            raise too_long(f"{values.name}, row group {index + 1}")
        pages.check(sum(chunk.total_uncompressed_size for chunk in chunks))
        values.check(total := total + n_bytes + rows * _ROW_BYTES)
        # Where that is cheap, or the only safe way, text stays in its dictionary until it has been measured.
        texts = {at: _worst_row_bytes(chunk, rows) for at, chunk in enumerate(chunks)}
        kept = [at for at, worst in texts.items() if worst and _stays_a_dictionary(chunks[at], worst)]
        row_bytes = n_bytes // rows + sum(worst for at, worst in texts.items() if at not in kept)
        batch_rows = max(1, min(_PARQUET_BATCH_ROWS, _BATCH_BYTES // max(1, row_bytes)))
        reader = _open_parquet(stream, metadata=footer, read_dictionary=kept) if kept else file
        yield from ((batch, schema) for batch in reader.iter_batches(batch_rows, [index], use_threads=False))


def _worst_row_bytes(chunk: Any, rows: int) -> int:
    """Returns the size of an average row of a column of text, if all its values were as long as they could be."""
    if _shares_prefixes(chunk):
        return int(max(1, chunk.num_values // rows) * min(chunk.total_uncompressed_size, MAX_ROW_CHARS))
    if chunk.physical_type != "BYTE_ARRAY" or not any("DICTIONARY" in name for name in chunk.encodings):
        return 0
    stored = max(1, chunk.total_compressed_size)
    page = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else stored
    return int(max(1, chunk.num_values // rows * page * chunk.total_uncompressed_size // stored))


def _stays_a_dictionary(chunk: Any, worst_row_bytes: int) -> bool:
    """pyarrow copies a column's whole dictionary for each batch, so this is slow for a large column."""
    is_small = bool(chunk.total_uncompressed_size <= _SMALL_COLUMN_BYTES)
    return not _shares_prefixes(chunk) and (is_small or worst_row_bytes > _BATCH_BYTES)


def _shares_prefixes(chunk: Any) -> bool:
    """In this encoding a value that repeats the one before takes a few bytes."""
    return "DELTA_BYTE_ARRAY" in chunk.encodings


def _arrow_batches(stream: BinaryIO, expansion: Expansion) -> Iterator[_Batch]:
    import pyarrow.ipc

    stream.seek(0)
    start = stream.read(_MOST_PADDING_BYTES)
    stream.seek(0)
    totals = accumulate(decompressed_bytes(stream, max(0, start.find(_ARROW_STREAM))))
    if start.startswith(_ARROW_FILE):  # Its dictionaries are read first, wherever they lie.
        expansion.check(max(totals))
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = iter(pyarrow.ipc.open_stream(stream))
    while True:
        expansion.check(next(totals, 0))
        if (batch := next(batches, None)) is None:
            return
        expansion.check(len(batch) * _ROW_BYTES)
        yield batch, batch.schema


def _pieces(batches: Callable[[], Iterable[_Batch]], name: str) -> Iterator[_Piece]:
    """Yields slices that are small enough to turn into Python's objects."""
    number = 0
    for batch, schema in batches():
        at, count = 0, _BATCH_ROWS
        while at < len(batch):
            rows = batch.slice(at, count)
            n_bytes = sum(expanded_bytes(column, MAX_ROW_CHARS) for column in rows.columns)
            if n_bytes <= MAX_ROW_CHARS:
                yield _Piece(rows, schema, n_bytes + len(rows) * (_ROW_BYTES + sum(map(len, schema.names))))
                at, number = at + len(rows), number + len(rows)
                count = min(_BATCH_ROWS, 2 * count) if 2 * n_bytes <= MAX_ROW_CHARS else count
            elif len(rows) > 1:
                count = len(rows) // 2
            else:
                raise too_long(f"{name}, row {number + 1}")


def _rows(batches: Callable[[], Iterable[_Batch]], stream: BinaryIO, expansion: Expansion, kind: str) -> Iterator[Row]:
    import pyarrow

    name, number = expansion.name, 0
    try:
        for rows, schema, _ in expansion.counted(lambda: _pieces(batches, name), attrgetter("n_bytes"), stream):
            columns = schema.names
            for cells in zip(*map(_values, rows.columns, schema.types), strict=True):
                number += 1
                where, fields = f"{name}, row {number}", dict(zip(columns, cells, strict=True))
                check_depth(fields, where)
                yield Row(where, fields)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{name}: cannot read this as {kind} after {number:,} rows: {error}") from error


def _values(column: Any, kind: Any) -> list[Any]:
    """`kind` is the type that the file gives the column, which may have been read as a dictionary."""
    from pyarrow import types

    item = getattr(column.type, "value_type", None)
    is_list = types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
    if is_list and types.is_integer(item) and not column.null_count and not (flat := column.flatten()).null_count:
        return list(np.split(flat.to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1]))  # Token ids.
    return list(map(_converter(kind), column.to_pylist()))


def _converter(kind: Any) -> Callable[[Any], Any]:
    """From what Arrow gives for a type to what JSON held."""
    from pyarrow import types

    if getattr(kind, "extension_name", "") == "arrow.json":  # As `datasets` keeps values of mixed types.
        return _from_json
    if types.is_struct(kind):  # Every object has the keys of all the others, as nulls.
        inner = {field.name: _converter(field.type) for field in kind}
        return lambda value: value and {key: inner[key](item) for key, item in value.items() if item is not None}
    if types.is_map(kind):
        of_value = _converter(kind.item_type)
        return lambda pairs: None if pairs is None else {str(key): of_value(item) for key, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        of_item = _converter(kind.value_type)
        return lambda items: items and list(map(of_item, items))
    return lambda value: value


def _from_json(text: str | None) -> Any:
    with suppress(ValueError):
        return text and json.loads(text)
    return text
