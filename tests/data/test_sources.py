"""Tests that folders, buckets and hub data sets give the same data as one file."""

import pytest

from orchestrator.data.preparation import prepare
from orchestrator.messages.errors import InputError
from orchestrator.models.pinning import pin_revisions
from orchestrator.storage.open import open_store
from tests.data.fake_hub import clear_listing_cache
from tests.data.workspace import ROWS, jsonl

HEAD, TAIL, OTHER = jsonl(ROWS[:2]), jsonl(ROWS[2:]), jsonl([{"text": "other"}])


def test_a_folder_is_read_in_name_order_and_says_what_it_left_out(workspace):
    files = {"a-train.jsonl": HEAD, "more/b.json": TAIL, "test.jsonl": OTHER, "sheet.pdf": "", "README.md": "Hello"}
    for name, content in (files | {".hidden.jsonl": OTHER, "__MACOSX/c.jsonl": OTHER}).items():
        workspace.write(content, f"set/{name}")
    (workspace.folder / "set/more/loop").symlink_to(workspace.folder / "set")
    prepared = prepare(workspace.recipe(workspace.folder / "set"))
    assert prepared.info == workspace.prepare(ROWS).info
    assert [note.rpartition(": ")[2] for note in prepared.notes] == ["sheet.pdf.", "test.jsonl."]
    assert prepare(workspace.recipe(workspace.folder / "set", split="test")).info == workspace.prepare(OTHER).info


def test_a_path_with_no_data_is_refused_with_a_hint(workspace):
    workspace.write(ROWS, "train.jsonl")
    (workspace.folder / "empty").mkdir()
    for path, message in {
        workspace.folder / "trian.jsonl": "Did you mean train.jsonl",
        workspace.folder / "empty": "there are no JSONL",
        "gs://bucket/data": "Give a file, a folder, an s3://",
    }.items():
        with pytest.raises(InputError, match=message):
            prepare(workspace.recipe(path))


def test_data_in_a_bucket_is_read_by_object_or_by_folder(workspace, s3_url):
    store = open_store(s3_url)
    for key, content in {"set/a.jsonl": HEAD, "set/b.jsonl": TAIL, "set-2/c.jsonl": OTHER}.items():
        store.put(key, content.encode())
    for path in ("set", "set/"):
        assert prepare(workspace.recipe(f"{s3_url}/{path}")).info == workspace.prepare(ROWS).info
    assert prepare(workspace.recipe(f"{s3_url}/set/a.jsonl")).info.rows == 2
    store.put("set/a.jsonl", TAIL.encode())
    assert prepare(workspace.recipe(f"{s3_url}/set/a.jsonl")).info.rows == 1
    with pytest.raises(InputError, match="no such object or folder"):
        prepare(workspace.recipe(f"{s3_url}/se"))


def test_a_data_set_is_pinned_and_downloaded_once(workspace, hub_server):
    files = {"README.md": "#", "data/train-0.jsonl": HEAD, "data/train-1.jsonl": TAIL, "data/test-0.jsonl": OTHER}
    commit = hub_server.push("datasets/owner/set", files | {"train.csv": "text\nthe same rows again"})
    pinned = pin_revisions(workspace.recipe("owner/set"))
    hub_server.push("datasets/owner/set", {"train.jsonl": OTHER})
    clear_listing_cache()
    assert pinned.data.revision == commit
    assert prepare(pinned).info == prepare(pinned).info == workspace.prepare(ROWS).info
    assert hub_server.downloads == ["data/train-0.jsonl", "data/train-1.jsonl"]
    assert prepare(workspace.recipe("owner/set")).info == workspace.prepare(OTHER).info


def test_subsets_and_splits_come_from_the_card_and_only_needed_files_are_fetched(workspace, hub_server):
    splits = [{"split": "train_sft", "path": "sample/10/*"}, {"split": "test", "path": ["other.jsonl"]}]
    configs = [{"config_name": "small", "data_files": splits}, {"config_name": "big", "data_files": "**/*.jsonl"}]
    files = {"sample/10/0.jsonl": HEAD, "sample/10/1.jsonl": TAIL, "other.jsonl": OTHER, "sample/10/0/x.json": OTHER}
    hub_server.push("datasets/owner/set", files, card={"configs": configs})
    assert prepare(workspace.recipe("owner/set", subset="small", split="train_sft", max_rows=2)).info.rows == 2
    assert hub_server.downloads == ["sample/10/0.jsonl"]
    assert prepare(workspace.recipe("owner/set", subset="small", split="train_sft")).info.rows == 3
    assert prepare(workspace.recipe("owner/set", subset="big")).info.rows == 4
    with pytest.raises(InputError, match=r"set data\.subset to one of: small, big"):
        prepare(workspace.recipe("owner/set"))
    with pytest.raises(InputError, match=r"Set data\.split to one of: train_sft, test"):
        prepare(workspace.recipe("owner/set", subset="small"))


def test_a_subset_that_the_card_gives_a_folder_has_only_that_folders_files(workspace, hub_server):
    configs = [
        {"config_name": "clean", "data_dir": "v2", "default": True},
        {"config_name": "head", "data_dir": "./v2/", "data_files": "a.jsonl"},
    ]
    files = {"v2/a.jsonl": HEAD, "v2/b.jsonl": TAIL, "v2/test.jsonl": OTHER, "v1/a.jsonl": OTHER, "a.jsonl": OTHER}
    hub_server.push("datasets/owner/set", files, card={"configs": configs})
    for subset, rows in ((None, ROWS), ("clean", ROWS), ("head", ROWS[:2])):
        assert workspace.texts(prepare(workspace.recipe("owner/set", subset=subset))) == workspace.texts(
            workspace.prepare(rows)
        )


def test_an_unavailable_data_set_is_refused_with_its_cause(workspace, hub_server):
    hub_server.push("datasets/owner/gated", {"train.jsonl": HEAD}, token="hf_friend")
    hub_server.push("datasets/owner/script", {"script.py": ""})
    for name, message in {"gated": "datasets/owner/gated, then", "script": "refs/convert", "none": "data set"}.items():
        with pytest.raises(InputError, match=message):
            prepare(workspace.recipe(f"owner/{name}"))
