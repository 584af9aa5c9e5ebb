"""Tests `orch data --remote` with this computer as the machine, which tests/cloud does with a rented one."""

import json
import shutil

import pytest

from orchestrator.cleanup.garbage import find_garbage
from orchestrator.data import remote
from orchestrator.data.preparation import Inputs, prepare
from orchestrator.launch.data_preparation import RemotePreparation
from orchestrator.launch.options import LaunchOptions
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.planning.cpu_machines import cpu_candidates, default_budget_usd
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Compute
from orchestrator.runs import shared_folders
from orchestrator.runs.jobs.base import CpuWork
from orchestrator.runs.records.offers import Offer
from orchestrator.storage.open import open_store
from tests.data.workspace import ROWS, jsonl, turns
from tests.support import orch_json


@pytest.fixture
def recipe_file(workspace):
    chats = [{"messages": turns(f"Q{n}", "A" * (n % 5)), "extra": "x"} for n in range(40)]
    workspace.write_folder(
        "set", {"a.jsonl": jsonl(chats), "b.txt": "Some words.\n" * 99, "c.jsonl": jsonl(chats[::-1])}
    )
    mix = [
        {"path": "set", "weight": 3, "max_rows": 150},
        {"path": str(workspace.write(ROWS)), "eval_path": "held.jsonl"},
    ]
    workspace.write(chats[:3], "held.jsonl")
    settings = {
        "model": str(workspace.model),
        "data": {"mix": mix, "seq_len": 64, "eval_fraction": 0.1, "add_tokens": ["words"]},
        "train": {"steps": 2, "batch_size": 2},
        "checkpoint": {"store": "store"},
    }
    return workspace.write(json.dumps(settings), "recipe.yaml")


class Preempted(Exception):
    """Interrupts a preparation, as the loss of its machine would."""


def prepare_on_new_machine(workspace, recipe, name, *, spoiled=(), lost_after=None):
    """Prepares the data from new copies of the uploads, as a new machine would.

    The files named in `spoiled` are unreadable, and the machine is preempted once `lost_after` files are stored.
    """
    uploads = {}
    for kind, (root, files) in remote.folders_to_upload(Inputs.of(recipe).with_derived_settings(), "key").items():
        uploads[kind] = workspace.folder / name / kind
        uploads[kind].mkdir(parents=True)
        for file in files:
            copy = shutil.copy(file, uploads[kind] / file.relative_to(root))
            if file.name in spoiled:
                copy.write_bytes(b"\0")

    def on_progress(files_stored, *_):
        if files_stored == lost_after:
            raise Preempted

    store = open_store(str(workspace.folder / "store"))
    return remote.prepare_and_store(
        remote.inputs_from_uploads(uploads), store, "run", workspace.folder / name, print, on_progress
    )


def test_finished_files_are_not_read_again_and_the_result_is_the_local_one(workspace, recipe_file):
    recipe, store = load_recipe(recipe_file), open_store(str(workspace.folder / "store"))
    with pytest.raises(Preempted):
        prepare_on_new_machine(workspace, recipe, "first", lost_after=3)
    assert remote.find_remote(store, "run") is None
    summary, local = (
        prepare_on_new_machine(workspace, recipe, "second", spoiled=("a.jsonl", "b.txt")),
        prepare(recipe).summary,
    )
    assert summary == local
    assert (remote.find_remote(store, "run").summary, store.list("run/parts/")) == (summary, [])


def test_a_damaged_part_is_never_used(workspace, recipe_file):
    recipe, store = load_recipe(recipe_file), open_store(str(workspace.folder / "store"))
    with pytest.raises(Preempted):
        prepare_on_new_machine(workspace, recipe, "first", lost_after=1)
    [part] = store.list("run/parts/")
    store.put(part.key, store.get(part.key)[:-30] + bytes(30))
    with pytest.raises(OrchError, match="was damaged, and is removed"):
        prepare_on_new_machine(workspace, recipe, "second")
    assert prepare_on_new_machine(workspace, recipe, "third").info == prepare(recipe).info


