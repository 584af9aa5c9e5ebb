"""A few of the answers that a run sampled at some of its steps, which show how its answers change."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from orchestrator.data.prepared import shards
from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import Record, Value
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.permissions import closed_bits_of_files
from orchestrator.system.threads import in_parallel

_MAX_CHARS = 2000


class Sample(Value):
    prompt: str
    answer: str
    cut_off: bool = False
    reward: float | None = None
    # An answer that training made likelier keeps its tokens, on which exports are checked.
    prompt_tokens: tuple[int, ...] = ()
    answer_tokens: tuple[int, ...] = ()


class Samples(Record):
    step: int
    samples: tuple[Sample, ...]


def keeps_samples(step: int) -> bool:
    """Returns whether the step is one of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, which suit a run of any length."""
    return step // (step & -step) <= 3


def shortened(text: str, max_chars: int = _MAX_CHARS) -> str:
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} ... {text[-max_chars // 2 :]}"


def write_samples(store: Store, spec: RunSpec, samples: Samples) -> None:
    """Stores a step's samples. They quote the prompts, so they are as private as the prepared data."""
    assert spec.data
    closed_bits = closed_bits_of_files(f"{store.url}/{shards.prefix(spec.data.fingerprint)}{shards.INDEX_FILE}")
    codec.write(store.restricted(closed_bits), f"{RunKeys(spec.name).samples}{samples.step:010d}.json", samples)


def read_samples(store: Store, run: str, up_to_step: int, most: int) -> list[Samples]:
    """Returns the samples of at most `most` steps, evenly spread and with the latest. Unreadable ones are left out."""
    prefix = RunKeys(run).samples
    keys = sorted(entry.key for entry in store.list(prefix) if entry.key <= f"{prefix}{up_to_step:010d}.json")
    chosen = {keys[round(at)] for at in np.linspace(len(keys) - 1, 0, most)} if keys else set()

    def read(key: str) -> Samples | None:
        with suppress(StoreError, codec.NewerFormat):  # A teammate may not read the samples of private data.
            return codec.read_if_intact(store, key, Samples)
        return None

    return list(filter(None, in_parallel(read, sorted(chosen))))


def learnt_sequences(
    store: Store, spec: RunSpec, step: int | None, data: Sequence[PackedSequence]
) -> list[PackedSequence]:
    """Returns what training made likelier, given some of its data: desirable rows, or the run's own best answers."""
    if not spec.recipe.training.objective.samples_answers:
        return [sequence for sequence in data if sequence.attachment.get("label", True)]
    samples = (
        sample
        for stored in read_samples(store, spec.name, step or spec.total_steps or 0, most=1)
        for sample in stored.samples
    )
    return [PackedSequence.of(one.prompt_tokens, one.answer_tokens) for one in samples if one.answer_tokens]
