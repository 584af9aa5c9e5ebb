"""Read lists of messages as OpenAI, TRL, axolotl, LLaMA-Factory, ms-swift and verl write them.

For error messages, `where` is the row's file and line, and `what` names the message, like "message 3".
"""

import json
from typing import Any

from orchestrator.data.rows.cells import as_bool, as_structure, as_text, is_blank, is_flag, undo_arrow_changes
from orchestrator.data.rows.images import IMAGE_PART_TYPES, NO_MEDIA, image_in, images_in, is_media, with_own_images
from orchestrator.data.rows.tool_calls import read_calls
from orchestrator.data.rows.turns import IMAGE_MARK, Turn
from orchestrator.data.tally import Remark
from orchestrator.messages.errors import InputError

MAX_MESSAGES = 2000

# A role, a type of content part or a key may have any of these names for a call, a result or reasoning.
_CALL_NAMES = ("function_call", "tool_call", "tool_use")
_RESULT_NAMES = ("function_response", "tool_response", "tool_result", "function_call_output")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking", "thought", "think", "analysis")
# This maps each known name of a speaker to one of the four roles.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "reasoning", *_CALL_NAMES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", *_RESULT_NAMES), "tool"),
}
# A message's content is under the first of these keys that is filled.
_CONTENT_KEYS = ("content", "value", "text", "output", "refusal")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# A message is not trained if one of the weight keys is false or 0, or if one of the mask keys is true.
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale")
_MASK_KEYS = ("mask", "masked")
# These keys hold no content, so leaving them unused needs no warning.
_METADATA_KEYS = ("role", "from", "type", "name", "id", "call_id", "tool_call_id", "status", "index", "timestamp")
_KNOWN_KEYS = frozenset(
    (*_METADATA_KEYS, *_CONTENT_KEYS, *_REASONING_NAMES, *_WEIGHT_KEYS, *_MASK_KEYS, "tool_calls", "function_call")
) | {"images", "image"}
_EXAMPLE = '{"role": "user", "content": "..."}'


def read_messages(value: Any, where: str, column: str, remark: Remark) -> list[Turn]:
    """Returns the turns in a cell, which holds a list of messages or a string that can be parsed as one."""
    value = as_structure(value, where, column)
    if value is None:
        return []
    if isinstance(value, dict):
        value = _messages_in_object(value)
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
            _add_message(turns, item, where, f"message {number}", remark)
    return turns


def _messages_in_object(value: dict[str, Any]) -> list[Any]:
    """Returns the messages in an object.

    It is either one message, or a list of values under each key, which is how `datasets` stores a sequence of objects.
    """
    speakers = value.get("role") or value.get("from")
    if isinstance(speakers, list) and all(isinstance(v, list) and len(v) == len(speakers) for v in value.values()):
        return [dict(zip(value, values, strict=True)) for values in zip(*value.values(), strict=True)]
    return [value]


def _add_message(turns: list[Turn], item: Any, where: str, what: str, remark: Remark) -> None:
    """Appends one message to `turns`, or merges it into the last turn if both are parts of one answer."""
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = as_structure(item, where, what)
    if not isinstance(item, dict):
        raise InputError(f"{where}: {what} must be an object, like {_EXAMPLE}.")
    fields = {key.strip().lower(): value for key, value in item.items()}
    speaker = str(fields.get("role") or fields.get("from") or fields.get("type") or "")
    speaker = speaker.strip().lower().replace("-", "_")
    if speaker not in ROLES:
        problem = f"the unknown role {speaker!r:.40}" if speaker else "no role"
        raise InputError(f"{where}: {what} has {problem}. Use system, user, assistant or tool.")
    *results, turn = _read_turns(_as_assistant_message(fields, speaker), ROLES[speaker], where, what, remark)
    turns += results
    last = turns[-1] if turns and turns[-1].role == turn.role == "assistant" else None
    # Some formats give a turn's reasoning, its text and each of its calls a message of their own.
    if last and (speaker in _CALL_NAMES or (last.reasoning and not (last.text or last.calls or turn.reasoning))):
        trained = turn.trained and (last.trained or not (last.text.strip() or last.calls or last.reasoning))
        if (last.trained or turn.trained) and not trained:
            remark("a turn is only partly marked as not to be trained, so none of it is")
        reasoning = "\n\n".join(dict.fromkeys(filter(None, (last.reasoning, turn.reasoning))))
        turns[-1] = last._replace(
            text=last.text + turn.text, reasoning=reasoning, calls=last.calls + turn.calls, trained=trained
        )
    else:
        turns.append(turn)


