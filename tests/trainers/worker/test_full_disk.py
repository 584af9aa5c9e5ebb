"""Tests that a job whose scratch disk is full still saves when it is stopped. The disk is a real, small tmpfs."""

import subprocess
import time
from contextlib import suppress

import pytest

from tests.support import wait_until
from tests.trainers.counting_loop import COUNTING_LOOP

pytestmark = pytest.mark.slow

SAVES_ON_SIGTERM = """
    import os, pathlib, signal, sys, time

    def save(*_):
        pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"], "state").write_bytes(bytes(3_000_000))
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    pathlib.Path(os.environ["ORCH_METRICS_FILE"]).write_text('{"step": 7}\\n')
    time.sleep(600)
"""


@pytest.fixture
def disk(harness):
    (folder := harness.folder / "disk").mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("A tmpfs cannot be mounted here.")
    yield folder
    harness.close()
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


def test_a_script_saves_and_the_watchdog_stays_informed(harness, disk):
    harness.script(SAVES_ON_SIGTERM)
    watchdog, expires_at = disk / "deadline", int(time.time()) + 5000
    env = {"ORCH_SCRATCH": str(disk), "ORCH_WATCHDOG_FILE": str(watchdog)}
    worker = harness.create().start(env=env, expires_at=expires_at)
    worker.wait_for_step(7)
    wait_until(watchdog.exists, "the watchdog's file")
    fill(disk)
    worker.write_control(expires_at=expires_at + 5000)
    wait_until(lambda: float(watchdog.read_text()) > expires_at + 4000, "the later deadline", 30)
    worker.write_control(stop="cancel")

    assert (worker.ending(), harness.saved_steps()) == ("cancel", [7]), harness.log()
    assert any("is full" in text for text in worker.heartbeat.warnings)


def test_a_loop_trains_on_and_saves_though_no_room_ever_comes_back(harness, disk):
    harness.script(COUNTING_LOOP)
    worker = harness.create(checkpoint={"every_steps": 10**6}).start(env={"ORCH_SCRATCH": str(disk)})
    worker.wait_for_step(3)
    for reserve in disk.glob("reserve-*"):  # Removing the reserve imitates the built-in trainer, which has none.
        reserve.unlink()
    fill(disk)
    worker.wait_for_step(worker.heartbeat.step + 80)  # By then the job's reports have outgrown their last disk block.
    worker.write_control(stop="cancel")

    assert worker.ending() == "cancel", harness.log()
    assert harness.saved_steps() == [worker.heartbeat.step] == [worker.heartbeat.checkpoint_step]
