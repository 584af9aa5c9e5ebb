"""Reads Parquet and Arrow files, a few rows at a time. The `datasets` library saves a folder of Arrow files."""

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
from orchestrator.text.table import MAX_ROW_CHARS, too_long_error

_BATCH_ROWS, _PARQUET_BATCH_ROWS = 64, 256
_MAX_BATCH_BYTES = 256_000_000  # A batch may take this much at worst. Real ones take a thousandth of it.
_SMALL_COLUMN_BYTES = 4_000_000
_MAX_PARQUET_RATIO = 5000  # In Parquet, padding and a shared prompt take almost no room, even before compression.
_ROW_BYTES = 100  # A row counts for this much beside its cells, since making a row is far slower than copying text.
_VALUE_BYTES_BY_TYPE = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_MAX_PADDING_BYTES = 128  # An Arrow file's first message starts within this many bytes.
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"

_Batch = tuple[Any, Any]  # This pairs a batch of rows with the schema that the file gives them.


class _Piece(NamedTuple):
    """A slice of a batch, with the bytes that it expands to."""

    rows: Any
    schema: Any
    n_bytes: int


def starts_as_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1\x15")


def starts_as_arrow(start: bytes) -> bool:
    return start.startswith((_ARROW_FILE, _ARROW_STREAM))


def _open_parquet(stream: BinaryIO, **options: Any) -> Any:
    import pyarrow.parquet  # pyarrow is slow to import, and most data is not Parquet.

    # With a buffer, a row group is read page by page: one group may be the whole file.
    return pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 18, pre_buffer=False, **options)


def parquet_counts(stream: BinaryIO, name: str) -> tuple[int, int]:
    """Returns the file's numbers of rows and of row groups."""
    try:
        footer = _open_parquet(stream).metadata
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: cannot read this as Parquet: {error}") from error
    return footer.num_rows, footer.num_row_groups


def read_parquet(stream: BinaryIO, expansion: Expansion, row_groups: list[int] | None = None) -> Iterator[Row]:
    """Yields the rows of the given row groups, or of all.

    `expansion` limits the size of the pages, which are held whole. The values in them have a higher limit, since only
    a few are decoded at a time.
    """
    values = Expansion(expansion.name, expansion.stored_bytes, _MAX_PARQUET_RATIO)
    return _rows(partial(_parquet_batches, stream, expansion, values, row_groups), stream, values, "Parquet")


def read_arrow(stream: BinaryIO, expansion: Expansion) -> Iterator[Row]:
    return _rows(partial(_arrow_batches, stream, expansion), stream, expansion, "Arrow")


