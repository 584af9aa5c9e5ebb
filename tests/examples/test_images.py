"""Runs the commands in docs/images.md as they are written, on the real model."""

import pytest

from tests.examples.pages import copy_example, run_block
from tests.support import orch, orch_json

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]


def test_smolvlm_learns_what_only_the_images_tell_and_a_kill_changes_no_bit(tmp_path):
    run_block("images.md", 0, folder := copy_example("bins", tmp_path))
    scores = orch_json("eval", "bins", cwd=folder)
    assert scores["base"]["score_range"][1] < scores["tuned"]["score_range"][0]

    orch("launch", "recipe.yaml", "--provider=local", "--name=unbroken", "--set=eval=", cwd=folder, timeout_s=3000)
    runs = ("bins", "unbroken")
    assert [len(orch_json("status", run, cwd=folder)["attempts"]) for run in runs] == [2, 1]
    for run in runs:
        orch("export", run, run, cwd=folder)
    assert len({(folder / run / "adapter_model.safetensors").read_bytes() for run in runs}) == 1
