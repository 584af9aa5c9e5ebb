"""Rows of multiple choice, as data sets store them, rewritten as a prompt that lists the options and its answer."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from orchestrator.data.formats import Passage, Row
from orchestrator.data.formats.row import MultipleChoice
from orchestrator.data.rows.cells import as_text, is_blank, structured
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource

Counting = Literal["from 0", "from 1", "text"]  # What an answer that is a number means.
INSTRUCTION = "Answer with the letter of the right option."

_LISTS = ("choices", "options", "endings", "answerchoices", "mc1targets")
_ONE_OPTION = re.compile(r"(?P<stem>option|choice|answer|ending|mcanswer|sol|op|)(?P<label>[a-j]|\d)")
_QUESTIONS = (
    "question",
    "questionstem",
    "prompt",
    "instruction",
    "query",
    "problem",
    "sentence",
    "goal",
    "ctx",
    "input",
)
_PASSAGES = ("passage", "article", "florespassage", "context", "paragraph", "premise")
_ANSWERS = (
    *("answerkey", "answeridx", "answerindex", "correctanswernum", "answer", "completion", "output", "response"),
    *("label", "correct", "correctanswer", "correctoption", "gold", "target", "cop"),
)
_MAX_LABEL_CHARS = 3
_ROWS_JUDGED = 2000
_SURE_STEMS = ("option", "choice", "ending", "mcanswer")
_WHOLE_NUMBER = re.compile(r"(\d+)(?:\.0*)?(?:[eE]\+?0+)?")  # pandas writes 2.0 in a column that has a gap.
_LABELLED = re.compile(r"\(?([A-Za-z])[.):]\s*(.*)", re.DOTALL)


class Question(NamedTuple):
    column: str  # Of its text.
    text: str
    options: tuple[str, ...]
    labels: tuple[str, ...]  # Those that the data set gives the options, if any.
    answer: str
    used: tuple[str, ...]  # The columns that it is made of.
    counting: Counting  # Where the answers fit several.
    is_sure: bool  # Its columns can mean nothing else.

    def right_option(self, counting: Counting) -> int | None:
        """Returns None if the answer names no option, or if there is none."""
        answer, letters = self.answer.strip(), ascii_uppercase[: len(self.options)]
        if answer.isdecimal() and answer not in self.labels and counting != "text":
            at = int(answer[:9]) - (counting == "from 1")
            return at if 0 <= at < len(self.options) else None
        bare = answer.strip("().").upper()
        known = [(answer, self.labels), (bare, [*letters]), (answer, self.options)]
        known += [(answer, [f"{letter}. {option}" for letter, option in zip(letters, self.options, strict=True)])]
        return next((list(names).index(wanted) for wanted, names in known if wanted in names), None)


class _Columns(NamedTuple):
    question: str
    passage: str | None
    options: tuple[str, ...]  # One that holds a list, or one for each.
    answers: tuple[str, ...]  # From the likeliest.
    counting: Counting = "from 0"
    is_sure: bool = True


def has_options(names: Iterable[str], source: DataSource) -> bool:
    return _columns(tuple(names), source.prompt, source.completion) is not None


def read_question(row: Row, source: DataSource) -> Question | None:
    """Returns None for any other kind of row."""
    columns = None if source.text else _columns(tuple(row.fields), source.prompt, source.completion)
    if columns is None or not isinstance(text := row.fields[columns.question], str):
        return None
    labels, options, marked = _options(row, columns.options)
    if not 2 <= len(options) <= len(ascii_uppercase):
        return None
    cell = next((row.fields[name] for name in columns.answers if not is_blank(row.fields[name])), marked)
    if isinstance(cell, list | dict):
        return None
    # Another column of answers may only repeat this one. A worked answer stays, so that the user can choose.
    others = [name for name in columns.answers if row.fields[name] is cell or _is_short(row.fields[name], options)]
    used, text = (*columns.options, *others), text.strip()
    if columns.passage and isinstance(passage := row.fields[columns.passage], str):
        used, text = (*used, columns.passage), f"{passage.strip()}\n\n{text}".lstrip()
    answer = _text(cell, row)
    if answer.strip() not in options and (number := _WHOLE_NUMBER.fullmatch(answer.strip())):
        answer = number[1]
    counting = "text" if isinstance(cell, str) and answer.strip() in options else columns.counting
    return Question(columns.question, text, options, labels, answer, used, counting, columns.is_sure)


def counting_of(rows: Iterable[Row], source: DataSource) -> Counting | None:
    """Returns the meaning of numbers under which all answers name an option, or None if these are no such rows."""
    found = [(row, each) for row in rows if (each := read_question(row, source))]
    if not found:
        return None
    answered = [each for _, each in found if each.answer.strip()]
    numbered = [each for each in answered if each.answer.strip().isdecimal()]
    usual = Counter(each.counting for each in numbered if each.counting != "text").most_common(1)
    ways: list[Counting] = [usual[0][0] if usual else "text", "from 0", "from 1", "text"]
    if not found[0][1].is_sure:  # Columns like `a` and `b` may hold anything, so most answers have to name one.
        is_bare = any(len(name.strip()) == 1 for name in found[0][1].used)
        if (is_bare and numbered) or 2 * max(_fitting(answered, way) for way in ways) < len(answered):
            return None
    if way := next((way for way in ways if _fitting(numbered, way) == len(numbered)), None):
        return way
    raise InputError(
        f"{found[0][0].where}: the answers from here on are numbers that fit their options neither from 0 nor from 1. "
        f"Give them as letters. If the column {found[0][1].used[0]} holds no options, rename it."
    )


def as_prompt(row: Row, question: Question, source: DataSource, counting: Counting) -> Row:
    """An answer that is a number or a label becomes a letter. Any other stays as it is."""
    right, answer = question.right_option(counting), question.answer
    if right is None and answer.strip().isdecimal() and answer.strip() not in question.options:
        raise InputError(
            f"{row.where}: the answer {answer.strip():.20} is none of the {len(question.options)} options, which count "
            f"{counting}. Give answers as letters, or as the option's own text."
        )
    is_own_text = answer.strip() in question.options and (counting == "text" or not answer.strip().isdecimal())
    if right is not None and not is_own_text and len(answer.strip()) <= _MAX_LABEL_CHARS:
        answer = ascii_uppercase[right]
    lines = [f"{letter}. {option}" for letter, option in zip(ascii_uppercase, question.options, strict=False)]
    is_listed = all(re.search(rf"\b{line[0]}[.):]\s*{re.escape(line[3:])}", question.text) for line in lines)
    listed = [] if is_listed else ["\n".join(lines)]
    asks_letter = listed and (not answer or (answer != question.answer or len(answer.strip()) == 1))
    text = "\n\n".join([question.text, *listed, *[INSTRUCTION] * bool(asks_letter)])
    fields = {name: cell for name, cell in row.fields.items() if name not in (*question.used, question.column)}
    given = {source.completion or ("completion" if "answer" in fields else "answer"): answer}
    choice = MultipleChoice(question.options, right)
    return row._replace(fields=fields | {source.prompt or "question": text} | given, choice=choice)


def with_options(items: Iterable[Row | Passage], source: DataSource) -> Iterator[Row | Passage]:
    """Yields a file's rows, with those of multiple choice rewritten. Its first rows show how it counts."""
    items = iter(items)
    for item in items:
        if isinstance(item, Row) and has_options(item.fields, source):
            break
        yield item
    else:
        return
    first = [item, *islice(items, min(source.max_rows or _ROWS_JUDGED, _ROWS_JUDGED) - 1)]
    counting = counting_of((item for item in first if isinstance(item, Row)), source)
    for item in chain(first, items):
        question = read_question(item, source) if counting and isinstance(item, Row) else None
        yield as_prompt(item, question, source, counting) if isinstance(item, Row) and question and counting else item


