"""Tests downloads with the hub's own client, against a fake hub that breaks off, refuses and fails."""

import json
import os
import subprocess
import sys
import threading

import httpx
import pytest
from huggingface_hub import constants, file_download

from orchestrator.files import hub
from orchestrator.messages.errors import InputError
from orchestrator.models import download
from tests.data import fake_hub
from trainers.session.failures import outcome_of

MODEL, SHARDS = "org/model", ["model-1.safetensors", "model-2.safetensors"]
INDEX = json.dumps({"weight_map": {"a": SHARDS[0], "b": SHARDS[1]}})
NEEDED = {"config.json": "{}", "model.safetensors.index.json": INDEX} | {name: os.urandom(40_000) for name in SHARDS}
UNWANTED = ["pytorch_model.bin", "consolidated.safetensors", "model-old.safetensors", "original/params.json"]


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(download, "MAX_RETRY_PAUSE_S", 0.01)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with fake_hub.serving(monkeypatch, tmp_path) as server:
        server.push(MODEL, NEEDED | {name: name for name in UNWANTED})
        yield server


def assert_shards_are_complete():
    assert all(hub.cached_path(hub.list_repository(MODEL, None), name).read_bytes() == NEEDED[name] for name in SHARDS)


def fail_transfers(monkeypatch, errors):
    """Makes the client's transfers raise these errors, as its HTTP and Xet downloaders do, before they succeed."""
    real_http_get = file_download.http_get

    def transfer(*arguments, **options):
        if errors:
            raise errors.pop()
        return real_http_get(*arguments, **options)

    monkeypatch.setattr(file_download, "http_get", transfer)


@pytest.mark.slow
def test_ranks_that_all_ask_download_each_needed_file_once(server):
    program = f"from orchestrator.models.download import download_model; download_model({MODEL!r}, None)"
    env = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
    ranks = [subprocess.Popen([sys.executable, "-c", program], env=env) for _ in range(3)]
    assert [rank.wait(120) for rank in ranks] == [0, 0, 0]
    assert sorted(server.downloads) == sorted(NEEDED)
    assert_shards_are_complete()


def test_a_run_that_has_a_checkpoint_takes_only_the_small_files(server):
    download.download_model(MODEL, None, weights=False)
    assert sorted(server.downloads) == ["config.json", "model.safetensors.index.json"]


def test_files_are_downloaded_at_the_same_time(server, monkeypatch):
    barrier, real_http_get = threading.Barrier(2, timeout=60), file_download.http_get
    monkeypatch.setattr(file_download, "http_get", lambda *a, **k: (barrier.wait(), real_http_get(*a, **k)))
    download.download_files(MODEL, None, SHARDS)
    assert_shards_are_complete()


def test_a_download_that_breaks_off_is_continued(server, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1)
    server.cuts[SHARDS[0]] = 2
    download.download_model(MODEL, None)
    assert_shards_are_complete()
    assert server.downloads.count(SHARDS[0]) == 3
    assert server.sent_bytes == sum(map(len, NEEDED.values()))


def test_the_errors_that_the_client_lets_through_are_retried(server, monkeypatch):
    xet = RuntimeError("Data processing error: CAS service error : ReqwestMiddleware Error: Request failed")
    fail_transfers(
        monkeypatch, errors := [httpx.ReadTimeout("The read operation timed out"), xet, httpx.ReadError("")] * 2
    )
    download.download_model(MODEL, None)
    assert not errors
    assert_shards_are_complete()


def test_a_partial_xet_download_which_may_have_holes_is_not_continued(server, monkeypatch):
    real_http_get = file_download.http_get

    def transfer(url, file, **options):
        if url.endswith(SHARDS[0]) and not constants.HF_HUB_DISABLE_XET:
            file.write(bytes(10_000))
            raise RuntimeError("Data processing error: CAS service error")
        return real_http_get(url, file, **options)

    monkeypatch.setattr(file_download, "http_get", transfer)
    download.download_model(MODEL, None)
    assert_shards_are_complete()


def test_a_lasting_hub_outage_is_not_the_users_error(server, monkeypatch):
    monkeypatch.setattr(download, "RETRY_TIMEOUT_S", 0.05)
    server.status = 503
    with pytest.raises(hub.HubUnreachable) as caught:
        download.download_model(MODEL, None)
    assert outcome_of(caught.value).kind == "bad_host"


@pytest.mark.parametrize(
    "error", [OSError(28, "No space left on device"), RuntimeError("IO Error: No space left on device (os error 28)")]
)
def test_a_full_disk_is_not_taken_for_an_outage(server, monkeypatch, error):
    fail_transfers(monkeypatch, [error])
    with pytest.raises(hub.DownloadDiskFull, match="disk is too full") as caught:
        download.download_model(MODEL, None)
    assert outcome_of(caught.value).cause == "disk"


def test_a_gated_model_is_refused_at_once(server):
    server.push("org/gated", NEEDED, token="hf_member")
    with pytest.raises(InputError, match="gated"):
        download.download_model("org/gated", None)
