"""Reads a data file as rows, whatever its format and however it was saved."""

import io
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, BinaryIO

from orchestrator.data.formats import arrow, json_rows, plain, workbook
from orchestrator.data.formats.row import Passage, Row, column_names
from orchestrator.system.cache import cache_dir
from orchestrator.text import decoding, table
from orchestrator.text.expansion import Expansion
from orchestrator.text.table import HeaderTest, Table

_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines"), "jsonl"),
    **dict.fromkeys(("csv", "tsv", "tab"), "table"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("xlsx", "xlsm"), "workbook"),
    "json": "json",
    "parquet": "parquet",
}
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def format_by_name(name: str) -> str | None:
    """Returns the format that a file's extension names, ignoring any suffix for compression, or None."""
    return _FORMATS.get(re.sub(r"\.(gz|zstd?)$", "", name.lower()).rpartition(".")[2])


def read_rows(
    path: "Path | io.BufferedReader[Any]", name: str, has_known_columns: HeaderTest, note: Callable[[str], None]
) -> Iterator[Row | Passage]:
    """Yields a file's rows. The content decides the format before the name does, since Excel saves tables as .txt."""
    with closing(_read_items(path, name, has_known_columns, note)) as items:
        for item in items:
            yield Row(item.where, item.fields, item.is_table, file=name) if isinstance(item, Row) else item


def _read_items(
    path: "Path | io.BufferedReader[Any]", name: str, has_known_columns: HeaderTest, note: Callable[[str], None]
) -> Generator[Row | Passage, None, None]:
    named = format_by_name(name)
    with decoding.open_bytes(path, name) as (stream, stored_bytes), ExitStack() as stack:
        start, expansion = stream.peek(8), Expansion(name, stored_bytes)
        if arrow.starts_as_parquet(start) or named == "parquet":
            yield from arrow.read_parquet(_seekable(stream, stack), expansion)
        elif arrow.starts_as_arrow(start) or named == "arrow":
            yield from arrow.read_arrow(_seekable(stream, stack), expansion)
        elif named == "workbook" and start.startswith(workbook.MAGIC):
            yield from workbook.read(_seekable(stream, stack), expansion, has_known_columns, note)
        else:
            yield from _text_rows(decoding.read_blocks(stream, name), expansion, has_known_columns, note)


def _seekable(stream: BinaryIO, stack: ExitStack) -> BinaryIO:
    """Returns a stream that can seek. A compressed file is unpacked to the disk, so that it is unpacked only once."""
    if stream.seekable():
        return stream
    unpacked = stack.enter_context(tempfile.TemporaryFile(dir=cache_dir("data")))  # noqa: SIM115
    shutil.copyfileobj(stream, unpacked)
    unpacked.seek(0)
    return unpacked


def _text_rows(
    blocks: Iterator[str], expansion: Expansion, has_known_columns: HeaderTest, note: Callable[[str], None]
) -> Iterator[Row | Passage]:
    name = expansion.name
    named, head = format_by_name(name), next(blocks, "")
    blocks = chain([head], blocks)
    if named in ("json", "jsonl") or (
        _STARTS_AS_JSON.match(head) and (named != "text" or json_rows.starts_with_row(head, has_known_columns))
    ):
        return json_rows.read(blocks, expansion, has_known_columns, may_wrap=named != "jsonl")
    if named == "table" or table.starts_with_header(head, has_known_columns):
        return _table_rows(blocks, expansion, has_known_columns, note)
    return plain.read(blocks, name)


def _table_rows(
    blocks: Iterator[str], expansion: Expansion, has_known_columns: HeaderTest, note: Callable[[str], None]
) -> Iterator[Row]:
    name = expansion.name
    table = Table(blocks, name, has_known_columns)
    if table.titles:
        note(f"{name}: the header is on line {table.header_line}; left out above it: {table.titles[0]!r:.60}.")
    columns = column_names(table.columns)
    name_chars = list(accumulate(map(len, columns), initial=0))
    for line, cells in table:
        expansion.add(name_chars[min(len(cells), len(columns))])  # Each row carries the names of its columns.
        yield Row(f"{name}:{line}", dict(zip(columns, cells, strict=False)), is_table=True)
    if table.header_copies > 0:
        note(f"{name}: left out {table.header_copies:,} more copies of the header.")
