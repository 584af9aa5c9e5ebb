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
_ALONE = re.compile(r"[\s*(\[$]*(?:\\boxed\{(?:\\text\{)?)?\(?([A-Za-z])[\s*)\]}$.]*")
_LEADING = re.compile(r"[\s*]*\(?([A-Z])\**[.):]")
_ANNOUNCED = re.compile(
    r"(?:(?i:answer|option|choice)\b(?: is| would be)?|答案[是为為]?|\\boxed\{(?:\\text\{)?)[\s*:(]*([A-Z])\b(?! [a-z])"
)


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
    lettered = [match[1].upper() for match in (_ALONE.fullmatch(text),) if match]
    if not set(lettered) & set(letters) and _folded(text).rstrip(".") in folded:
        return folded.index(_folded(text).rstrip("."))
    listed = {match[1] for line in text.splitlines() if (match := _LEADING.match(line))}
    lettered += _ANNOUNCED.findall(text)[-1:] + ([*listed] if len(listed) == 1 else [])
    if letter := next((each for each in lettered if each in letters), None):
        return letters.index(letter)
    named = [at for at, option in enumerate(folded) if option and any(_places(option, _folded(text)))]
    named = [at for at in named if not any(folded[at] in folded[other] for other in named if other != at)]
    return named[0] if len(named) == 1 else None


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
    numbers = number_spans(text)
    for match in re.finditer(f"(?=({re.escape(wanted)}))", text):
        in_number = any(start < edge < end for edge in match.span(1) for start, end in numbers)  # 5 in 2.5 or -5.
        yield not (in_number or any(_is_inside_a_word(text, edge) for edge in match.span(1)))


def _is_inside_a_word(text: str, at: int) -> bool:
    if not 0 < at < len(text):
        return False
    pair = text[at - 1 : at + 1]
    is_spaced = not any(unicodedata.name(char, "").startswith(_UNSPACED) for char in pair)
    kinds = [unicodedata.category(char)[0] for char in pair]
    return kinds[1] == "M" or (is_spaced and set(kinds) <= {"L", "N", "M"})
