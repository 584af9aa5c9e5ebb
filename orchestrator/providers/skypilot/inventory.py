"""List everything that SkyPilot has made in an account, whichever computer launched it.

Each provider's listing is split into parts, such as regions, so that one part that fails does not hide the others.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.providers.bootstrap import nodes
from orchestrator.providers.bootstrap.nodes import CLUSTER_TAG, WHOLE_LISTINGS, cluster_of
from orchestrator.providers.skypilot import sdk
from orchestrator.runs.records.offers import Offer


@dataclass(frozen=True)
class Sighting:
    cluster: str  # SkyPilot's name for it at the provider. It is empty for what SkyPilot did not make.
    region: str = ""
    settings: Mapping[str, Any] | None = None  # What SkyPilot needs, besides the region, to query and delete it.
    usd_per_hour: float | None = None
    leftover: str = ""  # What it is, if it has outlived its machine.


Listing = Callable[[], Iterable[Sighting]]
Parts = dict[str, Listing]  # By what each lists, in words for a warning.
NOT_LISTABLE = {
    "scp": "its machines' names are hashes",
    "yotta": "it lists machines only by their exact name",
}
_module = importlib.import_module


def can_list(provider: str) -> bool:
    return provider in WHOLE_LISTINGS or provider in _IN_PARTS or provider in _IN_ONE


def parts_of(provider: str) -> Parts:
    """This may itself ask the provider. Parts that list machines come before those that list leftovers."""
    if provider in _IN_ONE:
        return {f"the machines at {provider}": _IN_ONE[provider]}
    if provider in _IN_PARTS:
        return _IN_PARTS[provider]()
    api = WHOLE_LISTINGS[provider](provider, {})
    parts = _by_region(provider, api.regions(), functools.partial(_whole_listing, provider))
    if isinstance(api, nodes.Verda):
        parts["the disks at verda"] = lambda: _disks(api.loose_disks(), salted=False)
    return parts


def _by_region(provider: str, regions: Iterable[str], listing: Callable[[str], Iterable[Sighting]]) -> Parts:
    places = {region: Offer(provider=provider, region=region).place for region in regions}
    return {f"the machines at {place}": functools.partial(listing, region) for region, place in places.items()}


def _disks(listed: Iterable[dict[str, Any]], *, salted: bool) -> list[Sighting]:
    return [Sighting(cluster_of(disk["name"], salted=salted), leftover="disk") for disk in listed]


def _whole_listing(provider: str, region: str) -> list[Sighting]:
    listed = WHOLE_LISTINGS[provider](provider, {"region": region}).everything()
    return [Sighting(node.cluster, region, usd_per_hour=node.usd_per_hour) for node in listed]


def _gcp() -> Iterator[Sighting]:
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
                tier = "best" if len(instance.get("networkInterfaces", ())) > 1 else "standard"
                settings = {"project_id": project, "availability_zone": zone, "network_tier": tier}
                yield Sighting(instance.get("labels", {}).get(CLUSTER_TAG, ""), zone.rpartition("-")[0], settings)
        request = instances.aggregatedList_next(request, page)
    if unreachable:
        raise OSError(f"{', '.join(unreachable)} did not answer.")


def _azure() -> Parts:
    azure, subscription = _module("sky.adaptors.azure"), sdk.cloud("azure").get_project_id()

    def found(cluster: str, location: str, group: str, leftover: str = "") -> Sighting:
        # SkyPilot deletes a group whole unless it is told that the group is the user's. Azure ignores case.
        is_users = group.lower() != f"{cluster}-{location}".lower()
        settings = {"subscription_id": subscription, "location": location, "resource_group": group}
        return Sighting(cluster, location, settings | {"use_external_resource_group": is_users}, leftover=leftover)

    def machines() -> Iterator[Sighting]:
        for vm in azure.get_client("compute", subscription).virtual_machines.list_all():
            yield found((vm.tags or {}).get(CLUSTER_TAG, ""), vm.location, vm.id.split("/")[4])

    def groups() -> Iterator[Sighting]:
        """A group's public address is billed even if its machine was never made."""
        for group in azure.get_client("resource", subscription).resource_groups.list():
            cluster = group.name.removesuffix(f"-{group.location}")
            if cluster != group.name and group.properties.provisioning_state != "Deleting":
                yield found(cluster, group.location, group.name, "resource group")

    return {"the machines at azure": machines, "the resource groups at azure": groups}


