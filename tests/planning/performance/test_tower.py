"""Tests that a plan counts a vision tower's memory and time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.models.builtin import builtin_config
from orchestrator.models.sizing import read_architecture
from tests.planning.builders import plan, row
from tests.vision import as_file, picture, write_vision_model


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("options", [["--quick"], pytest.param([], marks=pytest.mark.long)])
def test_memory_is_within_a_tenth_of_the_trainers_peak(options):
    command = [sys.executable, Path(__file__).parents[3] / "benchmarks/images.py", "--only=memory", "--json", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert [figure["met"] for figure in json.loads(result.stdout)["figures"]] == [None, True], result.stderr


def test_larger_images_and_a_tower_that_learns_take_more_memory_and_time(tmp_path):
    (tmp_path / "a.png").write_bytes(as_file(picture(0, (640, 640))))
    (tmp_path / "rows.jsonl").write_text(
        (json.dumps({"image": "a.png", "prompt": "What?", "answer": "It."}) + "\n") * 8
    )
    settings = {
        "model": str(write_vision_model("qwen3_vl", tmp_path / "model")),
        "data": {"path": "rows.jsonl", "seq_len": 512, "pack": False},
        "train": {"steps": 100, "batch_size": 4, "micro_batch_size": 4, "activation_checkpointing": False},
    }
    cases = (["data.images=none"], ["data.max_image_pixels=65536"], [], ["train.freeze_vision_tower=false"])
    text, small, large, learning = (
        plan(tmp_path, [row("L40S", 1)], *sets, settings=settings).options[0] for sets in cases
    )
    assert text.work_hours < small.work_hours <= large.work_hours < learning.work_hours
    assert small.peak_gib_per_gpu < large.peak_gib_per_gpu <= learning.peak_gib_per_gpu


def test_a_tower_is_sized_from_a_config_that_leaves_out_its_defaults():
    model = read_architecture(builtin_config("HuggingFaceTB/SmolVLM-256M-Instruct"), "SmolVLM")
    assert model.params == pytest.approx(256.5e6, rel=0.04) and model.tower.params == model.tower_params


def test_a_plan_that_cannot_read_the_data_says_that_it_counts_no_images(tmp_path):
    notes = plan(tmp_path, [row("L40S", 1)], "model=HuggingFaceTB/SmolVLM-256M-Instruct", "data.path=./none").notes
    assert any("counts no images" in note for note in notes)
