"""Tests every chat template that TRL installs, and checks each prompt against transformers' rendering."""

import json
import re
from datetime import datetime
from itertools import product

import pytest

from tests.data.real_templates import NAMES, TOKENS, RealTemplate
from tests.data.workspace import assistant, call, result, tool, user

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "Speak like a sailor."}
TOOLS = [tool("tide", port="string"), tool("wind", place="string", hours="integer")]
PLAIN = [SYSTEM, user("Where are we?"), assistant("Off Mull."), user("And next?"), assistant("Past Lismore.")]
REASONED = [
    *PLAIN[:2],
    assistant("Off Mull.", reasoning="That light is Duart."),
    PLAIN[3],
    assistant("Past Lismore.", reasoning="We head north."),
]
INLINE = [
    message
    if "reasoning" not in message
    else assistant(f"<think>\n{message['reasoning']}\n</think>\n\n{message['content']}")
    for message in REASONED
]
CALLING = [
    *PLAIN[:2],
    assistant("", tool_calls=[call("tide", port="Oban") | {"id": "call00001"}]),
    result("High at noon", tool_call_id="call00001"),
    assistant("Near Oban."),
    PLAIN[3],
    assistant("", tool_calls=[call("wind", place="Kerrera", hours=17) | {"id": "call00002"}]),
    result("Force five", tool_call_id="call00002"),
    assistant("Reef the sail."),
]
EVERYTHING = [
    *CALLING[:2],
    assistant(
        "One moment.", reasoning="Ask for both.", tool_calls=[*CALLING[2]["tool_calls"], *CALLING[6]["tool_calls"]]
    ),
    CALLING[3],
    CALLING[7],
    assistant("Near Oban.", reasoning="That settles it."),
    {"role": "system", "content": "Night has fallen."},
    *PLAIN[3:],
]
ROWS = {
    "plain": {"messages": PLAIN},
    "reasoned": {"messages": REASONED},
    "inline": {"messages": INLINE},
    "calling": {"messages": CALLING, "tools": TOOLS},
    "everything": {"messages": EVERYTHING, "tools": TOOLS},
}


def required_texts(message):
    """Returns the texts of a message that must appear somewhere in its example."""
    texts = [*re.split(r"\s*</?think>\s*", message["content"]), message.get("reasoning", "")]
    for tool_call in message.get("tool_calls", ()):
        texts += [tool_call["function"]["name"], *map(str, tool_call["function"]["arguments"].values())]
    return list(filter(None, texts))


