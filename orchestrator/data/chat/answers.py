"""Each answer as the model will have to write it, after the prompt that it will get.

A template renders a finished conversation as history, which is often not what the model wrote: reasoning is cut,
the system text moves, the last token differs. So every answer is rendered as the last one, after its own prompt.
Answers share an example for as long as each prompt begins with all that came before.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.data.chat.arranging import arranged
from orchestrator.data.chat.dialect import ANSWER, ASK, Dialect, shared_start, tag_start
from orchestrator.data.chat.endings import TurnEnding, answer_ending, call_ending
from orchestrator.data.chat.losses import lost_from_answer, lost_from_prompt
from orchestrator.data.chat.template import ChatTemplate, Message, TemplateRefused
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tally import Remark

Settings = Mapping[str, Any]

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_EMPTY_THOUGHT = re.compile(r"\A\s*+(<think>)?\s*+</think>\s*")
_TAIL_CHARS = 32


class Lost(Exception):
    """The template leaves out part of a row, which the message names."""


class Rendered(NamedTuple):
    examples: list[list[str]]  # In each, what is read and what is trained take turns.
    stops: set[str]
    cut_short: bool  # Later answers were left out, as their prompts are too long.


class Renderer:
    def __init__(self, template: ChatTemplate, tokens: re.Pattern[str]) -> None:
        """`tokens` finds the tokenizer's added tokens."""
        self._template, self._tokens = template, tokens

    def render(self, conversation: Conversation, remark: Remark, too_long: Callable[[str], bool]) -> Rendered:
        conversation = arranged(conversation, self.dialect, remark)
        turns, settings = conversation.turns, {"tools": conversation.tools, **conversation.settings}
        messages, rules = self.dialect.spelled(turns), [turn for turn in turns[:1] if turn.role == "system"]
        examples, stops, so_far, rest, checked = list[list[str]](), set[str](), "", "", len(rules)
        for index, turn in enumerate(turns):
            if not turn.trained:
                continue
            prompt = self._prompt(messages[:index], settings)
            if too_long(prompt):
                return Rendered(examples, stops, cut_short=True)
            ending = self._call_ending if turn.calls else self._answer_ending
            answer, rest = ending.split(self._written(turn, messages[: index + 1], prompt, settings, remark))
            self._check(rules + turns[checked:index], prompt, remark)
            if examples and prompt.startswith(so_far):
                examples[-1] += [prompt[len(so_far) :], answer]
            else:
                examples.append([prompt, answer])
            if not ending.stop:
                remark("the chat template ends answers with no token of its own, so stopping is not trained")
            stops.add(ending.stop)
            so_far, checked = prompt + answer, index + 1
        if checked < len(turns):
            remark("the messages after the last trained answer teach nothing")
            with suppress(TemplateRefused):
                whole = self._template.render(messages, settings)
                rest = whole[len(so_far) :] if whole.startswith(so_far) else rest
        examples[-1].append(rest)
        return Rendered(examples, stops, cut_short=False)

    @property
    def stops(self) -> set[str]:
        return {self._answer_ending.stop, self._call_ending.stop} - {""}

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self._template)

    @cached_property
    def _answer_ending(self) -> TurnEnding:
        return answer_ending(self.dialect, self._tokens)

    @cached_property
    def _call_ending(self) -> TurnEnding:
        return call_ending(self.dialect, self._tokens, self._answer_ending)

    def _prompt(self, context: list[Message], settings: Settings) -> str:
        if context:
            return self._template.render(context, settings, prompt=True) + self.dialect.heading
        # Few templates take an empty conversation.
        return self._template.render(self.dialect.spelled([ANSWER]), settings).partition(ANSWER.text)[0].rstrip(" ")

    def _check(self, turns: Sequence[Turn], prompt: str, remark: Remark) -> None:
        if lost := lost_from_prompt(turns, prompt):
            raise Lost(lost)
        if any(turn.role == "assistant" and lost_from_answer(turn, prompt) for turn in turns):
            remark("the chat template shortens an answer that is not trained, as it does at inference")

    def _written(self, turn: Turn, messages: list[Message], prompt: str, settings: Settings, remark: Remark) -> str:
        """The last of the messages, as it follows the prompt."""
        whole = self._template.render(messages, settings)
        if whole.startswith(prompt) and not lost_from_answer(turn, written := whole[len(prompt) :]):
            thinks_late = (
                turn.thought and turn.calls and written.find(turn.reasoning) > written.rfind(turn.calls[0].name)
            )
            if not thinks_late:
                return written
        written = _after(prompt, self._assembled(turn, settings, remark), self.dialect.thought_marks)
        if lost := lost_from_answer(turn, written):
            raise Lost(lost)
        return written

    def _assembled(self, turn: Turn, settings: Settings, remark: Remark) -> str:
        """The template writes a stand-in after a bare question, and the turn's own words are then put in."""
        beside = bool(turn.text) and (not turn.calls or self.dialect.writes_text_beside_calls)
        stand_in = turn._replace(text=ANSWER.text if beside or not turn.calls else "", thought="")
        messages = self.dialect.spelled([ASK, stand_in])
        whole = self._template.render(messages, settings)
        start = tag_start(whole, shared_start(self._prompt(messages[:1], settings), whole))
        opened = _OPEN_THOUGHT.search(whole, max(0, start - _TAIL_CHARS), start)
        written = whole[opened.start() if opened else start :]
        if ASK.text in written:  # The question itself is written differently once it has an answer.
            asked = self._prompt(messages[:1], settings).rpartition(ASK.text)[2]
            written = whole.rpartition(ASK.text)[2]
            written = written[tag_start(written, shared_start(asked, written)) :]
        lead = turn.thought
        if turn.text.strip() and not beside:
            remark("the chat template has no place for text beside a tool call, so it is trained in front of the call")
            lead += turn.text
        written = written.replace(ANSWER.text, turn.text, 1)
        if turn.thought:
            return lead + _EMPTY_THOUGHT.sub("", written)
        before, tag, after = written.partition("</think>") if lead else ("", "", "")
        return before + tag + lead + after if tag else lead + written


def _after(prompt: str, written: str, marks: tuple[str, str]) -> str:
    """A prompt that opens a thought leaves the model to close it."""
    if "<think>" not in marks[0] and prompt.endswith(marks[0]):
        return written.removeprefix(marks[0]) if written.startswith(marks[0]) else marks[1].lstrip() + written
    opened = _OPEN_THOUGHT.search(prompt[-_TAIL_CHARS:])
    if not opened or written.lstrip().startswith("</think>"):
        return written
    if written.lstrip().startswith("<think>"):
        return written.lstrip().removeprefix("<think>").removeprefix(opened[0].removeprefix("<think>"))
    return ("\n</think>\n\n" if opened[0].endswith("\n") else "</think>") + written