def _is_short(cell: Any, options: Sequence[str]) -> bool:
    return is_blank(cell) or len(str(cell).strip()) <= _MAX_LABEL_CHARS or str(cell).strip() in options


def _fitting(questions: Sequence[Question], counting: Counting) -> int:
    return sum(each.right_option(counting) is not None for each in questions)


@lru_cache(maxsize=128)
def _columns(names: tuple[str, ...], prompt: str | None, completion: str | None) -> _Columns | None:
    by_key = {re.sub(r"[\W_]+", "", name).casefold(): name for name in names}

    def present(keys: Iterable[str]) -> list[str]:
        return [by_key[key] for key in keys if key in by_key]

    questions = [prompt] if prompt else present(_QUESTIONS)
    answers = [completion] if completion else present(_ANSWERS)
    if not questions or not {*questions[:1], *answers} <= set(names):
        return None
    columns = _Columns(questions[0], next(iter(present(_PASSAGES)), None), tuple(present(_LISTS)[:1]), tuple(answers))
    if columns.options:
        return columns
    matches = sorted((match["stem"], match["label"], key) for key in by_key if (match := _ONE_OPTION.fullmatch(key)))
    stem, first, _ = matches[-1] if matches else ("", "", "")
    own = [(label, by_key[key]) for each, label, key in matches if each == stem]
    if len(own) < 2 or own[0][0] not in "a01" or (first.isdecimal() and not stem):
        return None
    # PIQA's `sol1` and MedMCQA's `opa` count from 0. Winogrande, Belebele and SIQA count from 1.
    from_1 = stem != "sol" and (own[0][0] == "1" or stem == "answer")
    return columns._replace(
        options=tuple(name for _, name in own), counting="from 1" if from_1 else "from 0", is_sure=stem in _SURE_STEMS
    )


