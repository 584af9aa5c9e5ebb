"""Measure how long the examples are before any is cut, so that a sequence's length can be derived."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from orchestrator.data.building import Progress
from orchestrator.data.examples import Encoder, encoder_for
from orchestrator.data.sizing import sample_lengths
from orchestrator.data.sources import Feed
from orchestrator.data.stream import TEXT_FILE_SHAPE, ChunkStream
from orchestrator.data.tokenizer import ModelTokenizer
from orchestrator.defaults.sequences import USUAL_SEQ_LEN, Lengths, Room
from orchestrator.recipe.training import Objective
from orchestrator.system.threads import in_parallel

# Measuring every row tokenizes the data a second time, so larger data is sampled.
WHOLE_UP_TO_BYTES = 16_000_000
_MEASURE_ALL_UP_TO_ROWS = 10_000  # A source with a `max_rows` up to this is small, whatever its files' sizes.


def measure_lengths(
    feeds: Sequence[Feed],
    tokenizer: ModelTokenizer,
    room: Room,
    objective: Objective,
    progress: Progress,
    *,
    measure_all: bool = False,
) -> Lengths:
    """Measures the examples' lengths before any is cut, so that `data.seq_len` can be derived.

    Every row of small data is measured. Of large data only a sample is, unless `measure_all` is given.
    """
    _ = tokenizer.size  # This reports a broken tokenizer before any row can be blamed.
    encoder, piece_len = encoder_for(tokenizer, room.example, objective, room.text), min(room.text, USUAL_SEQ_LEN)
    # A sweep's trial on `data.sample_rows` must get the settings that all of the data would.
    feeds = [feed._replace(source=feed.source.model_copy(update={"sample_rows": None})) for feed in feeds]
    large_feeds = [feed for feed in feeds if not 0 < (feed.source.max_rows or 0) <= _MEASURE_ALL_UP_TO_ROWS]
    files = [file for feed in large_feeds for file in (*feed.train, *feed.held_out)]
    if measure_all or sum(in_parallel(lambda file: file.size(), files)) <= WHOLE_UP_TO_BYTES:
        return _lengths_of_every_row(feeds, encoder, piece_len, progress)
    return sample_lengths(feeds, encoder, piece_len)


def _lengths_of_every_row(feeds: Sequence[Feed], encoder: Encoder, piece_len: int, progress: Progress) -> Lengths:
    by_source, shapes = [], set[str]()
    rows = examples = tokens = 0
    with closing(ChunkStream(encoder, piece_len)) as stream:
        for feed in feeds:
            for files, source in ((feed.train, feed.source), (feed.held_out, feed.held_out_source)):
                by_source.append(Counter[int]())
                for chunk in stream.chunks(files, source):
                    by_source[-1].update(chunk.lengths.tolist())
                    shapes.update(chunk.tally.shapes)
                    progress(f"Measuring: {(rows := rows + chunk.tally.rows):,} rows so far")
                    if files is feed.train:
                        examples, tokens = (
                            examples + len(chunk.lengths) // encoder.sides,
                            tokens + len(chunk.flagged_tokens),
                        )
    return Lengths(by_source, examples, tokens, is_running_text=shapes == {TEXT_FILE_SHAPE})
