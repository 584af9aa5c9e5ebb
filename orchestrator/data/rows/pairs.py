"""Parse a row of preference data as its two sides: the chosen one, and then the rejected one."""

from dataclasses import replace
from functools import lru_cache

from orchestrator.data.formats.row import Row
from orchestrator.data.rows.cells import is_blank
from orchestrator.data.rows.images import with_images
from orchestrator.data.rows.parse import Skipped, answer_turns, parse_row
from orchestrator.data.rows.shapes import RowShape
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

SAME_ANSWERS = "the chosen and the rejected answer are the same"


def combined_shape(chosen: RowShape, rejected: RowShape) -> RowShape:
    """Returns one shape that describes the columns of both sides, to show the user."""
    answers = f"{chosen.columns.get('completion') or 'its last answer'} over {rejected.columns['completion']}"
    unused = tuple(name for name in chosen.unused if name in rejected.unused)
    columns = tuple((rejected.columns | {"completion": answers}).items())
    return _cached_shape(
        columns, unused, tuple(name for name in chosen.ignored if name in unused), chosen.image_columns
    )


@lru_cache(maxsize=1024)
def _cached_shape(
    columns: tuple[tuple[str, str], ...], unused: tuple[str, ...], ignored: tuple[str, ...], images: tuple[str, ...]
) -> RowShape:
    """Returns the same object for equal arguments, since the encoder compares shapes by identity."""
    return RowShape(dict(columns), unused, ignored, image_columns=images)


def parse_pair(row: Row, chosen: RowShape, rejected: RowShape, remark: Remark) -> list[Conversation] | list[str]:
    """Returns two conversations in which only the differing turns are trained.

    If the row has no prompt and two plain strings, it returns those, which begin with their shared prompt.
    """
    if chosen.columns.keys().isdisjoint(("completion", "messages")):
        raise InputError(f"{row.where}: this row has no chosen answer. Name its column with data.completion.")
    image_cells = {name: row.fields[name] for name in chosen.image_columns}
    if rejected.columns.keys().isdisjoint(("prompt", "history", "system")) and all(map(is_blank, image_cells.values())):
        answers = [answer_turns(row, shape, remark) for shape in (chosen, rejected)]
        if all(isinstance(row.fields.get(side.columns["completion"]), str) for side in (chosen, rejected)) and all(
            len(turns) == 1 and turns[0].trained for turns in answers
        ):
            return [turns[0].text for turns in answers]
    better = _conversation(row, chosen, remark)
    if "messages" in chosen.columns:
        answer = answer_turns(row, rejected, remark)
        if any(turn.role == "user" or turn.images for turn in answer):
            answer = with_images(answer, row, image_cells, chosen.image_settings, remark)
        worse = replace(better, turns=_with_other_answer(better.turns, answer))
    else:
        worse = _conversation(row, rejected, remark)
    return _train_only_differences(better, worse)


def _conversation(row: Row, shape: RowShape, remark: Remark) -> Conversation:
    content = parse_row(row, shape, remark)
    assert isinstance(content, Conversation)
    return content


def _with_other_answer(turns: list[Turn], answer: list[Turn]) -> list[Turn]:
    """Returns the conversation with `answer` in place of its last answer."""
    # The answer's column repeats the whole conversation.
    if any(turn.role == "user" for turn in answer):
        return [turn for turn in turns[:1] if turn.role == "system" != answer[0].role] + answer
    return turns[: max((index + 1 for index, turn in enumerate(turns) if turn.role != "assistant"), default=0)] + answer


def _train_only_differences(*sides: Conversation) -> list[Conversation]:
    """Marks the turns that both sides share as untrained. Raises Skipped unless the sides differ in an answer."""
    untrained = [[turn._replace(trained=False) for turn in side.turns] for side in sides]
    if untrained[0] == untrained[1]:
        raise Skipped(SAME_ANSWERS)
    shared_turns = next(
        (index for index, both in enumerate(zip(*untrained, strict=False)) if both[0] != both[1]),
        min(map(len, untrained)),
    )
    rests = [side.turns[shared_turns:] for side in sides]
    if not all(any(turn.trained for turn in rest) for rest in rests):
        raise Skipped("one side of the pair has no answer")
    if any(rest[0].role != "assistant" for rest in rests):
        raise Skipped("the two sides of the pair have different prompts")
    return [replace(side, turns=untrained[0][:shared_turns] + rest) for side, rest in zip(sides, rests, strict=True)]
