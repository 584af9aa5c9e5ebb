"""Tests what a machine prefetches while it installs, from a real store and a fake hub on loopback."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from huggingface_hub import constants

from orchestrator.checkpoints.manifest import Damaged, File, Manifest
from orchestrator.data.preparation import prepare, upload
from orchestrator.files import hub
from orchestrator.models.files import model_file
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.folder_sync import files_in
from orchestrator.storage.open import open_store
from orchestrator.storage.site import StoreSite
from tests.checkpoints.saves import FIRST, SECOND, THIRD, flip_bit, largest_file_key
from tests.data import fake_hub
from tests.trainers.checkpoint.states import RUN, bits, save_steps, state_of
from trainers.checkpoint.engine import Checkpointer
from trainers.runtime.store_cache import PrefetchedFiles, PrefetchedStore, download_cache
from trainers.worker import prefetch, weights_cache
from trainers.worker.__main__ import read_context
from trainers.worker.processes import prefetch_processes

MODEL = "org/tiny"
FREE_DOWNLOADS = Candidate(offer=Offer(provider="aws", spot=True))
NOT_INSTALLED_YET = ["torch", "transformers", "matplotlib", "pyarrow", "ftfy", "openpyxl"]


@pytest.fixture
def server(monkeypatch, tmp_path, tiny_model):
    with fake_hub.serving(monkeypatch, tmp_path) as server:
        server.commit = server.push(MODEL, {path.name: path.read_bytes() for path in tiny_model.iterdir()})
        yield server


@pytest.fixture
def bucket(tmp_path):
    return open_store(str(tmp_path / "bucket"))


@pytest.fixture
def new_machine(bucket, server, tiny_recipe, tmp_path, monkeypatch):
    """Returns a function that gives an attempt's context on a machine that has downloaded nothing."""

    def make(attempt, candidate=FREE_DOWNLOADS, **changes):
        recipe = load_recipe(tiny_recipe)
        upload(prepared := prepare(recipe), bucket)
        recipe = recipe.model_copy(update={"name": RUN, "model": MODEL, "revision": server.commit} | changes)
        codec.write(
            bucket, RunKeys(RUN).spec, RunSpec(recipe=recipe, created_at=0, orch_version="0", data=prepared.info)
        )
        spec = AttemptSpec(id=attempt, machine="m", candidate=candidate, ranks=1, heartbeat_s=1)
        codec.write(bucket, AttemptKeys(RUN, attempt).spec, spec)
        (tmp_path / attempt).mkdir()
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / attempt / "hub"))
        monkeypatch.setenv("ORCH_CACHE", str(tmp_path / attempt / "orch"))
        fake_hub.clear_listing_cache()
        server.downloads.clear()
        return read_context(bucket.url, RUN, attempt, tmp_path / attempt)

    return make


def restore_with_prefetched(bucket, scratch):
    """Restores with the help of the files prefetched into `scratch`, and returns the step and the state's bits."""
    state, prefetched, warnings = state_of(0), PrefetchedFiles(scratch), []
    source = PrefetchedStore(bucket, 0, print, prefetched)
    with prefetched.restoring():
        checkpoint = Checkpointer(bucket, RUN, SECOND, keep=9, restore_from=source, on_warning=warnings.append).restore(
            state
        )
    assert not warnings
    assert not prefetched.folder.exists()
    return checkpoint.step, bits(state)


