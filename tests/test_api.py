"""The Python API of the package `orch`."""

import pytest

import orch
from tests.cli.script_run import ScriptRun


def test_plan_returns_the_commands_json_and_bad_input_raises(tmp_path):
    prices = tmp_path / "prices.csv"
    prices.write_text("provider,gpu,gpu_count,on_demand_usd_h\nlambda,L40S,1,0.5\nrunpod,L40S,1,0.9\n")
    plan = orch.plan("recipes/llama7b_lora.yaml", sets=["train.steps=200"], prices=prices, provider="runpod")
    assert [(option["provider"], option["usd_per_hour"]) for option in plan["options"]] == [("runpod", 0.9)]
    with pytest.raises(orch.InputError, match="Did you mean steps"):
        orch.plan("recipes/llama7b_lora.yaml", sets=["train.step=1"])


@pytest.mark.slow
def test_a_run_is_launched_cancelled_resumed_and_read_from_python(tmp_path):
    run = ScriptRun(tmp_path, tmp_path / "store")
    try:
        assert orch.launch(run.recipe, provider="local", detach=True)["supervisor"] == "alive"
        run.wait_at_gate()
        assert orch.cancel("job")["state"] == "cancelled"
    finally:
        run.close()
    finished = orch.resume("job", store=tmp_path / "store")
    assert finished["state"] == "succeeded"
    assert orch.status("job") == finished == orch.status(store=tmp_path / "store")["runs"][0]


@pytest.mark.slow
def test_the_datas_warnings_and_resumes_notes_are_not_lost(tiny_recipe):
    with (tiny_recipe.parent / "sums.jsonl").open("a") as file:
        file.write('{"prompt": "And?", "completion": ""}\n')
    with pytest.warns(orch.OrchWarning, match="Skipped 1 row"):
        launched = orch.launch(tiny_recipe, provider="local", sets=["train.steps=1"])
    assert launched["notes"] == ["Skipped 1 row (sums.jsonl:65): there is no answer."]
    with pytest.warns(orch.OrchWarning, match="has finished"):
        assert "--set train.steps=N" in orch.resume("tiny")["notes"][0]
