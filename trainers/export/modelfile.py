"""Writes Ollama's Modelfile for a whole model. Ollama runs no Jinja, and would otherwise guess a chat template."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise

from orchestrator.data.chat.dialect import PROBE_ANSWER, PROBE_FOLLOW_UP, PROBE_SYSTEM, PROBE_USER
from orchestrator.data.rows.turns import Turn
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError

MODELFILE = "Modelfile"
_TEMPLATE = (
    "{{ if .System }}{{ BEFORE_SYSTEM }}{{ .System }}{{ AFTER_SYSTEM }}{{ else }}{{ START }}{{ end }}"
    "{{ range $at, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $at)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ PROMPT }}{{ else }}{{ AFTER_USER }}{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ AFTER_ANSWER }}{{ end }}{{ end }}{{ end }}'
)


def modelfile(tokenizer_files: Mapping[str, bytes], stop_tokens: Iterable[int]) -> str:
    """Returns the Modelfile's text.

    Its Go template renders system, user and assistant messages as the export's chat template does, but not tool calls.
    """
    tokenizer, lines = ModelTokenizer("the export", dict(tokenizer_files)), ["FROM ."]
    with suppress(InputError):  # A run on plain text may have a chat template that does not work.
        if "default" in tokenizer.chat_templates and (template := _go_template(tokenizer)):
            lines.append(f'TEMPLATE """{template}"""')
    stops = filter(None, map(tokenizer.backend.id_to_token, stop_tokens))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: ModelTokenizer) -> str | None:
    """Translates the chat template by rendering probe messages. Returns None if the template drops one of them."""
    dialect = tokenizer.renderer(tools=False).dialect

    def text_around(*turns: Turn) -> list[str]:
        """Returns what the template writes before, between and after these messages, or nothing if it loses one."""
        text = dialect.try_render(*turns, prompt=True) + dialect.heading
        spans = [(text.find(turn.text), len(turn.text)) for turn in turns]
        if any(start < 0 for start, _ in spans):
            return []
        return [text[start + size : end] for (start, size), (end, _) in pairwise([(0, 0), *spans, (len(text), 0)])]

    if not (chat := text_around(PROBE_USER, PROBE_ANSWER, PROBE_FOLLOW_UP)):
        return None
    # If the template has no system role, the system text leads the first message.
    around_system = text_around(PROBE_SYSTEM, PROBE_USER) or [chat[0], "\n\n"]
    texts = dict(zip(("START", "AFTER_USER", "AFTER_ANSWER", "PROMPT"), chat, strict=True))
    texts |= {"BEFORE_SYSTEM": around_system[0], "AFTER_SYSTEM": around_system[1]}
    # The texts become Go string literals, so that none of their characters acts as template or Modelfile syntax.
    literals = {name: json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") for name, text in texts.items()}
    return " ".join(literals.get(word, word) for word in _TEMPLATE.split(" "))
