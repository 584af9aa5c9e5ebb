"""Stores that released versions wrote can still be read in full, and their runs resume."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import orch, orch_json


def assert_same_adapter(folder, other):
    resumed, unbroken = (load_file(path / "adapter_model.safetensors") for path in (folder, other))
    assert resumed.keys() == unbroken.keys()
    # The tolerance allows for another CPU's rounding. A lost step would make a difference 100 times as large.
    for name, expected in unbroken.items():
        np.testing.assert_allclose(resumed[name], expected, atol=5e-5)


@pytest.mark.slow
def test_format_1_opens_and_resumes(tmp_path):
    old = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old")
    store = ("--store", old / "store")
    (old / "store" / "_index.json").unlink()
    runs = {run["run"]: (run["state"], run["checkpoint_step"]) for run in orch_json("status", *store)["runs"]}
    assert runs == {"whole": ("succeeded", 12), "half": ("cancelled", 8)}
    checkpoints = orch_json("checkpoints", "half", "--verify", *store)["checkpoints"]
    assert [(checkpoint["step"], checkpoint["attempt"], checkpoint["ok"]) for checkpoint in checkpoints] == [
        (4, 1, True),
        (8, 2, True),
    ]
    assert "SIGKILL after step 9" in orch("logs", "half", *store).stdout
    assert orch_json("cost", "whole", *store)["steps"] == 12

    assert "--set model=DIR" in orch("resume", "half", *store, code=2).stderr
    status = orch_json("resume", "half", "--set", f"model={old / 'model'}", *store)
    assert (status["state"], status["attempts"][-1]["from_step"]) == ("succeeded", 8)
    orch("report", "half", "--out", tmp_path / "half.html", *store)
    for run in runs:
        orch("export", run, tmp_path / run, *store)
    assert_same_adapter(tmp_path / "half", tmp_path / "whole")


@pytest.mark.slow
def test_a_store_of_0_1_0_opens_resumes_and_exports(tmp_path):
    store = ("--store", shutil.copytree(Path(__file__).with_name("0.1.0") / "store", tmp_path / "store"))
    model = shutil.copytree(Path(__file__).with_name("format-1") / "model", tmp_path / "model")
    (tmp_path / "store" / "_index.json").unlink()
    runs = {run["run"]: (run["state"], run["checkpoint_step"]) for run in orch_json("status", *store)["runs"]}
    stopped = {"half": ("cancelled", 8), "next": ("cancelled", 4), "branch": ("cancelled", 4)}
    assert runs == {"whole": ("succeeded", 12), **stopped}
    assert len(orch_json("eval", "whole", *store)["samples"]) == 2
    # The whole cost comes from the receipt of the deleted run `gone`.
    assert orch_json("cost", *store)["total_usd"] == pytest.approx(0.0056516, abs=1e-6)
    assert "needed by branch" in orch("delete", "whole", "--yes", *store, code=2).stderr

    status = orch_json("resume", "half", "--set", f"model={model}", *store)
    assert (status["state"], status["attempts"][-1]["from_step"]) == ("succeeded", 8)
    for run in ("half", "whole"):
        orch("export", run, tmp_path / run, *store)
    assert_same_adapter(tmp_path / "half", tmp_path / "whole")
