"""Sets up the identity that a machine has at its cloud, and checks the permissions that the user needs for that.

The details for each cloud are in aws_identity.py and gcp_identity.py.
"""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from orchestrator.providers.base import LaunchError, PermissionCheck, ProviderError
from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.clouds import AWS_WORKER_ROLE, has_keys
from orchestrator.runs.records.refusals import Scope

# The modules for each provider are imported where they are used, since boto3 is slow to import.

# These values of `remote_identity` are SkyPilot's keywords, and do not name an identity.
_BUILT_IN_IDENTITIES = ("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD")


def configured_identity(provider: str) -> str | None:
    """Returns the identity that the user's SkyPilot settings name for orch's machines, if they name one."""
    setting = sdk.load().skypilot_config.get_nested((provider, "remote_identity"), None)
    if isinstance(setting, list):  # Each entry maps a pattern of cluster names to an identity.
        entries = (pair for entry in setting for pair in entry.items())
        # The made-up name stands for any of orch's machines.
        setting = next((name for pattern, name in entries if fnmatch.fnmatchcase("orch-000000-000000", pattern)), None)
    return str(setting) if setting and str(setting).upper() not in _BUILT_IN_IDENTITIES else None


def aws_instance_role() -> str:
    return configured_identity("aws") or AWS_WORKER_ROLE


def prepare(provider: str, *, supervisor: bool) -> dict[str, Any]:
    """Creates the machine's identity if it is missing, and returns what to add to the `node_config` for it."""
    with _as_launch_errors():
        if provider == "gcp":
            from orchestrator.providers.skypilot import gcp_identity

            account = gcp_identity.service_account(supervisor=supervisor)
            return {
                "serviceAccounts": [{"email": account, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}]
            }
        if provider == "aws" and not configured_identity("aws"):
            from orchestrator.credentials.aws_roles import AwsAccount
            from orchestrator.providers.skypilot import aws_identity

            aws_identity.make_worker_role(AwsAccount.default())
    return {}


def policies(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Returns the user's least-privilege policy at each named cloud, or else at each cloud whose keys are here.

    The keys need not have any permissions yet.
    """
    from orchestrator.credentials.policies import policy_document
    from orchestrator.providers.skypilot import aws_identity, gcp_identity

    makers = {
        "aws": lambda: policy_document(aws_identity.user_statements(aws_instance_role())),
        "gcp": gcp_identity.user_role,
    }
    return {name: make() for name, make in makers.items() if (name in names if names else has_keys(name))}


def check_permissions(names: Sequence[str]) -> list[PermissionCheck]:
    from orchestrator.providers.skypilot import aws_identity

    rights = aws_identity.check_permissions(aws_instance_role()) if "aws" in names else []
    return [*rights, *(_check_gcp_permissions() if "gcp" in names else ())]


def _check_gcp_permissions() -> Iterator[PermissionCheck]:
    from orchestrator.credentials.aws_roles import RoleDenied
    from orchestrator.providers.skypilot import gcp_identity

    try:
        yield PermissionCheck(f"the service account {gcp_identity.service_account(supervisor=True)}")
    except RoleDenied as error:
        yield PermissionCheck("GCP's service accounts", str(error))
    lacking = gcp_identity.lacking_permissions()
    for name in gcp_identity.user_role()["includedPermissions"]:
        # This is only a warning, since SkyPilot's own check has passed. Either only a part of orch needs the
        # permission, or it is granted on a resource within the project.
        yield PermissionCheck(
            name, f"Your GCP account lacks {name} in this project." if name in lacking else None, needed=False
        )


@contextmanager
def _as_launch_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    from orchestrator.credentials.aws_roles import RoleDenied

    try:
        yield
    except RoleDenied as error:
        raise LaunchError("denied", str(error), scope=Scope()) from error
    except (BotoCoreError, ClientError, ProviderError) as error:
        raise LaunchError("unknown", f"Could not set up the machine's identity: {error}") from error
