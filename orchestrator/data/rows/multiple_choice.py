"""Rewrite multiple-choice rows, as data sets store them, into a prompt that lists the options and an answer."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from orchestrator.data.formats.row import MultipleChoice, Passage, Row
from orchestrator.data.rows.cells import as_structure, as_text, is_blank
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource

# This says how to read an answer that is a number: as an index from 0 or from 1, or as an option's own text.
Counting = Literal["from 0", "from 1", "text"]
INSTRUCTION = "Answer with the letter of the right option."

# Column names are compared in lower case, without spaces or punctuation.
_OPTION_LIST_COLUMNS = ("choices", "options", "endings", "answerchoices", "mc1targets")
_OPTION_COLUMN = re.compile(r"(?P<stem>option|choice|answer|ending|mcanswer|sol|op|)(?P<label>[a-j]|\d)")
_QUESTION_COLUMNS = (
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
_PASSAGE_COLUMNS = ("passage", "article", "florespassage", "context", "paragraph", "premise")
_ANSWER_COLUMNS = (
    *("answerkey", "answeridx", "answerindex", "correctanswernum", "answer", "completion", "output", "response"),
    *("label", "correct", "correctanswer", "correctoption", "gold", "target", "cop"),
)
_MAX_LABEL_CHARS = 3  # An answer of up to this length may be a label, like "B" or "(b)".
_ROWS_JUDGED = 2000  # This many of a file's rows decide how its numbered answers count.
# Columns like `option1` can only hold options, whereas columns like `a` or `answer1` may not.
_CERTAIN_STEMS = ("option", "choice", "ending", "mcanswer")
_WHOLE_NUMBER = re.compile(r"(\d+)(?:\.0*)?(?:[eE]\+?0+)?")  # pandas writes 2.0 in a column that has a gap.
_LABELLED = re.compile(r"\(?([A-Za-z])[.):]\s*(.*)", re.DOTALL)


class Question(NamedTuple):
    column: str  # This column holds the question's text.
    text: str
    options: tuple[str, ...]
    labels: tuple[str, ...]  # These are the data set's own labels for the options, if it has any.
    answer: str
    used_columns: tuple[str, ...]  # These columns supplied the options, the answer and the passage.
    counting: Counting  # This is preferred where the file's answers fit several ways of counting.
    is_certain: bool  # The names of the columns leave no doubt that the row is multiple choice.

    def right_option(self, counting: Counting) -> int | None:
        """Returns the index of the option that the answer names, or None if it names none or is empty."""
        answer, letters = self.answer.strip(), ascii_uppercase[: len(self.options)]
        if answer.isdecimal() and answer not in self.labels and counting != "text":
            index = int(answer[:9]) - (counting == "from 1")
            return index if 0 <= index < len(self.options) else None
        bare = answer.strip("().").upper()
        lookups = [(answer, self.labels), (bare, [*letters]), (answer, self.options)]
        lookups += [(answer, [f"{letter}. {option}" for letter, option in zip(letters, self.options, strict=True)])]
        return next((list(names).index(wanted) for wanted, names in lookups if wanted in names), None)


class _Columns(NamedTuple):
    """The names of the columns of a multiple-choice row."""

    question: str
    passage: str | None
    options: tuple[str, ...]  # This is one column that holds a list, or one column for each option.
    answers: tuple[str, ...]  # The column that is likeliest to hold the answer comes first.
    counting: Counting = "from 0"
    is_certain: bool = True


def has_options(names: Iterable[str], source: DataSource) -> bool:
    """Returns whether rows with these column names may be multiple choice."""
    return _find_columns(tuple(names), source.prompt, source.completion) is not None


def read_question(row: Row, source: DataSource) -> Question | None:
    """Returns the row's question, or None if the row is not multiple choice."""
    columns = None if source.text else _find_columns(tuple(row.fields), source.prompt, source.completion)
    if columns is None or not isinstance(text := row.fields[columns.question], str):
        return None
    labels, options, marked_letter = _options(row, columns.options)
    if not 2 <= len(options) <= len(ascii_uppercase):
        return None
    cell = next((row.fields[name] for name in columns.answers if not is_blank(row.fields[name])), marked_letter)
    if isinstance(cell, list | dict):
        return None
    # Another answer column is dropped if it only repeats this one. A worked answer stays, so the user can choose it.
    others = [name for name in columns.answers if row.fields[name] is cell or _is_short(row.fields[name], options)]
    used_columns, text = (*columns.options, *others), text.strip()
    if columns.passage and isinstance(passage := row.fields[columns.passage], str):
        used_columns, text = (*used_columns, columns.passage), f"{passage.strip()}\n\n{text}".lstrip()
    answer = _text(cell, row)
    if answer.strip() not in options and (number := _WHOLE_NUMBER.fullmatch(answer.strip())):
        answer = number[1]
    counting = "text" if isinstance(cell, str) and answer.strip() in options else columns.counting
    return Question(columns.question, text, options, labels, answer, used_columns, counting, columns.is_certain)


