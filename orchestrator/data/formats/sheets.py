"""Reads the filled cells of a workbook's sheets, in time and memory that grow with the file and not with the grid.

openpyxl's own worksheets create every empty cell and row before a distant one, so only its parser is used.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from orchestrator.messages.errors import InputError
from orchestrator.text.expansion import Expansion

MAX_SHEETS = 1000
MAX_ROW_NUMBER, MAX_COLUMN_NUMBER = 1_048_576, 16_384  # These are Excel's own limits.
# The number of XML tags is limited, since each stays in memory. Real files have under 2 for each stored byte.
BASE_TAGS, TAGS_PER_BYTE = 1_000_000, 4
_BLOCK_BYTES = 1 << 20
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # Excel escapes a control character in this way.
_XML_START = re.compile(rb"[\xef\xbb\xbf\xff\xfe\s]*+<")


class Line(NamedTuple):
    number: int
    cells: dict[int, Any]  # This holds only the filled cells, by their column counted from 0.


def open_sheets(stream: BinaryIO, expansion: Expansion) -> dict[str, Callable[[], Iterator[Line]]]:
    """Returns, by each sheet's title, a function that reads the sheet from its top."""
    reader = ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
    _check_parts(reader.archive, expansion)
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and other things that are not cells.
        reader.read_manifest()
        reader.read_strings()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        listed = [(sheet.name, part) for sheet, part in reader.parser.find_sheets() if "chartsheet" not in part.Type]
    names = set(reader.valid_files)
    titles = {part.target: title for title, part in listed if part.target in names}
    if len(titles) > MAX_SHEETS:
        raise InputError(f"{expansion.name}: this workbook has over {MAX_SHEETS:,} sheets, which is the limit.")
    return {title: partial(_lines, reader, part, expansion.name) for part, title in titles.items()}


def _check_parts(archive: ZipFile, expansion: Expansion) -> None:
    """Refuses a workbook that unpacks to too much. It streams each part, before openpyxl reads any into memory."""
    name, max_tags, tags = expansion.name, BASE_TAGS + TAGS_PER_BYTE * expansion.stored_bytes, 0
    expansion.check(sum(part.file_size for part in archive.infolist()))
    for part in archive.infolist():
        is_xml, tail = None, b""
        for block in _blocks(archive, part):
            text = tail + block.replace(b"\0", b"")  # Without the zeros, UTF-16 reads as ASCII does.
            is_xml = bool(_XML_START.match(text) or text.isspace()) if is_xml is None else is_xml
            if is_xml and b"<!ENTITY" in text:
                raise InputError(f"{name}: this workbook defines XML entities, which Excel never does. Save it again.")
            if (tags := tags + is_xml * block.count(b"<")) > max_tags:
                raise InputError(
                    f"{name}: this workbook unpacks to over {max_tags:,} XML tags, which is the limit for its size. "
                    "Save it as CSV UTF-8."
                )
            tail = text[-8:]


def _blocks(archive: ZipFile, part: ZipInfo) -> Iterator[bytes]:
    if part.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise ValueError(f"{part.filename:.80} is compressed in a way that Excel does not use")
    longer = copy.copy(part)
    longer.file_size += 1  # Otherwise zipfile would hide that the part is longer than it claims.
    with archive.open(longer) as source:
        yield from iter(partial(source.read, _BLOCK_BYTES), b"")
        if source.tell() > part.file_size:
            raise ValueError(f"{part.filename:.80} is longer than the file says")


class _Parser(WorkSheetParser):  # type: ignore[misc]
    def parse_cell(self, element: Any) -> Any:
        """Returns a formula without a result as its text, since programs save text that starts with '=' as one."""
        cell, formula = super().parse_cell(element), element.find(FORMULA_TAG)
        if formula is not None and (cell["value"] is None or (formula.text and formula.get("t") == "shared")):
            typed = self.parse_formula(element)  # This also remembers a shared formula for the cells that follow.
            cell["value"] = typed if cell["value"] is None and isinstance(typed, str) else cell["value"]
        return cell


def _lines(reader: Any, part: str, name: str) -> Iterator[Line]:
    book = reader.wb
    dates = {"epoch": book.epoch, "date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with reader.archive.open(part) as source:
        parser = _Parser(source, reader.shared_strings, data_only=True, **dates)
        for count, (number, cells) in enumerate(parser.parse(), 1):
            parser.row_dimensions.clear()
            if number > MAX_ROW_NUMBER + count:  # Some programs write more rows than Excel can, but leave no gaps.
                raise InputError(f"{name}: it has a row number past {MAX_ROW_NUMBER:,}, which is Excel's limit.")
            filled = {cell["column"] - 1: _unescaped(cell["value"]) for cell in cells if cell["value"] is not None}
            if max(filled, default=0) >= MAX_COLUMN_NUMBER:
                raise InputError(f"{name}:{number}: a cell is past column {MAX_COLUMN_NUMBER:,}, Excel's limit.")
            if filled:
                yield Line(number, filled)


def _unescaped(cell: Any) -> Any:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell) if isinstance(cell, str) else cell
