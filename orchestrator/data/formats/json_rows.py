"""Reads JSON and JSON Lines a row at a time: a series of objects, an array of them, or `{"data": [...]}`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.data.formats.row import Row, check_depth, too_deep_error
from orchestrator.messages.errors import InputError
from orchestrator.text.expansion import Expansion
from orchestrator.text.table import MAX_ROW_CHARS, HeaderTest, too_long_error

# The groups below are atomic, since before Python 3.11.5 `*+` keeps part of a repetition that failed.
# A gap between rows may also hold the marks that are left when files are joined or pasted.
_GAP = re.compile(r"(?>[\s\ufeff\x1a\x1e]+|```\w*)*+")
_STRING = r'"(?>[^"\\]|\\.)*+"'
_FLAT_VALUE = rf'(?:{_STRING}|[-+.\w]++|\{{(?>{_STRING}|[^{{}}"])*+\}})'
# This matches the start of an object, up to the first key whose value is a list of objects.
_WRAPPER = re.compile(rf"\{{\s*(?>{_STRING}\s*:\s*{_FLAT_VALUE}\s*,\s*)*+({_STRING})\s*:\s*(?=\[\s*\{{)")
_KEY = re.compile(rf"({_STRING})\s*:")
_PARTS_OF_A_ROW = ("tools", "functions")  # A list of objects under these keys belongs to one row.


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"the key {key!r:.60} appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def parse_cell(text: str, where: str, what: str) -> Any:
    """Parses JSON inside a cell or a string, such as a table's conversations or a tool call's arguments."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep_error(where) from None
    except ValueError as error:
        raise InputError(f"{where}: {what} is not valid JSON: {getattr(error, 'msg', error)}.") from error
    check_depth(value, where)
    return value


def starts_with_row(head: str, has_known_columns: HeaderTest) -> bool:
    """Returns whether the first object in `head` has the keys of a row, even if the object is cut short."""
    try:
        return has_known_columns(_DECODER.raw_decode(head, head.index("{"))[0])
    except (ValueError, RecursionError):
        return has_known_columns(key[1:-1] for key in _KEY.findall(head[:2000]))


def read(
    blocks: Iterator[str], expansion: Expansion, has_known_columns: HeaderTest, *, may_wrap: bool
) -> Iterator[Row]:
    """Yields the rows. With `may_wrap`, the file may also be a single object that holds all of them."""
    cursor = _Cursor(blocks, expansion.name)
    if may_wrap and cursor.enter_wrapper(has_known_columns):
        yield from _read_array(cursor)
        cursor.leave_wrapper()
    elif may_wrap and cursor.peek() == "{":
        first = _read_row(cursor)
        yield from [first] if cursor.peek() else _rows_of_object(first, expansion, has_known_columns)
    while char := cursor.peek():
        if char == "[":
            yield from _read_array(cursor)
        elif not cursor.take(","):
            yield _read_row(cursor)