def prompts_by_transformers(template, messages, tools, settings):
    """Yields the prompt that an application gets, for each way in which it might spell the messages."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def respell(message, key, parts, strings, nulls):
        message = {key if name == "reasoning" else name: value for name, value in message.items()}
        if strings and "tool_calls" in message:
            message["tool_calls"] = [
                tool_call
                | {"function": tool_call["function"] | {"arguments": json.dumps(tool_call["function"]["arguments"])}}
                for tool_call in message["tool_calls"]
            ]
        text = None if nulls and "tool_calls" in message else message["content"]
        return message | {"content": [{"type": "text", "text": text}] if parts else text}

    variables = TOKENS | settings | {"strftime_now": datetime(2025, 1, 1).strftime}
    for key, *spelling in product(("reasoning_content", "thinking"), *[(False, True)] * 3):
        conversation = [respell(message, key, *spelling) for message in messages]
        try:
            yield render_jinja_template(
                [conversation], tools, chat_template=template.source, add_generation_prompt=True, **variables
            )[0][0]
        except Exception:  # The template does not accept this spelling.
            continue


def test_there_are_templates_to_test():
    assert {"qwen3", "gptoss", "glm4moe", "deepseekv3", "llama3_1"} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_lost_and_each_answer_follows_its_real_prompt(name):
    template = RealTemplate(name)
    for kind, row in ROWS.items():
        answers, _, tally = template.trained_answers(row)
        notes, stops, messages = " ".join(tally.notes()), template.stops(tally), row["messages"]
        assert not tally.skipped, (kind, notes)
        trained, everything = "".join(answer for _, answer in answers), "".join(map("".join, answers))
        for message in messages:
            for text in required_texts(message):
                assert text in (trained if message["role"] == "assistant" else everything), (kind, text)
            assert message["role"] == "assistant" or message["content"] not in trained
        assert stops and all(answer.endswith(tuple(stops)) for _, answer in answers), (kind, stops)
        assert all(SYSTEM["content"] in prompt for prompt, _ in answers), kind
        if kind == "inline" or re.search("has no (place|turn)|knows no tools|one call a turn", notes):
            continue  # Part of the row was moved to fit the template, so the prompts differ.
        settings = dict.fromkeys(re.findall(r"(\w+)=True", notes), True)
        places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for at, (prompt, _) in zip(places, answers, strict=True):
            assert prompt in prompts_by_transformers(template, messages[:at], row.get("tools"), settings), (kind, at)


END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


@pytest.mark.parametrize(
    ("name", "kind", "examples", "first", "stops"),
    [
        ("qwen2_5", "plain", 1, "Off Mull.<|im_end|>", {"<|im_end|>"}),
        ("qwen3", "reasoned", 2, "<think>\nThat light is Duart.\n</think>\n\nOff Mull.<|im_end|>", {"<|im_end|>"}),
        ("deepseek_r1_distill", "inline", 2, f"That light is Duart.\n</think>\n\nOff Mull.{END}", {END}),
        ("deepseek_r1_distill", "plain", 2, f"\n</think>\n\nOff Mull.{END}", {END}),
        ("glm4moe", "plain", 1, "\n<think></think>\nOff Mull.<|user|>", {"<|user|>"}),
        ("glm4moe", "calling", 1, None, {"<|user|>", "<|observation|>"}),
        ("gptoss", "plain", 2, "<|channel|>final<|message|>Off Mull.<|return|>", {"<|return|>"}),
        ("gptoss", "calling", 2, None, {"<|return|>", "<|call|>"}),
        ("gemma4", "inline", 2, "<|channel>thought\nThat light is Duart.\n<channel|>Off Mull.<turn|>", {"<turn|>"}),
        ("mistral_large_4", "inline", 1, "[THINK]That light is Duart.[/THINK]Off Mull.</s>", {"</s>"}),
        ("cohere2", "plain", 1, "Off Mull.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", {"<|END_OF_TURN_TOKEN|>"}),
        ("phi3", "plain", 1, "Off Mull.<|end|>", {"<|end|>"}),
        ("llama3_1", "calling", 1, '{"name": "tide", "parameters": {"port": "Oban"}}<|eot_id|>', {"<|eot_id|>"}),
    ],
)
def test_well_known_models_train_the_expected_answer_and_stop_tokens(name, kind, examples, first, stops):
    template = RealTemplate(name)
    answers, count, tally = template.trained_answers(ROWS[kind])
    assert (count, template.stops(tally), first and answers[0][1]) == (examples, stops, first)


def test_a_call_ends_where_the_template_closes_only_a_second_one():
    [(_, answer), *_], _, _ = RealTemplate("deepseek_r1_distill_v2").trained_answers(ROWS["calling"])
    assert answer.endswith(f"call\u2581end\uff5c><\uff5ctool\u2581calls\u2581end\uff5c>{END}")


def test_an_answer_about_think_tags_is_trained_whole():
    text = "Write <think> first and </think> last."
    [(_, answer)], _, _ = RealTemplate("qwen3").trained_answers({"messages": [user("How?"), assistant(text)]})
    assert answer == f"<think>\n\n</think>\n\n{text}<|im_end|>"


@pytest.mark.parametrize("column", [{"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_a_row_can_turn_thinking_off(column):
    [(prompt, answer)], _, tally = RealTemplate("qwen3").trained_answers({"messages": PLAIN[1:3]} | column)
    assert (prompt.endswith("<think>\n\n</think>\n\n"), answer, tally.notes()) == (True, "Off Mull.<|im_end|>", [])


@pytest.mark.parametrize(("name", "unread"), [("gptoss", 1), ("llama3", 2)])
def test_a_setting_that_the_template_never_reads_is_named(name, unread):
    named_settings = {"custom_instructions": SYSTEM["content"], "reasoning_effort": "low"}
    settings = named_settings | {"enable_thinking": False, "xml_tools": []}
    notes = RealTemplate(name).trained_answers({"messages": PLAIN[1:3], "chat_template_kwargs": settings})[2].notes()
    assert [re.search(r"does not read (\w+)", note)[1] for note in notes] == list(named_settings)[:unread]


def test_calls_that_a_template_cannot_hold_are_counted():
    answers, _, tally = RealTemplate("gptoss").trained_answers({"messages": EVERYTHING[:3], "tools": TOOLS})
    assert (answers, tally.unplaced) == ([], 1)
    assert tally.notes() == ["Skipped 1 row (rows.jsonl:1): the chat template leaves out a tool call."]
