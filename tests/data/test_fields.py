"""Tests that every column and key that could change what is trained is honoured, or is named in a warning."""

import json

import pytest
from tokenizers import Tokenizer

from orchestrator.data.preparation import prepare
from orchestrator.messages.errors import InputError
from tests.data.workspace import ROWS, SPECIAL, assistant, call, result, turns, user

ONLY_LAST_TRAINED = "User: Q1\nAssistant: A1</s>\nUser: Q2\nAssistant:[[ A2</s>]]"
NOT_TRAINED = [
    *({key: 0} for key in ("weight", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale")),
    *({key: False} for key in ("train", "training", "loss")),
    {"weight": "0"},
    {"masked": True},
]


@pytest.mark.parametrize("mark", NOT_TRAINED, ids=str)
def test_a_turn_that_is_marked_as_untrained_is_not_trained(workspace, mark):
    prepared = workspace.prepare([{"messages": [user("Q1"), assistant("A1", **mark), *turns("Q2", "A2")]}])
    assert (workspace.texts(prepared), prepared.notes) == ([ONLY_LAST_TRAINED], ())


TWO_CALLS = [call("f", a=1), call("g")]
AS_JSON = [json.dumps(tool_call["function"]) for tool_call in TWO_CALLS]
CALL_SPELLINGS = {
    "a message each": [assistant("T"), *({"role": "tool_call", "content": text} for text in AS_JSON)],
    "a list in one": [assistant("T"), {"from": "function_call", "value": f"[{', '.join(AS_JSON)}]"}],
    "parts": [assistant([{"type": "text", "value": "T"}, *({"type": "tool_call", "value": v} for v in AS_JSON)])],
    "items": [assistant("T"), *({"type": "function_call", **tool_call["function"]} for tool_call in TWO_CALLS)],
    "tool_use": [
        assistant(
            [{"type": "text", "text": "T"}, {"type": "tool_use", "name": "f", "input": {"a": 1}}],
        ),
        {"type": "tool_use", "name": "g"},
    ],
}


@pytest.mark.parametrize("spelling", CALL_SPELLINGS)
def test_tool_calls_in_any_spelling_give_the_same_data(workspace, spelling):
    expected = workspace.prepare(
        [{"messages": [user("Q"), assistant("T", tool_calls=TWO_CALLS), result("R"), assistant("A")]}]
    )
    for tool_result in (
        {"role": "tool_response", "content": "R"},
        {"type": "function_call_output", "output": "R"},
        user([{"type": "tool_result", "content": "R"}]),
    ):
        prepared = workspace.prepare(
            [{"messages": [user("Q"), *CALL_SPELLINGS[spelling], tool_result, assistant("A")]}]
        )
        assert (prepared.info, prepared.notes) == (expected.info, ())


PAIR = {"prompt": "Q", "completion": "A"}
NAMED_COLUMNS = {"prompt": "prompt", "completion": "completion"}


@pytest.mark.parametrize(
    ("row", "named", "warning"),
    [
        (PAIR | {"explanation": "Because."}, {}, "the column explanation."),
        (PAIR | {"input": "More", "history": [["a", "b"]]}, NAMED_COLUMNS, "the columns input, history."),
        (PAIR | {"system": "S"}, {"text": "completion"}, "the columns prompt, system."),
        ({"messages": turns("Q", "A"), "hints": ["a"], "reasoning": "R"}, {}, "the columns hints, reasoning."),
        ({"messages": turns("Q", "A"), "rejected_response": "B"}, {}, "the column rejected_response."),
        ({"messages": turns("Q", "A"), "loss_mask": [0, 1]}, {}, "the column loss_mask."),
        ({"text": "ab", "input_ids": [5, 6]}, {}, "the column input_ids."),
        (PAIR | {"weight": 0.5}, {}, "the column weight is neither true nor false"),
        (
            {"system": "S", "messages": [{"role": "system", "content": "T"}, *turns("Q", "A")]},
            {},
            "column system is not",
        ),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, {}, "weight is neither 0 nor 1"),
        ({"messages": [user("Q"), assistant("A", train_detail=[{"train": False}])]}, {}, "the key train_detail"),
        ({"messages": [user("Q"), assistant("A", value="B")]}, {}, "the key value"),
        ({"messages": [user("Q") | {"thinking": "R"}, assistant("A")]}, {}, "not the assistant's"),
        ({"messages": [user("Q") | {"train": True}, assistant("A")]}, {}, "only the assistant's"),
        ({"messages": [user("Q") | {"masked": False}, assistant("A", masked=False)]}, {}, "only the assistant's"),
        ({"messages": turns("Q", "A", "And?")}, {}, "after the last trained answer"),
        ({"messages": turns("Q", [{"type": "text", "text": "A", "train": False}], "Q", "A")}, {}, "only partly marked"),
        (PAIR | {"reasoning": "R"}, NAMED_COLUMNS, "no place for reasoning"),
    ],
)
def test_a_column_or_key_that_is_not_honoured_is_named_in_a_warning(workspace, row, named, warning):
    [note] = workspace.prepare([row], **named).notes
    assert warning in note


def test_columns_that_only_describe_a_row_or_are_empty_get_no_warning(workspace):
    prepared = workspace.prepare([PAIR | {"id": 1, "source_url": "x", "createdAt": "y", "explanation": ""}])
    assert (prepared.notes, prepared.summary.unused_columns) == ((), ("id", "source_url", "createdAt", "explanation"))


def test_a_column_of_reasoning_is_trained(workspace):
    assert workspace.texts(workspace.prepare([PAIR | {"Reasoning": "R"}])) == [
        "User: Q\nAssistant:[[ <think>\nR\n</think>\n\nA</s>]]"
    ]


def test_added_tokens_are_single_tokens_and_are_stored_with_the_data(workspace):
    rows = [{"prompt": "Q", "completion": "<plan>x</plan>"}]
    prepared = workspace.prepare(rows, add_tokens=["<plan>", "</plan>", "<unused>"])
    [(tokens, trained)] = workspace.examples(prepared)
    assert (tokens[-4], tokens[-2:], trained[-4:]) == (258, [259, 1], [True] * 4)
    info = prepared.info
    assert (info.added_tokens, info.highest_token, info.stop_tokens) == ((1, 258, 259, 260), 260, (1,))
    assert workspace.tokenizer(prepared).decode(tokens[-4:]) == "<plan>x</plan>"
    assert workspace.prepare(rows).info.highest_token < 258


OTHER_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.content }}</s>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
)


