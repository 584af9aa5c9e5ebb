"""Parquet and Arrow files, a few rows at a time. `datasets` saves a folder of the second kind."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from orchestrator.data.formats.row import Row, check_depth
from orchestrator.errors import InputError
from orchestrator.text.table import MAX_ROW_CHARS, too_long

_BATCH_ROWS = 64
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def starts_as_parquet(start: bytes) -> bool:
    return start.startswith(b"PAR1\x15")


def starts_as_arrow(start: bytes) -> bool:
    return start.startswith((_ARROW_FILE, _ARROW_STREAM))


def _open_parquet(stream: BinaryIO) -> Any:
    import pyarrow.parquet  # Slow to import, and most data is not Parquet.

    # With a buffer, a row group is read page by page: one group may be the whole file.
    return pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 18, pre_buffer=False)


def parquet_counts(stream: BinaryIO, name: str) -> tuple[int, int]:
    """Its rows and its row groups."""
    try:
        footer = _open_parquet(stream).metadata
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: cannot read this as Parquet: {error}") from error
    return footer.num_rows, footer.num_row_groups


def read_parquet(stream: BinaryIO, name: str, row_groups: list[int] | None = None) -> Iterator[Row]:
    return _rows(
        lambda: _open_parquet(stream).iter_batches(_BATCH_ROWS, row_groups, use_threads=False), name, "Parquet"
    )


def read_arrow(stream: BinaryIO, name: str) -> Iterator[Row]:
    return _rows(partial(_arrow_batches, stream), name, "Arrow")


def _arrow_batches(stream: BinaryIO) -> Iterator[Any]:
    import pyarrow.ipc

    is_file = stream.read(len(_ARROW_FILE)) == _ARROW_FILE
    stream.seek(0)
    reader = pyarrow.ipc.open_file(stream) if is_file else pyarrow.ipc.open_stream(stream)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


def _rows(batches: Callable[[], Iterable[Any]], name: str, kind: str) -> Iterator[Row]:
    import pyarrow

    number = 0
    try:
        for batch in batches():
            may_be_too_long, columns = batch.nbytes > MAX_ROW_CHARS, batch.schema.names
            for index, cells in enumerate(zip(*map(_values, batch.columns), strict=True)):
                number += 1
                where, fields = f"{name}, row {number}", dict(zip(columns, cells, strict=True))
                if may_be_too_long and batch.slice(index, 1).nbytes > MAX_ROW_CHARS:
                    raise too_long(where)
                check_depth(fields, where)
                yield Row(where, fields)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{name}: cannot read this as {kind} after {number:,} rows: {error}") from error


def _values(column: Any) -> list[Any]:
    from pyarrow import types

    item = getattr(column.type, "value_type", None)
    is_list = types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
    if is_list and types.is_integer(item) and not column.null_count and not (flat := column.flatten()).null_count:
        return list(np.split(flat.to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1]))  # Token ids.
    return list(map(_converter(column.type), column.to_pylist()))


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
