"""Reads everything that a run's page shows from the store."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.evaluation.records import Evaluation, latest_evaluation
from orchestrator.evaluation.samples import Samples, read_samples
from orchestrator.lineage.dependants import ancestors
from orchestrator.runs.journal import read_events
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.state import Event
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.streams.logs import read_logs
from orchestrator.runs.streams.metrics import (
    Column,
    GpuSamples,
    Metrics,
    read_gpu_samples,
    read_metrics,
    read_other_metrics,
)
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_background

T = TypeVar("T")

MAX_EVENTS = 1000  # Only the latest events are read, since each costs one request to the store.
LOG_LINES = 200
MAX_OTHER_METRICS = 40
_SAMPLE_STEPS = 6
_LINE_CHARS = 1000


@dataclass(frozen=True)
class RunFacts:
    status: Status
    metrics: Metrics | None
    gpus: GpuSamples | None
    events: list[Event]
    checkpoint_steps: list[int]  # This includes the checkpoints that retention has since removed.
    log_tail: list[str]
    problems: list[str]  # These messages name the records that could not be read.
    ancestors: Sequence[str] = ()
    evaluation: Evaluation | None = None
    others: Mapping[str, tuple[Column, Column]] = field(default_factory=dict)  # These are further metrics, by step.
    samples: Sequence[Samples] = ()

    @property
    def end_at(self) -> float:
        return self.status.state.updated_at if self.status.state.finished else self.status.at


def read_facts(store: Store, run: str) -> RunFacts:
    status, problems = read_status(store, run), []

    def try_read(read: Callable[[Store, str], T]) -> T | None:
        """Returns None for a damaged record, which should not cost the whole page."""
        try:
            return read(store, run)
        except DamagedRecord as error:
            problems.append(str(error))
            return None

    metrics, gpus = in_background(try_read, read_metrics), in_background(try_read, read_gpu_samples)
    log_tail, kept = in_background(try_read, partial(_log_tail, status)), in_background(try_read, list_checkpoints)
    events = try_read(partial(read_events, after_seq=max(0, status.state.seq - MAX_EVENTS))) or []
    steps = {manifest.step for manifest in kept.result() or ()} | {event.checkpoint_step for event in events}
    steps |= {attempt.from_step for attempt in status.state.attempts}
    checkpoints = sorted(step for step in steps if step)
    lineage = try_read(lambda store, _: ancestors(store, status.spec)) or ()
    parts = metrics.result(), gpus.result(), events, checkpoints, log_tail.result() or []
    evaluation = latest_evaluation(store, run, status.state.result_step or status.state.step)
    others = try_read(partial(read_other_metrics, last_step=status.state.step, most=MAX_OTHER_METRICS)) or {}
    # A step's samples are stored before it is trained, and it may have been the one to fail.
    samples = read_samples(store, run, status.state.step + 1, _SAMPLE_STEPS) if status.spec.recipe.new_tokens else ()
    return RunFacts(status, *parts, problems, lineage, evaluation, others, samples)


def _log_tail(status: Status, store: Store, run: str) -> list[str]:
    """Returns the end of the log from the last two attempts, since the very last may not have printed anything yet."""
    lines: deque[str] = deque(maxlen=LOG_LINES)
    for attempt in status.state.attempts[-2:][:1]:
        for _, _, text in read_logs(store, run, after=f"{attempt.id}/0"):
            lines.extend(text.removesuffix("\n").rsplit("\n", LOG_LINES)[-LOG_LINES:])
    # Only the text after a line's last carriage return is kept, as a terminal shows a progress bar.
    return [line.rstrip("\r").rpartition("\r")[2][:_LINE_CHARS] for line in lines]
