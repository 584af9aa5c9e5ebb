"""Tests that `train.steps: auto` turns a small budget into a cooled-down model, which can be extended and repeated."""

import json

import pytest

from tests.cloud.test_main_job import copy_source, install
from tests.cloud.user import WAIT_TIMEOUT_S, has_checkpoint
from tests.slow_training import slow_steps
from tests.tiny import write_tiny_model, write_tiny_recipe

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]

BUDGET_USD, FLOOR, STEPS_PER_EPOCH = 0.1, 1e-4, 16


def test_a_small_budget_is_preempted_twice_cools_down_goes_on_after_a_top_up_and_repeats(cloud, new_user, tmp_path):
    user = new_user(providers=("aws",))
    source = copy_source(tmp_path / "source")
    slow_steps(source / "trainers/train/__init__.py", dict.fromkeys((1, 2, 3), 0.5))
    user.python = install(source, tmp_path / "installed")
    recipe = write_tiny_recipe(tmp_path, write_tiny_model(tmp_path / "model"))
    train = {"steps": "auto", "epochs": 10_000, "batch_size": 4, "warmup_steps": 10, "precision": "fp32"}
    settings = json.loads(recipe.read_text()) | {
        "train": train | {"learning_rate": 0.01, "min_learning_rate": FLOOR},
        "checkpoint": {"every_steps": 20},
        "compute": {"market": "spot"},
        "limits": {"budget_usd": BUDGET_USD},
    }
    recipe.write_text(json.dumps(settings))

    def decisions():
        return [json.loads(cloud.read(key))["descents"] for key in cloud.objects("runs/tiny/cooldowns/")]

    def repeats_exactly(name):
        user.orch("init", f"{name}.yaml", "--from", "run:tiny")
        user.orch("launch", f"{name}.yaml", "--provider", "local", "--set", "compute.providers=null")
        for run in ("tiny", name):
            user.orch("export", run, tmp_path / f"{name}-{run}")
        files = (tmp_path / f"{name}-{run}/adapter_model.safetensors" for run in ("tiny", name))
        return len({file.read_bytes() for file in files}) == 1

    launch = user.start("launch", recipe, "--yes", "--json")
    launch.until(lambda: has_checkpoint(cloud, "tiny", 1), "the first save")
    cloud.preempt(cloud.created()[0])
    first_decision = launch.until(lambda: next(filter(None, decisions()), None), "the cooldown")
    cloud.preempt(cloud.created()[1])
    status = launch.json()
    invoice_usd, cooldown = cloud.invoice_usd(), status["cooldown"]
    print(f"invoice {invoice_usd:.4f} of {BUDGET_USD}, cooldown {cooldown}, first {first_decision}")

    assert status["state"] == "succeeded" and not cloud.listed()
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "preempted", "succeeded"]
    assert BUDGET_USD / 2 < invoice_usd <= BUDGET_USD
    assert {descent["cause"] for descent in cooldown} == {"budget"}
    assert f"step {status['step']} " in (last_line := _last_step_line(user.orch("logs", "tiny")))
    assert f"learning_rate {FLOOR:g}" in last_line and status["step"] == cooldown[-1]["last_step"]
    assert repeats_exactly("once")

    epochs = 2 * status["step"] // STEPS_PER_EPOCH
    longer = user.json("resume", "tiny", "--set", "limits.budget_usd=1", "--set", f"train.epochs={epochs}")
    assert longer["attempts"][-1]["from_step"] == cooldown[0]["after_step"]
    assert (longer["state"], longer["step"]) == ("succeeded", epochs * STEPS_PER_EPOCH)
    assert [descent["cause"] for descent in longer["cooldown"]] == ["data"]
    assert cloud.invoice_usd() < 0.5 and not cloud.listed()
    assert repeats_exactly("twice")


def _last_step_line(log):
    return [line for line in log.splitlines() if "learning_rate" in line][-1]
