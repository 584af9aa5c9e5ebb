"""Tests that an ambiguous name or value is read in the cautious way, and that a warning says how it was read."""

import csv
import gzip
import io
import json

import pytest

from orchestrator.data.measurement import estimate_size
from orchestrator.data.preparation import Inputs, prepare
from orchestrator.data.row_view import view_row
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Recipe
from tests.data.real_templates import RealTemplate
from tests.data.workspace import assistant, call, jsonl, result, tool, turns, user

PAIR = {"prompt": "Q", "completion": "A"}
PAIR_TEXTS = ["User: Q\nAssistant:[[ A</s>]]"]


def texts_and_notes(workspace, rows, name="data.jsonl", **data):
    """Prepares the rows as JSONL or CSV, and returns the examples' texts and the joined notes."""
    if name.endswith(".csv"):
        csv.writer(table := io.StringIO()).writerows([rows[0], *(row.values() for row in rows)])
        rows = table.getvalue()
    prepared = workspace.prepare(rows, name, **data)
    return workspace.texts(prepared), " ".join(prepared.notes)


def test_the_last_word_of_a_name_decides_its_split(workspace):
    held_out_names = [
        "training_data_validation",
        "sft_train_eval",
        "train_test_split_test",
        "tests",
        "evals",
        "evals/a",
    ]
    files = {f"{name}.jsonl": [{"text": "held out"}] for name in held_out_names} | {"a_test_split_train.jsonl": [PAIR]}
    prepared = prepare(workspace.recipe(workspace.write_folder("set", files)))
    assert workspace.texts(prepared) == PAIR_TEXTS
    assert "the last decides: a_test_split_train.jsonl (train), sft_train_eval.jsonl (test)" in prepared.notes[0]


def test_a_file_that_is_named_like_rejected_answers_is_pointed_out(workspace):
    prepared = prepare(
        workspace.recipe(workspace.write_folder("set", {"chosen.jsonl": [PAIR], "rejected.jsonl": [PAIR]}))
    )
    assert "named like rejected answers: rejected.jsonl." in prepared.notes[0]


def test_rows_of_another_split_are_skipped_unless_they_are_asked_for(workspace):
    rows = [{"prompt": "T", "completion": "T", "split": "test"}, PAIR | {"split": "train"}]
    texts, notes = texts_and_notes(workspace, rows)
    assert texts == PAIR_TEXTS
    assert "Skipped 1 row (data.jsonl:1): the column split says test" in notes
    assert workspace.prepare(rows, split="all").info.skipped == 0
    info = workspace.prepare([PAIR], eval_path=str(workspace.write(rows[:1], "held.jsonl"))).info
    assert (info.skipped, info.eval_sequences) == (0, 1)


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv"])
@pytest.mark.parametrize(
    "extra_columns",
    [{"reasoning": "off"}, {"thinking": False}, {"reasoning": ["a", "b"]}, {"reasoning": "r", "thinking": "t"}],
)
def test_a_column_that_is_not_reasoning_is_named_and_not_trained(workspace, name, extra_columns):
    texts, notes = texts_and_notes(workspace, [PAIR | extra_columns], name, prompt="prompt", completion="completion")
    assert texts == PAIR_TEXTS
    assert all(column in notes for column in extra_columns)


def test_a_flag_beside_reasoning_or_in_a_message_is_not_trained(workspace):
    assert "<think>\nR\n</think>" in texts_and_notes(workspace, [PAIR | {"reasoning": "R", "thinking": True}])[0][0]
    texts, notes = texts_and_notes(workspace, [{"messages": [user("Q"), assistant("A", thinking=False)]}])
    assert (texts, "thinking of a message is a setting" in notes) == (PAIR_TEXTS, True)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "deepseek_r1_distill"])
def test_a_closing_tag_within_a_line_does_not_end_the_reasoning(name):
    template, content = RealTemplate(name), "The tag is `</think>`, with a slash."
    [(_, answer)], _, tally = template.trained_answers({"messages": turns("Q", content)})
    assert content in answer
    assert "</think> within a line" in " ".join(tally.notes())
    opened, unopened = (
        template.trained_answers({"messages": turns("Q", f"{tag}R\n</think>\n\nA")}) for tag in ("<think>\n", "")
    )
    assert unopened[0] == opened[0]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_reasoning_with_thinking_turned_off_is_skipped(name):
    row = {"messages": [user("Q"), assistant("A", reasoning_content="R")], "enable_thinking": False}
    answers, _, tally = RealTemplate(name).trained_answers(row)
    assert (answers, tally.skipped) == ([], 1)
    assert "but enable_thinking is false" in tally.notes()[0]


def test_a_string_that_looks_like_a_message_stays_text_outside_tables(workspace):
    content = json.dumps(assistant("hi"))
    texts, notes = texts_and_notes(workspace, [PAIR | {"completion": content}])
    assert texts == [f"User: Q\nAssistant:[[ {content}</s>]]"]
    assert "completion looks like messages" in notes


