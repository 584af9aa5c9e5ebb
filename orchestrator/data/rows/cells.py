"""Read a cell's value so that it is the same whichever program saved it. `where` is always a row's file and line."""

import ast
import datetime
import json
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from orchestrator.data.formats.json_rows import parse_cell
from orchestrator.data.formats.plain import normalise_nfc
from orchestrator.messages.errors import InputError

# This splits what Python or NumPy print for a list or a dict into tokens.
_PYTHON_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    |(?P<wrapper>(?:np\.\w+|array|list)\(|,\s*dtype=[^)]*+\)?|\)|\s+)
    |(?P<time>(?:datetime\.datetime|Timestamp)\([^)]*+\)?)
    |(?P<word>[-+.\w]+)|(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_JSON_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false"}
_BOOLEANS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_REASONING_LEVELS = ("on", "off", "enabled", "disabled", "auto", "none", "low", "medium", "high")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict | np.ndarray):
        return not len(value)
    return value is None or value != value  # Only NaN differs from itself.


def as_bool(value: Any) -> bool | None:
    """Returns the boolean that a value like "yes" or 0 stands for, or None if it is neither true nor false."""
    return _BOOLEANS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def is_flag(value: Any) -> bool:
    """Returns whether a value is a setting that says whether or how much to reason, and not reasoning itself."""
    return isinstance(value, str | int | float) and str(value).strip().lower() in (*_BOOLEANS, *_REASONING_LEVELS)


def as_text(value: Any, where: str, column: str) -> str:
    """Returns a cell as text, with normalised line ends and accents.

    A number reads as it would in a table, and a missing value is empty. Raises InputError for a list or an object.
    """
    if isinstance(value, str):
        return normalise_nfc(value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value, where)
    if isinstance(value, dict | list | bytes | np.ndarray):
        kind = "an object" if isinstance(value, dict) else "bytes" if isinstance(value, bytes) else "a list"
        raise InputError(f"{where}: {column} must be text, but holds {kind}.")
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(undo_arrow_changes(value) if isinstance(value, datetime.date | float) else value)


def undo_arrow_changes(value: Any) -> Any:
    """Returns the value without the changes that Arrow makes to nested values.

    Arrow gives every object the keys of all the others, as nulls. It turns 1 into 1.0 beside 2.5, and dates into times.
    """
    if isinstance(value, dict):
        return {key: undo_arrow_changes(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [undo_arrow_changes(item) for item in value]
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def as_structure(value: Any, where: str, what: str) -> Any:
    """Returns a cell's list or object. A string is parsed as JSON, or as what Python or NumPy print."""
    if not isinstance(value, str):
        return None if isinstance(value, float) and is_blank(value) else value
    if is_blank(value):
        return None
    try:
        return parse_cell(value, where, what)
    except InputError:
        with suppress(InputError, ValueError, SyntaxError, TypeError, OverflowError):
            return parse_cell(_as_json(value), where, what)
        if re.search(r"[\d}] \.\.\.\s+[\d{]", value):
            raise InputError(
                f"{where}: NumPy cut {what} short with '...'. Save the data as JSONL or Parquet."
            ) from None
        raise


def _as_json(printed: str) -> str:
    """Converts printed Python to JSON. NumPy writes no commas between items, and wraps inner lists in `array(...)`."""
    parts, after_value = [], False
    for match in _PYTHON_TOKEN.finditer(printed):
        kind, part = match.lastgroup, match[0]
        if kind == "wrapper":
            continue
        # Going on would take quadratic time, since each later quote would be read to the end of the text.
        if kind == "other" and part in "'\"":
            raise ValueError("a quote is never closed")
        if kind == "text":
            with warnings.catch_warnings(action="ignore"):
                part = json.dumps(ast.literal_eval(part))
        elif kind == "time":
            numbers: list[Any] = list(map(int, re.findall(r"\d+", part)))
            part = json.dumps(undo_arrow_changes(datetime.datetime(*numbers)))
        elif kind == "word":
            part = _JSON_WORDS.get(part) or re.sub(r"(?<=\d)\.\Z", ".0", part)
        parts.append("," + part if after_value and part not in ",:]}" else part)
        after_value = part not in ",:[{"
    return "".join(parts)
