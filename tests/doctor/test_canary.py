"""Tests the parts of `doctor --rent` that need no cloud; tests/cloud/test_doctor.py runs it whole."""

import pytest
import torch
from safetensors.torch import save_file

from orchestrator.cli import doctor
from orchestrator.doctor import canary_job
from orchestrator.doctor.canary import checkup_findings, prepare_canary, redact_identity
from orchestrator.launch.checks import Finding
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.runs import checkup


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_export_is_counted_and_must_be_finite(tmp_path, dtype):
    weights = torch.full((3, 4), -60000.0, dtype=dtype)
    save_file({"w": weights}, tmp_path / "model.safetensors")
    assert canary_job.count_weights(tmp_path) == 12
    weights[2, 1] = torch.nan
    save_file({"w": weights}, tmp_path / "model.safetensors")
    with pytest.raises(OrchError, match="exported w holds"):
        canary_job.count_weights(tmp_path)


def test_the_canary_refuses_the_local_provider_and_suggests_smoke(tmp_path):
    with pytest.raises(InputError, match="--smoke"):
        prepare_canary(tmp_path, None, None, "local", print)


def test_a_report_names_no_secret_account_or_person(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RUNPOD_API_KEY", "a-long-secret")
    text = f"arn:aws:iam::123456789012:user/kim or kim@example.com with a-long-secret in {tmp_path}/x at $0.40/h"
    assert (
        redact_identity(text)
        == "arn:aws:iam::[redacted]:user/[redacted] or [redacted] with [redacted] in ~/x at $0.40/h"
    )


def test_stages_are_shown_with_their_time_and_cost(capsys):
    stages = [
        Finding("rent", "ok", "A GPU.").with_time_and_cost(142, 0.0161),
        Finding("train", "failed", "No [b]!").with_time_and_cost(20, 0.002),
    ]
    doctor._show([Finding("store", "ok", "It works."), *stages])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.strip()]
    assert lines[:3] == ["ok store It works.", "ok rent 2 min $0.016 A GPU.", "failed train 20 s $0.002 No [b]!"]
    assert "cost $0.018" in lines[3]
    assert lines[4] == "Fix before launching: train."


def test_the_checkup_is_read_from_a_log_that_comes_in_pieces():
    def findings(*checks):
        line = checkup.to_log_line(list(checks))
        return [
            (finding.status, finding.message)
            for finding in checkup_findings(["step 1\n" + line[:20], line[20:] + "\n"])
        ]

    lora, slow = checkup.Check(name="lora"), checkup.Check(name="full", notes=("Training with SDPA.",))
    (state, passed), warning = findings(lora, slow, checkup.Check(name="qlora", skipped=True))
    assert (state, warning) == ("ok", ("warning", "Training with SDPA.")) and passed.endswith(": lora, full.")
    assert findings(lora, checkup.Check(name="full", problem="other bits")) == [("failed", "full: other bits")]
    assert checkup_findings(["Traceback\n"]) == []
