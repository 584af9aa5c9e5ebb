"""Writes Jinja that rewrites a conversation as `orchestrator.data.chat.fallbacks` did for training.

A template that knows no tools would otherwise drop them at inference, although the model was trained to see them. Each
part below replaces `messages`, and uses only what Jinja2 and llama.cpp's own engine share.
"""

import json

from orchestrator.data.chat.dialect import Dialect

_TEXT = """
{% macro orch_text(content) %}
{% if content is string %}{{ content }}{% elif content %}{% for part in content %}{{ part.text }}{% endfor %}{% endif %}
{% endmacro %}
{% set orch = namespace(messages=[], waiting='', text='', role='') %}
"""
_TOOLS_IN_SYSTEM = """
{% if tools %}
{% set orch.text = 'Tools: ' + tools | tojson %}
{% if messages[0].role == 'system' %}
{% set orch.text = orch_text(messages[0].content) + '\\n' + orch.text %}
{% set messages = messages[1:] %}
{% endif %}
{% set messages = [{'role': 'system', 'content': CONTENT}] + messages %}
{% set tools = none %}
{% endif %}
"""
_CALLS_AS_TEXT = """
{% if message.tool_calls %}
{% set orch.text = orch_text(message.content) %}
{% for call in message.tool_calls %}
{% set given = call.function.arguments %}
{% set orch.text = orch.text + ('\\n' if orch.text else '') + '<tool_call>{"name": ' + call.function.name | tojson %}
{% set orch.text = orch.text + ', "arguments": ' + (given if given is string else given | tojson) + '}</tool_call>' %}
{% endfor %}
{% set answer = {'role': 'assistant', 'content': CONTENT, 'reasoning_content': message.reasoning_content or ''} %}
{% set orch.messages = orch.messages + [answer] %}
"""
# llama.cpp learns from this part, too, how to tell an answer's reasoning from the rest.
_REASONING_IN_TAGS = """
{% if message.reasoning_content and IS_SHOWN %}
{% set orch.text = OPENING + message.reasoning_content | trim + CLOSING + orch_text(message.content) %}
{% set calls = message.tool_calls or none %}
{% set answer = {'role': 'assistant', 'content': CONTENT} %}
{% set answer = {'role': 'assistant', 'content': CONTENT, 'tool_calls': calls} if calls else answer %}
{% set orch.messages = orch.messages + [answer] %}
"""
_RESULTS_AS_USER = """
{% if message.role == 'tool' or (message.role == 'user' and orch.role == 'tool') %}
{% set orch.text = orch_text(message.content) %}
{% if message.role == 'tool' %}{% set orch.text = '<tool_response>' + orch.text + '</tool_response>' %}{% endif %}
{% if orch.role == 'tool' %}
{% set orch.text = orch_text(orch.messages[-1].content) + '\\n' + orch.text %}
{% set orch.messages = orch.messages[:-1] %}
{% endif %}
{% set orch.messages = orch.messages + [{'role': 'user', 'content': CONTENT}] %}
"""
_SYSTEM_IN_USER = """
{% if message.role == 'system' %}
{% set orch.waiting = orch.waiting + orch_text(message.content) + '\\n\\n' %}
{% elif message.role == 'user' and orch.waiting %}
{% set orch.text = orch.waiting + orch_text(message.content) %}
{% set orch.waiting = '' %}
{% set orch.messages = orch.messages + [{'role': 'user', 'content': CONTENT}] %}
"""
# This loop goes around each of the last four parts, and keeps the messages that the part does not rewrite.
_EACH_MESSAGE = """
{% set orch.messages = [] %}
{% set orch.role = '' %}
{% for message in messages %}
REWRITE
{% else %}
{% set orch.messages = orch.messages + [message] %}
{% endif %}
{% set orch.role = message.role %}
{% endfor %}
{% set messages = orch.messages %}
"""


def fallback_prelude(dialect: Dialect, *, with_reasoning: bool = False) -> str:
    """Returns the Jinja to put before a template. It writes no text, and is empty if the template lacks nothing."""
    opening, closing = map(json.dumps, dialect.thought_marks)
    in_tags = _REASONING_IN_TAGS.replace("OPENING", opening).replace("CLOSING", closing)
    # A model that knows reasoning was trained without that of its earlier answers.
    in_tags = in_tags.replace("IS_SHOWN", "loop.last" if dialect.knows_think_tags else "true")
    has_reasoning_key = bool(dialect.spelling.reasoning_key or dialect.spelling.call_reasoning_key)
    rewrites = {
        _CALLS_AS_TEXT: dialect.writes_calls,
        in_tags: has_reasoning_key or not with_reasoning,
        _RESULTS_AS_USER: dialect.writes_results,
        _SYSTEM_IN_USER: dialect.has_system,
    }
    parts = [] if dialect.defines_tools or dialect.writes_calls else [_TOOLS_IN_SYSTEM]
    parts += [_EACH_MESSAGE.replace("REWRITE", rewrite) for rewrite, is_known in rewrites.items() if not is_known]
    content = "[{'type': 'text', 'text': orch.text}]" if dialect.spelling.parts else "orch.text"
    return "".join([_TEXT, *parts]).replace("\n", "").replace("CONTENT", content) if parts else ""
