"""Check that everything which a conversation says is in the text that a template rendered from it."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.data.rows.turns import IMAGE_MARK, Call, Turn

_WORD = re.compile(r"\w+")
_NEAR_CHARS = 256
_ROLE_DESCRIPTIONS = {"system": "a system message", "user": "a user's message", "tool": "a tool's result"}


def lost_from_answer(turn: Turn, text: str) -> str:
    """Returns what the text lacks of this answer, in words for a message, or "" if it lacks nothing."""
    if turn.text.strip() not in text:
        return "the text of answers"
    if turn.reasoning.strip() not in text:
        return "reasoning"
    return "a tool call" if turn.calls and not _has_calls(turn.calls, text) else ""


def lost_from_prompt(turns: Sequence[Turn], text: str) -> str:
    """Returns what the prompt lacks of these untrained turns, in words for a message, or "".

    An answer's reasoning is not looked for, since a template may drop it from earlier turns, as it will at inference.
    """
    seen: dict[str, int] = {}
    parts = ((turn, part) for turn in turns for part in (turn.text.split(IMAGE_MARK) if turn.images else [turn.text]))
    for turn, part in parts:
        content = part.strip()
        times = seen[content] = seen.get(content, 0) + 1
        if turn.calls:
            if not _has_calls(turn.calls, text):
                return "a tool call"
        elif not (content in text if times == 1 else text.count(content) >= times) and not (
            turn.role == "tool" and _has_words(content, text)
        ):
            return _ROLE_DESCRIPTIONS.get(turn.role, "an earlier answer")
    return ""


def _has_calls(calls: Sequence[Call], text: str) -> bool:
    named = all(text.count(name) >= times for name, times in Counter(call.name for call in calls).items())
    return named and _has_words(" ".join(leaf for call in calls for leaf in _leaves(call.arguments)), text)


def _has_words(content: str, text: str) -> bool:
    """Returns whether the text has every word of `content`. Templates quote and escape in their own ways."""
    if content in text:
        return True
    position = 0
    for word in dict.fromkeys(_WORD.findall(content)):
        # The search widens from the previous word, since searching the whole text for each word takes quadratic time.
        spellings, reach = dict.fromkeys((word, json.dumps(word)[1:-1])), _NEAR_CHARS
        while (
            match_at := max(text.find(spelling, max(0, position - reach), position + reach) for spelling in spellings)
        ) < 0:
            if reach > len(text):
                return False
            reach *= 4
        position = match_at
    return True


def _leaves(value: Any) -> Iterator[str]:
    """Yields the keys, strings and numbers of a JSON value as text."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        yield from (leaf for item in value for leaf in _leaves(item))
    elif value is not None and not isinstance(value, bool):
        yield str(value)
