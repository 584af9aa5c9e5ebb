"""Reads the rows that `orch generate` answers, and writes each back with its answer in a form that can be trained."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from orchestrator.data.chat.dialect import Spelling
from orchestrator.data.formats import read_rows
from orchestrator.data.formats.plain import lines_as_rows
from orchestrator.data.formats.row import Row
from orchestrator.data.images.fetching import find
from orchestrator.data.images.loading import naming
from orchestrator.data.rows.images import ImageRef
from orchestrator.data.rows.multiple_choice import has_options, rewrite_multiple_choice
from orchestrator.data.rows.parse import Skipped, parse_row
from orchestrator.data.rows.prompts import STAND_IN, parse_prompt, prompt_shape
from orchestrator.data.rows.shapes import ANSWER_TO, FINISH_REASON, columns_for, could_be_header, shape_of
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.sources import find_files
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource
from orchestrator.text.json_line import as_json_line

_AS_MESSAGES = Spelling(reasoning_key="reasoning_content", call_reasoning_key="reasoning_content")
_AS_TRAINED = DataSource(path="-", split="all")


class AskedSource(DataSource):
    """The file of `orch generate`, whose settings are flags."""

    options: ClassVar[str] = "--{}"


class AskedRow(NamedTuple):
    """A row as it will be written, but without its answer, and the conversation that is to be answered."""

    where: str
    fields: dict[str, Any]
    conversation: Conversation | None
    problem: str = ""  # This says why the row has no conversation.


def asked_rows(source: DataSource, note: Callable[[str], None], out: Path = Path()) -> Iterator[AskedRow]:
    """Yields every row of the source, as it is to be written to `out`. Each line of a text file is a row."""
    for file in find_files(source, note):
        with file.open(False) as opened:
            items = read_rows(opened, file.name, partial(_could_be_header, source), note)
            as_given, as_read = tee(lines_as_rows(items, file.name, "prompt"))
            for given, row in zip(as_given, rewrite_multiple_choice(as_read, source), strict=True):
                assert isinstance(row, Row)
                fields = _with_room_for_an_answer(given.fields)
                try:
                    conversation = _conversation(row, source)
                except Skipped as reason:
                    yield AskedRow(given.where, fields, None, str(reason))
                else:
                    turns = [_as_seen_from(out, turn, given.where) for turn in conversation.turns]
                    fields = _with_its_prompt(given._replace(fields=fields), source, turns, turns != conversation.turns)
                    yield AskedRow(given.where, fields, conversation)


def with_answer(
    fields: dict[str, Any], answer: str | None, reasoning: str = "", *, cut_off: bool = False
) -> dict[str, Any]:
    optional = {"reasoning": reasoning, FINISH_REASON: "length" * cut_off}
    return fields | {"answer": answer} | {name: value for name, value in optional.items() if value}


def _could_be_header(source: DataSource, names: Iterable[str]) -> bool:
    """Returns whether a table with these columns could be trained once it has answers."""
    names = tuple(names)
    # A text file's first line is a prompt, even if it is a word like "question".
    return could_be_header(source, names) or (len(names) > 1 and could_be_header(source, (*names, "answer")))


def _conversation(row: Row, source: DataSource) -> Conversation:
    source = source.model_copy(update={"split": "all"})
    return parse_prompt(row, source, prompt_shape(row, source, "--prompt"), lambda remark: None).conversation


def _with_room_for_an_answer(fields: dict[str, Any]) -> dict[str, Any]:
    """Renames the row's own columns that have the names of those that are added."""
    renamed = {}
    for name, cell in fields.items():
        if name in ("answer", ANSWER_TO, FINISH_REASON) or columns_for("reasoning", [name]):
            while (name := f"original_{name}") in fields:
                pass
        renamed[name] = cell
    return renamed


def _as_seen_from(out: Path, turn: Turn, where: str) -> Turn:
    """Returns the turn with the full path of each image whose own path would lead elsewhere from `out`."""

    def moved(image: ImageRef) -> ImageRef:
        with naming(image, where):
            place = find(image)[1]
        is_found = not place or place == os.path.abspath(out.parent / str(image.value))
        return image if is_found else image._replace(value=place)

    return turn._replace(images=tuple(map(moved, turn.images)))


def _with_its_prompt(row: Row, source: DataSource, turns: list[Turn], has_moved_images: bool) -> dict[str, Any]:
    """Adds the prompt in a column of its own, unless training would find it among the row's columns."""
    fields = row.fields
    answered = Row(row.where, json.loads(as_json_line(with_answer(fields, STAND_IN))), file=row.file)
    as_trained = _AS_TRAINED.model_copy(update={"images": source.images})
    with suppress(InputError, Skipped):
        trained = parse_row(answered, shape_of(answered, as_trained), lambda remark: None)
        is_same = (
            isinstance(trained, Conversation)
            and _texts(trained.turns[:-1]) == _texts(turns)
            and trained.turns[-1].text == STAND_IN
        )
        if is_same and not (has_moved_images or has_options(answered.fields, _AS_TRAINED)):
            return fields
    is_one_question = len(turns) == 1 and turns[0].role == "user" and not turns[0].images
    return fields | {ANSWER_TO: turns[0].text if is_one_question else list(map(_as_message, turns))}


def _texts(turns: Iterable[Turn]) -> list[Turn]:
    """Returns the turns without their images, whose bytes become base64 when they are written."""
    return [turn._replace(images=()) for turn in turns]


def _as_message(turn: Turn) -> dict[str, Any]:
    message, images = _AS_MESSAGES.message(turn), iter(turn.images)
    for part in message["content"] if turn.images else ():
        part |= {"image": next(images).value} if part["type"] == "image" else {}
    return message
