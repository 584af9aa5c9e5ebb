"""Tests that `orch doctor --rent` passes on a sound account, and names what is wrong with a faulty one."""

import pytest

from tests.cloud.aws_iam import ACCOUNT_ID, ROLE_KEY_ID, USER_KEY_ID
from tests.cloud.user import WAIT_TIMEOUT_S

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]


def doctor_failure(cloud, user, *options, stage="rent"):
    """Runs `doctor --rent`, checks that only `stage` fails and that no machine is left, and returns the message."""
    report = user.json("doctor", "--rent", "--yes", *options, code=1)
    (failed,) = (check for check in report["checks"] if check["status"] == "failed")
    assert (report["ok"], failed["check"]) == (False, stage)
    assert not cloud.listed()
    assert ACCOUNT_ID not in str(report)
    return failed["message"]


@pytest.mark.long
def test_aws_passes_and_then_a_denied_launch_is_named(cloud, new_user):
    user = new_user(providers=("aws",), bucket_on_aws=True)
    assert "--yes" in user.orch("doctor", "--rent", code=2)
    assert not cloud.created()

    report = user.json("doctor", "--rent", "--yes")
    stages = [check for check in report["checks"] if "usd" in check or check["check"] == "methods"]
    assert [(stage["check"], stage["status"]) for stage in stages] == [
        (name, "ok") for name in ("rent", "train", "resume", "finish", "delete", "export", "methods")
    ]
    assert len(cloud.created()) == 1
    assert not cloud.listed()
    assert sum(stage.get("usd", 0) for stage in stages) == pytest.approx(cloud.invoice_usd(), rel=0.15)
    assert not [key for key in cloud.aws.objects() if key.startswith("runs/doctor-")]

    cloud.clear()
    cloud.aws.denied = {(USER_KEY_ID, "RunInstances")}
    assert "not authorized to perform: ec2:RunInstances" in doctor_failure(cloud, user, stage="providers")
    assert not cloud.created()


@pytest.mark.long
def test_least_privilege_the_printed_policy_is_enough_for_a_detached_trial(cloud, new_user):
    user = new_user(providers=("aws",), bucket_on_aws=True)
    cloud.aws.iam.user_policy = {"Statement": []}
    cloud.aws.iam.user_policy = user.start("doctor", "--policy").json()
    report = user.json("doctor", "--rent", "--detach", "--yes")
    assert {check["status"] for check in report["checks"] if check["check"] in ("providers", "store")} == {"ok"}
    assert [instance.listing.instance_type for instance in cloud.created()] == ["m6i.large", "g6e.xlarge"]
    assert not cloud.listed()


@pytest.mark.long
def test_at_aws_a_watchdog_without_rights_is_named(cloud, new_user):
    user = new_user(providers=("aws",), bucket_on_aws=True)
    cloud.aws.denied = {(ROLE_KEY_ID, "TerminateInstances")}
    message = doctor_failure(cloud, user)
    assert "watchdog could not delete it" in message
    assert "not authorized to perform: ec2:TerminateInstances" in message
    (machine,) = cloud.created()
    assert not (cloud.disk_of(machine) / "home/.orch-machine/started").exists()


@pytest.mark.long
def test_at_aws_a_wrong_gpu_is_detected_through_its_driver(cloud, new_user):
    user = new_user(providers=("aws",), bucket_on_aws=True)
    cloud.aws.gpu_inside = "Tesla T4"
    assert "should have 1x L40S, but it has 1x Tesla T4" in doctor_failure(cloud, user)
    assert len(cloud.created()) == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"gpu_listed": "GeForce RTX 3090"}, "should have 1x L40S, but it has 1x NVIDIA GeForce RTX 3090"),
        ({"markup": 3}, "should cost $0.86/h, but runpod charges $2.58/h"),
    ],
)
def test_a_machine_listed_with_a_wrong_gpu_or_price_is_released_before_it_boots(cloud, user, fault, cause):
    vars(cloud.runpod).update(fault, boot_s=10 * WAIT_TIMEOUT_S)
    assert cause in doctor_failure(cloud, user, "--provider", "runpod")
    assert len(cloud.created()) == 1


@pytest.mark.long
def test_an_aws_key_that_opens_only_the_bucket_and_a_wrong_verda_key_do_not_count_as_ready(cloud, new_user):
    user = new_user(providers=("aws", "verda", "lambda"), bucket_on_aws=True)

    def provider_messages():
        return [check["message"] for check in user.json("doctor")["checks"] if check["check"] == "providers"]

    ready, rights = provider_messages()
    assert ready == "Ready: lambda, aws, verda." and "has every right" in rights
    cloud.aws.denied, cloud.verda.api_key = {(USER_KEY_ID, "ec2")}, "another"
    ready, aws, verda = provider_messages()
    assert ready == "Ready: lambda."
    assert "not authorized to perform: ec2:DescribeRegions" in aws
    assert "Invalid client id or client secret" in verda