def test_the_template_can_come_from_a_file_a_folder_or_the_hub(workspace, hub_server):
    hub_server.push("owner/chat", {"tokenizer_config.json": json.dumps({"chat_template": OTHER_TEMPLATE})})
    file = workspace.write(OTHER_TEMPLATE.encode("utf-16"), "my.jinja")
    for place in (file, workspace.with_template(OTHER_TEMPLATE).model, "owner/chat"):
        prepared = workspace.prepare([PAIR], chat_template=str(place), add_tokens=["<|turn|>"])
        assert (workspace.texts(prepared), prepared.notes) == (["<|turn|>Q</s><|turn|>[[A</s>]]"], ())
        assert workspace.reader(prepared).tokenizer_files()["chat_template.jinja"] == OTHER_TEMPLATE.encode()
    assert (
        workspace.prepare([PAIR], chat_template=str(file)).notes[0].endswith("Put them in data.add_tokens: <|turn|>.")
    )
    file.write_text(OTHER_TEMPLATE.replace("turn", "go"))
    assert "<|go|>" in workspace.texts(workspace.prepare([PAIR], chat_template=str(file)))[0]
    for place, message in (
        (workspace.model, "has no chat template"),
        (workspace.folder / "none.jinja", "cannot read the chat"),
    ):
        with pytest.raises(InputError, match=message):
            workspace.prepare(ROWS, chat_template=str(place))


def test_no_token_reaches_from_the_prompt_into_the_answer(tmp_path):
    from tests.data.workspace import DataWorkspace

    workspace = DataWorkspace(tmp_path, "HuggingFaceTB/SmolLM2-135M")
    spaced = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    template = workspace.write(spaced + "{{ 'assistant: ' if add_generation_prompt }}", "my.jinja")
    prepared = workspace.prepare([{"prompt": "Q", "completion": "Hello"}], chat_template=str(template))
    assert workspace.texts(prepared) == ["user: Q<|endoftext|>assistant: [[Hello<|endoftext|>]]"]


