"""Find out what a chat template supports, which input it expects and how it ends a turn.

Everything is found by rendering made-up "probe" conversations, and searching the result for their texts.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from orchestrator.data.chat.template import ChatTemplate, Message, TemplateRefused, to_json
from orchestrator.data.rows.turns import IMAGE_MARK, Call, Turn

# Each probe turn has a unique text, which can be searched for in what the template writes.
PROBE_SYSTEM = Turn("system", "Probe0rule")
PROBE_USER = Turn("user", "Probe1ask")
PROBE_ANSWER = Turn("assistant", "Probe2answer")
PROBE_FOLLOW_UP = Turn("user", "Probe3again")
PROBE_CALL = Turn("assistant", calls=(Call("probe4call", {"key": "Probe5value"}, "call00001"),))
PROBE_TWO_CALLS = PROBE_CALL._replace(
    calls=(Call("probe6call", {"key": "Probe7value"}, "call00002"), *PROBE_CALL.calls)
)
PROBE_RESULT = Turn("tool", "Probe8result", call_id="call00001")
_PROBE_REASONING = "Probe9reason"
_PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe4call", "description": "Probe", "parameters": _PROBE_PARAMETERS},
}
# A template may read a message's reasoning from any of these keys.
_REASONING_KEYS: tuple[str, ...] = ("reasoning_content", "thinking", "reasoning", "thought")
# Templates turn reasoning on by one of these settings. The first stands for their default.
_THINKING_SWITCHES: tuple[dict[str, Any], ...] = ({}, {"enable_thinking": True}, {"thinking": True})
_THINK_TAGS = ("<think>\n", "\n</think>\n\n")


@dataclass(frozen=True)
class Spelling:
    """The form in which a template expects its messages."""

    parts: bool = False  # A message's content is a list of typed parts, and not a string.
    string_arguments: bool = False  # A call's arguments are a string of JSON, and not an object.
    null_content: bool = False  # The template writes calls only where the content is None.
    reasoning_key: str = ""  # This key holds an answer's reasoning. It is "" if the template reads none.
    call_reasoning_key: str = ""  # This key holds the reasoning of a turn with tool calls.

    def key_for(self, turn: Turn) -> str:
        """Returns the key under which the template reads this turn's reasoning, or ""."""
        return self.call_reasoning_key if turn.calls else self.reasoning_key

    def message(self, turn: Turn) -> Message:
        text = turn.text if turn.omits_reasoning_later else turn.tagged_reasoning + turn.text
        message: Message = {"role": turn.role, "content": [{"type": "text", "text": text}] if self.parts else text}
        if turn.images:
            first, *rest = ([{"type": "text", "text": part}] if part else [] for part in text.split(IMAGE_MARK))
            message["content"] = first + [part for texts in rest for part in ({"type": "image"}, *texts)]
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
    """What one chat template supports. Each property is found by rendering probes."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.spelling = Spelling()
        if PROBE_USER.text not in self.try_render(PROBE_USER, prompt=True) and PROBE_USER.text in self.try_render(
            PROBE_USER, prompt=True, parts=True
        ):
            self.spelling = Spelling(parts=True)
        self.writes_calls = self._learn_calls()
        self.spelling = replace(
            self.spelling,
            reasoning_key=self._reasoning_key(PROBE_ANSWER),
            call_reasoning_key=self._reasoning_key(PROBE_CALL) if self.writes_calls else "",
        )

    def try_render(
        self, *turns: Turn, prompt: bool = False, settings: Mapping[str, Any] | None = None, **spelling: Any
    ) -> str:
        """Renders the turns, or returns "" if the template refuses them. `spelling` overrides fields of `Spelling`."""
        messages = list(map(replace(self.spelling, **spelling).message, turns))
        tools = {"tools": [_PROBE_TOOL]} if any(turn.calls for turn in turns) else {}
        try:
            return self.template.render(messages, tools | dict(settings or {}), prompt=prompt)
        except TemplateRefused:
            return ""

    @cached_property
    def has_system(self) -> bool:
        return self._keeps(PROBE_SYSTEM, PROBE_USER, prompt=True)

    @cached_property
    def has_later_system(self) -> bool:
        """Whether the template keeps a system message that is not the first message."""
        return self._keeps(
            PROBE_SYSTEM, PROBE_USER, PROBE_ANSWER, Turn("system", _PROBE_REASONING), PROBE_FOLLOW_UP, prompt=True
        )

    @cached_property
    def defines_tools(self) -> bool:
        return PROBE_CALL.calls[0].name in self.try_render(PROBE_USER, prompt=True, settings={"tools": [_PROBE_TOOL]})

    @cached_property
    def writes_results(self) -> bool:
        return self._keeps(PROBE_USER, PROBE_CALL if self.writes_calls else PROBE_ANSWER, PROBE_RESULT, prompt=True)

    @cached_property
    def writes_several_calls(self) -> bool:
        text = self.try_render(PROBE_USER, PROBE_TWO_CALLS)
        return all(call.arguments["key"] in text for call in PROBE_TWO_CALLS.calls)

    @cached_property
    def needs_call_ids(self) -> bool:
        without_id = PROBE_CALL._replace(calls=(PROBE_CALL.calls[0]._replace(id=""),))
        return self.writes_results and not self._keeps(
            PROBE_USER, without_id, PROBE_RESULT._replace(call_id=""), prompt=True
        )

    @cached_property
    def writes_text_beside_calls(self) -> bool:
        return self._keeps(PROBE_USER, PROBE_CALL._replace(text=PROBE_ANSWER.text))

    @cached_property
    def writes_text_and_reasoning_beside_calls(self) -> bool:
        return self._keeps(
            PROBE_USER,
            PROBE_CALL._replace(text=PROBE_ANSWER.text, reasoning=_PROBE_REASONING),
            settings=self.reasoning_settings,
        )

    @cached_property
    def knows_think_tags(self) -> bool:
        """Whether the template cuts `<think>` blocks from earlier answers, or puts that tag in its prompt."""
        cuts = _PROBE_REASONING not in self.try_render(
            PROBE_USER,
            PROBE_ANSWER._replace(tagged_reasoning=_PROBE_REASONING.join(_THINK_TAGS)),
            PROBE_FOLLOW_UP,
            prompt=True,
        )
        return cuts or "<think>" in self.try_render(PROBE_USER, prompt=True)

    @cached_property
    def thought_marks(self) -> tuple[str, str]:
        """The texts to put before and after reasoning where the template has no field for it.

        They are `<think>` tags, unless the template shows marks of its own in a turn with tool calls.
        """
        if self.spelling.call_reasoning_key:
            without = self.try_render(PROBE_USER, PROBE_CALL, settings=self.reasoning_settings)
            reasoned = self.try_render(
                PROBE_USER, PROBE_CALL._replace(reasoning=_PROBE_REASONING), settings=self.reasoning_settings
            )
            before, _, after = reasoned.partition(_PROBE_REASONING)
            start = tag_start(before, common_prefix_len(without, before))
            if before[start:] and after.endswith(without[start:]):
                return before[start:], after.removesuffix(without[start:])
        return _THINK_TAGS

    @cached_property
    def written_thought_marks(self) -> tuple[str, str] | None:
        """The marks that the template writes before and after an answer's reasoning, or None if it writes none."""
        turn = PROBE_ANSWER._replace(
            reasoning=_PROBE_REASONING,
            tagged_reasoning="" if self.spelling.reasoning_key else _PROBE_REASONING.join(self.thought_marks),
        )
        before, _, after = self.try_render(PROBE_USER, turn, settings=self.reasoning_settings).partition(
            _PROBE_REASONING
        )
        end, answer_text, _ = after.partition(PROBE_ANSWER.text)
        # The template writes reasoning only in turns with tool calls.
        if not answer_text and self.thought_marks != _THINK_TAGS:
            return self.thought_marks[0].strip(), self.thought_marks[1].strip()
        prompt = self.try_render(PROBE_USER, prompt=True, settings=self.reasoning_settings)
        # Where the prompt has begun the thought, the mark is the prompt's last tag.
        start = (
            before[tag_start(before, common_prefix_len(prompt, before)) :].strip()
            or before[max(before.rfind("<"), before.rfind("[")) :].strip()
        )
        return (start, end.strip()) if answer_text and start and end.strip() else None

    @cached_property
    def reasoning_settings(self) -> dict[str, Any]:
        """The settings under which the prompt lets the model reason. They are empty if the defaults already do."""
        key = self.spelling.reasoning_key
        turn = PROBE_ANSWER._replace(
            reasoning=_PROBE_REASONING, tagged_reasoning="" if key else _PROBE_REASONING.join(_THINK_TAGS)
        )
        prompts = [self.try_render(PROBE_USER, prompt=True, settings=switch) for switch in _THINKING_SWITCHES]
        switches = [switch for switch, prompt in zip(_THINKING_SWITCHES, prompts, strict=True) if prompt != prompts[0]]
        for switch in [_THINKING_SWITCHES[0]] * bool(key) + switches:
            prompt, rendered = (
                self.try_render(PROBE_USER, prompt=True, settings=switch),
                self.try_render(PROBE_USER, turn, settings=switch),
            )
            if rendered.startswith(prompt) and _PROBE_REASONING in rendered:
                return switch
        return switches[0] if switches else {}

    @cached_property
    def reasoning_switches(self) -> list[str]:
        """The names of the settings by which the prompt can forbid reasoning."""
        return [
            name
            for switch in _THINKING_SWITCHES
            for name in switch
            if self.try_render(PROBE_USER, prompt=True, settings=switch)
            != self.try_render(PROBE_USER, prompt=True, settings={name: False})
        ]

    @cached_property
    def heading(self) -> str:
        """The text that opens an answer, for a template that ignores `add_generation_prompt`. Otherwise it is ""."""
        prompt, before = (
            self.try_render(PROBE_USER, prompt=True),
            self.try_render(PROBE_USER, PROBE_ANSWER).partition(PROBE_ANSWER.text)[0],
        )
        heading = before[len(prompt) :] if prompt == self.try_render(PROBE_USER) and before.startswith(prompt) else ""
        return heading if heading.strip() else ""

    def _keeps(self, *turns: Turn, **options: Any) -> bool:
        """Returns whether the template writes the text and the reasoning of all these turns."""
        text = self.try_render(*turns, **options)
        return bool(text) and all(turn.text in text and turn.reasoning in text for turn in turns)

    def _learn_calls(self) -> bool:
        """Finds the spelling under which the template writes tool calls, and returns whether there is one."""
        for null_content, string_arguments in product((False, True), repeat=2):
            text = self.try_render(PROBE_USER, PROBE_CALL, null_content=null_content, string_arguments=string_arguments)
            # A template that expects a string prints an object as Python's repr, which does not count.
            if PROBE_CALL.calls[0].arguments["key"] in text and str(PROBE_CALL.calls[0].arguments) not in text:
                self.spelling = replace(self.spelling, null_content=null_content, string_arguments=string_arguments)
                return True
        return False

    def _reasoning_key(self, turn: Turn) -> str:
        """Returns the key from which the template reads this kind of turn's reasoning, or ""."""
        thinking = turn._replace(reasoning=_PROBE_REASONING)
        for switch, key in ((switch, key) for switch in _THINKING_SWITCHES for key in _REASONING_KEYS):
            if _PROBE_REASONING in self.try_render(
                PROBE_USER, thinking, settings=switch, reasoning_key=key, call_reasoning_key=key
            ):
                return key
        return ""

    def to_messages(self, turns: Sequence[Turn]) -> list[Message]:
        """Returns the turns as messages in the form that the template expects."""
        return list(map(self.spelling.message, turns))


