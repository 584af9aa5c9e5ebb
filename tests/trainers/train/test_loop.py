"""Tests whole runs through the `orch` command, with real kills."""

import math
import random

import numpy as np
import pytest
from safetensors.torch import load_file

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.runs.journal import load_spec
from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train.conftest import BATCH_SIZE, METHODS, STEPS, STEPS_PER_EPOCH

pytestmark = pytest.mark.slow


def assert_same_run(runs, name, reference, folder):
    """Checks that two runs have the same metrics and export the same files."""
    actual, expected = runs.metrics(name), runs.metrics(reference)
    for column in ("step", "learning_rate", "loss", "grad_norm", "eval_loss"):
        np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column), column)
    assert runs.files(name, folder / name) == runs.files(reference, folder / reference)


@pytest.mark.parametrize("method", METHODS)
def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one(runs, method, tmp_path, request):
    """The run is killed during warm-up, between two checkpoints within an epoch, and on an epoch's boundary."""
    reference = runs.unbroken(method)
    if method == "lora":  # Forked trainers share a hash seed, which would hide a result that depends on a set's order.
        request.getfixturevalue("fresh_processes")
    status = runs.launch(f"{method}-killed", f"method={method}", options=["--preempt-at", "2,5,6"])

    assert load_spec(runs.store, reference).data.sequences == BATCH_SIZE * STEPS_PER_EPOCH
    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 2, 4, 6]
    assert_same_run(runs, f"{method}-killed", reference, tmp_path)
    metrics = runs.metrics(reference)
    evaluated = np.isfinite(metrics.eval_loss)
    assert metrics.step[evaluated].tolist() == [4, 8, STEPS]
    assert metrics.eval_loss[-1] < metrics.eval_loss[3] < metrics.loss[0]


def test_zero3_pretraining_survives_a_change_from_two_ranks_to_one_and_back(runs, tmp_path):
    words, rng = ["the", "a", "king", "fool", "speaks", "sleeps", "and", "here"], random.Random(0)
    (tmp_path / "play.txt").write_text("\n".join(" ".join(rng.choices(words, k=9)) for _ in range(200)))
    sets = ["method=pretrain", "train.zero_stage=3", f"data.path={tmp_path}/play.txt", "data.pack=true"]
    sets += ["data.eval_fraction=0"]
    runs.launch("zero3", *sets, options=["--ranks", "2"])

    status = runs.launch("zero3-moved", *sets, options=["--ranks", "2,1,2", "--preempt-at", "4,7"])

    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 4, 6]
    moved, unbroken = runs.metrics("zero3-moved"), runs.metrics("zero3")
    np.testing.assert_array_equal(moved.loss[:4], unbroken.loss[:4])
    np.testing.assert_allclose(moved.loss, unbroken.loss, rtol=1e-4)
    assert moved.loss[-1] < 0.7 * moved.loss[0]
    # The shards of two ranks, read by one process with no DeepSpeed, are the model that the ranks gathered.
    latest = list_checkpoints(runs.store, "zero3-moved")[-1]
    delivered = runs.files("zero3-moved", tmp_path / "delivered")
    runs.store.delete(entry.key for entry in runs.store.list(f"zero3-moved/attempts/{latest.attempt}/output/"))
    assert latest.ranks == 2
    assert runs.files("zero3-moved", tmp_path / "converted") == delivered


def test_lora_under_zero3_on_three_ranks_sees_the_same_batches_and_exports_a_whole_adapter(runs, tmp_path):
    """Dropout is off, because its masks depend on how a batch is split into micro-batches."""
    runs.launch("lora-zero3", "train.zero_stage=3", "lora.dropout=0", "train.steps=4", options=["--ranks", "3"])

    reference = runs.unbroken("lora")
    np.testing.assert_array_equal(runs.metrics("lora-zero3").tokens, runs.metrics(reference).tokens[:4])
    # The adapters add nothing before the first update, so the reference's dropout matters only from then on.
    actual, expected = (runs.metrics(run).loss for run in ("lora-zero3", reference))
    assert (actual[0], actual[1]) == (pytest.approx(expected[0], rel=1e-5), pytest.approx(expected[1], rel=1e-3))
    adapters = []
    for run in ("lora-zero3", reference):
        runs.export(run, tmp_path / run)
        adapters.append(load_file(tmp_path / run / "adapter_model.safetensors"))
    assert {name: t.shape for name, t in adapters[0].items()} == {name: t.shape for name, t in adapters[1].items()}
    assert all(tensor.abs().max() > 0 for tensor in adapters[0].values())


def test_an_update_that_wrecks_the_weights_stops_the_run_and_displaces_no_checkpoint(runs, tmp_path):
    """The decay multiplies the weights by thousands. Step 2 has a finite loss, and only then are they too large."""
    sets = ["method=full", "train.learning_rate=1", "train.weight_decay=5000", "train.warmup_steps=1"]
    status = runs.launch("wrecked", *sets, "checkpoint.every_steps=1", "checkpoint.keep=1", code=1)

    assert (status["state"], len(status["attempts"])) == ("failed", 1)
    assert "not finite at step 2" in str(status)
    assert [manifest.step for manifest in list_checkpoints(runs.store, "wrecked")] == [1]
    assert "step 1 of 10" in runs.export("wrecked", tmp_path / "out").stderr
    assert all(weight.abs().max() < 5000 for weight in load_file(tmp_path / "out/model.safetensors").values())
    assert math.isfinite(runs.metrics("wrecked").loss[0])


@pytest.mark.long
def test_8_bit_moments_resume_exactly_and_go_on_under_other_rank_counts(runs, tmp_path):
    """The run is killed on two ranks and resumed on two, and then on one rank, whose quantisation blocks differ."""
    model = write_checkpoint("llama", tmp_path / "model", hidden_size=96, intermediate_size=100, head_dim=24)
    sets = [
        "method=full",
        f"model={model}",
        "train.optimizer=adamw8bit",
        "train.zero_stage=3",
        "train.learning_rate=2e-3",
    ]
    runs.launch("adamw8bit", *sets, options=["--ranks", "2"])

    status = runs.launch("adamw8bit-moved", *sets, options=["--ranks", "2,2,1", "--preempt-at", "4,7"])

    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 4, 6]
    moved, unbroken = runs.metrics("adamw8bit-moved"), runs.metrics("adamw8bit")
    np.testing.assert_array_equal(moved.loss[:6], unbroken.loss[:6])
    np.testing.assert_allclose(moved.loss, unbroken.loss, rtol=2e-3)
    assert moved.loss[-1] < 0.8 * moved.loss[0]
