"""Show one row as it will be trained, for `orch data --row`, without preparing the others."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.data.formats.row import Passage, Row
from orchestrator.data.preparation import Inputs
from orchestrator.data.prepared.summary import TextSpans, decode_example
from orchestrator.data.sources import file_names
from orchestrator.data.tally import files_called, short_name
from orchestrator.data.tokenizing.objective_encoders import encoder_for
from orchestrator.data.tokenizing.stream import rows_of, with_row_counts
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import list_some
from orchestrator.recipe.schema import DataSource, Recipe

_PLACE = re.compile(r"(?:(?P<file>.+?)(?::|, row ))?(?P<number>[0-9]{1,15})")


class RowView(NamedTuple):
    where: str
    examples: list[TextSpans]
    notes: list[str]


def view_row(recipe: Recipe, place: str) -> RowView:
    """`place` is a row's number, counted from 1 through all the sources, or a file and line as warnings give them."""
    match = _PLACE.fullmatch(place.strip())
    if not match or not int(match["number"]):
        raise InputError(f"--row takes a number from 1, or a place like train.jsonl:17, not {place!r:.80}.")
    inputs, number = Inputs.of(recipe), int(match["number"])
    row, source = _row_at_line(inputs, match["file"], number) if match["file"] else _row_by_number(inputs, number)
    seq_len = inputs.data.seq_len or inputs.with_derived_settings().data.seq_len
    assert seq_len
    chunk = encoder_for(inputs.tokenizer, seq_len, inputs.objective).rows([row], source)
    notes = chunk.tally.notes(file_names(inputs.feeds))
    examples = [decode_example(example, inputs.tokenizer, images) for example, images in chunk.with_images()]
    return RowView(row.where, examples, notes)


def _row_by_number(inputs: Inputs, number: int) -> tuple[Row, DataSource]:
    """Returns the training row with this number, and its source."""
    rows = 0
    for feed in inputs.feeds:
        rows_before, max_rows = rows, feed.source.max_rows
        for file in feed.train:
            if rows - rows_before == max_rows:
                break
            rows_left = max_rows and max_rows - (rows - rows_before)
            for item, lines in with_row_counts(rows_of(file, feed.source, lambda text: None, few=True), rows_left):
                if (rows := rows + lines) >= number:
                    return _as_row(item, feed.source)
    raise InputError(f"There is no row {number:,}: the data has {rows:,}.")


def _row_at_line(inputs: Inputs, name: str, line: int) -> tuple[Row, DataSource]:
    """Returns the row that starts at this line, or else the last row before it, since a row may take several lines."""
    nearest = None
    for item, source in _rows_of_file(inputs, name):
        start = _PLACE.fullmatch(item.where)
        if start and f"/{start['file']}".replace("\\", "/").endswith(f"/{name}"):
            if int(start["number"]) > line:
                break
            nearest = item, source
            if int(start["number"]) == line:
                break
    else:
        if not (nearest and isinstance(nearest[0], Passage)):
            nearest = None
    if not nearest:
        raise InputError(f"The recipe's data has no row that starts at {name}:{line}.")
    return _as_row(*nearest)


def _rows_of_file(inputs: Inputs, name: str) -> Iterator[tuple[Row | Passage, DataSource]]:
    names = file_names(inputs.feeds)
    if len(matching := files_called(name.partition(", sheet ")[0], names)) > 1:
        choices = list_some([short_name(match, names) for match in matching])
        raise InputError(f"--row: several files are called {name}. Name one of: {choices}.")
    for feed in inputs.feeds:
        for files, source in ((feed.train, feed.source), (feed.held_out, feed.held_out_source)):
            for file in (file for file in files if file.name in matching):
                yield from ((item, source) for item in rows_of(file, source, lambda text: None, few=True))


def _as_row(item: Row | Passage, source: DataSource) -> tuple[Row, DataSource]:
    """Returns the item as a row. In a text file, the passage around the line is shown as if it stood alone."""
    return (item, source) if isinstance(item, Row) else (Row(item.where, {"text": item.text}), DataSource(path="-"))
