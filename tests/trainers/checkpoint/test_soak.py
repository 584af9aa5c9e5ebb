"""Real SIGKILLs at random moments end with the bits of an unbroken run. benchmarks/soak.py runs a hundred."""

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
BRAKE = f"""
import itertools, sys, time

if "trainers.train" in sys.orig_argv:
    from trainers.session.link import FileLink

    def _braked(link, control=FileLink.control, calls=itertools.count()):
        time.sleep(2 * (next(calls) > 15 and int(link.assignment().attempt.id[:6]) <= {KILLS}))
        return control(link)

    FileLink.control = _braked
"""


def test_the_engine_on_two_ranks():
    soak = Path(__file__).parents[3] / "benchmarks" / "soak.py"
    command = [sys.executable, soak, "--kills", "12", "--width", "256", "--folder", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stdout + result.stderr
    figures = {figure["name"]: figure["value"] for figure in json.loads(result.stdout)["figures"]}
    assert (figures["SIGKILLs"], figures["ranks that end with other bits"]) == (12, 0)


def trainers_of(launch):
    found = []
    for child in psutil.Process(launch.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if {"trainers.worker", "trainers.train"} & set(child.cmdline()) else []
    return found


@pytest.mark.long
def test_a_launched_run(tiny_recipe, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BRAKE)
    braked = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "stdout": subprocess.PIPE}
    store, chance = FolderStore(tmp_path / "store"), random.Random(0)
    launch = ["launch", tiny_recipe, "--provider", "local", "--json"]
    launch += ["--set", f"train.steps={STEPS}", "--set", "checkpoint.every_steps=2"]
    with (
        (tmp_path / "stderr").open("w") as stderr,
        subprocess.Popen([*ORCH, *map(str, launch), "--name", "killed"], stderr=stderr, **braked) as run,
    ):
        try:
            for kill in range(1, KILLS + 1):

                def has_saved(number=kill):
                    assert run.poll() is None, (tmp_path / "stderr").read_text()
                    return any(int(manifest.attempt[:6]) >= number for manifest in list_checkpoints(store, "killed"))

                wait_until(has_saved, f"attempt {kill} to save", timeout_s=400)
                time.sleep(chance.uniform(0, 0.1))
                chance.choice(trainers_of(run)).kill()
            status = json.loads(run.communicate(timeout=600)[0])
        finally:
            for process in trainers_of(run) if run.poll() is None else []:
                process.kill()
            run.kill()
    assert (status["state"], len(status["attempts"])) == ("succeeded", KILLS + 1)
    orch(*launch, "--name", "unbroken")
    assert latest_step(store, "killed") == latest_step(store, "unbroken") == STEPS
    killed, unbroken = (dict(read_tensors(store, list_checkpoints(store, run)[-1])) for run in ("killed", "unbroken"))
    assert len(killed) > 20
    torch.testing.assert_close(killed, unbroken, rtol=0, atol=0)
