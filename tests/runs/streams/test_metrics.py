"""How the metrics of several attempts are merged into one series."""

import math

import numpy as np
import pytest

from orchestrator.runs.records.layout import AttemptKeys, attempt_id
from orchestrator.runs.streams.metrics import MetricsWriter, read_gpu_samples, read_metrics, read_steps
from orchestrator.storage.open import open_store


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def write(store, attempt, rows):
    writer = MetricsWriter(store, AttemptKeys("run", attempt_id(attempt, "aa")))
    for step, values in rows:
        writer.add(step, float(step), values)
    writer.flush()


def test_a_run_without_metrics_is_an_empty_series(store):
    assert len(read_metrics(store, "run")) == len(read_gpu_samples(store, "run")) == 0


def test_redone_steps_appear_once_with_their_latest_values(store):
    write(store, 1, [(step, {"loss": 1.0}) for step in range(1, 10)])  # This attempt trained on while presumed dead.
    write(store, 2, [])
    write(store, 3, [(step, {"loss": 3.0}) for step in range(5, 9)])
    write(store, 4, [(7, {"loss": 4.0})])
    metrics = read_metrics(store, "run")
    assert metrics.step.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert metrics.loss.tolist() == [1, 1, 1, 1, 3, 3, 4]


def test_late_values_join_their_step_even_from_another_attempt(store):
    write(store, 1, [(1, {"loss": 0.1}), (2, {"loss": 0.2}), (1, {"eval_loss": 9.0}), (1, {"eval_loss": 0.5})])
    write(store, 2, [(2, {"eval_loss": 0.6, "accuracy": 0.9})])
    metrics = read_metrics(store, "run")
    assert (metrics.loss.tolist(), metrics.eval_loss.tolist()) == ([0.1, 0.2], [0.5, 0.6])
    assert math.isnan(metrics.grad_norm[0])
    assert list(read_steps(store, "run", 1)) == [(2, 2.0, {"loss": 0.2, "eval_loss": 0.6, "accuracy": 0.9})]


def test_many_flushes_come_back_from_a_few_objects(store):
    writer = MetricsWriter(store, AttemptKeys("run", attempt_id(1, "aa")))
    for step in range(1, 60_001):
        writer.add(step, step, {"loss": 1 / step})
        if step % 200 == 0:
            writer.flush()
    assert len(store.list("run/")) < 30
    assert np.array_equal(read_metrics(store, "run").loss, 1 / np.arange(1, 60_001))
