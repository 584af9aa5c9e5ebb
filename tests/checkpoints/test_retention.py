"""Tests which checkpoint is the latest, which checkpoints are kept, and what `orch gc` may delete."""

import pytest

from orchestrator.checkpoints.catalog import latest_step, list_checkpoints
from orchestrator.checkpoints.cleanup import find_uncommitted_data, remove_uncommitted_data
from orchestrator.checkpoints.manifest import MANIFEST, CheckpointLocation
from orchestrator.checkpoints.retention import Retention
from orchestrator.checkpoints.script_files import restore_folder
from orchestrator.storage.base import StoreUnavailable
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import (
    FIRST,
    RUN,
    SECOND,
    THIRD,
    attempts_and_steps,
    flip_bit,
    largest_file_key,
    lose,
    save,
)


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "store")


def test_the_latest_is_the_highest_step_of_the_highest_attempt(store):
    assert latest_step(store, RUN) is None
    for attempt, step in [(FIRST, 9), (SECOND, 10), (SECOND, 100_000_000), (SECOND, 99_999_999), (FIRST, 10**9)]:
        save(store, attempt, step)
    assert [manifest.step for manifest in list_checkpoints(store, RUN)] == [9, 10**9, 10, 99_999_999, 100_000_000]
    assert latest_step(store, RUN) == 100_000_000


def test_the_last_few_and_the_milestones_are_kept(store):
    for step in range(1, 12):
        save(store, FIRST, step, keep=2, keep_every_steps=4)
    assert attempts_and_steps(store) == [(1, 4), (1, 8), (1, 10), (1, 11)]
    assert len(store.folders(f"{RUN}/checkpoints/{FIRST}/")) == 4


def test_a_milestone_outlives_the_setting_that_made_it(store):
    save(store, FIRST, 4, keep=1, keep_every_steps=4)
    save(store, SECOND, 5, keep=1)
    save(store, SECOND, 6, keep=1)
    assert attempts_and_steps(store) == [(1, 4), (2, 6)]


def test_a_step_that_was_saved_twice_counts_once(store):
    save(store, FIRST, 4)
    save(store, FIRST, 8)
    save(store, SECOND, 8, keep=2)
    again = save(store, SECOND, 8, keep=2)
    assert attempts_and_steps(store) == [(1, 4), (2, 8)]
    assert list_checkpoints(store, RUN)[-1].path == again.path


def test_a_checkpoint_with_a_lost_file_does_not_count(store):
    save(store, FIRST, 1)
    lose(store, largest_file_key(save(store, FIRST, 2)))
    assert latest_step(store, RUN) == 1
    save(store, FIRST, 3, keep=2)
    assert attempts_and_steps(store) == [(1, 1), (1, 3)]


def test_a_checkpoint_that_a_restore_found_damaged_does_not_count(store, tmp_path):
    save(store, FIRST, 1)
    flip_bit(store, largest_file_key(save(store, FIRST, 2)))
    assert restore_folder(store, RUN, tmp_path / "into", SECOND).step == 1
    save(store, THIRD, 3, keep=2)
    assert attempts_and_steps(store) == [(1, 1), (3, 3)]


def test_a_damaged_checkpoint_is_not_deleted_while_nothing_replaces_it(store):
    lose(store, largest_file_key(save(store, FIRST, 4, keep_every_steps=4)))
    save(store, FIRST, 5)
    lose(store, largest_file_key(save(store, FIRST, 6)))
    assert Retention(store, RUN, FIRST, keep=1).apply() == []


def test_a_superseded_worker_deletes_nothing_and_its_saves_are_never_the_latest(store, tmp_path):
    save(store, FIRST, 1)
    restore_folder(store, RUN, tmp_path / "into", SECOND)
    save(store, FIRST, 2, keep=1)
    assert attempts_and_steps(store) == [(1, 1), (1, 2)]
    save(store, SECOND, 2, keep=1)
    save(store, FIRST, 3, keep=1)
    assert attempts_and_steps(store) == [(1, 3), (2, 2)]
    assert latest_step(store, RUN) == 2


def test_uncommitted_data_is_removed_by_its_own_attempt_or_after_that_attempt_has_ended(store):
    first, second, third = (
        CheckpointLocation.new(RUN, attempt, 1).prefix + "data" for attempt in (FIRST, SECOND, THIRD)
    )
    store.put(first, b"123")
    store.put(second, b"1")
    manifest = save(store, SECOND, 2)
    store.put(third, b"1")
    store.put(f"{RUN}/checkpoints/{FIRST}/notes.txt", b"the user's own")
    uncommitted = find_uncommitted_data(store, RUN, {FIRST, SECOND})
    assert [(data.path + "/data", data.bytes) for data in uncommitted] == [(first, 3)]
    remove_uncommitted_data(store, uncommitted)
    others = [entry.key for entry in store.list("") if not entry.key.startswith(manifest.path)]
    assert others == [f"{RUN}/checkpoints/{FIRST}/notes.txt", third]


def test_gc_aborts_only_the_uploads_of_dead_attempts(s3_url):
    from orchestrator.storage.open import open_store

    store = open_store(s3_url)
    keys = [
        f"{RUN}/attempts/{FIRST}/output/a",
        CheckpointLocation.new(RUN, FIRST, 1).prefix + "a",
        f"{RUN}/attempts/{SECOND}/a",
    ]
    for key in keys:
        store.client.create_multipart_upload(Bucket=store.bucket, Key=store.prefix + key)
    remove_uncommitted_data(store, find_uncommitted_data(store, RUN, [FIRST]))
    assert [upload.key for upload in store.unfinished("")] == keys[2:]


def test_a_listing_that_ran_during_the_save_is_not_taken_for_damage(store, monkeypatch):
    save(store, FIRST, 1)
    only_the_manifest = [entry for entry in store.list("") if entry.key.count("/") == 4 and MANIFEST in entry.key]
    listings, real = [only_the_manifest], store.list
    monkeypatch.setattr(store, "list", lambda prefix: listings.pop() if listings else real(prefix))
    assert latest_step(store, RUN) == 1


def test_a_failure_to_delete_old_checkpoints_does_not_fail_the_save(store, monkeypatch):
    def unavailable(keys):
        raise StoreUnavailable("Down.")

    save(store, FIRST, 1)
    monkeypatch.setattr(store, "delete", unavailable)
    warnings = []
    assert save(store, FIRST, 2, keep=1, on_warning=warnings.append).step == 2
    assert "not deleted" in warnings[0]
