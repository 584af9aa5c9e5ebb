"""What a machine is asked to generate, and how it stores the answers: in parts, each of consecutive rows."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import zstandard

from orchestrator.runs.records.codec import Record, Value
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.training_inputs import ImageProcessor
from orchestrator.storage.base import Store

REQUEST_FILE = "generation.json"
# Each line is a list of token ids, which is empty for a row that cannot be asked. The names of a row's images follow.
PROMPTS_FILE = "prompts.jsonl"
_PART_NAME = re.compile(r"(\d{12})-(\d{12})")


class Sampling(Value):
    """How an answer's tokens are chosen, and where it ends. At a temperature of 0 the likeliest token is taken."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # This many of the likeliest tokens may be drawn. With 0, all may.
    seed: int = 0
    stops: tuple[int, ...] = ()


class Answer(NamedTuple):
    tokens: list[int]  # The stop token is left out.
    is_finished: bool  # The model ended the answer, which was therefore not cut off.


class GenerationRequest(Record):
    """The settings of `orch generate`. They are uploaded beside the prompts."""

    sampling: Sampling
    rows: int
    context_tokens: int  # The longest prompt and its answer together have at most this many tokens.
    # The prompts' file lacks these permission bits, so the answers must lack them too.
    closed_bits: int = 0
    image_processor: ImageProcessor | None = None  # This is set if any prompt has images.


def parse_prompt_line(line: bytes) -> tuple[list[int], list[str]]:
    """Returns the tokens in a line of `PROMPTS_FILE`, and the names of the image files that lie beside it."""
    items = json.loads(line)
    return [item for item in items if isinstance(item, int)], [item for item in items if isinstance(item, str)]


def put_part(store: Store, run: str, rows: range, answers: Sequence[Answer]) -> int:
    """Stores the answers of these rows as one object, which appears whole or not at all. Returns its size."""
    content = zstandard.ZstdCompressor(write_checksum=True).compress(json.dumps(answers).encode())
    store.put(_key(run, rows), content)
    return len(content)


def get_part(store: Store, run: str, rows: range) -> list[Answer] | None:
    """Returns the answers of a stored part, or None if it is damaged."""
    try:
        answers = [Answer(*entry) for entry in json.loads(zstandard.decompress(store.get(_key(run, rows))))]
    except (zstandard.ZstdError, TypeError, ValueError):
        return None
    return answers if len(answers) == len(rows) else None


def stored_parts(store: Store, run: str) -> Iterator[range]:
    """Yields stored parts that follow each other from row 0, with no gap and no row twice.

    A machine that was given up may still store a part, so several can begin at one row. The first that was stored
    counts, since a later machine has gone on from it.
    """
    ends: dict[int, int] = {}
    for entry in sorted(store.list(RunKeys(run).answers), key=lambda entry: entry.modified_at):
        if match := _PART_NAME.fullmatch(entry.key.rpartition("/")[2]):
            ends.setdefault(int(match[1]), int(match[2]))
    start = 0
    while ends.get(start, start) > start:
        yield range(start, start := ends[start])


def _key(run: str, rows: range) -> str:
    return f"{RunKeys(run).answers}{rows.start:012d}-{rows.stop:012d}"
