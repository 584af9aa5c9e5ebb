"""Tests preference pairs, in the layouts of TRL, UltraFeedback, LLaMA-Factory and ms-swift."""

import pytest

from orchestrator.data.measurement import estimate_size
from orchestrator.data.preparation import Inputs, prepare
from orchestrator.messages.errors import InputError
from tests.data.workspace import assistant, turns, user

TEMPLATE = (
    "{% for m in messages %}<|head|>{{ m.role }}<|body|>{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"
)
PROMPT = "<|head|>user<|body|>Q<|eot|><|head|>assistant<|body|>"
LAYOUTS = {
    "explicit": {"prompt": [user("Q")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]},
    "implicit": {"chosen": turns("Q", "Yes"), "rejected": turns("Q", "No")},
    "strings": {"prompt": "Q", "chosen": "Yes", "rejected": "No"},
    "UltraFeedback": {
        "prompt": "Q",
        "prompt_id": "f0e3",
        "chosen": turns("Q", "Yes"),
        "rejected": turns("Q", "No"),
        "messages": turns("Q", "Yes"),
        "score_chosen": 8.0,
        "score_rejected": 3.0,
    },
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    "Alpaca": {"instruction": "Q", "input": "", "chosen": "Yes", "rejected": "No"},
    "Orca": {"system": "", "question": "Q", "chosen": "Yes", "rejected": "No"},
    "ms-swift": {"messages": turns("Q", "Yes"), "rejected_response": "No"},
}


@pytest.fixture
def chat(workspace):
    """Returns a workspace whose model has a chat template."""
    return workspace.with_template(TEMPLATE)


def recipe(workspace, rows, **data):
    return workspace.recipe(workspace.write(rows), **data).model_copy(update={"objective": "dpo"})


def trained_texts(workspace, prepared):
    """Returns the trained text of each example, in the order of the examples in their sequences."""
    decode = workspace.tokenizer(prepared).decode
    return [
        decode([token for token, is_trained in zip(*example, strict=True) if is_trained])
        for example in workspace.examples(prepared)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_two_sides_with_the_chosen_one_first(chat, layout):
    prepared = prepare(recipe(chat, [LAYOUTS[layout]]))
    assert chat.texts(prepared) == [f"{PROMPT}[[No<|eot|>]]", f"{PROMPT}[[Yes<|eot|>]]"]
    assert trained_texts(chat, prepared) == ["Yes", "No"]


def test_other_columns_can_be_named(chat):
    rows = [{"q": "Q", "good": "Yes", "bad": "No"}]
    assert trained_texts(chat, prepare(recipe(chat, rows, prompt="q", completion="good", rejected="bad"))) == [
        "Yes",
        "No",
    ]


def test_answers_that_both_sides_share_are_not_compared(chat):
    row = {"chosen": turns("Hi", "Hello", "Q", "Yes"), "rejected": turns("Hi", "Hello", "Q", "No")}
    assert trained_texts(chat, prepare(recipe(chat, [row]))) == ["Yes", "No"]


def test_two_texts_are_compared_from_where_they_differ(workspace):
    row = {"chosen": "Human: Sky?\n\nAssistant: blue", "rejected": "Human: Sky?\n\nAssistant: green"}
    assert [text.strip() for text in trained_texts(workspace, prepare(recipe(workspace, [row])))] == ["blue", "green"]


def test_packing_and_holding_out_never_separate_a_pair(chat):
    rows = [{"prompt": "Q" * n, "chosen": f"Yes {n}", "rejected": f"No {n}" + "!" * n} for n in range(1, 41)]
    prepared = prepare(recipe(chat, rows, seq_len=128, eval_fraction=0.2, pack=True))
    answers = trained_texts(chat, prepared)
    assert prepared.info.sequences < len(answers) // 2 < 40 and prepared.info.eval_sequences
    assert all(no.rstrip("!") == yes.replace("Yes", "No") for yes, no in zip(answers[::2], answers[1::2], strict=True))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": turns("Q", "A"), "rejected": turns("Q", "A")}, "are the same"),
        ({"chosen": turns("Q", "A"), "rejected": turns("Other", "B")}, "different prompts"),
        ({"chosen": turns("Q", "A"), "rejected": turns("Q")}, "no answer"),
        ({"chosen": turns("Q", "A" * 900 + "B"), "rejected": turns("Q", "A" * 900 + "C")}, "within data.seq_len"),
    ],
)
def test_a_pair_that_teaches_nothing_is_skipped_whole_and_named(chat, row, cause):
    prepared = prepare(recipe(chat, [*[LAYOUTS["implicit"]] * 30, row], seq_len=64))
    assert trained_texts(chat, prepared) == ["Yes", "No"] * 30
    assert any(cause in note and "31" in note for note in prepared.notes), prepared.notes


def test_rows_without_a_rejected_answer_are_refused(chat):
    with pytest.raises(InputError, match=r"data.jsonl:1: .*needs a rejected answer"):
        prepare(recipe(chat, [{"prompt": "Q", "completion": "A"}]))


def test_the_size_is_estimated_for_both_sides(chat):
    dpo_recipe = recipe(chat, [{"prompt": f"Q{n}", "chosen": "Yes " * 9, "rejected": "No"} for n in range(200)])
    inputs = Inputs.of(dpo_recipe)
    size = estimate_size(inputs.data, inputs.feeds, inputs.tokenizer, inputs.objective)
    assert size.info.tokens == pytest.approx(prepare(dpo_recipe).info.tokens, rel=0.05)
