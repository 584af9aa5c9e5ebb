"""One row as it will be trained, without preparing the others."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.data.formats import Passage, Row
from orchestrator.data.pair_examples import encoder_for
from orchestrator.data.preparation import Inputs
from orchestrator.data.sources import file_names
from orchestrator.data.stream import counted, rows_of
from orchestrator.data.summary import Runs, decoded
from orchestrator.data.tally import files_called, short_name
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import some
from orchestrator.recipe.schema import DataSource, Recipe

_PLACE = re.compile(r"(?:(?P<file>.+?)(?::|, row ))?(?P<number>[0-9]{1,15})")


class RowView(NamedTuple):
    where: str
    examples: list[Runs]
    notes: list[str]


def view_row(recipe: Recipe, place: str) -> RowView:
    """`place` is a row's number, from 1 through all the sources, or a file and line as warnings give them."""
    asked = _PLACE.fullmatch(place.strip())
    if not asked or not int(asked["number"]):
        raise InputError(f"--row takes a number from 1, or a place like train.jsonl:17, not {place!r:.80}.")
    inputs, wanted = Inputs.of(recipe), int(asked["number"])
    row, source = _at_line(inputs, asked["file"], wanted) if asked["file"] else _numbered(inputs, wanted)
    seq_len = inputs.data.seq_len or inputs.settled().data.seq_len
    assert seq_len
    chunk = encoder_for(inputs.tokenizer, seq_len, inputs.objective).rows([row], source)
    notes = chunk.tally.notes(file_names(inputs.feeds))
    return RowView(row.where, [decoded(words, inputs.tokenizer) for words in chunk.examples()], notes)


def _numbered(inputs: Inputs, wanted: int) -> tuple[Row, DataSource]:
    rows = 0
    for feed in inputs.feeds:
        before, most = rows, feed.source.max_rows
        for file in feed.train:
            if rows - before == most:
                break
            left = most and most - (rows - before)
            for item, lines in counted(rows_of(file, feed.source, lambda text: None, few=True), left):
                if (rows := rows + lines) >= wanted:
                    return _as_row(item, feed.source)
    raise InputError(f"There is no row {wanted:,}: the data has {rows:,}.")


def _at_line(inputs: Inputs, name: str, line: int) -> tuple[Row, DataSource]:
    """The row that starts there, or else the last one before, since a row may take several lines."""
    found = None
    for item, source in _of_file(inputs, name):
        start = _PLACE.fullmatch(item.where)
        if start and f"/{start['file']}".replace("\\", "/").endswith(f"/{name}"):
            if int(start["number"]) > line:
                break
            found = item, source
            if int(start["number"]) == line:
                break
    else:
        if not (found and isinstance(found[0], Passage)):
            found = None
    if not found:
        raise InputError(f"The recipe's data has no row that starts at {name}:{line}.")
    return _as_row(*found)


def _of_file(inputs: Inputs, name: str) -> Iterator[tuple[Row | Passage, DataSource]]:
    names = file_names(inputs.feeds)
    if len(meant := files_called(name.partition(", sheet ")[0], names)) > 1:
        choices = some([short_name(each, names) for each in meant])
        raise InputError(f"--row: several files are called {name}. Name one of: {choices}.")
    for feed in inputs.feeds:
        for files, source in ((feed.train, feed.source), (feed.held_out, feed.held_out_source)):
            for file in (file for file in files if file.name in meant):
                yield from ((item, source) for item in rows_of(file, source, lambda text: None, few=True))


def _as_row(item: Row | Passage, source: DataSource) -> tuple[Row, DataSource]:
    """Of a text file, the passage around the line is shown as if it stood alone."""
    return (item, source) if isinstance(item, Row) else (Row(item.where, {"text": item.text}), DataSource(path="-"))