def parquet_of(workspace, **columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), workspace.folder / "ids.parquet")
    return workspace.folder / "ids.parquet"


def test_token_ids_are_trained_as_the_text_that_they_came_from(workspace):
    texts = workspace.prepare([{"text": "A first text, which is split."}, {"text": "Another."}], seq_len=16)
    ids = [[*workspace.tokenizer(texts).encode(text).ids, 1] for text in ("A first text, which is split.", "Another.")]
    prepared = prepare(workspace.recipe(parquet_of(workspace, input_ids=ids), seq_len=16))
    assert (prepared.info, prepared.info.stop_tokens) == (texts.info, (1,))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"labels": [-100, -100, 7, 1, -100]}, [([5, 6, 7, 1, 9], [0, 0, 1, 1, 0])]),
        ({"completion_mask": [0, 0, 1, 1, 0]}, [([5, 6, 7, 1, 9], [0, 0, 1, 1, 0])]),
        ({"attention_mask": [1, 1, 1, 1, 0]}, [([5, 6, 7, 1], [0, 1, 1, 1])]),
        ({"position_ids": [0, 1, 0, 1, 2]}, [([5, 6], [0, 1]), ([7, 1, 9], [0, 1, 1])]),
        ({"attention_mask": [1, 1, 2, 2, 0]}, [([5, 6], [0, 1]), ([7, 1], [0, 1])]),
        (
            {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [0, 1, 1, 1, 0]},
            [([5, 6, 7, 1, 9], [0, 0, 1, 1, 0])],
        ),
        ({"seq_lengths": [2, 3]}, [([5, 6], [0, 1]), ([7, 1, 9], [0, 1, 1])]),
    ],
)
def test_masks_and_boundaries_beside_token_ids_are_honoured(workspace, columns, expected):
    path = parquet_of(workspace, input_ids=[[5, 6, 7, 1, 9]], **{name: [values] for name, values in columns.items()})
    prepared = prepare(workspace.recipe(path))
    assert (sorted(workspace.examples(prepared)), prepared.notes) == (expected, ())
    assert (prepared.info.stop_tokens, prepared.info.added_tokens) == ((1,), (1,))


@pytest.mark.parametrize(
    ("ending", "masked", "stops"),
    [
        ("<|eot|>\n", True, {"<|eot|>"}),  # As in Gemma's tokenizer, a line's end is an added token.
        ("<|eot|>\n", False, {"<|eot|>"}),
        ("<|ret|>", True, {"<|ret|>"}),  # The rows were made with another template.
        ("<|ret|>", False, set()),
        *((cut_after, True, set()) for cut_after in ("\n", "</think>", "<|head|>")),
    ],
)
def test_token_ids_stop_only_with_a_token_that_ends_a_turn(workspace, ending, masked, stops):
    each_turn = "{% for m in messages %}<|head|>{{ m.role }}<|body|>{{ m.content }}<|eot|>{{ '\\n' }}{% endfor %}"
    workspace = workspace.with_template(each_turn + "{{ '<|head|>assistant<|body|>' if add_generation_prompt }}")
    tokenizer = Tokenizer.from_file(str(workspace.model / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["\n", "</think>"])
    tokenizer.save(str(workspace.model / "tokenizer.json"))
    ids = tokenizer.encode(f"QQ AA{ending}", add_special_tokens=False).ids
    assert (
        workspace.stops(workspace.prepare([{"input_ids": ids, "labels": [-100] * 2 * masked + ids[2 * masked :]}]))
        == stops
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 258]}, "token 258 is not among the 258"),
        ({"input_ids": [5, -1]}, "token -1 is not among"),
        ({"input_ids": [5, 6.5]}, "must be a list of whole numbers"),
        ({"input_ids": [[5], [6, 7]]}, "must be a list of whole numbers"),
        ({"input_ids": [5, 6], "labels": [6, 1]}, "Do not shift them"),
        ({"input_ids": [5, 6], "loss_mask": [1]}, "loss_mask has 1 values for 2 tokens"),
    ],
)
def test_token_ids_that_cannot_be_right_are_refused(workspace, row, message):
    with pytest.raises(InputError, match=f"data.jsonl:1: .*{message}"):
        workspace.prepare([row])
