"""Ollama's Modelfile for a whole model. Ollama runs no Jinja, and would guess a template of its own."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise

from orchestrator.data.chat.dialect import AGAIN, ANSWER, ASK, RULE
from orchestrator.data.rows.turns import Turn
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError

MODELFILE = "Modelfile"
_TEMPLATE = (
    "{{ if .System }}{{ BEFORE_SYSTEM }}{{ .System }}{{ AFTER_SYSTEM }}{{ else }}{{ START }}{{ end }}"
    "{{ range $at, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $at)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ PROMPT }}{{ else }}{{ AFTER_USER }}{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ AFTER_ANSWER }}{{ end }}{{ end }}{{ end }}'
)


def modelfile(tokenizer_files: Mapping[str, bytes], stop_tokens: Iterable[int]) -> str:
    """Its template writes system, user and assistant messages as the export's own does. It knows no tools."""
    tokenizer, lines = ModelTokenizer("the export", dict(tokenizer_files)), ["FROM ."]
    with suppress(InputError):  # A run on plain text has not needed its template to work.
        if "default" in tokenizer.own_templates and (template := _go_template(tokenizer)):
            lines.append(f'TEMPLATE """{template}"""')
    stops = filter(None, map(tokenizer.backend.id_to_token, stop_tokens))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: ModelTokenizer) -> str | None:
    dialect = tokenizer.renderer(tools=False).dialect

    def around(*turns: Turn) -> list[str]:
        """Returns what the template writes before, between and after these messages, or nothing if it loses one."""
        text = dialect.tried(*turns, prompt=True) + dialect.heading
        places = [(text.find(turn.text), len(turn.text)) for turn in turns]
        if any(start < 0 for start, _ in places):
            return []
        return [text[start + size : end] for (start, size), (end, _) in pairwise([(0, 0), *places, (len(text), 0)])]

    if not (chat := around(ASK, ANSWER, AGAIN)):
        return None
    ruled = around(RULE, ASK) or [chat[0], "\n\n"]  # Without a system role, its text leads the first message.
    texts = dict(zip(("START", "AFTER_USER", "AFTER_ANSWER", "PROMPT"), chat, strict=True))
    texts |= {"BEFORE_SYSTEM": ruled[0], "AFTER_SYSTEM": ruled[1]}
    # As Go's string literals, so that no character of theirs can act as part of the template or of the Modelfile.
    literals = {name: json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") for name, text in texts.items()}
    return " ".join(literals.get(word, word) for word in _TEMPLATE.split(" "))
