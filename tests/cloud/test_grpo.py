"""Tests that GRPO, with a function of the user's, survives a preemption on the test cloud with the same weights."""

import json

import pytest

from tests.cloud.user import WAIT_TIMEOUT_S, has_checkpoint
from tests.tiny import write_tiny_model, write_tiny_recipe

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]

# The first machine's function waits once the run has a checkpoint, so that the machine is lost in mid-step.
REWARD = """\
import itertools, json, os, pathlib, time

from letters import count

calls = itertools.count()


def score(answer, **row):
    if next(calls) == 100 and "ORCH_MACHINE" in os.environ:
        assignment = json.loads(pathlib.Path(os.environ["ORCH_LINK"], "assignment.json").read_text())
        time.sleep(3000 if assignment["attempt"]["id"].startswith("000001") else 0)
    return count(answer) / 10
"""


def test_grpo_survives_a_preemption(cloud, new_user, tmp_path):
    user = new_user(providers=("aws",))
    (tmp_path / "rewards.py").write_text(REWARD)
    (tmp_path / "letters.py").write_text("def count(text):\n    return sum('a' <= char <= 'z' for char in text)\n")
    recipe = write_tiny_recipe(tmp_path, write_tiny_model(tmp_path / "model"))
    settings = json.loads(recipe.read_text()) | {
        "objective": "grpo",
        "grpo": {
            "reward": ["rewards.py:score", "number"],
            "samples": 4,
            "max_new_tokens": 12,
            "reward_timeout_seconds": 3600,
        },
        "train": {"steps": 24, "batch_size": 4, "micro_batch_size": 4, "learning_rate": 0.01, "precision": "fp32"},
        "checkpoint": {"every_steps": 4},
    }
    recipe.write_text(json.dumps(settings))

    launch = user.start("launch", recipe, "--yes", "--json")
    launch.until(lambda: has_checkpoint(cloud, "tiny", 1), "the first save")
    cloud.preempt(cloud.created()[0])
    status = launch.json()
    user.orch("launch", recipe, "--name", "unbroken", "--provider", "local")

    assert (status["state"], status["step"]) == ("succeeded", 24) and not cloud.listed()
    assert [(attempt["ended"], attempt["from_step"]) for attempt in status["attempts"]] == [
        ("preempted", 0),
        ("succeeded", 4),
    ]
    assert status["reward"] > 0.2 and "Step 24: What is" in user.orch("status", "tiny")
    for run in ("tiny", "unbroken"):
        user.orch("export", run, tmp_path / run)
    assert len({(tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("tiny", "unbroken")}) == 1
