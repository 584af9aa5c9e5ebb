"""The summary of a preparation: its counts, warnings and first example, as `orch data` shows them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from orchestrator.data.images.loading import LoadedImage
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.shards import FlaggedTokens
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.models.images import layout_of
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo, ImageProcessor

TextSpans = tuple[tuple[str, bool], ...]  # This is an example as spans of text, each with whether it is trained.


class SourceCounts(codec.Value):
    """The counts of one source of a mixture."""

    name: str
    path: str
    weight: float
    share: float  # The source supplies this share of the run's sequences.
    rows: int
    skipped: int
    truncated: int
    tokens: int
    trained_tokens: int
    sequences: int
    eval_sequences: int


class Summary(codec.Record):
    info: DataInfo
    notes: tuple[str, ...]  # These warnings say what was skipped, truncated or left out.
    shapes: tuple[str, ...]  # These say how the rows were read, like "conversations in messages".
    unused_columns: tuple[str, ...]
    # This says whose chat template was used: "model", "recipe" or "default". It is None for plain text.
    template: str | None = None
    example: TextSpans
    examples: int
    longest: int  # The longest example has this many tokens.
    highest_token: int
    files: dict[str, int]  # This maps the name of each prepared file to its size in bytes.
    more_examples: tuple[TextSpans, ...] = ()  # These follow `example`, if the first row became several examples.
    split: int = 0  # This many conversations became several examples.
    sources: tuple[SourceCounts, ...] = ()
    problem: str = ""  # If set, this says why no run may be launched on the data.
    # If a source has too many rows that are cut or dropped for their length, this names it with their count.
    too_long: str = ""
    lost_share: float = 0.0  # This is the highest share of cut or dropped rows in any source.
    # This maps each folder that images were read from to its `folder_version`.
    image_folders: dict[str, str] = {}


def decode_example(example: FlaggedTokens, tokenizer: ModelTokenizer, images: Sequence[LoadedImage] = ()) -> TextSpans:
    """Returns an example's text, split into its trained and untrained spans. An image shows as its size and cost."""
    ids, trained = (example & shards.TOKEN_MASK).tolist(), (example & shards.TRAINED_FLAG).astype(bool)
    ends = [*(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    # Each span is decoded from the example's start, since a token's spaces depend on what precedes it.
    texts = ["", *(tokenizer.backend.decode(ids[:end], skip_special_tokens=False) for end in ends)]
    spans = [text[len(before) :] for before, text in pairwise(texts)]
    for number, image in enumerate(images, 1):
        assert isinstance(tokenizer.image_processor, ImageProcessor)
        layout, backend = layout_of(tokenizer.image_processor), tokenizer.backend
        tokens = backend.encode(layout.text(image.size, tokenizer.special_tokens).strip()).ids
        shown = "[image {}: {} x {} pixels, {:,} tokens]".format(number, *layout.scaled(image.size), len(tokens))
        text = backend.decode(tokens, skip_special_tokens=False).strip()
        if (at := next((index for index, span in enumerate(spans) if text in span), None)) is not None:
            spans[at] = spans[at].replace(text, shown, 1)
    return tuple((text, bool(trained[end - 1])) for text, end in zip(spans, ends, strict=True))
