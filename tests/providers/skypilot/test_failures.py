"""Tests how a provider's error is classified, and which other offers it rules out."""

import pytest

from orchestrator.providers.base import LaunchError
from orchestrator.providers.skypilot.failures import (
    classify_boot_failure,
    classify_launch_failure,
    classify_setup_failure,
)
from orchestrator.providers.skypilot.inspection import check_reported
from orchestrator.providers.skypilot.remote import SetupStatus
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import RefusedLaunch, Scope

ORDERED = Offer(
    provider="aws", region="us-east-1", zone="use1-az1", instance_type="g6e.4xlarge", gpu="L40S", spot=True, vcpus=16
)
# Each of these offers differs from the ordered one in the way that its key names.
OTHERS = {
    "smaller": ORDERED.replace(instance_type="g5.xlarge", gpu="A10G", vcpus=4),
    "zone": ORDERED.replace(zone="use1-az2"),
    "family": ORDERED.replace(instance_type="p5.4xlarge", gpu="H100"),
    "market": ORDERED.replace(spot=False, zone=None),
    "region": ORDERED.replace(region="us-west-2", zone="usw2-az1"),
    "provider": ORDERED.replace(provider="verda"),
}
REGION, ACCOUNT = "smaller zone family market", "smaller zone family market region"
GAVE_UP = "ResourcesUnavailableError: Failed to acquire resources in us-east-1a. Try changing resource requirements."


@pytest.mark.parametrize(
    ("message", "kind", "also_ruled_out", "fix"),
    [
        ("An error occurred (InsufficientInstanceCapacity) when calling RunInstances", "capacity", "", ""),
        ("ZONE_RESOURCE_POOL_EXHAUSTED (resource type:pd-balanced)", "capacity", "", ""),
        ("The zone is in state STOCKOUT", "capacity", "", ""),
        ("422 Unprocessable Entity: Size is not available in this region.", "capacity", "", ""),
        ("There are no hosts available for your specified virtual machine.", "capacity", "", ""),
        ("SkyPilot's local server was started without this version of orch, and is busy", "unknown", "", ""),
        ("403 Forbidden", "rejected", "", ""),
        ("An error occurred (RequestLimitExceeded): Request limit exceeded.", "unknown", "", ""),
        ("An error occurred (MaxSpotInstanceCountExceeded)", "quota", "zone", "G and VT Spot Instance Requests"),
        ("(VcpuLimitExceeded): more than your current vCPU limit of 0 allows", "quota", "smaller zone", "16 vCPUs"),
        ("Quota 'GPUS_ALL_REGIONS' exceeded. Limit: 0.0 globally.", "quota", ACCOUNT, "raise"),
        ("Your account balance is too low to rent a pod.", "quota", ACCOUNT, "Add funds"),
        ("An error occurred (AuthFailure) when calling DescribeSubnets", "credentials", REGION, "Enable the region"),
        ("(AuthFailure.ServiceLinkedRoleCreationNotPermitted)", "denied", "smaller zone family region", "aws iam"),
        ("global/invalid-api-key: API key is invalid.", "credentials", ACCOUNT, "orch doctor"),
        ("An error occurred (UnauthorizedOperation) when calling RunInstances", "denied", ACCOUNT, "this right"),
        ("(UnauthorizedOperation) with an explicit deny in a service control policy", "denied", REGION, "policy"),
        ("An error occurred (AccessDenied) when calling CreateRole", "denied", ACCOUNT, "this right"),
        ("An error occurred (PendingVerification) when calling RunInstances", "denied", REGION, "validating"),
        ("global/account-inactive: Your account is currently inactive.", "denied", ACCOUNT, "a way to pay"),
        ("The default VPC in us-east-1 either does not exist or has no subnets.", "rejected", REGION, "name a VPC"),
        ("An error occurred (Unsupported): not supported in your Availability Zone", "rejected", "", ""),
        ("Operating system is not valid for this instance type", "rejected", "zone market region", ""),
        ("Spot pods are no longer offered", "rejected", "smaller zone family region", ""),
        ("Something that nobody has seen before", "rejected", "", ""),
    ],
)
def test_the_providers_own_message_decides_the_kind_and_scope_and_is_shown(message, kind, also_ruled_out, fix):
    error = classify_launch_failure(ORDERED, [f"ClientError: {message}", GAVE_UP])
    refused = RefusedLaunch(offer=ORDERED, kind=error.kind, at=0, scope=error.scope)
    assert (error.kind, error.unconfirmed) == (kind, False)
    assert [name for name, offer in OTHERS.items() if refused.rules_out(offer)] == also_ruled_out.split()
    assert message in str(error)
    assert fix in str(error).removeprefix(message)


def test_skypilots_own_giving_up_is_not_taken_for_a_lack_of_capacity():
    assert classify_launch_failure(ORDERED, [GAVE_UP]).kind == "rejected"


@pytest.mark.parametrize(
    "message", ["ReadTimeout: Read timed out.", "Error: Response cannot be parsed. Status code: 502"]
)
def test_an_unanswered_create_may_yet_succeed(message):
    error = classify_launch_failure(ORDERED, [message, GAVE_UP])
    assert (error.kind, error.unconfirmed) == ("unknown", True)


def test_a_failure_that_any_machine_would_repeat_is_not_blamed_on_the_host():
    assert classify_boot_failure(["CommandError: ssh timed out"]).kind == "bad_host"
    assert classify_boot_failure(["CommandError: docker pull me/x: manifest unknown"]).kind == "setup"
    assert classify_setup_failure("No solution found when resolving dependencies").kind == "setup"
    assert classify_setup_failure("Downloading torch (502.2MiB)\nFailed to build `deepspeed`").kind == "setup"
    assert classify_setup_failure("HTTP status server error (502 Bad Gateway)").kind == "bad_host"
    assert classify_setup_failure("error sending request for url: dns error").kind == "bad_host"


@pytest.mark.parametrize(
    ("self_check", "scope"), [("OSError: RunPod answered 503", None), ("OSError: Denied.", Scope())]
)
def test_only_a_watchdog_that_is_refused_rules_its_provider_out(self_check, scope):
    with pytest.raises(LaunchError, match=self_check) as raised:
        check_reported(ORDERED, SetupStatus("failed", self_check=self_check))
    assert raised.value.scope == scope