def _nebius() -> Parts:
    """A machine's disk is deleted with it, so only machines are listed, stopped ones among them."""
    nebius = _module("sky.adaptors.nebius")

    def machines(project: str, region: str) -> list[Sighting]:
        listed = _module("sky.provision.nebius.utils").list_instances(project).values()
        return [Sighting(cluster_of(each["name"], salted=True), region, {"project_id": project}) for each in listed]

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


def _oci() -> Parts:
    oci, profile = _module("sky.adaptors.oci"), _module("sky.clouds.utils.oci_utils").oci_config.get_profile()

    def machines(region: str) -> Iterator[Sighting]:
        query = (
            f"query instance resources where freeformTags.key = '{CLUSTER_TAG}'"
            " && lifecycleState != 'TERMINATED' && lifecycleState != 'TERMINATING'"
        )
        details = oci.oci.resource_search.models.StructuredSearchDetails(query=query, type="Structured")
        search = oci.get_search_client(region, profile).search_resources
        for instance in oci.oci.pagination.list_call_get_all_results(search, details).data:
            yield Sighting(instance.freeform_tags[CLUSTER_TAG], region)

    tenancy = oci.get_oci_config(profile=profile)["tenancy"]
    regions = oci.get_identity_client(profile=profile).list_region_subscriptions(tenancy).data
    return _by_region("oci", (each.region_name for each in regions), machines)


def _digitalocean() -> Parts:
    def droplets() -> list[Sighting]:
        return [Sighting(cluster_of(each["name"], salted=True)) for each in nodes.DigitalOcean.every("droplets")]

    return {
        "the machines at do": droplets,
        "the volumes at do": lambda: _disks(nodes.DigitalOcean.loose_disks(), salted=True),
    }


def _cudo() -> list[Sighting]:
    listed = _module("sky.provision.cudo.cudo_wrapper").list_instances()
    return [Sighting(cluster_of(each["name"])) for each in listed.values()]


def _fluidstack() -> list[Sighting]:
    listed = _module("sky.provision.fluidstack.fluidstack_utils").FluidstackClient().list_instances()
    return [Sighting(cluster_of(each.get("name"))) for each in listed if each["status"] != "terminated"]


def _hyperbolic() -> list[Sighting]:
    listed = _module("sky.provision.hyperbolic.utils").list_instances().values()
    live = (each for each in listed if each["status"] != "terminated")
    return [Sighting((each["metadata"] or {}).get("skypilot", {}).get("cluster_name", "")) for each in live]


def _paperspace() -> list[Sighting]:
    listed = _module("sky.provision.paperspace.utils").PaperspaceCloudClient().list_instances()
    return [Sighting(cluster_of(each.get("name"))) for each in listed]


def _primeintellect() -> list[Sighting]:
    listed = _module("sky.provision.primeintellect.utils").PrimeIntellectAPIClient().list_instances()
    return [
        Sighting(cluster_of(each.get("name"))) for each in listed if each["status"] not in ("DELETING", "TERMINATED")
    ]


def _seeweb() -> list[Sighting]:
    listed = _module("sky.adaptors.seeweb").client().fetch_servers()
    return [Sighting(cluster_of(each.notes)) for each in listed if each.status not in ("Terminated", "Deleted")]


_IN_PARTS: dict[str, Callable[[], Parts]] = {"azure": _azure, "do": _digitalocean, "nebius": _nebius, "oci": _oci}
_IN_ONE: dict[str, Listing] = {
    "cudo": _cudo,
    "fluidstack": _fluidstack,
    "gcp": _gcp,
    "hyperbolic": _hyperbolic,
    "paperspace": _paperspace,
    "primeintellect": _primeintellect,
    "seeweb": _seeweb,
}
