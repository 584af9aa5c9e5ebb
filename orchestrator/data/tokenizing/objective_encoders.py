"""Encode the rows of the objectives that do not simply learn their answers: pairs, labelled answers and prompts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.data.formats.row import Passage, Row
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.shards import FlaggedTokens
from orchestrator.data.rows.cells import as_bool, is_blank
from orchestrator.data.rows.pairs import SAME_ANSWERS, combined_shape, parse_pair
from orchestrator.data.rows.parse import Skipped, TooLong, parse_row, row_key
from orchestrator.data.rows.prompts import parse_prompt, prompt_shape, reference_column, reference_in, shown_shape
from orchestrator.data.rows.shapes import RowShape, pair_shapes
from orchestrator.data.rows.turns import Conversation, Turn
from orchestrator.data.tally import Tally
from orchestrator.data.tokenizing.chunks import ChunkBuilder
from orchestrator.data.tokenizing.encoder import Encoder, PendingSide
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource
from orchestrator.recipe.training import DPO, Objective
from orchestrator.text.json_line import as_json_line

# A prompt is rendered before this answer, so that it ends exactly as it would in training.
_ANY_ANSWER = Turn("assistant", "Yes.", trained=True)
_ANY_ANSWER_TOKENS = 64  # That answer and its marks have at most this many tokens.


def encoder_for(tokenizer: ModelTokenizer, seq_len: int, objective: Objective, text_len: int | None = None) -> Encoder:
    if objective.samples_answers:
        return PromptEncoder(tokenizer, seq_len, objective)
    return {"answers": Encoder, "pairs": PairEncoder, "labelled": LabelEncoder}[objective.rows](
        tokenizer, seq_len, text_len
    )


class PairEncoder(Encoder):
    """Encodes a row of preference data as two examples, the chosen side first. If either fails, both are skipped."""

    sides = DPO.sides

    def passages(self, passages: list[Passage], *, first: bool) -> FlaggedTokens:
        raise InputError(f"{passages[0].where}: plain text has no chosen and rejected answers for `objective: dpo`.")

    def _shape(self, row: Row, source: DataSource) -> RowShape:
        self._shapes = pair_shapes(row, source)
        return combined_shape(*self._shapes)

    def _pending_sides(self, row: Row, shape: RowShape, remarks: dict[str, None], tally: Tally) -> list[PendingSide]:
        contents = parse_pair(row, *self._shapes, remarks.setdefault)
        return [self._pending_side(row.where, content, remarks, tally) for content in contents]

    def _add_row(
        self, sides: list[PendingSide], encoded: list[list[list[int]]], builder: ChunkBuilder, tally: Tally
    ) -> None:
        pair_builder, pair_tally = ChunkBuilder(), Tally()
        if isinstance(sides[0].content, str):
            self._add_texts(sides[0], iter(encoded), pair_builder, pair_tally)
        else:
            super()._add_row(sides, encoded, pair_builder, pair_tally)
        examples = list((pair := pair_builder.finish(pair_tally)).examples())
        if len(examples) != len(sides):
            raise Skipped("the chat template rewrites earlier answers, so a pair can differ only in its last one")
        if np.array_equal(examples[0], examples[1]):
            reason = f"{SAME_ANSWERS} within data.seq_len ({self._seq_len:,} tokens)"
            raise TooLong(reason) if pair_tally.truncated else Skipped(SAME_ANSWERS)
        for index, example in enumerate(examples):
            builder.add_marked(example & shards.TOKEN_MASK, example >= shards.TRAINED_FLAG, starts_row=not index)
            builder.show(pair.images[index] if pair.images else ())
        tally.stop_tokens |= pair_tally.stop_tokens
        if pair_tally.truncated:
            tally.truncate(sides[0].where)

    def _add_texts(
        self, chosen: PendingSide, encoded: Iterator[list[list[int]]], builder: ChunkBuilder, tally: Tally
    ) -> None:
        """Adds a pair of plain texts, with no chat template. Their prompt is the tokens that both begin with."""
        token_lists = [self._document(pieces, first=True, last=True) for pieces in encoded]
        shared_len = next(
            (index for index, (a, b) in enumerate(zip(*token_lists, strict=False)) if a != b),
            min(map(len, token_lists)),
        )
        if shared_len <= len(self._tokenizer.text_prefix):
            chosen.remarks["the two texts begin differently and the row has no prompt, so they are compared whole"] = (
                None
            )
        for ids in (ids[: self._seq_len] for ids in token_lists):
            prompt_len = min(shared_len, len(ids))
            builder.add(ids, (prompt_len, len(ids) - prompt_len), starts_row=True)
        tally.stop_tokens.add(self._tokenizer.eos_id)
        tally.truncated = max(map(len, token_lists)) > self._seq_len


class LabelEncoder(Encoder):
    """Encodes a row's last answer, and attaches its label, which says whether that answer is desirable."""

    def passages(self, passages: list[Passage], *, first: bool) -> FlaggedTokens:
        raise InputError(f"{passages[0].where}: plain text has no answers and no labels for `objective: kto`.")

    def _pending_sides(self, row: Row, shape: RowShape, remarks: dict[str, None], tally: Tally) -> list[PendingSide]:
        if "label" not in shape.columns:
            raise InputError(
                f"{row.where}: `objective: kto` needs a prompt, an answer, and a column called label that is true or "
                f"false. The columns are: {', '.join(row.fields):.400}."
            )
        if is_blank(cell := row.fields[shape.columns["label"]]):
            raise Skipped("the label is empty")
        if (label := as_bool(cell)) is None:
            raise InputError(f"{row.where}: the label must be true or false, or 1 or 0, and not {cell!r:.80}.")
        without_label = replace(shape, columns={part: name for part, name in shape.columns.items() if part != "label"})
        content = parse_row(row, without_label, remarks.setdefault)
        assert isinstance(content, Conversation)
        last = max(index for index, turn in enumerate(content.turns) if turn.trained)
        turns = [turn._replace(trained=index == last) for index, turn in enumerate(content.turns[: last + 1])]
        side = self._pending_side(row.where, replace(content, turns=turns), remarks, tally)
        tally.undesirable += not label
        return [side._replace(attachment=as_json_line({"label": label}))]


