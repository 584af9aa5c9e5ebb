"""Every kind of record, damaged in every way, under a live worker whose supervisor is dead."""

import shutil
from pathlib import Path

import pytest

from orchestrator.cleanup.delete import check_deletable, delete_run
from orchestrator.cleanup.garbage import find_garbage
from orchestrator.launch.resume import resume_run
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.state import Event
from orchestrator.runs.status import list_statuses, read_status
from orchestrator.runs.streams.logs import read_logs
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store
from orchestrator.supervisor import orphans
from orchestrator.supervisor.control import cancel, supervise, transfer_machine
from tests.cli.script_run import ScriptRun
from tests.policy.cases import SPOT, attempt
from tests.runs.test_journal import write_run
from tests.supervisor.test_processes import ended, endings, worker_of
from tests.support import orch, orch_json, wait_until

pytestmark = pytest.mark.slow
RECORDS = {
    "spec": ["job/run.json"],
    "heartbeat": ["job/attempts/*/heartbeat.json"],
    "first event": ["job/events/00000001-*", "_summaries/job.json"],
    "launch event": ["job/events/00000002-*", "_summaries/job.json"],
    "machine's events": ["job/events/0000000[23]-*", "_summaries/job.json"],
    "every event": ["job/events/*", "_summaries/job.json"],
    "summary": ["_summaries/job.json"],
    "lease": ["job/leases/*"],
    "control": ["job/attempts/*/orders.json"],
    "attempt": ["job/attempts/*/spec.json"],
    "claim": ["job/checkpoints/*/claim.json"],
    "log": ["job/attempts/*/logs/*"],
    "cancel": ["job/cancel.json"],
    "index": ["_index.json"],
}
DAMAGE_KINDS = ["missing", "empty", "cut short", "junk"]
# CI gives each record only one kind of damage. Another test below damages all the records together.
CASES = [
    pytest.param(record, how, marks=[] if how == DAMAGE_KINDS[number % len(DAMAGE_KINDS)] else pytest.mark.long)
    for number, record in enumerate(RECORDS)
    for how in DAMAGE_KINDS
]


def damage(root, patterns, how):
    paths = [path for pattern in patterns for path in Path(root).glob(pattern)]
    assert len(paths) >= len(set(patterns))
    for path in paths:
        if how == "junk":
            for folder in (parent for parent in path.parents if parent.is_relative_to(root)):
                (folder / "@eaDir").mkdir(exist_ok=True)
                for name in (".DS_Store", f"._{path.name}", f"{path.stem} copy{path.suffix}", "@eaDir/index"):
                    (folder / name).write_bytes(b"\0\0\0\1Bud1")
        elif how == "missing":
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 if how == "cut short" else 0])


def launch_and_kill_supervisor(run):
    """Returns the run's worker, which is suspended so that it cannot write over the damage."""
    launching = run.start(*run.launch)
    worker = worker_of(run.wait_at_gate())
    wait_until(lambda: list(Path(run.store).glob("job/attempts/*/logs/*.zst")), "the log")
    launching.kill()
    launching.wait()
    worker.suspend()
    Path(run.store, "job/cancel.json").write_text('{"format": 1, "save": false}')
    Path(run.store, "_index.json").write_text('{"format": 1, "runs": {}}')
    return worker


def read_all(store):
    """Reads the logs and metrics, deleting each damaged chunk as the error's message advises."""
    for _ in range(100):
        try:
            return list(read_logs(store, "job")), read_metrics(store, "job")
        except DamagedRecord as error:
            assert "Delete it to read the rest" in str(error)
            Path(str(error).partition(" is damaged")[0]).unlink()
    raise AssertionError("The remedy does not work.")


