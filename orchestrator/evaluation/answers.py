"""Pure functions that find the final answer in a model's output, and compare it with a reference."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from orchestrator.evaluation.mathematics import number_spans, same_value
from orchestrator.evaluation.records import ThoughtMarks
from orchestrator.recipe.values import Metric

# A model may have learnt these marks around reasoning from its data, whatever its template uses.
_USUAL_MARKS = (
    *(ThoughtMarks(start=f"<{tag}>", end=f"</{tag}>") for tag in ("think", "thinking", "thought", "reasoning")),
    ThoughtMarks(start="[THINK]", end="[/THINK]"),
    ThoughtMarks(start="<|begin_of_thought|>", end="<|end_of_thought|>"),
    ThoughtMarks(start="<|channel|>analysis<|message|>", end="<|channel|>final<|message|>"),
)
_TAGGED_ANSWER = re.compile(
    r"(?:<answer>|<\|begin_of_solution\|>|<\|channel\|>final<\|message\|>)"
    r"(.*?)(?:</answer>|<\|end_of_solution\|>|\Z)",
    re.DOTALL,
)
# Some templates close an answer with such a tag, before the stop token.
_TEMPLATE_TAG = re.compile(r"<\|\w+\|>")
# In these scripts, words are not separated by spaces, or have endings attached directly.
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# This matches an answer that is only a letter, perhaps in a LaTeX box.
_LETTER_ALONE = re.compile(r"\W*(?:boxed\W*)?(?:text(?:bf)?\W*)?([A-Za-z])\W*")
# This matches a capital letter by itself. "A" and "I" before a word are taken for English words.
_LETTER = r"(?<![A-Za-z'])(?![AI] (?!is |because )[a-z])([A-Z])(?![A-Za-z'])"
# This matches phrases like "the answer is B". The group `more` matches if a second letter follows.
_ANNOUNCED_LETTER = re.compile(
    rf"(?:(?i:answer)(?: is| would be)?(?:\W{{1,9}}(?i:option|choice))?|\\boxed(?:\{{\\text(?:bf)?)?)\W{{1,9}}"
    rf"(?:{_LETTER}|([a-z])(?=\W*\Z))(?P<more>(?:,| and| or) [A-Z]\b)?"
)
_LEADING_LETTER = re.compile(rf"[\s*(]*{_LETTER}")


def final_answer(text: str, marks: ThoughtMarks | None = None, *, begins_in_thought: bool = False) -> str | None:
    """Returns the text after any reasoning, or None if the reasoning was begun and never ended.

    `marks` are those of the model's template, and `begins_in_thought` says that the prompt has opened the reasoning.
    """
    for pair in filter(None, (marks, *_USUAL_MARKS)):
        _, ended, text = text.rpartition(pair.end)
        begins_in_thought &= not ended
    if begins_in_thought or any(pair.start in text for pair in filter(None, (marks, *_USUAL_MARKS))):
        return None
    text = wrapped[-1] if (wrapped := _TAGGED_ANSWER.findall(text)) else text
    return _TEMPLATE_TAG.sub("", text)


def is_right(answer: str, reference: str, metric: Metric) -> bool | None:
    """Compares two final answers, ignoring case and spacing. Returns None if the reference has nothing to compare."""
    if metric == "number":
        return same_value(answer, reference)
    given, wanted = _fold(answer), _fold(reference)
    if not wanted:
        return None
    return given == wanted if metric == "exact" else any(_whole_word_matches(wanted, given))


def chosen_option(answer: str, options: Sequence[str]) -> int | None:
    """Returns the index of the option that an answer names by letter or text, or None if it names none or several."""
    text, letters = _normalise_width(answer).strip(), ascii_uppercase[: len(options)]
    folded = [_fold(option).rstrip(".") for option in options]
    if (alone := _LETTER_ALONE.fullmatch(text)) and alone[1].upper() in letters:
        return letters.index(alone[1].upper())
    if _fold(text).rstrip(".") in folded:
        return folded.index(_fold(text).rstrip("."))
    if announced := [match for match in _ANNOUNCED_LETTER.finditer(text) if (match[1] or match[2]).upper() in letters]:
        return None if announced[-1]["more"] else letters.index((announced[-1][1] or announced[-1][2]).upper())
    first, second = (_LEADING_LETTER.match(line) for line in [*text.splitlines(), "", ""][:2])
    if first and first[1] in letters and not second and not re.match(r"(,| and| or) [A-Z]\b", text[first.end() :]):
        return letters.index(first[1])
    named = [index for index, option in enumerate(folded) if option and any(_whole_word_matches(option, _fold(text)))]
    named = [index for index in named if not any(folded[index] in folded[other] for other in named if other != index)]
    lettered = {letters.index(letter) for letter in re.findall(_LETTER, text) if letter in letters}
    return named[0] if len(named) == 1 else lettered.pop() if len(lettered) == 1 else None


def _normalise_width(text: str) -> str:
    """Returns the text with composed accents, and with the usual forms of full-width and half-width characters."""
    wide = {char for char in text if unicodedata.decomposition(char).startswith(("<wide>", "<narrow>"))}
    return unicodedata.normalize(
        "NFC", text.translate({ord(char): unicodedata.normalize("NFKC", char) for char in wide})
    )


def _fold(text: str) -> str:
    return " ".join(_normalise_width(text.casefold()).split())


def _whole_word_matches(wanted: str, text: str) -> Iterator[bool]:
    """Yields, for each occurrence of `wanted` in the text, whether it is made of whole words and whole numbers."""
    # An occurrence may not begin or end inside a number, so 5 is not found in 2.5 or -5.
    in_numbers = {index for start, end in number_spans(text) for index in range(start + 1, end)}
    for match in re.finditer(f"(?=({re.escape(wanted)}))", text):
        yield not any(edge in in_numbers or _is_inside_a_word(text, edge) for edge in match.span(1))


def _is_inside_a_word(text: str, index: int) -> bool:
    if not 0 < index < len(text):
        return False
    pair = text[index - 1 : index + 1]
    is_spaced = not any(unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS) for char in pair)
    kinds = [unicodedata.category(char)[0] for char in pair]
    return kinds[1] == "M" or (is_spaced and set(kinds) <= {"L", "N", "M"})
