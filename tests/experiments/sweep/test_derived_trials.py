"""A trial stands for the full run: it has that run's batch, and no more than its steps."""

import json
from dataclasses import replace

from orchestrator.experiments.sweep.prepare import (
    SweepRequest,
    prepare_sweep,
    with_original_defaults,
    with_requested_changes,
)
from orchestrator.experiments.sweep.promote import winning_recipe
from orchestrator.experiments.sweep.records import Sweep
from orchestrator.experiments.sweep.results import TrialResult
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.recipe.load import load_recipe, override


def sweep_request(model, folder, row_count, **sweep):
    (folder / "rows.json").write_text(json.dumps([{"text": f"Row {n}."} for n in range(row_count)]))
    section = {"parameters": {"train.learning_rate": [1e-3, None]}} | sweep
    (folder / "job.yaml").write_text(json.dumps({"model": str(model), "data": {"path": "rows.json"}, "sweep": section}))
    return SweepRequest(folder / "job.yaml", options=LaunchOptions(store=str(folder / "store"), provider="local"))


def test_a_trial_on_a_sample_has_the_batch_of_the_full_run(tiny_model, tmp_path):
    request = sweep_request(tiny_model, tmp_path, 6000, rows=200, steps=5)
    full_run = prepare_launch(request.recipe(), request.options).spec
    first, second = (launch_plan.spec for launch_plan in prepare_sweep(request).trials)
    assert abs(first.data.rows - 200) < 3 and first.total_steps == 5
    assert (first.recipe.data.seq_len, first.recipe.data.pack) == (
        full_run.recipe.data.seq_len,
        full_run.recipe.data.pack,
    )
    assert first.recipe.batch_size == full_run.recipe.batch_size > 1
    assert [spec.recipe.train.learning_rate for spec in (first, second)] == [1e-3, full_run.recipe.train.learning_rate]


def test_under_auto_steps_a_trial_has_the_batch_that_the_limits_give_the_full_run(tiny_model, tmp_path):
    def batch_sizes(deadline):
        sets = ("train.steps=auto", f"limits.deadline={deadline}", "data.pack=false")
        request = replace(sweep_request(tiny_model, tmp_path, 20_000, rows=200, steps=5), sets=sets)
        trial, full_run = prepare_sweep(request).trials[0].spec, prepare_launch(request.recipe(), request.options).spec
        assert (trial.recipe.train.steps, trial.recipe.train.schedule) == (5, "wsd")
        return trial.recipe.batch_size, full_run.recipe.batch_size

    (hurried_trial, hurried), (trial, unhurried) = batch_sizes("0.1s"), batch_sizes("9h")
    assert hurried_trial == hurried < trial == unhurried


def test_a_trial_on_small_data_ends_where_the_full_run_would(tiny_model, tmp_path):
    spec = prepare_sweep(sweep_request(tiny_model, tmp_path, 20)).trials[0].spec
    assert spec.total_steps == 2 * spec.data.sequences < 100


def test_a_sweep_from_before_defaults_were_derived_goes_on_with_the_former_ones(tiny_model, tmp_path):
    request = sweep_request(tiny_model, tmp_path, 20)
    former = ["data.seq_len=2048", "data.pack=true", "train.batch_size=8", "lora.dropout=0.05", "lora.experts=false"]
    stored = Sweep(recipe=override(load_recipe(request.path), former), local=True, trials=())
    request = with_original_defaults(stored, request)
    assert with_requested_changes(stored, request).recipe == stored.recipe
    winner = winning_recipe(request, TrialResult("job-trial-2", {"train.learning_rate": "null"}, "succeeded"))
    assert (winner.batch_size, winner.train.epochs, winner.train.learning_rate, winner.lora.dropout) == (
        8,
        1,
        2e-4,
        0.05,
    )
