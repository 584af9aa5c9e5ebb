"""Numbers as people and spreadsheets type them."""

import math
import re

_BLANKS = frozenset(("", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null"))
_DECORATION = re.compile(r"^'|US\$|\$|USD|/\s*h(?:r|our)?$|\s", re.IGNORECASE)
_PLAIN = re.compile(r"\d+(?:\.\d+)?")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,212 is a fraction in Berlin and a thousand in Boston.


def is_blank(cell: str) -> bool:
    return _DECORATION.sub("", cell).lower() in _BLANKS


def find_decimal_mark(cells: set[str]) -> str | None:
    """As the cells that can be read only one way show it. None if they do not, or disagree."""
    if "," not in "".join(cells):
        return "."
    marks = set()
    for cell in cells:
        text = _DECORATION.sub("", cell)
        if (found := re.search(r"([.,])\d*$", text)) and not _EITHER_MARK.fullmatch(text):
            marks.add(found[1])
    return marks.pop() if len(marks) == 1 else None


def as_number(decimal_mark: str | None, column: str, cell: str) -> float:
    """With a currency sign, a decimal comma or grouped digits. NaN for what is no number."""
    if decimal_mark != "," and _PLAIN.fullmatch(cell):
        return float(cell)
    text = _DECORATION.sub("", cell)
    if decimal_mark is None and "," in text and _EITHER_MARK.fullmatch(text):
        raise ValueError(f"{column} {cell!r} could be a fraction or thousands. Write it with a decimal point")
    mark = decimal_mark or ("," if re.search(r",\d*$", text) else ".")
    grouping = "." if mark == "," else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}(?:[{grouping}'\u2019]\d{{3}})+(?:[{mark}]\d*)?", text):
        text = re.sub(f"[{grouping}'\u2019]", "", text)
    try:
        return math.nan if "_" in text else float(text.replace(mark, "."))
    except ValueError:
        return math.nan
