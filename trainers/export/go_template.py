"""Translates a chat template into the Go template that Ollama runs.

A prompt is a series of slots, like a user's text or a tool's name, with fixed text between them. The text between each
two kinds of slot is called a separator here, and is read off prompts that are rendered from probe conversations.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from orchestrator.data.chat.template import to_json
from orchestrator.data.rows.turns import Call, Turn
from orchestrator.evaluation.chat_format import ChatFormat

Slot = tuple[str, str]  # This is a slot's kind, and the probe text that fills it.
Separators = dict[str, str]  # The keys are like "user>answer".

_SYSTEM, _THOUGHT = Turn("system", "Probe0system"), "Probe0thought"
_USER, _ANSWER, _RESULT = Turn("user", "Probe0user"), Turn("assistant", "Probe0answer"), Turn("tool", "Probe0result")
_CALL, _BARE_CALL = Call("probe0call", {"probe0key": "Probe0value", "probe1key": "Probe1value"}), Call("probe1call", {})
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string"} for key in _CALL.arguments}}
_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": "A probe.", "parameters": _PARAMETERS}}
    for call in (_CALL, _BARE_CALL)
]
# A slot of a message after the user's last one has this prefix, since many templates render such messages differently.
_RECENT = "recent "
_TOOL_INDENTS = (None, 2, 4)

# In these parts, `SLOT(kind)` writes the separator before a slot, and notes the slot's kind in `$previous`.
_SLOT = r"""{{ template "separator" (print $mode $previous ">" $when \1) }}{{ $previous = \1 }}"""
_MESSAGES = """
{{ $previous := "start" }}{{ $lastUser := -1 }}{{ $role := "" }}
{{ range $at, $message := .Messages }}{{ if eq $message.Role "user" }}{{ $lastUser = $at }}{{ end }}{{ end }}
{{ $when := "" }}HEADER
{{ range $at, $message := .Messages }}{{ $role = $message.Role }}{{ if gt $at $lastUser }}{{ $when = RECENT }}{{ end }}
{{ if eq $role "user" }}SLOT("user"){{ $message.Content }}
{{ else if eq $role "tool" }}SLOT("result")RESULT
{{ else if eq $role "assistant" }}
{{ if and $message.Thinking KEEPS_THOUGHT }}SLOT("thought"){{ $message.Thinking }}{{ end }}
{{ if or (and $message.Content KEEPS_TEXT) (not $message.ToolCalls) }}SLOT("answer"){{ $message.Content }}{{ end }}CALLS
{{ end }}{{ end }}
{{ $when = "" }}{{ if ne $role "assistant" }}SLOT("end"){{ end }}
"""
_SYSTEM_TEXT = """{{ if .System }}SLOT("system"){{ .System }}{{ end }}"""
_MODE = """
{{ $mode := "" }}{{ if HAS_TOOLS }}{{ $mode = "tools " }}{{ end }}
{{ if and .IsThinkSet (not .Think) HAS_SWITCH }}{{ $mode = print $mode "off " }}{{ end }}
"""
# Ollama's own JSON of a tool puts `required` before `properties`, and nearly all training data has it after them.
_DEFINITIONS = """
{{ range .Tools }}SLOT("tool"){{ $schema := .Function.Parameters }}{{ $required := "" }}
{{ if $schema.Required }}{{ $required = print `,"required":` (json $schema.Required) }}{{ end }}
{{ template "tool" (printf `{"type":"function","function":{"name":%s,"description":%s,"parameters":{"type":"object",
"properties":%s%s}}}` (json .Function.Name) (json .Function.Description) (print $schema.Properties) $required) }}
{{ end }}
"""
_CALLS = """{{ range $message.ToolCalls }}SLOT("name"){{ .Function.Name }}ARGUMENTS{{ end }}"""
_AS_JSON = """SLOT("arguments"){{ template "value" (print .Function.Arguments) }}"""
_AS_PAIRS = """
{{ range $key, $value := .Function.Arguments }}SLOT("key"){{ $key }}SLOT("value")
{{ $type := printf "%T" $value }}{{ if and (eq $type "string") (ne QUOTE `"`) }}{{ print QUOTE $value QUOTE }}
{{ else if and (eq $type "bool") PYTHON_BOOLS }}{{ if $value }}True{{ else }}False{{ end }}
{{ else }}{{ template "value" (json $value) }}{{ end }}{{ end }}
"""
# Go writes JSON without spaces and with HTML's characters escaped. This walks over its bytes, and writes it as Python
# does. `$skip` counts the bytes to leave out by its length, since Go's templates have no arithmetic.
_PYTHON_JSON = """
{{ define "NAME" }}{{ $text := . }}{{ $quoted := false }}{{ $escaped := false }}{{ $skip := "" }}{{ $line := NEWLINE }}
{{ range $at := len $text }}{{ $rest := print (slice $text $at) "     " }}{{ $char := slice $rest 0 1 }}
{{ if $skip }}{{ $skip = slice $skip 1 }}
{{ else if $escaped }}{{ $char }}{{ $escaped = false }}
{{ else if eq (slice $rest 0 6) `\\u003c` }}<{{ $skip = "....." }}
{{ else if eq (slice $rest 0 6) `\\u003e` }}>{{ $skip = "....." }}
{{ else if eq (slice $rest 0 6) `\\u0026` }}&{{ $skip = "....." }}
{{ else if eq $char `"` }}{{ $char }}{{ $quoted = not $quoted }}
{{ else if $quoted }}{{ $char }}{{ $escaped = eq $char `\\` }}
{{ else if eq (slice $rest 0 2) "{}" "[]" }}{{ slice $rest 0 2 }}{{ $skip = "." }}
{{ else if eq $char "{" "[" }}{{ $line = print $line INDENT }}{{ $char }}{{ $line }}
{{ else if eq $char "}" "]" }}{{ $line = slice $line 0 (len (slice $line (len INDENT))) }}{{ $line }}{{ $char }}
{{ else if eq $char "," }},{{ or $line " " }}
{{ else if eq $char ":" }}{{ ": " }}
{{ else }}{{ $char }}{{ end }}{{ end }}{{ end }}
"""


class GoTemplate:
    """The translation of one chat format. It covers tools only `with_tools`, and only if their slots can be found."""

    def __init__(self, chat: ChatFormat, *, with_tools: bool) -> None:
        self._chat = chat
        # A template writes a tool's definition as JSON with some indent, and arguments as JSON or as keys and values.
        self._indent: int | None = None
        self._has_json_arguments, self.has_tools = True, False
        for self._indent, self._has_json_arguments in product(_TOOL_INDENTS, (True, False)) if with_tools else ():
            if self._separators(tools=True) is not None:
                self.has_tools = True
                break

    def text(self, added_bos: str = "") -> str:
        """Returns the template, on one line. `added_bos` is left out at the start of a prompt."""
        old, recent = map(json.dumps, self._keeps_thought)
        header = [_SYSTEM_TEXT, _DEFINITIONS * self.has_tools]
        parts = {
            "HEADER": "".join(reversed(header) if self._has_tools_first else header),
            "CALLS": _CALLS * self.has_tools,
            "ARGUMENTS": _AS_JSON if self._has_json_arguments else _AS_PAIRS,
            "RESULT": '{{ template "value" (json $message.Content) }}'
            if self.has_tools and self._has_json_results
            else "{{ $message.Content }}",
            "QUOTE": _literal(self._quote),
            "PYTHON_BOOLS": json.dumps("True" in self._call_with({"probe0key": True}).partition("probe0key")[2]),
            "KEEPS_THOUGHT": f"(or (and (not $message.ToolCalls) {old}) (and {recent} (or {old} $when)))",
            "KEEPS_TEXT": json.dumps(self._keeps_text_beside_calls),
            "HAS_SWITCH": json.dumps(self._has_switch),
            "HAS_TOOLS": ".Tools" if self.has_tools else "false",  # Ollama offers tools if the template names them.
            "RECENT": _literal(_RECENT),
        }
        body = _MODE + _MESSAGES
        for name, part in parts.items():
            body = body.replace(name, part)
        body = re.sub(r'SLOT\(("\w+")\)', _SLOT, body)
        json_writers = (_json_writer("tool", self._indent) + _json_writer("value", None)) * self.has_tools
        return self._separator_table(added_bos) + (json_writers + body).replace("\n", "") + self._hints()

    @property
    def _has_switch(self) -> bool:
        return bool(self._chat.switch and self._chat.may_reason)

    @cached_property
    def _has_tools_first(self) -> bool:
        """Whether the definitions of tools come before the system text."""
        return _CALL.name in self._chat.prompt([_SYSTEM, _USER], _TOOLS).partition(_SYSTEM.text)[0]

    @cached_property
    def _keeps_text_beside_calls(self) -> bool:
        return _ANSWER.text in self._chat.prompt([_USER, _ANSWER._replace(calls=(_CALL,)), _RESULT], _TOOLS)

    @cached_property
    def _has_json_results(self) -> bool:
        result = _RESULT._replace(text='Probe0"result')
        return to_json(result.text) in self._chat.prompt([_USER, Turn("assistant", calls=(_CALL,)), result], _TOOLS)

    @cached_property
    def _quote(self) -> str:
        """The mark around an argument that is a string, where arguments are written as keys and values."""
        text, number = (self._call_with({"probe0key": value}) for value in ("1234", 1234))
        return text.partition("1234")[0].removeprefix(number.partition("1234")[0])

    def _call_with(self, arguments: dict[str, Any]) -> str:
        """Returns the end of a prompt that has a call with these arguments."""
        call = Turn("assistant", calls=(_CALL._replace(arguments=arguments),))
        return self._chat.prompt([_USER, call, _RESULT], _TOOLS).rpartition(_USER.text)[2]

    def _separator_table(self, added_bos: str) -> str:
        """Returns a Go template that writes the separator for a key. Slots that no probe joins get an empty line."""
        keys_by_text = defaultdict(list)
        for tools, is_off in product(sorted({False, self.has_tools}), sorted({False, self._has_switch})):
            settings = {str(self._chat.switch): False} if is_off else {}
            for key, text in (self._separators(tools=tools, **settings) or {}).items():
                without_bos = text.removeprefix(added_bos) if key.startswith("start>") else text
                keys_by_text[without_bos].append("tools " * tools + "off " * is_off + key)
        branches = "".join(
            f"if eq . {' '.join(map(_literal, keys))} }}}}{{{{ {_literal(text)} }}}}{{{{ else "
            for text, keys in keys_by_text.items()
        )
        return '{{ define "separator" }}{{ ' + branches + '}}{{ "\\n\\n" }}{{ end }}{{ end }}'

    def _hints(self) -> str:
        """Returns a branch that never runs. Ollama reads the marks of reasoning and of a call from its shape."""
        chat, (start, end) = self._chat, self._chat.thought_marks
        is_plain = not any(syntax in start + end for syntax in ('"', "{{"))
        thinking = f"{{{{ if .Thinking }}}}{start}{{{{ .Thinking }}}}{end}{{{{ end }}}}" * (
            chat.may_reason and is_plain
        )
        tag = chat.call_style.ollama_tag * self.has_tools
        calls = f"{{{{ if .ToolCalls }}}}{tag} {{{{ end }}}}" if tag else ""
        return f"{{{{ if false }}}}{{{{ range .Messages }}}}{thinking}{calls}{{{{ end }}}}{{{{ end }}}}"

    @cached_property
    def _keeps_thought(self) -> tuple[bool, bool]:
        """Whether a prompt shows the reasoning of an answer before the user's last message, and of a call after it."""
        call = Turn("assistant", reasoning=_THOUGHT, calls=(_CALL,))
        old = self._chat.prompt([_USER, _ANSWER._replace(reasoning=_THOUGHT), _USER])
        return _THOUGHT in old, _THOUGHT in self._chat.prompt([_USER, call, _RESULT], _TOOLS)

    def _separators(self, *, tools: bool, **settings: bool) -> Separators | None:
        """Returns the separators of all probes that the template takes.

        With `tools`, it returns None if a slot is missing or if a separator varies. Without, the first probe counts.
        """
        separators: Separators = {}
        for system, turns in product(([], [_SYSTEM]), _tool_probes() if tools else _chat_probes()):
            if not (prompt := self._chat.prompt(system + turns, _TOOLS * tools, **settings)):
                continue
            found = _between(prompt, list(self._slots(system + turns, tools)))
            if tools and (found is None or any(separators.setdefault(key, text) != text for key, text in found)):
                return None
            separators = dict(found or ()) | separators
        # A separator that holds a probe's name or an id would need a slot of its own.
        is_complete = "result>end" in separators and not any("probe" in text for text in separators.values())
        return separators if is_complete or not tools else None

    def _slots(self, turns: Sequence[Turn], tools: bool) -> Iterator[Slot]:
        last_user = max(index for index, turn in enumerate(turns) if turn.role == "user")
        keeps_old, keeps_recent = self._keeps_thought
        system = [("system", turn.text) for turn in turns if turn.role == "system"]
        definitions = [("tool", to_json(tool, indent=self._indent)) for tool in _TOOLS * tools]
        yield from definitions + system if self._has_tools_first else system + definitions
        for index, turn in enumerate(turns):
            is_recent = index > last_user
            shows_thought = keeps_recent and (keeps_old or is_recent) if turn.calls else keeps_old
            slots = [("thought", turn.reasoning)] if turn.reasoning and shows_thought else []
            if turn.role == "tool":
                slots.append(("result", to_json(turn.text) if self._has_json_results else turn.text))
            elif turn.role != "system" and turn.text and (self._keeps_text_beside_calls or not turn.calls):
                slots.append(("user" if turn.role == "user" else "answer", turn.text))
            for call in turn.calls:
                quoted = {key: value.join([self._quote] * 2) for key, value in call.arguments.items()}
                pairs = [slot for key, value in quoted.items() for slot in (("key", key), ("value", value))]
                as_json = [("arguments", to_json(call.arguments))]
                slots += [("name", call.name), *(as_json if self._has_json_arguments else pairs)]
            yield from ((_RECENT * is_recent + kind, text) for kind, text in slots)