def _as_assistant_message(fields: dict[str, Any], speaker: str) -> dict[str, Any]:
    """Rewrites a message whose role says that it is a call or reasoning as an ordinary assistant's message."""
    if speaker not in (*_CALL_NAMES, "reasoning"):
        return fields
    content = next((fields[key] for key in (*_CONTENT_KEYS, "summary") if not is_blank(fields.get(key))), None)
    rest = {key: value for key, value in fields.items() if key not in (*_CONTENT_KEYS, "summary", "arguments")}
    if speaker == "reasoning":
        return rest | {"reasoning": content, "content": ""}
    if content is None:
        return rest | {"tool_calls": _call_in(fields), "name": None, "call_id": None}
    thought, tag, call = content.rpartition("</think>") if str(content).lstrip()[:7] == "<think>" else ("", "", content)
    return rest | {"content": thought + tag, "tool_calls": call}


def _read_turns(fields: dict[str, Any], role: str, where: str, what: str, remark: Remark) -> list[Turn]:
    """Returns the message's turn, preceded by a turn for each tool result among its content parts."""
    filled = [key for key in _CONTENT_KEYS if key in fields and not is_blank(fields[key])]
    content = fields[filled[0]] if filled else next((fields[k] for k in _CONTENT_KEYS if fields.get(k) is not None), "")
    if len(fields) == 2 and type(content) is str and content:
        text = as_text(content, where, what)
        return [Turn(role, text, trained=role == "assistant" and not text.isspace())]
    calls = read_calls(fields.get("tool_calls") or fields.get("function_call"), where, what, remark)
    thoughts = _thoughts(fields, where, remark)
    if not (calls or thoughts) and fields.keys().isdisjoint(_CONTENT_KEYS):
        raise InputError(f"{where}: {what} has no content.")
    for key in [key for key in fields if key not in _KNOWN_KEYS] + [key for key in filled if fields[key] != content]:
        if is_media(key) and not is_blank(fields[key]):
            raise InputError(f"{where}: {what} has {key:.40}. {NO_MEDIA}")
        if not is_blank(fields[key]):
            remark(f"the key {key:.40} of a message is not used")
    texts, images, results, is_trainable = [], [], [], _is_trainable(fields, remark)
    for part in _parts(content, role, where, what):
        kind, value = _part_type(part), _part_value(part)
        if not _is_trainable(part, remark) and is_trainable:
            remark("a turn is only partly marked as not to be trained, so none of it is")
            is_trainable = False
        if (
            kind in _TEXT_PART_TYPES
            and value is None
            and not is_blank({k: v for k, v in part.items() if k != "type" and v})
        ):
            raise InputError(f"{where}: {what} has a part whose text is not under `text` or `value`.")
        if kind in _TEXT_PART_TYPES:
            texts.append(as_text(value, where, what))
        elif kind in _REASONING_NAMES:
            thoughts.append(_text(value, where, what))
        elif kind in _CALL_NAMES:
            thoughts += _thoughts(part, where, remark)
            calls += read_calls(value or _call_in(part), where, what, remark)
        elif kind in _RESULT_NAMES:
            call_id = as_text(part.get("tool_use_id") or part.get("tool_call_id"), where, what)
            results += _read_turns({"content": value, "call_id": call_id, "name": ""}, "tool", where, what, remark)
        elif kind in IMAGE_PART_TYPES:
            texts.append(IMAGE_MARK + as_text(part.get("text"), where, what))
            images.append(image_in(part) or (part["index"] if type(part.get("index")) is int else None))
        else:
            known = NO_MEDIA if is_media(kind) else "Only text and images can be trained on."
            raise InputError(f"{where}: {what} has a part of the type {kind:.40}. {known}")
    text, reasoning = "".join(texts), "\n\n".join(dict.fromkeys(filter(str.strip, thoughts)))
    if role != "assistant" and (calls or reasoning):
        remark("the reasoning or tool calls of a message that is not the assistant's are not used")
        calls, reasoning = (), ""
    if role != "assistant" and any(
        as_bool(fields.get(key)) == (key in _WEIGHT_KEYS) for key in (*_WEIGHT_KEYS, *_MASK_KEYS)
    ):
        remark("a prompt or a tool's result is marked to be trained, but only the assistant's turns are")
    trained = is_trainable and role == "assistant" and bool(text.strip() or calls or reasoning)
    name, call_id = (
        as_text(v, where, what) for v in (fields.get("name"), fields.get("tool_call_id") or fields.get("call_id"))
    )
    turn = Turn(role, text, reasoning, calls, trained, name, call_id, images=tuple(images))
    if listed := [image for key in ("images", "image") for image in images_in(fields.get(key), where, what)]:
        if images:
            raise InputError(f"{where}: {what} has images both as parts and under a key of its own. Keep one kind.")
        turn = with_own_images(turn, listed, where)
    return results + ([turn] if turn.text or not results else [])


