"""Numbers as people and spreadsheets type them."""

import math
import re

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


def as_number(decimal_mark: str | None, column: str, cell: str) -> float:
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
