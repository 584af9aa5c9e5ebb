"""Tests that models on the hub are pinned and cached, and that a clear message says when one is unavailable."""

import shutil

import pytest

from orchestrator.files import hub
from orchestrator.messages.errors import InputError
from orchestrator.models.files import check_weights, model_file, needed_paths
from orchestrator.models.pinning import pin_revisions
from orchestrator.recipe.schema import Recipe
from tests.data.fake_hub import clear_listing_cache

MODEL = {"config.json": "{}", "model.safetensors": "weights"}
RECIPE = Recipe(name="test", model="owner/model", method="lora")


def test_a_pinned_model_stays_as_it_was(hub_server):
    commit = hub_server.push("owner/model", MODEL)
    pinned = pin_revisions(RECIPE)
    hub_server.push("owner/model", MODEL | {"config.json": '{"new": 1}'})
    clear_listing_cache()
    assert pinned.revision == pin_revisions(pinned).revision == commit != pin_revisions(RECIPE).revision
    assert model_file("owner/model", commit, "config.json").read_text() == "{}"
    assert model_file("owner/model", commit, "chat_template.jinja") is None


def test_access_to_gated_weights_is_checked_without_a_download(hub_server, monkeypatch):
    hub_server.push("owner/model", MODEL, token="hf_friend")
    with pytest.raises(InputError, match=r"owner/model is gated.*HF_TOKEN"):
        check_weights(RECIPE)
    check_weights(RECIPE.model_copy(update={"method": "pretrain"}))
    monkeypatch.setenv("HF_TOKEN", "hf_friend")
    check_weights(RECIPE)
    assert hub_server.downloads == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "owner/modle"}, "owner/modle is not on this computer.*Check the spelling"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"model": "a/b/c"}, "nor a hub id"),
        ({}, "holds no weights"),
    ],
)
def test_a_missing_model_revision_or_weights_file_is_named(hub_server, changes, message):
    hub_server.push("owner/model", {"config.json": "{}", "model.gguf": "weights"})
    with pytest.raises(InputError, match=message):
        check_weights(RECIPE.model_copy(update=changes))


def test_without_a_network_the_cache_answers_and_the_rest_fails_at_once(hub_server, tmp_path):
    commit = hub_server.push("owner/model", MODEL)
    path = model_file("owner/model", None, "config.json")
    hub_server.shutdown()
    hub_server.server_close()
    clear_listing_cache()
    assert model_file("owner/model", None, "config.json") == path
    with pytest.raises(hub.HubUnreachable, match="Check the network"):
        check_weights(RECIPE)
    shutil.rmtree(tmp_path / "hub-home" / "orch")  # Only the hub's own cache is left, as after transformers.
    clear_listing_cache()
    assert model_file("owner/model", commit, "config.json") == path


def test_an_outage_is_not_taken_for_a_missing_model(hub_server):
    hub_server.status = 503
    with pytest.raises(hub.HubUnreachable, match="answered 503"):
        pin_revisions(RECIPE)


def test_only_what_a_worker_needs_of_a_folder_is_uploaded(workspace):
    names = ["config.json", "model.safetensors", "optimizer.pt", "pytorch_model.bin", "checkpoint-5/config.json"]
    folder = workspace.write_folder("model", dict.fromkeys(names, ""))
    assert [path.name for path in needed_paths(folder, weights=True)] == names[:2]
    assert [path.name for path in needed_paths(folder, weights=False)] == names[:1]


def test_a_list_of_files_that_the_hub_cuts_short_is_paged(hub_server):
    files = {f"data/part-{number:05}.jsonl": "{}" * (number + 1) for number in range(2500)}
    hub_server.push("datasets/owner/large", files)
    repository = hub.list_repository("owner/large", None, "dataset")
    assert repository.files == tuple(files) and hub.HubFile(repository, repository.files[-1]).size() == 5000
