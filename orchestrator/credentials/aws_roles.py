"""Creates orch's IAM roles in an AWS account, and assumes them."""

import hashlib
import json
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import boto3
from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from orchestrator.credentials.policies import (
    KMS_THROUGH_S3,
    Statement,
    allow,
    policy_json,
    scope_statements,
    store_statements,
)
from orchestrator.credentials.scope import Grant
from orchestrator.messages.errors import OrchError

SESSION_S = 3600  # AWS allows no longer session when one role is assumed from another, as happens with single sign-on.
PROPAGATION_S = 60  # A new role takes some seconds to be known throughout AWS.
_NEW_PROFILE_S = 15  # EC2 refuses an instance profile for about this long after it is made.
_SPOT_SERVICE = "spot.amazonaws.com"  # An account cannot rent spot machines until this service has a role in it.
_DENIALS = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation")
_CLIENT_CONFIG = Config(connect_timeout=10, read_timeout=20, retries={"total_max_attempts": 3, "mode": "standard"})


class RoleDenied(OrchError):
    """The user's credentials may not create or use a role. The message says how to get the permission or the role."""


@dataclass(frozen=True)
class Role:
    """An IAM role, with the statements of its inline policy."""

    name: str
    statements: Sequence[Statement]
    # If true, EC2 instances assume the role. Otherwise the account's own users and roles do.
    for_instances: bool = False

    @property
    def arn(self) -> str:
        """The role's ARN as a policy names it, with wildcards for the partition and the account."""
        return f"arn:*:iam::*:role/{self.name}"


def renewable_role(name: str, statements: Sequence[Statement]) -> Role:
    """Returns a role whose session can assume the role again, and so can be renewed without the user's keys."""
    return Role(name, [*statements, allow(["sts:AssumeRole", "iam:GetRolePolicy"], Role(name, ()).arn)])


def store_role(path: str, partition: str) -> Role:
    """Returns the role that can read and write the store at BUCKET/FOLDER/."""
    name = f"orch-store-{hashlib.sha256(path.encode()).hexdigest()[:12]}"
    return renewable_role(name, [*store_statements(path, partition), KMS_THROUGH_S3])


def error_code(error: BaseException) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, ClientError) else ""


def is_denial(error: BaseException) -> bool:
    return error_code(error) in _DENIALS


