"""Runs the commands in docs/reinforcement.md as they are written, on the real models."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import orch, orch_json

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(ROOT / "examples/sums", tmp_path / "sums")
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    return folder


def run_block(index, folder):
    block = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/reinforcement.md").read_text(), re.S)[index]
    for program, *arguments in map(shlex.split, block.splitlines()):
        if program == "orch":
            print(orch(*arguments, cwd=folder, timeout_s=3000).stdout)


def test_grpo_raises_the_held_out_score_beyond_its_uncertainty(folder):
    run_block(0, folder)
    scores = orch_json("eval", "sums", cwd=folder)
    assert scores["base"]["score_range"][1] < scores["tuned"]["score_range"][0]


def test_distillation_lowers_the_divergence_on_held_out_prompts(folder):
    run_block(1, folder)
    status = orch_json("status", "taught", cwd=folder)
    assert status["eval_loss"] < 0.8 * status["eval_loss_before"]
