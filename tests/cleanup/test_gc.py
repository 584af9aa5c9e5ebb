"""Tests that `orch gc` removes only this store's unneeded machines and files, even if the store moves or fails."""

import hashlib
import shutil
from pathlib import Path

import psutil
import pytest

from orchestrator.runs.journal import load_state
from orchestrator.runs.records.messages import find_heartbeat
from orchestrator.storage.open import open_store
from orchestrator.supervisor.control import request_cancel
from orchestrator.system.cache import cache_dir
from tests import s3
from tests.cleanup.helpers import old_store, run_and_answer, small_disk
from tests.cli.script_run import ScriptRun
from tests.storage.buckets import key_without, version_keys, versioned_store
from tests.support import orch, orch_json, wait_until

pytestmark = pytest.mark.slow


def store_only_env(server):
    """Returns the server's settings as ORCH_STORE_* variables.

    With keys in the AWS_* variables, `orch gc` would search that account for machines.
    """
    names = {"ENDPOINT": "ENDPOINT_URL", "ACCESS_KEY_ID": "ACCESS_KEY_ID", "SECRET_ACCESS_KEY": "SECRET_ACCESS_KEY"}
    return {f"ORCH_STORE_{orch_name}": server[f"AWS_{aws_name}"] for orch_name, aws_name in names.items()}


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    return s3.new_store(store_only_env(s3_server), monkeypatch)


@pytest.fixture
def start(tmp_path):
    """Yields a function that starts a run and returns it, its supervisor and its machine's folder, once it waits."""
    runs = []

    def start(store, *options):
        runs.append(run := ScriptRun(tmp_path, store))
        supervisor = run.start(*run.launch, *options)
        return run, supervisor, Path(run.wait_at_gate().machines[0].handle["folder"])

    yield start
    for run in runs:
        run.close()


def abandon(supervisor, machine):
    """Kills a run's supervisor and worker, which leaves its machine behind."""
    supervisor.kill()
    supervisor.wait()
    worker = psutil.Process(int((machine / "pid").read_text().split()[0]))
    for process in (worker, *worker.children(recursive=True)):
        process.kill()


def make_orphan(name):
    """Creates and returns the folder of a local machine that no live run uses."""
    (folder := cache_dir("machines") / name).mkdir()
    return folder


def prefix_of_0_1_0(url):
    """Returns the prefix that version 0.1.0 gave to the names of a store's machines."""
    return f"orch-{hashlib.sha256(str(url).encode()).hexdigest()[:6]}-"


def test_a_bucket_of_the_same_name_at_another_service_keeps_its_machines(s3_url, start, tmp_path):
    _, _, machine = start(s3_url)
    old = make_orphan(prefix_of_0_1_0(s3_url) + "0a0a0a")
    with s3.serving(s3.best_kind(), tmp_path / "other") as other:
        report = orch_json("gc", "--yes", "--store", s3_url, env=store_only_env(other))
    assert machine.exists() and old.exists()
    assert (report["machines"], report["unclaimed"]) == ([], [old.name])
    assert "not among the unclaimed" in orch("gc", "--machine", machine.name, "--store", s3_url, code=2).stderr
    assert orch_json("gc", "--machine", old.name, "--store", s3_url)["machines"] == [old.name]
    assert machine.exists() and not old.exists()


def test_a_link_and_a_move_keep_the_identity_of_a_store_and_a_copy_does_not(start, tmp_path):
    run, supervisor, machine = start(tmp_path / "store")
    run.gate.touch()
    assert supervisor.wait() == 0
    shutil.copytree(run.store, tmp_path / "copy")
    orphan = make_orphan(machine.name[:-6] + "0a0a0a")
    assert orch_json("gc", "--store", tmp_path / "copy")["machines"] == []
    (tmp_path / "store").rename(tmp_path / "moved")
    (tmp_path / "link").symlink_to(tmp_path / "moved")
    assert orch_json("gc", "--store", tmp_path / "link")["machines"] == [orphan.name]
    assert not orphan.exists()


def test_the_machines_of_0_1_0_are_found_and_a_terminal_is_asked_first(tmp_path):
    store = old_store(tmp_path / "store")
    # The journal records this machine as gone.
    recorded = make_orphan(load_state(open_store(str(store)), "half").machines[0].name)
    unrecorded = make_orphan(prefix_of_0_1_0(store) + "0a0a0a")
    code, stderr = run_and_answer("gc", "--store", store, answer="n")
    assert (code, unrecorded.exists()) == (1, True) and "Remove 2 machines" in stderr
    assert run_and_answer("gc", "--store", store, answer="y")[0] == 0
    assert not recorded.exists() and not unrecorded.exists()


