"""The rows and passages that every format yields, and the limits on them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from orchestrator.messages.errors import InputError

MAX_DEPTH = 64
MAX_COLUMNS = 20_000
_AS_SPACES = str.maketrans("01", "\t ")  # This writes a binary number as whitespace, which `strip` removes.
_NESTED = (dict, list)


class MultipleChoice(NamedTuple):
    options: tuple[str, ...]
    right_option: int | None


class Row(NamedTuple):
    where: str  # This is the row's place as messages show it, such as `file:line`.
    fields: dict[str, Any]
    is_table: bool = False  # The row is from CSV or a workbook, whose cells can hold a list only as text.
    choice: MultipleChoice | None = None  # This is set once the options have been written into the row's prompt.
    file: str = ""  # This is the name of the row's file, beside which its images may lie.


class Passage(NamedTuple):
    """Part of a plain text file, which is one document of any length."""

    where: str
    text: str
    last: bool


def too_deep_error(where: str) -> InputError:
    """Returns the error for a row that is nested more than MAX_DEPTH levels deep."""
    return InputError(f"{where}: this row is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def check_depth(value: Any, where: str) -> None:
    level = [value] if type(value) in _NESTED else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for item in level
            for child in (item.values() if type(item) is dict else item)
            if type(child) in _NESTED
        ]
        if not level:
            return
    raise too_deep_error(where)


def column_names(header: Iterable[str]) -> list[str]:
    """Returns a distinct name for each cell of a header, including the empty ones."""
    columns: dict[str, None] = {}
    copies: Counter[str] = Counter()
    for index, given in enumerate(header):
        column = name = given or f"column {index + 1}"
        # A repeated name gets a whitespace suffix, so that it can be refused later if the column is used.
        while column in columns:
            copies[name] += 1
            column = name + f"{copies[name]:b}".translate(_AS_SPACES)
        columns[column] = None
    return list(columns)
