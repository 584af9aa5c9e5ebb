"""The ways in which chat templates write a tool call, and the parser that vLLM and Ollama have for each."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class CallStyle:
    """One way to write a call. An empty name means that the program has no such parser."""

    pattern: str  # This matches a template's rendering of `PROBE_CALL`, from the end of the user's text.
    vllm_tools: str = ""
    vllm_reasoning: str = ""
    # Ollama parses a call in JSON by itself, if its template shows the text that opens one.
    ollama_tag: str = ""
    ollama_parser: str = ""
    ollama_thinking_parser: str = ""  # This replaces `ollama_parser` for a model that reasons.
    # Ollama's own renderer is named only where the definitions of tools are not JSON, which a Go template cannot write.
    ollama_renderer: str = ""


TAGGED_JSON = CallStyle(r'<tool_call>\s*\{"name"', "hermes", "qwen3", ollama_tag="<tool_call>")
_XML = r"<tool_call>\s*<function="
# The first style that matches counts.
CALL_STYLES = (
    TAGGED_JSON,
    CallStyle(r'<\|end_header_id\|>\s*\{"name": "\w+", "parameters"', "llama3_json", ollama_tag="{"),
    CallStyle(r"<\|header_end\|>\s*\[\w+\(", "llama4_pythonic"),
    CallStyle(rf"<think></think>\s*{_XML}", "qwen3_coder", "nemotron_v3"),
    CallStyle(rf"</think>\s*{_XML}", "qwen3_coder", "qwen3", "", "qwen3-coder", "qwen3.5"),
    CallStyle(_XML, "qwen3_coder", ollama_parser="qwen3-coder", ollama_renderer="qwen3-coder"),
    CallStyle(r"<assistant>.*<arg_key>", "poolside_v1", "poolside_v1"),
    CallStyle(r"<tool_call>\w+\s*<arg_key>", "glm47", "glm47", ollama_thinking_parser="glm-4.7"),
    CallStyle(r"<\|tool_call>call:", "gemma4", "gemma4", "", "gemma4-no-thinking", "gemma4", "gemma4"),
    CallStyle(r"\[TOOL_CALLS\]\w+\[ARGS\]", "mistral", "mistral", ollama_parser="ministral"),
    CallStyle(r"\[TOOL_CALLS\]", "mistral"),
    CallStyle(r" to=functions\.", "openai", "openai_gptoss"),
    CallStyle(r"<\|tool_call_start\|>", "lfm2", ollama_parser="lfm2", ollama_thinking_parser="lfm2-thinking"),
    CallStyle(r"<function_calls>\w+\(", "olmo3", ollama_parser="olmo3"),
    CallStyle("<\uff5cDSML\uff5c calls>", "deepseek_v41", "deepseek_v41"),
    CallStyle("<\uff5ctool\u2581sep\uff5c>\\{", "deepseek_v31", "deepseek_v3"),
    CallStyle(r"<\|content_invoke_tool_json\|>", "inkling", "inkling"),
    CallStyle(r"<atem:function_calls>", "muse", "muse"),
)
UNKNOWN_STYLE = CallStyle("")


def style_of(rendered_call: str) -> CallStyle:
    return next((style for style in CALL_STYLES if re.search(style.pattern, rendered_call, re.DOTALL)), UNKNOWN_STYLE)
