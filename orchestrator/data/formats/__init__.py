"""Files as rows, whatever their format and however they were saved."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.data.formats import arrow, json_rows, plain, workbook
from orchestrator.data.formats.row import Passage, Row, column_names
from orchestrator.text import decoding, table
from orchestrator.text.table import Recognises, Table

__all__ = ["Passage", "Row", "format_by_name", "read_rows"]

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
    return _FORMATS.get(re.sub(r"\.(gz|zstd?)$", "", name.lower()).rpartition(".")[2])


def read_rows(
    path: "Path | io.BufferedReader[Any]", name: str, recognises: Recognises, note: Callable[[str], None]
) -> Iterator[Row | Passage]:
    """Stream a file. Its content decides the format before its name does: Excel saves tables as .txt."""
    named = format_by_name(name)
    with decoding.open_bytes(path, name) as stream:
        start = stream.peek(8)
        if arrow.starts_as_parquet(start) or named == "parquet":
            yield from arrow.read_parquet(stream, name)
        elif arrow.starts_as_arrow(start) or named == "arrow":
            yield from arrow.read_arrow(stream, name)
        elif named == "workbook" and start.startswith(workbook.MAGIC):
            yield from workbook.read(stream, name, recognises, note)
        else:
            yield from _text_rows(decoding.read_blocks(stream, name), name, recognises, note)


def _text_rows(
    blocks: Iterator[str], name: str, recognises: Recognises, note: Callable[[str], None]
) -> Iterator[Row | Passage]:
    named, head = format_by_name(name), next(blocks, "")
    blocks = chain([head], blocks)
    if named in ("json", "jsonl") or (
        _STARTS_AS_JSON.match(head) and (named != "text" or json_rows.starts_with_row(head, recognises))
    ):
        return json_rows.read(blocks, name, recognises, may_wrap=named != "jsonl")
    if named == "table" or table.starts_with_header(head, recognises):
        return _table_rows(blocks, name, recognises, note)
    return plain.read(blocks, name)


def _table_rows(blocks: Iterator[str], name: str, recognises: Recognises, note: Callable[[str], None]) -> Iterator[Row]:
    table = Table(blocks, name, recognises)
    if table.titles:
        note(f"{name}: the header is on line {table.header_line}; left out above it: {table.titles[0]!r:.60}.")
    columns = column_names(table.columns)
    yield from (Row(f"{name}:{line}", dict(zip(columns, cells, strict=False)), is_table=True) for line, cells in table)
    if table.header_copies > 0:
        note(f"{name}: left out {table.header_copies:,} more copies of the header.")
