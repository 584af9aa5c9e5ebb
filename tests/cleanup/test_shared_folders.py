"""Uploads and prepared data, which runs share: `gc` beside a launch, and damage."""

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
from tests.cli.script import ScriptRun
from tests.support import orch, orch_json, wait_until


def age(folder):
    for path in Path(folder).rglob("*"):
        os.utime(path, (time.time() - 3 * 86400,) * 2)


@pytest.fixture
def old_upload(tmp_path):
    run = ScriptRun(tmp_path, tmp_path / "store")
    launch_plan = prepare_launch(load_recipe(run.recipe), LaunchOptions(provider="local"))
    prefix = upload(launch_plan).uploads["workdir"]
    age(run.store)
    run.gate.touch()
    yield run, launch_plan, prefix
    run.close()


def test_gc_spares_an_upload_that_a_launch_has_reused_since_it_was_found(old_upload):
    run, launch_plan, prefix = old_upload
    garbage = find_garbage(launch_plan.store)
    assert list(garbage.unused) == [prefix]
    upload(launch_plan)  # Its run is not stored yet.
    assert not remove_garbage(launch_plan.store, garbage).unused
    assert launch_plan.store.list(prefix)
    age(run.store)
    assert f"0 machines and {size(garbage.unused[prefix])}." in orch("gc", "--store", run.store).stdout
    assert not launch_plan.store.list(prefix)


@pytest.mark.slow
def test_a_launch_waits_for_a_gc_that_is_deleting_its_upload_and_sends_it_again(old_upload):
    run, launch_plan, prefix = old_upload
    deleting, go_on = threading.Event(), threading.Event()

    class Slow(FolderStore):
        def delete(self, keys):
            keys = list(keys)
            if any(key.startswith(prefix) for key in keys):
                deleting.set()
                go_on.wait(200)
            super().delete(keys)

    collector = threading.Thread(
        target=remove_garbage, args=(Slow(run.store), find_garbage(launch_plan.store)), daemon=True
    )
    collector.start()
    assert deleting.wait(200)

    class Watched(FolderStore):
        looks_for_a_collector = 0

        def list(self, prefix, after=""):
            self.looks_for_a_collector += prefix.startswith(GC_LEASE)
            return super().list(prefix, after)

    watched = Watched(run.store)
    launch = in_background(create_run, replace(launch_plan, store=watched))
    wait_until(lambda: watched.looks_for_a_collector > 1 or launch.done(), "the launch to wait for the collector")
    assert not launch.done()
    go_on.set()
    collector.join()
    launch.result(timeout=200)
    assert launch_plan.store.list(prefix)
    assert supervise(launch_plan.store, "job").state == "succeeded"


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])


@pytest.fixture
def stored(tiny_recipe):
    launch_plan = prepare_launch(load_recipe(tiny_recipe), LaunchOptions(provider="local"))
    create_run(launch_plan)
    return launch_plan, Path(launch_plan.store.url, "_data", launch_plan.spec.data.fingerprint)


@pytest.mark.slow
def test_resume_repairs_prepared_data_before_it_starts_a_worker(stored):
    _, folder = stored
    flip(folder / "train-00000.zst")
    status = orch_json("resume", "tiny", "--store", folder.parents[1])
    assert [each["ended"] for each in status["attempts"]] == ["succeeded"]
    assert "Repaired train-00000.zst" in status["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("read_all_bytes", [0, 10**9])
def test_each_file_is_repaired_from_the_cache_or_made_again_or_else_named(stored, monkeypatch, read_all_bytes):
    monkeypatch.setattr(repair, "_READ_ALL_BYTES", read_all_bytes)
    launch_plan, folder = stored
    age(folder)
    whole = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "info.json"}
    for path, content in whole.items():
        for damage in (Path.unlink, lambda path: path.write_bytes(b""), flip):
            damage(path)
            assert "Repaired" in resume_run(launch_plan.store, "tiny")[0].text
            assert path.read_bytes() == content

    for copy in (folder, cache_dir("data") / folder.name):
        flip(copy / "train-00000.zst")
    resume_run(launch_plan.store, "tiny")
    assert {path: path.read_bytes() for path in whole} == whole

    Path(launch_plan.spec.recipe.data.path).unlink()
    flip(folder / "train-00000.zst")
    (cache_dir("data") / folder.name / "index.json").unlink()
    assert "Repaired" in resume_run(launch_plan.store, "tiny")[0].text

    flip(folder / "train-00000.zst")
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
