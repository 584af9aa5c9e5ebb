"""A run's metrics: how a worker stores them, and how they are read back as one series over all attempts.

Steps and GPU samples are streams of fixed rows of little-endian float64, in the order of the fields below, with NaN for
what was not reported. Values under any other name are a stream of JSON lines.
"""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.layout import AttemptKeys, attempt_ids
from orchestrator.runs.streams.chunks import StreamWriter, read_stream
from orchestrator.storage.base import Store

Column = NDArray[np.float64]


@dataclass(frozen=True)
class Metrics:
    """A run's metrics as columns, with one row for each step, in order."""

    step: NDArray[np.int64]
    at: Column
    loss: Column
    learning_rate: Column
    grad_norm: Column
    tokens: Column  # This counts the tokens of one step, over all ranks.
    tokens_per_second: Column
    step_s: Column
    data_wait_s: Column
    eval_loss: Column

    def __len__(self) -> int:
        return len(self.step)


@dataclass(frozen=True)
class GpuSamples:
    """GPU readings as columns, with one row for each GPU and second, in order of time."""

    at: Column
    node: Column
    gpu: Column
    utilization_percent: Column
    memory_gib: Column
    temperature_c: Column
    power_w: Column

    def __len__(self) -> int:
        return len(self.at)


_STEP_FIELDS = tuple(field.name for field in fields(Metrics))
_GPU_FIELDS = tuple(field.name for field in fields(GpuSamples))
_STEPS, _OTHERS, _GPUS = "steps/", "others/", "gpus/"


class MetricsWriter:
    def __init__(self, store: Store, keys: AttemptKeys, node: int = 0) -> None:
        self._node = node
        self._steps = StreamWriter(store, keys.metrics + _STEPS)
        self._others = StreamWriter(store, keys.metrics + _OTHERS)
        self._gpus = StreamWriter(store, f"{keys.metrics}{_GPUS}{node}/")

    def add(self, step: int, at: float, values: Mapping[str, float]) -> None:
        """Buffers a step's values. The same step may be added again, with values that became known later."""
        self._steps.append(_pack_row(_STEP_FIELDS, {**values, "step": step, "at": at}))
        if others := {name: value for name, value in values.items() if name not in _STEP_FIELDS}:
            self._others.append(json.dumps([step, others]).encode() + b"\n")

    def add_gpu(self, at: float, gpu: int, values: Mapping[str, float]) -> None:
        self._gpus.append(_pack_row(_GPU_FIELDS, {**values, "at": at, "node": self._node, "gpu": gpu}))

    def flush(self) -> None:
        for stream in (self._steps, self._others, self._gpus):
            stream.flush()

    @property
    def uploaded_bytes(self) -> int:
        return sum(stream.uploaded_bytes for stream in (self._steps, self._others, self._gpus))


def read_metrics(store: Store, run: str) -> Metrics:
    """Returns the metrics of all attempts. Where an attempt redid steps, its values replace the earlier ones."""
    tables: list[Column] = []
    redone_from = math.inf
    for keys in reversed(_attempt_keys(store, run)):
        table = _read_table(store, keys.metrics + _STEPS, len(_STEP_FIELDS))
        if len(table):
            tables.insert(0, table if table[:, 0].max() <= redone_from else table[table[:, 0] <= redone_from])
            redone_from = min(redone_from, table[:, 0].min())
    step, *columns = _merge_repeated_steps(_concatenate(tables, len(_STEP_FIELDS)))
    return Metrics(step.astype(np.int64), *columns)


def read_steps(store: Store, run: str, after_step: int) -> Iterator[tuple[int, float, dict[str, float]]]:
    """Yields (step, time, values) for each step after `after_step`, including values that have no column."""
    others: dict[int, dict[str, float]] = {}
    for step, values in _other_rows(store, run):
        if step > after_step:
            others.setdefault(step, {}).update(values)
    metrics = read_metrics(store, run)
    for index in np.flatnonzero(metrics.step > after_step):
        step, row = int(metrics.step[index]), {name: float(getattr(metrics, name)[index]) for name in _STEP_FIELDS[2:]}
        known = {name: value for name, value in row.items() if not math.isnan(value)}
        yield step, float(metrics.at[index]), known | others.get(step, {})


def read_other_metrics(store: Store, run: str, last_step: int, most: int) -> dict[str, tuple[Column, Column]]:
    """Returns the steps and values, up to `last_step`, of the first `most` metrics that have no column of their own."""
    by_name: dict[str, dict[int, float]] = {}
    for step, values in _other_rows(store, run):
        for name, value in values.items() if step <= last_step else ():
            if name in by_name or len(by_name) < most:
                by_name.setdefault(name, {})[step] = value
    tables = {name: np.array(sorted(values.items()), np.float64) for name, values in by_name.items()}
    return {name: (table[:, 0], table[:, 1]) for name, table in tables.items()}


def _other_rows(store: Store, run: str) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields each step with values that have no column. A step that an attempt redid comes again."""
    for keys in _attempt_keys(store, run):
        for _, data in read_stream(store, keys.metrics + _OTHERS, in_memory=True):
            yield from map(json.loads, data.splitlines())


def read_gpu_samples(store: Store, run: str) -> GpuSamples:
    tables = [
        _read_table(store, f"{keys.metrics}{_GPUS}{node}/", len(_GPU_FIELDS))
        for keys in _attempt_keys(store, run)
        for node in store.folders(keys.metrics + _GPUS)
    ]
    table = _concatenate(tables, len(_GPU_FIELDS))
    return GpuSamples(*table[np.argsort(table[:, 0], kind="stable")].T)


def _attempt_keys(store: Store, run: str) -> list[AttemptKeys]:
    return [AttemptKeys(run, attempt) for attempt in attempt_ids(store, run)]


def _pack_row(names: tuple[str, ...], values: Mapping[str, float]) -> bytes:
    return struct.pack(f"<{len(names)}d", *(values.get(name, math.nan) for name in names))


def _read_table(store: Store, prefix: str, width: int) -> Column:
    content = b"".join(data for _, data in read_stream(store, prefix, in_memory=True))
    if len(content) % (8 * width):
        raise DamagedRecord(f"{store.url}/{prefix} is damaged: it ends inside a row. Delete it to read the rest.")
    return np.frombuffer(content, "<f8").reshape(-1, width)


def _concatenate(tables: list[Column], width: int) -> Column:
    return np.concatenate(tables) if tables else np.empty((0, width))


def _merge_repeated_steps(table: Column) -> list[Column]:
    """Returns the table's columns with one row for each step, which keeps the last value reported in each column."""
    if np.any(np.diff(table[:, 0]) < 0):
        table = table[np.argsort(table[:, 0], kind="stable")]
    repeats = np.diff(table[:, 0], prepend=-math.inf) == 0
    merged = table[~repeats]
    targets, later = (np.cumsum(~repeats) - 1)[repeats], table[repeats]
    for column in range(table.shape[1]):
        known = ~np.isnan(later[:, column])
        # Where an index repeats, numpy assigns the last value.
        merged[targets[known], column] = later[known, column]
    return list(merged.T)
