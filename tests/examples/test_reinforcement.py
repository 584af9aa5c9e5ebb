"""Runs the commands in docs/reinforcement.md as they are written, on the real models."""

import pytest

from tests.examples.pages import copy_example, run_block
from tests.support import orch_json

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]


@pytest.fixture
def folder(tmp_path):
    return copy_example("sums", tmp_path)


def test_grpo_raises_the_held_out_score_beyond_its_uncertainty(folder):
    run_block("reinforcement.md", 0, folder)
    scores = orch_json("eval", "sums", cwd=folder)
    assert scores["base"]["score_range"][1] < scores["tuned"]["score_range"][0]


def test_distillation_lowers_the_divergence_on_held_out_prompts(folder):
    run_block("reinforcement.md", 1, folder)
    status = orch_json("status", "taught", cwd=folder)
    assert status["eval_loss"] < 0.8 * status["eval_loss_before"]