def common_prefix_len(one: str, other: str) -> int:
    """Returns the length of the two texts' common prefix."""
    return bisect_left(range(len(one)), True, key=lambda index: not other.startswith(one[: index + 1]))


def tag_start(text: str, index: int) -> int:
    """Returns `index`, or the start of the tag that it lies in.

    A common prefix can end inside a tag, since `<think>` and `</think>` share their first character.
    """
    opened = text.rfind("<", 0, index)
    return opened if opened > text.rfind(">", 0, index) else index


class TurnEnding(NamedTuple):
    """How a template ends the assistant's turn, and with which token the model stops."""

    stop: str = ""  # This is the stop token, or "" if there is none.
    trailing: str = ""  # The template writes this after the stop token, and the model does not.
    missing: str = ""  # The model must end with this text, which the template may leave out of a last turn.

    def split(self, written: str) -> tuple[str, str]:
        """Splits a last turn's text into the part that the model writes and the part that only the template does."""
        answer = written.removesuffix(self.trailing)
        if self.missing and not answer.endswith(self.missing):
            return answer + self.missing, ""
        return answer, written[len(answer) :]


def answer_ending(dialect: Dialect, added_tokens: re.Pattern[str]) -> TurnEnding:
    """Finds how an answer ends, by comparing what follows it as the last turn and as an earlier turn."""
    before, _, after_last = dialect.try_render(PROBE_USER, PROBE_ANSWER).partition(PROBE_ANSWER.text)
    after_earlier = (
        dialect.try_render(PROBE_USER, PROBE_ANSWER, PROBE_FOLLOW_UP, prompt=True)
        .partition(PROBE_ANSWER.text)[2]
        .partition(PROBE_FOLLOW_UP.text)[0]
    )
    matches = list(added_tokens.finditer(after_last))
    if not matches:
        return _ending_by_next_role(after_last, after_earlier, added_tokens)
    # Some templates close an answer with several tokens, and the last of them is the stop token. A token that only the
    # last turn has, or that opens a turn, is not one of them.
    shared_len, openers = (
        common_prefix_len(after_last, after_earlier),
        added_tokens.findall(before.partition(PROBE_USER.text)[2])[1:],
    )
    stop, eos = matches[0], dialect.template.special_tokens.get("eos_token")
    for token in matches[1:]:
        if token.end() > shared_len or stop[0] == eos or (token[0] in openers and token[0] != eos):
            break
        stop = token
    return TurnEnding(stop[0], after_last[stop.end() :])