def _call_in(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the call in a message or a part that is itself a call, without the keys that describe a message."""
    return {
        k: v
        for k, v in fields.items()
        if k not in ("role", "from", "timestamp", *_REASONING_NAMES, *_WEIGHT_KEYS, *_MASK_KEYS)
    }


def _thoughts(fields: dict[str, Any], where: str, remark: Remark) -> list[str]:
    """Returns the texts under the message's keys for reasoning."""
    thoughts = []
    for key in (key for key in _REASONING_NAMES if not is_blank(fields.get(key))):
        if is_flag(fields[key]):
            remark(f"the key {key} of a message is a setting, and is not trained as reasoning")
        else:
            thoughts.append(_text(fields[key], where, key))
    return thoughts


def _parts(content: Any, role: str, where: str, what: str) -> list[dict[str, Any]]:
    """Returns a message's content as a list of typed parts."""

    def is_part(item: Any) -> bool:
        known_types = (*_TEXT_PART_TYPES, *_RESULT_NAMES, *IMAGE_PART_TYPES)
        return isinstance(item, dict) and (role != "tool" or item.get("type") in known_types)

    if isinstance(content, list) and all(map(is_part, content)) and (content or role != "tool"):
        return content
    return [{"text": _text(content, where, what) if role == "tool" else content}]


def _part_type(part: dict[str, Any]) -> str:
    """Returns the part's type. Qwen's API leaves it out, and names a part's only key after it."""
    named = (key for key, value in part.items() if (key in IMAGE_PART_TYPES or is_media(key)) and not is_blank(value))
    return str(part.get("type") or next(named, "text"))


def _part_value(part: dict[str, Any]) -> Any:
    keys = (*_CONTENT_KEYS, str(part.get("type")))
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _text(value: Any, where: str, what: str) -> str:
    """Returns the text of a value that may be a string, a list of text parts, or any other JSON."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(v, dict) and v.get("type") in _TEXT_PART_TYPES for v in value)
    ):
        return "".join(as_text(_part_value(part), where, what) for part in value)
    if isinstance(value, dict | list):
        return json.dumps(undo_arrow_changes(value), ensure_ascii=False, default=str)
    return as_text(value, where, what)


def _is_trainable(fields: dict[str, Any], remark: Remark) -> bool:
    """Returns False if a weight or a mask says that the message or part must not be trained."""
    is_trainable = True
    for key in (key for key in (*_WEIGHT_KEYS, *_MASK_KEYS) if not is_blank(fields.get(key))):
        if (value := as_bool(fields[key])) is None:
            remark(f"a message's {key} is neither 0 nor 1, and counts as 1")
        elif value == (key in _MASK_KEYS):
            is_trainable = False
    return is_trainable
