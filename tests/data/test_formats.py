"""Tests that a file, however it was saved, gives the clean file's fingerprint or an error with its line and cause."""

import csv
import gzip
import io
import json
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.data.formats import read_rows
from orchestrator.data.formats.row import MAX_DEPTH
from orchestrator.messages.errors import InputError
from orchestrator.text import decoding
from orchestrator.text.table import MAX_ROW_CHARS
from tests.data.workspace import ROWS, jsonl, turns


def table(header=("prompt", "completion"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows=ROWS):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream, row_group_size=2)
    return stream.getvalue()


LINES, TABLE = jsonl(ROWS), table()
SAME_ROWS = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-bom.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "no-last-newline.jsonl": LINES.rstrip(),
    "joined.jsonl": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "fenced.jsonl": f"```json\n{LINES}```\n",
    "decomposed.jsonl": unicodedata.normalize("NFD", LINES),
    "escaped.ndjson": "".join(json.dumps(row) + "\n" for row in ROWS),
    "number.jsonl": LINES.replace('"4"', "4"),
    "other-keys.jsonl": jsonl({"id": 1, "Answer ": row["completion"], "QUESTION": row["prompt"]} for row in ROWS),
    "pretty.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "lines.txt": LINES,
    "no-extension": LINES,
    "array.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "about": {"by": "}"}, "data": ROWS, "count": 3}),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed-but-not-named-so.jsonl": gzip.compress(LINES.encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(jsonl([row]).encode()) for row in ROWS),
    "rows.parquet": parquet(),
    "plain.csv": TABLE,
    "UPPER.CSV": table(("Prompt", "COMPLETION")),
    "excel.csv": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": TABLE.replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "title.csv": 'Training set, "final\n,\n\n' + TABLE,
    "title-is-a-column-name.csv": "Text\n" + TABLE,
    "empty-rows.csv": TABLE + ",\n\n,\n",
    "header-twice.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
    "index-column.csv": table(("", "prompt", "completion"), [{"": n} | row for n, row in enumerate(ROWS)]),
    "padded.csv": TABLE.replace("prompt,", "prompt, ").replace('",', '", ').replace("?,", "? , "),
    "stray-spaces.csv": TABLE.replace("What is 2 + 2?", " What is 2 + 2? "),
    "table.csv.gz": gzip.compress(TABLE.encode()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_give_the_same_data(workspace, name):
    assert workspace.prepare(SAME_ROWS[name], name).info == workspace.prepare(ROWS).info


def test_the_clean_file_is_read_rightly_and_one_letter_changes_the_fingerprint(workspace):
    prepared = workspace.prepare(ROWS)
    assert workspace.texts(prepared) == sorted(
        f"User: {r['prompt']}\nAssistant:[[ {r['completion']}</s>]]" for r in ROWS
    )
    assert workspace.prepare(LINES.replace("tea", "tee")).info.fingerprint != prepared.info.fingerprint


def test_lines_left_out_of_a_table_are_named(workspace):
    assert "left out above it: 'My data'" in workspace.prepare("My data\n" + TABLE, "t.csv").notes[0]
    assert "1 more copies of the header" in workspace.prepare(SAME_ROWS["header-twice.csv"], "t.csv").notes[0]


def test_parquet_gives_a_tool_call_no_arguments_of_another(workspace):
    calls = [{"name": "f", "arguments": {key: 1}} for key in "ab"]
    rows = [{"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    assert workspace.prepare(parquet(rows), "a.parquet").info == workspace.prepare(rows).info


def test_prose_is_not_taken_for_a_table(workspace):
    assert workspace.texts(workspace.prepare("Content, happy\nand free, he was", "a.txt")) == [
        "C[[ontent, happy\nand free, he was</s>]]"
    ]


def test_tables_without_quoting_keep_their_quotes_and_commas(workspace):
    tabs = workspace.prepare('prompt\tcompletion\n"Hi" she said\tok\n', "t.tsv")
    assert workspace.texts(tabs) == ['User: "Hi" she said\nAssistant:[[ ok</s>]]']
    assert workspace.texts(workspace.prepare("text\nOne, two; three\n", "t.csv")) == ["O[[ne, two; three</s>]]"]


def test_a_row_of_an_unknown_table_is_not_taken_for_its_header(workspace):
    with pytest.raises(InputError, match="columns are: title, kind"):
        workspace.prepare("title,kind\nA poem,text\nA song,sound\n", "t.csv")


GOOD = '{"prompt": "a", "completion": "b"}\n'
REFUSED = {
    "cut.jsonl": (GOOD + '{"prompt": "a", "completion": "b"\n' + GOOD, r":2: not valid JSON.*cut short"),
    "cut-at-end.jsonl": (GOOD + '{"prompt": "a", "comp', r":2: not valid JSON.*cut short"),
    "python.jsonl": (GOOD * 2 + "{'prompt': 'a'}\n", r":3: .*double quotes"),
    "comment.jsonl": ("# rows\n" + GOOD, r":1: .*no comments"),
    "break.jsonl": (GOOD + '{"prompt": "a\nb", "completion": "c"}', r":2: .*line break"),
    "twice.jsonl": (GOOD + '{"prompt": "a", "prompt": "b", "completion": "c"}', r":2: .*'prompt' appears twice"),
    "number.jsonl": (GOOD + "7\n", r":2: a row must be a JSON object"),
    "typo.jsonl": (GOOD + '{"prompt": "a", "compleiton": "b"}', r":2: cannot find an answer.*compleiton"),
    "half.jsonl": (GOOD + '{"prompt": "a", "completion": "\\ud83d"}', r":2: \\ud83d is half of a character"),
    "list.jsonl": ('{"prompt": "a", "completion": ["b"]}', r":1: completion must be text"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", r":1: .*nested more than 64"),
    "very-deep.json": ("[" * 100_000, r":1: .*nested more than 64"),
    "open.json": ("[\n" + GOOD, r":3: .*closing '\]'"),
    "two-lists.json": (json.dumps({"train": ROWS, "test": ROWS}), r":1: 'test' is a second list"),
    "latin1.csv": (b"prompt,completion\na,b\ncaf\xe9,c\n", r":3: this line is not UTF-8"),
    "comma.csv": ('prompt,completion\n"a\na",b\nOne, two,c\n', r":4: this row has 3 cells"),
    "quote.csv": ('prompt,completion\na,b\n"c,d\ne,f\n', r":3: a quoted cell"),
    "short.csv": ("prompt,completion\na,b\nc\n", r":3: cannot find an answer"),
    "doubled.csv": ("prompt,completion,completion\na,b,c\n", r":2: several columns could be the completion"),
    "workbook.csv": (b"PK\x03\x04....", r": this is a zip archive or an Excel workbook"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", r": this is a Git LFS pointer"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], r": the compressed file is damaged"),
    "cut.jsonl.zst": (zstandard.compress(LINES.encode())[:-12], r": the compressed file is damaged"),
    "cut.parquet": (parquet()[:-20], r": cannot read this as Parquet"),
    "binary.txt": (b"Some text first\n\0", r":2: .*zero byte"),
    "empty.jsonl": ("", r": there is nothing to train on"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_by_line_and_cause(workspace, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=name + message):
        workspace.prepare(content, name)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", GOOD + '{"text": "'), ("a.csv", 'text\n"')])
def test_an_endless_row_is_refused(workspace, name, start):
    with pytest.raises(InputError, match=":2: this row has over 16,000,000 characters"):
        workspace.prepare(start + "x" * (MAX_ROW_CHARS + 10), name)


PLAY = "First line.\n\n  Indented caf\u00e9.\nLast line."


@pytest.mark.parametrize(
    "content",
    [PLAY + "\n", f"\n \n{PLAY}\n\n", PLAY.replace("\n", "\r\n").encode("utf-16"), unicodedata.normalize("NFD", PLAY)],
)
def test_a_text_file_is_one_document(workspace, content):
    prepared = workspace.prepare(content, "play.txt")
    assert (workspace.texts(prepared), prepared.info.rows) == ([f"F[[{PLAY[1:]}</s>]]"], 3)
    assert prepared.info.fingerprint == workspace.prepare([{"text": PLAY}]).info.fingerprint


CELLS = st.text(st.sampled_from('ab ,;"\\\n\t{}[]\u00e9\u2028'), min_size=1, max_size=12).filter(str.strip)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.builds(lambda a, b: {"prompt": a, "completion": b}, CELLS, CELLS), min_size=1), st.integers(24, 70))
def test_rows_survive_any_place_where_a_block_ends(workspace, monkeypatch, rows, block_bytes):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    for name, content in (
        ("a.jsonl", jsonl(rows)),
        ("a.json", json.dumps(rows, indent=1)),
        ("a.csv", table(rows=rows)),
    ):
        read = read_rows(workspace.write(content, name), name, lambda names: "prompt" in names, print)
        assert [row.fields for row in read] == rows
