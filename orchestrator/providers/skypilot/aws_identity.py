"""What machines, a detached supervisor and the user's key may do at AWS, and a trial of the user's rights."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.credentials.aws_roles import AwsAccount, Role, RoleDenied, error_code, is_denial, renewable
from orchestrator.credentials.policies import Statement, allow
from orchestrator.providers.base import ProviderError, Right
from orchestrator.providers.skypilot.clouds import AWS_WORKER_ROLE
from orchestrator.system.threads import in_parallel

_INSTANCES, _VOLUMES = "arn:*:ec2:*:*:instance/*", "arn:*:ec2:*:*:volume/*"
_TAG, _OURS = "ray-cluster-name", "orch-*"
_LOOKUPS = (
    *("AvailabilityZones", "Images", "InstanceTypes", "Instances", "Regions", "RouteTables", "SecurityGroups"),
    *("SpotPriceHistory", "Subnets", "Vpcs"),
)
_LAUNCH_PARTS = ("image", "network-interface", "security-group", "spot-instances-request", "subnet", "volume")
_GPU_IMAGES = "/aws/service/deeplearning/"  # AWS publishes the ids of its images for several Blackwell nodes there.
_NO_INSTANCE = "i-0123456789abcdef0"

# An instance's user id ends with its own id. SkyPilot's autodown looks up the rest, and EC2 cannot narrow a listing.
WORKER = Role(
    AWS_WORKER_ROLE,
    [
        allow(["ec2:TerminateInstances"], _INSTANCES, StringLike={"aws:userid": "*:${ec2:InstanceID}"}),
        allow(["ec2:DescribeInstances", "ec2:DescribeSecurityGroups", "ec2:DescribeVpcs"]),
    ],
    for_instances=True,
)


def _renting(instance_role: str) -> list[Statement]:
    return [
        allow([*(f"ec2:Describe{name}" for name in _LOOKUPS), "servicequotas:GetServiceQuota"]),
        allow(["ec2:RunInstances"], _INSTANCES, StringLike={f"aws:RequestTag/{_TAG}": _OURS}),
        allow(["ec2:RunInstances"], [f"arn:*:ec2:*:*:{part}/*" for part in _LAUNCH_PARTS]),
        allow(["ec2:CreateTags"], [_INSTANCES, _VOLUMES], StringEquals={"ec2:CreateAction": "RunInstances"}),
        allow(["ec2:CreateTags", "ec2:TerminateInstances"], _INSTANCES, StringLike={f"ec2:ResourceTag/{_TAG}": _OURS}),
        allow(["ec2:CreateSecurityGroup", "ec2:AuthorizeSecurityGroupIngress", "ec2:AuthorizeSecurityGroupEgress"]),
        allow(["ssm:GetParameters"], f"arn:*:ssm:*::parameter{_GPU_IMAGES}*"),
        allow(["iam:GetInstanceProfile"], f"arn:*:iam::*:instance-profile/{instance_role}"),
        allow(["iam:PassRole"], Role(instance_role, ()).arn),
    ]


def supervisor_role(instance_role: str) -> Role:
    """`instance_role` is the one that it gives to its workers."""
    suffix = "" if instance_role == WORKER.name else f"-{instance_role}"
    return renewable(f"orch-supervisor{suffix}"[:64], _renting(instance_role))


def make_worker_role(account: AwsAccount) -> None:
    if not account.has(WORKER):
        account.make(WORKER)


def user_statements(instance_role: str) -> list[Statement]:
    account, roles = AwsAccount.default(), [supervisor_role(instance_role), *[WORKER] * (instance_role == WORKER.name)]
    return [*account.in_partition(_renting(instance_role)), *account.statements_to_use(roles)]


def try_rights(instance_role: str) -> list[Right]:
    """EC2's rights are tried by dry runs. Those of IAM are tried by making the roles, where they are missing."""
    account = AwsAccount.default()
    try:
        roles = list(_try_roles(account, instance_role))
        return [*in_parallel(lambda trial: _tried(*trial), _trials(account, instance_role)), *roles]
    except (BotoCoreError, ClientError) as error:
        raise ProviderError(f"Could not try the rights of your AWS key: {error}") from error


def _try_roles(account: AwsAccount, instance_role: str) -> Iterator[Right]:
    supervisor = supervisor_role(instance_role)
    steps: dict[str, Callable[[], object]] = {supervisor.name: partial(account.assume, supervisor, "orch-doctor")}
    if instance_role == WORKER.name:
        steps[WORKER.name] = partial(make_worker_role, account)
    for name, step in steps.items():
        try:
            step()
            yield Right(f"the role {name}")
        except RoleDenied as error:
            only_detach = name == supervisor.name
            yield Right(f"the role {name}", "For --detach: " * only_detach + str(error), needed=not only_detach)


def _trials(account: AwsAccount, instance_role: str) -> list[tuple[str, Callable[[], object]]]:
    ec2, iam, quotas, ssm = map(account.client, ("ec2", "iam", "service-quotas", "ssm"))
    vpc = _first(ec2.describe_vpcs, "Vpcs", "VpcId") or "vpc-0123456789abcdef0"
    group = _first(ec2.describe_security_groups, "SecurityGroups", "GroupId") or "sg-0123456789abcdef0"
    rule = {"GroupId": group, "IpPermissions": [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}]}
    tags = [{"Key": _TAG, "Value": "orch-doctor"}]
    linux = partial(
        ec2.describe_images, Owners=["amazon"], Filters=[{"Name": "name", "Values": ["al2023-ami-2*x86_64"]}]
    )
    launch = {
        "ImageId": _first(linux, "Images", "ImageId") or "ami-0123456789abcdef0",
        "InstanceType": "m6i.large",
        "MinCount": 1,
        "MaxCount": 1,
        "SubnetId": _first(ec2.describe_subnets, "Subnets", "SubnetId") or "subnet-0123456789abcdef0",
        "IamInstanceProfile": {"Name": instance_role},
        "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}],
    }
    dry_runs: dict[str, dict[str, Any]] = {f"Describe{name}": {} for name in _LOOKUPS} | {
        "DescribeSpotPriceHistory": {"StartTime": datetime.now(UTC)},
        "RunInstances": launch,  # With its role and its tag, this also tries iam:PassRole and ec2:CreateTags.
        "TerminateInstances": {"InstanceIds": [_NO_INSTANCE]},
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


def _first(describe: Callable[[], Any], listing: str, field: str) -> str | None:
    """A denial is let pass here, since the trial of that right reports it."""
    try:
        return next((str(each[field]) for each in describe()[listing]), None)
    except ClientError as error:
        if not is_denial(error):
            raise
        return None


def _tried(action: str, call: Callable[[], object]) -> Right:
    """Any answer but a denial shows the right, including that a made-up id names nothing."""
    try:
        call()
    except ClientError as error:
        if is_denial(error):
            return _denied(action, error)
        if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500 or error_code(error) == "AuthFailure":
            raise
    return Right(action)


def _denied(action: str, error: ClientError) -> Right:
    if action == "ec2:TerminateInstances":  # The policy allows it by a tag, which a made-up machine lacks.
        return Right(action, f"A dry run of {action} was refused. `orch doctor --rent` tries it for real.", False)
    said = error.response["Error"].get("Message", "").partition("Encoded authorization")[0].strip()
    needed = action not in ("servicequotas:GetServiceQuota", "ec2:AuthorizeSecurityGroupEgress", "ssm:GetParameters")
    return Right(action, f"Your AWS key lacks {action}. {said:.400}", needed)
