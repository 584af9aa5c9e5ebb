"""Creates the service accounts of machines at GCP with `gcloud`, and lists what the user's own account needs there."""

import importlib
import json
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from orchestrator.credentials.aws_roles import RoleDenied
from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import sdk

WORKER, SUPERVISOR = "orch-worker", "orch-supervisor"
_DELETE_PERMISSIONS = (
    "compute.instances.delete",
    "compute.instances.get",
    "compute.instances.list",
    "compute.zoneOperations.get",
)
# This IAM condition limits a worker's role to the instances that orch has named.
_ONLY_ORCH_INSTANCES = (
    'resource.type != "compute.googleapis.com/Instance" || '
    'resource.name.extract("/instances/{name}").startsWith("orch-")'
)
# A launch needs these beyond the list that SkyPilot checks. Only a cluster needs the networks and resource policies.
_LAUNCH_PERMISSIONS = (
    *("compute.disks.setLabels", "compute.instances.setMetadata", "compute.instances.setTags"),
    *("compute.networks.create", "compute.networks.delete", "compute.networks.updatePolicy", "compute.firewalls.list"),
    *("compute.subnetworks.create", "compute.subnetworks.delete"),
    *("compute.resourcePolicies.create", "compute.resourcePolicies.get", "compute.resourcePolicies.use"),
)
_SETUP_PERMISSIONS = (
    *("iam.roles.create", "iam.serviceAccounts.create", "iam.serviceAccounts.getIamPolicy"),
    *("iam.serviceAccounts.setIamPolicy", "resourcemanager.projects.setIamPolicy"),
)
_CALL_TIMEOUT_S, _PROPAGATION_S = 120, 60


def renting_permissions() -> list[str]:
    """Returns the permissions that renting and deleting machines needs."""
    sdk.load()
    skypilot_permissions = importlib.import_module("sky.clouds.utils.gcp_utils").get_minimal_compute_permissions()
    return sorted({*skypilot_permissions, *_LAUNCH_PERMISSIONS})


def user_role() -> dict[str, Any]:
    """Returns the custom role that the user's account needs, as `gcloud iam roles create --file` reads it."""
    try:
        project = _project()
        is_set_up = {_email(name, project) for name in (WORKER, SUPERVISOR)} <= _bound_accounts(project)
    except (ProviderError, RoleDenied):
        is_set_up = False
    permissions = [*renting_permissions(), "iam.serviceAccounts.actAs", *(() if is_set_up else _SETUP_PERMISSIONS)]
    return {"title": "orch", "stage": "GA", "includedPermissions": sorted(permissions)}


def lacking_permissions() -> list[str]:
    """Returns the permissions of `user_role` that the project does not grant to the user's account."""
    wanted, gcp = user_role()["includedPermissions"], importlib.import_module("sky.adaptors.gcp")

    def granted() -> list[str]:
        projects = gcp.build("cloudresourcemanager", "v1", cache_discovery=False).projects()
        reply = projects.testIamPermissions(resource=_project(), body={"permissions": wanted}).execute()
        return list(reply.get("permissions", []))

    return sorted(set(wanted) - set(sdk.with_timeout(_CALL_TIMEOUT_S, "try the rights of your GCP account", granted)))


def service_account(*, supervisor: bool) -> str:
    """Returns the email address of the workers' or the supervisor's service account, which is created if missing.

    Asking for the supervisor's account also creates the workers' account.
    """
    project = _project()
    bound = _bound_accounts(project)
    for name in (WORKER, SUPERVISOR) if supervisor else (WORKER,):
        if _email(name, project) not in bound:
            _create_service_account(name, project)
    return _email(name, project)


def _create_service_account(name: str, project: str) -> None:
    """Creates the account and its role. The binding to the project comes last, and marks the account as complete."""
    member, role = f"--member=serviceAccount:{_email(name, project)}", name.replace("-", "_")
    permissions = _DELETE_PERMISSIONS if name == WORKER else renting_permissions()
    steps = [
        ["iam", "service-accounts", "create", name],
        ["iam", "roles", "create", role, f"--permissions={','.join(permissions)}"],
    ]
    if name == SUPERVISOR:
        user = "--role=roles/iam.serviceAccountUser"
        steps.append(["iam", "service-accounts", "add-iam-policy-binding", _email(WORKER, project), member, user])
    condition = f"title=orch,expression={_ONLY_ORCH_INSTANCES}" if name == WORKER else "None"
    grant = [member, f"--role=projects/{project}/roles/{role}", f"--condition={condition}"]
    steps = [
        [*step, f"--project={project}"] for step in (*steps, ["projects", "add-iam-policy-binding", project, *grant])
    ]
    # A new account takes some seconds to be known, and a binding fails until then.
    retrying = Retrying(
        retry=retry_if_exception_type(ProviderError),
        stop=stop_after_delay(_PROPAGATION_S),
        wait=wait_fixed(5),
        reraise=True,
    )
    try:
        for step in steps:
            retrying(_gcloud, step)
    except RoleDenied as error:
        commands = "\n".join(f"  {shlex.join(['gcloud', *step])}" for step in steps)
        raise RoleDenied(
            f"Your GCP account may not set up the service account {name}. Give it the role that "
            f"`orch doctor --policy --provider gcp` prints, or have an administrator run:\n{commands}"
        ) from error


def _bound_accounts(project: str) -> set[str]:
    """Returns the accounts that have a role in the project."""
    policy = json.loads(_gcloud(["projects", "get-iam-policy", project, "--format=json"]))
    return {
        member.removeprefix("serviceAccount:")
        for binding in policy.get("bindings", [])
        for member in binding["members"]
    }


def _gcloud(arguments: Sequence[str]) -> str:
    """Runs gcloud and returns its output. Creating something that already exists is not an error."""
    try:
        process = subprocess.run(
            ["gcloud", *arguments, "--quiet"], capture_output=True, text=True, timeout=_CALL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProviderError(f"Could not run gcloud: {error}") from error
    if process.returncode == 0 or "already exists" in process.stderr:
        return process.stdout
    is_denied = "PERMISSION_DENIED" in process.stderr or "does not have permission" in process.stderr
    raise (RoleDenied if is_denied else ProviderError)(f"gcloud failed: {process.stderr.strip():.400}")


def _project() -> str:
    return str(sdk.with_timeout(_CALL_TIMEOUT_S, "find your GCP project", sdk.cloud("gcp").get_project_id))


def _email(name: str, project: str) -> str:
    domain, _, project_name = project.rpartition(":")  # Some old projects are named DOMAIN:NAME.
    return f"{name}@{project_name}{'.' * bool(domain)}{domain}.iam.gserviceaccount.com"
