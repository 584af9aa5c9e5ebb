"""Tests how the uploader commits staged saves when the store fails, or when a save is invalid."""

import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import StoreDenied
from orchestrator.storage.folder import FolderStore
from trainers.runtime import uploader
from trainers.runtime.uploader import StagedSave, Uploader


class DenyingStore(FolderStore):
    denied = False

    def put_file(self, key, path):
        if self.denied:
            raise StoreDenied("No.")
        super().put_file(key, path)


@pytest.fixture
def uploading(tmp_path, monkeypatch):
    """Returns a store that can deny writes, an uploader to that store, and a function that stages a save."""
    monkeypatch.setattr(uploader, "_RETRY_S", 0.01)
    recipe = Recipe(name="run", command="true", checkpoint={"keep": 9, "keep_every_steps": 2})
    store = DenyingStore(tmp_path / "store")
    saves = Uploader(store, RunSpec(recipe=recipe, created_at=0, orch_version=""), "000001-aa", lambda text: None)

    def add(step, files=("state",)):
        (folder := tmp_path / f"staged-{step}").mkdir()
        for name in files:
            (folder / name).write_text(str(step))
        saves.add(StagedSave(step, folder, lambda *_: None))

    return store, saves, add


def test_after_an_outage_the_newest_save_and_the_milestones_are_committed(uploading, tmp_path):
    store, saves, add = uploading
    store.denied = True
    for step in range(1, 6):
        add(step)
    with pytest.raises(StoreDenied):
        saves.finish(retry_timeout_s=0.2)
    assert saves.unsaved_s > 0
    store.denied = False
    saves.finish(retry_timeout_s=600)
    assert [manifest.step for manifest in list_checkpoints(store, "run")] == [2, 4, 5]
    assert (saves.unsaved_s, list(tmp_path.glob("staged-*"))) == (0, [])


def test_a_save_that_no_retry_can_help_fails_at_once_and_does_not_block_the_next(uploading):
    store, saves, add = uploading
    add(1, files=())
    with pytest.raises(OrchError, match="holds no files"):
        saves.finish(retry_timeout_s=600)
    add(3)
    saves.finish(retry_timeout_s=600)
    assert [manifest.step for manifest in list_checkpoints(store, "run")] == [3]
