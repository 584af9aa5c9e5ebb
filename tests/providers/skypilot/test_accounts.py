import subprocess
import sys

import pytest

from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.accounts import ready_providers
from orchestrator.providers.skypilot.clouds import unwanted_key_paths


def test_with_no_keys_skypilot_is_not_even_loaded_and_each_provider_has_its_fix(monkeypatch):
    monkeypatch.setattr(sdk, "load", pytest.fail)
    accounts = ready_providers()
    assert not accounts.ready
    assert "`runpod config`" in accounts.problems["runpod"]
    assert "~/.lambda_cloud/lambda_keys" in accounts.problems["lambda"]
    assert "an arbitrary machine at any price" in ready_providers(["vast"]).problems["vast"]


def test_a_nebius_token_alone_is_refused_and_no_machine_keeps_it(home):
    (home / ".nebius").mkdir()
    (home / ".nebius/NEBIUS_IAM_TOKEN.txt").touch()
    assert "only 12 hours" in ready_providers(["nebius"]).problems["nebius"]
    for supervisor in (False, True):
        assert ".nebius/NEBIUS_IAM_TOKEN.txt" in unwanted_key_paths("nebius", supervisor=supervisor)


@pytest.mark.slow
def test_aws_is_found_beside_this_python_and_a_bad_key_is_explained_whole(home):
    (home / ".aws").mkdir()
    (home / ".aws/credentials").touch()
    show = "from orchestrator.providers.skypilot.accounts import *; print(ready_providers(['aws']).problems['aws'])"
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true"}
    said = subprocess.check_output([sys.executable, "-c", show], env=env, text=True)
    assert said.startswith("AWS credentials are not set. Details:")
    assert said.endswith("To set it up, run `aws configure`\n")


def test_keys_for_another_vendors_bucket_are_no_aws_account(monkeypatch):
    monkeypatch.setattr(sdk, "load", pytest.fail)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "for-the-bucket")
    assert "not set up" in ready_providers(["aws"]).problems["aws"]
