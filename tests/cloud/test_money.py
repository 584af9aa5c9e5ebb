"""Tests that no machine is forgotten and the budget holds, whichever computer is switched off."""

import re
import subprocess
import time

import pytest

from orchestrator.runs.records.machines import Timeouts
from tests.cloud import leaks
from tests.cloud.aws_iam import ROLE_KEY_ID, SSO_KEY_ID
from tests.cloud.computers import MACHINE_HOME
from tests.cloud.recipes import AWKWARD, write_command_recipe
from tests.cloud.user import WAIT_TIMEOUT_S, has_checkpoint, until

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]


@pytest.mark.long
@pytest.mark.end_to_end
def test_least_privilege_sso_detached_with_no_default_vpc_survives_a_preemption_and_gc_finds_an_orphan(
    cloud, new_user, tmp_path
):
    user = new_user(providers=("aws", "lambda"), bucket_on_aws=True)
    signed_on = f"[default]\naws_access_key_id = {SSO_KEY_ID}\naws_secret_access_key = {cloud.aws.api_key}\n"
    (user.laptop.home / ".aws/credentials").write_text(signed_on + "aws_session_token = of-a-single-sign-on\n")
    cloud.aws.remove_default_vpcs("ours")
    with (user.laptop.home / ".sky/config.yaml").open("a") as config:
        config.write("aws: {vpc_names: ours}\n")
    user.orch("launch", write_command_recipe(tmp_path), "--yes", "--detach")

    def has_saved():
        return any(re.search("checkpoints/.*manifest.json", key) for key in cloud.aws.objects())

    until(lambda: has_saved() or not cloud.listed(), "the script's save")
    # Only the supervisor's machine has the worker's key, and only this laptop has the supervisor's.
    assert f"train.py {AWKWARD}" in user.orch("ssh", "own", "--", 'echo "$(ls) $GREETING"')
    stranger = new_user(providers=("aws",), bucket_on_aws=True)
    assert "Only the computer that started" in stranger.orch("ssh", "own", "--", "true", code=1)
    user.laptop.shut_down()
    supervisor, worker = sorted(cloud.listed(), key=lambda instance: instance.created_at)
    environments = b"".join((process / "environ").read_bytes() for process in leaks.workers_on(worker))
    cloud.preempt(worker)
    until(lambda: not cloud.listed(), "every machine to be gone, including the supervisor's, which deletes itself")

    other = new_user(providers=("aws",), bucket_on_aws=True)  # This laptop's settings name no VPC.
    status = other.json("status", "own")
    assert (supervisor.listing.instance_type, supervisor.spot, worker.spot) == ("m6i.large", False, True)
    assert status["state"] == "succeeded"
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
    assert cloud.created()[-1].listing.zone != worker.listing.zone
    assert f"resumed from step seven with {AWKWARD}" in other.orch("logs", "own")
    assert leaks.in_files(cloud.disk_of(supervisor), [cloud.lambda_.api_key])
    assert not leaks.in_files(cloud.disk_of(supervisor), [cloud.aws.api_key])
    assert not leaks.in_files(cloud.disk_of(worker), [cloud.lambda_.api_key, cloud.aws.api_key])
    assert b"ORCH_MACHINE" in environments
    assert cloud.aws.api_key.encode() not in environments
    # A worker opens the bucket with a key for its run alone, and not with its role.
    assert not cloud.aws.calls[ROLE_KEY_ID, "s3", "PUT"]
    bill = other.json("cost", "own")
    assert bill["storage_usd"] > 0  # The requests to the bucket are billed.
    # The moment of a silent death is known only to half a heartbeat, which is itself 2% of a run this short.
    unknowable_usd = Timeouts().heartbeat_s / 2 / 3600 * worker.usd_per_hour
    # The bill may also count four more seconds of each machine, since AWS gives its launch time in whole seconds, and
    # a deleted machine is billed until the provider's listing has confirmed that it is gone.
    margin_usd = 4 / 3600 * sum(instance.usd_per_hour for instance in cloud.created())
    machines_usd, invoice_usd = bill["total_usd"] - bill["storage_usd"] - bill["transfer_usd"], cloud.invoice_usd()
    assert 0.98 * invoice_usd - unknowable_usd <= machines_usd <= 1.02 * invoice_usd + unknowable_usd + margin_usd

    other_region_listing = next(listing for listing in cloud.aws.listings if listing.region == "us-west-2")
    prefix = worker.name[: len("orch-123456-")]
    _, foreign = (
        cloud.aws.add_orphan(f"{start}0a0a0a-1234abcd", other_region_listing) for start in (prefix, "orch-ffffff-")
    )
    other.orch("gc", "--yes")
    assert cloud.listed() == [foreign]


