"""CSV and TSV as spreadsheets save them: any common delimiter, titles above the header, empty rows."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.messages.errors import InputError
from orchestrator.text.decoding import read_text

Recognises = Callable[[Iterable[str]], bool]  # Whether these column names are the ones that the reader wants.

MAX_ROW_CHARS = 16_000_000
MAX_TITLE_LINES = 50
_BLOCK_CHARS = 1 << 18
_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # A delimiter that text never holds.


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    columns: list[str]
    padded: bool  # Typed as `a, b`: the spaces around cells are layout.


class Table:
    """Iterating gives each row's line and cells. Empty rows and copies of the header are passed over."""

    def __init__(
        self, blocks: Iterator[str], name: str, recognises: Recognises, *, padded: bool = False, comments: bool = False
    ) -> None:
        """With `padded`, spaces around cells are layout. With `comments`, so is a row that starts with '#'."""
        head = next(blocks, "")
        top = head.split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]
        header = _find_header(top, recognises) or _Header(0, _ONE_COLUMN, [], padded)
        self._header, self._comments = header._replace(padded=padded or header.padded), comments
        self._name, self._blocks = name, chain([head], blocks if header.columns else ())
        self.columns, self.header_line, self.header_copies = header.columns, header.lines_above + 1, -1
        above = top[: header.lines_above]
        self.titles = [line for line in above if line.strip(_DELIMITERS + ' "') and line[:4] != "sep="]

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        header, width = self._header, len(self.columns)
        for line, cells in _records(self._blocks, self._name, header):
            if [cell.strip("\ufeff \t") for cell in cells] == header.columns:
                self.header_copies += 1
            elif self._comments and cells and cells[0].startswith("#"):
                continue
            elif "".join(cells[width:]).strip():
                raise self.misfit(line, cells)
            elif "".join(cells).strip(" \t\x1a") and cells != ["```"]:
                yield line, [cell.strip(" ") for cell in cells] if header.padded else cells

    def misfit(self, line: int, cells: list[str]) -> InputError:
        return InputError(
            f"{self._name}:{line}: this row has {len(cells)} cells, but the header has {len(self.columns)}. "
            f"Put double quotes around text that holds {self._header.delimiter!r}."
        )


def read_sheet(
    path: Path, what: str, max_bytes: int, required: Sequence[str], spell: Callable[[str], str], comments: bool = False
) -> Table:
    """A small table of figures that has the `required` columns, once `spell` has been applied to their names."""
    text = read_text(path, what, max_bytes, windows=True)

    def table_where(enough: Callable[[Iterable[str]], object]) -> Table:
        blocks = (text[at : at + _BLOCK_CHARS] for at in range(0, len(text), _BLOCK_CHARS))
        table = Table(blocks, str(path), lambda names: bool(enough(map(spell, names))), padded=True, comments=comments)
        table.columns = list(map(spell, table.columns))
        return table

    if set(required).issubset((table := table_where(set(required).issubset)).columns):
        return table
    table = table_where(set(required).intersection)  # The line that was meant as the header.
    missing = ", ".join(name for name in required if name not in table.columns)
    raise InputError(f"{path}:{table.header_line}: the header has no column {missing}. It needs {', '.join(required)}.")


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: this row has over {MAX_ROW_CHARS:,} characters, which is the limit. "
        "Look for a quote that is never closed, or split the row."
    )


def starts_with_header(head: str, recognises: Recognises) -> bool:
    """For a file that is not named as a table. Prose may start "Content, happy", but hardly with tabs or two names."""
    return any(
        recognises(header.columns) and (header.delimiter == "\t" or not _known_by_one_name(header, recognises))
        for header in _candidates(head.lstrip().split("\n", 1)[:1])
    )


def header_among(rows: Sequence[Sequence[str]], recognises: Recognises) -> int | None:
    """Of a sheet's first rows, the one that a table with the same cells would have as its header."""
    header = _find_header(["\t".join(" ".join(cell.split()) for cell in row).rstrip("\t") for row in rows], recognises)
    return header.lines_above if header else None


def _known_by_one_name(header: _Header, recognises: Recognises) -> bool:
    return any(recognises([column]) for column in header.columns)


def _candidates(lines: list[str]) -> Iterator[_Header]:
    for index, line in enumerate(lines):
        for delimiter in [mark for mark in _DELIMITERS if mark in line] or [_ONE_COLUMN]:
            cells = next(csv.reader([line[:50_000]], delimiter=delimiter, skipinitialspace=True), [])
            if any(cell.strip() for cell in cells):
                padded = any(cell != cell.strip(" ") for cell in line.split(delimiter))
                yield _Header(index, delimiter, [cell.strip() for cell in cells], padded)


def _find_header(lines: list[str], recognises: Recognises) -> _Header | None:
    """The first line with known column names; failing that the widest, whose names the error will list."""

    def width(header: _Header) -> int:
        return sum(0 < len(column) < 40 and not column.startswith("sep=") for column in header.columns)

    candidates = list(_candidates(lines))
    guess = max(candidates[:8], key=width, default=None)
    for header in (header for header in candidates if recognises(header.columns)):
        if width(header) == 1:  # A title may be the word "Text". Then a wider header follows.
            return next((other for other in candidates[:8] if width(other) > 1 and recognises(other.columns)), header)
        # So may a cell be, in a table whose columns are unknown. Then a header of its width came before.
        above = [other for other in candidates if other.lines_above < header.lines_above and width(other) > 1]
        is_a_row = any(len(other.columns) == len(header.columns) for other in above)
        if not (is_a_row and _known_by_one_name(header, recognises)):
            return header
    return guess


def _records(blocks: Iterable[str], name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each with the line that it starts on."""
    first, record, chars = header.lines_above + 1, list[str](), 0

    def lines() -> Iterator[str]:
        nonlocal chars
        for line in islice(_lines(blocks), header.lines_above, None):
            record.append(line)
            if (chars := chars + len(line)) > MAX_ROW_CHARS:
                raise too_long(f"{name}:{first}")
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
    """Two habits that strict CSV forbids and that have one meaning: TSV without quoting, and padding after a quote."""
    if len(record) == 1 and "end of data" not in str(error):
        line = record[0].removesuffix("\n")
        if header.delimiter in ("\t", _ONE_COLUMN):
            return line.split(header.delimiter)
        if header.padded and line.count('"') % 2 == 0:
            return next(csv.reader([line], delimiter=header.delimiter, skipinitialspace=True))
    raise InputError(
        f'{where}: a quoted cell that starts here is not closed properly. Inside double quotes, write a quote as "".'
    ) from error
