"""Tests which machines and disks `gc` finds at each provider, from a computer that launched nothing.

Most of these providers' clients are not installed, so each is replaced at the call that would leave this computer.
SkyPilot's own code runs above that wherever it takes part.
"""

import functools
import sys
from types import SimpleNamespace as Record
from unittest.mock import MagicMock, Mock

import pytest

from orchestrator.providers.skypilot import inventory, sdk
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from tests.providers.skypilot.fake_providers import CLUSTER, NAME, PREFIX, write_key

pytestmark = pytest.mark.slow
TAG = "ray-cluster-name"
OTHER_STORE = "orch-ffffff-bbbbbb-1234abcd"


@pytest.fixture
def search(home, monkeypatch):
    """Returns a function that searches with one provider's key, and returns the machines found and the warnings."""
    sdk.load()
    monkeypatch.setattr("orchestrator.providers.skypilot.provider.cancel_requests", lambda _: None)

    def search(provider):
        write_key(home, f"{CLOUDS[provider].key_paths[0]}/.keep")
        warnings = []
        return SkyPilotProvider().find(PREFIX, warnings.append), warnings

    return search


def test_gcp_is_searched_in_every_zone_and_an_orphan_is_deleted_in_its_own(search, monkeypatch):
    instance = {"name": "ours", "labels": {TAG: CLUSTER}, "status": "TERMINATED", "networkInterfaces": [{}] * 5}
    pages = [
        {"items": {"zones/us-east1-b": {"instances": [{"name": "notebook"}, {"labels": {TAG: OTHER_STORE}}]}}},
        {"items": {"zones/a-1-a": {"warning": {}}, "zones/europe-west4-a": {"instances": [instance]}}},
        {"unreachables": ["zones/asia-east1-c"]},
    ]
    requests = [Mock(execute=Mock(return_value=page)) for page in pages]
    instances = Mock(aggregatedList=Mock(return_value=requests[0]))
    instances.aggregatedList_next.side_effect = [*requests[1:], None]
    monkeypatch.setattr("sky.adaptors.gcp.build", lambda *_, **__: Mock(instances=lambda: instances))
    monkeypatch.setattr("sky.clouds.GCP.get_project_id", lambda *_: "project")
    (orphan,), (warning,) = search("gcp")
    assert (orphan.name, orphan.offer.region) == (NAME, "europe-west4")
    assert "zones/asia-east1-c did not answer" in warning

    listed, removed_networks = {("project", "europe-west4-a"): {f"{CLUSTER}-head-0a0a0a0a-compute": instance}}, Mock()
    compute = "sky.provision.gcp.instance_utils.GCPComputeInstance"
    monkeypatch.setattr(f"{compute}.filter", lambda project, zone, *_, **__: dict(listed[project, zone]))
    monkeypatch.setattr(f"{compute}.terminate", lambda project, zone, name: listed[project, zone].pop(name))
    monkeypatch.setattr(f"{compute}.wait_for_operation", Mock())
    monkeypatch.setattr("sky.provision.gcp.config.delete_gpu_direct_vpcs_and_subnets", removed_networks)
    assert SkyPilotProvider().release(orphan)
    removed_networks.assert_called_once_with(CLUSTER, "project", "europe-west4", False)


