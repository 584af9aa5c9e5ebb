"""Real processes over gloo: three ranks save, and three, two and one restore."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import FIRST, SECOND, flip
from tests.trainers.checkpoint.on_ranks import SIZE, whole
from trainers.checkpoint.reader import read_tensors

pytestmark = pytest.mark.slow


def on_ranks(scene, store, attempt, ranks):
    command = [sys.executable, "-m", "tests.trainers.checkpoint.on_ranks", scene, store.url, attempt]
    root = Path(__file__).parents[3]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks)], cwd=root, stdout=subprocess.PIPE) for rank in range(ranks)
    ]
    try:
        return [json.loads(process.communicate(timeout=600)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    store = FolderStore(tmp_path_factory.mktemp("ranks") / "store")
    return store, on_ranks("save", store, FIRST, 3)


@pytest.fixture(scope="module")
def restored(saved):
    store, _ = saved
    for manifest in [list_checkpoints(store, "damaged")[-1], *list_checkpoints(store, "ruined")]:
        flip(store, manifest.key("rank2-00001.bin"))  # Replicated state, which only the last rank reads.
    return on_ranks("restore", store, SECOND, 2)


def test_replicated_state_is_written_once_and_the_work_is_shared(saved):
    manifest = list_checkpoints(saved[0], "good")[-1]
    assert manifest.raw_bytes == 4 * (4 * SIZE + 1) + 3 * 16
    shares = [sum(file.size for file in manifest.files if file.name.startswith(f"rank{rank}")) for rank in range(3)]
    assert max(shares) < 1.2 * min(shares)


def test_the_same_ranks_get_their_own_pieces_back_and_read_each_byte_once(saved):
    store, told = saved
    results = [each["restored"] for each in told]
    assert [(r["step"], r["exact"], r["same_ranks"], r["own"]) for r in results] == [
        (2, True, True, [2, rank]) for rank in range(3)
    ]
    assert sum(result["read_bytes"] for result in results) < 1.2 * list_checkpoints(store, "good")[-1].bytes


def test_one_ranks_trouble_is_every_ranks(saved):
    store, told = saved
    assert [each["troubled"] for each in told] == [[True, False, False, "StoreFull", 3]] * 3
    assert [manifest.step for manifest in list_checkpoints(store, "troubled")] == [3]


def test_another_rank_count_restores_exactly(saved, restored):
    results = [each["good"] for each in restored]
    assert [(r["step"], r["exact"], r["same_ranks"], r["own"]) for r in results] == [
        (2, True, False, [0, rank]) for rank in range(2)
    ]
    tensors = dict(read_tensors(saved[0], list_checkpoints(saved[0], "good")[-1]))
    torch.testing.assert_close(tensors, whole(2), rtol=0, atol=0)


def test_damage_that_one_rank_meets_sends_all_back_together(restored):
    assert [(each["damaged"]["step"], each["damaged"]["exact"]) for each in restored] == [(1, True)] * 2
    assert "Falling back to step 1" in restored[0]["damaged"]["warnings"][0]
    assert [each["ruined"] for each in restored] == [{"error": "NoUsableCheckpoint"}] * 2
