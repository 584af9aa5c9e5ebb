"""Tests for mistakes that other trainers have made with data, using model-written stand-ins for rows and templates."""

import json

import pytest

from orchestrator.data.preparation import check_fit, prepare, warnings_for
from orchestrator.defaults.training import derive_settings
from orchestrator.messages.errors import InputError
from tests.data.workspace import assistant, call, jsonl, result, tool, turns, user

TAGS = ["<|user|>", "<|bot|>", "<|call|>", "<think>", "</think>"]
GENERATION_PROMPT = "{% if add_generation_prompt %}<|bot|>{% endif %}"


def template(assistant_turn, prompt=GENERATION_PROMPT):
    """Returns a chat template that renders the assistant's messages with the Jinja in `assistant_turn`."""
    others = "{% else %}<|{{ m.role }}|>{{ m.content }}{% endif %}{% endfor %}"
    return "{% for m in messages %}{% if m.role == 'assistant' %}<|bot|>" + assistant_turn + others + prompt


DROPS_REASONING = template(
    "{{ m.content.split('</think>')[-1] }}</s>", GENERATION_PROMPT.replace("|>", "|><think>{{ '\\n' }}")
)
REASONS_IN_LAST_TURN = template(
    "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}</s>"
)
WANTS_STRING_ARGUMENTS = template(
    "{% if m.content is none %}{% for c in m.tool_calls %}"
    "<|call|>{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}</s>"
)
SYSTEM_IN_LAST_TURN = (
    "{% for m in messages %}{% if m.role == 'user' %}<|user|>"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}<|bot|>"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
ONE_TURN = "User: Q\nAssistant:[[ A</s>]]"


def texts(workspace, source, *messages, **row):
    """Prepares one conversation under the template `source`, and returns the examples' texts."""
    workspace = workspace.with_template(source, TAGS)
    return workspace.texts(workspace.prepare([{"messages": messages} | row]))


def test_reasoning_that_the_template_cuts_is_trained_after_the_prompt(workspace):
    trained = texts(workspace, DROPS_REASONING, *turns("Q", "<think>\nAdd them.\n</think>\n\nA"))
    assert trained == ["<|user|>Q<|bot|><think>\n[[Add them.\n</think>\n\nA</s>]]"]


def test_an_earlier_answer_keeps_its_reasoning_and_a_later_one_does_not_see_it(workspace):
    first, second = assistant("A1", reasoning_content="R1"), assistant("A2", reasoning_content="R2")
    assert texts(workspace, REASONS_IN_LAST_TURN, user("Q1"), first, user("Q2"), second) == [
        "<|user|>Q1<|bot|>A1</s><|user|>Q2<|bot|>[[<think>R2</think>A2</s>]]",
        "<|user|>Q1<|bot|>[[<think>R1</think>A1</s>]]",
    ]