def test_azures_orphans_are_deleted_with_their_resource_groups_but_never_with_the_users_group(search, monkeypatch):
    def vm(cluster, group):
        path = f"/subscriptions/s/resourceGroups/{group.upper()}/providers/Microsoft.Compute/virtualMachines/vm"
        return Record(id=path, location="eastus", tags=cluster and {TAG: cluster})

    def group(name, state="Succeeded"):
        return Record(name=name, location="eastus", properties=Record(provisioning_state=state))

    shared, empty, being_deleted = (f"{PREFIX}00000{number}-1234abcd" for number in range(3))
    azure, deleted, in_users_group = MagicMock(), set(), Mock()
    azure.virtual_machines.list_all.return_value = [vm(CLUSTER, f"{CLUSTER}-eastus"), vm(shared, "team"), vm(None, "x")]
    azure.resource_groups.list.return_value = [
        *(group(f"{cluster}-eastus") for cluster in (CLUSTER, empty, OTHER_STORE)),
        group(f"{being_deleted}-eastus", "Deleting"),
        group("team"),
    ]
    azure.resource_groups.delete = lambda name, **_: deleted.add(name.lower())
    monkeypatch.setattr("sky.adaptors.azure.get_client", lambda *_: azure)
    monkeypatch.setattr("sky.clouds.Azure.get_project_id", lambda *_: "s")
    monkeypatch.setattr("sky.provision.azure.instance.delete_vm_and_attached_resources", in_users_group)
    orphans, warnings = search("azure")
    resource_kinds = {orphan.handle["name"]: orphan.handle.get("leftover") for orphan in orphans}
    assert (resource_kinds, warnings) == ({CLUSTER: None, shared: None, empty: "resource group"}, [])
    for orphan in orphans:
        SkyPilotProvider().release(orphan)
    assert deleted == {f"{CLUSTER}-eastus", f"{empty}-eastus"}
    in_users_group.assert_called_once_with("s", "TEAM", shared)


def test_a_preempted_nebius_machine_is_found_in_any_project_and_deleted(search, monkeypatch):
    def project(name, region):
        return Record(metadata=Record(id=name), status=Record(region=region))

    def list_instances(project_id):
        if project_id == "locked":
            raise OSError("PERMISSION_DENIED")
        return dict(machines[project_id])

    machines = {
        "first": {"a": {"name": f"{OTHER_STORE}-0a0a-head", "status": "RUNNING"}},
        "second": {"b": {"name": f"{CLUSTER}-9f3c-head", "status": "STOPPED"}},
    }
    pages = {
        "": Record(items=[project("first", "eu-north1"), project("locked", "eu-north1")], next_page_token="more"),
        "more": Record(items=[project("second", "eu-west1")], next_page_token=""),
    }
    service = Record(list=lambda request, **_: pages[request.page_token])
    iam = Record(ProjectServiceClient=lambda _: service, ListProjectsRequest=Record)
    for name, stand_in in {"iam": lambda: iam, "sdk": Mock(), "sync_call": lambda reply: reply}.items():
        monkeypatch.setattr(f"sky.adaptors.nebius.{name}", stand_in)
    monkeypatch.setattr("sky.provision.nebius.utils.list_instances", list_instances)
    monkeypatch.setattr("sky.provision.nebius.utils.remove", machines["second"].pop)
    monkeypatch.setattr("sky.provision.nebius.utils.delete_cluster", Mock())
    monkeypatch.setattr("sky.provision.nebius.instance._cleanup_security_group", Mock())
    (orphan,), (warning,) = search("nebius")
    assert (orphan.name, orphan.offer.region) == (NAME, "eu-west1")
    assert warning == "Could not list the machines of locked at nebius: PERMISSION_DENIED"
    assert SkyPilotProvider().release(orphan)
    assert not machines["second"]


def test_digitaloceans_gpu_droplets_and_unattached_volumes_are_found(search, monkeypatch):
    failed = f"{PREFIX}000001-1234abcd"
    volumes = [
        {"id": "loose", "name": f"{failed}-0a0a-head", "droplet_ids": []},
        {"id": "in use", "name": f"{CLUSTER}-0a0a-head", "droplet_ids": [1]},
        {"id": "theirs", "name": "backup", "droplet_ids": []},
    ]

    def droplets(page, type=None, **_):
        if type == "gpus" and page == 1:
            return {"droplets": [{"name": "notebook"}], "links": {"pages": {"next": "?page=2"}}}
        return {"droplets": [{"name": f"{CLUSTER}-0a0a-head"}] * (type == "gpus"), "links": {}}

    client = Record(droplets=Record(list=droplets), volumes=Mock(list=lambda **_: {"volumes": volumes, "links": {}}))
    monkeypatch.setattr("sky.provision.do.utils.client", lambda: client)
    orphans, _ = search("do")
    assert {orphan.handle["name"]: orphan.handle.get("leftover") for orphan in orphans} == {
        CLUSTER: None,
        failed: "disk",
    }
    SkyPilotProvider().release(orphans[1])
    client.volumes.delete.assert_called_once_with("loose")


