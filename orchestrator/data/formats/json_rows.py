"""JSON and JSON Lines, a row at a time: a series of objects, an array of them, or `{"data": [...]}`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.data.formats.row import Row, check_depth, too_deep
from orchestrator.messages.errors import InputError
from orchestrator.text.expansion import Expansion
from orchestrator.text.table import MAX_ROW_CHARS, Recognises, too_long

# Before Python 3.11.5, `*+` keeps part of a repetition that failed, unless the group is atomic.
_GAP = re.compile(r"(?>[\s\ufeff\x1a\x1e]+|```\w*)*+")  # With the marks of files that were joined or pasted.
_STRING = r'"(?>[^"\\]|\\.)*+"'
_FLAT = rf'(?:{_STRING}|[-+.\w]++|\{{(?>{_STRING}|[^{{}}"])*+\}})'
_WRAPPER = re.compile(rf"\{{\s*(?>{_STRING}\s*:\s*{_FLAT}\s*,\s*)*+({_STRING})\s*:\s*(?=\[\s*\{{)")
_KEY = re.compile(rf"({_STRING})\s*:")
_PARTS_OF_A_ROW = ("tools", "functions")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"the key {key!r:.60} appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def parse_cell(text: str, where: str, what: str) -> Any:
    """JSON inside a cell or a string, as tables hold conversations and OpenAI holds arguments."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise InputError(f"{where}: {what} is not valid JSON: {getattr(error, 'msg', error)}.") from error
    check_depth(value, where)
    return value


def starts_with_row(head: str, recognises: Recognises) -> bool:
    try:
        return recognises(_DECODER.raw_decode(head, head.index("{"))[0])
    except (ValueError, RecursionError):
        return recognises(key[1:-1] for key in _KEY.findall(head[:2000]))


def read(blocks: Iterator[str], expansion: Expansion, recognises: Recognises, *, may_wrap: bool) -> Iterator[Row]:
    cursor = _Cursor(blocks, expansion.name)
    if may_wrap and cursor.enter_wrapper(recognises):
        yield from _array(cursor)
        cursor.leave_wrapper()
    elif may_wrap and cursor.peek() == "{":
        first = _row(cursor)
        yield from [first] if cursor.peek() else _unfolded(first, expansion, recognises)
    while char := cursor.peek():
        if char == "[":
            yield from _array(cursor)
        elif not cursor.take(","):
            yield _row(cursor)


def _unfolded(whole: Row, expansion: Expansion, recognises: Recognises) -> list[Row]:
    """The rows of a file that is one object: a row, or a table in one of the layouts that pandas writes."""
    fields, values = whole.fields, list(whole.fields.values())
    rows: list[Any] = []
    if isinstance(fields.get("data"), list) and isinstance(fields.get("columns"), list):
        names = list(map(str, fields["columns"]))
        rows = [dict(zip(names, cells, strict=False)) if isinstance(cells, list) else None for cells in fields["data"]]
    elif isinstance(fields.get("data"), list) and "schema" in fields:
        rows = fields["data"]
    elif values and all(isinstance(value, dict) for value in values):
        if not recognises(fields):
            rows = values if recognises(values[0]) else []
        elif all(value.keys() == values[0].keys() for value in values) and all(map(str.isdecimal, values[0])):
            rows = [{column: cells[key] for column, cells in fields.items()} for key in values[0]]
    elif _are_columns(values):
        rows = [dict(zip(fields, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not rows or not all(isinstance(row, dict) for row in rows):
        return [whole]
    expansion.add(sum(len(column) for row in rows for column in row))  # Each row carries the names of its columns.
    return [Row(f"{expansion.name}, row {number}", row) for number, row in enumerate(rows, 1)]


def _are_columns(values: list[Any]) -> bool:
    """Lists of messages, or of token ids, belong to one row."""
    alike = all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values)
    return alike and any(isinstance(value[0], str | list) for value in values)


def _array(cursor: "_Cursor") -> Iterator[Row]:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise InputError(f"{cursor.where}: the file ends before its closing ']'. Was it cut short?")
        if not cursor.take(","):
            yield _row(cursor)


def _row(cursor: "_Cursor") -> Row:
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
        """The next character that is not a space; empty at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise too_deep(self.where) from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise too_long(self.where) from None
                if not (may_go_on and self._read_more()):
                    raise self._explain(error) from error
            except ValueError as error:
                raise InputError(f"{self.where}: cannot read this row: {str(error).partition(';')[0]}.") from error
            else:
                if end - self._at > MAX_ROW_CHARS:
                    raise too_long(self.where)
                self._move(end)
                return value

    def enter_wrapper(self, recognises: Recognises) -> bool:
        """Step to the list of rows, if the file is one object that holds them and is not itself a row."""
        match = _WRAPPER.match(self._text, self._at) if self.peek() == "{" else None
        if not match or match[1][1:-1] in _PARTS_OF_A_ROW or starts_with_row(match[0] + "0}", recognises):
            return False
        if not starts_with_row(self._text[match.end() :], recognises):
            return False
        self._move(match.end())
        return True

    def leave_wrapper(self) -> None:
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
        """At least doubles what is held, so that parsing a long row again and again stays linear."""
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