def test_cancel_after_an_interrupted_launch_outlasts_failing_deletes_and_gc_keeps_other_machines(cloud, user, tmp_path):
    cloud.runpod.boot_s = 10 * WAIT_TIMEOUT_S
    cloud.runpod.deletes_fail = True
    launch = user.start("launch", write_command_recipe(tmp_path), "--yes")
    (machine,) = launch.until(cloud.listed, "the create")
    launch.until(lambda: b"created_at" in cloud.read("runs/_summaries/own.json"), "the machine to be seen")
    launch.interrupt()

    cancel = user.start("cancel", "own", "--json")
    cancel.until(lambda: "may still be billing" in cancel.output, "the warning")
    assert user.json("status", "own")["may_still_be_billing"]
    cloud.runpod.deletes_fail = False
    assert cancel.json()["state"] == "cancelled"
    assert not cloud.listed()
    assert cloud.created() == [machine]
    bill = user.json("cost", "own")
    print(f"bill {bill['total_usd']:.5f}, invoice {cloud.invoice_usd():.5f}")
    # SkyPilot announces a create a moment before it asks, and a deletion is confirmed a moment after it happens.
    assert bill["total_usd"] == pytest.approx(cloud.invoice_usd(), abs=15 / 3600 * machine.usd_per_hour)

    prefix = machine.name[: len("orch-123456-")]
    others = ["orch-ffffff-0a0a0a-1234abcd-head", "notebook"]
    cloud.runpod.graphql_retired = True
    for account, token in ((cloud.runpod, "0a0a0a"), (cloud.lambda_, "0b0b0b")):
        account.boot_s = 10 * WAIT_TIMEOUT_S
        for name in (f"{prefix}{token}-1234abcd-head", *others):
            account.create(name, account.listings[0])
    user.orch("gc", "--yes")
    assert [instance.name for instance in cloud.listed()] == others * 2


def freeze_worker(machine):
    pids = [process.name for process in leaks.workers_on(machine)]
    subprocess.run(machine.host.command(["kill", "-STOP", *pids]), check=True)


@pytest.mark.long
def test_a_laptop_with_a_fast_clock_arms_the_watchdog_within_the_budget_and_another_computer_learns_the_bill(
    cloud, new_user, tmp_path
):
    first, second, budget_usd = new_user(), new_user(), 0.5
    first.clock_fast_s = 840
    launch = first.start("launch", write_command_recipe(tmp_path), "--yes", "--set", f"limits.budget_usd={budget_usd}")
    launch.until(lambda: has_checkpoint(cloud, "own"), "the script's save")
    first.laptop.shut_down()
    # With the worker frozen too, nothing is left but the watchdog. SkyPilot's own way to delete is gone.
    cloud.runpod.graphql_retired = True
    (machine,) = cloud.listed()
    freeze_worker(machine)
    state = cloud.disk_of(machine) / "home/.orch-machine"
    allowed_usd = (float((state / "deadline").read_text()) - machine.created_at) / 3600 * machine.usd_per_hour
    assert budget_usd / 3 < allowed_usd <= budget_usd

    # The deadline is brought forward, to save waiting half an hour for it.
    bring_forward = f"echo {time.time():.0f} > {MACHINE_HOME}/.orch-machine/deadline"
    subprocess.run(machine.host.command(["sh", "-c", bring_forward]))
    until(lambda: not cloud.listed(), "the watchdog to delete its machine")
    assert "its allowance has ended" in (state / "watchdog.log").read_text()
    assert second.json("cancel", "own")["state"] == "cancelled"  # This laptop's SkyPilot never saw the machine.
    bill = second.json("cost", "own")
    print(f"bill {bill}, invoice {cloud.invoice_usd():.5f}")
    assert bill["low_usd"] - 15 / 3600 * machine.usd_per_hour <= cloud.invoice_usd() <= bill["high_usd"]
    assert "nobody saw when it went" in bill["unsure_because"][0]


@pytest.mark.long
def test_another_computer_cancels_a_run_that_fell_back_for_lack_of_funds(cloud, new_user, tmp_path):
    first, second = new_user(), new_user()
    cloud.runpod.refusal = "Your account balance is too low to rent a pod."
    launch = first.start("launch", write_command_recipe(tmp_path), "--yes")
    launch.until(lambda: has_checkpoint(cloud, "own"), "the script's save")
    (machine,) = cloud.listed()
    first.laptop.shut_down()
    assert "balance is too low" in launch.output
    assert machine.listing.provider == "lambda"

    second.orch("cancel", "own")
    assert not cloud.listed()
    assert second.json("status", "own")["state"] == "cancelled"


@pytest.mark.long
@pytest.mark.end_to_end
@pytest.mark.parametrize("stuck", ["booting", "frozen with its laptop off"])
def test_the_invoice_stays_within_a_budget_that_pays_for_little_more_than_a_start(cloud, user, tmp_path, stuck):
    budget_usd, cloud.runpod.boot_s = 0.13, 10 * WAIT_TIMEOUT_S * (stuck == "booting")
    launch = user.start("launch", write_command_recipe(tmp_path), "--yes", "--set", f"limits.budget_usd={budget_usd}")
    (machine,) = launch.until(cloud.listed, "the create")
    if stuck != "booting":
        launch.until(lambda: has_checkpoint(cloud, "own"), "the script's save")
        user.laptop.shut_down()
        freeze_worker(machine)
    until(lambda: not cloud.listed() or cloud.invoice_usd() > budget_usd, "the end of the allowance")
    if stuck == "booting":
        assert "over_budget" in launch.finish(code=1).output
    print(f"invoice {cloud.invoice_usd():.5f}")
    assert cloud.created() == [machine]
    assert cloud.invoice_usd() <= budget_usd
