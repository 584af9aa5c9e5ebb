"""Tests that each shape of row is asked as training would read it, keeps its columns, and can then be trained."""

import datetime
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.rows.parse import Skipped, parse_row
from orchestrator.data.rows.shapes import shape_of
from orchestrator.data.sources import find_files
from orchestrator.data.tokenizing.stream import rows_of
from orchestrator.evaluation.rows import asked_rows, with_answer
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource
from orchestrator.text.json_line import as_json_line

USER, OLD = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "An old answer."}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": {"at": "sky"}}}]}
CHOICES = "Why?\n\nA. Rain\nB. Sun\n\nAnswer with the letter of the right option."


def ask(path, content=None, **source):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(asked_rows(DataSource(path=str(path), **source), lambda note: None))


def as_trained(path, fields):
    path.write_bytes(as_json_line(fields))
    source = DataSource(path=str(path))
    (row,) = rows_of(find_files(source, print)[0], source, print, few=False)
    return parse_row(row, shape_of(row, source), print)


@pytest.mark.parametrize(
    ("fields", "prompt", "texts", "is_plain"),
    [
        ({"prompt": "Why?", "id": 7}, None, ["Why?"], True),
        ({"Question ": "Why?", "system": "Be brief."}, None, ["Be brief.", "Why?"], True),
        ({"instruction": "Say why.", "input": "It rains."}, None, ["Say why.\n\nIt rains."], True),
        ({"instruction": "Say why.", "input": "It rains.", "output": "Old."}, None, ["Say why.\n\nIt rains."], False),
        ({"prompt": "Why?", "completion": "Old.", "label": False}, None, ["Why?"], False),
        ({"prompt": "Why?", "chosen": "Yes.", "rejected": "No."}, None, ["Why?"], True),
        ({"text": "Why?", "label": 0}, None, ["Why?"], False),
        ({"review": "Why?", "question": "Other."}, "review", ["Why?"], False),
        ({"messages": [USER]}, None, ["Why?"], False),
        ({"messages": [USER, OLD], "prompt": "Other."}, None, ["Why?"], False),
        (
            {"messages": [USER, CALL, {"role": "tool", "content": "Grey."}], "tools": [{"name": "look"}]},
            None,
            ["Why?", "", "Grey."],
            False,
        ),
        ({"conversations": [{"from": "human", "value": "Why?"}]}, None, ["Why?"], False),
        ({"question": "Why?", "choices": ["Rain", "Sun"], "label": 1}, None, [CHOICES], False),
    ],
)
def test_a_row_keeps_its_columns_and_trains_its_new_answer_after_its_prompt(tmp_path, fields, prompt, texts, is_plain):
    (row,) = ask(tmp_path / "in.jsonl", json.dumps(fields), prompt=prompt)
    assert [turn.text for turn in row.conversation.turns] == texts
    answered = with_answer(row.fields, "New.", "Hmm.")
    assert list(answered.items())[: len(fields)] == list(fields.items())
    assert (answered.keys() - fields.keys() == {"answer", "reasoning"}) == is_plain
    *context, last = (trained := as_trained(tmp_path / "out.jsonl", answered)).turns
    assert (context, trained.tools) == (row.conversation.turns, row.conversation.tools)
    assert (last.text, last.reasoning, last.trained) == ("New.", "Hmm.", True)


def test_columns_with_the_names_of_the_new_ones_are_kept_under_other_names_and_not_trained(tmp_path):
    fields = {"question": "Why?", "answer": "Old.", "original_answer": "Older.", "thinking": "An old thought."}
    (row,) = ask(tmp_path / "in.jsonl", json.dumps(fields))
    answered = with_answer(row.fields, "New.")
    assert sorted(answered.values()) == sorted([*fields.values(), "New."])
    assert as_trained(tmp_path / "out.jsonl", answered).turns[-1][:3] == ("assistant", "New.", "")


def test_an_output_can_be_answered_again(tmp_path):
    (first,) = ask(tmp_path / "in.jsonl", json.dumps({"review": "Why?"}), prompt="review")
    (again,) = ask(tmp_path / "out.jsonl", as_json_line(with_answer(first.fields, "New.", cut_off=True)))
    assert again.conversation == first.conversation and "finish_reason" not in again.fields


def test_an_answer_that_was_cut_off_is_not_trained(tmp_path):
    with pytest.raises(Skipped, match="cut off"):
        as_trained(tmp_path / "out.jsonl", with_answer({"prompt": "Why?"}, "Because the", cut_off=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Why?\n\n  \nHow, then?\n"),
        ("a.txt", "\ufeffWhy?\r\nHow, then?".encode("utf-16-le")),
        ("a.csv", 'prompt\nWhy?\n"How, then?"\n'),
        ("a.csv", "\ufeffid;Question\r\n1;Why?\r\n2;How, then?\r\n"),
        ("a.txt", "id\tprompt\n1\tWhy?\n2\tHow, then?\n"),
        ("a.json", '[{"prompt": "Why?"}, {"prompt": "How, then?"}]'),
    ],
)
def test_each_format_gives_the_same_prompts(tmp_path, name, content):
    assert [row.conversation.turns[0].text for row in ask(tmp_path / name, content)] == ["Why?", "How, then?"]


def test_a_line_of_any_length_is_one_row(tmp_path):
    lines = ["word " * 5000 + "end", "Short."]
    assert [row.fields for row in ask(tmp_path / "a.txt", "\n".join(lines))] == [{"prompt": line} for line in lines]


def test_values_that_json_lacks_are_written_as_strict_json(tmp_path):
    columns = {"prompt": ["Why?"], "at": [datetime.date(2025, 1, 2)], "score": [math.nan], "blob": [b"\xff"]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    (row,) = ask(tmp_path / "a.parquet")
    written = json.loads(as_json_line(row.fields), parse_constant=pytest.fail)
    assert written == {"prompt": "Why?", "at": "2025-01-02", "score": None, "blob": "/w=="}


def test_an_empty_prompt_keeps_its_row_and_a_missing_column_is_named(tmp_path):
    rows = ask(tmp_path / "a.jsonl", '{"prompt": " "}\n{"prompt": "Why?"}\n{"messages": []}')
    assert [row.problem for row in rows] == ["the prompt is empty", "", "the prompt is empty"]
    with pytest.raises(InputError, match=r"b.jsonl:1: cannot find a prompt among the columns review\. .*--prompt"):
        ask(tmp_path / "b.jsonl", '{"review": "Why?"}')
    with pytest.raises(InputError, match=r"no column reviw.*Did you mean review"):
        ask(tmp_path / "b.jsonl", prompt="reviw")