def test_weights_checkpoint_and_data_arrive_before_torch_is_installed(new_machine, bucket, server):
    _, latest = save_steps(bucket, FIRST, 4, 8)
    scratch = new_machine(SECOND).scratch.root
    program = (
        f"import runpy, sys; sys.modules |= dict.fromkeys({NOT_INSTALLED_YET})\n"
        "runpy.run_module('trainers.worker.prefetch', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "--store", bucket.url, "--run", RUN, "--attempt", SECOND],
        env=os.environ | {"ORCH_SCRATCH": str(scratch), "HF_HUB_CACHE": constants.HF_HUB_CACHE},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr
    assert hub.cached_path(hub.list_repository(MODEL, server.commit), "model.safetensors")
    assert files_in(download_cache(scratch, 0))
    flip_bit(bucket, largest_file_key(latest))  # After this damage, only the prefetched copy can give step 8.
    assert restore_with_prefetched(bucket, scratch) == (8, bits(state_of(8)))


def test_a_damaged_prefetched_file_is_read_again_and_a_damaged_download_is_not_kept(bucket, tmp_path):
    (manifest,), prefetched = save_steps(bucket, FIRST, 8), PrefetchedFiles(tmp_path)
    prefetched.fetch(bucket, manifest, manifest.files)
    for file in manifest.files:
        flip_bit(open_store(str(prefetched.folder)), manifest.key(file.name))
    assert restore_with_prefetched(bucket, tmp_path) == (8, bits(state_of(8)))
    prefetched.fetch(bucket, manifest, manifest.files)
    assert not prefetched.folder.exists()  # Nothing is prefetched once the restore has run.

    flip_bit(bucket, largest_file_key(manifest))
    with pytest.raises(Damaged):
        PrefetchedFiles(tmp_path / "next").fetch(bucket, manifest, manifest.files)
    assert not (PrefetchedFiles(tmp_path / "next").folder / largest_file_key(manifest)).exists()


@pytest.mark.parametrize(
    ("ranks", "world_size", "limit_bytes", "expected"),
    [([0], 1, math.inf, [0, 1, 10, 11]), ([1], 12, math.inf, [1]), ([0], 2, math.inf, []), ([0], 1, 25, [0, 1])],
)
def test_a_node_fetches_only_what_it_will_read_and_has_room_for(ranks, world_size, limit_bytes, expected):
    files = {rank: File(name=f"rank{rank}-00000.bin", size=10, xxh3="") for rank in (0, 1, 10, 11)}
    facts = {"content": "tensors", "step": 1, "attempt": FIRST, "path": "p", "created_at": 0, "raw_bytes": 0}
    manifest = Manifest(ranks=12, files=tuple(files.values()), **facts)
    assert prefetch.files_for_ranks(manifest, ranks, world_size, limit_bytes) == [files[rank] for rank in expected]


def test_a_standby_fetches_weights_but_no_checkpoint(new_machine, bucket, server):
    save_steps(bucket, FIRST, 4)
    context = new_machine(SECOND)
    prefetch.fetch_all(replace(context, attempt=context.attempt.replace(standby=True)))
    assert "model.safetensors" in server.downloads
    assert not PrefetchedFiles(context.scratch.root).folder.exists()


def test_a_resumed_full_fine_tune_needs_no_weights(new_machine, bucket, server):
    save_steps(bucket, FIRST, 4)
    prefetch.fetch_all(new_machine(SECOND, method="full"))
    assert "config.json" in server.downloads
    assert "model.safetensors" not in server.downloads


class TestWeightsCache:
    @pytest.fixture(autouse=True)
    def on_s3(self, monkeypatch):
        monkeypatch.setattr(prefetch, "locate_store", lambda store: StoreSite("s3"))

    def cached_keys(self, bucket):
        return [entry.key for entry in bucket.list(RunKeys(RUN).attempts) if entry.key.endswith(".safetensors")]

    def test_the_next_machine_does_without_the_hub(self, new_machine, bucket, server, tiny_model):
        prefetch.fetch_all(new_machine(FIRST))
        server.status = 503
        prefetch.fetch_all(new_machine(SECOND))
        weights_cache.download_model(MODEL, server.commit)  # As the trainer does.
        for name in ("model.safetensors", "config.json"):
            assert model_file(MODEL, server.commit, name).read_bytes() == (tiny_model / name).read_bytes()
        weights_cache.delete_weights(bucket, RUN)
        assert not self.cached_keys(bucket)

    def test_damaged_cached_weights_are_replaced_from_the_hub(self, new_machine, bucket, server, tiny_model):
        prefetch.fetch_all(new_machine(FIRST))
        flip_bit(bucket, *self.cached_keys(bucket))
        prefetch.fetch_all(new_machine(SECOND))
        assert "model.safetensors" in server.downloads
        assert [bucket.get(key) for key in self.cached_keys(bucket)] == [
            (tiny_model / "model.safetensors").read_bytes()
        ]
        prefetch.fetch_all(new_machine(THIRD))
        assert not server.downloads

    def test_cached_weights_of_another_commit_are_not_used(self, new_machine, server):
        prefetch.fetch_all(new_machine(FIRST))
        commit = server.push(MODEL, {"config.json": json.dumps({}), "model.safetensors": "newer"})
        prefetch.fetch_all(new_machine(SECOND, revision=commit))
        assert hub.cached_path(hub.list_repository(MODEL, commit), "model.safetensors").read_text() == "newer"

    def test_a_bucket_that_charges_for_reading_is_neither_filled_nor_read(self, new_machine, bucket, server):
        paid_downloads = FREE_DOWNLOADS.replace(download_usd_per_gb=0.02)
        prefetch.fetch_all(new_machine(FIRST, paid_downloads))
        assert not self.cached_keys(bucket)
        prefetch.fetch_all(new_machine(SECOND))
        prefetch.fetch_all(new_machine(THIRD, paid_downloads))
        assert "model.safetensors" in server.downloads


def test_only_the_prefetcher_counts_as_progress_among_the_processes_that_set_up_leaves_running():
    waits = [sys.executable, "-c", "input()"]
    names = ("trainers.worker.prefetch", "machine.watchdog")
    fetcher, watchdog = (subprocess.Popen([*waits, name], stdin=subprocess.PIPE) for name in names)
    pids = [process.pid for process in prefetch_processes(psutil.Process())]
    for process in (fetcher, watchdog):
        process.communicate(b"\n")
    assert pids == [fetcher.pid]
