"""A run that a later version of orch stored can still be shown and cancelled, and is never trained wrongly."""

import json

import pytest

from orchestrator.recipe.load import read_stored
from orchestrator.runs.records import codec
from orchestrator.runs.records.messages import Heartbeat
from tests.cli.script_run import ScriptRun
from tests.supervisor.test_processes import ended, worker_of
from tests.support import orch, orch_json


def test_unknown_keys_and_values_are_ignored_and_named():
    later = {"name": "a", "objective": "ppo", "method": "dora", "trackers": ["aim"], "data": {"web": [], "seq_len": 9}}
    recipe, unknown = read_stored(later | {"train": {"steps": 5, "optimizer": "muon", "schedule": "cyclic"}})
    assert (recipe.name, recipe.train.steps) == ("a", 5)
    assert set(unknown) >= {"objective", "method", "trackers", "data.web", "train.optimizer", "train.schedule"}


def test_a_heartbeat_with_later_choices_is_read():
    fields = {"format": 1, "beat": 1, "at": 0, "started_at": 0, "phase": "serving", "shape": {"precision": "fp4"}}
    heartbeat = codec.decode(Heartbeat, json.dumps(fields | {"outcome": {"kind": "idle"}}).encode(), "here")
    assert (heartbeat.phase, heartbeat.execution.precision, heartbeat.outcome.kind) == ("training", None, "error")


@pytest.mark.slow
def test_a_live_run_with_a_later_key_shows_and_cancels_but_does_not_resume(tmp_path):
    run, record = ScriptRun(tmp_path, tmp_path / "store"), tmp_path / "store" / "job" / "run.json"
    try:
        launching = run.start(*run.launch)
        worker = worker_of(run.wait_at_gate())
        launching.kill()
        spec = json.loads(record.read_text())
        spec["recipe"]["train"]["optimizer"] = "muon"
        record.write_text(later := json.dumps(spec))

        assert run.status()["state"] == orch_json("status", "--store", run.store)["runs"][0]["state"] == "running"
        for command in (["logs"], ["cost"], ["checkpoints"], ["report", "--out", tmp_path]):
            orch(*command, "job")
        assert "does not know: train.optimizer" in orch("resume", "job", code=1).stderr
        assert orch_json("cancel", "job")["state"] == "cancelled"
        assert ended(worker)
        assert "upgrade orch" in orch("resume", "job", code=1).stderr
        assert record.read_text() == later
        orch("delete", "job", "--yes")
    finally:
        run.close()
