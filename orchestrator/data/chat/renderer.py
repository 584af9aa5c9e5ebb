"""Render each answer as the model will have to write it, after the prompt that it will get.

A template renders a finished conversation as history, which is often not what the model wrote: reasoning is cut,
the system text moves, the last token differs. So every answer is rendered as the last one, after its own prompt.
Several answers share one example for as long as each prompt begins with all the text that came before.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.data.chat.dialect import (
    PROBE_ANSWER,
    PROBE_USER,
    Dialect,
    TurnEnding,
    answer_ending,
    call_ending,
    common_prefix_len,
    tag_start,
)
from orchestrator.data.chat.fallbacks import apply_fallbacks
from orchestrator.data.chat.omissions import lost_from_answer, lost_from_prompt
from orchestrator.data.chat.template import ChatTemplate, Message, TemplateRefused
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tally import Remark

Settings = Mapping[str, Any]

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_EMPTY_THOUGHT = re.compile(r"\A\s*+(<think>)?\s*+</think>\s*")
_TAIL_CHARS = 32  # An open `<think>` is looked for within this many characters of a prompt's end.


class ContentLost(Exception):
    """The template leaves out a part of a row. The exception's message names that part."""


class Rendered(NamedTuple):
    examples: list[list[str]]  # An example is a list of texts that are untrained and trained in turn.
    stops: set[str]  # These tokens end the answers. "" stands for an answer that no token ends.
    cut_short: bool  # This says that later answers were left out, as their prompts are too long.


