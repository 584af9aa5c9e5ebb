"""Reads CSV and TSV as spreadsheets save them: with any common delimiter, titles, empty rows and typed numbers."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.messages.errors import InputError
from orchestrator.text.decoding import read_text

# Such a function returns whether a list of column names holds those that the reader wants.
HeaderTest = Callable[[Iterable[str]], bool]

MAX_ROW_CHARS = 16_000_000
MAX_TITLE_LINES = 50
_BLOCK_CHARS = 1 << 18
_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # Text never holds this delimiter, so each line is read as one cell.


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    columns: list[str]
    padded: bool  # The header is typed as `a, b`, so the spaces around cells are not part of them.


class Table:
    """Iterating yields each row's line number and cells. Empty rows and copies of the header are skipped."""

    def __init__(
        self,
        blocks: Iterator[str],
        name: str,
        has_known_columns: HeaderTest,
        *,
        padded: bool = False,
        comments: bool = False,
    ) -> None:
        """With `padded`, spaces around cells are stripped. With `comments`, rows that start with '#' are skipped."""
        head = next(blocks, "")
        top = head.split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]
        header = _find_header(top, has_known_columns) or _Header(0, _ONE_COLUMN, [], padded)
        self._header, self._comments = header._replace(padded=padded or header.padded), comments
        self._name, self._blocks = name, chain([head], blocks if header.columns else ())
        self.columns, self.header_line, self.header_copies = header.columns, header.lines_above + 1, -1
        above = top[: header.lines_above]
        self.titles = [line for line in above if line.strip(_DELIMITERS + ' "') and line[:4] != "sep="]

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        header, width = self._header, len(self.columns)
        for line, cells in _read_records(self._blocks, self._name, header):
            if [cell.strip("\ufeff \t") for cell in cells] == header.columns:
                self.header_copies += 1
            elif self._comments and cells and cells[0].startswith("#"):
                continue
            elif "".join(cells[width:]).strip():
                raise self.cell_count_error(line, cells)
            elif "".join(cells).strip(" \t\x1a") and cells != ["```"]:
                yield line, [cell.strip(" ") for cell in cells] if header.padded else cells

    def cell_count_error(self, line: int, cells: list[str]) -> InputError:
        """Returns the error for a row whose number of cells does not match the header."""
        return InputError(
            f"{self._name}:{line}: this row has {len(cells)} cells, but the header has {len(self.columns)}. "
            f"Put double quotes around text that holds {self._header.delimiter!r}."
        )


def read_sheet(
    path: Path,
    what: str,
    max_bytes: int,
    required: Sequence[str],
    normalise_name: Callable[[str], str],
    comments: bool = False,
) -> Table:
    """Reads a small table that must have the `required` columns, after `normalise_name` is applied to their names."""
    text = read_text(path, what, max_bytes, windows=True)

    def table_where(is_header: Callable[[Iterable[str]], object]) -> Table:
        blocks = (text[at : at + _BLOCK_CHARS] for at in range(0, len(text), _BLOCK_CHARS))
        table = Table(
            blocks, str(path), lambda names: bool(is_header(map(normalise_name, names))), padded=True, comments=comments
        )
        table.columns = list(map(normalise_name, table.columns))
        return table

    if set(required).issubset((table := table_where(set(required).issubset)).columns):
        return table
    table = table_where(set(required).intersection)  # This finds the line that was meant as the header.
    missing = ", ".join(name for name in required if name not in table.columns)
    raise InputError(f"{path}:{table.header_line}: the header has no column {missing}. It needs {', '.join(required)}.")


def too_long_error(where: str) -> InputError:
    """Returns the error for a row of more than MAX_ROW_CHARS characters."""
    return InputError(
        f"{where}: this row has over {MAX_ROW_CHARS:,} characters, which is the limit. "
        "Look for a quote that is never closed, or split the row."
    )


def starts_with_header(head: str, has_known_columns: HeaderTest) -> bool:
    """Returns whether a file that is not named as a table starts with a table's header.

    Prose may start "Content, happy", so one known column name is enough only if the delimiter is a tab.
    """
    return any(
        has_known_columns(header.columns)
        and (header.delimiter == "\t" or not _known_by_one_name(header, has_known_columns))
        for header in _possible_headers(head.lstrip().split("\n", 1)[:1])
    )


def find_header_row(rows: Sequence[Sequence[str]], has_known_columns: HeaderTest) -> int | None:
    """Returns the index of the header among a sheet's first rows, by the same rule as for CSV."""
    header = _find_header(
        ["\t".join(" ".join(cell.split()) for cell in row).rstrip("\t") for row in rows], has_known_columns
    )
    return header.lines_above if header else None


def _known_by_one_name(header: _Header, has_known_columns: HeaderTest) -> bool:
    return any(has_known_columns([column]) for column in header.columns)


