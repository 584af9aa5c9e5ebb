"""A row of preference data as its two sides, the chosen one first."""

from dataclasses import replace
from functools import lru_cache

from orchestrator.data.formats import Row
from orchestrator.data.rows.meaning import Skipped, answer_in, interpret
from orchestrator.data.rows.shapes import RowShape
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

SAME = "the chosen and the rejected answer are the same"


def as_one(chosen: RowShape, rejected: RowShape) -> RowShape:
    """What the two sides use between them, to show the user."""
    answers = f"{chosen.columns.get('completion') or 'its last answer'} over {rejected.columns['completion']}"
    unused = tuple(name for name in chosen.unused if name in rejected.unused)
    columns = tuple((rejected.columns | {"completion": answers}).items())
    return _shown(columns, unused, tuple(name for name in chosen.ignored if name in unused))


@lru_cache(maxsize=1024)
def _shown(columns: tuple[tuple[str, str], ...], unused: tuple[str, ...], ignored: tuple[str, ...]) -> RowShape:
    return RowShape(dict(columns), unused, ignored)


def interpret_pair(row: Row, chosen: RowShape, rejected: RowShape, remark: Remark) -> list[Conversation] | list[str]:
    """Conversations in which only what differs is trained, or else two texts that begin with their prompt."""
    if chosen.columns.keys().isdisjoint(("completion", "messages")):
        raise InputError(f"{row.where}: this row has no chosen answer. Name its column with data.completion.")
    if rejected.columns.keys().isdisjoint(("prompt", "history", "system")):
        answers = [answer_in(row, shape, remark) for shape in (chosen, rejected)]
        if all(isinstance(row.fields.get(s.columns["completion"]), str) for s in (chosen, rejected)) and all(
            len(turns) == 1 and turns[0].trained for turns in answers
        ):
            return [turns[0].text for turns in answers]
    better = _conversation(row, chosen, remark)
    if "messages" in chosen.columns:
        worse = replace(better, turns=_answered_otherwise(better.turns, answer_in(row, rejected, remark)))
    else:
        worse = _conversation(row, rejected, remark)
    return _from_where_they_part(better, worse)


def _conversation(row: Row, shape: RowShape, remark: Remark) -> Conversation:
    meaning = interpret(row, shape, remark)
    assert isinstance(meaning, Conversation)
    return meaning


def _answered_otherwise(turns: list[Turn], answer: list[Turn]) -> list[Turn]:
    if any(turn.role == "user" for turn in answer):  # It is the whole conversation again.
        return [turn for turn in turns[:1] if turn.role == "system" != answer[0].role] + answer
    return turns[: max((at + 1 for at, turn in enumerate(turns) if turn.role != "assistant"), default=0)] + answer


def _from_where_they_part(*sides: Conversation) -> list[Conversation]:
    said = [[turn._replace(trained=False) for turn in side.turns] for side in sides]
    if said[0] == said[1]:
        raise Skipped(SAME)
    shared = next((at for at, both in enumerate(zip(*said, strict=False)) if both[0] != both[1]), min(map(len, said)))
    rests = [side.turns[shared:] for side in sides]
    if not all(any(turn.trained for turn in rest) for rest in rests):
        raise Skipped("one side of the pair has no answer")
    if any(rest[0].role != "assistant" for rest in rests):
        raise Skipped("the two sides of the pair have different prompts")
    return [replace(side, turns=said[0][:shared] + rest) for side, rest in zip(sides, rests, strict=True)]
