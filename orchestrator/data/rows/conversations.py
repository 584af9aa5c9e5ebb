"""Messages as OpenAI, TRL, axolotl, LLaMA-Factory, ms-swift and verl spell them."""

import json
from typing import Any

from orchestrator.data.rows.calls import read_calls
from orchestrator.data.rows.cells import as_text, is_blank, is_flag, plain, structured, truth
from orchestrator.data.rows.turns import Turn
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

MAX_MESSAGES = 2000

_CALLERS = ("function_call", "tool_call", "tool_use")
_RESULTS = ("function_response", "tool_response", "tool_result", "function_call_output")
_THINKERS = ("reasoning_content", "reasoning", "thinking", "thought", "think", "analysis")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "reasoning", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", *_RESULTS), "tool"),
}
_CONTENTS = ("content", "value", "text", "output", "refusal")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# Each is false, or 0, for a turn that must not be trained.
_WEIGHTS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale")
_MASKS = ("mask", "masked")
_LABELS = ("role", "from", "type", "name", "id", "call_id", "tool_call_id", "status", "index", "timestamp")
_KNOWN = frozenset((*_LABELS, *_CONTENTS, *_THINKERS, *_WEIGHTS, *_MASKS, "tool_calls", "function_call"))
_EXAMPLE = '{"role": "user", "content": "..."}'


def read_messages(value: Any, where: str, column: str, remark: Remark) -> list[Turn]:
    value = structured(value, where, column)
    if value is None:
        return []
    if isinstance(value, dict):
        value = _transposed(value)
    if not isinstance(value, list):
        raise InputError(f"{where}: {column} must be a list of messages, like {_EXAMPLE}.")
    if len(value) > MAX_MESSAGES:
        raise InputError(f"{where}: this conversation has over {MAX_MESSAGES:,} messages, which is the limit.")
    turns: list[Turn] = []
    for number, item in enumerate(value, 1):
        if type(item) is dict and len(item) == 2 and type(item.get("content")) is str and item.get("role") == "user":
            turns.append(Turn("user", as_text(item["content"], where, column)))
        elif isinstance(item, list) and len(item) == 2:  # Alpaca's history is pairs of prompt and answer.
            asked, answered = (as_text(text, where, column) for text in item)
            turns += [Turn("user", asked), Turn("assistant", answered, trained=bool(answered.strip()))]
        else:
            _add(turns, item, where, f"message {number}", remark)
    return turns


def _transposed(value: dict[str, Any]) -> list[Any]:
    """One message, or the lists of each key's values that `datasets` makes of a sequence of objects."""
    speakers = value.get("role") or value.get("from")
    if isinstance(speakers, list) and all(isinstance(v, list) and len(v) == len(speakers) for v in value.values()):
        return [dict(zip(value, values, strict=True)) for values in zip(*value.values(), strict=True)]
    return [value]


def _add(turns: list[Turn], item: Any, where: str, what: str, remark: Remark) -> None:
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = structured(item, where, what)
    if not isinstance(item, dict):
        raise InputError(f"{where}: {what} must be an object, like {_EXAMPLE}.")
    fields = {key.strip().lower(): value for key, value in item.items()}
    speaker = str(fields.get("role") or fields.get("from") or fields.get("type") or "")
    speaker = speaker.strip().lower().replace("-", "_")
    if speaker not in ROLES:
        found = f"the unknown role {speaker!r:.40}" if speaker else "no role"
        raise InputError(f"{where}: {what} has {found}. Use system, user, assistant or tool.")
    *results, turn = _turns(_spelled_out(fields, speaker), ROLES[speaker], where, what, remark)
    turns += results
    last = turns[-1] if turns and turns[-1].role == turn.role == "assistant" else None
    # Some give a turn's reasoning, its text and each of its calls a message of their own.
    if last and (speaker in _CALLERS or (last.reasoning and not (last.text or last.calls or turn.reasoning))):
        trained = turn.trained and (last.trained or not (last.text.strip() or last.calls or last.reasoning))
        if (last.trained or turn.trained) and not trained:
            remark("a turn is only partly marked as not to be trained, so none of it is")
        reasoning = "\n\n".join(dict.fromkeys(filter(None, (last.reasoning, turn.reasoning))))
        turns[-1] = last._replace(
            text=last.text + turn.text, reasoning=reasoning, calls=last.calls + turn.calls, trained=trained
        )
    else:
        turns.append(turn)


def _spelled_out(fields: dict[str, Any], speaker: str) -> dict[str, Any]:
    """A message whose role says that it is a call or reasoning, as an assistant's."""
    if speaker not in (*_CALLERS, "reasoning"):
        return fields
    content = next((fields[key] for key in (*_CONTENTS, "summary") if not is_blank(fields.get(key))), None)
    rest = {key: value for key, value in fields.items() if key not in (*_CONTENTS, "summary", "arguments")}
    if speaker == "reasoning":
        return rest | {"reasoning": content, "content": ""}
    if content is None:
        return rest | {"tool_calls": _call_in(fields), "name": None, "call_id": None}
    thought, tag, call = content.rpartition("</think>") if str(content).lstrip()[:7] == "<think>" else ("", "", content)
    return rest | {"content": thought + tag, "tool_calls": call}


