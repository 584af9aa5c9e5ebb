"""Tests keys, roles and policies at AWS, against moto, which validates and evaluates each policy that is stored."""

import json
import re
import shlex
import subprocess
import sys

import boto3
import pytest

from orchestrator.credentials import supervisor_keys, worker_keys
from orchestrator.credentials.aws_roles import AwsAccount, RoleDenied
from orchestrator.credentials.worker_keys import WorkerKeys
from orchestrator.doctor.least_policy import least_policies
from orchestrator.launch.checks import check_key_outlasts_script
from orchestrator.messages.errors import OrchError
from orchestrator.providers.skypilot import aws_identity, secrets
from orchestrator.storage import temporary_keys
from orchestrator.storage.base import StoreDenied
from orchestrator.storage.open import open_store
from orchestrator.storage.probe import probe
from tests.cloud.aws_api import BUCKET
from tests.cloud.aws_iam import ROLE_KEY_ID, SSO_KEY_ID, USER_KEY_ID
from tests.cloud.catalog import LISTINGS
from tests.credentials.key_rights import ATTEMPT, as_worker, on_machine, rights, stored_run
from tests.s3 import is_refused

pytestmark = pytest.mark.slow
URL = f"s3://{BUCKET}/runs"
STORE_ONLY = {"Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}]}


@pytest.fixture(autouse=True)
def _each_test_has_a_new_account(monkeypatch):
    monkeypatch.setattr(worker_keys, "_fallback_keys", {})
    monkeypatch.setattr("orchestrator.providers.skypilot.identities.configured_identity", lambda provider: None)


def sign_on(monkeypatch):
    """Replaces the user's lasting key with the temporary key of a single sign-on."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", SSO_KEY_ID)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-a-single-sign-on")


def printed_policy():
    """Returns the policy that `orch doctor --policy` prints for AWS."""
    return least_policies(None, URL, "aws")["aws"]


def actions_of(policy):
    return {action for statement in policy["Statement"] for action in statement["Action"]}


@pytest.mark.parametrize(("signed_on", "lifetime_h"), [(False, 12), (True, 1)])
def test_least_privilege_a_lasting_key_and_a_single_sign_on_both_mint_a_runs_key(
    aws, monkeypatch, signed_on, lifetime_h
):
    boto3.client("s3").create_bucket(Bucket="models")
    if signed_on:
        sign_on(monkeypatch)
    store = open_store(URL)
    spec = stored_run(store, "mine", recipe={"model": "s3://models/base"})
    assert "also in models" in worker_keys.describe_key(store, spec)
    with as_worker(store, spec):
        assert temporary_keys.held_keys().lifetime_s == pytest.approx(lifetime_h * 3600, rel=0.05)
        assert [rights(URL, key) for key in ("mine/checkpoints/x", "mine/run.json", "other/x")] == ["rwl", "rl", ""]
        assert [rights("s3://models", f"{name}/config.json") for name in ("base", "secret")] == ["rl", ""]
        key = temporary_keys.held_keys().keys[0]
    stolen = boto3.Session(key.access_key, key.secret_key, key.token, "us-east-1")
    assert is_refused(stolen.client("ec2"), "describe_instances")
    for role in boto3.client("iam").list_roles()["Roles"]:
        assert is_refused(stolen.client("sts"), "assume_role", RoleArn=role["Arn"], RoleSessionName="wider")


def test_least_privilege_a_key_that_mints_nothing_is_refused_unless_it_is_a_dedicated_key(aws, monkeypatch):
    aws.iam.user_policy = STORE_ONLY
    spec = stored_run(open_store(URL), "mine")
    monkeypatch.setenv("ORCH_STORE_ACCESS_KEY_ID", USER_KEY_ID)
    monkeypatch.setenv("ORCH_STORE_SECRET_ACCESS_KEY", aws.api_key)
    # The same key also rents machines, so it is not a dedicated key.
    with pytest.raises(OrchError, match=r"(?s)GetFederationToken.*aws iam create-access-key"):
        WorkerKeys(open_store(URL), spec, ATTEMPT).env()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert WorkerKeys(open_store(URL), spec, ATTEMPT).env()["ORCH_STORE_SECRET_ACCESS_KEY"] == aws.api_key


def test_least_privilege_a_script_that_an_expiry_could_stop_must_be_detached(aws, monkeypatch):
    store = open_store(URL)
    spec = stored_run(store, "mine", recipe={"command": "python train.py"})
    long, short = (spec.replace(candidates=(spec.candidates[0].replace(work_hours=hours),)) for hours in (5, 0.2))
    check_key_outlasts_script(store, long, detach=False)
    assert secrets.describe_secrets(long, store)
    sign_on(monkeypatch)
    with pytest.raises(OrchError, match="Add --detach"):
        check_key_outlasts_script(store := open_store(URL), long, detach=False)
    with pytest.raises(OrchError, match="Set a lasting, dedicated key"):
        check_key_outlasts_script(store, long.replace(group="rates"), detach=False)
    check_key_outlasts_script(store, long, detach=True)
    check_key_outlasts_script(store, short, detach=False)
    check_key_outlasts_script(store, long.replace(is_bench_trial=True), detach=False)
    assert secrets.describe_secrets(long, store, detach=True) and secrets.describe_secrets(short, store)


def test_a_new_roles_policy_may_reach_s3_late(aws, monkeypatch):
    sign_on(monkeypatch)
    store = open_store(URL)
    denials, call = [StoreDenied("Not yet.")], store.call

    def deny_first_probe(key, *rest):
        if key.endswith("inside/probe") and denials:
            raise denials.pop()
        return call(key, *rest)

    monkeypatch.setattr(store, "call", deny_first_probe)
    assert worker_keys.fallback_key(store) is None and not denials


def test_the_commands_in_a_refusal_make_the_role_that_was_missing(aws):
    account = AwsAccount.default()
    aws.iam.user_policy, everything = STORE_ONLY, aws.iam.user_policy
    with pytest.raises(RoleDenied) as refusal:
        aws_identity.make_worker_role(account)
    aws.iam.user_policy = everything
    for command in re.findall(r"^  aws (.*)$", str(refusal.value), re.MULTILINE):
        subprocess.run([sys.executable, "-m", "awscli", *shlex.split(command)], check=True, capture_output=True)
    assert account.has_role(aws_identity.WORKER_ROLE)


@pytest.mark.parametrize("signed_on", [False, True])
def test_least_privilege_a_supervisor_renews_its_roles_without_the_users_key(aws, tmp_path, monkeypatch, signed_on):
    if signed_on:
        sign_on(monkeypatch)
    aws.iam.longest_session_s = 1800  # This makes a renewal due at once.
    spec = stored_run(open_store(URL), "mine", provider="aws")
    sent = secrets.for_supervisor(spec, open_store(URL))
    assert aws.api_key not in str(sent)
    for path, text in sent.files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    with on_machine(sent.env | {"AWS_CONFIG_FILE": str(tmp_path / ".aws/config")}):
        for _ in range(3):
            before = set(aws.iam.sessions)
            for path in tmp_path.glob(".aws/orch-sessions/*.json"):
                supervisor_keys.renew_session(path)
            for key_id in before:  # The earlier sessions are removed, as if they had expired.
                del aws.iam.sessions[key_id]
        store = open_store(URL)
        assert probe(store) == []
        assert rights(f"s3://{BUCKET}", "private/x") == ""
        renting = boto3.Session()
        assert not is_refused(renting.client("ec2"), "describe_instances")
        assert is_refused(renting.client("iam"), "create_role", RoleName="orch-mine", AssumeRolePolicyDocument="{}")
        with as_worker(store, spec):
            assert [rights(URL, key) for key in ("mine/checkpoints/x", "other/x")] == ["rwl", ""]


def test_least_privilege_a_workers_role_deletes_its_own_machine_and_nothing_more(aws):
    aws_identity.make_worker_role(AwsAccount.default())
    listing = next(listing for listing in LISTINGS if (listing.provider, listing.region) == ("aws", "us-east-1"))
    own_instance, sibling = (aws.add_orphan(f"orch-aaaaaa-{name}", listing) for name in ("own", "sibling"))
    own_instance.request["IamInstanceProfile.Name"] = aws_identity.WORKER_ROLE.name
    machine = boto3.Session(ROLE_KEY_ID, "any", own_instance.id, "us-east-1")
    assert is_refused(machine.client("ec2"), "terminate_instances", InstanceIds=[sibling.id])
    assert is_refused(machine.client("ec2"), "create_security_group", GroupName="open", Description="open")
    assert is_refused(machine.client("s3"), "list_objects_v2", Bucket=BUCKET)
    machine.client("ec2").terminate_instances(InstanceIds=[own_instance.id])
    assert aws.listed() == [sibling]


def test_least_privilege_doctor_passes_with_the_printed_policy_which_later_omits_the_set_up_rights(aws):
    aws.iam.user_policy = {"Statement": []}
    aws.iam.user_policy = first = printed_policy()
    assert not [right for right in aws_identity.check_permissions("orch-worker") if right.problem]
    supervisor_keys.for_store(open_store(URL), None)

    aws.iam.user_policy = later = printed_policy()
    backend = aws._backend("iam", "global")
    for number, policy in enumerate((first, later)):  # Moto refuses a document that IAM would refuse.
        backend.create_policy("", "/", json.dumps(policy), f"orch-{number}", [])
        assert len(json.dumps(policy, separators=(",", ":"))) <= 6144  # IAM takes no longer managed policy.
        assert "kms:Decrypt" in actions_of(policy)  # A session has no right that its user lacks.
    assert {"iam:CreateRole", "iam:PutRolePolicy"} <= actions_of(first) - actions_of(later)
    assert not [action for action in actions_of(first) if "*" in action]
    assert not [right for right in aws_identity.check_permissions("orch-worker") if right.problem]
    assert probe(open_store(URL)) == [] and worker_keys.fallback_key(open_store(URL)) is None


def test_least_privilege_doctor_notices_the_lack_of_any_right_to_rent(aws):
    def problems_without(actions):
        aws.iam.user_policy = {
            "Statement": [*full_policy["Statement"], {"Effect": "Deny", "Action": actions, "Resource": "*"}]
        }
        return " ".join(right.problem or "" for right in aws_identity.check_permissions("orch-worker"))

    aws_identity.check_permissions("orch-worker")
    full_policy = least_policies(None, "folder", "aws")["aws"]
    within_a_launch = ["ec2:CreateTags", "iam:PassRole"]
    # Two rights are left out. Reading a role's policy only explains a refusal. The fake AWS checks the policy for a
    # deletion only if the machine exists, so that right is denied through `aws.denied`.
    checked_alone = sorted(actions_of(full_policy) - {*within_a_launch, "iam:GetRolePolicy", "ec2:TerminateInstances"})
    aws.denied = {(USER_KEY_ID, "TerminateInstances")}
    problems = problems_without(checked_alone)
    assert [action for action in (*checked_alone, "ec2:TerminateInstances") if action not in problems] == []
    assert [action for action in within_a_launch if action not in problems_without([action])] == []
