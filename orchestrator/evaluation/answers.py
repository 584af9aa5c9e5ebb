"""Find the final answer in what a model wrote, and judge it by a reference. Pure."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from orchestrator.evaluation.mathematics import number_spans, same_value
from orchestrator.evaluation.records import ThoughtMarks
from orchestrator.recipe.schema import Metric

# A model may have learnt these from its data, whatever its template knows.
_USUAL_MARKS = (
    *(ThoughtMarks(start=f"<{tag}>", end=f"</{tag}>") for tag in ("think", "thinking", "thought", "reasoning")),
    ThoughtMarks(start="[THINK]", end="[/THINK]"),
    ThoughtMarks(start="<|begin_of_thought|>", end="<|end_of_thought|>"),
    ThoughtMarks(start="<|channel|>analysis<|message|>", end="<|channel|>final<|message|>"),
)
_WRAPPED = re.compile(
    r"(?:<answer>|<\|begin_of_solution\|>|<\|channel\|>final<\|message\|>)"
    r"(.*?)(?:</answer>|<\|end_of_solution\|>|\Z)",
    re.DOTALL,
)
_TEMPLATE_TAG = re.compile(r"<\|\w+\|>")  # Some templates close an answer with one, before its stop token.
# Their words are not set apart by spaces, or take endings directly.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_ALONE = re.compile(r"\W*(?:boxed\W*)?(?:text(?:bf)?\W*)?([A-Za-z])\W*")
# A capital by itself. A and I before a word are English words.
_LETTER = r"(?<![A-Za-z'])(?![AI] (?!is |because )[a-z])([A-Z])(?![A-Za-z'])"
_ANNOUNCED = re.compile(
    rf"(?:(?i:answer)(?: is| would be)?(?:\W{{1,9}}(?i:option|choice))?|\\boxed(?:\{{\\text(?:bf)?)?)\W{{1,9}}"
    rf"(?:{_LETTER}|([a-z])(?=\W*\Z))(?P<more>(?:,| and| or) [A-Z]\b)?"
)
_LEADING = re.compile(rf"[\s*(]*{_LETTER}")


def final_answer(text: str, marks: ThoughtMarks | None = None, *, begins_in_thought: bool = False) -> str | None:
    """Returns None if a thought was begun and never ended. `marks` are those of the model's template."""
    for each in filter(None, (marks, *_USUAL_MARKS)):
        _, ended, text = text.rpartition(each.end)
        begins_in_thought &= not ended
    if begins_in_thought or any(each.start in text for each in filter(None, (marks, *_USUAL_MARKS))):
        return None
    text = wrapped[-1] if (wrapped := _WRAPPED.findall(text)) else text
    return _TEMPLATE_TAG.sub("", text)


def is_right(answer: str, reference: str, metric: Metric) -> bool | None:
    """Takes final answers. Returns None if the reference cannot judge. Case and spacing do not count."""
    if metric == "number":
        return same_value(answer, reference)
    given, wanted = _folded(answer), _folded(reference)
    if not wanted:
        return None
    return given == wanted if metric == "exact" else any(_places(wanted, given))


def chosen_option(answer: str, options: Sequence[str]) -> int | None:
    """Returns the option that an answer names by its letter or by its text, unless it names several."""
    text, letters = _narrowed(answer).strip(), ascii_uppercase[: len(options)]
    folded = [_folded(option).rstrip(".") for option in options]
    if (alone := _ALONE.fullmatch(text)) and alone[1].upper() in letters:
        return letters.index(alone[1].upper())
    if _folded(text).rstrip(".") in folded:
        return folded.index(_folded(text).rstrip("."))
    if announced := [each for each in _ANNOUNCED.finditer(text) if (each[1] or each[2]).upper() in letters]:
        return None if announced[-1]["more"] else letters.index((announced[-1][1] or announced[-1][2]).upper())
    first, second = (_LEADING.match(line) for line in [*text.splitlines(), "", ""][:2])
    if first and first[1] in letters and not second and not re.match(r"(,| and| or) [A-Z]\b", text[first.end() :]):
        return letters.index(first[1])
    named = [at for at, option in enumerate(folded) if option and any(_places(option, _folded(text)))]
    named = [at for at in named if not any(folded[at] in folded[other] for other in named if other != at)]
    lettered = {letters.index(letter) for letter in re.findall(_LETTER, text) if letter in letters}
    return named[0] if len(named) == 1 else lettered.pop() if len(lettered) == 1 else None


def _narrowed(text: str) -> str:
    """With one spelling for accents, and for the full-width forms of East Asian text."""
    wide = {char for char in text if unicodedata.decomposition(char).startswith(("<wide>", "<narrow>"))}
    return unicodedata.normalize(
        "NFC", text.translate({ord(char): unicodedata.normalize("NFKC", char) for char in wide})
    )


def _folded(text: str) -> str:
    return " ".join(_narrowed(text.casefold()).split())


def _places(wanted: str, text: str) -> Iterator[bool]:
    """Yields, for each place where it stands in the text, whether it is whole words there."""
    in_numbers = {at for start, end in number_spans(text) for at in range(start + 1, end)}  # 5 is not in 2.5 or -5.
    for match in re.finditer(f"(?=({re.escape(wanted)}))", text):
        yield not any(edge in in_numbers or _is_inside_a_word(text, edge) for edge in match.span(1))


def _is_inside_a_word(text: str, at: int) -> bool:
    if not 0 < at < len(text):
        return False
    pair = text[at - 1 : at + 1]
    is_spaced = not any(unicodedata.name(char, "").startswith(_UNSPACED) for char in pair)
    kinds = [unicodedata.category(char)[0] for char in pair]
    return kinds[1] == "M" or (is_spaced and set(kinds) <= {"L", "N", "M"})
