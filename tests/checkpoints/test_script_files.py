"""Tests checkpoints of a script's own files, and how damaged checkpoints are handled."""

import pytest

from orchestrator.checkpoints.integrity import verify
from orchestrator.checkpoints.manifest import MANIFEST, CheckpointLocation, Damaged, File, commit, read_manifest
from orchestrator.checkpoints.recovery import NoUsableCheckpoint
from orchestrator.checkpoints.retention import Retention
from orchestrator.checkpoints.script_files import commit_folder, restore_folder
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.storage.base import StoreUnavailable
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import (
    DAMAGE,
    FIRST,
    RUN,
    SECOND,
    attempts_and_steps,
    content,
    files_in,
    flip_bit,
    largest_file_key,
    save,
)


@pytest.fixture
def folder_store(tmp_path):
    return FolderStore(tmp_path / "store")


def test_saved_files_are_restored(store, tmp_path):
    assert restore_folder(store, RUN, tmp_path / "into", FIRST) is None
    manifest = save(store, FIRST, 7)
    assert restore_folder(store, RUN, tmp_path / "into", SECOND) == manifest
    assert files_in(tmp_path / "into") == content(7)
    assert verify(store, manifest) is None


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_caught_and_the_previous_checkpoint_used(folder_store, tmp_path, damage):
    save(folder_store, FIRST, 1)
    manifest = save(folder_store, FIRST, 2)
    damage(folder_store, largest_file_key(manifest))
    assert "weights.bin" in verify(folder_store, manifest)
    warnings = []
    assert restore_folder(folder_store, RUN, tmp_path / "into", SECOND, warnings.append).step == 1
    assert files_in(tmp_path / "into") == content(1)
    assert "Falling back to step 1, since the checkpoint of step 2 is damaged" in warnings[0]


def test_no_change_to_a_manifest_goes_unnoticed(folder_store, tmp_path):
    manifest = save(folder_store, FIRST, 1)
    path, location = tmp_path / "store" / manifest.key(MANIFEST), CheckpointLocation.of(manifest.key(MANIFEST))
    good = path.read_bytes()
    for offset in range(len(good)):
        for bad in (good[:offset], good[:offset] + bytes([good[offset] ^ 2]) + good[offset + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(Damaged):
                read_manifest(folder_store, location)


def test_a_restore_fails_instead_of_starting_over_when_no_checkpoint_is_usable(folder_store, tmp_path):
    flip_bit(folder_store, largest_file_key(save(folder_store, FIRST, 1)))
    flip_bit(folder_store, save(folder_store, FIRST, 2).key(MANIFEST))
    with pytest.raises(NoUsableCheckpoint, match=r"step 2 is damaged.*step 1 is damaged.*new name"):
        restore_folder(folder_store, RUN, tmp_path / "into", SECOND)
    assert files_in(tmp_path / "into") == {}


def test_a_restore_fails_when_the_checkpoints_that_a_heartbeat_reported_are_gone(folder_store, tmp_path):
    heartbeat = Heartbeat(count=1, at=0, started_at=0, checkpoint_step=40)
    codec.write(folder_store, RunKeys(RUN).attempt(FIRST).heartbeat, heartbeat)
    with pytest.raises(NoUsableCheckpoint, match="step 40"):
        restore_folder(folder_store, RUN, tmp_path / "into", SECOND)


@pytest.mark.parametrize("operation", ["list", "open"])
def test_an_outage_is_neither_damage_nor_an_empty_store(folder_store, tmp_path, monkeypatch, operation):
    def unavailable(*arguments):
        raise StoreUnavailable("Down.")

    save(folder_store, FIRST, 1)
    monkeypatch.setattr(folder_store, operation, unavailable)
    with pytest.raises(StoreUnavailable):
        restore_folder(folder_store, RUN, tmp_path / "into", SECOND)


def test_a_newer_format_is_refused_by_name_and_never_deleted(folder_store, tmp_path):
    commit(folder_store, save(folder_store, FIRST, 1).model_copy(update={"format": 2}))
    with pytest.raises(codec.NewerFormat, match="format 2"):
        restore_folder(folder_store, RUN, tmp_path / "into", SECOND)
    warnings = []
    save(folder_store, SECOND, 2, keep=1, on_warning=warnings.append)
    assert "format 2" in warnings[0]
    assert len(folder_store.folders(f"{RUN}/checkpoints/{FIRST}/")) == 1


def test_a_manifest_cannot_name_a_file_outside_its_folder(folder_store, tmp_path):
    outside = File.of("x", b"").model_copy(update={"name": "files/../../outside"})
    commit(folder_store, save(folder_store, FIRST, 1).model_copy(update={"files": (outside,)}))
    with pytest.raises(NoUsableCheckpoint):
        restore_folder(folder_store, RUN, tmp_path / "into")


def test_a_file_that_changes_under_the_upload_is_not_committed(folder_store, tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    with pytest.raises(OrchError, match="holds no files"):
        commit_folder(folder_store, RUN, FIRST, 1, tmp_path / "own", Retention(folder_store, RUN, FIRST, keep=2))
    (tmp_path / "own" / "weights").write_bytes(b"1")
    monkeypatch.setattr(folder_store, "put_file", lambda key, path: path.write_bytes(b"12"))
    with pytest.raises(OrchError, match="changed while"):
        commit_folder(folder_store, RUN, FIRST, 1, tmp_path / "own", Retention(folder_store, RUN, FIRST, keep=2))
    assert attempts_and_steps(folder_store) == []
