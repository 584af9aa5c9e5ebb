"""Tests that only answers and their end-of-turn token are trained, whatever the template."""

import re

import pytest

from orchestrator.messages.errors import InputError
from tests.data.templates import CALL, CHAT, TEMPLATES, TRAINED, TRAINED_WITH_TOOLS, WITH_TOOLS
from tests.data.workspace import turns


def trained_texts(workspace, row, **data):
    return re.findall(
        r"\[\[(.*?)\]\]",
        "".join(sorted(workspace.texts(workspace.prepare([row], **data)), key=_count_turns)),
        re.DOTALL,
    )


def _count_turns(text):
    return text.count("[INST]") + text.count("<|head|>")


@pytest.mark.parametrize("style", TEMPLATES)
def test_each_style_of_template_trains_only_the_answers(workspace, style):
    assert trained_texts(workspace.with_template(TEMPLATES[style]), CHAT) == TRAINED[style]


@pytest.mark.parametrize("style", TRAINED_WITH_TOOLS)
def test_tool_calls_are_trained_and_their_results_are_not(workspace, style):
    assert trained_texts(workspace.with_template(TEMPLATES[style]), WITH_TOOLS) == TRAINED_WITH_TOOLS[style]


def test_a_template_without_tool_support_still_gets_the_tools_and_their_calls(workspace):
    workspace = workspace.with_template(TEMPLATES["trailing"])
    assert trained_texts(workspace, WITH_TOOLS) == [
        f"<tool_call>{CALL}</tool_call><|eot|>",
        "Yes<|eot|>",
        "Welcome<|eot|>",
    ]
    prepared = workspace.prepare([WITH_TOOLS])
    assert workspace.texts(prepared)[0].startswith('<|head|>system\nTools: [{"type"')
    assert "knows no tools" in prepared.notes[0]


def test_a_turn_may_end_with_two_tokens(workspace):
    template = "{% for m in messages %}{{ m.content + '<|eot|></s>\\n' }}{% endfor %}"
    assert trained_texts(workspace.with_template(template), {"messages": turns("Q", "A")}) == ["A<|eot|></s>"]


def test_a_template_with_no_end_token_is_pointed_out(workspace):
    workspace = workspace.with_template("{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}")
    assert "stopping is not trained" in workspace.prepare([CHAT]).notes[0]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATES["llama2"], r"data.jsonl:2: the chat template .* Roles must alternate"),
        ("{% for m in messages %}{{ m.role + eos_token }}{% endfor %}", "leaves out the text of answers"),
        ("{% for %}", "is not valid Jinja"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_explained(workspace, template, message):
    with pytest.raises(InputError, match=message):
        workspace.with_template(template).prepare([CHAT, {"messages": turns("Q") + turns("Q", "A")}])