def _possible_headers(lines: list[str]) -> Iterator[_Header]:
    """Yields each line as a header, once for each delimiter that it holds."""
    for index, line in enumerate(lines):
        for delimiter in [mark for mark in _DELIMITERS if mark in line] or [_ONE_COLUMN]:
            cells = next(csv.reader([line[:50_000]], delimiter=delimiter, skipinitialspace=True), [])
            if any(cell.strip() for cell in cells):
                padded = any(cell != cell.strip(" ") for cell in line.split(delimiter))
                yield _Header(index, delimiter, [cell.strip() for cell in cells], padded)


def _find_header(lines: list[str], has_known_columns: HeaderTest) -> _Header | None:
    """Returns the first line with known column names, or else the widest line, whose names an error will list."""

    def width(header: _Header) -> int:
        return sum(0 < len(column) < 40 and not column.startswith("sep=") for column in header.columns)

    candidates = list(_possible_headers(lines))
    guess = max(candidates[:8], key=width, default=None)
    for header in (header for header in candidates if has_known_columns(header.columns)):
        if width(header) == 1:  # A title may be a column's name, such as "Text". Then a wider header follows.
            return next(
                (other for other in candidates[:8] if width(other) > 1 and has_known_columns(other.columns)), header
            )
        # A cell may be a known name too, in a table of unknown columns. Then a header of the same width came before.
        above = [other for other in candidates if other.lines_above < header.lines_above and width(other) > 1]
        is_a_row = any(len(other.columns) == len(header.columns) for other in above)
        if not (is_a_row and _known_by_one_name(header, has_known_columns)):
            return header
    return guess


def _read_records(blocks: Iterable[str], name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the records from the header on, each with the number of the line on which it starts."""
    first, record, chars = header.lines_above + 1, list[str](), 0

    def lines() -> Iterator[str]:
        nonlocal chars
        for line in islice(_lines(blocks), header.lines_above, None):
            record.append(line)
            if (chars := chars + len(line)) > MAX_ROW_CHARS:
                raise too_long_error(f"{name}:{first}")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        try:
            yield first, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield first, _read_loosely(record, header, error, f"{name}:{first}")
        first, record[:], chars = first + len(record), [], 0


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *lines, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in lines)
        if len(rest) > MAX_ROW_CHARS:
            break
    yield rest


def _read_loosely(record: list[str], header: _Header, error: csv.Error, where: str) -> list[str]:
    """Reads two unambiguous forms that strict CSV forbids: TSV without quoting, and spaces after a closing quote."""
    if len(record) == 1 and "end of data" not in str(error):
        line = record[0].removesuffix("\n")
        if header.delimiter in ("\t", _ONE_COLUMN):
            return line.split(header.delimiter)
        if header.padded and line.count('"') % 2 == 0:
            return next(csv.reader([line], delimiter=header.delimiter, skipinitialspace=True))
    raise InputError(
        f'{where}: a quoted cell that starts here is not closed properly. Inside double quotes, write a quote as "".'
    ) from error


_BLANK_CELLS = frozenset(("", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null"))
_UNITS_AND_SPACES = re.compile(r"^'|US\$|\$|USD|/\s*h(?:r|our)?$|\s", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,212 is a fraction in Berlin and a thousand in Boston.


def is_blank(cell: str) -> bool:
    """Returns whether a cell holds no value, or a placeholder such as `n/a`."""
    return _UNITS_AND_SPACES.sub("", cell).lower() in _BLANK_CELLS


def find_decimal_mark(cells: set[str]) -> str | None:
    """Returns the decimal mark that the unambiguous cells use, or None if there are no such cells or they disagree."""
    if "," not in "".join(cells):
        return "."
    marks = set()
    for cell in cells:
        text = _UNITS_AND_SPACES.sub("", cell)
        if (match := re.search(r"([.,])\d*$", text)) and not _AMBIGUOUS_NUMBER.fullmatch(text):
            marks.add(match[1])
    return marks.pop() if len(marks) == 1 else None


def parse_number(decimal_mark: str | None, column: str, cell: str) -> float:
    """Parses a cell that may have a currency sign, a decimal comma or grouped digits. Returns NaN for other text."""
    if decimal_mark != "," and _PLAIN_NUMBER.fullmatch(cell):
        return float(cell)
    text = _UNITS_AND_SPACES.sub("", cell)
    if decimal_mark is None and "," in text and _AMBIGUOUS_NUMBER.fullmatch(text):
        raise ValueError(f"{column} {cell!r} could be a fraction or thousands. Write it with a decimal point")
    mark = decimal_mark or ("," if re.search(r",\d*$", text) else ".")
    grouping = "." if mark == "," else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}(?:[{grouping}'\u2019]\d{{3}})+(?:[{mark}]\d*)?", text):
        text = re.sub(f"[{grouping}'\u2019]", "", text)
    try:
        return math.nan if "_" in text else float(text.replace(mark, "."))
    except ValueError:
        return math.nan