def call_ending(dialect: Dialect, added_tokens: re.Pattern[str], plain_ending: TurnEnding) -> TurnEnding:
    """Finds how a turn with tool calls ends, which may differ from the ending of a plain answer."""
    value = PROBE_CALL.calls[0].arguments["key"]
    after_last, after_two = (
        dialect.try_render(PROBE_USER, turn).partition(value)[2] for turn in (PROBE_CALL, PROBE_TWO_CALLS)
    )
    if plain_ending.missing:
        after_earlier = (
            dialect.try_render(PROBE_USER, PROBE_CALL, PROBE_RESULT, prompt=True)
            .partition(value)[2]
            .partition(PROBE_RESULT.text)[0]
        )
        return _ending_by_next_role(after_last, after_earlier, added_tokens)
    if (
        plain_ending.stop not in after_last
        and after_two.startswith(after_last)
        and after_two.endswith(plain_ending.stop)
    ):
        # The template closes the turn only after a second call.
        return TurnEnding(plain_ending.stop, missing=after_two[len(after_last) :])
    matches = list(added_tokens.finditer(after_last.removesuffix(plain_ending.trailing)))
    if not matches or (plain_ending.stop and after_last.endswith(plain_ending.stop + plain_ending.trailing)):
        return plain_ending
    return TurnEnding(matches[-1][0], after_last[matches[-1].end() :])


def _ending_by_next_role(after_last: str, after_earlier: str, added_tokens: re.Pattern[str]) -> TurnEnding:
    """Returns the ending for a template that closes no turn. The model then stops by opening the next turn."""
    following = added_tokens.search(after_earlier, len(after_last)) if after_earlier.startswith(after_last) else None
    if following and not after_earlier[len(after_last) : following.start()].strip():
        return TurnEnding(following[0], missing=after_earlier[len(after_last) : following.end()])
    return TurnEnding()
