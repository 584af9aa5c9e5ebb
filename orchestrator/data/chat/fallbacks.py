"""Rewrite the parts of a conversation that a template does not support into forms that it does, with a warning."""

import re
from dataclasses import replace
from itertools import takewhile

from orchestrator.data.chat.dialect import Dialect
from orchestrator.data.chat.template import to_json
from orchestrator.data.rows.cells import is_blank
from orchestrator.data.rows.parse import Skipped
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tally import Remark

_THOUGHT = re.compile(r"\s*(?P<open_tag><think>)(?P<reasoning>.*?)</think>\s*", re.DOTALL)
# This matches reasoning that ends in </think> but has no <think>, which some templates put in the prompt.
_UNOPENED_THOUGHT = re.compile(r"(?P<open_tag>)(?P<reasoning>.*?)^[ \t]*</think>\s*", re.DOTALL | re.MULTILINE)


def apply_fallbacks(conversation: Conversation, dialect: Dialect, remark: Remark) -> Conversation:
    """Returns the conversation with its tools, system turns and reasoning in forms that the template can write."""
    turns, tools, settings = conversation.turns, conversation.tools, conversation.settings
    for name, value in settings.items():
        if name not in dialect.template.variables and not (isinstance(value, bool) or is_blank(value)):
            remark(f"the chat template does not read {name:.40} of chat_template_kwargs, so the model does not see it")
    if tools or any(turn.calls or turn.role == "tool" for turn in turns):
        if tools and not (dialect.defines_tools or dialect.writes_calls):
            remark("the chat template knows no tools, so their definitions join the system turn")
            turns, tools = _with_system_line(turns, f"Tools: {to_json(tools)}"), None
        elif tools and not dialect.defines_tools:
            remark("the chat template shows no definitions of tools, so the model sees none, as at inference")
        turns = _with_results(_with_calls(turns, dialect, remark), dialect, remark)
    if any(turn.role == "system" for turn in turns):
        turns = _with_system(turns, dialect, remark)
    if any(turn.reasoning or "</think>" in turn.text or turn.calls for turn in turns):
        turns = [_with_reasoning(turn, dialect, remark) if turn.role == "assistant" else turn for turn in turns]
        if any(turn.reasoning and turn.trained for turn in turns):
            for name in dialect.reasoning_switches:
                if not settings.get(name, True):
                    raise Skipped(f"the answer has reasoning, but {name} is false")
            for name in dialect.reasoning_settings.keys() - settings.keys():
                remark(f"reasoning is trained under the chat template's {name}=True, so pass that at inference too")
            settings = dialect.reasoning_settings | settings
    if turns is conversation.turns and tools is conversation.tools:
        return conversation
    return replace(conversation, turns=turns, tools=tools, settings=settings)


def _with_system_line(turns: list[Turn], line: str) -> list[Turn]:
    """Returns the turns with a line added to the system turn, which is made if there is none."""
    if turns[0].role == "system":
        return [turns[0]._replace(text=f"{turns[0].text}\n{line}"), *turns[1:]]
    return [Turn("system", line), *turns]


def _with_calls(turns: list[Turn], dialect: Dialect, remark: Remark) -> list[Turn]:
    """Returns the turns with their tool calls in a form that the template can write."""
    if not any(turn.calls for turn in turns):
        return turns
    if not dialect.writes_calls:
        remark("the chat template knows no tools, so calls are trained as <tool_call>JSON</tool_call>")
        return [_calls_as_text(turn) for turn in turns]
    if dialect.needs_call_ids:
        turns = _with_ids(turns)
    if any(len(turn.calls) > 1 for turn in turns) and not dialect.writes_several_calls:
        remark("the chat template takes one call a turn, so each call is trained after the result of the one before")
        turns = _one_call_a_turn(turns)
    return turns


def _calls_as_text(turn: Turn) -> Turn:
    calls = [
        f"<tool_call>{to_json({'name': call.name, 'arguments': call.arguments})}</tool_call>" for call in turn.calls
    ]
    return turn._replace(text="\n".join(filter(None, [turn.text, *calls])), calls=())


