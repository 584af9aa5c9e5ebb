"""Reads Excel workbooks. Each sheet that has a known header gives the same rows as it would if saved as CSV."""

import re
import zlib
from collections.abc import Callable, Iterator
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING, BinaryIO, NamedTuple
from zipfile import BadZipFile, ZipFile

from orchestrator.data.formats.row import Row, column_names
from orchestrator.data.splits import ambiguity_warnings, split_of
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some, size
from orchestrator.text.expansion import Expansion
from orchestrator.text.table import MAX_ROW_CHARS, MAX_TITLE_LINES, HeaderTest, find_header_row, too_long_error

if TYPE_CHECKING:
    from orchestrator.data.formats.sheets import Line

MAGIC = b"PK\x03\x04"
MAX_UNPACKED_BYTES = 2_000_000_000  # All of a workbook's text is held in memory.
_MAX_CELL_CHARS = 32_767
_CELL_BYTES = 50  # A cell counts for this much beside its text, since making a cell is far slower than copying text.
_UNREADABLE = (BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, SyntaxError, RuntimeError)

Lines = Callable[[], Iterator["Line"]]


class _Header(NamedTuple):
    line: int
    texts: dict[int, str]
    title: str  # This is the first text above the header, if there is any.


def read(
    stream: BinaryIO, expansion: Expansion, has_known_columns: HeaderTest, note: Callable[[str], None]
) -> Iterator[Row]:
    from openpyxl.formula.tokenizer import TokenizerError  # openpyxl is slow to import.
    from openpyxl.formula.translate import TranslatorError

    from orchestrator.data.formats.sheets import open_sheets

    name = expansion.name
    try:
        members = ZipFile(stream).infolist()
        has_pictures = any(member.filename.startswith("xl/media/") for member in members)
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise InputError(f"{name}: a workbook may unpack to {size(MAX_UNPACKED_BYTES)}. Save it as CSV UTF-8.")
        sheets = open_sheets(stream, expansion)
        headers = {
            title: sheet_header
            for title, lines in sheets.items()
            if (sheet_header := _find_header(lines, expansion, has_known_columns))
        }
        known = [title for title, header in headers.items() if has_known_columns(header.texts.values())] or list(
            headers
        )[:1]
        chosen = [title for title in known if split_of(title) in (None, "train")] or known
        for warning in ambiguity_warnings(known) if len(known) > 1 else ():
            note(f"{name}: {warning}")
        if others := [title for title in headers if title not in chosen]:
            note(f"{name}: left out the sheets that hold no training rows: {list_some(others)}.")
        for title in chosen:
            place = f"{name}, sheet {title.replace('/', ' ')}" if len(chosen) > 1 else name
            rows = _rows(sheets[title], headers[title], stream, expansion, place, note)
            yield from map(_check_for_pictures, rows) if has_pictures else rows
    except (*_UNREADABLE, TokenizerError, TranslatorError) as error:
        raise InputError(f"{name}: cannot read this as an Excel workbook ({error!s:.200}). Save it again.") from error


def _check_for_pictures(row: Row) -> Row:
    """Refuses a row whose image may be a picture that lies in or over its cell."""
    for name, cell in row.fields.items():
        if re.fullmatch(r"(image|img|picture|photo)s?", name.strip(), re.IGNORECASE) and cell in (None, "", "#VALUE!"):
            raise InputError(
                f"{row.where}: pictures in a workbook cannot be read. Save each, and put its path in {name}."
            )
    return row


def _count_chars(line: "Line", name: str) -> int:
    """Counts a row's characters, and refuses too many. Cells can share one text, so a row may outgrow its file."""
    if (chars := sum(len(cell) for cell in line.cells.values() if isinstance(cell, str))) > MAX_ROW_CHARS:
        raise too_long_error(f"{name}:{line.number}")
    return chars


def _cell_texts(line: "Line") -> dict[int, str]:
    return {column: text for column, cell in sorted(line.cells.items()) if (text := str(cell).strip())}


def _find_header(lines: Lines, expansion: Expansion, has_known_columns: HeaderTest) -> _Header | None:
    top: dict[int, dict[int, str]] = {}
    for line in takewhile(lambda line: line.number <= MAX_TITLE_LINES + 1, lines()):
        expansion.add(_count_chars(line, expansion.name) + _CELL_BYTES * max(line.cells))
        top[line.number] = _cell_texts(line)
    rows = [top.get(number, {}) for number in range(1, MAX_TITLE_LINES + 2)]
    at = find_header_row(
        [[row.get(at, "") for at in range(max(row, default=-1) + 1)] for row in rows], has_known_columns
    )
    if at is None:
        return None
    return _Header(at + 1, rows[at], next((text for row in rows[:at] for text in row.values()), ""))


def _rows(
    lines: Lines, header: _Header, stream: BinaryIO, expansion: Expansion, name: str, note: Callable[[str], None]
) -> Iterator[Row]:
    """Yields a sheet's rows. Each has every column that the header names, and any filled cells outside those."""
    if header.title:
        note(f"{name}: the header is on line {header.line}; left out above it: {header.title!r:.60}.")
    columns = column_names(header.texts.get(at, "") for at in range(max(header.texts) + 1))
    named = {columns[at]: at for at in header.texts}

    def size_of(line: "Line") -> int:
        return _count_chars(line, name) + _CELL_BYTES * max(len(named), len(line.cells))

    for line in dropwhile(lambda line: line.number <= header.line, expansion.counted(lines, size_of, stream)):
        if (texts := _cell_texts(line)) == header.texts:
            note(f"{name}: left out more copies of the header.")
        elif texts:
            if any(isinstance(cell, str) and len(cell) == _MAX_CELL_CHARS for cell in line.cells.values()):
                raise InputError(
                    f"{name}:{line.number}: a cell was cut at Excel's limit. Save the data as JSONL or CSV."
                )
            fields = {column: line.cells.get(at) for column, at in named.items()}
            for at in texts.keys() - header.texts.keys():
                column = f"column {at + 1}"
                fields[f"{column} " if column in named else column] = line.cells[at]
            yield Row(f"{name}:{line.number}", fields, is_table=True)
