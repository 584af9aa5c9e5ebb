"""Writes Ollama's Modelfile for a whole model. Ollama would otherwise guess a chat template and penalise repeats."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer

from orchestrator.data.chat.dialect import PROBE_USER
from orchestrator.evaluation.chat_format import ChatFormat
from trainers.export.blueprint import Origin
from trainers.export.go_template import GoTemplate

MODELFILE = "Modelfile"
# These map keys of generation_config.json to Ollama's names. They count only if the config asks for sampling.
_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def modelfile(origin: Origin, stop_tokens: Iterable[int], source: str = ".", *, added_bos: str = "") -> str:
    """Returns the text of a Modelfile for the model at `source`.

    `added_bos` is the token that Ollama puts before every prompt by itself, if it puts any.
    """
    lines = [f"FROM {source}"]
    if chat := ChatFormat.of(origin.tokenizer_files, origin.sample):
        lines += _chat_lines(chat, added_bos)
    stops = filter(None, map(Tokenizer.from_buffer(origin.tokenizer_files["tokenizer.json"]).id_to_token, stop_tokens))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(origin.blueprint.generation or {}).items()]
    return "\n".join(lines) + "\n"


def takes_tools(chat: ChatFormat) -> bool:
    """Returns whether Ollama can show this model tools, and parse its calls."""
    return bool(chat.call_style.ollama_renderer) or GoTemplate(chat, with_tools=_parses_calls(chat)).has_tools


def _chat_lines(chat: ChatFormat, added_bos: str) -> list[str]:
    if renderer := chat.call_style.ollama_renderer:
        if renderer == "gemma4" and chat.prompt([PROBE_USER], enable_thinking=False).endswith(chat.thought_marks[1]):
            renderer = "gemma4-large"  # These models' prompts end with an empty thought.
        return [f"RENDERER {renderer}", f"PARSER {_parser(chat)}"]
    template = GoTemplate(chat, with_tools=_parses_calls(chat))
    parser = [f"PARSER {_parser(chat)}"] if template.has_tools and _parser(chat) else []
    return [f'TEMPLATE """{template.text(added_bos)}"""', *parser]


def _parser(chat: ChatFormat) -> str:
    """Returns the name of Ollama's parser for the model's answers, or "" for the one that goes by the template."""
    style, reasons = chat.call_style, chat.trained_reasoning or chat.always_reasons or any(chat.settings.values())
    return style.ollama_thinking_parser if reasons and style.ollama_thinking_parser else style.ollama_parser


def _parses_calls(chat: ChatFormat) -> bool:
    return bool(chat.call_style.ollama_tag or _parser(chat))


def _sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    """Returns the sampling settings that the model's own config has. A penalty that it lacks is turned off."""
    wanted = {name: generation.get(key) for key, name in _SAMPLING.items() if generation.get("do_sample")}
    wanted["repeat_penalty"] = generation.get("repetition_penalty") or 1
    return {name: value for name, value in wanted.items() if isinstance(value, int | float)}
