"""Tests that the best checkpoint is kept and that `train.early_stop` ends with it, with or without a kill."""

import json

import numpy as np
import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.lineage.results import find_result
from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import load_recipe
from tests.support import orch, orch_json


@pytest.fixture(scope="module")
def overfitting(runs):
    """Returns the settings of a run that overfits.

    The held-out rows share little with the trained ones, so their loss falls at first and then rises.
    """
    rows = [{"prompt": "Count to 3.", "completion": "1 2 3 and so on" + "!" * n} for n in range(3)]
    (runs.folder / "others.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sets = [f"data.eval_path={runs.folder}/others.jsonl", "data.eval_fraction=0", "method=full", "train.steps=40"]
    return [*sets, "train.eval_every_steps=2", "checkpoint.every_steps=5", "checkpoint.keep=1"]


@pytest.mark.slow
def test_a_run_that_stops_early_succeeds_with_its_best_step_and_a_kill_changes_nothing(runs, overfitting, tmp_path):
    sets = [*overfitting, "train.early_stop=3", f"eval.path={runs.folder}/others.jsonl", "eval.max_new_tokens=2"]
    status = runs.launch("early", *sets)
    losses = runs.metrics("early").eval_loss
    best = int(np.nanargmin(losses)) + 1
    assert (status["state"], status["result_step"], status["step"]) == ("succeeded", best, best + 6)
    assert 2 < best < 30 and status["eval_loss"] == np.nanmin(losses)
    assert {best, best + 6} == {manifest.step for manifest in list_checkpoints(runs.store, "early")}
    assert find_result(runs.store, "early").step == best
    scores = orch_json("eval", "early", "--store", runs.store.url)
    assert scores["step"] == best and scores["tuned"]["loss"] == pytest.approx(np.nanmin(losses), rel=1e-4)
    assert "stopped improving" in orch("resume", "early", "--store", runs.store.url).stderr

    killed = runs.launch("early-killed", *sets[:-2], options=["--preempt-at", f"{best + 3}"])
    assert (killed["result_step"], killed["step"], len(killed["attempts"])) == (best, best + 6, 2)
    delivered = runs.files("early", tmp_path / "delivered")
    assert runs.files("early-killed", tmp_path / "killed") == delivered
    runs.store.delete(entry.key for entry in runs.store.list("early/attempts/") if "/output/" in entry.key)
    assert runs.files("early", tmp_path / "converted") == delivered


@pytest.mark.slow
def test_without_early_stop_the_run_goes_on_and_the_best_step_can_be_exported(runs, overfitting, tmp_path):
    """The best step is the one at which the run first ended, which was saved before it was evaluated."""
    runs.launch("late", *overfitting, "train.steps=6", "train.eval_every_steps=20")
    status = orch_json("resume", "late", "--set", "train.steps=40", "--store", runs.store.url)
    best = int(np.nanargmin(runs.metrics("late").eval_loss)) + 1
    assert (status["result_step"], best) == (40, 6)
    assert [manifest.step for manifest in list_checkpoints(runs.store, "late")] == [best, 40]
    assert json.loads(runs.export("late", tmp_path / "best", "--best", "--json").stdout)["step"] == best


@pytest.mark.long
def test_ranks_under_zero3_stop_together_and_deliver_the_best_step(runs, overfitting):
    status = runs.launch(
        "early-zero3", *overfitting, "train.early_stop=2", "train.zero_stage=3", options=["--ranks", "2"]
    )
    assert status["result_step"] == int(np.nanargmin(runs.metrics("early-zero3").eval_loss)) + 1 == status["step"] - 4


def test_a_step_counts_once_and_only_a_lower_loss_is_better():
    ranking = Ranking()
    for step, loss in [(0, 0.1), (2, 3.0), (4, 2.0), (4, 1.0), (6, 2.0), (8, float("nan")), (8, 0.5)]:
        ranking = ranking.with_evaluation(step, loss)
    assert (ranking.best_step, ranking.since_best, ranking.best_among({2, 6})) == (4, 2, 6)


def test_early_stop_needs_held_out_rows(tiny_recipe):
    with pytest.raises(InputError, match="early_stop needs held-out rows"):
        load_recipe(tiny_recipe, ["train.early_stop=3"])
