"""Tests that each shipped example, launched from its recipe and killed on the way, ends as an unbroken run does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.recipe.load import load_recipe
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store
from tests.support import orch, orch_json

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def launch(example, store, name, *flags):
    """Launches the example locally, exports the run to a folder beside the store, and returns the run's status."""
    recipe = ROOT / "examples" / example / "recipe.yaml"
    flags = ["--provider", "local", "--store", store, "--name", name, "--set", "env.OMP_NUM_THREADS=1", *flags]
    status = orch_json("launch", recipe, *flags)
    orch("export", name, store.parent / name, "--store", store)
    return status


@pytest.mark.parametrize(
    ("example", "result"),
    [("folder", "model.pt"), pytest.param("trainer", "model.safetensors", marks=pytest.mark.long)],
)
def test_an_example_that_is_killed_twice_ends_with_the_bits_of_its_script_run_without_orch(tmp_path, example, result):
    env = {"ORCH_STORE": str(tmp_path / "alone"), "MKL_NUM_THREADS": "1"}
    script = [sys.executable, ROOT / "examples" / example / "train.py"]
    subprocess.run(script, cwd=tmp_path, env=os.environ | env, check=True)
    status = launch(example, tmp_path / "store", "killed", "--preempt-at", "15,25", "--set", "env.MKL_NUM_THREADS=1")

    assert [attempt["ended"] for attempt in status["attempts"]][-2:] == ["preempted", "succeeded"]
    starts = [attempt["from_step"] for attempt in status["attempts"]]
    # The worker can kill a script that only writes files no sooner than it sees the step.
    assert starts == [0, 10, 20] if example == "trainer" else starts[1] >= 10
    assert (tmp_path / "killed" / result).read_bytes() == (tmp_path / "output" / result).read_bytes()
    metrics = read_metrics(open_store(str(tmp_path / "store")), "killed")
    assert metrics.step.tolist() == list(range(1, status["step"] + 1))
    assert metrics.loss[-1] < metrics.loss[0]


@pytest.mark.long
def test_the_loop_on_two_ranks_ends_with_the_bits_of_its_unbroken_run(tmp_path):
    launch("loop", tmp_path / "store", "unbroken", "--ranks", "2")
    status = launch("loop", tmp_path / "store", "killed", "--ranks", "2", "--preempt-at", "15")

    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 10]
    assert (tmp_path / "killed" / "model.pt").read_bytes() == (tmp_path / "unbroken" / "model.pt").read_bytes()


def test_the_vllm_recipe_starts_an_instance_for_each_gpu_and_sums_them(tmp_path):
    """Only the recipe's shell command is under test, so the fake `vllm` does nothing but write the result file."""
    (tmp_path / "vllm").write_text(
        '#!/bin/bash\necho "{\\"tokens_per_second\\": $((100 + CUDA_VISIBLE_DEVICES))}" > "${@: -1}"\n'
    )
    (tmp_path / "vllm").chmod(0o755)
    recipe = load_recipe(ROOT / "recipes" / "vllm_throughput.yaml")
    env = {"ORCH_RANKS": "3", "ORCH_OUTPUT_DIR": str(tmp_path), "ORCH_METRICS_FILE": str(tmp_path / "metrics")}
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath])
    subprocess.run(["bash", "-e", "-c", recipe.command], env=recipe.env | env | {"PATH": path}, check=True)
    assert (tmp_path / "metrics").read_text() == '{"tokens_per_second": 303}\n'
