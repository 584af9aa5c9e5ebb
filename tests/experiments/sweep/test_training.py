"""A whole sweep with real training, real kills and the real command."""

import json
import subprocess

import pytest

from orchestrator.defaults.training import without_derived_settings
from orchestrator.experiments.sweep.prepare import SweepRequest
from orchestrator.launch.options import LaunchOptions
from orchestrator.providers.registry import with_provider
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.journal import load_spec, load_state
from orchestrator.runs.records import layout
from tests.experiments.sweep.priced_sweep import create_priced
from tests.support import ORCH, orch, orch_json, wait_until


@pytest.mark.slow
def test_six_trials_outlive_two_kills_and_their_supervisor_within_budget_and_the_best_is_promoted(tiny_recipe):
    settings = json.loads(tiny_recipe.read_text())
    parameters = {"train.learning_rate": [1e-6, 1e-3, 2e-2], "lora.rank": [2, 4]}
    settings["sweep"] = {"parameters": parameters, "steps": 8, "rows": 40, "budget_usd": 12}
    tiny_recipe.write_text(json.dumps(settings))
    store, _ = create_priced(
        SweepRequest(tiny_recipe, options=LaunchOptions(provider="local")), usd_per_hour=6, kills={1: (5,), 5: (6,)}
    )
    command = ["sweep", str(tiny_recipe), "--provider", "local"]

    first = subprocess.Popen([*ORCH, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: load_state(store, "tiny-trial-3").attempts, "the third trial", timeout_s=600)
    finally:
        first.kill()
        first.wait()
    result = orch_json(*command, "--promote")

    trials, best = result["trials"], result["trials"][0]
    assert len(trials) == 6 and {trial["state"] for trial in trials} <= {"succeeded", "stopped_early"}
    assert {trial["run"] for trial in trials if trial["preemptions"]} >= {"tiny-trial-1", "tiny-trial-5"}
    assert 0 < result["spent_usd"] < result["budget_usd"] == 12
    assert best["eval_loss"] == min(trial["eval_loss"] for trial in trials)
    assert (result["best"], best["values"]["train.learning_rate"]) == (best["run"], "0.02")
    states = [load_state(store, trial["run"]) for trial in trials]
    assert not [machine for state in states for machine in state.live_machines]
    assert any(machine.passed_to for state in states for machine in state.machines)
    assert len(store.folders(layout.DATA)) == 2  # One is the trials' sample, and the other is the full data.

    promoted = load_spec(store, "tiny-best")
    assert (result["promoted"]["state"], result["promoted"]["step"], promoted.data.rows) == ("succeeded", 12, 64)
    assert without_derived_settings(promoted.recipe, promoted.derived) == with_provider(
        load_recipe(result["recipe"]), "local"
    )
    assert (promoted.recipe.train.learning_rate, promoted.recipe.lora.rank) == (0.02, int(best["values"]["lora.rank"]))
    table = orch(*command).stdout
    assert f"Best: {best['run']}" in table and max(map(len, table.splitlines())) <= 80
