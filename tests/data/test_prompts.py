"""Tests how rows are prepared for the objectives that sample their answers, and for KTO."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data import remote
from orchestrator.data.preparation import Inputs, check_fit, prepare
from orchestrator.data.prepared import shards
from orchestrator.data.tokenizing.objective_encoders import encoder_for
from orchestrator.data.tokenizing.stream import rows_of
from orchestrator.defaults.training import derive_settings
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Recipe
from tests.data.workspace import turns


def recipe(workspace, content, name="data.jsonl", objective="grpo", sections=(), **data):
    own = {"grpo": {"grpo": {"reward": "number"}}, "distill": {"distill": {"teacher": "any/model"}}}.get(objective, {})
    data["path"] = str(workspace.write(content, name))
    return Recipe(name="test", model=str(workspace.model), objective=objective, data=data, **own | dict(sections))


def stored(workspace, prepared):
    """Returns the text and the attachment of each training sequence, in the order of the texts."""
    tokenizer, sequences = workspace.tokenizer(prepared), workspace.reader(prepared).training_sequences()
    texts = ((tokenizer.decode(one.tokens.tolist(), skip_special_tokens=False), one.attachment) for one in sequences)
    return sorted(texts, key=lambda entry: entry[0])


@pytest.mark.parametrize(
    ("content", "name", "reference"),
    [
        ([{"question": "2 + 2?", "answer": 4}], "data.jsonl", "4"),
        ([{"problem": "2 + 2?", "solution": "Add them.", "answer": "4"}], "data.jsonl", "4"),
        ([{"prompt": turns("2 + 2?"), "ground_truth": "4"}], "data.jsonl", "4"),
        ([{"messages": turns("2 + 2?"), "answer": "4"}], "data.jsonl", "4"),
        ([{"messages": turns("2 + 2?", "4")}], "data.jsonl", "4"),
        ([{"prompt": "2 + 2?", "answer": [{"input": 1}], "label": False}], "data.jsonl", None),
        ([{"question": "2 + 2?", "answer": "5", "ground_truth": "4"}], "data.jsonl", None),
        ([{"question": "2 + 2?", "answer": "4", "ground_truth": 4}], "data.jsonl", "4"),
        ([{"text": "2 + 2?"}], "data.jsonl", None),
        ("\ufeffQuestion;Answer\r\n2 + 2?;4\r\n", "data.csv", "4"),
        ("prompt\n2 + 2?\n", "data.csv", None),
        ("id,prompt\n1,2 + 2?\n", "data.csv", None),
    ],
)
def test_a_prompt_ends_where_a_trained_answer_would_begin(workspace, content, name, reference):
    answered = workspace.texts(workspace.prepare([{"prompt": "2 + 2?", "completion": "4"}], "sft.jsonl"))
    prepared = prepare(recipe(workspace, content, name))
    assert stored(workspace, prepared) == [(answered[0].partition("[[")[0], {"text": "2 + 2?", "reference": reference})]
    assert workspace.stops(prepared) == {"</s>"} and not prepared.info.trained_tokens


def test_only_a_reward_function_has_the_other_columns_uploaded(workspace):
    row = {"prompt": "2 + 2?", "answer": "4", "tests": [{"in": 1.5, "out": "é\U0001f600"}], "owner": None}
    by_function = recipe(workspace, [row], sections={"grpo": {"reward": "a.py:f"}})
    assert stored(workspace, prepare(by_function))[0][1]["columns"] == row
    assert stored(workspace, prepare(recipe(workspace, [row])))[0][1] == {"text": "2 + 2?", "reference": "4"}
    assert stored(workspace, prepare(recipe(workspace, [row], objective="distill")))[0][1] == {"text": "2 + 2?"}


def test_a_prompt_is_dropped_by_name_and_never_cut(workspace):
    rows = [{"prompt": "a" * length} for length in (5, 40, 500, 10**5)]
    prepared = prepare(recipe(workspace, rows, seq_len=32))
    assert [attachment["text"] for _, attachment in stored(workspace, prepared)] == ["a" * 5]
    assert "Skipped 3 rows (data.jsonl:2, data.jsonl:3, data.jsonl:4): the prompt is longer" in prepared.notes[0]


def test_a_prompt_and_its_answer_must_fit_the_context(workspace):
    too_long = recipe(
        workspace, [{"prompt": "a" * 100}], sections={"grpo": {"reward": "exact", "max_new_tokens": 2000}}
    )
    with pytest.raises(InputError, match=r"room for 48 tokens|nothing to train"):
        check_fit(too_long, prepare(too_long))
    too_long = too_long.changed("data", seq_len=200)
    with pytest.raises(InputError, match=r"and its answer 2,000, but .* context of 2,048. Lower grpo.max_new_tokens"):
        check_fit(too_long, prepare(too_long))


def test_an_evaluated_prompt_is_not_trained_whatever_its_answer(workspace):
    evaluated = workspace.write([{"question": "1?"}, {"question": "2?", "answer": "other"}], "eval.jsonl")
    rows = [{"prompt": f"{number}?", "answer": number} for number in range(4)]
    prepared = prepare(recipe(workspace, rows, sections={"eval": {"path": str(evaluated)}}))
    assert [attachment["text"] for _, attachment in stored(workspace, prepared)] == ["0?", "3?"]


def test_holding_rows_out_keeps_each_with_its_attachment(workspace):
    prepared = prepare(recipe(workspace, [{"prompt": f"{n}?", "answer": n} for n in range(30)], eval_fraction=0.3))
    held_out, tokenizer = workspace.reader(prepared).eval(0, 100), workspace.tokenizer(prepared)
    both = [
        *stored(workspace, prepared),
        *((tokenizer.decode(one.tokens.tolist()), one.attachment) for one in held_out),
    ]
    assert len(both) == 30 > len(held_out) > 5
    assert all(f" {attachment['reference']}?" in text for text, attachment in both)


def test_a_preparation_on_another_machine_keeps_the_attachments(workspace):
    inputs = Inputs.of(recipe(workspace, [{"prompt": "é?", "answer": 4}]))
    (feed,) = inputs.feeds
    rows = rows_of(feed.train[0], feed.source, print, few=True)
    chunk = encoder_for(inputs.tokenizer, 64, inputs.objective).rows(rows, feed.source)
    assert remote._decode_chunk(remote._encode_chunk(chunk)).attachments == chunk.attachments != []


@settings(derandomize=True, max_examples=50)
@given(
    st.lists(st.integers(0, 2**30 - 1), min_size=1), st.sampled_from([0, 2**31]), st.dictionaries(st.text(), st.text())
)
def test_an_attachment_comes_back_as_it_was(tokens, flag, value):
    sequence = np.array([tokens[0] | 2**30, *(token | flag for token in tokens[1:])], np.uint32)
    found, attachment = shards.detach(shards.attach(sequence, json.dumps(value, ensure_ascii=False).encode()))
    assert (
        found.tolist() == sequence.tolist() == shards.detach(sequence)[0].tolist()
        and json.loads(attachment[0]) == value
    )


def test_kto_trains_the_last_answer_of_either_label_and_balances_them(workspace):
    table = "prompt,completion,label\nA?,a,TRUE\nB?,b,0\nC?,c,no\nD?,d,false\nE?,e,\n"
    kto = recipe(workspace, table, "data.csv", "kto")
    prepared = prepare(kto)
    assert [attachment["label"] for _, attachment in stored(workspace, prepared)] == [True, False, False, False]
    assert prepared.notes == ("Skipped 1 row (data.csv:6): the label is empty.",)
    weights = derive_settings(kto, prepared.info).recipe.kto
    assert (weights.desirable_weight, weights.undesirable_weight) == (3, 1)

    chat = prepare(recipe(workspace, [{"messages": turns("A?", "a", "B?", "b"), "kto_tag": False}], objective="kto"))
    assert workspace.texts(chat)[0].count("[[") == 1 and workspace.texts(chat)[0].endswith("b</s>]]")


@pytest.mark.parametrize(
    ("objective", "content", "name", "message"),
    [
        ("kto", [{"prompt": "A?", "completion": "a"}], "data.jsonl", "data.jsonl:1: .* a column called label"),
        ("kto", [{"prompt": "A?", "completion": "a", "label": 3}], "data.jsonl", "must be true or false, .* not 3"),
        ("kto", "Some text.", "data.txt", "plain text has no answers"),
        ("grpo", [{"prompt": turns("A?", "Let me")}], "data.jsonl", "prompt ends with an assistant's turn"),
        ("grpo", "Some text.", "data.txt", "needs a prompt in each row"),
        ("grpo", [{"q": "A?"}], "data.jsonl", "cannot find a prompt among the columns q. Name one with data.prompt"),
    ],
)
def test_rows_of_another_kind_are_refused(workspace, objective, content, name, message):
    with pytest.raises(InputError, match=message):
        prepare(recipe(workspace, content, name, objective))


def test_kto_balances_the_labels_as_a_mixture_reads_them(workspace):
    files = (
        workspace.write([{"prompt": f"{n}?", "completion": "a", "label": label} for n in range(rows)], f"{label}.jsonl")
        for label, rows in ((True, 90), (False, 10))
    )
    mix = [{"path": str(file), "weight": weight} for file, weight in zip(files, (3, 1), strict=True)]
    assert (
        prepare(
            Recipe(name="test", model=str(workspace.model), objective="kto", data={"mix": mix})
        ).info.undesirable_share
        == 0.25
    )
