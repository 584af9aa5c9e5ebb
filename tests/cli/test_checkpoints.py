"""`orch checkpoints`."""

import pytest

from orchestrator.checkpoints.manifest import MANIFEST
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import FIRST, RUN, SECOND, flip, largest, save, truncate
from tests.support import orch, orch_json

pytestmark = pytest.mark.slow


def test_verify_finds_what_a_listing_cannot_see(tmp_path):
    store, at = FolderStore(tmp_path), ("--store", tmp_path)
    manifests = [save(store, FIRST, 4), save(store, FIRST, 8), save(store, SECOND, 12)]
    rows = orch_json("checkpoints", RUN, "--verify", *at)["checkpoints"]
    assert [(row["step"], row["attempt"], row["ok"]) for row in rows] == [(4, 1, True), (8, 1, True), (12, 2, True)]
    assert [(row["path"], row["bytes"]) for row in rows] == [(each.path, each.bytes) for each in manifests]

    flip(store, largest(manifests[1]))
    truncate(store, manifests[2].key(MANIFEST))
    assert [row["ok"] for row in orch_json("checkpoints", RUN, *at)["checkpoints"]] == [True, True, False]
    rows = orch_json("checkpoints", RUN, "--verify", *at, code=1)["checkpoints"]
    assert [row["ok"] for row in rows] == [True, False, False]
    shown = orch("checkpoints", RUN, "--verify", *at, code=1)
    assert shown.stdout.count("DAMAGED") == 2
    assert "weights.bin does not match its hash" in shown.stderr
    assert "from step 4" in shown.stderr


def test_a_run_without_checkpoints_is_not_a_run_that_does_not_exist(tmp_path):
    FolderStore(tmp_path).put("llama/run.json", b"{}")
    assert orch_json("checkpoints", "llama", "--store", tmp_path)["checkpoints"] == []
    assert "Did you mean llama?" in orch("checkpoints", "lama", "--store", tmp_path, code=2).stderr
