"""Rows to examples: tokens, and which of them are trained. A batch of rows needs nothing of any other."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.data.chat.answers import Lost, Rendered
from orchestrator.data.chat.template import TemplateRefused
from orchestrator.data.chunks import Chunk, ChunkBuilder
from orchestrator.data.continuing import Continuer
from orchestrator.data.formats import Passage, Row
from orchestrator.data.formats.plain import cut
from orchestrator.data.rows.meaning import Skipped, TooLong, interpret, row_key
from orchestrator.data.rows.shapes import RowShape, shape_of
from orchestrator.data.rows.token_ids import TokenRow
from orchestrator.data.rows.turns import Conversation
from orchestrator.data.shards import Words
from orchestrator.data.tally import Tally
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import DataSource

Piece = tuple[str, str]  # The text before, and the text to tokenize.

_MAX_TOKEN_CHARS = 64  # On average over a sequence; bounds what is tokenized of a row that will be truncated.
_MAX_WAITING_CHARS = 32_000_000  # A template may write far more than its rows hold.
_USUAL_TOKEN_CHARS = 8  # A prompt with more characters than this for each token is worth counting.


class Unencoded(NamedTuple):
    where: str
    meaning: str | Rendered | TokenRow
    pieces: list[Piece]
    remarks: dict[str, None]
    key: int

    @property
    def rendered_chars(self) -> int:
        examples = self.meaning.examples if isinstance(self.meaning, Rendered) else ()
        return sum(len(text) for example in examples for text in example)


class Encoder:
    sides = 1  # The examples that share a sequence.

    def __init__(self, tokenizer: ModelTokenizer, seq_len: int, text_len: int | None = None) -> None:
        """Rows of plain text are split at `text_len`, if they are to be shorter than other examples."""
        self._tokenizer, self._seq_len, self._text_len = tokenizer, seq_len, text_len or seq_len

    @property
    def eos_id(self) -> int:
        return self._tokenizer.eos_id

    def rows(self, rows: Iterable[Row], source: DataSource) -> Chunk:
        tally, built, waiting = Tally(), ChunkBuilder(), list[list[Unencoded]]()
        last: RowShape | None = None
        waiting_chars = 0
        for row in rows:
            tally.rows += 1
            if row.choice:
                tally.remark(row.where, "the options are listed after the question, and a numbered answer is a letter")
            if (shape := self._shape(row, source)) is not last:
                last, tally.shapes[shape.name] = shape, None
                tally.unused_columns |= dict.fromkeys(shape.unused)
                tally.ignored_columns |= dict.fromkeys(shape.ignored)
            remarks: dict[str, None] = {}
            try:
                waiting.append(self._jobs(row, shape, remarks, tally))
                waiting_chars += sum(job.rendered_chars for job in waiting[-1])
            except Skipped as reason:
                tally.skip(row.where, str(reason))
                for remark in remarks:  # One of them may be the cause.
                    tally.remark(row.where, remark)
            if waiting_chars > _MAX_WAITING_CHARS:
                self._add_rows(waiting, built, tally)
                waiting, waiting_chars = [], 0
        self._add_rows(waiting, built, tally)
        return built.finish(tally)

    def _add_rows(self, waiting: list[list[Unencoded]], built: ChunkBuilder, tally: Tally) -> None:
        encoded = iter(self._continuer.encode([piece for jobs in waiting for job in jobs for piece in job.pieces]))
        for jobs in waiting:
            built.key = jobs[0].key  # A pair is known by its chosen side.
            try:
                self._add_row(jobs, [list(islice(encoded, len(job.pieces))) for job in jobs], built, tally)
            except Skipped as reason:
                tally.skip(jobs[0].where, str(reason))
                tally.too_long += isinstance(reason, TooLong)
            for remark in jobs[0].remarks:
                tally.remark(jobs[0].where, remark)

    def whole_example(self, where: str, conversation: Conversation) -> Words:
        """The last one of a conversation. Raises Skipped."""
        tally, built = Tally(), ChunkBuilder()
        job = self._job(where, conversation, {}, tally)
        self._add(job, self._continuer.encode(job.pieces), built, tally)
        if tally.truncated:
            raise Skipped(f"it has over {self._seq_len:,} tokens")
        return list(built.finish(tally).examples())[-1]

    def passages(self, passages: list[Passage], *, first: bool) -> Words:
        """Of a text file, which is one document."""
        pieces = [("" if first and not at else "a", passage.text) for at, passage in enumerate(passages)]
        return np.array(self._document(self._continuer.encode(pieces), first, passages[-1].last), np.uint32)

    @cached_property
    def _continuer(self) -> Continuer:
        return Continuer(self._tokenizer)

    def _shape(self, row: Row, source: DataSource) -> RowShape:
        return shape_of(row, source)

    def _jobs(self, row: Row, shape: RowShape, remarks: dict[str, None], tally: Tally) -> list[Unencoded]:
        """They share `remarks`."""
        return [self._job(row.where, interpret(row, shape, remarks.setdefault), remarks, tally)]

    def _job(
        self, where: str, meaning: str | Conversation | TokenRow, remarks: dict[str, None], tally: Tally
    ) -> Unencoded:
        key = row_key(meaning)
        if isinstance(meaning, TokenRow):
            return Unencoded(where, meaning, [], remarks, key)
        if isinstance(meaning, str):
            parts = cut(_checked(meaning, where))
            pieces = [("a" if at else "", part) for at, part in enumerate(parts)]
            return Unencoded(where, meaning, pieces, remarks, key)
        placed: dict[str, None] = {}  # How the template's parts are trained, which is untrue of a row that it skips.
        rendered = self._rendered(where, meaning, placed, tally)
        remarks |= placed
        most = self._seq_len * _MAX_TOKEN_CHARS
        pieces = [
            (before, _checked(text[:most], where))
            for example in rendered.examples
            for before, text in pairwise(["", *example])
        ]
        return Unencoded(where, rendered, pieces, remarks, key)

    def _rendered(self, where: str, conversation: Conversation, remarks: dict[str, None], tally: Tally) -> Rendered:
        tally.chat, fits_chars = True, self._seq_len * _USUAL_TOKEN_CHARS

        def too_long(prompt: str) -> bool:
            """Each answer takes a render of all before it, so a long conversation is worth stopping early."""
            nonlocal fits_chars
            if len(prompt) <= fits_chars:
                return False
            fits_chars = 2 * len(prompt)
            counted = _checked(prompt[: self._seq_len * _MAX_TOKEN_CHARS], where)
            return len(counted) < len(prompt) or len(self._continuer.ids(counted)) >= self._seq_len

        try:
            renderer = self._tokenizer.renderer(tools=bool(conversation.tools))
            return renderer.render(conversation, remarks.setdefault, too_long)
        except Lost as lost:
            cause = f"leaves out {lost}"
            is_refusal = str(lost) == "the text of answers"
        except TemplateRefused as error:
            cause, is_refusal = f"refuses this conversation: {str(error).rstrip('.'):.300}", True
        tally.unplaced += 1
        tally.refused += is_refusal
        if is_refusal and not tally.first_refusal:
            tally.first_refusal = f"{where}: the chat template of {self._tokenizer.template_owner} {cause}"
        raise Skipped(f"the chat template {cause}")

    def _add_row(
        self, jobs: list[Unencoded], encoded: list[list[list[int]]], built: ChunkBuilder, tally: Tally
    ) -> None:
        for job, pieces in zip(jobs, encoded, strict=True):
            self._add(job, pieces, built, tally)

    def _add(self, job: Unencoded, encoded: list[list[int]], built: ChunkBuilder, tally: Tally) -> None:
        if isinstance(job.meaning, Rendered):
            self._add_chat(job.where, job.meaning, iter(encoded), built, tally)
        elif isinstance(job.meaning, TokenRow):
            self._add_tokens(job.where, job.meaning, built, tally)
        elif len(ids := self._document(encoded, first=True, last=True)) < 2:
            raise Skipped("the text is a single token")
        else:
            tally.stop_tokens.add(self._tokenizer.eos_id)
            built.add_text(ids, self._text_len, starts_row=True)

    def _document(self, encoded: list[list[int]], first: bool, last: bool) -> list[int]:
        ids, prefix, eos = encoded[0], self._tokenizer.text_prefix, self._tokenizer.eos_id
        for more in encoded[1:]:
            ids += more
        if first and ids[: len(prefix)] != prefix:
            ids = prefix + ids
        if last and ids[-1:] != [eos]:
            ids.append(eos)
        return ids

    def _add_chat(
        self, where: str, rendered: Rendered, encoded: Iterator[list[int]], built: ChunkBuilder, tally: Tally
    ) -> None:
        kept, truncated, most = 0, rendered.cut_short, self._seq_len * _MAX_TOKEN_CHARS
        for example in rendered.examples:
            ids, runs = list[int](), list[int]()
            for at, (text, piece) in enumerate(zip(example, encoded, strict=False)):
                room = self._seq_len - len(ids)
                truncated |= len(text) > most or (len(piece) > room and at % 2 == 1)
                ids += piece[:room]
                runs.append(min(len(piece), room))
            if sum(runs[1::2]) > (runs[0] == 0):  # An example's first token is no target.
                built.add(ids, runs + [0] * (len(runs) % 2), starts_row=not kept)
                kept += 1
        if not kept:
            raise TooLong(f"the prompt alone fills data.seq_len ({self._seq_len:,} tokens)")
        tally.split += kept > 1
        tally.stop_tokens.update(self._tokenizer.backend.token_to_id(stop) for stop in rendered.stops if stop)
        if truncated:
            tally.truncate(where)

    def _add_tokens(self, where: str, row: TokenRow, built: ChunkBuilder, tally: Tally) -> None:
        tokenizer, seq_len = self._tokenizer, self._seq_len
        if len(row.ids) and not 0 <= row.ids.min() <= row.ids.max() < tokenizer.size:
            wrong = row.ids.min() if row.ids.min() < 0 else row.ids.max()
            raise InputError(
                f"{where}: token {wrong} is not among the {tokenizer.size:,} of {tokenizer.name}. "
                "Set `tokenizer` to the one that made these rows."
            )
        ids, kept, truncated = row.ids.astype(np.uint32), 0, False
        for start, end in pairwise([0, *row.starts, len(ids)]):
            if row.trained is None:
                built.add_text(ids[start:end], self._text_len, starts_row=not kept)
                tally.stop_tokens.update(_ending(ids[start:end], tokenizer.template_stops))
                kept += end - start > 1
            elif (trained := row.trained[start:end][:seq_len])[1:].any():
                built.add_marked(ids[start:end][:seq_len], trained, starts_row=not kept)
                if end - start <= seq_len:
                    tally.stop_tokens.update(_ending(ids[start:end][trained], tokenizer.possible_stops))
                kept += 1
            truncated |= row.trained is not None and bool(row.trained[start + seq_len : end].any())
        if not kept:
            raise (TooLong if truncated else Skipped)(
                f"no token within data.seq_len ({seq_len:,} tokens) is to be trained"
            )
        if "eos_token" in tokenizer.special_tokens and row.trained is None:
            tally.stop_tokens.add(tokenizer.eos_id)
        if truncated:
            tally.truncate(where)


def _ending(trained: Words, stops: set[int]) -> list[int]:
    """A line's end may follow the token that stops an answer, and a row that was cut short has none."""
    return [token for token in trained[-2:].tolist() if token in stops][-1:]


def _checked(text: str, where: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise InputError(f"{where}: {half} is half of a character, probably of a cut emoji. Remove it.") from error
    return text
