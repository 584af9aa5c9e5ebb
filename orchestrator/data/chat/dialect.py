"""What a chat template can write and how it wants it spelled, found by trying it on made-up conversations."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from orchestrator.data.chat.template import ChatTemplate, Message, TemplateRefused, to_json
from orchestrator.data.rows.turns import Call, Turn

RULE = Turn("system", "Probe0rule")
ASK = Turn("user", "Probe1ask")
ANSWER = Turn("assistant", "Probe2answer")
AGAIN = Turn("user", "Probe3again")
CALL = Turn("assistant", calls=(Call("probe4call", {"key": "Probe5value"}, "call00001"),))
TWO_CALLS = CALL._replace(calls=(Call("probe6call", {"key": "Probe7value"}, "call00002"), *CALL.calls))
RESULT = Turn("tool", "Probe8result", call_id="call00001")
_REASON = "Probe9reason"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe4call", "description": "Probe", "parameters": _PARAMETERS}}
_REASONING_KEYS: tuple[str, ...] = ("reasoning_content", "thinking", "reasoning", "thought")
_SWITCHES: tuple[dict[str, Any], ...] = ({}, {"enable_thinking": True}, {"thinking": True})
THINK = ("<think>\n", "\n</think>\n\n")


@dataclass(frozen=True)
class Spelling:
    parts: bool = False  # Content is a list of typed parts.
    string_arguments: bool = False
    null_content: bool = False  # Calls are written only where the content is None.
    reasoning_key: str = ""  # Of an answer.
    call_reasoning_key: str = ""  # Of a turn with calls.

    def key_for(self, turn: Turn) -> str:
        return self.call_reasoning_key if turn.calls else self.reasoning_key

    def message(self, turn: Turn) -> Message:
        text = turn.text if turn.forgotten else turn.thought + turn.text
        message: Message = {"role": turn.role, "content": [{"type": "text", "text": text}] if self.parts else text}
        if turn.reasoning and (key := self.key_for(turn)):
            message[key] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = [self._call(call) for call in turn.calls]
            if self.null_content:
                message["content"] = None
        if turn.name:
            message["name"] = turn.name
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        return message

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = to_json(call.arguments) if self.string_arguments else call.arguments
        identity = {"id": call.id} if call.id else {}
        return identity | {"type": "function", "function": {"name": call.name, "arguments": arguments}}


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.spelling = Spelling()
        if ASK.text not in self.tried(ASK, prompt=True) and ASK.text in self.tried(ASK, prompt=True, parts=True):
            self.spelling = Spelling(parts=True)
        self.writes_calls = self._learn_calls()
        self.spelling = replace(
            self.spelling,
            reasoning_key=self._reasoning_key(ANSWER),
            call_reasoning_key=self._reasoning_key(CALL) if self.writes_calls else "",
        )

    def tried(
        self, *turns: Turn, prompt: bool = False, settings: Mapping[str, Any] | None = None, **spelling: Any
    ) -> str:
        """Empty if the template refuses."""
        messages = list(map(replace(self.spelling, **spelling).message, turns))
        tools = {"tools": [_TOOL]} if any(turn.calls for turn in turns) else {}
        try:
            return self.template.render(messages, tools | dict(settings or {}), prompt=prompt)
        except TemplateRefused:
            return ""

    @cached_property
    def has_system(self) -> bool:
        return self._keeps(RULE, ASK, prompt=True)

    @cached_property
    def has_later_system(self) -> bool:
        return self._keeps(RULE, ASK, ANSWER, Turn("system", _REASON), AGAIN, prompt=True)

    @cached_property
    def defines_tools(self) -> bool:
        return CALL.calls[0].name in self.tried(ASK, prompt=True, settings={"tools": [_TOOL]})

    @cached_property
    def writes_results(self) -> bool:
        return self._keeps(ASK, CALL if self.writes_calls else ANSWER, RESULT, prompt=True)

    @cached_property
    def writes_several_calls(self) -> bool:
        text = self.tried(ASK, TWO_CALLS)
        return all(call.arguments["key"] in text for call in TWO_CALLS.calls)

    @cached_property
    def needs_call_ids(self) -> bool:
        nameless = CALL._replace(calls=(CALL.calls[0]._replace(id=""),))
        return self.writes_results and not self._keeps(ASK, nameless, RESULT._replace(call_id=""), prompt=True)

    @cached_property
    def writes_text_beside_calls(self) -> bool:
        return self._keeps(ASK, CALL._replace(text=ANSWER.text))

    @cached_property
    def writes_text_and_reasoning_beside_calls(self) -> bool:
        return self._keeps(ASK, CALL._replace(text=ANSWER.text, reasoning=_REASON), settings=self.thinking)

    @cached_property
    def knows_think_tags(self) -> bool:
        cuts = _REASON not in self.tried(ASK, ANSWER._replace(thought=_REASON.join(THINK)), AGAIN, prompt=True)
        return cuts or "<think>" in self.tried(ASK, prompt=True)

    @cached_property
    def thought_marks(self) -> tuple[str, str]:
        """What goes around reasoning where the template takes none. Some show that only in a turn with calls."""
        if self.spelling.call_reasoning_key:
            without = self.tried(ASK, CALL, settings=self.thinking)
            reasoned = self.tried(ASK, CALL._replace(reasoning=_REASON), settings=self.thinking)
            before, _, after = reasoned.partition(_REASON)
            start = tag_start(before, shared_start(without, before))
            if before[start:] and after.endswith(without[start:]):
                return before[start:], after.removesuffix(without[start:])
        return THINK

    @cached_property
    def written_thought_marks(self) -> tuple[str, str] | None:
        """Returns the marks that it writes before and after an answer's reasoning, if it writes any."""
        turn = ANSWER._replace(
            reasoning=_REASON, thought="" if self.spelling.reasoning_key else _REASON.join(self.thought_marks)
        )
        before, _, after = self.tried(ASK, turn, settings=self.thinking).partition(_REASON)
        end, found, _ = after.partition(ANSWER.text)
        if not found and self.thought_marks != THINK:  # It writes reasoning only beside calls.
            return self.thought_marks[0].strip(), self.thought_marks[1].strip()
        prompt = self.tried(ASK, prompt=True, settings=self.thinking)
        # Where the prompt has begun the thought, the mark is the prompt's last tag.
        start = (
            before[tag_start(before, shared_start(prompt, before)) :].strip()
            or before[max(before.rfind("<"), before.rfind("[")) :].strip()
        )
        return (start, end.strip()) if found and start and end.strip() else None

    @cached_property
    def thinking(self) -> dict[str, Any]:
        """The setting under which the prompt lets the model reason, where the default one does not."""
        key = self.spelling.reasoning_key
        turn = ANSWER._replace(reasoning=_REASON, thought="" if key else _REASON.join(THINK))
        prompts = [self.tried(ASK, prompt=True, settings=switch) for switch in _SWITCHES]
        switches = [switch for switch, prompt in zip(_SWITCHES, prompts, strict=True) if prompt != prompts[0]]
        for switch in [_SWITCHES[0]] * bool(key) + switches:
            prompt, whole = self.tried(ASK, prompt=True, settings=switch), self.tried(ASK, turn, settings=switch)
            if whole.startswith(prompt) and _REASON in whole:
                return switch
        return switches[0] if switches else {}

    @cached_property
    def switches(self) -> list[str]:
        """The settings by which the prompt can forbid reasoning."""
        return [
            name
            for switch in _SWITCHES
            for name in switch
            if self.tried(ASK, prompt=True, settings=switch) != self.tried(ASK, prompt=True, settings={name: False})
        ]

    @cached_property
    def heading(self) -> str:
        """Of an answer, for a template that ignores `add_generation_prompt`."""
        prompt, before = self.tried(ASK, prompt=True), self.tried(ASK, ANSWER).partition(ANSWER.text)[0]
        heading = before[len(prompt) :] if prompt == self.tried(ASK) and before.startswith(prompt) else ""
        return heading if heading.strip() else ""

    def _keeps(self, *turns: Turn, **how: Any) -> bool:
        text = self.tried(*turns, **how)
        return bool(text) and all(turn.text in text and turn.reasoning in text for turn in turns)

    def _learn_calls(self) -> bool:
        for null_content, string_arguments in product((False, True), repeat=2):
            text = self.tried(ASK, CALL, null_content=null_content, string_arguments=string_arguments)
            # A template that expects a string prints an object as Python does.
            if CALL.calls[0].arguments["key"] in text and str(CALL.calls[0].arguments) not in text:
                self.spelling = replace(self.spelling, null_content=null_content, string_arguments=string_arguments)
                return True
        return False

    def _reasoning_key(self, turn: Turn) -> str:
        thinking = turn._replace(reasoning=_REASON)
        for switch, key in ((switch, key) for switch in _SWITCHES for key in _REASONING_KEYS):
            if _REASON in self.tried(ASK, thinking, settings=switch, reasoning_key=key, call_reasoning_key=key):
                return key
        return ""

    def spelled(self, turns: Sequence[Turn]) -> list[Message]:
        return list(map(self.spelling.message, turns))


def shared_start(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda index: not other.startswith(one[: index + 1]))


def tag_start(text: str, at: int) -> int:
    """`at`, or the start of the tag that it lies in: `<think>` and `</think>` share a first character."""
    opened = text.rfind("<", 0, at)
    return opened if opened > text.rfind(">", 0, at) else at