@pytest.mark.parametrize(("record", "how"), CASES)
def test_a_damaged_run_is_listed_cancelled_resumed_from_its_checkpoint_and_deleted(run, record, how, monkeypatch):
    monkeypatch.setattr("orchestrator.runs.lease.TTL_S", 1)  # A claim that cannot be read is held for this long.
    worker, store = launch_and_kill_supervisor(run), open_store(run.store)
    damage(run.store, RECORDS[record], how)
    assert [(row["run"], "error" in row) for row in list_statuses(store)] == [("job", False)]
    assert not find_garbage(store).machines
    read_all(store)

    assert cancel(store, "job", save=False).state == "cancelled"
    assert ended(worker)
    run.gate.touch()
    resume_run(store, "job")
    supervise(store, "job")
    assert endings(read_status(store, "job").to_json()) == [(0, "cancelled"), (2, "succeeded")]
    check_deletable(store, "job")
    delete_run(store, "job")
    assert not store.list("job/")


@pytest.mark.parametrize("how", [pytest.param("cut short", marks=pytest.mark.long), "empty"])
def test_with_nothing_left_to_read_cancel_finds_the_machine_by_its_listing(run, tmp_path, how):
    (tmp_path / "other").mkdir()
    other = ScriptRun(tmp_path / "other", run.store)
    try:
        worker = launch_and_kill_supervisor(run)
        neighbour = other.start(*other.launch, "--name", "neighbour")
        wait_until(lambda: list(Path(run.store).glob("neighbour/attempts/*/heartbeat.json")), "the neighbour")
        shutil.rmtree(Path(run.store, "job/leases"))
        patterns = {
            pattern for record, record_patterns in RECORDS.items() for pattern in record_patterns if record != "lease"
        }
        damage(run.store, [*patterns, "job/run.spare.json"], how)
        damage(run.store, RECORDS["attempt"], "missing")  # Otherwise the attempt's folder would name the machine.

        assert "`orch cancel job` still stops the run" in " ".join(orch("status", "--store", run.store).stderr.split())
        assert "Stop it first" in orch("delete", "job", "--yes", code=2).stderr
        assert orch_json("gc", "--store", run.store)["machines"] == []
        assert "was in no run's records, and is now gone" in orch("cancel", "job").stderr
        assert ended(worker)
        assert "Put a good copy back" in " ".join(orch("resume", "job", code=1).stderr.split())
        orch("delete", "job", "--yes")
        other.gate.touch()
        assert neighbour.wait() == 0
    finally:
        other.close()


def test_cancel_finds_a_machine_whose_last_events_and_own_record_are_lost_together(run):
    worker = launch_and_kill_supervisor(run)
    Path(run.store, "job/cancel.json").unlink()
    for event in sorted(Path(run.store).glob("job/events/*"))[1:]:
        event.unlink()
    damage(run.store, [*RECORDS["summary"], *RECORDS["attempt"]], "empty")
    assert "whose records are lost" in " ".join(orch("cancel", "job").stderr.split())
    assert ended(worker)


def test_resume_takes_over_a_worker_whose_events_are_all_lost(run):
    worker = launch_and_kill_supervisor(run)
    Path(run.store, "job/cancel.json").unlink()
    damage(run.store, RECORDS["every event"], "missing")
    worker.resume()
    run.gate.touch()
    status = orch_json("resume", "job")
    assert endings(status) == [(0, "succeeded")]
    assert "cannot be read" in status["damage"][0]


def test_a_machine_that_is_transferred_during_the_search_for_orphans_is_no_orphan(tmp_path, monkeypatch):
    store, kept = open_store(str(tmp_path)), attempt(1, SPOT, "succeeded", gone=False)
    write_run(store, "giver", [kept, Event(verdict="succeeded", state="succeeded")])

    def list_names_then_transfer(_):
        write_run(store, "taker")
        assert transfer_machine(store, "giver", "taker")
        return ["giver"]

    def listing(*_):
        monkeypatch.setattr(orphans, "run_names", list_names_then_transfer)
        return [(None, kept.machine)]

    monkeypatch.setattr(orphans, "listed_machines", listing)
    assert orphans.find_orphans(store, pytest.fail)[0] == []
