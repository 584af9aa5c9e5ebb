"""Tests that a machine at Azure or AWS deletes itself with the narrow identity that its provider gives it."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from botocore.exceptions import ClientError

from orchestrator.providers.bootstrap import watchdog
from orchestrator.providers.bootstrap.nodes import Node, api_of
from tests.providers.skypilot import fake_providers

AZ = """#!/bin/bash
case "$*" in
"account show") [ -s ~/signed-in ] ;;
"login --identity") [ -e ~/no-role ] && echo "No access was configured for the identity" >&2 && exit 1
    echo machine >~/signed-in ;;
*) exit 2 ;;
esac
"""


@pytest.fixture
def azure(home, monkeypatch):
    """Imitates an Azure machine, on which SkyPilot's listing works only once `az` is signed in."""

    def query_instances(*_):
        return {(home / "signed-in").read_text(): (None, None)}

    fake_providers.write_key(home, "bin/az", AZ)
    (home / "bin/az").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    monkeypatch.setitem(sys.modules, "sky.provision", SimpleNamespace(query_instances=query_instances))
    fake_providers.on_machine(home)


@pytest.mark.parametrize(("before", "after"), [("", "machine\n"), ("user", "user")])
def test_least_privilege_an_azure_worker_signs_in_as_itself_and_a_supervisor_stays_the_user(azure, home, before, after):
    if before:
        (home / "signed-in").write_text(before)
    assert watchdog.self_check_problem("azure") is None
    assert (home / "signed-in").read_text() == after


def test_least_privilege_an_azure_identity_without_a_role_fails_the_watchdogs_self_check(azure, home):
    (home / "no-role").touch()
    assert "No access was configured for the identity" in watchdog.self_check_problem("azure")


@pytest.mark.parametrize(("allowed", "deleted"), [("abc", "abc"), ("b", "b"), ("", None)])
def test_least_privilege_an_aws_node_deletes_what_its_role_allows(monkeypatch, allowed, deleted):
    def terminate_instances(InstanceIds, DryRun=False):
        if (refused := not set(InstanceIds) <= set(allowed)) or DryRun:
            code = "UnauthorizedOperation" if refused else "DryRunOperation"
            raise ClientError({"Error": {"Code": code}}, "TerminateInstances")
        gone.extend(InstanceIds)

    api, nodes, gone = api_of("aws", {}), [Node(name, "ours", True) for name in "abc"], []
    monkeypatch.setattr(api, "_ec2", lambda: Mock(terminate_instances=terminate_instances))
    monkeypatch.setattr(api, "nodes", lambda _: nodes)
    for call in (lambda: api.check_may_delete(nodes), lambda: api.delete("ours")):
        if deleted:
            call()
        else:
            with pytest.raises(ClientError, match="UnauthorizedOperation"):
                call()
    assert "".join(gone) == (deleted or "")
