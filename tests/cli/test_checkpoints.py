"""Tests how `orch checkpoints` lists and verifies a run's checkpoints."""

import pytest

from orchestrator.checkpoints.manifest import MANIFEST
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import FIRST, RUN, SECOND, flip_bit, largest_file_key, save, truncate
from tests.support import orch, orch_json

pytestmark = pytest.mark.slow


def test_verify_finds_damage_that_a_listing_cannot_see(tmp_path):
    store, store_flags = FolderStore(tmp_path), ("--store", tmp_path)
    manifests = [save(store, FIRST, 4), save(store, FIRST, 8), save(store, SECOND, 12)]
    rows = orch_json("checkpoints", RUN, "--verify", *store_flags)["checkpoints"]
    assert [(row["step"], row["attempt"], row["ok"]) for row in rows] == [(4, 1, True), (8, 1, True), (12, 2, True)]
    assert [(row["path"], row["bytes"]) for row in rows] == [(manifest.path, manifest.bytes) for manifest in manifests]

    flip_bit(store, largest_file_key(manifests[1]))
    truncate(store, manifests[2].key(MANIFEST))
    assert [row["ok"] for row in orch_json("checkpoints", RUN, *store_flags)["checkpoints"]] == [True, True, False]
    rows = orch_json("checkpoints", RUN, "--verify", *store_flags, code=1)["checkpoints"]
    assert [row["ok"] for row in rows] == [True, False, False]
    result = orch("checkpoints", RUN, "--verify", *store_flags, code=1)
    assert result.stdout.count("DAMAGED") == 2
    assert "weights.bin does not match its hash" in result.stderr
    assert "from step 4" in result.stderr


def test_a_run_without_checkpoints_lists_none_and_an_unknown_run_is_an_error(tmp_path):
    FolderStore(tmp_path).put("llama/run.json", b"{}")
    assert orch_json("checkpoints", "llama", "--store", tmp_path)["checkpoints"] == []
    assert "Did you mean llama?" in orch("checkpoints", "lama", "--store", tmp_path, code=2).stderr
