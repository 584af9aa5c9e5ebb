"""Tests what workers rely on when they read prepared data: a fixed order, a direct seek, and no damaged token."""

import pytest

from orchestrator.data.preparation import upload
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.reader import PackedData
from orchestrator.messages.errors import OrchError
from orchestrator.storage.open import open_store

COUNT = 100


@pytest.fixture
def prepared(workspace, monkeypatch):
    """Returns prepared data of a hundred sequences in ten shards. Each sequence spells its own number."""
    monkeypatch.setattr(shards, "SHARD_TOKENS", 40)
    return workspace.prepare([{"text": f"{n:03d}"} for n in range(COUNT)], seq_len=4)


def numbers(batch):
    """Returns the number that each sequence of the batch spells."""
    zero = 17  # This is the tiny tokenizer's token for "0".
    return [int("".join(str(token - zero) for token in packed.tokens[:3])) for packed in batch]


def test_each_epoch_holds_every_sequence_once_in_an_order_of_its_own(workspace, prepared):
    reader = workspace.reader(prepared)
    stream = [number for step in range(1, 30) for number in numbers(reader.batch(step, 7, seed=0))]
    first, second = stream[:COUNT], stream[COUNT : 2 * COUNT]
    assert sorted(first) == sorted(second) == list(range(COUNT))
    assert first != second
    assert first != numbers(reader.batch(1, COUNT, seed=1))
    assert max(first[:10]) - min(first[:10]) >= 90, "one shard samples the whole file"


def test_the_order_never_changes_since_stored_runs_resume_into_it(workspace, prepared):
    assert numbers(workspace.reader(prepared).batch(3, 8, seed=5)) == [15, 65, 95, 55, 81, 21, 51, 61]


def test_a_new_reader_seeks_to_any_step_and_reads_few_shards(workspace, prepared, store, tmp_path):
    expected = numbers(workspace.reader(prepared).batch(1, 5 * 61, seed=3))[-5:]
    upload(prepared, store)
    assert numbers(PackedData(store, prepared.info, tmp_path / "new").batch(61, 5, seed=3)) == expected
    assert len(list((tmp_path / "new").rglob("*.zst"))) <= 2


def test_data_smaller_than_a_batch_wraps_round(workspace):
    batch = workspace.reader(workspace.prepare([{"text": "123"}])).batch(2, 3, seed=0)
    assert numbers(batch) == [123] * 3


def test_positions_restart_and_no_first_token_is_trained(workspace):
    [packed] = workspace.reader(workspace.prepare([{"text": "ab"}, {"text": "cde"}])).batch(1, 1, seed=0)
    assert packed.positions.tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert packed.trained.tolist() == [False, True, True, False, True, True, True]


def test_a_damaged_shard_is_fetched_again_from_the_store_or_named(workspace, prepared):
    expected = numbers(workspace.reader(prepared).batch(1, COUNT, seed=0))
    for path in (workspace.folder / "cache").rglob("*.zst"):
        path.write_bytes(path.read_bytes()[:-3])
    assert numbers(workspace.reader(prepared).batch(1, COUNT, seed=0)) == expected

    store, prefix = open_store(str(workspace.folder / "store")), shards.prefix(prepared.info.fingerprint)
    store.put(prefix + "train-00003.zst", store.get(prefix + "train-00004.zst"))
    with pytest.raises(OrchError, match=r"train-00003\.zst is damaged"):
        PackedData(store, prepared.info, workspace.folder / "new").batch(1, COUNT, seed=0)
