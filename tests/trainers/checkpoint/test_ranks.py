"""Tests checkpoints across real processes over gloo: three ranks save, and then three, two and one restore."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import FIRST, SECOND, flip_bit
from tests.trainers.checkpoint.on_ranks import SIZE, unsharded_tensors
from trainers.checkpoint.reader import read_tensors

pytestmark = pytest.mark.slow


def run_ranks(action, store, attempt, ranks):
    """Runs the on_ranks module in `ranks` processes, and returns what each process printed."""
    command = [sys.executable, "-m", "tests.trainers.checkpoint.on_ranks", action, store.url, attempt]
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
    """Returns the store, and what each of the three ranks printed after saving."""
    store = FolderStore(tmp_path_factory.mktemp("ranks") / "store")
    return store, run_ranks("save", store, FIRST, 3)


@pytest.fixture(scope="module")
def restored(saved):
    """Damages some checkpoints, and returns what each of two ranks printed after restoring."""
    store, _ = saved
    for manifest in [list_checkpoints(store, "damaged")[-1], *list_checkpoints(store, "ruined")]:
        # This file holds replicated state, which only the last rank reads.
        flip_bit(store, manifest.key("rank2-00001.bin"))
    return run_ranks("restore", store, SECOND, 2)


def test_replicated_state_is_written_once_and_the_work_is_shared(saved):
    manifest = list_checkpoints(saved[0], "good")[-1]
    assert manifest.raw_bytes == 4 * (4 * SIZE + 1) + 3 * 16
    shares = [sum(file.size for file in manifest.files if file.name.startswith(f"rank{rank}")) for rank in range(3)]
    assert max(shares) < 1.2 * min(shares)


def test_the_same_ranks_get_their_own_pieces_back_and_read_each_byte_once(saved):
    store, outputs = saved
    results = [output["restored"] for output in outputs]
    assert [(r["step"], r["exact"], r["same_ranks"], r["per_rank"]) for r in results] == [
        (2, True, True, [2, rank]) for rank in range(3)
    ]
    assert sum(result["read_bytes"] for result in results) < 1.2 * list_checkpoints(store, "good")[-1].bytes


def test_a_store_failure_on_one_rank_is_seen_by_every_rank(saved):
    store, outputs = saved
    assert [output["failing"] for output in outputs] == [[True, False, False, "StoreFull", 3]] * 3
    assert [manifest.step for manifest in list_checkpoints(store, "failing")] == [3]


def test_another_rank_count_restores_exactly(saved, restored):
    results = [output["good"] for output in restored]
    assert [(r["step"], r["exact"], r["same_ranks"], r["per_rank"]) for r in results] == [
        (2, True, False, [0, rank]) for rank in range(2)
    ]
    tensors = dict(read_tensors(saved[0], list_checkpoints(saved[0], "good")[-1]))
    torch.testing.assert_close(tensors, unsharded_tensors(2), rtol=0, atol=0)


def test_damage_that_one_rank_finds_makes_all_ranks_fall_back_together(restored):
    assert [(output["damaged"]["step"], output["damaged"]["exact"]) for output in restored] == [(1, True)] * 2
    assert "Falling back to step 1" in restored[0]["damaged"]["warnings"][0]
    assert [output["ruined"] for output in restored] == [{"error": "NoUsableCheckpoint"}] * 2
