"""Runs on computers whose clocks are 14 minutes off, which is nearly the most that S3 accepts."""

import os
import subprocess
import time

import pytest

from orchestrator.runs.journal import load_state
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import WorkerControl
from orchestrator.storage.open import open_store
from tests import wrong_clock
from tests.cli.script_run import ScriptRun
from tests.supervisor.priced_run import USD_PER_S, create_priced
from tests.supervisor.test_processes import ended, worker_of
from tests.support import orch, orch_json
from tests.trainers.worker.harness import FOREVER, Worker, WorkerHarness

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("fast_s", [840, -840])]
CLOCK_READING_ERROR_S = 2.1


def test_a_laptop_with_a_wrong_clock_gives_the_right_allowance_and_leaves_a_healthy_run_alone(tmp_path, store, fast_s):
    run, laptop = ScriptRun(tmp_path, store.url), {"program": wrong_clock.command(fast_s)}
    try:
        began_at = time.time()
        create_priced(run, seconds=1000)
        options = "--store", store.url, "--run", "job"
        supervisor = run.start(*options, program=wrong_clock.command(fast_s, "orchestrator.supervisor"))
        state = run.wait_at_gate()
        control = codec.read(store, AttemptKeys("job", state.active.id).control, WorkerControl)
        assert began_at + 300 < control.expires_at < time.time() + 1000

        time.sleep(2 * CLOCK_READING_ERROR_S)  # Each of the two computers may misread the store's clock.
        status = orch_json("status", "job", program=wrong_clock.command(-fast_s))
        assert status["supervisor"] == "alive"
        assert 0 < status["spent_usd"] < (time.time() - began_at + 2 * CLOCK_READING_ERROR_S) * USD_PER_S
        supervisor.kill()
        supervisor.wait()
        assert "training with no supervisor" in orch("gc", "job", **laptop).stderr
        assert not ended(worker_of(state))
        assert load_state(store, "job").verdict is None
    finally:
        run.close()


def test_a_machine_with_a_wrong_clock_stops_when_its_allowance_ends_by_the_stores_clock(tmp_path, fast_s):
    rig, deadline = WorkerHarness(tmp_path).create(FOREVER), tmp_path / "deadline"
    keys = rig.attempt(expires_at=(expires_at := int(time.time()) + 600))
    worker = Worker.__new__(Worker)
    worker.store, worker.keys = open_store(rig.store.url), keys
    arguments = ["--store", rig.store.url, "--run", keys.run, "--attempt", keys.attempt]
    env = os.environ | {"ORCH_WATCHDOG_FILE": str(deadline)}
    worker.process = subprocess.Popen([*wrong_clock.command(fast_s, "trainers.worker"), *arguments], env=env)
    try:
        assert worker.wait_for_step(1).at == pytest.approx(time.time(), abs=200)
        assert int(deadline.read_text()) == pytest.approx(expires_at, abs=2 * CLOCK_READING_ERROR_S)
        worker.write_control(expires_at=time.time() + 6)
        assert worker.ending() == "budget"
    finally:
        worker.kill_tree()
