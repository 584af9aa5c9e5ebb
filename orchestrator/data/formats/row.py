"""What every format yields, and the limits on it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from orchestrator.messages.errors import InputError

MAX_DEPTH = 64
MAX_COLUMNS = 20_000
_AS_SPACES = str.maketrans("01", "\t ")  # A number in binary, as a suffix that `strip` removes.
_NESTED = (dict, list)


class MultipleChoice(NamedTuple):
    options: tuple[str, ...]
    right_option: int | None


class Row(NamedTuple):
    where: str  # file:line
    fields: dict[str, Any]
    is_table: bool = False  # Of CSV or a workbook, whose cells can hold a list only as text.
    choice: MultipleChoice | None = None  # Set once the options are in its prompt.


class Passage(NamedTuple):
    """Part of a plain text file, which is one document of any length."""

    where: str
    text: str
    last: bool


def too_deep(where: str) -> InputError:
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
    raise too_deep(where)


def column_names(header: Iterable[str]) -> list[str]:
    columns: dict[str, None] = {}
    copies: Counter[str] = Counter()
    for index, given in enumerate(header):
        column = name = given or f"column {index + 1}"
        while column in columns:  # Kept apart, so that a column that is both doubled and used is refused.
            copies[name] += 1
            column = name + f"{copies[name]:b}".translate(_AS_SPACES)
        columns[column] = None
    return list(columns)
