"""Parse a row as a prompt that the model is to answer, whether or not the row has an answer of its own."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from orchestrator.data.formats.row import Row
from orchestrator.data.rows.cells import is_blank
from orchestrator.data.rows.images import ImageSettings, image_columns
from orchestrator.data.rows.parse import Skipped, answer_turns, parse_row
from orchestrator.data.rows.shapes import ANSWER_TO, FINISH_REASON, RowShape, columns_for, shape_of
from orchestrator.data.rows.turns import Conversation
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource

STAND_IN = "<generated answer>"  # This is both the name and the text of a column that stands in for the answer.
# These parts of a row describe an answer that it has already, and so say nothing about a new one.
_PARTS_OF_AN_ANSWER = ("label", "weight", "reasoning")


class ParsedPrompt(NamedTuple):
    conversation: Conversation  # It ends where the answer begins, and none of it is trained.
    last_answer: str  # This is the answer that the row's own conversation ends with, or "".


def prompt_shape(row: Row, source: DataSource, option: str = "data.prompt") -> RowShape:
    """Returns the shape of the row's prompt. An error tells the user to name the column with `option`."""
    fields = (asked := _with_stand_in(row, source)).fields
    present = {part: columns_for(part, fields) for part in ("messages", "prompt", "text")}
    filled = {part: [name for name in names if not is_blank(fields[name])] for part, names in present.items()}
    named = source.prompt or source.text or (ANSWER_TO if not is_blank(fields.get(ANSWER_TO)) else None)
    if not (named or any(present.values())):
        columns = ", ".join(name.strip() for name in row.fields)
        raise InputError(f"{row.where}: cannot find a prompt among the columns {columns:.400}. Name one with {option}.")
    # With no column named, the prompt's is found as in training, together with Alpaca's `input`.
    known = filled if any(filled.values()) else present
    named = named or next(iter(known["messages"] or ([] if known["prompt"] else known["text"])), None)
    try:
        return shape_of(asked, source.model_copy(update={"prompt": named, "completion": STAND_IN}))
    except InputError as error:
        raise InputError(str(error).partition(" Name the columns with")[0] + f" Name one with {option}.") from None


def parse_prompt(row: Row, source: DataSource, shape: RowShape, remark: Remark) -> ParsedPrompt:
    """Returns the row's conversation up to where its last answer begins. Raises Skipped if that is empty."""
    if row.fields.get(shape.columns["prompt"]) == []:
        raise Skipped("the prompt is empty")
    remarks: list[str] = []
    conversation = parse_row(_with_stand_in(row, source), shape, remarks.append)
    assert isinstance(conversation, Conversation)
    turns, answers = conversation.turns[:-1], []
    while turns and turns[-1].role == "assistant":
        answers.append(turns.pop().text)
    if answers and (column := shape.columns["prompt"]) in columns_for("prompt", row.fields):
        raise InputError(
            f"{row.where}: {column} ends with an assistant's turn, and an answer cannot be begun for the model. "
            "Remove that turn. If it is a whole answer, call the column messages."
        )
    if not any(turn.text.strip() for turn in turns if turn.role != "system"):
        raise Skipped("the prompt is empty")
    for clause in remarks:
        remark(clause)
    untrained = [turn._replace(trained=False) for turn in turns]
    return ParsedPrompt(Conversation(untrained, conversation.tools, conversation.settings), next(iter(answers), ""))


def reference_column(row: Row, source: DataSource) -> str | None:
    """Returns the right answer's column, or None if several disagree. A final answer beats a worked solution."""
    if source.completion:
        return source.completion
    for part in ("reference", "completion"):
        if filled := [name for name in columns_for(part, row.fields) if not is_blank(row.fields[name])]:
            return filled[0] if len({str(row.fields[name]) for name in filled}) == 1 else None
    return None


def reference_in(row: Row, source: DataSource) -> str:
    """Returns the text of the row's `reference_column`, or "" if it has none or that holds no text."""
    if column := reference_column(row, source):
        shape = shape_of(row, source.model_copy(update={"prompt": column}), completion=column)
        with suppress(InputError):  # A list of tests, say, is for a reward function.
            return "".join(turn.text for turn in answer_turns(row, shape, lambda remark: None)[-1:])
    return ""


def shown_shape(shape: RowShape, reference: str | None, *, keeps_columns: bool) -> RowShape:
    """Returns a prompt's shape as the user is shown it."""
    answer = "the model's answers" + (f", beside {reference}" if reference else "")
    unused = () if keeps_columns else tuple(name for name in shape.unused if name != reference)
    return _cached_shape(tuple((shape.columns | {"completion": answer}).items()), unused)


@lru_cache(maxsize=1024)
def _cached_shape(columns: tuple[tuple[str, str], ...], unused: tuple[str, ...]) -> RowShape:
    """Returns the same object for equal arguments, since the encoder compares shapes by identity."""
    return RowShape(dict(columns), unused, ())


def _with_stand_in(row: Row, source: DataSource) -> Row:
    set_aside = {name for part in _PARTS_OF_AN_ANSWER for name in columns_for(part, row.fields)} - {source.prompt}
    fields = {name: cell for name, cell in row.fields.items() if name not in (*set_aside, FINISH_REASON)}
    has_text = any(columns_for(part, fields) for part in ("messages", "prompt", "text")) or ANSWER_TO in fields
    if not (has_text or source.prompt or source.text) and image_columns(row, list(fields), ImageSettings.of(source)):
        fields["prompt"] = ""  # The images alone are the question.
    return row._replace(fields=fields | {STAND_IN: STAND_IN})
