"""Tests scenarios that are too long for CI, which `pytest -m long tests/cloud` runs."""

import json

import pytest

from tests.cloud.recipes import write_command_recipe
from tests.cloud.user import WAIT_TIMEOUT_S, has_checkpoint, until
from tests.tiny import write_tiny_recipe

pytestmark = [pytest.mark.cloud, pytest.mark.long, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]


def tiny_recipe_with(folder, model, **sections):
    """Writes the tiny recipe with `sections` in place of its own, and leaves out those that are None."""
    recipe = write_tiny_recipe(folder, model)
    settings = json.loads(recipe.read_text()) | sections
    recipe.write_text(json.dumps({key: value for key, value in settings.items() if value is not None}))
    return recipe


def test_zero3_pretraining_survives_the_loss_of_one_of_two_nodes(cloud, user, tmp_path, tiny_model):
    recipe = tiny_recipe_with(
        tmp_path,
        tiny_model,
        method="pretrain",
        lora=None,
        train={"steps": 60, "batch_size": 4, "micro_batch_size": 2, "zero_stage": 3, "precision": "fp32"},
        checkpoint={"every_steps": 5},
        compute={"gpus": ["A100:1"], "nodes": 2},
    )
    launch = user.start("launch", recipe, "--yes", "--json")
    launch.until(lambda: has_checkpoint(cloud, "tiny"), "the first checkpoint")
    _, second_node = cloud.listed()
    assert "rank 1" in user.orch("ssh", "tiny", "--node", "1", "--", 'echo "rank $PET_NODE_RANK"')
    cloud.preempt(second_node)
    status = launch.json()

    assert (status["state"], status["step"]) == ("succeeded", 60)
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
    assert 5 <= status["attempts"][1]["from_step"] < 60
    assert len(cloud.created()) == 4
    assert not cloud.listed()

    user.orch("launch", recipe, "--name", "unbroken", "--provider", "local", "--ranks", "2")
    for run in ("tiny", "unbroken"):
        user.orch("export", run, tmp_path / run)
    assert (tmp_path / "tiny/model.safetensors").read_bytes() == (tmp_path / "unbroken/model.safetensors").read_bytes()


def test_a_sweep_reuses_its_machine(cloud, user, tmp_path, tiny_model):
    recipe = tiny_recipe_with(
        tmp_path,
        tiny_model,
        checkpoint={"every_steps": 4},
        data={"path": "sums.jsonl", "seq_len": 128, "eval_fraction": 0.2},
        train={"steps": 4, "batch_size": 4, "precision": "fp32"},
        sweep={"parameters": {"train.learning_rate": [0.001, 0.01]}, "parallel": 1},
        limits={"budget_usd": 5},
    )
    user.orch("sweep", recipe, "--yes")

    assert [run["state"] for run in user.json("status")["runs"]] == ["succeeded", "succeeded"]
    assert len(cloud.created()) == 1
    assert not cloud.listed()


def test_after_ctrl_c_in_mid_launch_the_machine_does_its_work_and_removes_itself(cloud, user, new_user, tmp_path):
    launch = user.start("launch", write_command_recipe(tmp_path, command="true"), "--yes")
    (machine,) = launch.until(cloud.listed, "the create")
    launch.interrupt()
    assert "orch cancel own" in launch.output

    until(lambda: not cloud.listed(), "the machine to remove itself")
    assert "its job has ended" in (cloud.disk_of(machine) / "home/.orch-machine/watchdog.log").read_text()
    assert new_user().json("resume", "own", "--yes")["state"] == "succeeded"
    assert cloud.created() == [machine]


def test_machines_lost_while_starting_or_created_late_are_not_left_behind(cloud, user, tmp_path):
    launch = user.start("launch", write_command_recipe(tmp_path, command="true"), "--yes", "--json")
    (first,) = launch.until(cloud.listed, "the create")
    launch.until(lambda: (cloud.disk_of(first) / "home/.sky/python_path").exists(), "SkyPilot's set-up")
    cloud.runpod.create_s = 45  # RunPod's client gives up after 30 s.
    cloud.preempt(first)
    launch.until(lambda: len(cloud.runpod.instances) > 1, "the late create")
    cloud.runpod.capacity = False

    assert launch.json()["state"] == "succeeded"
    assert not cloud.listed()
