"""Tests that an export is checked on the CPU even where linear attention's GPU kernels are installed."""

import subprocess
import sys

import pytest

from tests.conformance.table import ROOT

KERNEL = "def chunk_gated_delta_rule(q, k, v, g, beta, **_):\n    raise RuntimeError('This kernel needs a GPU.')\n"
PROGRAM = """
import sys, pytest, torch
from pathlib import Path
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.stages import InProcessRun, load_with_transformers

folder = Path(sys.argv[1])
model = write_checkpoint("qwen3_5_text", folder / "model")
with pytest.raises(RuntimeError, match="needs a GPU"):
    load_with_transformers(model)(input_ids=torch.arange(9)[None])
run = InProcessRun(model, folder)
run.attempt()
assert run.spec.setup.linear_attention
"""


@pytest.mark.slow
def test_a_kernel_that_is_installed_is_not_used_on_a_cpu(tmp_path, monkeypatch):
    (tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/ops/gated_delta_rule.py").write_text(KERNEL)
    for package in ("fla", "fla/ops"):
        (tmp_path / package / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