def _with_ids(turns: list[Turn]) -> list[Turn]:
    """Gives an id to each call and result that lacks one. Such results go to the unanswered calls, in their order."""
    with_ids, unanswered_ids = [], list[str]()
    for index, turn in enumerate(turns):
        if turn.calls:
            calls = tuple(
                call._replace(id=call.id or f"c{index:04d}{number:04d}") for number, call in enumerate(turn.calls)
            )
            following = (turns[later] for later in range(index + 1, len(turns)))
            answered_ids = {result.call_id for result in takewhile(lambda later: later.role == "tool", following)}
            turn, unanswered_ids = (
                turn._replace(calls=calls),
                [call.id for call in calls if call.id not in answered_ids],
            )
        elif turn.role == "tool" and not turn.call_id and unanswered_ids:
            turn = turn._replace(call_id=unanswered_ids.pop(0))
        with_ids.append(turn)
    return with_ids


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Splits a turn with several calls into turns of one call, each followed by its result.

    Calls that lack results stay together, and the renderer later reports that the template drops them.
    """
    serial, index = [], 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        results = turns[index : index + len(turn.calls)]
        if len(turn.calls) < 2 or [following.role for following in results] != ["tool"] * len(turn.calls):
            serial.append(turn)
            continue
        by_id = {result.call_id: result for result in results}
        if len(by_id) == len(results) and by_id.keys() == {call.id for call in turn.calls}:
            results = [by_id[call.id] for call in turn.calls]
        for call, result in zip(turn.calls, results, strict=True):
            serial += [turn._replace(calls=(call,)), result]
            turn = Turn("assistant", trained=turn.trained)
        index += len(results)
    return serial


def _with_results(turns: list[Turn], dialect: Dialect, remark: Remark) -> list[Turn]:
    """Turns the results of tools into user turns, if the template has no role for them."""
    if all(turn.role != "tool" for turn in turns) or dialect.writes_results:
        return turns
    remark("the chat template has no turn for a tool's result, so it is the user's, as <tool_response>")
    rewritten: list[Turn] = []
    for previous, turn in zip([Turn(""), *turns], turns, strict=False):
        text = f"<tool_response>{turn.text}</tool_response>" if turn.role == "tool" else turn.text
        if previous.role == "tool" and turn.role in ("tool", "user"):
            rewritten[-1] = _as_user([rewritten[-1], turn._replace(text=text)], "\n")
        else:
            rewritten.append(Turn("user", text, images=turn.images) if turn.role == "tool" else turn)
    return rewritten


def _with_system(turns: list[Turn], dialect: Dialect, remark: Remark) -> list[Turn]:
    """Moves each system message that the template does not support into the next user turn."""
    rewritten: list[Turn] = []
    waiting: list[Turn] = []
    for index, turn in enumerate(turns):
        if turn.role == "system" and not (dialect.has_later_system if index else dialect.has_system):
            remark("the chat template has no place for a system message there, so it goes before the user's text")
            waiting.append(turn)
            continue
        if waiting and turn.role == "user":
            turn = _as_user([*waiting, turn], "\n\n")._replace(name=turn.name)
        elif waiting:
            rewritten.append(_as_user(waiting, "\n\n"))
        rewritten.append(turn)
        waiting = []
    return rewritten + ([_as_user(waiting, "\n\n")] if waiting else [])


def _as_user(turns: list[Turn], separator: str) -> Turn:
    """Joins the turns' texts and images in one turn of the user."""
    images = tuple(image for turn in turns for image in turn.images)
    return Turn("user", separator.join(turn.text for turn in turns), images=images)


def _with_reasoning(turn: Turn, dialect: Dialect, remark: Remark) -> Turn:
    """Puts a turn's reasoning in the template's own field if it has one, or else in tags before the text."""
    inline = None
    if not turn.reasoning and "</think>" in turn.text:
        inline = _THOUGHT.match(turn.text) or _UNOPENED_THOUGHT.match(turn.text)
        if not inline and dialect.knows_think_tags:
            remark("an answer has </think> within a line and does not start with <think>, so it counts as text")
    if inline and (inline["open_tag"] or (dialect.knows_think_tags and "<think>" not in inline["reasoning"])):
        thought = inline[0].lstrip() if inline["open_tag"] else f"<think>\n{inline[0].lstrip()}"
        turn = turn._replace(
            reasoning=inline["reasoning"].strip(), tagged_reasoning=thought, text=turn.text[inline.end() :]
        )
    if dialect.spelling.key_for(turn):
        fits = dialect.writes_text_and_reasoning_beside_calls if turn.reasoning else dialect.writes_text_beside_calls
        if turn.calls and turn.text.strip() and not fits:
            remark("the chat template has no place for text beside a tool call, so it joins the reasoning")
            turn = turn._replace(reasoning=f"{turn.reasoning}\n\n{turn.text}".strip(), text="")
        return turn._replace(tagged_reasoning="")
    if turn.reasoning and (not turn.tagged_reasoning or dialect.spelling.call_reasoning_key):
        knows_reasoning = dialect.knows_think_tags or bool(dialect.spelling.call_reasoning_key)
        if not knows_reasoning:
            remark("the chat template has no place for reasoning, so it is trained as <think>...</think>")
        # A model that knows reasoning is served without the reasoning of its earlier answers.
        return turn._replace(
            tagged_reasoning=turn.reasoning.strip().join(dialect.thought_marks), omits_reasoning_later=knows_reasoning
        )
    return turn
