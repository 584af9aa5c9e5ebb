"""Tests that `report`, `init` and `export` write whole files or none, on a full disk and after a kill."""

import os
import subprocess
from contextlib import suppress

import pytest

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.report.page import write_report
from orchestrator.results.export import export_run
from orchestrator.results.staging import staging_folder
from orchestrator.scaffold.shipped import copy_shipped
from orchestrator.storage.open import open_store
from tests.report.synthetic_runs import write_run
from tests.support import orch


@pytest.fixture
def disk(tmp_path):
    """Yields the folder of a real disk of 400 KiB."""
    (folder := tmp_path / "disk").mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", folder], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("A tmpfs cannot be mounted here.")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def leave_8_kib(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        for _ in range(200):
            file.write(bytes(4096))
    os.truncate(disk / "filler", (disk / "filler").stat().st_size - 8192)


def test_a_report_that_does_not_fit_leaves_the_earlier_one(disk, tmp_path):
    store = open_store(str(tmp_path / "store"))
    write_run(store)
    (disk / "run.html").write_text(earlier := '<meta name="generator" content="orch">')
    leave_8_kib(disk)
    for name in ("run.html", "new.html"):
        with pytest.raises(InputError, match=f"{name}: No space left"):
            write_report(store, "run", disk / name)
    assert (sorted(os.listdir(disk)), (disk / "run.html").read_text()) == (["filler", "run.html"], earlier)


def test_a_recipe_that_does_not_fit_leaves_nothing_in_the_way_of_the_next_try(disk):
    leave_8_kib(disk)
    with pytest.raises(InputError, match="No space left"):
        copy_shipped("quickstart", disk / "recipe.yaml")
    assert os.listdir(disk) == ["filler"]


@pytest.fixture(scope="module")
def finished_store(tmp_path_factory):
    """Returns a store whose run `job` has finished with an output of 100,000 bytes."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "job.yaml").write_text("command: head -c 100000 /dev/urandom > $ORCH_OUTPUT_DIR/weights")
    orch("launch", folder / "job.yaml", "--provider", "local", "--store", folder / "store")
    return open_store(str(folder / "store"))


@pytest.mark.slow
def test_an_export_that_does_not_fit_names_the_destination_disk_and_not_the_store(disk, finished_store):
    leave_8_kib(disk)
    with pytest.raises(OrchError, match=f"disk of {disk / 'out'} is too full") as caught:
        export_run(finished_store, "job", disk / "out")
    assert finished_store.url not in str(caught.value) and os.listdir(disk) == ["filler"]


@pytest.mark.slow
def test_an_export_removes_what_a_killed_one_left_but_yields_to_a_running_one(tmp_path, finished_store):
    (tmp_path / "out/.orch-export-killed/files").mkdir(parents=True)
    (tmp_path / "out/.orch-export-killed/files/weights").write_text("half")
    assert export_run(finished_store, "job", tmp_path / "out").bytes == 100_000
    assert os.listdir(tmp_path / "out") == ["weights"]
    with staging_folder(tmp_path / "busy") as staging:
        staging.mkdir()
        with pytest.raises(InputError, match="Another export"):
            export_run(finished_store, "job", tmp_path / "busy")
