"""The interface through which `orch generate` and `orch eval` get answers, whichever program computes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.evaluation.generation import Answer, Sampling


@dataclass(frozen=True)
class Question:
    """A prompt's tokens. Its `number` seeds its sampling, so that its draws do not depend on the other prompts."""

    number: int
    tokens: Sequence[int]


class Engine(ABC):
    """A loaded model that answers prompts. The same call on the same hardware gives the same answers."""

    part_rows: int  # A call with this many questions keeps the hardware busy, and takes minutes at most.

    @abstractmethod
    def answer(
        self, questions: Sequence[Question], sampling: Sampling, progress: Callable[[int], None] = lambda done: None
    ) -> list[Answer]:
        """Returns the answers in the order of the questions. `progress` gets the number that are done, now and then."""

    def close(self) -> None:
        """Frees the model's memory."""
        return
