"""Defines what a worker, a detached supervisor and the user's key may do at AWS, and checks the user's permissions."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.credentials.aws_roles import AwsAccount, Role, RoleDenied, error_code, is_denial, renewable_role
from orchestrator.credentials.policies import Statement, allow
from orchestrator.providers.base import PermissionCheck, ProviderError
from orchestrator.providers.skypilot.clouds import AWS_WORKER_ROLE
from orchestrator.system.threads import in_parallel

_INSTANCES, _VOLUMES = "arn:*:ec2:*:*:instance/*", "arn:*:ec2:*:*:volume/*"
_CLUSTER_TAG, _ORCH_CLUSTERS = "ray-cluster-name", "orch-*"
_DESCRIBED_RESOURCES = (
    *("AvailabilityZones", "Images", "InstanceTypes", "Instances", "Regions", "RouteTables", "SecurityGroups"),
    *("SpotPriceHistory", "Subnets", "Vpcs"),
)
_LAUNCH_RESOURCES = ("image", "network-interface", "security-group", "spot-instances-request", "subnet", "volume")
# AWS publishes its image ids under this SSM path. A cluster of Blackwell machines needs one of those images.
_GPU_IMAGES = "/aws/service/deeplearning/"
_MADE_UP_INSTANCE_ID = "i-0123456789abcdef0"

# An instance's `aws:userid` ends with its instance id, so each instance may terminate only itself. SkyPilot's autodown
# needs the Describe actions, which EC2 cannot limit to one resource.
WORKER_ROLE = Role(
    AWS_WORKER_ROLE,
    [
        allow(["ec2:TerminateInstances"], _INSTANCES, StringLike={"aws:userid": "*:${ec2:InstanceID}"}),
        allow(["ec2:DescribeInstances", "ec2:DescribeSecurityGroups", "ec2:DescribeVpcs"]),
    ],
    for_instances=True,
)


def _renting_statements(instance_role: str) -> list[Statement]:
    """Returns the statements that allow renting and deleting orch's machines, which get the role `instance_role`."""
    return [
        allow([*(f"ec2:Describe{name}" for name in _DESCRIBED_RESOURCES), "servicequotas:GetServiceQuota"]),
        allow(["ec2:RunInstances"], _INSTANCES, StringLike={f"aws:RequestTag/{_CLUSTER_TAG}": _ORCH_CLUSTERS}),
        allow(["ec2:RunInstances"], [f"arn:*:ec2:*:*:{resource}/*" for resource in _LAUNCH_RESOURCES]),
        allow(["ec2:CreateTags"], [_INSTANCES, _VOLUMES], StringEquals={"ec2:CreateAction": "RunInstances"}),
        allow(
            ["ec2:CreateTags", "ec2:TerminateInstances"],
            _INSTANCES,
            StringLike={f"ec2:ResourceTag/{_CLUSTER_TAG}": _ORCH_CLUSTERS},
        ),
        allow(["ec2:CreateSecurityGroup", "ec2:AuthorizeSecurityGroupIngress", "ec2:AuthorizeSecurityGroupEgress"]),
        allow(["ssm:GetParameters"], f"arn:*:ssm:*::parameter{_GPU_IMAGES}*"),
        allow(["iam:GetInstanceProfile"], f"arn:*:iam::*:instance-profile/{instance_role}"),
        allow(["iam:PassRole"], Role(instance_role, ()).arn),
    ]


def supervisor_role(instance_role: str) -> Role:
    """Returns the role of a detached supervisor that gives `instance_role` to its workers."""
    suffix = "" if instance_role == WORKER_ROLE.name else f"-{instance_role}"
    return renewable_role(f"orch-supervisor{suffix}"[:64], _renting_statements(instance_role))


def make_worker_role(account: AwsAccount) -> None:
    if not account.has_role(WORKER_ROLE):
        account.create_role(WORKER_ROLE)


def user_statements(instance_role: str) -> list[Statement]:
    """Returns the statements that the user's key needs to rent machines, and to create and use orch's roles."""
    account, roles = (
        AwsAccount.default(),
        [supervisor_role(instance_role), *[WORKER_ROLE] * (instance_role == WORKER_ROLE.name)],
    )
    return [*account.in_partition(_renting_statements(instance_role)), *account.statements_to_use(roles)]


def check_permissions(instance_role: str) -> list[PermissionCheck]:
    """Checks EC2's permissions by dry runs, and IAM's by creating the roles that are missing."""
    account = AwsAccount.default()
    try:
        roles = list(_check_roles(account, instance_role))
        return [*in_parallel(lambda trial: _check_action(*trial), _trial_calls(account, instance_role)), *roles]
    except (BotoCoreError, ClientError) as error:
        raise ProviderError(f"Could not try the rights of your AWS key: {error}") from error