def test_a_machine_refuses_data_that_has_changed_meanwhile(workspace, s3_url):
    open_store(s3_url).put("b.jsonl", jsonl(ROWS).encode())
    workdir, _ = remote.folders_to_upload(Inputs.of(workspace.recipe(s3_url)), "key-of-a-bucket")["workdir"]
    assert len(remote.inputs_from_uploads({"workdir": workdir}).feeds[0].train) == 1
    open_store(s3_url).put("a.jsonl", jsonl(ROWS).encode())
    with pytest.raises(InputError, match="has changed since"):
        remote.inputs_from_uploads({"workdir": workdir})


@pytest.mark.slow
def test_the_command_prepares_once_and_a_launch_finds_the_result(workspace, recipe_file, monkeypatch):
    from orchestrator.launch.create import create_run
    from orchestrator.launch.prepare import prepare_launch

    local = orch_json("data", recipe_file)
    monkeypatch.setenv("ORCH_CACHE", str(workspace.folder / "other-cache"))
    for _ in range(2):
        assert orch_json("data", recipe_file, "--remote", "--provider", "local") == local
    [run] = orch_json("status", "--store", workspace.folder / "store")["runs"]
    assert (run["state"], len(run["attempts"]), run["run"][:5]) == ("succeeded", 1, "data-")
    monkeypatch.setattr(shared_folders, "GRACE_S", -60)
    assert find_garbage(open_store(str(workspace.folder / "store"))).unused == {}
    monkeypatch.undo()

    monkeypatch.setenv("ORCH_CACHE", str(workspace.folder / "third-cache"))
    launch_plan = prepare_launch(load_recipe(recipe_file), LaunchOptions(provider="local"))
    assert create_run(launch_plan).data.fingerprint == local["fingerprint"]
    assert not list(launch_plan.prepared.folder.glob("*.zst"))


def test_rows_that_cannot_be_read_are_refused_before_anything_is_stored(workspace, recipe_file):
    workspace.write('{"odd": 1}\n', "data.jsonl")
    preparation = RemotePreparation(load_recipe(recipe_file), None, "local", print)
    with pytest.raises(InputError, match=r"data\.jsonl:1: cannot find"):
        preparation.plan()
    assert not preparation.has_run()


def test_a_large_spot_machine_is_chosen_with_on_demand_ones_to_fall_back_on():
    def offer(vcpus, spot, region="r"):
        price = vcpus * (0.015 if spot else 0.045)
        return Offer(
            provider="aws", region=region, instance_type=str(vcpus), vcpus=vcpus, spot=spot, usd_per_hour=price
        )

    offers = [offer(vcpus, spot) for vcpus in (2, 32, 192) for spot in (True, False)]
    work = CpuWork(tokens=10**11, core_s=2e5, download_bytes=3 * 10**11, stored_bytes=0)
    candidates = cpu_candidates(work, offers, Compute(), StoreSite("s3", "r"))
    assert [str(candidate.offer) for candidate in candidates] == ["32 CPUs spot at aws/r", "32 CPUs on-demand at aws/r"]
    assert candidates[0].disk_gb > 1000
    assert default_budget_usd(candidates) > 2 * candidates[1].total_usd() > 2 * candidates[0].total_usd()
    elsewhere = cpu_candidates(work, offers, Compute(), StoreSite("r2"))[0]
    # Uploads to a store at another provider pay for egress.
    assert elsewhere.total_usd() - candidates[0].total_usd() == pytest.approx(440 * 0.09)
    with pytest.raises(OrchError, match=r"compute\.regions"):
        cpu_candidates(work, offers, Compute(regions=["other"]), StoreSite())


def test_the_machine_prepares_pairs_and_leaves_out_what_is_evaluated(workspace):
    pairs = [{"prompt": f"Q{n}", "chosen": "Yes", "rejected": "No"} for n in range(9)]
    workspace.write([{"prompt": "Q1", "completion": "Yes"}], "test.jsonl")
    settings = {"model": str(workspace.model), "objective": "dpo", "data": {"path": str(workspace.write(pairs))}}
    recipe = load_recipe(workspace.write(json.dumps(settings | {"eval": {"path": "test.jsonl"}}), "recipe.yaml"))
    summary = prepare_on_new_machine(workspace, recipe, "only")
    assert summary == prepare(recipe).summary and (summary.info.examples, summary.info.removed) == (8, 1)
