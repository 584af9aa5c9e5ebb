"""Supplies a run's global batches for training and evaluation, and checks that the model can read them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.data.mixing import EVAL_PATH, source_names
from orchestrator.data.prepared.reader import PackedData, PackedSequence
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import Settings, longest_input
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP, ModelSetup
from trainers.train.batches import unpack


@dataclass(frozen=True)
class BatchFeed:
    recipe: Recipe
    data: PackedData
    total_steps: int
    text_config: Settings | None = None  # Nothing is checked until there is a model.
    setup: ModelSetup = DEFAULT_SETUP

    @property
    def steps_per_epoch(self) -> float:
        return self.data.info.sequences / self.recipe.batch_size

    def batch(self, step: int) -> list[PackedSequence]:
        batch = self._check_readable(self.data.batch(step, self.recipe.batch_size, self.recipe.train.seed))
        token = self.setup.closing_token
        return batch if token is None else [self._with_closing_token(sequence, token) for sequence in batch]

    def held_out(self) -> dict[str, range]:
        """Returns the indices of each data source's held-out sequences. Sources that have none are left out."""
        assert self.recipe.data
        names = [*source_names(self.recipe.data), EVAL_PATH]
        return {name: indices for name, indices in zip(names, self.data.eval_ranges(), strict=False) if indices}

    def eval_batches(self, indices: range) -> Iterator[list[PackedSequence]]:
        size = self.recipe.batch_size * self.recipe.samples  # A held-out prompt gets one answer.
        return (
            self._check_readable(self.data.eval(start, min(size, indices.stop - start))) for start in indices[::size]
        )

    def every_batch(self) -> Iterator[tuple[int, list[PackedSequence]]]:
        """Yields all the batches that the run may read, each with its step. The held-out ones come first, as step 0."""
        for indices in self.held_out().values():
            yield from ((0, batch) for batch in self.eval_batches(indices))
        yield from ((step, self.batch(step)) for step in range(1, self.total_steps + 1))

    def _with_closing_token(self, sequence: PackedSequence, closing_token: int) -> PackedSequence:
        """Ends each example with the base's stop token, if its last answer ends with a new stop token.

        Programs that load an adapter use the base's generation settings, and would run past the new token.
        """
        max_length, examples = longest_input(self.text_config or {}) or math.inf, []
        for tokens, trained, *_ in unpack(sequence):
            end = int(np.flatnonzero(trained).max(initial=0)) + 1
            if tokens[end - 1] in self.setup.new_stops and end < max_length:
                tokens, trained = np.append(tokens[:end], closing_token), np.append(trained[:end], True)
            examples.append((tokens, trained, np.arange(len(tokens))))
        all_tokens, all_trained, positions = map(np.concatenate, zip(*examples, strict=True))
        return PackedSequence(all_tokens, all_trained, positions, images=sequence.images)

    def _check_readable(self, batch: list[PackedSequence]) -> list[PackedSequence]:
        """Returns the batch if the model can read it. On a GPU, a bad index would fail with no hint of the cause."""
        if self.text_config is None:
            return batch
        vocabulary = self.text_config["vocab_size"]
        if (token := max(int(sequence.tokens.max()) for sequence in batch)) >= vocabulary:
            raise OrchError(
                f"The data has token {token}, but the model's vocabulary ends at {vocabulary - 1}. "
                "Use the model's own tokenizer."
            )
        longest = max(int(sequence.positions.max()) for sequence in batch) + 1 + self.recipe.new_tokens
        if longest > (limit := longest_input(self.text_config) or longest):
            raise OrchError(f"An example has {longest} tokens, and the model reads {limit}. Set data.seq_len: {limit}.")
        return batch
