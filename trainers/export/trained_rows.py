"""A few trained rows, and how well a model fits them. By these a merge is judged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

from orchestrator.data.reader import Packed
from trainers.train.batches import Example, unpack
from trainers.train.model_parts import unwrapped

_TOKENS_TIMES_PARAMETERS = 1e11  # A pass over them takes a CPU a few seconds.
_MOST_TOKENS = 8192


class TrainedRows(NamedTuple):
    examples: Sequence[Example]
    sides: int

    @classmethod
    def of(cls, sample: Sequence[Packed], sides: int, parameters: int) -> "TrainedRows":
        """Takes whole rows for as long as they fit, which may be none."""
        examples, kept = [example for sequence in sample for example in unpack(sequence)], list[Example]()
        room = min(_MOST_TOKENS, _TOKENS_TIMES_PARAMETERS / parameters)
        for row in (examples[start : start + sides] for start in range(0, len(examples), sides)):
            if (tokens := sum(len(example.tokens) for example in row)) <= room:
                kept, room = kept + row, room - tokens
        return cls(kept, sides)

    @property
    def trained_tokens(self) -> int:
        return sum(int(example.trained.sum()) for example in self.examples)

    @torch.no_grad()
    def fit(self, model: Any) -> float:
        """Returns the log-probability of the trained tokens, in which a rejected answer's counts against."""
        total = 0.0
        for at, example in enumerate(self.examples):
            tokens, trained = torch.from_numpy(example.tokens)[None], torch.from_numpy(example.trained[1:])
            logits = unwrapped(model.eval())(input_ids=tokens, use_cache=False).logits[0, :-1][trained]
            loss = float(cross_entropy(logits, tokens[0, 1:][trained], reduction="none").double().sum())
            total += loss if at % self.sides else -loss
        return total