def _check_roles(account: AwsAccount, instance_role: str) -> Iterator[PermissionCheck]:
    supervisor = supervisor_role(instance_role)
    steps: dict[str, Callable[[], object]] = {supervisor.name: partial(account.assume, supervisor, "orch-doctor")}
    if instance_role == WORKER_ROLE.name:
        steps[WORKER_ROLE.name] = partial(make_worker_role, account)
    for name, step in steps.items():
        try:
            step()
            yield PermissionCheck(f"the role {name}")
        except RoleDenied as error:
            only_detach = name == supervisor.name
            yield PermissionCheck(
                f"the role {name}", "For --detach: " * only_detach + str(error), needed=not only_detach
            )


def _trial_calls(account: AwsAccount, instance_role: str) -> list[tuple[str, Callable[[], object]]]:
    """Returns each action that renting needs, with a harmless call that needs the same permission."""
    ec2, iam, quotas, ssm = map(account.client, ("ec2", "iam", "service-quotas", "ssm"))
    vpc = _first_id(ec2.describe_vpcs, "Vpcs", "VpcId") or "vpc-0123456789abcdef0"
    group = _first_id(ec2.describe_security_groups, "SecurityGroups", "GroupId") or "sg-0123456789abcdef0"
    rule = {"GroupId": group, "IpPermissions": [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}]}
    tags = [{"Key": _CLUSTER_TAG, "Value": "orch-doctor"}]
    describe_linux_images = partial(
        ec2.describe_images, Owners=["amazon"], Filters=[{"Name": "name", "Values": ["al2023-ami-2*x86_64"]}]
    )
    launch = {
        "ImageId": _first_id(describe_linux_images, "Images", "ImageId") or "ami-0123456789abcdef0",
        "InstanceType": "m6i.large",
        "MinCount": 1,
        "MaxCount": 1,
        "SubnetId": _first_id(ec2.describe_subnets, "Subnets", "SubnetId") or "subnet-0123456789abcdef0",
        "IamInstanceProfile": {"Name": instance_role},
        "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}],
    }
    dry_runs: dict[str, dict[str, Any]] = {f"Describe{name}": {} for name in _DESCRIBED_RESOURCES} | {
        "DescribeSpotPriceHistory": {"StartTime": datetime.now(UTC)},
        "RunInstances": launch,  # With its role and its tag, this also tries iam:PassRole and ec2:CreateTags.
        "TerminateInstances": {"InstanceIds": [_MADE_UP_INSTANCE_ID]},
        "CreateSecurityGroup": {"GroupName": "orch-doctor", "Description": "A dry run.", "VpcId": vpc},
        "AuthorizeSecurityGroupIngress": rule,
        "AuthorizeSecurityGroupEgress": rule,
    }
    methods = {action: method for method, action in ec2.meta.method_to_api_mapping.items()}
    return [
        *(
            (f"ec2:{action}", partial(getattr(ec2, methods[action]), DryRun=True, **request))
            for action, request in dry_runs.items()
        ),
        ("servicequotas:GetServiceQuota", partial(quotas.get_service_quota, ServiceCode="ec2", QuotaCode="L-3819A6DF")),
        ("ssm:GetParameters", partial(ssm.get_parameters, Names=[f"{_GPU_IMAGES}ami"])),
        ("iam:GetInstanceProfile", partial(iam.get_instance_profile, InstanceProfileName=instance_role)),
    ]


def _first_id(describe: Callable[[], Any], listing: str, field: str) -> str | None:
    """Returns the id of the first resource in a listing.

    A denial gives None, since that action's own check reports it.
    """
    try:
        return next((str(resource[field]) for resource in describe()[listing]), None)
    except ClientError as error:
        if not is_denial(error):
            raise
        return None


def _check_action(action: str, call: Callable[[], object]) -> PermissionCheck:
    """Makes a trial call.

    Any answer but a denial proves the permission, even the error that a made-up id is unknown.
    """
    try:
        call()
    except ClientError as error:
        if is_denial(error):
            return _explain_denial(action, error)
        if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500 or error_code(error) == "AuthFailure":
            raise
    return PermissionCheck(action)


def _explain_denial(action: str, error: ClientError) -> PermissionCheck:
    if action == "ec2:TerminateInstances":  # The policy allows this by a tag, which the made-up instance lacks.
        return PermissionCheck(
            action, f"A dry run of {action} was refused. `orch doctor --rent` tries it for real.", False
        )
    message = error.response["Error"].get("Message", "").partition("Encoded authorization")[0].strip()
    needed = action not in ("servicequotas:GetServiceQuota", "ec2:AuthorizeSecurityGroupEgress", "ssm:GetParameters")
    return PermissionCheck(action, f"Your AWS key lacks {action}. {message:.400}", needed)