def detect_counting(rows: Iterable[Row], source: DataSource) -> Counting | None:
    """Returns the way of counting under which all numbered answers name an option.

    Returns None if the rows are not multiple choice, and raises InputError if no way fits.
    """
    questions = [(row, question) for row in rows if (question := read_question(row, source))]
    if not questions:
        return None
    answered = [question for _, question in questions if question.answer.strip()]
    numbered = [question for question in answered if question.answer.strip().isdecimal()]
    usual = Counter(question.counting for question in numbered if question.counting != "text").most_common(1)
    ways: list[Counting] = [usual[0][0] if usual else "text", "from 0", "from 1", "text"]
    # Columns like `a` and `b` may hold anything, so at least half of the answers must name an option.
    if not questions[0][1].is_certain:
        is_bare = any(len(name.strip()) == 1 for name in questions[0][1].used_columns)
        if (is_bare and numbered) or 2 * max(_count_fitting(answered, way) for way in ways) < len(answered):
            return None
    if way := next((way for way in ways if _count_fitting(numbered, way) == len(numbered)), None):
        return way
    raise InputError(
        f"{questions[0][0].where}: the answers from here on are numbers that fit their options "
        "neither from 0 nor from 1. Give them as letters. "
        f"If the column {questions[0][1].used_columns[0]} holds no options, rename it."
    )


def as_prompt(row: Row, question: Question, source: DataSource, counting: Counting) -> Row:
    """Returns the row with its options listed in the prompt. An answer that is a number or a label becomes a letter."""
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
    fields = {name: cell for name, cell in row.fields.items() if name not in (*question.used_columns, question.column)}
    given = {source.completion or ("completion" if "answer" in fields else "answer"): answer}
    choice = MultipleChoice(question.options, right)
    return row._replace(fields=fields | {source.prompt or "question": text} | given, choice=choice)


def rewrite_multiple_choice(items: Iterable[Row | Passage], source: DataSource) -> Iterator[Row | Passage]:
    """Yields a file's rows, with the multiple-choice ones rewritten. The first rows decide how numbers count."""
    items = iter(items)
    for item in items:
        if isinstance(item, Row) and has_options(item.fields, source):
            break
        yield item
    else:
        return
    first = [item, *islice(items, min(source.max_rows or _ROWS_JUDGED, _ROWS_JUDGED) - 1)]
    counting = detect_counting((item for item in first if isinstance(item, Row)), source)
    for item in chain(first, items):
        question = read_question(item, source) if counting and isinstance(item, Row) else None
        yield as_prompt(item, question, source, counting) if isinstance(item, Row) and question and counting else item


def _is_short(cell: Any, options: Sequence[str]) -> bool:
    """Returns whether a cell is blank, a label or an option's text, as opposed to a worked answer."""
    return is_blank(cell) or len(str(cell).strip()) <= _MAX_LABEL_CHARS or str(cell).strip() in options


