"""Provides finished runs of the real `orch` command. Each is run only once, since starting a trainer takes seconds."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store
from tests.support import orch, orch_json

# 5 rows are held out. The other 15, one to a sequence, make an epoch of 3 steps.
STEPS, WARMUP_STEPS, BATCH_SIZE, STEPS_PER_EPOCH = 10, 3, 5, 3
ROWS = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(1, n + 1)))} for n in range(1, 21)]
METHODS = ["lora", "full", *(pytest.param(method, marks=pytest.mark.long) for method in ("qlora", "pretrain"))]


@dataclass(frozen=True)
class Runs:
    """Launches and exports runs of one small recipe, in a store that all tests of the session share."""

    folder: Path
    model: Path

    @property
    def store(self):
        return open_store(str(self.folder / "store"))

    def launch(self, name, *sets, options=(), code=0):
        sets = [part for setting in sets for part in ("--set", setting)]
        recipe = self.folder / "counting.yaml"
        return orch_json("launch", recipe, "--provider", "local", "--name", name, *sets, *options, code=code)

    @functools.cache  # noqa: B019
    def unbroken(self, method):
        """Runs the method to its end without a kill, once in a session, and returns the run's name."""
        self.launch(method, f"method={method}")
        return method

    def export(self, run, folder, *options, **run_options):
        return orch("export", run, folder, "--store", self.store.url, *options, **run_options)

    def files(self, run, folder, *options):
        """Exports the run, and returns the content of every exported file but the README, by name."""
        self.export(run, folder, *options)
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "README.md"}

    def metrics(self, run):
        return read_metrics(self.store, run)


@pytest.fixture(scope="session")
def runs(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "counting.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    recipe = {
        "model": str(tiny_model),
        "data": {"path": "counting.jsonl", "seq_len": 128, "pack": False, "eval_fraction": 0.2},
        "train": {
            "steps": STEPS,
            "warmup_steps": WARMUP_STEPS,
            "batch_size": BATCH_SIZE,
            "micro_batch_size": 3,
            "learning_rate": 0.01,
            "weight_decay": 0.1,
            "eval_every_steps": 4,
        },
        "lora": {"rank": 4, "dropout": 0.1},
        "checkpoint": {"store": "store", "every_steps": 2, "keep": 3},
    }
    (folder / "counting.yaml").write_text(json.dumps(recipe))
    return Runs(folder, tiny_model)


@pytest.fixture
def flash_calls(monkeypatch):
    """Replaces FlashAttention's two kernels with CPU versions. Returns a list that gets each call's token count."""
    from tests.trainers.train.kernels import flash_on_cpu  # The import is late because it loads torch.

    return flash_on_cpu.install(monkeypatch)


@pytest.fixture
def pairs(tmp_path):
    """Writes a file of preference pairs, and returns the settings of a DPO run on it."""
    rows = [{"prompt": f"After {n}?", "chosen": f"It is {n + 1}.", "rejected": "No idea!"} for n in range(20)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["objective=dpo", f"data.path={tmp_path}/pairs.jsonl", "data.seq_len=64", "train.learning_rate=0.002"]
