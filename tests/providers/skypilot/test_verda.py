"""Tests Verda's images and disks, through SkyPilot's own client and provisioner."""

from pathlib import Path

import pytest

from orchestrator.providers.bootstrap import watchdog
from orchestrator.providers.skypilot import sdk, task
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.runs.records.offers import Offer
from tests.providers.skypilot import fake_providers
from tests.providers.skypilot.fake_providers import CLUSTER, NAME, PREFIX

pytestmark = pytest.mark.slow
OFFER = Offer(provider="verda", region="FIN-03", instance_type="1L40S.20V", gpu="L40S", gpu_count=1)


@pytest.fixture
def verda(home, monkeypatch):
    with fake_providers.verda(home, monkeypatch) as account:
        account.ssh_keys["key"] = "ssh-ed25519 public"
        yield account


def rent(verda, cluster=CLUSTER, *, spot=False):
    node = {"InstanceType": "1L40S.20V", "ImageId": verda.images[-1], "PublicKey": "ssh-ed25519 public"}
    fake_providers.provision("verda", "FIN-03", node | {"Preemptible": spot}, cluster)
    return verda.instances[-1]


def disks(verda):
    return sorted(disk.name for disk in verda.disks.values())


@pytest.mark.parametrize(
    ("offer", "images_on_sale", "image"),
    [
        (OFFER, None, "24.04.cuda13.0.docker"),
        (OFFER.replace(instance_type="1V100.6V", gpu="V100"), None, "24.04.cuda12.9-v100.docker"),
        (
            OFFER,
            ["26.04.base", "26.04.cuda13.4.docker", "26.04.cuda14.0.cc", "26.04.cuda13.4"],
            "26.04.cuda13.4.docker",
        ),
        (OFFER.replace(instance_type="CPU.4V.16G", gpu="", gpu_count=0), ["24.04.base"], "24.04.base"),
    ],
)
def test_a_launch_names_an_image_that_verda_offers_for_that_machine(
    verda, machine, make_job, offer, images_on_sale, image
):
    verda.images = images_on_sale or verda.images
    assert task.task_config(machine.replace(offer=offer), make_job(), Path())["resources"].get("image_id") == image


def test_the_users_own_choice_of_image_is_kept(verda, machine, make_job, monkeypatch):
    monkeypatch.setenv("SKYPILOT_VERDA_IMAGE_ID", "mine")
    assert "image_id" not in task.task_config(machine.replace(offer=OFFER), make_job(), Path())["resources"]


def test_the_watchdog_deletes_the_disk_permanently(verda, home):
    rent(verda), rent(verda, "theirs")
    fake_providers.on_machine(home)
    api, cluster = watchdog.own_machine("verda")
    api.delete(cluster)
    assert [instance.name for instance in verda.listed()] == disks(verda) == ["theirs-head"]


@pytest.mark.parametrize("fate", ["running", "off", "discontinued", "deleted by SkyPilot"])
def test_a_release_leaves_no_disk_in_the_account_or_its_trash(verda, machine, fate):
    own_instance, _ = rent(verda), rent(verda, "theirs")
    if fate == "deleted by SkyPilot":  # SkyPilot deletes the machine when a launch fails.
        sdk.load().provision.terminate_instances("verda", CLUSTER, {})
    elif fate != "running":
        verda.preempt(own_instance, vanish=fate == "discontinued")
    was_listed = SkyPilotProvider().release(
        machine.replace(offer=OFFER, handle={"name": CLUSTER, "ssh": "192.0.2.1:22"})
    )
    assert was_listed == (fate in ("running", "off"))
    assert [instance.name for instance in verda.listed()] == disks(verda) == ["theirs-head"]


def test_a_preempted_machines_disk_goes_with_it_and_the_users_own_stays(verda):
    for cluster in (CLUSTER, "theirs"):
        verda.preempt(rent(verda, cluster, spot=True))
    assert disks(verda) == ["theirs-head"]


def test_gc_finds_and_removes_detached_and_trashed_disks_of_this_store_alone(verda, monkeypatch):
    monkeypatch.setattr("orchestrator.providers.skypilot.provider.cancel_requests", lambda _: None)
    for prefix in (PREFIX, "orch-ffffff-"):
        verda.preempt(rent(verda, f"{prefix}000001-1234abcd"))
        verda.delete(rent(verda, f"{prefix}000002-1234abcd").id)
    rent(verda)
    orphans = SkyPilotProvider().find(PREFIX, pytest.fail)
    resource_kinds = {orphan.name: orphan.handle.get("leftover") for orphan in orphans}
    assert resource_kinds == {NAME: None, f"{PREFIX}000001": "disk", f"{PREFIX}000002": "disk"}
    for orphan in orphans:
        SkyPilotProvider().release(orphan)
    assert disks(verda) == ["orch-ffffff-000001-1234abcd-head", "orch-ffffff-000002-1234abcd-head"]
