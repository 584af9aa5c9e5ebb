"""Reads plain text of any length, cut into passages at places where tokenizers split anyway."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from orchestrator.data.formats.row import Passage, Row
from orchestrator.messages.errors import InputError

PASSAGE_CHARS = 8192
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])")
_AFTER_A_WORD = re.compile(r"(?<=[^\W\d_])(?=[^\w'])")  # This serves writing systems that have no spaces.
MAX_ACCENTS = 1000
_LONG_RUN_OF_MARKS = re.compile(rf"(?<![^\w\s\0-\x7f])[^\w\s\0-\x7f]{{{MAX_ACCENTS},}}")
_BLANK_LINES = re.compile(r"\s*\n")


def lines_as_rows(items: Iterable[Row | Passage], name: str, column: str) -> Iterator[Row]:
    """Yields the rows, and each line of the passages that is not blank as a row with this one column."""
    unfinished, number = list[str](), 0
    for item in items:
        if isinstance(item, Row):
            yield item
            continue
        *ends, rest = (item.text + "\n" * item.last).split("\n")
        for end in ends:
            line, unfinished, number = "".join([*unfinished, end]), [], number + 1
            if line.strip():
                yield Row(f"{name}:{number}", {column: line})
        unfinished.append(rest)


def read(blocks: Iterable[str], name: str) -> Iterator[Passage]:
    """Yields the file's passages, without the blank lines at its start and end, which editors add and remove."""
    pending, line, started = "", 1, False
    for block in blocks:
        pending = normalise_nfc(pending + block, f"{name}:{line}")
        if not started and (blank := _BLANK_LINES.match(pending)):
            line, pending = line + blank[0].count("\n"), pending[blank.end() :]
        *passages, pending = split_passages(pending)
        started = started or bool(passages or pending.strip())
        for text in passages:
            yield Passage(f"{name}:{line}", text, last=False)
            line += text.count("\n")
    if started:
        yield Passage(f"{name}:{line}", pending.rstrip(" \t\n\x1a"), last=True)


def normalise_nfc(text: str, where: str) -> str:
    """Returns the text in Unicode's form NFC. It refuses a long run of accents, which takes quadratic time to sort."""
    if unicodedata.is_normalized("NFC", text):
        return text
    for run in _LONG_RUN_OF_MARKS.findall(text):
        is_accent = bytes(bool(unicodedata.combining(unicodedata.normalize("NFD", char)[0])) for char in run)
        if b"\1" * (MAX_ACCENTS + 1) in is_accent:
            raise InputError(f"{where}: a character has over {MAX_ACCENTS:,} accents, which is the limit.")
    return unicodedata.normalize("NFC", text)


def split_passages(text: str) -> list[str]:
    """Splits the text into passages. The cuts depend on the text alone, not on how much of it has been read so far."""
    passages, start = [], 0
    while len(text) - start > 3 * PASSAGE_CHARS:
        low, high = start + PASSAGE_CHARS, start + 2 * PASSAGE_CHARS
        place = _BETWEEN_WORDS.search(text, low, high) or _AFTER_A_WORD.search(text, low, high)
        end = place.start() if place else high
        passages.append(text[start:end])
        start = end
    return [*passages, text[start:]]
