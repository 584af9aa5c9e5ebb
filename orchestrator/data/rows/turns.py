"""The one form of a conversation that every row format is converted to."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

TYPED_MARK = "<image>"  # People type this where an image stands.
IMAGE_MARK = "\ufdd0"  # An image stands here in a turn's text. Unicode keeps this character out of all real text.


class Call(NamedTuple):
    """A call to a tool."""

    name: str
    arguments: Any
    id: str = ""


class Turn(NamedTuple):
    role: str  # The role is system, user, assistant or tool.
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    trained: bool = False
    name: str = ""
    call_id: str = ""  # In a tool's turn, this is the id of the call that it answers.
    tagged_reasoning: str = ""  # This is the reasoning in its tags, for a template that has no field for reasoning.
    # Later prompts lack `tagged_reasoning`, since an inference server keeps it apart from the text.
    omits_reasoning_later: bool = False
    # There is one of these for each `IMAGE_MARK` in the text. Once its row is parsed, each is an `ImageRef`.
    # Before that it is the part's image, its index in the row's column, or None.
    images: tuple[Any, ...] = ()

    @property
    def shown_text(self) -> str:
        """The text as people would type it."""
        return self.text.replace(IMAGE_MARK, TYPED_MARK) if self.images else self.text


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[Any] | None = None
    # These are variables for the chat template, like `enable_thinking`.
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[Any]:
        return [image for turn in self.turns for image in turn.images]
