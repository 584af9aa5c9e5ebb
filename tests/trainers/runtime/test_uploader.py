import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import StoreDenied
from orchestrator.storage.folder import FolderStore
from trainers.runtime import uploader
from trainers.runtime.uploader import StagedSave, Uploader


class Denying(FolderStore):
    denied = False

    def put_file(self, key, path):
        if self.denied:
            raise StoreDenied("No.")
        super().put_file(key, path)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(uploader, "_RETRY_S", 0.01)
    recipe = Recipe(name="run", command="true", checkpoint={"keep": 9, "keep_every_steps": 2})
    store = Denying(tmp_path / "store")
    saves = Uploader(store, RunSpec(recipe=recipe, created_at=0, orch_version=""), "000001-aa", lambda text: None)

    def add(step, files=("state",)):
        (folder := tmp_path / f"staged-{step}").mkdir()
        for name in files:
            (folder / name).write_text(str(step))
        saves.add(StagedSave(step, folder, lambda *_: None))

    return store, saves, add


def test_after_an_outage_the_newest_save_and_the_milestones_are_committed(rig, tmp_path):
    store, saves, add = rig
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


def test_a_save_that_no_retry_can_help_fails_at_once_and_does_not_block_the_next(rig):
    store, saves, add = rig
    add(1, files=())
    with pytest.raises(OrchError, match="holds no files"):
        saves.finish(retry_timeout_s=600)
    add(3)
    saves.finish(retry_timeout_s=600)
    assert [manifest.step for manifest in list_checkpoints(store, "run")] == [3]
