"""An evaluation's prompt is what the model gets at inference."""

import pytest
from transformers import AutoTokenizer

from orchestrator.data.tokenizer import load_tokenizer
from orchestrator.errors import InputError
from orchestrator.evaluation.prompts import order_for
from orchestrator.recipe.schema import Eval
from tests.data.kit import Kit, turns, user
from tests.data.test_pairs import TEMPLATE


@pytest.fixture
def chat(tmp_path, tiny_model):
    return Kit(tmp_path, tiny_model).with_template(TEMPLATE)


def order(chat, content, name="test.jsonl", **settings):
    path = chat.write(content, name)
    return order_for(Eval(path=str(path), **settings), load_tokenizer(chat.recipe(path)))


@pytest.mark.parametrize(
    ("content", "name", "asked", "reference"),
    [
        ([{"question": "Q", "answer": "A"}], "test.jsonl", [user("Q")], "A"),
        ([{"prompt": "Q"}], "test.jsonl", [user("Q")], None),
        ([{"prompt": "Q", "completion": ""}], "test.jsonl", [user("Q")], None),
        ([{"text": "Q"}], "test.jsonl", [user("Q")], None),
        ([{"messages": turns("Hi", "Hello", "Q", "A")}], "test.jsonl", turns("Hi", "Hello", "Q"), "A"),
        ([{"messages": turns("Hi", "Hello", "Q")}], "test.jsonl", turns("Hi", "Hello", "Q"), None),
        ([{"conversations": [{"from": "human", "value": "Q"}]}], "test.jsonl", [user("Q")], None),
        ("\ufeffprompt,answer\r\nQ,A\r\n", "test.csv", [user("Q")], "A"),
        ("prompt\nQ\n", "test.csv", [user("Q")], None),
        ("\nQ\n\n", "prompts.txt", [user("Q")], None),
    ],
)
def test_it_is_what_transformers_would_make_of_the_row(chat, content, name, asked, reference):
    (prompt,) = order(chat, content, name).prompts
    tokenizer = AutoTokenizer.from_pretrained(chat.model)
    assert list(prompt.tokens) == tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert (prompt.text, prompt.reference) == ("Q", reference)
    assert tokenizer.decode(prompt.reference_tokens) == ("A<|eot|>" if reference else "")


def test_only_the_first_rows_are_read_and_a_row_that_is_left_out_is_named(chat):
    found = order(chat, [{"prompt": "Q" * 40_000, "answer": "A"}, *[{"prompt": "Q", "answer": "A"}] * 9], max_rows=4)
    assert len(found.prompts) == 3 and "test.jsonl:1" in found.notes[0]


def test_unknown_columns_are_refused(chat):
    with pytest.raises(InputError, match=r"test.jsonl:1: .*foo"):
        order(chat, [{"foo": "Q", "bar": "A"}])
