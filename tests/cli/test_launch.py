"""Tests what `launch` and `resume` refuse before anything runs, and the fire drill."""

import json
import subprocess
import sys

import pytest

from tests.support import orch, orch_json


def test_help_loads_nothing_heavy():
    code = "import sys, orchestrator.cli.app; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"pydantic", "boto3", "rich", "numpy", "yaml", "torch", "sky"}


def test_a_bad_recipe_is_exit_2_and_one_json_document(tiny_recipe):
    result = orch("launch", tiny_recipe, "--set", "train.step=1", "--json", code=2)
    assert json.loads(result.stdout) == {"error": "--set: train.step is not a setting. Did you mean steps?"}
    assert not (tiny_recipe.parent / "store").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--preempt-at", "7"], "Add --provider local"),
        (["--provider", "local", "--ranks", "0"], "whole numbers above zero"),
        (["--provider", "local", "--name", "../x"], "name must be"),
        (["--provider", "local", "--store", "gs://bucket"], "is not a store"),
        (["--provider", "local", "--set", "model=./nowhere"], "not a folder"),
        (["--provider", "local", "--set", "secrets=NOT_SET_HERE"], "export NOT_SET_HERE"),
        (["--provider", "local", "--set", "limits.deadline=2020-01-01T00:00Z"], "in the past"),
        (["--provider", "runpdo"], "Did you mean runpod"),
    ],
)
def test_a_bad_flag_exits_2_with_an_explanation(tiny_recipe, flags, expected):
    assert expected in orch("launch", tiny_recipe, *flags, code=2).stderr


def test_a_run_does_not_move_into_a_folder_that_holds_the_users_own_files(tiny_recipe):
    users_file = tiny_recipe.parent / "store" / "tiny" / "notes.txt"
    users_file.parent.mkdir(parents=True)
    users_file.write_text("mine")
    assert "not a run's, like tiny/notes.txt" in orch("launch", tiny_recipe, "--provider", "local", code=2).stderr
    orch("delete", "tiny", "--yes", "--store", users_file.parents[1], code=2)
    assert list(users_file.parent.iterdir()) == [users_file]


def test_a_launch_with_no_account_says_what_to_set_up_and_how_to_try_the_recipe_locally(tmp_path):
    stderr = orch("launch", "recipes/llama7b_lora.yaml", env={"HOME": str(tmp_path)}, code=1).stderr
    for expected in ("Nothing was rented", "runpod", "lambda", "s3://", "HF_TOKEN", "--provider local", "--smoke"):
        assert expected in stderr


@pytest.mark.slow
def test_the_fire_drill_kills_once_per_step_and_a_finished_run_can_only_be_extended(tiny_recipe):
    status = orch_json("launch", tiny_recipe, "--provider", "local", "--preempt-at", "7")
    attempts = [(a["provider"], a["from_step"], a["to_step"], a["ended"]) for a in status["attempts"]]
    assert attempts == [("local", 0, 7, "preempted"), ("local", 4, 12, "succeeded")]
    assert len(orch_json("resume", "tiny")["attempts"]) == 2

    stderr = orch("resume", "tiny", "--set", "train.batch_size=8", "--set", "data.seq_len=64", code=2).stderr
    assert "train.batch_size from 4 to 8" in stderr and "data.seq_len from 128 to 64" in stderr
    assert "at step 12 already" in orch("resume", "tiny", "--set", "train.steps=6", code=2).stderr
    status = orch_json("resume", "tiny", "--set", "train.steps=14")
    assert (status["state"], status["step"], status["attempts"][-1]["from_step"]) == ("succeeded", 14, 12)
    assert [checkpoint["step"] for checkpoint in orch_json("checkpoints", "tiny")["checkpoints"]] == [12, 14]
