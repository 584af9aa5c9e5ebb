"""Find the last number or formula in a text, and compare two. The Math-Verify library reads and compares formulas."""

import math
import re
import threading
import unicodedata
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,|,\\!|[\u00a0\u2009\u202f])\d{3})+(?!\d)|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d+)?|(?<![A-Za-z\d.)])\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![A-Za-z\d)])-\$?)?(?:(?P<whole>\d+) (?=\d+/\d))?(?P<value>{_DECIMAL})"
    rf"(?:/(?P<divisor>{_DECIMAL})|(?:[eE]| ?[x*\u00d7] ?10\^\(?)(?P<exponent>[-+]?\d{{1,3}})(?!\d))?"
    r"(?P<after_colon>(?::\d{1,9}(?!\.\d)){1,2})?(?P<percent> ?\\?%)?"
)
# This matches LaTeX between delimiters, or bare LaTeX from a command or a power on. `$5 and $6` is money, and does not
# match.
_FORMULA = re.compile(
    r"\$\$(?P<in_double_dollars>[^$]+)\$\$|\\\[(?P<in_brackets>.{1,1000}?)\\\]|\\\((?P<in_parentheses>.{1,1000}?)\\\)"
    r"|(?<!\\)\$(?!\s)(?P<in_dollars>[^$\n]+)(?<![\s\\])\$(?!\d)"
    r"|(?<![\w.\\])(?P<bare>-?[\d.]*(?: ?\\(?:[dt]?frac|sqrt|pi|times|cdot)\b|\\[dt]?frac|\^)"
    r"(?:[\d{}\[\]()^/+*-]|\.\d|\\[a-z]+| (?=[\d\\+-]))*)",
    re.DOTALL,
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_DELIMITERS = re.compile(r"^(?:\$+|\\[(\[])|(?:\$+|\\[)\]])$")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox)\{([^{}]*)\}")
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end)\{[^{}]*\}|\\[A-Za-z]+")
# This matches evidence of prose or units. A text with no match is parsed whole, as one formula.
_PROSE = re.compile(
    r"[A-Za-z]{3}|: |(?<![\w^}])(?:[A-Za-z]{2})(?![\w^])|\d (?!x ?10\^)[A-Za-z]|[\n#]|[^\0-\x7f]|\$.*\$.*\$"
)
# This matches the power of a unit, as in "5 cm^2", which is not part of the value.
_UNIT_POWER = re.compile(r"(?<=\d [a-z])\^[23]|(?<=\d [a-z]{2})\^[23]|(?<=\d[ck]m)\^[23]")
_SUPERSCRIPT = re.compile(r"\u207b?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_FRACTIONS = "\u00bc-\u00be\u2150-\u215f\u2189"
# A one-character fraction is set off by a space, or "1" and a half would become 11/2. A minus sign stays attached.
_BEFORE_FRACTION = re.compile(rf"(?<![-\u2013\u2212\uff0d])(?=[{_FRACTIONS}])")
_SIGNS = str.maketrans("\u2013\u2212\uff0d\u2044\uff0f\uff0e\u066b\u066c\uff05", "---//..,%")
# This matches a number like 4,5 or 1.234,56. A comma before three digits is taken to separate thousands.
_DECIMAL_COMMA = re.compile(
    r"(?<![\d.,])(?P<whole>\d{1,3}(?:[. \u00a0\u2009\u202f]\d{3}){1,9}|\d+),(?P<decimals>\d\d?|\d{4,})(?![.,]?\d)"
)
_SPREADSHEET_ERROR = re.compile(r"#DIV/0!|Err:\d{3}")  # The other errors have no digits.
_MAX_CHARS = 1000  # A longer number or formula is not read.
_TIMEOUT_S = 5


def same_value(answer: str, reference: str) -> bool | None:
    """Returns whether the two texts end on the same value, or None if the reference has no number or formula."""
    if _SPREADSHEET_ERROR.fullmatch(reference.strip()) or not (wanted := _values(reference)):
        return None
    given = _values(answer)
    rest, n_numbers = _DECIMAL_COMMA.subn("", reference)
    if n_numbers == 1 and not re.search(r"[\d\\()\[\]{}]", rest):
        # The reference's only number has a decimal comma. With no words around it, 1,2 may also be a list.
        is_same_list = not isinstance(wanted[0], Fraction) and any(_are_equal(wanted[0], value) for value in given)
        return is_same_list or same_value(_with_decimal_points(answer), _with_decimal_points(reference))
    if len(wanted) == len(given) == 2:  # Both are percentages.
        wanted, given = wanted[:1], given[:1]
    return any(_are_equal(expected, actual) for expected in wanted for actual in given)


def number_spans(text: str) -> list[tuple[int, int]]:
    return [
        (match.start(), match.start("percent") if match["percent"] else match.end()) for match in _NUMBER.finditer(text)
    ]


@lru_cache(maxsize=4096)
def _values(text: str) -> tuple[Any, ...]:
    """Returns the values that the boxed answer, or else the last number or formula, may stand for.

    A percentage has two: 50% stands for 50 and for 0.5.
    """
    text = _in_ascii(text).strip()
    if (boxes := list(_BOX.finditer(text))) and not text.startswith("}", boxes[-1].end()):
        return _formula_values(_in_braces(text, boxes[-1].end()))
    is_all_formula = not _PROSE.search(_LATEX_WORDS.sub("", text)) and re.search(r"[\d\\]", text)
    if is_all_formula and (values := _formula_values(_DELIMITERS.sub("", text.removesuffix(".")))):
        return values
    text = _UNIT_POWER.sub("", text)
    number, formula = (next(reversed(list(pattern.finditer(text))), None) for pattern in (_NUMBER, _FORMULA))
    values = (
        _formula_values(formula[formula.lastgroup or 0])
        if formula and formula.end() >= (number.end() if number else 0)
        else ()
    )
    # A lone letter after the number, as in "4 values of $x$", is not the answer.
    return values if values and not (number and _is_symbol(values[0])) else _number_values(number) if number else ()


def _with_decimal_points(text: str) -> str:
    return _DECIMAL_COMMA.sub(lambda match: re.sub(r"\D", "", match["whole"]) + "." + match["decimals"], text)


def _in_ascii(text: str) -> str:
    """Returns the text with Unicode's digits, fractions, superscripts and signs written in ASCII or LaTeX."""

    def to_ascii(char: str) -> str:
        if unicodedata.decomposition(char).startswith("<fraction>"):
            return unicodedata.normalize("NFKC", char)
        return str(unicodedata.decimal(char)) if char.isdecimal() else char

    if text.isascii():
        return text
    text = _BEFORE_FRACTION.sub(" ", text)
    text = _SUPERSCRIPT.sub(lambda match: "^" + unicodedata.normalize("NFKC", match[0]), text)
    text = re.sub(r"\u221a(?:\(([^()]{1,99})\)|([\d.]*\d|\w))", lambda match: f"\\sqrt{{{match[1] or match[2]}}}", text)
    return "".join(map(to_ascii, text)).translate(_SIGNS).replace("\u03c0", "\\pi ")


def _in_braces(text: str, start: int) -> str:
    """Returns the text from `start` up to the brace that closes the group, or "" if none does."""
    depth = 1
    for index in range(start, len(text)):
        if not (depth := depth + (text[index] == "{") - (text[index] == "}")):
            return text[start:index]
    return ""


def _number_values(match: re.Match[str]) -> tuple[Any, ...]:
    if len(match[0]) > _MAX_CHARS:
        return ()
    value, divisor = (Fraction(re.sub(r"[^\d.]", "", match[part] or "1")) for part in ("value", "divisor"))
    if not divisor:
        return ()
    value = (int(match["whole"] or 0) + value / divisor) * Fraction(10) ** int(match["exponent"] or 0)
    value = -value if match["sign"] else value
    # The number is a time or a ratio, like 3:45.
    if match["after_colon"]:
        return ((value, *map(int, match["after_colon"][1:].split(":"))),)
    return (value, value / 100) if match["percent"] else (value,)


def _formula_values(latex: str) -> tuple[Any, ...]:
    # Plain numbers are read here, since Math-Verify takes 7e-3 for a multiple of Euler's number, and `x = 1,200` for a
    # set.
    *left_sides, last = _TEXT.sub(lambda match: match[1] * bool(re.search(r"\d", match[1])), latex).split("=")
    last = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", ",", last.strip().removeprefix("\\$"))
    is_equation = any(
        re.search("[A-Za-z]", _LATEX_WORDS.sub("", side)) and len(side.strip()) > 1 for side in left_sides
    )
    if not is_equation and (number := _NUMBER.fullmatch(last)):
        return _number_values(number)
    if not 0 < len(latex) <= _MAX_CHARS:
        return ()
    from math_verify import LatexExtractionConfig, parse  # Math-Verify takes a second to import.

    latex = re.sub(r"\^(-?\d+)", r"^{\1}", latex)
    boxed = f"\\boxed{{{latex}}}"
    return tuple(parse(boxed, [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=_timeout_s()))[:1]


def _is_symbol(value: Any) -> bool:
    return bool(getattr(value, "is_Symbol", False))


def _are_equal(wanted: Any, given: Any) -> bool:
    if isinstance(wanted, tuple) or isinstance(given, tuple):
        return type(wanted) is type(given) and wanted == given
    numbers = [_as_fraction(value) for value in (wanted, given)]
    if numbers[0] is not None and numbers[1] is not None:
        a, b = numbers[0], numbers[1]
        # Numbers are compared here, since Math-Verify rounds to six places, which makes all small numbers equal.
        return a == b or (a.denominator > 1 and b.denominator > 1 and _is_rounded(a, b))
    from math_verify import verify
    from sympy import sympify

    sides = (sympify(value) if isinstance(value, Fraction) else value for value in (wanted, given))
    return bool(verify(*sides, timeout_seconds=_timeout_s()))


def _is_rounded(a: Fraction, b: Fraction) -> bool:
    """Returns whether a decimal like 0.333333 stands for a repeating decimal like 1/3."""
    # A decimal repeats if its denominator divides no power of ten, of which this one is large enough.
    repeats = [bool(10 ** fraction.denominator.bit_length() % fraction.denominator) for fraction in (a, b)]
    return repeats[0] != repeats[1] and math.isclose(a / b, 1, rel_tol=2e-6)


def _as_fraction(value: Any) -> Fraction | None:
    with suppress(ValueError):
        if isinstance(value, Fraction) or getattr(value, "is_Number", False):
            return Fraction(str(value))
    return None


def _timeout_s() -> int | None:
    """Returns Math-Verify's timeout. It works by a signal, which only the main thread may set."""
    return _TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
