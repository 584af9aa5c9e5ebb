"""Provides chat templates in the styles of well-known families, and what each should train of some conversations."""

from tests.data.workspace import turns

TEMPLATES = {
    # The system prompt is folded into the first request, and spaces surround the answer.
    "llama2": """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- for m in messages | rejectattr('role', 'eq', 'system') %}
{%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}{% endif %}
{%- if m.role == 'user' %}
{{- bos_token + '<<INST>> ' + ('<<SYS>>' + system + '<</SYS>> ' if system and loop.first else '') }}
{{- m.content | trim + ' <</INST>>' }}
{%- else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}
{%- endfor %}""",
    # This template has headers and a date, and ends a tool call with a different end token.
    "llama3": """
{{- bos_token + '<|head|>system<|body|>Year ' + strftime_now('%Y')[:2] + '<|eot|>' }}
{%- for m in messages %}
{{- '<|head|>' + m.role + '<|body|>\\n\\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson + '<|eom|>' }}
{%- else %}{{ m.content | trim + '<|eot|>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|body|>\\n\\n' }}{% endif %}""",
    # The system prompt and the tools move to the last request, so no shorter conversation is a prefix.
    "mistral": """
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in messages %}
{%- if m.role == 'user' %}
{{- tools | tojson if tools and m is sameas last else '' }}
{{- '[INST]' + (messages[0].content + '\\n\\n' if m is sameas last and messages[0].role == 'system' else '') }}
{{- m.content + '[/INST]' }}
{%- elif m.tool_calls %}{{ '[CALLS]' + m.tool_calls[0].function | tojson + eos_token }}
{%- elif m.role == 'assistant' %}{{ m.content + eos_token }}
{%- elif m.role == 'tool' %}{{ '[RESULT]' + m.content }}{% endif %}
{%- endfor %}""",
    # Earlier turns lose their reasoning, and the last answer has an end token of its own.
    "rewriting": """
{%- for m in messages %}
{%- set final = loop.last and m.role == 'assistant' %}
{{- '<|head|>' + m.role + '\\n' + (m.content if final else m.content.split('</think>')[-1]) }}
{{- '<|ret|>' if final else '<|eot|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant\\n' }}{% endif %}""",
    # Every conversation ends with the end-of-text token, which is no part of a turn.
    "trailing": """
{%- for m in messages %}{{ '<|head|>' + m.role + '\\n' + m.content + '<|eot|>\\n' }}{% endfor %}
{{- '<|head|>assistant\\n' if add_generation_prompt else eos_token }}""",
    # This template ignores add_generation_prompt.
    "promptless": "{% for m in messages %}{{ m.role + '\\n' + m.content + '<|eot|>\\n' }}{% endfor %}",
    "marked": """
{%- for m in messages %}{{ '<|head|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content + '<|eot|>' }}{% endgeneration %}
{%- else %}{{ m.content + '<|eot|>' }}{% endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant\\n' }}{% endif %}""",
}

CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        *turns("Say yes", "<think>Easy.</think>yes", "yes  2 more?", "<think>Hm.</think>yes, caf\u00e9 \U0001f600"),
    ]
}
FIRST, SECOND = (message["content"] for message in CHAT["messages"][2::2])
TRAINED = {
    "llama2": [f" {FIRST} </s>", f" {SECOND} </s>"],
    "llama3": [f"{FIRST}<|eot|>", f"{SECOND}<|eot|>"],
    "mistral": [f"{FIRST}</s>", f"{SECOND}</s>"],
    "rewriting": [f"{FIRST}<|ret|>", f"{SECOND}<|ret|>"],
    "trailing": [f"{FIRST}<|eot|>", f"{SECOND}<|eot|>"],
    "promptless": [f"{FIRST}<|eot|>", f"{SECOND}<|eot|>"],
    "marked": [f"{FIRST}<|eot|>", f"{SECOND}<|eot|>"],
}

WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "less", "description": "a < b, caf\u00e9"}}],
    "messages": [
        *turns("Is 1 < 2?"),
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": {"name": "less", "arguments": {"b": 2, "a": "<1"}}}],
        },
        {"role": "tool", "content": "true"},
        {"role": "assistant", "content": "Yes"},
        *turns("Thanks", "Welcome"),
    ],
}
CALL = '{"name": "less", "arguments": {"b": 2, "a": "<1"}}'
TRAINED_WITH_TOOLS = {
    "llama3": [f"{CALL}<|eom|>", "Yes<|eot|>", "Welcome<|eot|>"],
    "mistral": [f"[CALLS]{CALL}</s>", "Yes</s>", "Welcome</s>"],
}
