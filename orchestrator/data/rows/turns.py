"""A conversation in the one form that every spelling is brought to."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Call(NamedTuple):
    name: str
    arguments: Any
    id: str = ""


class Turn(NamedTuple):
    role: str  # system, user, assistant or tool.
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    trained: bool = False
    name: str = ""
    call_id: str = ""
    thought: str = ""  # The reasoning with its tags, for a template that has no field for it.
    forgotten: bool = False  # Later prompts lack the thought, as a server keeps it apart from the text.


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # For the template, like `enable_thinking`.