REASONED = {
    **{key: [user("Q"), assistant("A", **{key: "R"})] for key in ("reasoning_content", "reasoning", "thinking")},
    "tags": turns("Q", "<think>R</think>A"),
    "a thinking part": turns("Q", [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
    "a reasoning part": turns("Q", [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]),
    "an item": [user("Q"), {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]}, assistant("A")],
}


@pytest.mark.parametrize("spelling", REASONED)
def test_reasoning_in_any_spelling_is_trained(workspace, spelling):
    assert texts(workspace, REASONS_IN_LAST_TURN, *REASONED[spelling]) == ["<|user|>Q<|bot|>[[<think>R</think>A</s>]]"]


def test_a_system_text_that_appears_only_at_inference_is_in_the_training_prompt(workspace):
    system_message = {"role": "system", "content": "In French."}
    assert texts(workspace, SYSTEM_IN_LAST_TURN, system_message, *turns("Q", "A")) == [
        "<|user|>In French. Q<|bot|>[[A</s>]]"
    ]


@pytest.mark.parametrize("arguments", ['{"port": "Oban"}', {"port": "Oban"}])
def test_a_call_is_in_the_templates_own_form(workspace, arguments):
    workspace, calls = (
        workspace.with_template(WANTS_STRING_ARGUMENTS, TAGS),
        [{"function": {"name": "tide", "arguments": arguments}}],
    )
    messages = [user("Q"), assistant(None, tool_calls=calls), result("R"), assistant("A")]
    prepared = workspace.prepare([{"messages": messages, "tools": [tool("tide", port="string")]}])
    assert workspace.texts(prepared) == [
        '<|user|>Q<|bot|>[[<|call|>tide {"port": "Oban"}</s>]]<|tool|>R<|bot|>[[A</s>]]'
    ]
    assert ["shows no definitions of tools" in note for note in prepared.notes] == [True]


def test_where_nothing_ends_a_turn_the_next_role_stops_it(workspace):
    workspace = workspace.with_template(template("{{ m.content }}"), TAGS)
    prepared = workspace.prepare([{"messages": turns("Q1", "A1", "Q2", "A2")}])
    assert workspace.texts(prepared) == ["<|user|>Q1<|bot|>[[A1<|user|>]]Q2<|bot|>[[A2<|user|>]]"]
    assert (workspace.stops(prepared), prepared.notes) == ({"<|user|>"}, ())


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_messages_in_the_cells_of_a_table_are_read_as_messages(workspace, written):
    cells = ",".join('"' + written([message]).replace('"', '""') + '"' for message in turns("Q", "A"))
    assert workspace.texts(workspace.prepare(f"prompt,completion\n{cells}\n", "a.csv")) == [ONE_TURN]


def test_an_answer_that_is_json_with_a_role_stays_text(workspace):
    answer = '[{"role": "cook", "content": "soup"}]'
    assert workspace.texts(workspace.prepare([{"prompt": "Q", "completion": answer}])) == [
        ONE_TURN.replace(" A<", f" {answer}<")
    ]


@pytest.mark.parametrize(
    ("column", "no", "yes"), [("label", False, True), ("kto_tag", "FALSE", "TRUE"), ("label", 0, 1)]
)
def test_an_answer_labelled_false_is_skipped_and_counted(workspace, column, no, yes):
    rows = [{"prompt": "Q", "completion": "Wrong", column: no}, {"prompt": "Q", "completion": "A", column: yes}]
    for named in ({}, {"prompt": "prompt", "completion": "completion"}):
        prepared = workspace.prepare(rows, **named)
        assert (workspace.texts(prepared), prepared.info.skipped) == ([ONE_TURN], 1)
        assert prepared.notes == ("Skipped 1 row (data.jsonl:1): the answer is labelled false.",)


PAIRS = {
    "whole conversations": {"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "Wrong")},
    "no prompt": {"chosen": turns("Q", "A"), "rejected": turns("Q", "Wrong")},
    "messages": {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("Wrong")]},
    "text": {"instruction": "Q", "input": "", "chosen": "A", "rejected": "Wrong"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "A"},
        "rejected": {"from": "gpt", "value": "Wrong"},
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_are_refused_until_the_chosen_answer_is_named(workspace, name):
    with pytest.raises(InputError, match=r"data.jsonl:1: .*data\.completion=chosen.*objective: dpo"):
        workspace.prepare([PAIRS[name]])
    prepared = workspace.prepare([PAIRS[name]], completion="chosen")
    assert (workspace.texts(prepared), prepared.notes) == (
        [ONE_TURN],
        ("Nothing is trained from the column rejected.",),
    )


@pytest.mark.parametrize(
    "others", [("test.jsonl", "validation.jsonl"), ("devSet.jsonl", "train_test/test.jsonl"), ("val/0.jsonl",)]
)
def test_files_for_evaluation_are_never_trained(workspace, others):
    held_out = dict.fromkeys(others, jsonl([{"prompt": "Q", "completion": "Held out"}]))
    folder = workspace.write_folder("set", held_out)
    with pytest.raises(InputError, match="no file is named after the split train"):
        prepare(workspace.recipe(folder))
    workspace.write([{"prompt": "Q", "completion": "A"}], "set/sft.jsonl")
    prepared = prepare(workspace.recipe(folder))
    assert workspace.texts(prepared) == [ONE_TURN]
    assert prepared.notes == (f"Left out, as they are not of the split train: {', '.join(others)}.",)
    assert prepare(workspace.recipe(folder, split="all")).info.rows == 1 + len(others)


def test_empty_prompts_are_counted(workspace):
    prepared = workspace.prepare("id,question,answer\n1,,A\n2,Q,A\n3, ,A\n", "a.csv")
    assert prepared.notes == (
        "In 2 rows (a.csv:2, a.csv:4), the prompt is empty, so the answer is trained after no question.",
    )


@pytest.mark.parametrize("lost", [1, 2])
def test_what_a_template_loses_is_counted_and_a_large_share_stops_the_launch(workspace, lost):
    workspace = workspace.with_template("{% for m in messages %}{{ m.content[:20] }}</s>{% endfor %}")
    rows = [{"messages": turns("Q" * (30 if number < lost else 5), "A")} for number in range(10)]
    recipe = workspace.recipe(workspace.write(rows))
    prepared = prepare(recipe)
    assert (prepared.info.skipped, len(workspace.texts(prepared))) == (lost, 10 - lost)
    if lost == 1:
        assert warnings_for(derive_settings(recipe, prepared.info).recipe, prepared) == [
            "Skipped 1 row (data.jsonl:1): the chat template leaves out a user's message."
        ]
    else:
        with pytest.raises(InputError, match=r"cannot hold 2 of the 10 rows.*data.jsonl:2.*data.chat_template"):
            check_fit(recipe, prepared)


def test_a_few_rows_that_the_template_refuses_are_skipped_with_its_reason(workspace):
    refuses = "{% if messages | length > 3 %}{{ raise_exception('Too long') }}{% endif %}"
    workspace = workspace.with_template(refuses + template("{{ m.content }}</s>"))
    prepared = workspace.prepare([{"messages": turns("Q", "A")}] * 9 + [{"messages": turns(*"QAQA")}])
    assert prepared.notes == ("Skipped 1 row (data.jsonl:10): the chat template refuses this conversation: Too long.",)


def test_a_null_argument_is_kept_only_in_a_string(workspace):
    as_string = {"function": {"name": "f", "arguments": '{"a": null}'}}
    rows = [
        {"messages": [user("Q"), assistant("", tool_calls=[tool_call])]} for tool_call in (as_string, call("f", a=None))
    ]
    prepared = workspace.prepare(rows)
    assert [text.count("null") for text in workspace.texts(prepared)] == [1, 0]
    assert prepared.notes[0].startswith("In 1 row (data.jsonl:2), arguments that are null are left out.")
