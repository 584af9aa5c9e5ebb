"""Tests that a model's folder is pinned by the files that define the model."""

import hashlib
import shutil

import pytest

from orchestrator.files.bucket import model_entries
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.lineage.results import check_local_base_unchanged
from orchestrator.messages.errors import OrchError
from orchestrator.models.pinning import bucket_revision, pin_revisions
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records.identity import find_spec, write_spec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.folder_sync import put_folder
from orchestrator.storage.open import open_store
from tests.cleanup.helpers import STORES, old_store

UNRELATED_FILES = ("README.md", "notes.txt", "eval_results.json", "optimizer.pt")


@pytest.mark.slow
@pytest.mark.parametrize("pinned_by", ["this version", "0.1.0"])
def test_a_model_in_a_bucket_may_gain_other_files_but_not_change(s3_url, tiny_model, tiny_recipe, tmp_path, pinned_by):
    from trainers.export.run_folders import RunFolders

    bucket = open_store(s3_url)
    put_folder(bucket, "", tiny_model)
    bucket.put("LICENSE", b"Free.")
    recipe = pin_revisions(load_recipe(tiny_recipe, [f"model={s3_url}"]))
    if pinned_by == "0.1.0":
        files = sorted((entry.key, entry.size, entry.version) for entry in bucket.list(""))
        recipe = recipe.model_copy(update={"revision": hashlib.sha256(ascii(files).encode()).hexdigest()[:24]})
    spec = RunSpec(recipe=recipe, created_at=max(entry.modified_at for entry in bucket.list("")), orch_version="")

    def next_attempt():
        model_entries.cache_clear()
        return RunFolders(open_store(str(tmp_path / "store")), spec, tmp_path / "scratch").base()

    for name in UNRELATED_FILES:
        bucket.put(name, b"{}")
    assert next_attempt()
    bucket.put("generation_config.json", b"{}")
    with pytest.raises(OrchError, match="has changed"):
        next_attempt()


def test_an_adapter_is_not_trained_further_on_a_base_that_has_changed(s3_url, tiny_recipe, tmp_path):
    bucket, store = open_store(s3_url), open_store(str(old_store(tmp_path / "store")))
    put_folder(bucket, "", STORES / "format-1" / "model")
    parent = find_spec(store, "whole")
    recipe = parent.recipe.model_copy(update={"model": s3_url, "revision": bucket_revision(s3_url)})
    write_spec(store, parent.replace(recipe=recipe, model_digest=None))
    bucket.put("model.safetensors", bucket.get("model.safetensors")[:-4] + bytes(4))
    model_entries.cache_clear()
    with pytest.raises(OrchError, match="has changed since whole"):
        prepare_launch(load_recipe(tiny_recipe, ["model=run:whole"]), LaunchOptions(store=store.url, provider="local"))


@pytest.mark.parametrize("pinned_by", ["this version", "0.1.0"])
def test_a_local_model_may_gain_other_files_but_not_change(tiny_recipe, tmp_path, pinned_by):
    model = shutil.copytree(STORES / "format-1" / "model", tmp_path / "model")
    spec = prepare_launch(load_recipe(tiny_recipe, [f"model={model}"]), LaunchOptions(provider="local")).spec
    if pinned_by == "0.1.0":
        spec = spec.replace(model_digest=find_spec(open_store(str(STORES / "0.1.0" / "store")), "whole").model_digest)
    for name in UNRELATED_FILES:
        (model / name).write_text("{}")
    check_local_base_unchanged(spec)
    (model / "tokenizer_config.json").write_text("{}")
    with pytest.raises(OrchError, match="has changed"):
        check_local_base_unchanged(spec)