def _chat_probes() -> list[list[Turn]]:
    reasoned = _ANSWER._replace(reasoning=_THOUGHT)
    return [[_USER], [_USER, _ANSWER, _USER], [_USER, reasoned, _USER], [_ANSWER, _USER], [_USER, _USER]]


def _tool_probes() -> list[list[Turn]]:
    """Returns conversations in which every slot follows every slot that it can, before and after a last question."""
    probes = [[_USER], [_USER, _ANSWER, _USER]]
    for text, reasoning, calls in product(("", _ANSWER.text), ("", _THOUGHT), ((_CALL,), (_BARE_CALL,))):
        rounds = [Turn("assistant", text, reasoning, calls), _RESULT] * 2
        endings: list[list[Turn]] = [[], [_ANSWER._replace(reasoning=reasoning), _USER], [_USER]]
        probes += [[_USER, *rounds, *ending] for ending in endings]
    several = [_USER, Turn("assistant", calls=(_CALL, _BARE_CALL, _CALL)), _RESULT, _RESULT, _RESULT]
    return [*probes, several, [*several, _USER]]


def _between(prompt: str, slots: Sequence[Slot]) -> list[tuple[str, str]] | None:
    """Returns the key and the text of each separator in the prompt, or None if it lacks a slot."""
    found, previous = [], "start"
    for kind, text in slots:
        before, match, prompt = prompt.partition(text)
        if not match:
            return None
        found.append((f"{previous}>{kind}", before))
        previous = kind.removeprefix(_RECENT)
    return [*found, (f"{previous}>end", prompt)]


def _json_writer(name: str, indent: int | None) -> str:
    spaces, newline = _literal(" " * (indent or 0)), _literal("\n" if indent else "")
    return _PYTHON_JSON.replace("NAME", name).replace("NEWLINE", newline).replace("INDENT", spaces)


def _literal(text: Any) -> str:
    """Returns a Go string literal, in which no character acts as the syntax of a template or a Modelfile."""
    escaped = json.dumps(text.replace("\\", "\0"), ensure_ascii=False)
    return escaped.replace('\\"', "\\x22").replace("\\u0000", "\\x5c")
