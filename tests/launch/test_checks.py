"""Tests that `orch doctor` finds every fault at once and gives its fix, and that a launch refuses the same faults."""

import os
import threading

import pytest

from orchestrator.launch import checks
from orchestrator.launch.checks import run_checks
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.messages.errors import InputError
from orchestrator.providers.base import Accounts
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.recipe.load import load_recipe
from tests import s3
from tests.data.fake_hub import serving
from tests.support import orch, orch_json


@pytest.fixture
def accounts(monkeypatch):
    """Replaces the lookup of providers' accounts, since whoever runs the tests may have real keys."""
    fake_accounts = Accounts(["runpod"], {})
    monkeypatch.setattr(SkyPilotProvider, "accounts", lambda self, wanted: fake_accounts)
    return fake_accounts


def failures(findings):
    return {finding.check: finding.message for finding in findings if finding.status == "failed"}


def test_a_good_set_up_passes_and_leaves_nothing_in_the_bucket(tiny_recipe, s3_url, accounts, monkeypatch):
    from orchestrator.storage.open import open_store

    s3.use_dedicated_key(monkeypatch)  # moto cannot narrow a key.
    monkeypatch.setattr(checks.shutil, "which", lambda tool: f"/bin/{tool}")
    findings = run_checks(load_recipe(tiny_recipe), store=s3_url)
    assert failures(findings) == {}
    assert {finding.check for finding in findings} == {"providers", "store", "model", "data", "tools", "cache"}
    assert "All 64 rows read as: prompt -> completion." in [finding.message for finding in findings]
    assert not open_store(s3_url).list("")


def test_every_fault_is_found_at_once(tiny_recipe, tiny_model, s3_url, accounts, monkeypatch, tmp_path):
    accounts.ready.clear()
    accounts.problems["runpod"] = "run `runpod config`"
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "sums.jsonl").write_text('{"text": "ab"}\n{"text": \n')
    with serving(monkeypatch, tmp_path) as hub:
        hub.push("owner/gated", {"config.json": "{}", "model.safetensors": ""}, token="hf_friend")
        recipe = load_recipe(tiny_recipe, ["model=owner/gated", f"tokenizer={tiny_model}", "secrets=NOT_SET_ANYWHERE"])
        failed = failures(run_checks(recipe, store="s3://no-such-bucket/runs"))
    fixes = {
        "providers": "runpod config",
        "store": "Create it",
        "model": "HF_TOKEN",
        "data": "sums.jsonl:2",
        "secrets": "export NOT_SET_ANYWHERE",
        "tools": "ssh and rsync",
    }
    assert {check: fixes[check] in message for check, message in failed.items()} == dict.fromkeys(fixes, True)


def test_the_cloud_needs_a_bucket(accounts):
    assert "ORCH_STORE=s3://" in failures(run_checks(None, store="a-folder"))["store"]


def test_remote_data_is_not_downloaded(tiny_recipe, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        hub.push("datasets/owner/open", {"train.jsonl": "{}"})
        hub.push("datasets/owner/gated", {"train.jsonl": "{}"}, token="hf_friend")
        failed = [
            failures(run_checks(load_recipe(tiny_recipe, [f"data.path=owner/{name}"]), provider="local"))
            for name in ("open", "gated")
        ]
    assert (failed[0], "is gated" in failed[1]["data"], hub.downloads) == ({}, True, [])


def test_a_check_that_hangs_is_given_up(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(SkyPilotProvider, "accounts", lambda self, wanted: released.wait(600))
    monkeypatch.setattr(checks, "TIMEOUT_S", 0.1)
    try:
        assert "No answer" in failures(run_checks(None))["providers"]
    finally:
        released.set()


def test_a_missing_requirements_file_of_a_users_script_is_reported(tmp_path):
    (tmp_path / "own.yaml").write_text("command: python train.py\nrequirements: needs.txt")
    failed = failures(run_checks(load_recipe(tmp_path / "own.yaml"), provider="local"))
    assert failed == {"workdir": f"{tmp_path} has no needs.txt. Correct `requirements`."}


@pytest.mark.slow
def test_doctor_reports_its_checks_and_writes_nothing(tiny_recipe, tmp_path):
    before = sorted(os.listdir(tmp_path))
    shown = orch("doctor", tiny_recipe, "--provider", "local", env={"COLUMNS": "80"}, cwd=tmp_path).stdout
    assert "Ready to launch." in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert sorted(os.listdir(tmp_path)) == before
    document = orch_json(
        "doctor", tiny_recipe, "--provider", "local", "--set", "data.path=sum.jsonl", code=1, cwd=tmp_path
    )
    [failure] = [check for check in document["checks"] if check["status"] == "failed"]
    assert (document["ok"], failure["check"]) == (False, "data")
    assert "Did you mean sums.jsonl?" in failure["message"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("requirements: needs.txt", "has no needs.txt"),
        ("requirements: ignored.txt", "ignored or outside"),
        ("workdir: nowhere", "is not a folder"),
        ("secrets: NOT_SET_ANYWHERE", "export NOT_SET_ANYWHERE"),
        ("notify: {webhook: NOT_SET_ANYWHERE}", "notify.webhook must be"),
        ("limits: {deadline: 2020-01-01T00:00Z}", "in the past"),
    ],
)
def test_a_launch_refuses_what_doctor_fails_in_the_same_words(tmp_path, settings, cause):
    (tmp_path / "own.yaml").write_text(f"command: python train.py\n{settings}")
    (tmp_path / ".gitignore").write_text("ignored.txt")
    (tmp_path / "ignored.txt").touch()
    recipe, where = load_recipe(tmp_path / "own.yaml"), {"provider": "local", "store": str(tmp_path / "store")}
    (failure,) = failures(run_checks(recipe, **where)).values()
    with pytest.raises(InputError, match=cause) as refusal:
        prepare_launch(recipe, LaunchOptions(**where))
    assert str(refusal.value) == failure
    assert not (tmp_path / "store").exists()
