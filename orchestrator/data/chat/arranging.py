"""Move what a template has no place for to one that it has, and say so."""

import re
from dataclasses import replace

from orchestrator.data.chat.dialect import Dialect
from orchestrator.data.chat.template import to_json
from orchestrator.data.rows.cells import is_blank
from orchestrator.data.rows.meaning import Skipped
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tally import Remark

_THOUGHT = re.compile(r"\s*(<think>)(.*?)</think>\s*", re.DOTALL)
_UNOPENED_THOUGHT = re.compile(r"()(.*?)^[ \t]*</think>\s*", re.DOTALL | re.MULTILINE)


def arranged(conversation: Conversation, dialect: Dialect, remark: Remark) -> Conversation:
    turns, tools, settings = conversation.turns, conversation.tools, conversation.settings
    for name, value in settings.items():
        if name not in dialect.template.variables and not (isinstance(value, bool) or is_blank(value)):
            remark(f"the chat template does not read {name:.40} of chat_template_kwargs, so the model does not see it")
    if tools or any(turn.calls or turn.role == "tool" for turn in turns):
        if tools and not (dialect.defines_tools or dialect.writes_calls):
            remark("the chat template knows no tools, so their definitions join the system turn")
            turns, tools = _with_rule(turns, f"Tools: {to_json(tools)}"), None
        elif tools and not dialect.defines_tools:
            remark("the chat template shows no definitions of tools, so the model sees none, as at inference")
        turns = _with_results(_with_calls(turns, dialect, remark), dialect, remark)
    if any(turn.role == "system" for turn in turns):
        turns = _with_system(turns, dialect, remark)
    if any(turn.reasoning or "</think>" in turn.text or turn.calls for turn in turns):
        turns = [_with_reasoning(turn, dialect, remark) if turn.role == "assistant" else turn for turn in turns]
        if any(turn.reasoning and turn.trained for turn in turns):
            for name in dialect.switches:
                if not settings.get(name, True):
                    raise Skipped(f"the answer has reasoning, but {name} is false")
            for name in dialect.thinking.keys() - settings.keys():
                remark(f"reasoning is trained under the chat template's {name}=True, so pass that at inference too")
            settings = dialect.thinking | settings
    if turns is conversation.turns and tools is conversation.tools:
        return conversation
    return replace(conversation, turns=turns, tools=tools, settings=settings)


def _with_rule(turns: list[Turn], rule: str) -> list[Turn]:
    if turns[0].role == "system":
        return [turns[0]._replace(text=f"{turns[0].text}\n{rule}"), *turns[1:]]
    return [Turn("system", rule), *turns]


def _with_calls(turns: list[Turn], dialect: Dialect, remark: Remark) -> list[Turn]:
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
    """Results answer calls in their order."""
    named, waiting = [], list[str]()
    for at, turn in enumerate(turns):
        if turn.calls:
            calls = tuple(call._replace(id=call.id or f"c{at:04d}{n:04d}") for n, call in enumerate(turn.calls))
            turn, waiting = turn._replace(calls=calls), [call.id for call in calls]
        elif turn.role == "tool" and waiting:
            turn = turn._replace(call_id=turn.call_id or waiting[0])
            del waiting[0]
        named.append(turn)
    return named


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Calls that lack results stay together, and are then found to be lost."""
    serial, at = [], 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        results = turns[at : at + len(turn.calls)]
        if len(turn.calls) < 2 or [each.role for each in results] != ["tool"] * len(turn.calls):
            serial.append(turn)
            continue
        by_id = {result.call_id: result for result in results}
        if len(by_id) == len(results) and by_id.keys() == {call.id for call in turn.calls}:
            results = [by_id[call.id] for call in turn.calls]
        for call, result in zip(turn.calls, results, strict=True):
            serial += [turn._replace(calls=(call,)), result]
            turn = Turn("assistant", trained=turn.trained)
        at += len(results)
    return serial


def _with_results(turns: list[Turn], dialect: Dialect, remark: Remark) -> list[Turn]:
    if all(turn.role != "tool" for turn in turns) or dialect.writes_results:
        return turns
    remark("the chat template has no turn for a tool's result, so it is the user's, as <tool_response>")
    told: list[Turn] = []
    for before, turn in zip([Turn(""), *turns], turns, strict=False):
        text = f"<tool_response>{turn.text}</tool_response>" if turn.role == "tool" else turn.text
        if before.role == "tool" and turn.role in ("tool", "user"):
            told[-1] = Turn("user", f"{told[-1].text}\n{text}")
        else:
            told.append(Turn("user", text) if turn.role == "tool" else turn)
    return told


def _with_system(turns: list[Turn], dialect: Dialect, remark: Remark) -> list[Turn]:
    kept: list[Turn] = []
    waiting: list[str] = []
    for at, turn in enumerate(turns):
        if turn.role == "system" and not (dialect.has_later_system if at else dialect.has_system):
            remark("the chat template has no place for a system message there, so it goes before the user's text")
            waiting.append(turn.text)
            continue
        if waiting and turn.role == "user":
            turn = turn._replace(text="\n\n".join([*waiting, turn.text]))
        elif waiting:
            kept.append(Turn("user", "\n\n".join(waiting)))
        kept.append(turn)
        waiting = []
    return kept + ([Turn("user", "\n\n".join(waiting))] if waiting else [])


def _with_reasoning(turn: Turn, dialect: Dialect, remark: Remark) -> Turn:
    """In the template's own field if it has one, or else as a thought in front of the text."""
    written = None
    if not turn.reasoning and "</think>" in turn.text:
        written = _THOUGHT.match(turn.text) or _UNOPENED_THOUGHT.match(turn.text)
        if not written and dialect.knows_think_tags:
            remark("an answer has </think> within a line and does not start with <think>, so it counts as text")
    if written and (written[1] or (dialect.knows_think_tags and "<think>" not in written[2])):
        thought = written[0].lstrip() if written[1] else f"<think>\n{written[0].lstrip()}"
        turn = turn._replace(reasoning=written[2].strip(), thought=thought, text=turn.text[written.end() :])
    if dialect.spelling.key_for(turn):
        fits = dialect.writes_text_and_reasoning_beside_calls if turn.reasoning else dialect.writes_text_beside_calls
        if turn.calls and turn.text.strip() and not fits:
            remark("the chat template has no place for text beside a tool call, so it joins the reasoning")
            turn = turn._replace(reasoning=f"{turn.reasoning}\n\n{turn.text}".strip(), text="")
        return turn._replace(thought="")
    if turn.reasoning and (not turn.thought or dialect.spelling.call_reasoning_key):
        reasons = dialect.knows_think_tags or bool(dialect.spelling.call_reasoning_key)
        if not reasons:
            remark("the chat template has no place for reasoning, so it is trained as <think>...</think>")
        return turn._replace(thought=turn.reasoning.strip().join(dialect.thought_marks), forgotten=reasons)
    return turn
