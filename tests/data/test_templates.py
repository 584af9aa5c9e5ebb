"""Only answers and their end-of-turn token are trained, whatever the template."""

import re

import pytest

from orchestrator.messages.errors import InputError
from tests.data.kit import turns
from tests.data.templates import CALL, CHAT, TEMPLATES, TRAINED, TRAINED_WITH_TOOLS, WITH_TOOLS


def trained(kit, row, **data):
    return re.findall(r"\[\[(.*?)\]\]", "".join(sorted(kit.texts(kit.prepare([row], **data)), key=_turns)), re.DOTALL)


def _turns(text):
    return text.count("[INST]") + text.count("<|head|>")


@pytest.mark.parametrize("style", TEMPLATES)
def test_answers_are_found(kit, style):
    assert trained(kit.with_template(TEMPLATES[style]), CHAT) == TRAINED[style]


@pytest.mark.parametrize("style", TRAINED_WITH_TOOLS)
def test_tool_calls_are_trained_and_their_results_are_not(kit, style):
    assert trained(kit.with_template(TEMPLATES[style]), WITH_TOOLS) == TRAINED_WITH_TOOLS[style]


def test_a_template_that_knows_no_tools_loses_none(kit):
    kit = kit.with_template(TEMPLATES["trailing"])
    assert trained(kit, WITH_TOOLS) == [f"<tool_call>{CALL}</tool_call><|eot|>", "Yes<|eot|>", "Welcome<|eot|>"]
    prepared = kit.prepare([WITH_TOOLS])
    assert kit.texts(prepared)[0].startswith('<|head|>system\nTools: [{"type"')
    assert "knows no tools" in prepared.notes[0]


def test_a_turn_may_end_with_two_tokens(kit):
    template = "{% for m in messages %}{{ m.content + '<|eot|></s>\\n' }}{% endfor %}"
    assert trained(kit.with_template(template), {"messages": turns("Q", "A")}) == ["A<|eot|></s>"]


def test_a_template_with_no_end_token_is_pointed_out(kit):
    kit = kit.with_template("{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}")
    assert "stopping is not trained" in kit.prepare([CHAT]).notes[0]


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
def test_a_template_that_fails_is_explained(kit, template, message):
    with pytest.raises(InputError, match=message):
        kit.with_template(template).prepare([CHAT, {"messages": turns("Q") + turns("Q", "A")}])