def _turns(fields: dict[str, Any], role: str, where: str, what: str, remark: Remark) -> list[Turn]:
    """More than one where a message's parts hold tools' results."""
    filled = [key for key in _CONTENTS if key in fields and not is_blank(fields[key])]
    content = fields[filled[0]] if filled else next((fields[k] for k in _CONTENTS if fields.get(k) is not None), "")
    if len(fields) == 2 and type(content) is str and content:
        text = as_text(content, where, what)
        return [Turn(role, text, trained=role == "assistant" and not text.isspace())]
    calls = read_calls(fields.get("tool_calls") or fields.get("function_call"), where, what, remark)
    thoughts = _thoughts(fields, where, remark)
    if not (calls or thoughts) and fields.keys().isdisjoint(_CONTENTS):
        raise InputError(f"{where}: {what} has no content.")
    for key in [key for key in fields if key not in _KNOWN] + [key for key in filled if fields[key] != content]:
        if not is_blank(fields[key]):
            remark(f"the key {key:.40} of a message is not used")
    texts, results, wanted = [], [], _is_wanted(fields, remark)
    for part in _parts(content, role, where, what):
        kind, value = part.get("type") or "text", _value(part)
        if not _is_wanted(part, remark) and wanted:
            remark("a turn is only partly marked as not to be trained, so none of it is")
            wanted = False
        if kind in _TEXT_PARTS and value is None and not is_blank({k: v for k, v in part.items() if k != "type" and v}):
            raise InputError(f"{where}: {what} has a part whose text is not under `text` or `value`.")
        if kind in _TEXT_PARTS:
            texts.append(as_text(value, where, what))
        elif kind in _THINKERS:
            thoughts.append(_text(value, where, what))
        elif kind in _CALLERS:
            thoughts += _thoughts(part, where, remark)
            calls += read_calls(value or _call_in(part), where, what, remark)
        elif kind in _RESULTS:
            call_id = as_text(part.get("tool_use_id") or part.get("tool_call_id"), where, what)
            results.append(Turn("tool", _text(value, where, what), call_id=call_id))
        else:
            raise InputError(f"{where}: {what} has a part that is not text. Images and sound cannot be trained on.")
    text, reasoning = "".join(texts), "\n\n".join(dict.fromkeys(filter(str.strip, thoughts)))
    if role != "assistant" and (calls or reasoning):
        remark("the reasoning or tool calls of a message that is not the assistant's are not used")
        calls, reasoning = (), ""
    if role != "assistant" and any(truth(fields.get(key)) == (key in _WEIGHTS) for key in (*_WEIGHTS, *_MASKS)):
        remark("a prompt or a tool's result is marked to be trained, but only the assistant's turns are")
    trained = wanted and role == "assistant" and bool(text.strip() or calls or reasoning)
    name, call_id = (
        as_text(v, where, what) for v in (fields.get("name"), fields.get("tool_call_id") or fields.get("call_id"))
    )
    return results + ([Turn(role, text, reasoning, calls, trained, name, call_id)] if text or not results else [])


def _call_in(fields: dict[str, Any]) -> dict[str, Any]:
    """Of a message or a part that is itself the call, without the keys that are read as a message's."""
    return {k: v for k, v in fields.items() if k not in ("role", "from", "timestamp", *_THINKERS, *_WEIGHTS, *_MASKS)}


def _thoughts(fields: dict[str, Any], where: str, remark: Remark) -> list[str]:
    thoughts = []
    for key in (key for key in _THINKERS if not is_blank(fields.get(key))):
        if is_flag(fields[key]):
            remark(f"the key {key} of a message is a setting, and is not trained as reasoning")
        else:
            thoughts.append(_text(fields[key], where, key))
    return thoughts


def _parts(content: Any, role: str, where: str, what: str) -> list[dict[str, Any]]:
    def is_part(item: Any) -> bool:
        return isinstance(item, dict) and (role != "tool" or item.get("type") in (*_TEXT_PARTS, *_RESULTS))

    if isinstance(content, list) and all(map(is_part, content)) and (content or role != "tool"):
        return content
    return [{"text": _text(content, where, what) if role == "tool" else content}]


def _value(part: dict[str, Any]) -> Any:
    keys = (*_CONTENTS, str(part.get("type")))
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _text(value: Any, where: str, what: str) -> str:
    """Of what may be text, parts of text, or any JSON."""
    if isinstance(value, list) and value and all(isinstance(v, dict) and v.get("type") in _TEXT_PARTS for v in value):
        return "".join(as_text(_value(part), where, what) for part in value)
    if isinstance(value, dict | list):
        return json.dumps(plain(value), ensure_ascii=False, default=str)
    return as_text(value, where, what)


def _is_wanted(fields: dict[str, Any], remark: Remark) -> bool:
    wanted = True
    for key in (key for key in (*_WEIGHTS, *_MASKS) if not is_blank(fields.get(key))):
        if (value := truth(fields[key])) is None:
            remark(f"a message's {key} is neither 0 nor 1, and counts as 1")
        elif value == (key in _MASKS):
            wanted = False
    return wanted
