"""Tests the shipped GRPO recipe with the installed version of TRL."""

from pathlib import Path

import pytest

from tests.support import orch, orch_json

RECIPE = Path(__file__).parents[2] / "recipes/grpo_trl.yaml"


@pytest.mark.long
def test_grpo_learns_through_a_kill_and_ends_with_the_bits_of_an_unbroken_run(tiny_model, tmp_path):
    from safetensors.torch import load_file

    sets = ["setup=", f"env.MODEL={tiny_model}", "env.STEPS=6", "env.ANSWER_TOKENS=8", "checkpoint.every_steps=2"]
    launch = [
        "launch",
        RECIPE,
        "--provider",
        "local",
        "--store",
        tmp_path / "store",
        *(f"--set={setting}" for setting in sets),
    ]
    orch(*launch, "--name", "unbroken")
    status = orch_json(*launch, "--name", "killed", "--preempt-at", 3)
    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 2]

    for run in ("unbroken", "killed"):
        orch("export", run, tmp_path / run, "--store", tmp_path / "store")
    unbroken, killed = (tmp_path / run / "adapter_model.safetensors" for run in ("unbroken", "killed"))
    assert any(tensor.any() for name, tensor in load_file(killed).items() if "lora_B" in name)
    assert unbroken.read_bytes() == killed.read_bytes()
