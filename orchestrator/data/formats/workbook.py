"""Excel workbooks: each sheet that has a known header, as the table that it would be saved as."""

import re
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO
from zipfile import BadZipFile, ZipFile

from orchestrator.data.formats.row import Row, column_names
from orchestrator.data.splits import doubts, split_of
from orchestrator.errors import InputError
from orchestrator.text.table import MAX_TITLE_LINES, Recognises, header_among
from orchestrator.units import size, some

MAGIC = b"PK\x03\x04"
MAX_UNPACKED_BYTES = 2_000_000_000  # A workbook's text is all in memory.
_MAX_CELL_CHARS = 32_767
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # Of a control character.


def read(stream: BinaryIO, name: str, recognises: Recognises, note: Callable[[str], None]) -> Iterator[Row]:
    import openpyxl  # Slow to import.

    try:
        if sum(member.file_size for member in ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{name}: a workbook may unpack to {size(MAX_UNPACKED_BYTES)}. Save it as CSV UTF-8.")
        with warnings.catch_warnings(action="ignore"):  # About styles and other things that are not cells.
            books = [openpyxl.load_workbook(stream, read_only=True, data_only=each) for each in (True, False)]
        sheets = {sheet.title: _lines(sheet, books[1][sheet.title]) for sheet in books[0].worksheets}
        tops = {title: list(islice(lines, MAX_TITLE_LINES + 1)) for title, lines in sheets.items()}
        headers = {title: header_among(list(map(_texts, top)), recognises) for title, top in tops.items()}
        filled = {title: at for title, at in headers.items() if at is not None}
        known = [title for title, at in filled.items() if recognises(_texts(tops[title][at]))] or list(filled)[:1]
        chosen = [title for title in known if split_of(title) in (None, "train")] or known
        for doubt in doubts(known) if len(known) > 1 else ():
            note(f"{name}: {doubt}")
        if others := [title for title in filled if title not in chosen]:
            note(f"{name}: left out the sheets that hold no training rows: {some(others)}.")
        for title in chosen:
            place = f"{name}, sheet {title.replace('/', ' ')}" if len(chosen) > 1 else name
            yield from _rows(chain(tops[title], sheets[title]), filled[title], place, note)
    except (BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{name}: cannot read this as an Excel workbook ({error}). Save it again.") from error


def _lines(results: Any, formulas: Any) -> Iterator[list[Any]]:
    """A program that writes text starting with '=' makes it a formula, which then has no result."""
    results.reset_dimensions()  # Some programs state too few rows.
    formulas.reset_dimensions()
    for shown, typed in zip(results.values, formulas.values, strict=True):
        cells = (b if a is None and isinstance(b, str) else a for a, b in zip(shown, typed, strict=True))
        yield [_ESCAPE.sub(lambda m: chr(int(m[1], 16)), cell) if isinstance(cell, str) else cell for cell in cells]


def _texts(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def _rows(lines: Iterator[list[Any]], header_at: int, name: str, note: Callable[[str], None]) -> Iterator[Row]:
    if titles := [text for cells in islice(lines, header_at) for text in _texts(cells) if text]:
        note(f"{name}: the header is on line {header_at + 1}; left out above it: {titles[0]!r:.60}.")
    header = _texts(next(lines))
    for line, cells in enumerate(lines, header_at + 2):
        if (texts := _texts(cells)) == header:
            note(f"{name}: left out more copies of the header.")
        elif any(texts):
            if any(isinstance(cell, str) and len(cell) == _MAX_CELL_CHARS for cell in cells):
                raise InputError(f"{name}:{line}: a cell was cut at Excel's limit. Save the data as JSONL or CSV.")
            columns = column_names(header + [""] * (len(cells) - len(header)))
            yield Row(f"{name}:{line}", dict(zip(columns, cells + [None] * len(columns), strict=False)), is_table=True)
