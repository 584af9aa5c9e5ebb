"""Lists everything that SkyPilot has created in an account, whichever computer launched it.

Each provider's listing is split into parts, such as regions, so that a part that fails does not hide the others.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.providers.bootstrap import nodes
from orchestrator.providers.bootstrap.nodes import ACCOUNT_WIDE_APIS, CLUSTER_TAG, cluster_of
from orchestrator.providers.skypilot import sdk
from orchestrator.runs.records.offers import Offer


@dataclass(frozen=True)
class ListedResource:
    """A machine in a provider's listing, or a resource such as a disk that a machine has left behind."""

    cluster: str  # This is SkyPilot's name for the machine at the provider, or "" if SkyPilot did not create it.
    region: str = ""
    settings: Mapping[str, Any] | None = None  # SkyPilot needs these, and the region, to query and delete it.
    usd_per_hour: float | None = None
    orphan_kind: str = ""  # For a resource that is left behind, this says what it is, such as "disk".


Listing = Callable[[], Iterable[ListedResource]]
Parts = dict[str, Listing]  # Each key says what its part lists, in words that a warning can use.
# These providers' accounts cannot be listed, for the reasons given.
NOT_LISTABLE = {
    "scp": "its machines' names are hashes",
    "yotta": "it lists machines only by their exact name",
}
_module = importlib.import_module


def can_list(provider: str) -> bool:
    return provider in ACCOUNT_WIDE_APIS or provider in _MULTI_PART_LISTINGS or provider in _SINGLE_LISTINGS


def parts_of(provider: str) -> Parts:
    """Returns the parts of a provider's listing. Finding them may itself take a request to the provider.

    The parts that list machines come before those that list resources which machines have left behind.
    """
    if provider in _SINGLE_LISTINGS:
        return {f"the machines at {provider}": _SINGLE_LISTINGS[provider]}
    if provider in _MULTI_PART_LISTINGS:
        return _MULTI_PART_LISTINGS[provider]()
    api = ACCOUNT_WIDE_APIS[provider](provider, {})
    parts = _parts_by_region(provider, api.regions(), functools.partial(_whole_listing, provider))
    if isinstance(api, nodes.Verda):
        parts["the disks at verda"] = lambda: _orphaned_disks(api.loose_disks(), salted=False)
    return parts


def _parts_by_region(
    provider: str, regions: Iterable[str], listing: Callable[[str], Iterable[ListedResource]]
) -> Parts:
    places = {region: Offer(provider=provider, region=region).place for region in regions}
    return {f"the machines at {place}": functools.partial(listing, region) for region, place in places.items()}


def _orphaned_disks(listed: Iterable[dict[str, Any]], *, salted: bool) -> list[ListedResource]:
    return [ListedResource(cluster_of(disk["name"], salted=salted), orphan_kind="disk") for disk in listed]


def _whole_listing(provider: str, region: str) -> list[ListedResource]:
    listed = ACCOUNT_WIDE_APIS[provider](provider, {"region": region}).everything()
    return [ListedResource(node.cluster, region, usd_per_hour=node.usd_per_hour) for node in listed]


def _list_gcp() -> Iterator[ListedResource]:
    project = sdk.cloud("gcp").get_project_id()
    compute = _module("sky.adaptors.gcp").build("compute", "v1", credentials=None, cache_discovery=False)
    instances, unreachable = compute.instances(), []
    request = instances.aggregatedList(project=project, returnPartialSuccess=True)
    while request is not None:
        page = request.execute(num_retries=2)
        unreachable += page.get("unreachables", [])
        for scope, listed in page.get("items", {}).items():
            zone = scope.removeprefix("zones/")
            for instance in listed.get("instances", ()):
                # Several interfaces mean SkyPilot's fast network, whose extra VPCs must be deleted too.
                tier = "best" if len(instance.get("networkInterfaces", ())) > 1 else "standard"
                settings = {"project_id": project, "availability_zone": zone, "network_tier": tier}
                yield ListedResource(instance.get("labels", {}).get(CLUSTER_TAG, ""), zone.rpartition("-")[0], settings)
        request = instances.aggregatedList_next(request, page)
    if unreachable:
        raise OSError(f"{', '.join(unreachable)} did not answer.")


def _azure_parts() -> Parts:
    azure, subscription = _module("sky.adaptors.azure"), sdk.cloud("azure").get_project_id()

    def to_resource(cluster: str, location: str, group: str, orphan_kind: str = "") -> ListedResource:
        # SkyPilot deletes a group whole unless it is told that the group is the user's. Azure ignores case.
        is_users_group = group.lower() != f"{cluster}-{location}".lower()
        settings = {"subscription_id": subscription, "location": location, "resource_group": group}
        return ListedResource(
            cluster, location, settings | {"use_external_resource_group": is_users_group}, orphan_kind=orphan_kind
        )

    def machines() -> Iterator[ListedResource]:
        for vm in azure.get_client("compute", subscription).virtual_machines.list_all():
            yield to_resource((vm.tags or {}).get(CLUSTER_TAG, ""), vm.location, vm.id.split("/")[4])

    def groups() -> Iterator[ListedResource]:
        """Yields SkyPilot's resource groups, since a group's public address is billed even without a machine."""
        for group in azure.get_client("resource", subscription).resource_groups.list():
            cluster = group.name.removesuffix(f"-{group.location}")
            if cluster != group.name and group.properties.provisioning_state != "Deleting":
                yield to_resource(cluster, group.location, group.name, "resource group")

    return {"the machines at azure": machines, "the resource groups at azure": groups}


