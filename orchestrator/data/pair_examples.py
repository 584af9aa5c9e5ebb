"""Rows of preference data to examples: the chosen side and then the rejected one, both or neither."""

from collections.abc import Iterator

import numpy as np

from orchestrator.data import shards
from orchestrator.data.chunks import ChunkBuilder
from orchestrator.data.examples import Encoder, Unencoded
from orchestrator.data.formats import Passage, Row
from orchestrator.data.rows.meaning import Skipped, TooLong
from orchestrator.data.rows.pairs import SAME, as_one, interpret_pair
from orchestrator.data.rows.shapes import RowShape, pair_shapes
from orchestrator.data.shards import Words
from orchestrator.data.tally import Tally
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource
from orchestrator.recipe.training import DPO, Objective


def encoder_for(tokenizer: ModelTokenizer, seq_len: int, objective: Objective, text_len: int | None = None) -> Encoder:
    return (PairEncoder if objective.compares else Encoder)(tokenizer, seq_len, text_len)


class PairEncoder(Encoder):
    sides = DPO.sides

    def passages(self, passages: list[Passage], *, first: bool) -> Words:
        raise InputError(f"{passages[0].where}: plain text has no chosen and rejected answers for `objective: dpo`.")

    def _shape(self, row: Row, source: DataSource) -> RowShape:
        self._shapes = pair_shapes(row, source)
        return as_one(*self._shapes)

    def _jobs(self, row: Row, shape: RowShape, remarks: dict[str, None], tally: Tally) -> list[Unencoded]:
        sides = interpret_pair(row, *self._shapes, remarks.setdefault)
        return [self._job(row.where, side, remarks, tally) for side in sides]

    def _add_row(
        self, jobs: list[Unencoded], encoded: list[list[list[int]]], built: ChunkBuilder, tally: Tally
    ) -> None:
        pair, of_pair = ChunkBuilder(), Tally()
        if isinstance(jobs[0].meaning, str):
            self._add_texts(jobs[0], iter(encoded), pair, of_pair)
        else:
            super()._add_row(jobs, encoded, pair, of_pair)
        sides = list(pair.finish(of_pair).examples())
        if len(sides) != len(jobs):
            raise Skipped("the chat template rewrites earlier answers, so a pair can differ only in its last one")
        if np.array_equal(sides[0], sides[1]):
            within = f"{SAME} within data.seq_len ({self._seq_len:,} tokens)"
            raise TooLong(within) if of_pair.truncated else Skipped(SAME)
        for at, words in enumerate(sides):
            built.add_marked(words & shards.TOKEN, words >= shards.TRAINED, starts_row=not at)
        tally.stop_tokens |= of_pair.stop_tokens
        if of_pair.truncated:
            tally.truncate(jobs[0].where)

    def _add_texts(self, job: Unencoded, encoded: Iterator[list[list[int]]], pair: ChunkBuilder, tally: Tally) -> None:
        """With no template. Their prompt is the tokens that both begin with."""
        sides = [self._document(pieces, first=True, last=True) for pieces in encoded]
        shared = next((at for at, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), min(map(len, sides)))
        if shared <= len(self._tokenizer.text_prefix):
            job.remarks["the two texts begin differently and the row has no prompt, so they are compared whole"] = None
        for ids in (ids[: self._seq_len] for ids in sides):
            prompt = min(shared, len(ids))
            pair.add(ids, (prompt, len(ids) - prompt), starts_row=True)
        tally.stop_tokens.add(self._tokenizer.eos_id)
        tally.truncated = max(map(len, sides)) > self._seq_len