class PromptEncoder(Encoder):
    """Encodes a row's prompt, with no trained token, and attaches what its answers are judged by.

    A prompt is never truncated, since that would ask another question.
    """

    def __init__(self, tokenizer: ModelTokenizer, seq_len: int, objective: Objective) -> None:
        super().__init__(tokenizer, seq_len + _ANY_ANSWER_TOKENS)
        self._prompt_len, self._objective = seq_len, objective

    def passages(self, passages: list[Passage], *, first: bool) -> FlaggedTokens:
        raise InputError(
            f"{passages[0].where}: `objective: {self._objective.name}` needs a prompt in each row, and this is plain "
            "text. Save it as JSON Lines or CSV, with a column called prompt."
        )

    def _shape(self, row: Row, source: DataSource) -> RowShape:
        self._source, self._prompt_shape = source, prompt_shape(row, source)
        reference = reference_column(row, source) if self._objective.has_reward else None
        return shown_shape(self._prompt_shape, reference, keeps_columns=self._objective.keeps_columns)

    def _pending_sides(self, row: Row, shape: RowShape, remarks: dict[str, None], tally: Tally) -> list[PendingSide]:
        prompt, last_answer = parse_prompt(row, self._source, self._prompt_shape, remarks.setdefault)
        if prompt.images:
            raise InputError(
                f"{row.where}: this row has an image, and `objective: {self._objective.name}` takes only text. "
                f"sft, dpo and kto take images. {self._prompt_shape.image_settings.how_to_ignore}"
            )
        attached: dict[str, Any] = {"text": prompt.turns[-1].text}
        if self._objective.has_reward:
            attached["reference"] = reference_in(row, self._source) or last_answer or None
            attached |= row.choice._asdict() if row.choice else {}
        if self._objective.keeps_columns:
            attached["columns"] = row.fields
        side = self._pending_side(row.where, replace(prompt, turns=[*prompt.turns, _ANY_ANSWER]), remarks, tally)
        return [side._replace(key=row_key(prompt), attachment=as_json_line(attached))]

    def _add_row(
        self, sides: list[PendingSide], encoded: list[list[list[int]]], builder: ChunkBuilder, tally: Tally
    ) -> None:
        answered, answered_tally = ChunkBuilder(), Tally()
        too_long = TooLong(f"the prompt is longer than data.seq_len ({self._prompt_len:,} tokens)")
        try:
            super()._add_row(sides, encoded, answered, answered_tally)
        except TooLong:
            raise too_long from None
        *_, example = answered.finish(answered_tally).examples()
        if (length := int(np.argmax(example >= shards.TRAINED_FLAG))) > self._prompt_len:
            raise too_long
        builder.add(example[:length] & shards.TOKEN_MASK, (length, 0), starts_row=True)
        tally.stop_tokens |= answered_tally.stop_tokens
