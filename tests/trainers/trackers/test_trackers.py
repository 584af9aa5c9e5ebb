"""Tests what TensorBoard's and W&B's own readers find after a run of several attempts."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.internal.datastore import DataStore

from tests.support import wait_until
from tests.trainers.worker.harness import RUN

SCRIPT = """
    import json, os, pathlib, time

    folder = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"])
    done = max((int(path.name[5:]) for path in folder.glob("step-*")), default=0)
    with open(os.environ["ORCH_METRICS_FILE"], "a", buffering=1) as metrics:
        for step in range(done + 1, 21):
            print(json.dumps({"step": step, "loss": 1 / step, "accuracy": step}), file=metrics)
            if step % 5 == 0:
                print(json.dumps({"step": step, "eval_loss": step}), file=metrics)
                (folder / "tmp").mkdir()
                (folder / "tmp" / "state").touch()
                (folder / "tmp").rename(folder / f"step-{step}")
            if step == int(os.environ["PAUSE_AT"]):
                time.sleep(600)
"""


def wandb_history(file):
    reader, rows = DataStore(), []
    reader.open_for_scan(str(file))
    while data := reader.scan_data():
        if (record := Record.FromString(data)).HasField("history"):
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
    return rows


@pytest.mark.slow
def test_three_attempts_show_as_one_run_with_each_step_once(harness):
    harness.script(SCRIPT)
    harness.create(trackers=["tensorboard", "wandb"])
    private = {
        name: str(harness.folder / "wandb") for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    }
    stopped = harness.start(env=private | {"PAUSE_AT": "8"})  # Its trackers get steps 6 to 8, which are then redone.
    stopped.wait_for(lambda heartbeat: (heartbeat.step, heartbeat.checkpoint_step) == (8, 5), "step 8")
    stopped.write_control(stop="move")
    assert stopped.ending() == "move"
    killed = harness.start(env=private | {"PAUSE_AT": "17"}, kill_after=[17])  # Its trackers lose what they held.
    assert wait_until(killed.process.poll, "the drill") == -9
    last = harness.start(env=private | {"PAUSE_AT": "0"})
    assert (last.ending(), last.heartbeat.from_step, last.heartbeat.warnings) == ("succeeded", 15, ())

    board = EventAccumulator(str(harness.folder / "store" / RUN / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in board.Scalars("accuracy")] == [(n, n) for n in range(1, 21)]
    assert [event.step for event in board.Scalars("eval_loss")] == [5, 10, 15, 20]
    (file,) = (harness.folder / "store" / RUN / "wandb").glob("offline-run-*/run-*.wandb")
    assert [(row["_step"], row["loss"]) for row in wandb_history(file)] == [(n, 1 / n) for n in range(1, 21)]


def test_a_tracker_that_fails_costs_a_warning_and_not_the_run(harness, tmp_path):
    (tmp_path / "wandb.py").write_text("raise ImportError(name='wandb')")
    worker = harness.create("true", trackers=["wandb"]).start(env={"PYTHONPATH": str(tmp_path)})
    assert worker.ending() == "succeeded"
    assert "`trackers` extra" in worker.heartbeat.warnings[-1]
