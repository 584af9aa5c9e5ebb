"""A cell's value, the same whichever program saved it."""

import ast
import datetime
import json
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from orchestrator.data.formats.json_rows import parse_cell
from orchestrator.data.formats.plain import composed
from orchestrator.messages.errors import InputError

_PYTHON = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    |(?P<wrapper>(?:np\.\w+|array|list)\(|,\s*dtype=[^)]*+\)?|\)|\s+)
    |(?P<time>(?:datetime\.datetime|Timestamp)\([^)]*+\)?)
    |(?P<word>[-+.\w]+)|(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false"}
_TRUTHS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_SETTINGS = ("on", "off", "enabled", "disabled", "auto", "none", "low", "medium", "high")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict | np.ndarray):
        return not len(value)
    return value is None or value != value


def truth(value: Any) -> bool | None:
    """None for what is neither."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def is_flag(value: Any) -> bool:
    """It says whether, or how much, to reason, and is no reasoning itself."""
    return isinstance(value, str | int | float) and str(value).strip().lower() in (*_TRUTHS, *_SETTINGS)


def as_text(value: Any, where: str, column: str) -> str:
    """Line ends and accents get one spelling. A number reads as it does in a table, and a missing value is empty."""
    if isinstance(value, str):
        return composed(value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value, where)
    if isinstance(value, dict | list | bytes | np.ndarray):
        kind = "an object" if isinstance(value, dict) else "bytes" if isinstance(value, bytes) else "a list"
        raise InputError(f"{where}: {column} must be text, but holds {kind}.")
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(plain(value) if isinstance(value, datetime.date | float) else value)


def plain(value: Any) -> Any:
    """Without what Arrow does to nested values.

    It gives every object the keys of all the others, as nulls; makes 1 into 1.0 beside 2.5; and takes dates for times.
    """
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def structured(value: Any, where: str, what: str) -> Any:
    """A list or an object, also from a cell that holds it as JSON, or as Python or NumPy print it."""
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
    """NumPy writes no commas between items, and wraps inner lists in `array(...)`."""
    parts, after_value = [], False
    for match in _PYTHON.finditer(printed):
        kind, part = match.lastgroup, match[0]
        if kind == "wrapper":
            continue
        if kind == "other" and part in "'\"":  # Each later quote would be read to the end of the text again.
            raise ValueError("a quote is never closed")
        if kind == "text":
            with warnings.catch_warnings(action="ignore"):
                part = json.dumps(ast.literal_eval(part))
        elif kind == "time":
            numbers: list[Any] = list(map(int, re.findall(r"\d+", part)))
            part = json.dumps(plain(datetime.datetime(*numbers)))
        elif kind == "word":
            part = _WORDS.get(part) or re.sub(r"(?<=\d)\.\Z", ".0", part)
        parts.append("," + part if after_value and part not in ",:]}" else part)
        after_value = part not in ",:[{"
    return "".join(parts)
