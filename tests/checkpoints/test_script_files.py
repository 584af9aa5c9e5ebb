"""Checkpoints of a script's own files, and what becomes of damaged ones."""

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
from tests.checkpoints.saves import DAMAGE, FIRST, RUN, SECOND, content, files_in, flip, held, largest, save


@pytest.fixture
def folder(tmp_path):
    return FolderStore(tmp_path / "store")


def test_files_come_back(store, tmp_path):
    assert restore_folder(store, RUN, tmp_path / "into", FIRST) is None
    manifest = save(store, FIRST, 7)
    assert restore_folder(store, RUN, tmp_path / "into", SECOND) == manifest
    assert files_in(tmp_path / "into") == content(7)
    assert verify(store, manifest) is None


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_caught_and_the_previous_checkpoint_used(folder, tmp_path, damage):
    save(folder, FIRST, 1)
    manifest = save(folder, FIRST, 2)
    damage(folder, largest(manifest))
    assert "weights.bin" in verify(folder, manifest)
    warnings = []
    assert restore_folder(folder, RUN, tmp_path / "into", SECOND, warnings.append).step == 1
    assert files_in(tmp_path / "into") == content(1)
    assert "Falling back to step 1, since the checkpoint of step 2 is damaged" in warnings[0]


def test_no_change_to_a_manifest_goes_unnoticed(folder, tmp_path):
    manifest = save(folder, FIRST, 1)
    path, place = tmp_path / "store" / manifest.key(MANIFEST), CheckpointLocation.of(manifest.key(MANIFEST))
    good = path.read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 2]) + good[at + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(Damaged):
                read_manifest(folder, place)


def test_with_none_usable_it_does_not_start_over(folder, tmp_path):
    flip(folder, largest(save(folder, FIRST, 1)))
    flip(folder, save(folder, FIRST, 2).key(MANIFEST))
    with pytest.raises(NoUsableCheckpoint, match=r"step 2 is damaged.*step 1 is damaged.*new name"):
        restore_folder(folder, RUN, tmp_path / "into", SECOND)
    assert files_in(tmp_path / "into") == {}


def test_nor_when_the_checkpoints_are_gone_altogether(folder, tmp_path):
    heartbeat = Heartbeat(count=1, at=0, started_at=0, checkpoint_step=40)
    codec.write(folder, RunKeys(RUN).attempt(FIRST).heartbeat, heartbeat)
    with pytest.raises(NoUsableCheckpoint, match="step 40"):
        restore_folder(folder, RUN, tmp_path / "into", SECOND)


@pytest.mark.parametrize("operation", ["list", "open"])
def test_an_outage_is_neither_damage_nor_an_empty_store(folder, tmp_path, monkeypatch, operation):
    def down(*arguments):
        raise StoreUnavailable("Down.")

    save(folder, FIRST, 1)
    monkeypatch.setattr(folder, operation, down)
    with pytest.raises(StoreUnavailable):
        restore_folder(folder, RUN, tmp_path / "into", SECOND)


def test_a_newer_format_is_refused_by_name_and_never_deleted(folder, tmp_path):
    commit(folder, save(folder, FIRST, 1).model_copy(update={"format": 2}))
    with pytest.raises(codec.NewerFormat, match="format 2"):
        restore_folder(folder, RUN, tmp_path / "into", SECOND)
    warnings = []
    save(folder, SECOND, 2, keep=1, on_warning=warnings.append)
    assert "format 2" in warnings[0]
    assert len(folder.folders(f"{RUN}/checkpoints/{FIRST}/")) == 1


def test_a_manifest_cannot_name_a_file_outside_its_folder(folder, tmp_path):
    outside = File.of("x", b"").model_copy(update={"name": "files/../../outside"})
    commit(folder, save(folder, FIRST, 1).model_copy(update={"files": (outside,)}))
    with pytest.raises(NoUsableCheckpoint):
        restore_folder(folder, RUN, tmp_path / "into")


def test_a_file_that_changes_under_the_upload_is_not_committed(folder, tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    with pytest.raises(OrchError, match="holds no files"):
        commit_folder(folder, RUN, FIRST, 1, tmp_path / "own", Retention(folder, RUN, FIRST, keep=2))
    (tmp_path / "own" / "weights").write_bytes(b"1")
    monkeypatch.setattr(folder, "put_file", lambda key, path: path.write_bytes(b"12"))
    with pytest.raises(OrchError, match="changed while"):
        commit_folder(folder, RUN, FIRST, 1, tmp_path / "own", Retention(folder, RUN, FIRST, keep=2))
    assert held(folder) == []