def _options(row: Row, columns: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...], Any]:
    """Returns their labels, their texts, and the right one's letter if they mark it themselves."""
    cell: Any = [row.fields[name] for name in columns]
    while cell and is_blank(cell[-1]):  # An empty one before others keeps its letter.
        cell.pop()
    if len(columns) == 1:
        cell = row.fields[columns[0]]
        with suppress(InputError):
            cell = structured(cell, row.where, columns[0])
    labels, marks = list[Any](), list[Any]()
    if isinstance(cell, dict) and isinstance(texts := cell.get("text") or cell.get("choices"), list):
        labels, marks, cell = cell.get("label") or [], cell.get("labels") or [], texts
    elif isinstance(cell, dict) and all(len(str(key)) == 1 for key in cell):
        filled = {key: each for key, each in cell.items() if not is_blank(each)}
        labels, cell = list(filled), list(filled.values())
    elif isinstance(cell, list) and cell and all(isinstance(each, dict) and "text" in each for each in cell):
        labels, cell = [each["label"] for each in cell if "label" in each], [each["text"] for each in cell]
    if not isinstance(cell, list) or any(isinstance(each, list | dict) for each in cell):
        return (), (), None
    options = [_text(each, row).strip() for each in cell]
    lettered = [match for each in options if (match := _LABELLED.fullmatch(each))]
    if [match[1].upper() for match in lettered] == [*ascii_uppercase[: len(options)]]:
        options = [match[2] for match in lettered]
    marked = None
    if marks.count(1) == 1 and len(marks) == len(options) <= len(ascii_uppercase):
        # TruthfulQA lists the right one first, which a model could learn. Sorting hides that.
        right, options = options[marks.index(1)], sorted(options)
        marked = ascii_uppercase[options.index(right)]
    return tuple(_text(each, row) for each in labels), tuple(options), marked


def _text(cell: Any, row: Row) -> str:
    return as_text(cell, row.where, "an option or an answer")