def test_messages_in_a_table_may_have_any_known_role(workspace):
    assert texts_and_notes(workspace, [PAIR | {"completion": [{"role": "model", "content": "A"}]}], "data.csv") == (
        PAIR_TEXTS,
        "",
    )


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (PAIR | {"completion": [{"type": "text", "text": "A"}]}, "looks like parts of content"),
        ({"text": turns("Q", "A")}, "text looks like messages"),
        (PAIR | {"completion": 4.0}, "trained as it stands"),
        (PAIR | {"completion": True}, "trained as it stands"),
    ],
)
def test_a_value_that_a_table_turned_into_text_gets_a_warning(workspace, row, warning):
    assert warning in texts_and_notes(workspace, [row], "data.csv")[1]


def test_a_whole_number_has_no_decimals(workspace):
    texts, _ = texts_and_notes(workspace, [PAIR | {"completion": number} for number in (4.0, None, 5.5)])
    assert texts == [f"User: Q\nAssistant:[[ {number}</s>]]" for number in ("4", "5.5")]


def test_the_other_keys_of_a_nested_column_are_named(workspace):
    row = {"x": {"asked": "Q", "reply": {"text": "A", "weight": 0, "id": 1}}}
    texts, notes = texts_and_notes(workspace, [row], prompt="x.asked", completion="x.reply.text")
    assert (texts, notes) == (PAIR_TEXTS, "In 1 row (data.jsonl:1), the key x.reply.weight is not used.")


def test_a_call_keeps_its_reasoning_and_its_unused_keys_are_named(workspace):
    tool_call = {"role": "tool_call", "content": json.dumps({"name": "f", "kwargs": {"a": 1}}), "reasoning": "WHY"}
    [text], notes = texts_and_notes(workspace, [{"messages": [*turns("Q", "lead"), tool_call]}])
    assert "WHY" in text
    assert "the key kwargs of a tool call is not used" in notes


def test_a_skipped_row_keeps_the_warning_that_has_the_cause(workspace):
    parts = [{"type": "text", "text": "bad", "train": False}, {"type": "text", "text": "good"}]
    assert "only partly marked" in texts_and_notes(workspace, [{"messages": turns("Q", parts)}, PAIR])[1]


@pytest.mark.parametrize("max_rows", [None, 250])
def test_each_compression_is_sized_by_its_own_sample(workspace, max_rows):
    rows = jsonl([{"text": "the same few words " * 5}] * 200)
    folder = workspace.write_folder(
        "set", {"a.jsonl": rows, "b.jsonl.gz": gzip.compress(rows.encode()), "c.jsonl": rows}
    )
    inputs = Inputs.of(recipe := workspace.recipe(folder, max_rows=max_rows))
    size = estimate_size(inputs.data, inputs.feeds, inputs.tokenizer)
    assert size.info.tokens == pytest.approx(prepare(recipe).info.tokens, rel=0.02)


def test_files_of_one_name_are_told_apart(workspace):
    paths = (
        workspace.write([PAIR, PAIR], "en/train.jsonl"),
        workspace.write([PAIR, PAIR | {"completion": ""}], "fr/train.jsonl"),
    )
    recipe = Recipe(name="test", model=str(workspace.model), data={"mix": [{"path": str(path)} for path in paths]})
    assert prepare(recipe).notes == ("Skipped 1 row (fr/train.jsonl:2): there is no answer.",)
    assert view_row(recipe, "fr/train.jsonl:2").where == f"{paths[1]}:2"
    with pytest.raises(InputError, match=r"one of: en/train\.jsonl.* fr/train\.jsonl"):
        view_row(recipe, "train.jsonl:2")


_TEMPLATE_THAT_NEEDS_IDS = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }} as {{ call.id }}"
    "{{ raise_exception('A call needs an id.') if not call.id }}{% endfor %}"
    "{{ ' answers ' + message.tool_call_id if message.role == 'tool' }}</s>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


@pytest.mark.parametrize("order", [1, -1])
def test_a_result_without_an_id_goes_to_the_call_that_no_other_result_names(workspace, order):
    calls = [call("tide", port=port) | {"id": port} for port in ("Oban", "Mull")][::order]
    results = [result("Low", tool_call_id="Mull"), result("High")][::order]
    messages = [user("Tides?"), assistant("", tool_calls=calls), *results, assistant("Go.")]
    template = workspace.write(_TEMPLATE_THAT_NEEDS_IDS, "ids.jinja")
    row = {"messages": messages, "tools": [tool("tide", port="string")]}
    [text], _ = texts_and_notes(workspace, [row], chat_template=str(template))
    assert "High answers Oban" in text and "Low answers Mull" in text
