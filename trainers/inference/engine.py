"""The interface through which `orch generate` and `orch eval` get answers, whichever program computes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.evaluation.generation import Answer, Sampling


@dataclass(frozen=True)
class Question:
    """A prompt's tokens. Its `number` seeds its sampling, so that its draws do not depend on the other prompts."""

    number: int
    tokens: Sequence[int]
    images: Sequence[Path] = ()


class Completion(NamedTuple):
    tokens: list[int]  # These end with a stop token, unless they were cut off.
    log_prob: float | None = None  # This is the sum over the tokens, if the engine was asked for it.


class Engine(ABC):
    """A loaded model that answers prompts. The same call on the same hardware gives the same answers."""

    part_rows: int  # A call with this many questions keeps the hardware busy, and takes minutes at most.

    @abstractmethod
    def complete(
        self, questions: Sequence[Question], sampling: Sampling, progress: Callable[[int], None]
    ) -> list[Completion]:
        """Continues the questions, in their order. `progress` gets the number that are done, now and then."""

    def answer(
        self, questions: Sequence[Question], sampling: Sampling, progress: Callable[[int], None] = lambda done: None
    ) -> list[Answer]:
        """Returns the answers without their stop tokens, which do not count against `max_new_tokens`."""
        limit, answers = sampling.max_new_tokens, []
        for tokens, _ in self.complete(questions, sampling.replace(max_new_tokens=limit + 1), progress):
            is_finished = bool(tokens) and tokens[-1] in sampling.stops
            answers.append(Answer(tokens[:-1] if is_finished else tokens[:limit], is_finished))
        return answers

    def close(self) -> None:
        """Frees the model's memory."""
        return