class AwsAccount:
    """The AWS account to which a boto3 session belongs. Its methods raise RoleDenied, or boto3's own errors."""

    def __init__(self, session: boto3.Session) -> None:
        self._session, self.region = session, session.region_name or "us-east-1"
        self.partition = session.get_partition_for_region(self.region)

    @classmethod
    def default(cls) -> "AwsAccount":
        """Returns the account that rents machines, whose credentials are found as the AWS CLI finds them."""
        return cls(boto3.Session())

    def client(self, service: str, region: str | None = None) -> Any:
        return self._session.client(service, region or self.region, config=_CLIENT_CONFIG)  # type: ignore[call-overload]

    @cached_property
    def id(self) -> str:
        return str(self.client("sts").get_caller_identity()["Account"])

    def has_role(self, role: Role) -> bool:
        """Returns whether the role exists. It counts only once the last step of `create_role` is done."""
        if not role.for_instances:
            return self._has_policy(role, "orch")
        profile = self._get_or_none("get_instance_profile", InstanceProfileName=role.name)
        return bool(profile and profile["InstanceProfile"]["Roles"])

    def create_role(self, role: Role) -> None:
        """Creates the role with its policy, and with an instance profile if the role is for instances."""
        principal = {"Service": "ec2.amazonaws.com"} if role.for_instances else {"AWS": self._arn("root")}
        trust = policy_json([{"Effect": "Allow", "Principal": principal, "Action": "sts:AssumeRole"}])
        steps = [
            ("create_role", {"RoleName": role.name, "AssumeRolePolicyDocument": trust}),
            self._put_policy_step(role, "orch", role.statements),
        ]
        if role.for_instances:
            steps += [
                ("create_instance_profile", {"InstanceProfileName": role.name}),
                ("create_service_linked_role", {"AWSServiceName": _SPOT_SERVICE}),
                ("add_role_to_instance_profile", {"InstanceProfileName": role.name, "RoleName": role.name}),
            ]
        self._run_steps(
            steps,
            f"Your AWS key may not set up the IAM role {role.name}. Give it the policy that "
            "`orch doctor --policy` prints, or have an administrator run:",
        )
        time.sleep(_NEW_PROFILE_S if role.for_instances else 0)

    def statements_to_use(self, roles: Sequence[Role]) -> list[Statement]:
        """Returns the statements that the user's key needs to use these roles, and to create those that are missing."""
        assumed = [role.arn for role in roles if not role.for_instances]
        statements = [allow(["sts:AssumeRole", "iam:GetRolePolicy"], assumed)]
        try:
            missing = [role for role in roles if not self.has_role(role)]
        except (BotoCoreError, ClientError):
            missing = list(roles)
        if missing:
            statements.append(allow(["iam:CreateRole", "iam:PutRolePolicy"], [role.arn for role in missing]))
        for role in (role for role in missing if role.for_instances):
            profile, spot = f"arn:*:iam::*:instance-profile/{role.name}", {"iam:AWSServiceName": _SPOT_SERVICE}
            statements.append(allow(["iam:CreateInstanceProfile", "iam:AddRoleToInstanceProfile"], profile))
            statements.append(allow(["iam:CreateServiceLinkedRole"], StringEquals=spot))
        return self.in_partition(statements)

    def let_read(self, role: Role, buckets: Sequence[str]) -> None:
        """Lets a store's role read the buckets that hold a run's model or data."""
        for bucket in buckets:
            if not self._has_policy(role, name := f"read-{bucket}"):
                self._run_steps(
                    [self._put_policy_step(role, name, scope_statements([Grant(f"{bucket}/")], self.partition))],
                    f"Your AWS key may not let the IAM role {role.name} read {bucket}. Have an administrator run:",
                )

    def assume(self, role: Role, session_name: str, policy: str | None = None) -> dict[str, Any]:
        """Returns STS's `Credentials`, narrowed by `policy`. The role is made first if it is missing."""
        try:
            return self.assume_existing(role.name, session_name, policy)
        except RoleDenied:
            if self.has_role(role):
                raise
        self.create_role(role)
        retrying = Retrying(
            retry=retry_if_exception_type(RoleDenied),
            stop=stop_after_delay(PROPAGATION_S),
            wait=wait_fixed(2),
            reraise=True,
        )
        return retrying(self.assume_existing, role.name, session_name, policy)

    def assume_existing(self, name: str, session_name: str, policy: str | None = None) -> dict[str, Any]:
        request = {"RoleArn": self._arn(f"role/{name}"), "RoleSessionName": session_name, "DurationSeconds": SESSION_S}
        try:
            return dict(
                self.client("sts").assume_role(**request, **({"Policy": policy} if policy else {}))["Credentials"]
            )
        except ClientError as error:
            if not is_denial(error):
                raise
            raise RoleDenied(
                f"Your AWS key may not call sts:AssumeRole on the role {name}. "
                "`orch doctor --policy` prints the policy that allows it."
            ) from error

    def _arn(self, resource: str) -> str:
        return f"arn:{self.partition}:iam::{self.id}:{resource}"

    def in_partition(self, statements: Sequence[Statement]) -> list[Statement]:
        """Returns the statements with this account's partition in place of `arn:*:`, which IAM does not accept."""
        return list(json.loads(json.dumps(statements).replace('"arn:*:', f'"arn:{self.partition}:')))

    def _put_policy_step(self, role: Role, name: str, statements: Sequence[Statement]) -> tuple[str, dict[str, str]]:
        policy = policy_json(self.in_partition(statements))
        return "put_role_policy", {"RoleName": role.name, "PolicyName": name, "PolicyDocument": policy}

    def _has_policy(self, role: Role, name: str) -> bool:
        return self._get_or_none("get_role_policy", RoleName=role.name, PolicyName=name) is not None

    def _get_or_none(self, operation: str, **request: str) -> Any:
        """Makes an IAM request. Returns None if the entity is missing, or if this key may not see it."""
        try:
            return getattr(self.client("iam"), operation)(**request)
        except ClientError as error:
            if error_code(error) == "NoSuchEntity" or is_denial(error):
                return None
            raise

    def _run_steps(self, steps: Sequence[tuple[str, dict[str, str]]], refusal: str) -> None:
        """Makes each IAM request in turn. On a denial, raises RoleDenied with the equivalent AWS CLI commands.

        Each step is idempotent, so two launches can race, and a later launch completes an interrupted one.
        """
        iam = self.client("iam")
        for operation, request in steps:
            try:
                getattr(iam, operation)(**request)
            except ClientError as error:
                if error_code(error) in _ALREADY_DONE_CODES.get(operation, ()):
                    continue
                if not is_denial(error):
                    raise
                commands = "\n".join(f"  {_cli_command(*step)}" for step in steps)
                raise RoleDenied(f"{refusal}\n{commands}") from error


_ALREADY_DONE_CODES = {
    "create_role": ("EntityAlreadyExists",),
    "create_instance_profile": ("EntityAlreadyExists",),
    "create_service_linked_role": ("InvalidInput",),
    "add_role_to_instance_profile": ("LimitExceeded",),
}


def _cli_command(operation: str, request: dict[str, str]) -> str:
    options = (word for name, value in request.items() for word in (f"--{xform_name(name, '-')}", value))
    return shlex.join(["aws", "iam", operation.replace("_", "-"), *options])
