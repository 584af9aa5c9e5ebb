"""Tests how orch finds the providers whose accounts are ready, and explains how to set up the others."""

import importlib
import subprocess
import sys
import threading

import pytest

from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.accounts import ready_providers


def test_with_no_keys_skypilot_is_not_even_loaded_and_each_provider_has_its_fix(monkeypatch):
    monkeypatch.setattr(sdk, "load", pytest.fail)
    accounts = ready_providers()
    assert not accounts.ready
    assert "`runpod config`" in accounts.problems["runpod"]
    assert "~/.lambda_cloud/lambda_keys" in accounts.problems["lambda"]
    assert "an arbitrary machine at any price" in ready_providers(["vast"]).problems["vast"]


def test_a_nebius_token_alone_is_refused(home):
    (home / ".nebius").mkdir()
    (home / ".nebius/NEBIUS_IAM_TOKEN.txt").touch()
    assert "only 12 hours" in ready_providers(["nebius"]).problems["nebius"]


@pytest.mark.slow
def test_nebius_is_asked_with_the_service_accounts_key_even_if_a_token_lies_beside_it(home, monkeypatch):
    (home / ".nebius").mkdir()
    (home / ".nebius/NEBIUS_IAM_TOKEN.txt").write_text("expired")
    sdk.load()
    nebius = importlib.import_module("sky.adaptors.nebius")
    monkeypatch.setattr(nebius, "_sdk", lambda token, key_path: token or key_path)
    assert nebius.sdk() == "expired"  # With no other key, the token may still delete an orphaned machine.
    (home / ".nebius/credentials.json").write_text("{}")
    assert nebius.sdk() == "~/.nebius/credentials.json"


@pytest.mark.slow
def test_gcps_first_check_has_time_to_enable_its_apis_and_prints_nothing(home, monkeypatch, capsys):
    gcp, with_timeout = sdk.load().clouds.gcp, sdk.with_timeout

    def first_check(*_):
        exec('print("Enabling Compute Engine API...")', vars(gcp))  # SkyPilot's real check prints this too.
        return True, None

    def after_two_minutes(limit_s, what, call):
        return with_timeout(60, what, call) if limit_s > 120 else with_timeout(0, what, threading.Event().wait)

    (home / ".config/gcloud").mkdir(parents=True)
    monkeypatch.setattr(gcp.GCP, "check_credentials", first_check)
    monkeypatch.setattr(sdk, "with_timeout", after_two_minutes)
    assert ready_providers(["gcp"]).ready == ["gcp"]
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_aws_cli_is_found_beside_this_python_and_a_bad_key_is_explained_in_full(home):
    (home / ".aws").mkdir()
    (home / ".aws/credentials").touch()
    show = "from orchestrator.providers.skypilot.accounts import *; print(ready_providers(['aws']).problems['aws'])"
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true"}
    problem = subprocess.check_output([sys.executable, "-c", show], env=env, text=True)
    assert problem.startswith("AWS credentials are not set. Details:")
    assert problem.endswith("To set it up, run `aws configure`\n")


def test_keys_for_another_vendors_bucket_do_not_count_as_an_aws_account(monkeypatch):
    monkeypatch.setattr(sdk, "load", pytest.fail)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "for-the-bucket")
    assert "not set up" in ready_providers(["aws"]).problems["aws"]
