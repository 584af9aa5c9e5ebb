"""Tests how the execution config is resolved against what the hardware supports."""

import pytest
import torch

from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.offers import ExecutionConfig
from tests.trainers.train.builders import CPU, recipe_for
from trainers.train.hardware import Hardware, resolve_execution

GPU = torch.device("cuda", 0)
T4, A100, L40S, H100, B200 = (Hardware(GPU, capability=c) for c in [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0)])
MI250 = Hardware(GPU, capability=(9, 0), amd=True)


@pytest.mark.parametrize(("hardware", "precision"), [(CPU, "fp32"), (T4, "fp16"), (A100, "bf16"), (MI250, "bf16")])
def test_the_default_precision_is_the_best_that_the_hardware_has(hardware, precision):
    assert resolve_execution(ExecutionConfig(), recipe_for("lora"), hardware) == ExecutionConfig(
        precision=precision, micro_batch_size=1
    )


@pytest.mark.parametrize("hardware", [H100, B200])
def test_the_planned_execution_config_is_kept_where_the_hardware_allows_it(hardware):
    execution = ExecutionConfig(precision="fp8", micro_batch_size=4, zero_stage=3)
    assert (
        resolve_execution(execution, recipe_for("full", attention="flash", micro_batch_size=8), hardware) == execution
    )


@pytest.mark.parametrize(
    ("hardware", "method", "train", "advice"),
    [
        (CPU, "full", {"precision": "fp8"}, "train.precision=fp32"),
        (L40S, "full", {"precision": "fp8"}, "H100 or later"),
        (MI250, "full", {"precision": "fp8"}, "NVIDIA"),
        (H100, "qlora", {"precision": "fp8"}, "4-bit"),
        (CPU, "lora", {"precision": "fp16", "zero_stage": 2}, "needs a GPU"),
        (T4, "lora", {"precision": "bf16"}, "train.precision=fp16"),
        (T4, "lora", {"attention": "flash"}, "train.attention=sdpa"),
        (CPU, "lora", {"attention": "flash", "precision": "bf16"}, "train.attention=sdpa"),
        (A100, "lora", {"attention": "flash", "precision": "fp32"}, "16-bit"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused_with_the_fix(hardware, method, train, advice):
    with pytest.raises(OrchError, match=advice):
        resolve_execution(ExecutionConfig(zero_stage=train.get("zero_stage", 0)), recipe_for(method, **train), hardware)
