"""Tests which of the user's key files reach a machine, and which identity the machine has in their place."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.providers.base import LaunchError
from orchestrator.providers.skypilot import gcp_identity, identities
from orchestrator.providers.skypilot.clouds import CLOUDS

OFFERED = [name for name, cloud in CLOUDS.items() if not cloud.terms.exclusion_reason]
GCLOUD = """\
import json, pathlib, sys
log = pathlib.Path(__file__).with_name("calls")
calls = [json.loads(line) for line in log.read_text().splitlines()]
if sys.argv[2] == "get-iam-policy":
    members = [call[3].partition("=")[2] for call in calls if call[0] == "projects"]
    print(json.dumps({"bindings": [{"members": members}]}))
elif log.with_name("denied").exists():
    sys.exit("ERROR: (gcloud) PERMISSION_DENIED: Permission denied on resource")
else:
    log.write_text(log.read_text() + json.dumps(sys.argv[1:]) + "\\n")
"""


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    """Returns the files and the identity that a machine would get at each provider, from a dry run of its launch."""
    env = {name: value for name, value in os.environ.items() if not name.endswith("_FILE")}
    env["HOME"] = str(tmp_path_factory.mktemp("home"))
    command = [sys.executable, "-m", "tests.providers.skypilot.dry_launch_keys", *OFFERED]
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads(result.stdout)


def key_files(sent):
    return [path for path in sent["files"] if not path.startswith(("~/.sky/sky_ray.yml", "~/.sky/wheels/"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFERED)
def test_least_privilege_no_other_providers_key_is_ever_copied_to_a_worker(copied, name):
    own_folders, keys = tuple(f"~/{path}/" for path in CLOUDS[name].key_paths), key_files(copied[name])
    assert len(copied[name]["files"]) == len(keys) + 2
    assert all(path.startswith(own_folders) and "IAM_TOKEN" not in path for path in keys)
    assert bool(keys) == (name not in ("aws", "azure", "gcp", "runpod"))


@pytest.mark.slow
def test_least_privilege_machines_at_aws_and_gcp_get_orchs_identity_and_other_clusters_are_left_alone(copied):
    assert copied["aws"]["IamInstanceProfile"] == {"Name": "orch-worker"}
    assert copied["gcp"]["serviceAccounts"] == [{"email": "ours"}]
    assert {"~/.runpod/config.toml", "~/.ssh/sky-cluster-key"} <= set(key_files(copied["someone else's"]))


@pytest.mark.slow
def test_least_privilege_a_supervisor_gets_only_its_runs_providers_keys(copied):
    assert copied["supervisor"] == [".runpod/config.toml", ".verda/config.json"]


@pytest.fixture
def gcloud(tmp_path, monkeypatch):
    """Puts a fake `gcloud` on PATH, and returns a function that lists the changes which it was asked to make."""
    (tmp_path / "gcloud").write_text(f"#!{sys.executable}\n{GCLOUD}")
    (tmp_path / "gcloud").chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(gcp_identity, "_project", lambda: "lab")
    return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


def permissions(calls, role):
    (create,) = (call for call in calls if call[:4] == ["iam", "roles", "create", role])
    return set(create[4].removeprefix("--permissions=").split(","))


def test_least_privilege_a_worker_at_gcp_can_only_list_machines_and_delete_orchs(gcloud):
    for _ in range(2):
        (account,) = identities.prepare("gcp", supervisor=False)["serviceAccounts"]
    assert account["email"] == "orch-worker@lab.iam.gserviceaccount.com"
    assert {
        permission for permission in permissions(gcloud(), "orch_worker") if not permission.endswith((".get", ".list"))
    } == {"compute.instances.delete"}
    (binding,) = (call for call in gcloud() if call[0] == "projects")
    assert 'startsWith("orch-")' in binding[5]


@pytest.mark.slow
def test_a_supervisor_at_gcp_has_every_permission_that_skypilots_check_demands(gcloud):
    before = gcp_identity.user_role()["includedPermissions"]
    (account,) = identities.prepare("gcp", supervisor=True)["serviceAccounts"]
    from sky.clouds.utils.gcp_utils import get_minimal_compute_permissions

    assert account["email"].startswith("orch-supervisor@")
    assert {"serviceusage.services.enable", *get_minimal_compute_permissions()} <= permissions(
        gcloud(), "orch_supervisor"
    )
    assert "resourcemanager.projects.setIamPolicy" in set(before) - set(gcp_identity.user_role()["includedPermissions"])


def test_an_account_that_may_not_make_the_identity_is_skipped_with_the_commands(gcloud, tmp_path):
    (tmp_path / "denied").touch()
    with pytest.raises(LaunchError, match="gcloud iam service-accounts create orch-worker") as refusal:
        identities.prepare("gcp", supervisor=False)
    assert refusal.value.kind == "denied"
