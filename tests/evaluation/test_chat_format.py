"""Tests that a server's template gives the prompts that training gave, and that its answers are parsed."""

import numpy as np
import pytest
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import render_jinja_template

from orchestrator.data.chat.dialect import Spelling
from orchestrator.data.formats.row import Row
from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.tokenizing.encoder import Encoder
from orchestrator.evaluation.chat_format import ChatFormat
from orchestrator.evaluation.fallback_template import fallback_prelude
from orchestrator.recipe.schema import DataSource
from tests.data.real_templates import TOKENS, RealTemplate
from tests.trainers.inference.chats import (
    ANSWER,
    CALLING,
    CALLS,
    PLAIN_CHATS,
    RESULTS,
    TEMPLATES,
    TOOL_CHATS,
    TOOLS,
    USER,
    chat_format,
)

WITH_FALLBACKS = ["smollm2", "gemma", "gemma3", "llama3", "mistral", "phi4", "lfm2", "smolvlm", "olmo3_think"]


@pytest.mark.parametrize("name", WITH_FALLBACKS)
def test_a_template_that_knows_no_tools_is_served_with_the_forms_that_were_trained(name):
    chat, key = chat_format(name, trained_reasoning=True), "reasoning_content"
    spelling = Spelling(parts=chat.dialect().spelling.parts, reasoning_key=key, call_reasoning_key=key)
    reasoned = [USER, CALLING._replace(reasoning="Hmm."), RESULTS[0], ANSWER._replace(reasoning="Aha."), USER]
    for turns, tools in [
        (reasoned, TOOLS),
        *((turns, None) for turns in PLAIN_CHATS),
        *((turns, TOOLS) for turns in TOOL_CHATS),
    ]:
        messages, source = [list(map(spelling.message, turns))], chat.templates()["default"]
        rendered = render_jinja_template(messages, tools, chat_template=source, add_generation_prompt=True, **TOKENS)
        assert rendered[0][0] == chat.prompt(turns, tools or ()) != ""


def test_a_template_that_lacks_nothing_is_served_as_it_is():
    assert fallback_prelude(chat_format("qwen3").dialect()) == ""


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "qwen2_5", "qwen3", "qwen3_thinking_2507", "olmo3_think"])
def test_the_response_template_parses_what_was_trained(name):
    calls = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in CALLS]
    answer = {"role": "assistant", "reasoning_content": "Let me think.", "content": "Here.", "tool_calls": calls}
    row = {"tools": TOOLS, "messages": [{"role": "user", "content": "Is <think> a tag?"}, answer]}
    ((prompt, written),), _, _ = RealTemplate(name).trained_answers(row)
    parsed = parse_response(written, chat_format(name).response_template, prefix=prompt)
    assert parsed == {"role": "assistant", "thinking": "Let me think.", "content": "Here.", "tool_calls": calls}


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_nothink", "qwen3_5_think", "gemma4", "gptoss"])
@pytest.mark.parametrize("reasoning", ["", "Let me think."])
def test_the_training_rows_show_whether_reasoning_was_trained(name, reasoning):
    tokenizer, fields = RealTemplate(name).tokenizer, {"prompt": "Hi", "completion": "Hello.", "reasoning": reasoning}
    chunk = Encoder(tokenizer, 10_000).rows([Row("a:1", fields), Row("a:2", fields)], DataSource(path="a"))
    chat = ChatFormat.of(tokenizer.files, [PackedSequence.from_flagged(np.concatenate(list(chunk.examples())))])
    ((trained_prompt, _),), _, _ = RealTemplate(name).trained_answers(fields)
    assert chat.trained_reasoning == bool(reasoning)
    assert chat.prompt([USER._replace(text="Hi")]) == trained_prompt


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think", "gemma4", "gptoss", "llama3_1", "glm4_7"])
@pytest.mark.parametrize("calls", [[], [{"name": "first", "arguments": {"a": "x"}}]])
def test_the_training_rows_show_whether_calls_were_trained(name, calls):
    answer = {"role": "assistant", "content": "" if calls else "Hello.", "tool_calls": calls}
    fields, tokenizer = {"messages": [{"role": "user", "content": "Hi"}, answer]}, RealTemplate(name).tokenizer
    (example,) = Encoder(tokenizer, 10_000).rows([Row("a:1", fields)], DataSource(path="a")).examples()
    assert ChatFormat.of(tokenizer.files, [PackedSequence.from_flagged(example)]).trained_calls == bool(calls)


def test_every_real_template_but_the_first_deepseeks_has_a_parser_for_its_calls():
    lacking = [name for name in TEMPLATES if not chat_format(name).call_style.vllm_tools]
    assert all(name.startswith(("deepseek_r1", "deepseekv3")) for name in lacking)
