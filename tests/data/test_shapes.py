"""Tests each shape of row, down to the text that the model sees and the part of it that is trained."""

import json

import pytest

from orchestrator.data.rows.conversations import MAX_MESSAGES
from orchestrator.messages.errors import InputError
from tests.data.workspace import turns

ONE_TURN = "User: Q\nAssistant:[[ A</s>]]"
TWO_TURNS = "User: Q1\nAssistant:[[ A1</s>]]\nUser: Q2\nAssistant:[[ A2</s>]]"
ONLY_LAST_TRAINED = "User: Q1\nAssistant: A1</s>\nUser: Q2\nAssistant:[[ A2</s>]]"
WITH_TOOL_CALL = (
    'Tools: [{"type": "function", "function": {"name": "add"}}]\nUser: Q\n'
    'Assistant:[[ <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call></s>]]\nTool: 2\nAssistant:[[ A</s>]]'
)
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


SHAPES = {
    "text": ({"text": "Hello", "label": 1}, "H[[ello</s>]]"),
    "text that has its end": ({"text": "Hello</s>"}, "H[[ello</s>]]"),
    "question": ({"question": "Q", "answer": "A"}, ONE_TURN),
    "input and output": ({"input": "Q", "output": "A"}, ONE_TURN),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "A", "text": "x"}, ONE_TURN.replace("Q", "Q\n\nI")),
    "alpaca without input": ({"instruction": "Q", "input": "", "output": "A"}, ONE_TURN),
    "alpaca with history": ({"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]]}, ONLY_LAST_TRAINED),
    "system column": ({"System Prompt": "S", "prompt": "Q", "response": "A"}, "System: S\n" + ONE_TURN),
    "indented code": ({"prompt": "Q", "completion": "    pass"}, ONE_TURN.replace(" A<", "     pass<")),
    "messages": ({"prompt": "x", "prompt_id": 1, "messages": turns("Q1", "A1", "Q2", "A2")}, TWO_TURNS),
    "messages in a cell": ({"messages": json.dumps(turns("Q", "A"))}, ONE_TURN),
    "content parts": ({"messages": turns([{"type": "text", "text": "Q"}], "A")}, ONE_TURN),
    "weights": (
        {"messages": [*turns("Q1"), {"role": "assistant", "content": "A1", "weight": 0}, *turns("Q2", "A2")]},
        ONLY_LAST_TRAINED,
    ),
    "prompt as messages": ({"prompt": turns("Q1", "A1", "Q2"), "completion": turns("", "A2")[1:]}, ONLY_LAST_TRAINED),
    "answer repeats the prompt": (
        {"messages": turns("Assistant: A</s>", "A")},
        ONE_TURN.replace("Q", "Assistant: A</s>"),
    ),
    "answer holds the end token": ({"messages": turns("Q", "<s>x</s> y")}, ONE_TURN.replace(" A<", " <s>x</s> y<")),
    "sharegpt": (
        {"conversations": sharegpt(("human", "Q1"), ("gpt", "A1"), ("Human", "Q2"), ("GPT", "A2"))},
        TWO_TURNS,
    ),
    "openai tools": (
        {
            "tools": [{"type": "function", "function": {"name": "add"}}],
            "messages": [
                *turns("Q"),
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c1", "content": "2"},
                {"role": "assistant", "content": "A", "tool_calls": None},
            ],
        },
        WITH_TOOL_CALL,
    ),
    "sharegpt tools": (
        {
            "tools": '[{"name": "add"}]',
            "conversations": sharegpt(
                ("human", "Q"),
                ("function_call", '{"name": "add", "arguments": {"a": 1}}'),
                ("observation", "2"),
                ("gpt", "A"),
            ),
        },
        WITH_TOOL_CALL,
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_of_row_gives_the_expected_text(workspace, name):
    row, expected = SHAPES[name]
    assert workspace.texts(workspace.prepare([row])) == [expected]


def test_columns_can_be_named(workspace):
    row = {"Frage": "Q", "reply": {"best": "A"}, "answer": "not this"}
    prepared = workspace.prepare([row], prompt="frage", completion="reply.best")
    assert (workspace.texts(prepared), prepared.summary.unused_columns) == ([ONE_TURN], ("answer",))
    assert workspace.texts(workspace.prepare([row], text="answer")) == ["n[[ot this</s>]]"]
    with pytest.raises(InputError, match=r"data.jsonl:1: this row has no column Frag\. .* Did you mean Frage"):
        workspace.prepare([row], prompt="Frag", completion="answer")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"a": "x", "b": "y"}, "columns are: a, b. Name the columns with data.prompt"),
        ({"question": "Q", "answer": "A", "solution": "S"}, "could be the completion: answer, solution"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "message 1 has the unknown role 'narrator'"),
        ({"messages": [*turns("Q"), {"role": "assistant", "contents": "x"}]}, "message 2 has no content"),
        ({"messages": turns([{"type": "file"}], "A")}, "message 1 has a part of the type file"),
        ({"messages": turns("Q", [{"type": "text", "body": "A"}])}, "message 2 has a part whose text is not under"),
        ({"messages": turns(*"x" * (MAX_MESSAGES + 1))}, "over 2,000 messages"),
        ({"messages": "[{role: user}]"}, "messages is not valid JSON"),
    ],
)
def test_a_row_with_no_single_meaning_is_refused(workspace, row, message):
    with pytest.raises(InputError, match=f"data.jsonl:1: .*{message}"):
        workspace.prepare([row])


def test_skipped_and_truncated_rows_are_counted_with_their_line_numbers(workspace):
    pairs = [("Q", "A"), ("Q", " "), ("Q", None), ("Q" * 40, "A"), ("Q", "A" * 40), ("Q" * 10**6, "A")]
    prepared = workspace.prepare([{"prompt": prompt, "completion": answer} for prompt, answer in pairs], seq_len=32)
    info = prepared.info
    assert (info.rows, info.skipped, info.truncated, info.tokens, info.trained_tokens) == (6, 4, 1, 21 + 32, 3 + 14)
    assert prepared.notes == (
        "Skipped 2 rows (data.jsonl:2, data.jsonl:3): there is no answer.",
        "Skipped 2 rows (data.jsonl:4, data.jsonl:6): the prompt alone fills data.seq_len (32 tokens).",
        "Truncated 1 row (data.jsonl:5). Raise data.seq_len to train on all of the text.",
    )


def test_data_with_nothing_to_train_says_why(workspace):
    with pytest.raises(InputError, match=r"nothing to train on.\nSkipped 1 row .* fills data.seq_len"):
        workspace.prepare([{"prompt": "A long question", "completion": "A"}], seq_len=8)