def _parquet_batches(
    stream: BinaryIO, pages: Expansion, values: Expansion, row_groups: list[int] | None
) -> Iterator[_Batch]:
    """Yields batches that are small enough to decode safely.

    The footer says what each row group unpacks to, but not how long the values in its dictionaries are.
    """
    file = _open_parquet(stream)
    footer, schema, total = file.metadata, file.schema_arrow, 0
    for index in range(footer.num_row_groups) if row_groups is None else row_groups:
        group = footer.row_group(index)
        rows, chunks = max(1, group.num_rows), list(map(group.column, range(group.num_columns)))
        widths = (
            _VALUE_BYTES_BY_TYPE.get(chunk.physical_type) or file.schema.column(at).length
            for at, chunk in enumerate(chunks)
        )
        n_bytes = sum(
            max(chunk.total_uncompressed_size, chunk.num_values * width)
            for chunk, width in zip(chunks, widths, strict=True)
        )
        if n_bytes > 2 * MAX_ROW_CHARS * rows:
            raise too_long_error(f"{values.name}, row group {index + 1}")
        pages.check(sum(chunk.total_uncompressed_size for chunk in chunks))
        values.check(total := total + n_bytes + rows * _ROW_BYTES)
        # A column of text is read as a dictionary, to be measured before it expands, if that is cheap or needed.
        worst_by_column = {at: _worst_row_bytes(chunk, rows) for at, chunk in enumerate(chunks)}
        as_dictionaries = [
            at for at, worst in worst_by_column.items() if worst and _stays_a_dictionary(chunks[at], worst)
        ]
        row_bytes = n_bytes // rows + sum(worst for at, worst in worst_by_column.items() if at not in as_dictionaries)
        batch_rows = max(1, min(_PARQUET_BATCH_ROWS, _MAX_BATCH_BYTES // max(1, row_bytes)))
        reader = _open_parquet(stream, metadata=footer, read_dictionary=as_dictionaries) if as_dictionaries else file
        yield from ((batch, schema) for batch in reader.iter_batches(batch_rows, [index], use_threads=False))


def _worst_row_bytes(chunk: Any, rows: int) -> int:
    """Returns the size of an average row of a text column, if all its values were as long as they could be."""
    if _shares_prefixes(chunk):
        return int(max(1, chunk.num_values // rows) * min(chunk.total_uncompressed_size, MAX_ROW_CHARS))
    if chunk.physical_type != "BYTE_ARRAY" or not any("DICTIONARY" in name for name in chunk.encodings):
        return 0
    stored = max(1, chunk.total_compressed_size)
    page = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else stored
    return int(max(1, chunk.num_values // rows * page * chunk.total_uncompressed_size // stored))


def _stays_a_dictionary(chunk: Any, worst_row_bytes: int) -> bool:
    """Returns whether to read a column as a dictionary.

    pyarrow copies the whole dictionary for each batch, so a large column is read that way only if it must be.
    """
    is_small = bool(chunk.total_uncompressed_size <= _SMALL_COLUMN_BYTES)
    return not _shares_prefixes(chunk) and (is_small or worst_row_bytes > _MAX_BATCH_BYTES)


def _shares_prefixes(chunk: Any) -> bool:
    """Returns whether the column has the encoding in which a value that repeats the previous one takes a few bytes."""
    return "DELTA_BYTE_ARRAY" in chunk.encodings


def _arrow_batches(stream: BinaryIO, expansion: Expansion) -> Iterator[_Batch]:
    import pyarrow.ipc

    stream.seek(0)
    start = stream.read(_MAX_PADDING_BYTES)
    stream.seek(0)
    totals = accumulate(decompressed_bytes(stream, max(0, start.find(_ARROW_STREAM))))
    if start.startswith(_ARROW_FILE):  # In the file format, all dictionaries are read first, wherever they lie.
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
                raise too_long_error(f"{name}, row {number + 1}")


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
    """Returns the column's cells. `kind` is its type in the file, which differs if it was read as a dictionary."""
    from pyarrow import types

    item = getattr(column.type, "value_type", None)
    is_list = types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
    if is_list and types.is_integer(item) and not column.null_count and not (flat := column.flatten()).null_count:
        # Lists of integers, such as token ids, stay NumPy arrays.
        return list(np.split(flat.to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1]))
    return list(map(_converter(kind), column.to_pylist()))


def _converter(kind: Any) -> Callable[[Any], Any]:
    """Returns a function that turns a value of this Arrow type into what the same row would hold in JSON."""
    from pyarrow import types

    if getattr(kind, "extension_name", "") == "arrow.json":  # `datasets` stores values of mixed types in this way.
        return _from_json
    if types.is_struct(kind):  # Arrow gives every object the keys of all the others, with null values.
        converters = {field.name: _converter(field.type) for field in kind}
        return lambda value: value and {key: converters[key](item) for key, item in value.items() if item is not None}
    if types.is_map(kind):
        convert_value = _converter(kind.item_type)
        return lambda pairs: None if pairs is None else {str(key): convert_value(item) for key, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        convert_item = _converter(kind.value_type)
        return lambda items: items and list(map(convert_item, items))
    return lambda value: value


def _from_json(text: str | None) -> Any:
    with suppress(ValueError):
        return text and json.loads(text)
    return text
