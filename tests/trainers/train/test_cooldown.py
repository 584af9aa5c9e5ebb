"""Tests real runs that cool down for each of the causes, through kills, repeats and extensions."""

import json

import numpy as np
import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from tests.support import orch, orch_json
from tests.trainers.train.test_early_stop import overfitting  # noqa: F401

pytestmark = pytest.mark.slow

FLOOR = 1e-4
AUTO = ["train.steps=auto", "limits.deadline=1h", f"train.min_learning_rate={FLOOR}", "checkpoint.keep=1"]


def spans(status):
    return [(descent["after_step"], descent["last_step"], descent["cause"]) for descent in status["cooldown"]]


def resume(runs, run, *sets, code=0):
    options = [part for setting in sets for part in ("--set", setting)]
    return orch("resume", run, *options, "--store", runs.store.url, "--json", code=code)


def assert_repeats(runs, run, folder):
    orch("init", folder / f"{run}-again.yaml", "--from", f"run:{run}", "--store", runs.store.url)
    orch_json("launch", folder / f"{run}-again.yaml")
    assert runs.files(f"{run}-again", folder / "again") == runs.files(run, folder / "first")


@pytest.mark.parametrize(
    "settings",
    [[], pytest.param(["method=full", "train.precision=bf16", "train.zero_stage=2"], marks=pytest.mark.long)],
)
def test_a_killed_and_extended_run_has_the_bits_of_one_that_knew_its_length(runs, tmp_path, settings):
    run, known = f"extended{len(settings)}", f"known{len(settings)}"
    ranks = ["--ranks", "2"] if settings else []
    status = runs.launch(run, *AUTO, *settings, "train.epochs=5", options=["--preempt-at", "13", *ranks])
    assert (status["state"], spans(status), len(status["attempts"])) == ("succeeded", [(12, 15, "data")], 2)
    assert {12, 15} <= {manifest.step for manifest in list_checkpoints(runs.store, run)}
    assert "--set train.epochs=N" in resume(runs, run).stderr
    assert "no further than the 15" in resume(runs, run, "limits.deadline=2h", code=2).stderr

    status = json.loads(resume(runs, run, "train.epochs=7").stdout)
    assert (spans(status), status["attempts"][-1]["from_step"]) == ([(17, 21, "data")], 12)
    rates = runs.metrics(run).learning_rate
    assert set(rates[2:17]) == {0.01} and np.all(np.diff(rates[16:]) < 0) and rates[-1] == FLOOR
    assert not {13, 14, 15} & {manifest.step for manifest in list_checkpoints(runs.store, run)}

    runs.launch(known, *AUTO[2:], *settings, "train.steps=21", "train.schedule=wsd", options=ranks)
    assert runs.files(run, tmp_path / "extended") == runs.files(known, tmp_path / "known")


def test_a_deadline_on_this_computer_ends_the_run_cooled_down_and_it_repeats_from_its_record(runs, tmp_path):
    """However slow this computer is, the run is far from the end of its data."""
    sets = ["limits.deadline=25s", "train.epochs=1e6", "train.eval_every_steps=100", "checkpoint.every_steps=100"]
    status = runs.launch("timed", *AUTO, *sets)
    assert status["state"] == "succeeded" and {cause for *_, cause in spans(status)} == {"deadline"}
    assert status["step"] == status["total_steps"] == spans(status)[-1][1]
    assert runs.metrics("timed").learning_rate[-1] == FLOOR
    assert_repeats(runs, "timed", tmp_path)

    orch("report", "timed", "--store", runs.store.url, "-o", tmp_path / "report.html")
    for text in (tmp_path / "report.html").read_text(), (tmp_path / "first/README.md").read_text():
        assert f"cools down from step {spans(status)[0][0]:,}" in text and "to end by the deadline" in text


@pytest.mark.long
def test_early_stopping_cools_down_and_a_kill_changes_nothing(runs, overfitting, tmp_path):  # noqa: F811
    sets = [*overfitting, *AUTO, "train.epochs=30", "train.early_stop=3"]
    status = runs.launch("patient", *sets)
    ((after, last, cause),) = spans(status)
    losses = runs.metrics("patient").eval_loss
    assert (cause, after, last) == ("early_stop", int(np.nanargmin(losses[:after])) + 7, round(after / 0.8))
    assert status["result_step"] == int(np.nanargmin(losses)) + 1
    killed = runs.launch("patient-killed", *sets, options=["--preempt-at", f"{after},{after + 1}"])
    assert spans(killed) == spans(status)
    assert runs.files("patient-killed", tmp_path / "killed") == runs.files("patient", tmp_path / "unbroken")
    assert_repeats(runs, "patient", tmp_path)
    longer = json.loads(resume(runs, "patient", "train.early_stop=null").stdout)
    assert (longer["attempts"][-1]["from_step"], spans(longer)[0][2]) == (after, "data")


@pytest.mark.long
def test_dpo_scores_only_the_pairs_that_it_has_time_to_train(runs, pairs, tmp_path):
    rows = [{"prompt": f"After {n}?", "chosen": f"It is {n + 1}.", "rejected": "No idea!"} for n in range(200_000)]
    (tmp_path / "many.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = [f"data.path={tmp_path}/many.jsonl", "data.eval_fraction=0.0001", "train.eval_every_steps=1000"]
    status = runs.launch("pairs", *AUTO, *pairs, *data, "limits.deadline=60s", "checkpoint.every_steps=1000")
    scored = sum(entry.size for entry in runs.store.list("pairs/reference/")) // 16
    assert (status["state"], spans(status)[0][2]) == ("succeeded", "deadline")
    assert 5 * status["step"] <= scored < len(rows) / 4
    assert_repeats(runs, "pairs", tmp_path)
