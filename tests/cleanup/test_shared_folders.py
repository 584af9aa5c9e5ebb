"""Tests the uploads and prepared data that runs share, when `gc` runs beside a launch and when files are damaged."""

import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.cleanup.delete import delete_run
from orchestrator.cleanup.garbage import find_garbage, remove_garbage
from orchestrator.data.prepared import repair
from orchestrator.launch.create import create_run, upload
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.launch.resume import resume_run
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import size
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.journal import load_state
from orchestrator.runs.records.layout import GC_LEASE
from orchestrator.runs.status import list_statuses
from orchestrator.storage.folder import FolderStore
from orchestrator.supervisor.control import supervise
from orchestrator.system.cache import cache_dir
from orchestrator.system.threads import in_background
from tests.cli.script_run import ScriptRun
from tests.support import orch, orch_json, wait_until


def backdate(folder):
    """Makes everything under `folder` look three days old."""
    for path in Path(folder).rglob("*"):
        os.utime(path, (time.time() - 3 * 86400,) * 2)


@pytest.fixture
def old_upload(tmp_path):
    """Yields a run that is not stored yet, its launch plan, and the prefix of its old, unused upload."""
    run = ScriptRun(tmp_path, tmp_path / "store")
    launch_plan = prepare_launch(load_recipe(run.recipe), LaunchOptions(provider="local"))
    prefix = upload(launch_plan).uploads["workdir"]
    backdate(run.store)
    run.gate.touch()
    yield run, launch_plan, prefix
    run.close()


def test_gc_keeps_an_upload_that_a_launch_has_reused_since_gc_found_it(old_upload):
    run, launch_plan, prefix = old_upload
    garbage = find_garbage(launch_plan.store)
    assert list(garbage.unused) == [prefix]
    upload(launch_plan)  # The run that needs the upload is not stored yet.
    assert not remove_garbage(launch_plan.store, garbage).unused
    assert launch_plan.store.list(prefix)
    backdate(run.store)
    assert f"0 machines and {size(garbage.unused[prefix])}." in orch("gc", "--store", run.store).stdout
    assert not launch_plan.store.list(prefix)


@pytest.mark.slow
def test_a_launch_waits_for_a_gc_that_is_deleting_its_upload_and_sends_it_again(old_upload):
    run, launch_plan, prefix = old_upload
    deleting, go_on = threading.Event(), threading.Event()

    class PausingStore(FolderStore):
        def delete(self, keys):
            keys = list(keys)
            if any(key.startswith(prefix) for key in keys):
                deleting.set()
                go_on.wait(200)
            super().delete(keys)

    gc_thread = threading.Thread(
        target=remove_garbage, args=(PausingStore(run.store), find_garbage(launch_plan.store)), daemon=True
    )
    gc_thread.start()
    assert deleting.wait(200)

    class CountingStore(FolderStore):
        gc_lease_listings = 0

        def list(self, prefix, after=""):
            self.gc_lease_listings += prefix.startswith(GC_LEASE)
            return super().list(prefix, after)

    counting_store = CountingStore(run.store)
    launch = in_background(create_run, replace(launch_plan, store=counting_store))
    wait_until(lambda: counting_store.gc_lease_listings > 1 or launch.done(), "the launch to wait for the collector")
    assert not launch.done()
    go_on.set()
    gc_thread.join()
    launch.result(timeout=200)
    assert launch_plan.store.list(prefix)
    assert supervise(launch_plan.store, "job").state == "succeeded"


def flip_bit(path):
    """Flips one bit near the end of a file."""
    data = path.read_bytes()
    path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])


@pytest.fixture
def stored_run(tiny_recipe):
    """Stores a run without starting it, and returns its launch plan and the folder of its prepared data."""
    launch_plan = prepare_launch(load_recipe(tiny_recipe), LaunchOptions(provider="local"))
    create_run(launch_plan)
    return launch_plan, Path(launch_plan.store.url, "_data", launch_plan.spec.data.fingerprint)


@pytest.mark.slow
def test_resume_repairs_prepared_data_before_it_starts_a_worker(stored_run):
    _, folder = stored_run
    flip_bit(folder / "train-00000.zst")
    status = orch_json("resume", "tiny", "--store", folder.parents[1])
    assert [attempt["ended"] for attempt in status["attempts"]] == ["succeeded"]
    assert "Repaired train-00000.zst" in status["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("read_all_bytes", [0, 10**9])
def test_each_file_is_repaired_from_the_cache_or_made_again_or_else_named(stored_run, monkeypatch, read_all_bytes):
    monkeypatch.setattr(repair, "_READ_ALL_BYTES", read_all_bytes)
    launch_plan, folder = stored_run
    backdate(folder)
    originals = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "info.json"}
    for path, content in originals.items():
        for damage in (Path.unlink, lambda path: path.write_bytes(b""), flip_bit):
            damage(path)
            assert "Repaired" in resume_run(launch_plan.store, "tiny")[0].text
            assert path.read_bytes() == content

    for copy in (folder, cache_dir("data") / folder.name):
        flip_bit(copy / "train-00000.zst")
    resume_run(launch_plan.store, "tiny")
    assert {path: path.read_bytes() for path in originals} == originals

    Path(launch_plan.spec.recipe.data.path).unlink()
    flip_bit(folder / "train-00000.zst")
    (cache_dir("data") / folder.name / "index.json").unlink()
    assert "Repaired" in resume_run(launch_plan.store, "tiny")[0].text

    flip_bit(folder / "train-00000.zst")
    shutil.rmtree(cache_dir("data") / folder.name)
    with pytest.raises(OrchError, match=r"train-00000\.zst is missing or damaged.*Nothing was rented"):
        resume_run(launch_plan.store, "tiny")
    assert not load_state(launch_plan.store, "tiny").attempts


def test_another_tools_folder_with_a_run_json_is_no_run(tmp_path):
    store = FolderStore(tmp_path)
    store.put("thesis/run.json", b'{"status": "COMPLETED"}')
    assert list_statuses(store) == []
    with pytest.raises(OrchError, match="no run named thesis"):
        delete_run(store, "thesis")
    assert store.list("thesis/")