def _nebius_parts() -> Parts:
    """Returns a part for each project.

    Only machines are listed, stopped ones too, since a disk goes with its machine.
    """
    nebius = _module("sky.adaptors.nebius")

    def machines(project: str, region: str) -> list[ListedResource]:
        listed = _module("sky.provision.nebius.utils").list_instances(project).values()
        return [
            ListedResource(cluster_of(instance["name"], salted=True), region, {"project_id": project})
            for instance in listed
        ]

    service, token = nebius.iam().ProjectServiceClient(nebius.sdk()), ""
    parts: Parts = {}
    while True:
        request = nebius.iam().ListProjectsRequest(parent_id=nebius.get_tenant_id(), page_token=token)
        page = nebius.sync_call(service.list(request, timeout=nebius.READ_TIMEOUT))
        for project in page.items:
            listing = functools.partial(machines, project.metadata.id, project.status.region)
            parts[f"the machines of {project.metadata.id} at nebius"] = listing
        if not (token := page.next_page_token):
            return parts


def _oci_parts() -> Parts:
    oci, profile = _module("sky.adaptors.oci"), _module("sky.clouds.utils.oci_utils").oci_config.get_profile()

    def machines(region: str) -> Iterator[ListedResource]:
        query = (
            f"query instance resources where freeformTags.key = '{CLUSTER_TAG}'"
            " && lifecycleState != 'TERMINATED' && lifecycleState != 'TERMINATING'"
        )
        details = oci.oci.resource_search.models.StructuredSearchDetails(query=query, type="Structured")
        search = oci.get_search_client(region, profile).search_resources
        for instance in oci.oci.pagination.list_call_get_all_results(search, details).data:
            yield ListedResource(instance.freeform_tags[CLUSTER_TAG], region)

    tenancy = oci.get_oci_config(profile=profile)["tenancy"]
    regions = oci.get_identity_client(profile=profile).list_region_subscriptions(tenancy).data
    return _parts_by_region("oci", (subscription.region_name for subscription in regions), machines)


def _digitalocean_parts() -> Parts:
    def droplets() -> list[ListedResource]:
        return [
            ListedResource(cluster_of(droplet["name"], salted=True)) for droplet in nodes.DigitalOcean.every("droplets")
        ]

    return {
        "the machines at do": droplets,
        "the volumes at do": lambda: _orphaned_disks(nodes.DigitalOcean.loose_disks(), salted=True),
    }


def _list_cudo() -> list[ListedResource]:
    listed = _module("sky.provision.cudo.cudo_wrapper").list_instances()
    return [ListedResource(cluster_of(instance["name"])) for instance in listed.values()]


def _list_fluidstack() -> list[ListedResource]:
    listed = _module("sky.provision.fluidstack.fluidstack_utils").FluidstackClient().list_instances()
    return [
        ListedResource(cluster_of(instance.get("name"))) for instance in listed if instance["status"] != "terminated"
    ]


def _list_hyperbolic() -> list[ListedResource]:
    listed = _module("sky.provision.hyperbolic.utils").list_instances().values()
    live = (instance for instance in listed if instance["status"] != "terminated")
    return [
        ListedResource((instance["metadata"] or {}).get("skypilot", {}).get("cluster_name", "")) for instance in live
    ]


def _list_paperspace() -> list[ListedResource]:
    listed = _module("sky.provision.paperspace.utils").PaperspaceCloudClient().list_instances()
    return [ListedResource(cluster_of(instance.get("name"))) for instance in listed]


def _list_primeintellect() -> list[ListedResource]:
    listed = _module("sky.provision.primeintellect.utils").PrimeIntellectAPIClient().list_instances()
    return [
        ListedResource(cluster_of(instance.get("name")))
        for instance in listed
        if instance["status"] not in ("DELETING", "TERMINATED")
    ]


def _list_seeweb() -> list[ListedResource]:
    listed = _module("sky.adaptors.seeweb").client().fetch_servers()
    return [
        ListedResource(cluster_of(server.notes)) for server in listed if server.status not in ("Terminated", "Deleted")
    ]


_MULTI_PART_LISTINGS: dict[str, Callable[[], Parts]] = {
    "azure": _azure_parts,
    "do": _digitalocean_parts,
    "nebius": _nebius_parts,
    "oci": _oci_parts,
}
_SINGLE_LISTINGS: dict[str, Listing] = {
    "cudo": _list_cudo,
    "fluidstack": _list_fluidstack,
    "gcp": _list_gcp,
    "hyperbolic": _list_hyperbolic,
    "paperspace": _list_paperspace,
    "primeintellect": _list_primeintellect,
    "seeweb": _list_seeweb,
}