class Renderer:
    """Splits conversations into prompts and answers, for one chat template."""

    def __init__(self, template: ChatTemplate, added_tokens: re.Pattern[str]) -> None:
        """`added_tokens` is a pattern that finds the tokenizer's added tokens."""
        self._template, self._added_tokens = template, added_tokens

    def render(self, conversation: Conversation, remark: Remark, too_long: Callable[[str], bool]) -> Rendered:
        """Returns the conversation's examples.

        It stops at the first prompt for which `too_long` is true. Raises Lost or TemplateRefused if the template cannot
        hold the conversation.
        """
        conversation = apply_fallbacks(conversation, self.dialect, remark)
        turns, settings = conversation.turns, {"tools": conversation.tools, **conversation.settings}
        messages, system_turns = self.dialect.to_messages(turns), [turn for turn in turns[:1] if turn.role == "system"]
        examples, stops, text_so_far, trailing, checked_turns = list[list[str]](), set[str](), "", "", len(system_turns)
        for index, turn in enumerate(turns):
            if not turn.trained:
                continue
            prompt = self._prompt(messages[:index], settings)
            if too_long(prompt):
                return Rendered(examples, stops, cut_short=True)
            ending = self._call_ending if turn.calls else self._answer_ending
            answer, trailing = ending.split(self._answer_text(turn, messages[: index + 1], prompt, settings, remark))
            self._check_prompt(system_turns + turns[checked_turns:index], prompt, remark)
            if examples and prompt.startswith(text_so_far):
                examples[-1] += [prompt[len(text_so_far) :], answer]
            else:
                examples.append([prompt, answer])
            if not ending.stop:
                remark("the chat template ends answers with no token of its own, so stopping is not trained")
            stops.add(ending.stop)
            text_so_far, checked_turns = prompt + answer, index + 1
        if checked_turns < len(turns):
            remark("the messages after the last trained answer teach nothing")
            with suppress(TemplateRefused):
                rendered = self._template.render(messages, settings)
                trailing = rendered[len(text_so_far) :] if rendered.startswith(text_so_far) else trailing
        examples[-1].append(trailing)
        return Rendered(examples, stops, cut_short=False)

    @property
    def stops(self) -> set[str]:
        return {self._answer_ending.stop, self._call_ending.stop} - {""}

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self._template)

    @cached_property
    def _answer_ending(self) -> TurnEnding:
        return answer_ending(self.dialect, self._added_tokens)

    @cached_property
    def _call_ending(self) -> TurnEnding:
        return call_ending(self.dialect, self._added_tokens, self._answer_ending)

    def _prompt(self, context: list[Message], settings: Settings) -> str:
        """Returns the text that the model reads before it answers these messages."""
        if context:
            return self._template.render(context, settings, prompt=True) + self.dialect.heading
        # Few templates take an empty conversation, so the prompt is cut from the render of a lone answer.
        return (
            self._template.render(self.dialect.to_messages([PROBE_ANSWER]), settings)
            .partition(PROBE_ANSWER.text)[0]
            .rstrip(" ")
        )

    def _check_prompt(self, turns: Sequence[Turn], prompt: str, remark: Remark) -> None:
        """Raises Lost if the prompt lacks any of these turns."""
        if lost := lost_from_prompt(turns, prompt):
            raise ContentLost(lost)
        if any(turn.role == "assistant" and lost_from_answer(turn, prompt) for turn in turns):
            remark("the chat template shortens an answer that is not trained, as it does at inference")

    def _answer_text(self, turn: Turn, messages: list[Message], prompt: str, settings: Settings, remark: Remark) -> str:
        """Returns the text of the last message, which is `turn`, as it follows the prompt."""
        rendered = self._template.render(messages, settings)
        if rendered.startswith(prompt) and not lost_from_answer(turn, answer := rendered[len(prompt) :]):
            reasons_after_call = (
                turn.tagged_reasoning and turn.calls and answer.find(turn.reasoning) > answer.rfind(turn.calls[0].name)
            )
            if not reasons_after_call:
                return answer
        answer = _continue_prompt(prompt, self._assemble_answer(turn, settings, remark), self.dialect.thought_marks)
        if lost := lost_from_answer(turn, answer):
            raise ContentLost(lost)
        return answer

    def _assemble_answer(self, turn: Turn, settings: Settings, remark: Remark) -> str:
        """Builds an answer that the template does not render correctly in its context.

        The template renders a stand-in answer after a bare question, and the turn's own words are then put in.
        """
        has_place_for_text = bool(turn.text) and (not turn.calls or self.dialect.writes_text_beside_calls)
        stand_in = turn._replace(
            text=PROBE_ANSWER.text if has_place_for_text or not turn.calls else "", tagged_reasoning=""
        )
        messages = self.dialect.to_messages([PROBE_USER, stand_in])
        rendered = self._template.render(messages, settings)
        start = tag_start(rendered, common_prefix_len(self._prompt(messages[:1], settings), rendered))
        opened = _OPEN_THOUGHT.search(rendered, max(0, start - _TAIL_CHARS), start)
        answer = rendered[opened.start() if opened else start :]
        if PROBE_USER.text in answer:  # The question itself is written differently once it has an answer.
            prompt_end = self._prompt(messages[:1], settings).rpartition(PROBE_USER.text)[2]
            answer = rendered.rpartition(PROBE_USER.text)[2]
            answer = answer[tag_start(answer, common_prefix_len(prompt_end, answer)) :]
        prefix = turn.tagged_reasoning
        if turn.text.strip() and not has_place_for_text:
            remark("the chat template has no place for text beside a tool call, so it is trained in front of the call")
            prefix += turn.text
        answer = answer.replace(PROBE_ANSWER.text, turn.text, 1)
        if turn.tagged_reasoning:
            return prefix + _EMPTY_THOUGHT.sub("", answer)
        before, tag, after = answer.partition("</think>") if prefix else ("", "", "")
        return before + tag + prefix + after if tag else prefix + answer


def _continue_prompt(prompt: str, answer: str, marks: tuple[str, str]) -> str:
    """Returns the answer as it must go on from the prompt. If the prompt opens a thought, the answer only closes it."""
    if "<think>" not in marks[0] and prompt.endswith(marks[0]):
        return answer.removeprefix(marks[0]) if answer.startswith(marks[0]) else marks[1].lstrip() + answer
    opened = _OPEN_THOUGHT.search(prompt[-_TAIL_CHARS:])
    if not opened or answer.lstrip().startswith("</think>"):
        return answer
    if answer.lstrip().startswith("<think>"):
        return answer.lstrip().removeprefix("<think>").removeprefix(opened[0].removeprefix("<think>"))
    return ("\n</think>\n\n" if opened[0].endswith("\n") else "</think>") + answer