def test_a_machine_that_was_asked_to_stay_after_a_failure_stays(start, tmp_path):
    run, supervisor, machine = start(tmp_path / "store", "--keep-failed", "5", "--set", "env.FAIL=1")
    supervisor.kill()
    run.gate.touch()
    store = open_store(run.store)
    attempt = load_state(store, "job").attempts[0].id
    wait_until(lambda: find_heartbeat(store, "job", attempt).stays_until, "the failure")
    try:
        assert "asked to keep its machine" in orch("gc", "--yes", "--store", run.store).stderr
        assert machine.exists()
    finally:
        orch("cancel", "job", "--store", run.store)
    assert not machine.exists()


def test_a_machine_that_a_cancel_kept_stays_until_the_next_cancel(start, tmp_path):
    run, supervisor, machine = start(tmp_path / "store")
    request_cancel(open_store(run.store), "job", keep_machine=True)
    supervisor.wait()
    assert orch_json("gc", "--yes", "--store", run.store)["machines"] == []
    assert machine.exists()
    orch("cancel", "job", "--store", run.store)
    assert not machine.exists()


@pytest.mark.skipif(not shutil.which("minio"), reason="Only MinIO enforces a key's policy, and it is not on PATH.")
@pytest.mark.parametrize(("denied_action", "code"), [("s3:ListBucketMultipartUploads", 0), ("s3:PutObject", 1)])
def test_machines_are_released_even_if_the_bucket_denies_a_request(s3_url, start, denied_action, code, monkeypatch):
    monkeypatch.setenv("HOLD_RESUMED", "1")
    # The preemption leaves a dead first attempt, which `gc` searches for uncommitted data.
    run, supervisor, machine = start(s3_url, "--preempt-at", "1")
    store = open_store(s3_url)
    wait_until(
        lambda: [attempt.heartbeat for attempt in load_state(store, "job").attempts[1:] if attempt.heartbeat],
        "the second attempt",
    )
    machine = Path(load_state(store, "job").machines[-1].handle["folder"])
    abandon(supervisor, machine)
    orphan = make_orphan(machine.name[:-6] + "0a0a0a")
    stderr = orch("gc", "--store", run.store, env=key_without(denied_action), code=code).stderr
    assert not machine.exists() and not orphan.exists()
    assert ("cannot record" if code else denied_action) in stderr


def test_on_a_full_disk_machines_are_released_and_their_run_can_be_deleted(start, tmp_path):
    with small_disk(tmp_path / "disk") as fill:
        run, supervisor, machine = start(tmp_path / "disk" / "store")
        abandon(supervisor, machine)
        fill()
        for command in (("gc",), ("cancel", "job")):
            assert "machines are gone" in orch(*command, "--store", run.store, code=1).stderr
            assert not machine.exists()
        orch("delete", "job", "--yes", "--store", run.store)
        assert not Path(run.store, "job").exists()


def test_gc_and_delete_free_the_versions_that_0_1_0_left_and_nobody_elses(s3_url, tmp_path):
    store, files = versioned_store(), old_store(tmp_path / "old")

    def put_version(key, body=b"old", deleted=False):
        store.client.put_object(Bucket=store.bucket, Key=store.prefix + key, Body=body)
        if deleted:
            store.client.delete_object(Bucket=store.bucket, Key=store.prefix + key)

    for key in ("gone/run.json", "gone/leases/000001-abcdef.json", "gone/checkpoints/1/rank0-00000.bin"):
        put_version(key, deleted=True)
    for key in ("half/checkpoints/1/rank0-00000.bin", "whole/checkpoints/1/rank0-00000.bin", "theirs/run.json"):
        put_version(key, deleted=True)
    put_version("_summaries/whole.json")
    for path in (path for name in ("half", "whole", "_summaries") for path in (files / name).rglob("*.json")):
        put_version(str(path.relative_to(files)), path.read_bytes())

    orch("delete", "half", "--yes", "--store", store.url)
    assert not [key for key in version_keys(store) if "half" in key]
    # Five old versions are left: three of `gone`, and the checkpoint and the summary of `whole`.
    assert sum(entry["bytes"] for entry in orch_json("gc", "--store", store.url)["leftovers"]) == 5 * len(b"old")
    assert version_keys(store) == sorted([*(entry.key for entry in store.list("")), *["theirs/run.json"] * 2])
