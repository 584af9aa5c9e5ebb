"""A run is deleted, and its name launched again, while its supervisor or its worker sleeps."""

import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.cli.script_run import ScriptRun
from tests.supervisor.test_processes import ended, endings, worker_of
from tests.support import orch, orch_json
from tests.trainers.counting_loop import COUNTING_LOOP
from tests.trainers.worker.harness import RUN, WorkerHarness

pytestmark = pytest.mark.slow
KEEPS_SAVING = """
for step in $(seq 6000); do
  mkdir "$ORCH_CHECKPOINT_DIR/tmp"; echo $step > "$ORCH_CHECKPOINT_DIR/tmp/state"
  mv "$ORCH_CHECKPOINT_DIR/tmp" "$ORCH_CHECKPOINT_DIR/step-$step"; sleep 0.1
done
"""


@pytest.mark.long
def test_a_supervisor_that_slept_launches_nothing_for_a_deleted_run_and_leaves_its_namesake_alone(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    runs = deleted, again = [ScriptRun(tmp_path / name, tmp_path / name / "store") for name in "ab"]
    try:
        sleepers = [run.start(*run.launch) for run in runs]
        for run, sleeper in zip(runs, sleepers, strict=True):
            run.wait_at_gate()
            sleeper.send_signal(signal.SIGSTOP)
        # The two cancels run side by side, since each must wait for a sleeping supervisor's lease to expire.
        for cancel in [run.start("cancel", "job", "--store", run.store) for run in runs]:
            assert cancel.wait() == 0
        for run in runs:
            orch("delete", "job", "--yes", "--store", run.store)
        second = again.start(*again.launch)
        worker = worker_of(again.wait_at_gate())

        for sleeper in sleepers:
            sleeper.send_signal(signal.SIGCONT)
            assert "job has been deleted meanwhile" in sleeper.communicate()[1]
        assert not Path(deleted.store, "job").exists()
        assert (second.poll(), ended(worker)) == (None, False)
        assert endings(orch_json("cancel", "job", "--store", again.store)) == [(0, "cancelled")]
        assert ended(worker)
    finally:
        for run in runs:
            run.close()


@pytest.mark.parametrize("command", [KEEPS_SAVING, "python job.py"], ids=["script checkpoints", "Loop"])
def test_a_worker_that_slept_commits_nothing_to_its_namesake(tmp_path, command):
    rig = WorkerHarness(tmp_path)
    rig.script(COUNTING_LOOP)
    rig.create(command, checkpoint={"every_steps": 1})
    worker = rig.start()
    try:
        worker.wait_for(lambda heartbeat: heartbeat.checkpoint_step, "a checkpoint")
        worker.signal_tree(signal.SIGSTOP)
        shutil.rmtree(Path(rig.store.url, RUN))
        rig.create(KEEPS_SAVING)
        time.sleep(2)  # This is longer than the worker trusts its last check of the run UID.
        worker.signal_tree(signal.SIGCONT)
        assert worker.process.wait(200) == 1
        assert rig.saved_steps() == []
    finally:
        rig.close()