def test_oci_is_searched_in_every_subscribed_region(search, monkeypatch):
    def search_resources(region, _):
        return Record(data=[Record(freeform_tags={TAG: CLUSTER if region == "far" else OTHER_STORE})])

    oci = MagicMock()
    oci.get_identity_client().list_region_subscriptions().data = [Record(region_name=name) for name in ("home", "far")]
    oci.get_search_client = lambda region, _: Record(search_resources=functools.partial(search_resources, region))
    oci.oci.pagination.list_call_get_all_results = lambda call, details: call(details)
    monkeypatch.setitem(sys.modules, "sky.adaptors.oci", oci)
    assert [(orphan.name, orphan.offer.region) for orphan in search("oci")[0]] == [(NAME, "far")]


def listing_rows(key, state_key, state, gone):
    """Returns the rows of a listing, with a machine of this store and one of another store.

    If `gone` names a state, a machine of this store in that state is added.
    """
    rows = [(CLUSTER, state), (OTHER_STORE, state), *([(f"{PREFIX}000001-1234abcd", gone)] if gone else [])]
    return [{key: f"{cluster}-head", state_key: row_state} for cluster, row_state in rows]


def hyperbolic_instance(cluster, status):
    return {"id": cluster, "instance": {"status": status}, "userMetadata": {"skypilot": {"cluster_name": cluster}}}


@pytest.mark.parametrize(
    ("provider", "key", "call", "reply"),
    [
        (
            "cudo",
            None,
            "sky.provision.cudo.cudo_wrapper.list_instances",
            dict(enumerate(listing_rows("name", "status", "runn", None))),
        ),
        (
            "fluidstack",
            ".fluidstack/api_key",
            "sky.provision.fluidstack.fluidstack_utils.FluidstackClient.list_instances",
            listing_rows("name", "status", "stopped", "terminated"),
        ),
        (
            "hyperbolic",
            ".hyperbolic/api_key",
            "sky.provision.hyperbolic.utils.HyperbolicClient._make_request",
            {
                "instances": [
                    hyperbolic_instance(CLUSTER, "online"),
                    hyperbolic_instance(f"{PREFIX}000001-1234abcd", "terminated"),
                ]
            },
        ),
        (
            "paperspace",
            ".paperspace/config.json",
            "sky.provision.paperspace.utils._try_request_with_backoff",
            {"items": listing_rows("name", "state", "off", None), "hasMore": False},
        ),
        (
            "primeintellect",
            ".prime/config.json",
            "sky.provision.primeintellect.utils._try_request_with_backoff",
            {"data": listing_rows("name", "status", "ACTIVE", "TERMINATED")},
        ),
        (
            "seeweb",
            None,
            "sky.adaptors.seeweb.client",
            Record(
                fetch_servers=lambda: [
                    Record(**fields) for fields in listing_rows("notes", "status", "Booted", "Deleted")
                ]
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_the_smaller_providers_are_searched(search, home, monkeypatch, provider, key, call, reply):
    if key:
        write_key(home, key, '{"api_key": "key", "apiKey": "key"}')
    monkeypatch.setattr(call, lambda *_, **__: reply)
    orphans, warnings = search(provider)
    assert ([orphan.name for orphan in orphans], warnings) == ([NAME], [])


@pytest.mark.parametrize("provider", ["scp", "yotta"])
def test_a_provider_that_cannot_be_searched_is_named(search, provider):
    orphans, (warning,) = search(provider)
    assert not orphans
    assert warning.startswith(f"At {provider} only what this computer launched can be found")


def test_every_provider_that_is_rented_from_is_searched_or_said_not_to_be():
    offered = {name for name, cloud in CLOUDS.items() if not cloud.terms.exclusion_reason}
    assert {name for name in offered if not inventory.can_list(name)} == set(inventory.NOT_LISTABLE)
