"""Tests that random SIGKILLs do not change the final bits of a run. benchmarks/soak.py tries a hundred kills."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from orchestrator.checkpoints.catalog import latest_step, list_checkpoints
from orchestrator.storage.folder import FolderStore
from tests.support import ORCH, orch, wait_until
from trainers.checkpoint.reader import read_tensors

pytestmark = pytest.mark.slow
KILLS, STEPS = 3, 120
# On a busy computer a first save can outlast the whole job. So an attempt that is to be killed soon slows down.
SLOW_DOWN_HOOK = f"""
import itertools, sys, time

if "trainers.train" in sys.orig_argv:
    from trainers.session.link import FileLink

    def _slow_control(link, control=FileLink.control, calls=itertools.count()):
        time.sleep(2 * (next(calls) > 15 and int(link.assignment().attempt.id[:6]) <= {KILLS}))
        return control(link)

    FileLink.control = _slow_control
"""


def test_the_engine_on_two_ranks_ends_with_the_same_bits_after_random_kills():
    soak = Path(__file__).parents[3] / "benchmarks" / "soak.py"
    command = [sys.executable, soak, "--kills", "12", "--width", "256", "--folder", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stdout + result.stderr
    figures = {figure["name"]: figure["value"] for figure in json.loads(result.stdout)["figures"]}
    assert (figures["SIGKILLs"], figures["ranks that end with other bits"]) == (12, 0)


def worker_and_trainer_processes(launch):
    processes = []
    for child in psutil.Process(launch.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            processes += [child] if {"trainers.worker", "trainers.train"} & set(child.cmdline()) else []
    return processes


@pytest.mark.long
def test_a_launched_run_ends_with_the_same_bits_after_random_kills(tiny_recipe, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DOWN_HOOK)
    popen_options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "stdout": subprocess.PIPE}
    store, rng = FolderStore(tmp_path / "store"), random.Random(0)
    launch = ["launch", tiny_recipe, "--provider", "local", "--json"]
    launch += ["--set", f"train.steps={STEPS}", "--set", "checkpoint.every_steps=2"]
    with (
        (tmp_path / "stderr").open("w") as stderr,
        subprocess.Popen([*ORCH, *map(str, launch), "--name", "killed"], stderr=stderr, **popen_options) as run,
    ):
        try:
            for kill in range(1, KILLS + 1):

                def has_saved(number=kill):
                    assert run.poll() is None, (tmp_path / "stderr").read_text()
                    return any(int(manifest.attempt[:6]) >= number for manifest in list_checkpoints(store, "killed"))

                wait_until(has_saved, f"attempt {kill} to save", timeout_s=400)
                time.sleep(rng.uniform(0, 0.1))
                rng.choice(worker_and_trainer_processes(run)).kill()
            status = json.loads(run.communicate(timeout=600)[0])
        finally:
            for process in worker_and_trainer_processes(run) if run.poll() is None else []:
                process.kill()
            run.kill()
    assert (status["state"], len(status["attempts"])) == ("succeeded", KILLS + 1)
    orch(*launch, "--name", "unbroken")
    assert latest_step(store, "killed") == latest_step(store, "unbroken") == STEPS
    killed, unbroken = (dict(read_tensors(store, list_checkpoints(store, run)[-1])) for run in ("killed", "unbroken"))
    assert len(killed) > 20
    torch.testing.assert_close(killed, unbroken, rtol=0, atol=0)
