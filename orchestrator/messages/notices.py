"""The messages that a run gives its user as it goes. Each has a kind, so that nothing has to parse its text."""

from dataclasses import dataclass, replace
from typing import Literal

NoticeKind = Literal[
    "info",
    "warning",  # The user may have to act. The Python API issues these notices as OrchWarning.
    "preemption",
    "checkpoint",  # Checkpoint notices are frequent, so views that show several runs leave them out.
    "success",
]


@dataclass(frozen=True)
class Notice:
    text: str
    kind: NoticeKind = "info"

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.kind == "warning" else self.text

    def with_text(self, text: str) -> "Notice":
        return replace(self, text=text)


def warning(text: str) -> Notice:
    return Notice(text, "warning")
