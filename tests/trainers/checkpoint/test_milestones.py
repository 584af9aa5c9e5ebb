"""Tests that a save's store requests do not grow with the milestones, and that retention still keeps the same files."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.checkpoints.manifest import CheckpointLocation
from orchestrator.checkpoints.retention import Retention
from orchestrator.checkpoints.script_files import restore_folder
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import FIRST, RUN, SECOND, attempts_and_steps, largest_file_key, lose, save
from tests.trainers.checkpoint.states import state_of
from trainers.checkpoint.engine import Checkpointer
from trainers.runtime.uploader import StagedSave, Uploader


class CountingStore(FolderStore):
    cost = 0  # This counts the listings, their entries and the reads.

    def list(self, prefix, after=""):
        entries = super().list(prefix, after)
        self.cost += 1 + len(entries)
        return entries

    def open(self, key):
        self.cost += 1
        return super().open(key)


def engine_saver(store, folder, every):
    """Returns a function that commits a step through the checkpoint engine."""
    engine, state = Checkpointer(store, RUN, FIRST, keep=2, keep_every_steps=every), state_of(1)
    return lambda step: engine.save_durably(step, state, 0)


def uploader_saver(store, folder, every):
    """Returns a function that commits a step through the uploader of script checkpoints."""
    recipe = Recipe(name=RUN, command="true", checkpoint={"keep": 2, "keep_every_steps": every})
    uploader = Uploader(store, RunSpec(recipe=recipe, created_at=0, orch_version=""), FIRST, pytest.fail)

    def commit(step):
        (staged := folder / f"staged-{step}").mkdir()
        (staged / "state").write_text(str(step))
        uploader.add(StagedSave(step, staged, lambda *_: None))
        uploader.finish(0)

    return commit


@pytest.mark.slow
@pytest.mark.parametrize("saver", [engine_saver, uploader_saver])
def test_a_save_costs_no_more_after_many_milestones(tmp_path, saver):
    store = CountingStore(tmp_path / "store")
    commit, cost = saver(store, tmp_path, 2), []
    for step in range(1, 121):
        before = store.cost
        commit(step)
        cost.append(store.cost - before)
    assert sum(cost[60:]) / 60 < 1.3 * sum(cost[10:30]) / 20
    assert attempts_and_steps(store) == [(1, step) for step in [*range(2, 119, 2), 119, 120]]

    restore_folder(store, RUN, tmp_path / "into", SECOND)
    for step in range(121, 126):
        commit(step)
    assert attempts_and_steps(store)[-7:] == [
        (1, step) for step in range(119, 126)
    ]  # A superseded attempt deletes nothing.


@pytest.mark.slow
@settings(max_examples=8, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["good", "damaged", "abandoned"])), max_size=8))
def test_retention_from_a_cached_listing_keeps_what_a_fresh_listing_keeps(tmp_path_factory, history):
    def remaining(remember):
        store, step = FolderStore(tmp_path_factory.mktemp("store")), 15
        for milestone in range(3, 19, 3):
            save(store, FIRST, milestone, keep=2, keep_every_steps=3)
        retention = Retention(store, RUN, SECOND, 2, 3)
        for stride, fate in [*history, (1, "good")]:
            step += stride
            if fate == "abandoned":
                retention.begin(location := CheckpointLocation.new(RUN, SECOND, step))
                store.put(location.prefix + "data", b"1")
                continue
            manifest = save(store, SECOND, step, keep=2, keep_every_steps=3, retention=retention if remember else None)
            if fate == "damaged":
                lose(store, largest_file_key(manifest))
        return attempts_and_steps(store), len(store.list(""))

    assert remaining(remember=True) == remaining(remember=False)
