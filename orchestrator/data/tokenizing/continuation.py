"""Tokenize a text that continues another, with a token boundary between the two.

A model gets its prompt as finished tokens, so no token may span the prompt and the answer. Tokenizing the answer alone
is not enough, since some tokenizers put a space before any text, or drop the spaces after a special token. For such a
tokenizer, the end of the earlier text (the "anchor") goes in front, and the anchor's tokens are then taken off.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby

from orchestrator.data.tokenizing.limits import panics_as_errors
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer

_BATCH_CHARS = 1 << 19  # Batches are limited by size, since one long conversation can make many examples.
_ANCHOR_CHARS = 64  # An added token is looked for within this many characters of the earlier text's end.
_PLAIN_ANCHOR_CHARS = 8  # The anchor has this length where no added token is found.


class ContinuationTokenizer:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor_ids = lru_cache(maxsize=1024)(self.ids)

    def __reduce__(self) -> tuple[type, tuple[ModelTokenizer]]:
        """Leaves the cache behind when this is sent to another process, since it cannot be pickled."""
        return ContinuationTokenizer, (self._tokenizer,)

    def ids(self, text: str) -> list[int]:
        """Returns the tokens of a text that stands alone."""
        with panics_as_errors(self._tokenizer.name):
            return list(self._tokenizer.backend.encode(text, add_special_tokens=False).ids)

    def encode(self, pieces: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Returns each piece's tokens. A piece is the preceding text (or its end) and the text to encode."""
        anchors = [self._anchor(before) if before and self._depends_on_context else "" for before, _ in pieces]
        texts = [anchor + text for anchor, (_, text) in zip(anchors, pieces, strict=True)]
        sizes, encoded = accumulate(map(len, texts)), []
        for _, batch in groupby(texts, key=lambda _: next(sizes) // _BATCH_CHARS):
            with panics_as_errors(self._tokenizer.name):
                encodings = self._tokenizer.backend.encode_batch_fast(list(batch), add_special_tokens=False)
            encoded += [encoding.ids for encoding in encodings]
        for index, anchor in enumerate(anchors):
            if anchor:
                encoded[index] = self._strip_anchor(anchor, encoded[index], pieces[index][1])
        return encoded

    @cached_property
    def _depends_on_context(self) -> bool:
        """Whether this tokenizer's tokens for a text can depend on what precedes the text."""
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        return any(token.rstrip for token in added) or self.ids("\na") != self.ids("\n") + self.ids("a")

    def _anchor(self, before: str) -> str:
        end = before[-_ANCHOR_CHARS:]
        marker = max((match.start() for match in self._tokenizer.markers.finditer(end)), default=None)
        return end[-_PLAIN_ANCHOR_CHARS:] if marker is None else end[marker:]

    def _strip_anchor(self, anchor: str, ids: list[int], text: str) -> list[int]:
        """Takes the ids of `anchor + text`, and returns those of `text` alone."""
        if ids[: len(anchor_ids := self._anchor_ids(anchor))] == anchor_ids:
            return ids[len(anchor_ids) :]
        # A token spans the anchor and the text. Few tokens span a line's end, so that is tried as the anchor.
        ids, anchor_ids = self.ids("\n" + text), self._anchor_ids("\n")
        return ids[len(anchor_ids) :] if ids[: len(anchor_ids)] == anchor_ids else self.ids(text)
