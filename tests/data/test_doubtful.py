"""Names and values that could be read in two ways: the reading is the careful one, and a warning says which."""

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
from tests.data.kit import assistant, jsonl, turns, user
from tests.data.real_templates import RealTemplate

PAIR = {"prompt": "Q", "completion": "A"}
ONE = ["User: Q\nAssistant:[[ A</s>]]"]


def outcome(kit, rows, name="data.jsonl", **data):
    if name.endswith(".csv"):
        csv.writer(table := io.StringIO()).writerows([rows[0], *(row.values() for row in rows)])
        rows = table.getvalue()
    prepared = kit.prepare(rows, name, **data)
    return kit.texts(prepared), " ".join(prepared.notes)


def test_the_last_word_of_a_name_decides_its_split(kit):
    held = ["training_data_validation", "sft_train_eval", "train_test_split_test", "tests", "evals", "evals/a"]
    files = {f"{name}.jsonl": [{"text": "held out"}] for name in held} | {"a_test_split_train.jsonl": [PAIR]}
    prepared = prepare(kit.recipe(kit.write_folder("set", files)))
    assert kit.texts(prepared) == ONE
    assert "the last decides: a_test_split_train.jsonl (train), sft_train_eval.jsonl (test)" in prepared.notes[0]


def test_a_file_that_is_named_like_rejected_answers_is_pointed_out(kit):
    prepared = prepare(kit.recipe(kit.write_folder("set", {"chosen.jsonl": [PAIR], "rejected.jsonl": [PAIR]})))
    assert "named like rejected answers: rejected.jsonl." in prepared.notes[0]


def test_rows_of_another_split_are_skipped_unless_they_are_asked_for(kit):
    rows = [{"prompt": "T", "completion": "T", "split": "test"}, PAIR | {"split": "train"}]
    texts, notes = outcome(kit, rows)
    assert texts == ONE
    assert "Skipped 1 row (data.jsonl:1): the column split says test" in notes
    assert kit.prepare(rows, split="all").info.skipped == 0
    info = kit.prepare([PAIR], eval_path=str(kit.write(rows[:1], "held.jsonl"))).info
    assert (info.skipped, info.eval_sequences) == (0, 1)


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv"])
@pytest.mark.parametrize(
    "more", [{"reasoning": "off"}, {"thinking": False}, {"reasoning": ["a", "b"]}, {"reasoning": "r", "thinking": "t"}]
)
def test_a_column_that_is_no_reasoning_is_named_and_not_trained(kit, name, more):
    texts, notes = outcome(kit, [PAIR | more], name, prompt="prompt", completion="completion")
    assert texts == ONE
    assert all(column in notes for column in more)


def test_a_flag_beside_reasoning_or_in_a_message_is_not_trained(kit):
    assert "<think>\nR\n</think>" in outcome(kit, [PAIR | {"reasoning": "R", "thinking": True}])[0][0]
    texts, notes = outcome(kit, [{"messages": [user("Q"), assistant("A", thinking=False)]}])
    assert (texts, "thinking of a message is a setting" in notes) == (ONE, True)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "deepseek_r1_distill"])
def test_a_closing_tag_within_a_line_ends_no_thought(name):
    template, said = RealTemplate(name), "The tag is `</think>`, with a slash."
    [(_, answer)], _, tally = template.train({"messages": turns("Q", said)})
    assert said in answer
    assert "</think> within a line" in " ".join(tally.notes())
    opened, unopened = (template.train({"messages": turns("Q", f"{tag}R\n</think>\n\nA")}) for tag in ("<think>\n", ""))
    assert unopened[0] == opened[0]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_reasoning_with_thinking_turned_off_is_skipped(name):
    row = {"messages": [user("Q"), assistant("A", reasoning_content="R")], "enable_thinking": False}
    answers, _, tally = RealTemplate(name).train(row)
    assert (answers, tally.skipped) == ([], 1)
    assert "but enable_thinking is false" in tally.notes()[0]


def test_a_string_that_looks_like_a_message_stays_text_outside_tables(kit):
    said = json.dumps(assistant("hi"))
    texts, notes = outcome(kit, [PAIR | {"completion": said}])
    assert texts == [f"User: Q\nAssistant:[[ {said}</s>]]"]
    assert "completion looks like messages" in notes


def test_messages_in_a_table_may_have_any_known_role(kit):
    assert outcome(kit, [PAIR | {"completion": [{"role": "model", "content": "A"}]}], "data.csv") == (ONE, "")


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (PAIR | {"completion": [{"type": "text", "text": "A"}]}, "looks like parts of content"),
        ({"text": turns("Q", "A")}, "text looks like messages"),
        (PAIR | {"completion": 4.0}, "trained as it stands"),
        (PAIR | {"completion": True}, "trained as it stands"),
    ],
)
def test_what_a_table_has_made_into_text_is_warned_of(kit, row, warning):
    assert warning in outcome(kit, [row], "data.csv")[1]


def test_a_whole_number_has_no_decimals(kit):
    texts, _ = outcome(kit, [PAIR | {"completion": number} for number in (4.0, None, 5.5)])
    assert texts == [f"User: Q\nAssistant:[[ {number}</s>]]" for number in ("4", "5.5")]


def test_the_other_keys_of_a_nested_column_are_named(kit):
    row = {"x": {"asked": "Q", "reply": {"text": "A", "weight": 0, "id": 1}}}
    texts, notes = outcome(kit, [row], prompt="x.asked", completion="x.reply.text")
    assert (texts, notes) == (ONE, "In 1 row (data.jsonl:1), the key x.reply.weight is not used.")


def test_a_call_keeps_its_reasoning_and_its_unused_keys_are_named(kit):
    called = {"role": "tool_call", "content": json.dumps({"name": "f", "kwargs": {"a": 1}}), "reasoning": "WHY"}
    [text], notes = outcome(kit, [{"messages": [*turns("Q", "lead"), called]}])
    assert "WHY" in text
    assert "the key kwargs of a tool call is not used" in notes


def test_a_skipped_row_keeps_the_warning_that_has_the_cause(kit):
    parts = [{"type": "text", "text": "bad", "train": False}, {"type": "text", "text": "good"}]
    assert "only partly marked" in outcome(kit, [{"messages": turns("Q", parts)}, PAIR])[1]


@pytest.mark.parametrize("max_rows", [None, 250])
def test_each_compression_is_sized_by_its_own_sample(kit, max_rows):
    rows = jsonl([{"text": "the same few words " * 5}] * 200)
    folder = kit.write_folder("set", {"a.jsonl": rows, "b.jsonl.gz": gzip.compress(rows.encode()), "c.jsonl": rows})
    inputs = Inputs.of(recipe := kit.recipe(folder, max_rows=max_rows))
    size = estimate_size(inputs.data, inputs.feeds, inputs.tokenizer)
    assert size.info.tokens == pytest.approx(prepare(recipe).info.tokens, rel=0.02)


def test_files_of_one_name_are_told_apart(kit):
    paths = kit.write([PAIR, PAIR], "en/train.jsonl"), kit.write([PAIR, PAIR | {"completion": ""}], "fr/train.jsonl")
    recipe = Recipe(name="test", model=str(kit.model), data={"mix": [{"path": str(path)} for path in paths]})
    assert prepare(recipe).notes == ("Skipped 1 row (fr/train.jsonl:2): there is no answer.",)
    assert view_row(recipe, "fr/train.jsonl:2").where == f"{paths[1]}:2"
    with pytest.raises(InputError, match=r"one of: en/train\.jsonl.* fr/train\.jsonl"):
        view_row(recipe, "train.jsonl:2")
