"""Tests that Liger's kernels give the plain model's gradients. Triton's interpreter runs them on the CPU."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
import torch
from torch.nn.functional import silu

from tests.conformance import table
from tests.trainers.train.builders import CPU, TinyTrainer, base_in, recipe_for
from trainers.train.kernels.liger import Kernels, fuse

ALL = ["activation", "norm", "rotary"]
EXPECTED = {"llama": ALL, "qwen3": ALL, "gemma3_text": ALL, "cohere": ["activation"], "gpt_oss": ["norm"]}


@pytest.fixture(scope="module")
def with_liger(tmp_path_factory):
    """Returns a function that checks Liger on the named families, and returns the kernels that each family got.

    Liger and Triton are installed outside the environment, since torch and DeepSpeed behave differently wherever Triton
    is installed.
    """
    folder = tmp_path_factory.mktemp("liger")
    (liger,) = tomllib.loads((table.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["fused"]
    install = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--target", folder, liger, "triton==3.7.1"]
    subprocess.run(install, check=True, capture_output=True)

    def run(names):
        env = os.environ | {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "1"}
        command = [sys.executable, "-m", "tests.trainers.train.kernels.liger_families", *names]
        done = subprocess.run(command, cwd=table.ROOT, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        results = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]
        assert [result for result in results if not result["error"] < 1e-3] == []
        return {result["name"]: result["fused"] for result in results}

    return run


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_each_family_gets_the_kernels_that_compute_what_it_does(with_liger):
    assert with_liger(EXPECTED) == EXPECTED


@pytest.mark.long
@pytest.mark.parametrize("share", range(8))
def test_the_fused_kernels_change_no_architectures_loss_or_gradients(with_liger, share):
    names = sorted(name for name, entry in table.read().items() if table.passes(entry))[share::8]
    assert list(with_liger(names)) == names


def test_a_kernel_with_a_wrong_result_or_gradient_is_left_out(tiny_model):
    lm = TinyTrainer(base_in(tiny_model), recipe_for("full")).engine.model.lm
    wrong = Kernels(
        lambda hidden, weight, *_: hidden * weight, (lambda a, b: silu(a) * b + a - a.detach(),), lambda *t: t[:2]
    )
    assert not fuse(lm, wrong, CPU.device, torch.float32)
    assert fuse(lm, wrong._replace(products=(lambda a, b: silu(a) * b,)), CPU.device, torch.float32) == {
        "activation": 2
    }