def _count_fitting(questions: Sequence[Question], counting: Counting) -> int:
    """Returns how many of the answers name an option under this way of counting."""
    return sum(question.right_option(counting) is not None for question in questions)


@lru_cache(maxsize=128)
def _find_columns(names: tuple[str, ...], prompt: str | None, completion: str | None) -> _Columns | None:
    by_key = {re.sub(r"[\W_]+", "", name).casefold(): name for name in names}

    def present(keys: Iterable[str]) -> list[str]:
        return [by_key[key] for key in keys if key in by_key]

    questions = [prompt] if prompt else present(_QUESTION_COLUMNS)
    answers = [completion] if completion else present(_ANSWER_COLUMNS)
    if "answerto" in by_key:  # `orch generate` has put the whole prompt there, with the options listed.
        return None
    if not questions or not {*questions[:1], *answers} <= set(names):
        return None
    columns = _Columns(
        questions[0],
        next(iter(present(_PASSAGE_COLUMNS)), None),
        tuple(present(_OPTION_LIST_COLUMNS)[:1]),
        tuple(answers),
    )
    if columns.options:
        return columns
    matches = sorted((match["stem"], match["label"], key) for key in by_key if (match := _OPTION_COLUMN.fullmatch(key)))
    stem, first, _ = matches[-1] if matches else ("", "", "")
    option_columns = [(label, by_key[key]) for key_stem, label, key in matches if key_stem == stem]
    if len(option_columns) < 2 or option_columns[0][0] not in "a01" or (first.isdecimal() and not stem):
        return None
    # PIQA's `sol1` and MedMCQA's `opa` count from 0. Winogrande, Belebele and SIQA count from 1.
    from_1 = stem != "sol" and (option_columns[0][0] == "1" or stem == "answer")
    return columns._replace(
        options=tuple(name for _, name in option_columns),
        counting="from 1" if from_1 else "from 0",
        is_certain=stem in _CERTAIN_STEMS,
    )


def _options(row: Row, columns: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...], Any]:
    """Returns the options' labels, their texts, and the right option's letter if the options' cell marks it."""
    cell: Any = [row.fields[name] for name in columns]
    # Only trailing blanks go, so that an empty option before others keeps its letter.
    while cell and is_blank(cell[-1]):
        cell.pop()
    if len(columns) == 1:
        cell = row.fields[columns[0]]
        with suppress(InputError):
            cell = as_structure(cell, row.where, columns[0])
    labels, marks = list[Any](), list[Any]()
    if isinstance(cell, dict) and isinstance(texts := cell.get("text") or cell.get("choices"), list):
        labels, marks, cell = cell.get("label") or [], cell.get("labels") or [], texts
    elif isinstance(cell, dict) and all(len(str(key)) == 1 for key in cell):
        filled = {key: option for key, option in cell.items() if not is_blank(option)}
        labels, cell = list(filled), list(filled.values())
    elif isinstance(cell, list) and cell and all(isinstance(option, dict) and "text" in option for option in cell):
        labels, cell = [option["label"] for option in cell if "label" in option], [option["text"] for option in cell]
    if not isinstance(cell, list) or any(isinstance(option, list | dict) for option in cell):
        return (), (), None
    options = [_text(option, row).strip() for option in cell]
    lettered = [match for option in options if (match := _LABELLED.fullmatch(option))]
    if [match[1].upper() for match in lettered] == [*ascii_uppercase[: len(options)]]:
        options = [match[2] for match in lettered]
    marked_letter = None
    if marks.count(1) == 1 and len(marks) == len(options) <= len(ascii_uppercase):
        # TruthfulQA lists the right option first, which a model could learn. Sorting hides that.
        right, options = options[marks.index(1)], sorted(options)
        marked_letter = ascii_uppercase[options.index(right)]
    return tuple(_text(label, row) for label in labels), tuple(options), marked_letter


def _text(cell: Any, row: Row) -> str:
    return as_text(cell, row.where, "an option or an answer")