def _rows_of_object(whole: Row, expansion: Expansion, has_known_columns: HeaderTest) -> list[Row]:
    """Returns the rows of a file that is one object: either a single row, or a table in one of pandas' layouts."""
    fields, values = whole.fields, list(whole.fields.values())
    rows: list[Any] = []
    if isinstance(fields.get("data"), list) and isinstance(fields.get("columns"), list):  # pandas calls this "split".
        names = list(map(str, fields["columns"]))
        rows = [dict(zip(names, cells, strict=False)) if isinstance(cells, list) else None for cells in fields["data"]]
    elif isinstance(fields.get("data"), list) and "schema" in fields:  # pandas calls this "table".
        rows = fields["data"]
    elif values and all(isinstance(value, dict) for value in values):
        # pandas' layout "index" maps labels to rows, and "columns" maps each column to its cells by row number.
        if not has_known_columns(fields):
            rows = values if has_known_columns(values[0]) else []
        elif all(value.keys() == values[0].keys() for value in values) and all(map(str.isdecimal, values[0])):
            rows = [{column: cells[key] for column, cells in fields.items()} for key in values[0]]
    elif _are_columns(values):
        rows = [dict(zip(fields, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not rows or not all(isinstance(row, dict) for row in rows):
        return [whole]
    expansion.add(sum(len(column) for row in rows for column in row))  # Each row carries the names of its columns.
    return [Row(f"{expansion.name}, row {number}", row) for number, row in enumerate(rows, 1)]


def _are_columns(values: list[Any]) -> bool:
    """Returns whether the values are a table's columns. Lists of messages or of token ids belong to a single row."""
    alike = all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values)
    return alike and any(isinstance(value[0], str | list) for value in values)


def _read_array(cursor: "_Cursor") -> Iterator[Row]:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise InputError(f"{cursor.where}: the file ends before its closing ']'. Was it cut short?")
        if not cursor.take(","):
            yield _read_row(cursor)


def _read_row(cursor: "_Cursor") -> Row:
    where, value = cursor.where, cursor.value()
    if isinstance(value, str) and cursor.peek() != ":":
        return Row(where, {"text": value})
    if not isinstance(value, dict):
        raise InputError(f'{where}: a row must be a JSON object, like {{"prompt": "...", "completion": "..."}}.')
    if value.keys() == {"role", "content"}:
        raise InputError(f'{where}: this is one message. A row holds a conversation, like {{"messages": [...]}}.')
    check_depth(value, where)
    return Row(where, value)


class _Cursor:
    """A position in a stream of JSON text, of which only the current row is held."""

    def __init__(self, blocks: Iterator[str], name: str) -> None:
        self._blocks, self._name = blocks, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._name}:{self._line}"

    def peek(self) -> str:
        """Skips any gap and returns the next character, or an empty string at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        """Steps past the next character if it is `char`, and returns whether it was."""
        is_next = self.peek() == char
        self._at += is_next
        return is_next

    def value(self) -> Any:
        """Parses the next JSON value and steps past it."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise too_deep_error(self.where) from None
            except json.JSONDecodeError as error:
                # An error in the last few characters may only be a number or an escape that the block's end has cut.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise too_long_error(self.where) from None
                if not (may_go_on and self._read_more()):
                    raise self._explain(error) from error
            except ValueError as error:
                raise InputError(f"{self.where}: cannot read this row: {str(error).partition(';')[0]}.") from error
            else:
                if end - self._at > MAX_ROW_CHARS:
                    raise too_long_error(self.where)
                self._move(end)
                return value

    def enter_wrapper(self, has_known_columns: HeaderTest) -> bool:
        """Steps to the list of rows and returns True, if the file is one object that holds rows and is not a row."""
        match = _WRAPPER.match(self._text, self._at) if self.peek() == "{" else None
        # The text up to the key is closed with a dummy value, to ask whether the object itself begins like a row.
        if not match or match[1][1:-1] in _PARTS_OF_A_ROW or starts_with_row(match[0] + "0}", has_known_columns):
            return False
        if not starts_with_row(self._text[match.end() :], has_known_columns):
            return False
        self._move(match.end())
        return True

    def leave_wrapper(self) -> None:
        """Reads the rest of the object that held the rows, and refuses a second list of rows."""
        while self.take(","):
            key = self.value()
            if self.take(":") and isinstance(value := self.value(), list) and any(isinstance(v, dict) for v in value):
                raise InputError(f"{self.where}: {key!r:.60} is a second list of rows. Save each in a file of its own.")
        if not self.take("}") or self.peek():
            raise InputError(f"{self.where}: expected the file to end here with '}}'. Write one row on each line.")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Reads more text, and returns whether there was any.

        The text held at least doubles, so that parsing a long row again and again takes linear time.
        """
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (block := next(self._blocks, "")):
            parts.append(block)
            added += len(block)
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0

    def _explain(self, error: json.JSONDecodeError) -> InputError:
        # A row that lacks its end fails where the next one begins, but the fault is on the line before.
        before = self._text[self._at : error.pos]
        at_next_row = self._text[error.pos : error.pos + 1] in ("{", "")
        line = self._line + (before.rstrip() if at_next_row else before).count("\n")
        char, hint = self._text[error.pos : error.pos + 1], ""
        if char in ("'", "\u201c", "\u201d"):
            hint = ' JSON takes straight double quotes (").'
        elif char in ("#", "/"):
            hint = " JSON has no comments."
        elif char in ("}", "]") and before.rstrip().endswith(","):
            hint = " Remove the last comma."
        elif "control character" in error.msg:
            hint = " Close the quote, or write a line break as \\n and a tab as \\t."
        elif at_next_row or error.msg.startswith("Unterminated"):
            hint = " The row seems to be cut short."
        return InputError(
            f"{self._name}:{line}: not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}.{hint}"
        )
