"""Encode rows as examples: token ids, and which of them are trained.

A batch of rows is encoded independently of all others, so batches can be spread over processes.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple, Self

import numpy as np

from orchestrator.data.chat.renderer import ContentLost, Rendered
from orchestrator.data.chat.template import TemplateRefused
from orchestrator.data.formats.plain import split_passages
from orchestrator.data.formats.row import Passage, Row
from orchestrator.data.images.loading import LoadedImage
from orchestrator.data.prepared.shards import FlaggedTokens
from orchestrator.data.rows.parse import Skipped, TooLong, parse_row, row_key
from orchestrator.data.rows.shapes import RowShape, shape_of
from orchestrator.data.rows.token_ids import TokenRow
from orchestrator.data.rows.turns import Conversation
from orchestrator.data.tally import Tally
from orchestrator.data.tokenizing.chunks import Chunk, ChunkBuilder
from orchestrator.data.tokenizing.continuation import ContinuationTokenizer
from orchestrator.data.tokenizing.image_tokens import ImageTokens
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource

Piece = tuple[str, str]  # A piece is the preceding text and the text to tokenize.

# Tokens are assumed to average at most this many characters. That bounds how much is tokenized of a row that will be
# truncated anyway.
_MAX_TOKEN_CHARS = 64
# Pending rows are tokenized at this size, since a template may write far more than its rows hold.
_MAX_PENDING_CHARS = 32_000_000
# A prompt with at most this many characters for each token of `seq_len` is not checked for length while it is rendered.
_USUAL_TOKEN_CHARS = 8


class PendingSide(NamedTuple):
    """A row, or one side of a pair, that is parsed and rendered but not yet tokenized."""

    where: str  # This is the row's file and line.
    content: str | Rendered | TokenRow
    pieces: list[Piece]
    remarks: dict[str, None]  # The dict serves as an ordered set of the row's warnings.
    key: int  # This is the `row_key`.
    attachment: bytes = b""
    images: Sequence[LoadedImage] = ()

    @property
    def rendered_chars(self) -> int:
        examples = self.content.examples if isinstance(self.content, Rendered) else ()
        return sum(len(text) for example in examples for text in example)


class Encoder:
    """Encodes rows for next-token prediction. Other objectives' encoders override some of its steps."""

    sides = 1  # This many consecutive examples must share a sequence.

    def __init__(self, tokenizer: ModelTokenizer, seq_len: int, text_len: int | None = None) -> None:
        """Rows of plain text are split at `text_len` tokens, which defaults to `seq_len`."""
        self._tokenizer, self._seq_len, self._text_len = tokenizer, seq_len, text_len or seq_len
        self.images = ImageTokens(tokenizer)

    def for_measuring(self) -> Self:
        """Makes the encoder read only the headers of images, which say how many tokens they take."""
        self.images = ImageTokens(self._tokenizer, header_only=True)
        return self

    @property
    def reads_images(self) -> bool:
        return not isinstance(self._tokenizer.image_processor, str)

    @property
    def eos_id(self) -> int:
        return self._tokenizer.eos_id

    def rows(self, rows: Iterable[Row], source: DataSource) -> Chunk:
        """Encodes a batch of rows. A row that cannot be trained is skipped, and counted in the chunk's tally."""
        tally, builder, pending = Tally(), ChunkBuilder(), list[list[PendingSide]]()
        last_shape: RowShape | None = None
        pending_chars = 0
        for row in rows:
            tally.rows += 1
            if row.choice:
                tally.remark(row.where, "the options are listed after the question, and a numbered answer is a letter")
            if (shape := self._shape(row, source)) is not last_shape:
                last_shape, tally.shapes[shape.name] = shape, None
                tally.unused_columns |= dict.fromkeys(shape.unused)
                tally.ignored_columns |= dict.fromkeys(shape.ignored)
            remarks: dict[str, None] = {}
            try:
                pending.append(self._pending_sides(row, shape, remarks, tally))
                pending_chars += sum(side.rendered_chars for side in pending[-1])
            except Skipped as reason:
                tally.skip(row.where, str(reason))
                # A remark may explain why the row was skipped.
                for remark in remarks:
                    tally.remark(row.where, remark)
            if pending_chars > _MAX_PENDING_CHARS:
                self._add_rows(pending, builder, tally)
                pending, pending_chars = [], 0
        self._add_rows(pending, builder, tally)
        return builder.finish(tally)

    def _add_rows(self, pending: list[list[PendingSide]], builder: ChunkBuilder, tally: Tally) -> None:
        """Tokenizes the pending rows in one batch, and adds their examples to `builder`."""
        encoded = iter(
            self._continuation.encode([piece for sides in pending for side in sides for piece in side.pieces])
        )
        for sides in pending:
            builder.key = sides[0].key  # A pair takes the key of its chosen side.
            builder.attachment = sides[0].attachment
            try:
                self._add_row(sides, [list(islice(encoded, len(side.pieces))) for side in sides], builder, tally)
            except Skipped as reason:
                tally.skip(sides[0].where, str(reason))
                tally.too_long += isinstance(reason, TooLong)
            for remark in sides[0].remarks:
                tally.remark(sides[0].where, remark)

    def whole_example(self, where: str, conversation: Conversation) -> tuple[FlaggedTokens, Sequence[LoadedImage]]:
        """Returns a conversation's last example and its images. Raises Skipped if it is too long, or has no answer."""
        tally, builder = Tally(), ChunkBuilder()
        side = self._pending_side(where, conversation, {}, tally)
        self._add_side(side, self._continuation.encode(side.pieces), builder, tally)
        if tally.truncated:
            raise Skipped(f"it has over {self._seq_len:,} tokens")
        chunk = builder.finish(tally)
        return list(chunk.examples())[-1], chunk.images[-1] if chunk.images else ()

    def passages(self, passages: list[Passage], *, first: bool) -> FlaggedTokens:
        """Returns the tokens of consecutive passages of a text file, which is one document.

        `first` says that they begin the file. Any other passage is tokenized as if it followed a letter.
        """
        pieces = [("" if first and not index else "a", passage.text) for index, passage in enumerate(passages)]
        return np.array(self._document(self._continuation.encode(pieces), first, passages[-1].last), np.uint32)

    @cached_property
    def _continuation(self) -> ContinuationTokenizer:
        return ContinuationTokenizer(self._tokenizer)

    def _shape(self, row: Row, source: DataSource) -> RowShape:
        return shape_of(row, source)

    def _pending_sides(self, row: Row, shape: RowShape, remarks: dict[str, None], tally: Tally) -> list[PendingSide]:
        """Parses and renders a row. Returns one item for each of the row's sides, and all of them share `remarks`."""
        return [self._pending_side(row.where, parse_row(row, shape, remarks.setdefault), remarks, tally)]

    def _pending_side(
        self, where: str, content: str | Conversation | TokenRow, remarks: dict[str, None], tally: Tally
    ) -> PendingSide:
        images = self.images.load(where, content) if isinstance(content, Conversation) else []
        tally.image_folders.update(image.folder for image in images if image.folder)
        key = row_key(content, [image.key for image in images])
        if isinstance(content, TokenRow):
            return PendingSide(where, content, [], remarks, key)
        if isinstance(content, str):
            parts = split_passages(_check_encodable(content, where))
            pieces = [("a" if index else "", part) for index, part in enumerate(parts)]
            return PendingSide(where, content, pieces, remarks, key)
        # These remarks say how the row is trained, so they are kept only if rendering does not skip the row.
        render_remarks: dict[str, None] = {}
        rendered = self._render(where, content, render_remarks, tally)
        remarks |= render_remarks
        if images:
            rendered = self.images.expand(where, content, rendered, images)
        max_chars = self._seq_len * _MAX_TOKEN_CHARS
        pieces = [
            (before, _check_encodable(text[:max_chars], where))
            for example in rendered.examples
            for before, text in pairwise(["", *example])
        ]
        return PendingSide(where, rendered, pieces, remarks, key, images=images)

    def _render(self, where: str, conversation: Conversation, remarks: dict[str, None], tally: Tally) -> Rendered:
        """Renders a conversation with the chat template. Raises Skipped if the template cannot hold it."""
        tally.chat, fits_chars = True, self._seq_len * _USUAL_TOKEN_CHARS

        def too_long(prompt: str) -> bool:
            """Each answer needs a render of all that precedes it, so a long conversation is worth stopping early."""
            nonlocal fits_chars
            if len(prompt) <= fits_chars:
                return False
            fits_chars = 2 * len(prompt)
            head = _check_encodable(prompt[: self._seq_len * _MAX_TOKEN_CHARS], where)
            return len(head) < len(prompt) or len(self._continuation.ids(head)) >= self._seq_len

        try:
            renderer = self._tokenizer.renderer(tools=bool(conversation.tools))
            return renderer.render(conversation, remarks.setdefault, too_long)
        except ContentLost as omission:
            cause = f"leaves out {omission}"
            is_refusal = str(omission) == "the text of answers"
        except TemplateRefused as error:
            cause, is_refusal = f"refuses this conversation: {str(error).rstrip('.'):.300}", True
        tally.unplaced += 1
        tally.refused += is_refusal
        if is_refusal and not tally.first_refusal:
            tally.first_refusal = f"{where}: the chat template of {self._tokenizer.template_owner} {cause}"
        raise Skipped(f"the chat template {cause}")

    def _add_row(
        self, sides: list[PendingSide], encoded: list[list[list[int]]], builder: ChunkBuilder, tally: Tally
    ) -> None:
        for side, pieces in zip(sides, encoded, strict=True):
            self._add_side(side, pieces, builder, tally)

    def _add_side(self, side: PendingSide, encoded: list[list[int]], builder: ChunkBuilder, tally: Tally) -> None:
        if isinstance(side.content, Rendered):
            self._add_chat(side, side.content, iter(encoded), builder, tally)
        elif isinstance(side.content, TokenRow):
            self._add_tokens(side.where, side.content, builder, tally)
        elif len(ids := self._document(encoded, first=True, last=True)) < 2:
            raise Skipped("the text is a single token")
        else:
            tally.stop_tokens.add(self._tokenizer.eos_id)
            builder.add_text(ids, self._text_len, starts_row=True)

    def _document(self, encoded: list[list[int]], first: bool, last: bool) -> list[int]:
        """Joins the tokens of a text's pieces. `first` adds the beginning-of-text token, and `last` the end token."""
        ids, prefix, eos = encoded[0], self._tokenizer.text_prefix, self._tokenizer.eos_id
        for more in encoded[1:]:
            ids += more
        if first and ids[: len(prefix)] != prefix:
            ids = prefix + ids
        if last and ids[-1:] != [eos]:
            ids.append(eos)
        return ids

    def _add_chat(
        self, side: PendingSide, rendered: Rendered, encoded: Iterator[list[int]], builder: ChunkBuilder, tally: Tally
    ) -> None:
        added, truncated, max_chars = 0, rendered.cut_short, self._seq_len * _MAX_TOKEN_CHARS
        for example in rendered.examples:
            ids, span_lengths = list[int](), list[int]()
            for index, (text, piece) in enumerate(zip(example, encoded, strict=False)):
                room = self._seq_len - len(ids)
                truncated |= len(text) > max_chars or (len(piece) > room and index % 2 == 1)
                ids += piece[:room]
                span_lengths.append(min(len(piece), room))
            # An example's first token is never a target, so the example needs another trained token.
            if sum(span_lengths[1::2]) > (span_lengths[0] == 0):
                if side.images and len(ids) == self._seq_len:  # The cut may have fallen within a later image.
                    del span_lengths[
                        max(index for index, length in enumerate(span_lengths) if length and index % 2) + 1 :
                    ]
                    del ids[sum(span_lengths) :]
                builder.add(ids, span_lengths + [0] * (len(span_lengths) % 2), starts_row=not added)
                builder.show(self.images.shown_in(side.where, ids, side.images) if side.images else ())
                added += 1
        if not added:
            hint = ". A lower data.max_image_pixels shortens it" * bool(side.images)
            raise TooLong(f"the prompt alone fills data.seq_len ({self._seq_len:,} tokens){hint}")
        tally.split += added > 1
        tally.stop_tokens.update(self._tokenizer.backend.token_to_id(stop) for stop in rendered.stops if stop)
        if truncated:
            tally.truncate(side.where)

    def _add_tokens(self, where: str, row: TokenRow, builder: ChunkBuilder, tally: Tally) -> None:
        tokenizer, seq_len = self._tokenizer, self._seq_len
        if len(row.ids) and not 0 <= row.ids.min() <= row.ids.max() < tokenizer.size:
            bad_id = row.ids.min() if row.ids.min() < 0 else row.ids.max()
            raise InputError(
                f"{where}: token {bad_id} is not among the {tokenizer.size:,} of {tokenizer.name}. "
                "Set `tokenizer` to the one that made these rows."
            )
        ids, added, truncated = row.ids.astype(np.uint32), 0, False
        for start, end in pairwise([0, *row.starts, len(ids)]):
            if row.trained is None:
                builder.add_text(ids[start:end], self._text_len, starts_row=not added)
                tally.stop_tokens.update(_final_stop_token(ids[start:end], tokenizer.template_stops))
                added += end - start > 1
            elif (trained := row.trained[start:end][:seq_len])[1:].any():
                builder.add_marked(ids[start:end][:seq_len], trained, starts_row=not added)
                if end - start <= seq_len:
                    tally.stop_tokens.update(_final_stop_token(ids[start:end][trained], tokenizer.possible_stops))
                added += 1
            truncated |= row.trained is not None and bool(row.trained[start + seq_len : end].any())
        if not added:
            raise (TooLong if truncated else Skipped)(
                f"no token within data.seq_len ({seq_len:,} tokens) is to be trained"
            )
        if "eos_token" in tokenizer.special_tokens and row.trained is None:
            tally.stop_tokens.add(tokenizer.eos_id)
        if truncated:
            tally.truncate(where)


def _final_stop_token(trained: FlaggedTokens, stops: set[int]) -> list[int]:
    """Returns the stop token that ends these tokens, as a list of at most one.

    A newline may follow the stop token, and a row that was cut short has no stop token.
    """
    return [token for token in trained[-2:].tolist() if token in stops][-1:]


def _check_encodable(text: str, where: str) -> str:
    """Returns the text. Raises InputError if it has a lone surrogate, which no tokenizer takes."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise InputError(f"{where}: {half} is half of a character, probably of a cut emoji. Remove it.") from error
    return text
