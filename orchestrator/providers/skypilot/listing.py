"""Lists, deletes and searches for machines at their providers. Each call has a timeout, and works from any computer."""

import contextlib
import itertools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.providers.base import ProviderError
from orchestrator.providers.bootstrap.nodes import ACCOUNT_WIDE_APIS, Api, Node, api_of
from orchestrator.providers.skypilot import inventory, sdk
from orchestrator.providers.skypilot.clouds import CLOUDS, has_keys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer
from orchestrator.system.threads import in_background
from orchestrator.text.cleaning import strip_control_codes

T = TypeVar("T")
_LIST_TIMEOUT_S = 30
_SEARCH_TIMEOUT_S = 90  # This covers a whole account, and the time that the provider's client takes to sign in.
_DELETE_TIMEOUT_S = 300  # Some providers answer only once the machine is gone.
# These keys of SkyPilot's settings for a cluster say where it is. Only they are stored, since the others may hold a
# registry's password.
_LOCATION_KEYS = (
    "region",
    "location",
    "availability_zone",
    "project_id",
    "subscription_id",
    "resource_group",
    "use_external_resource_group",
    "use_internal_ips",
    "use_managed_instance_group",
    "network_tier",
    "security_group",
    "vpc_name",
    "profile",
)


def name_at_provider(name: str, provider: str) -> str:
    """Returns the name that SkyPilot gives this machine at the provider, which ends with a hash of the user."""
    limit = sdk.cloud(provider).max_cluster_name_length()
    return str(sdk.load().utils.common_utils.make_cluster_name_on_cloud(name, limit))


def location_json(settings: dict[str, Any]) -> str:
    """Returns, as JSON for a machine's handle, those of a cluster's settings that say where it is."""
    return json.dumps({key: settings[key] for key in _LOCATION_KEYS if key in settings})


def cluster_config(cluster: Any) -> dict[str, Any]:
    return dict(sdk.load().global_user_state.get_cluster_yaml_dict(cluster.cluster_yaml))


def handle_of(cluster: Any) -> dict[str, str]:
    """Returns the handle with which another computer can find the machine, from SkyPilot's record of its cluster."""
    settings = cluster_config(cluster)["provider"]
    handle = {"name": cluster.cluster_name_on_cloud, "settings": location_json(settings)}
    if cluster.head_ip and cluster.head_ssh_port:
        handle["ssh"] = f"{cluster.head_ip}:{cluster.head_ssh_port}"
    return handle


def known_cluster(name: str) -> Any:
    """Returns SkyPilot's record of the cluster on this computer, or None if it has none."""
    return sdk.load().global_user_state.get_handle_from_cluster_name(name)


def provision_log(name: str) -> str:
    """Returns SkyPilot's log of provisioning the cluster, which is the only place that has most providers' errors."""
    path = sdk.load().global_user_state.get_cluster_history_provision_log_path(name)
    with contextlib.suppress(OSError):
        return (
            strip_control_codes(Path(path).expanduser().read_text(encoding="utf-8", errors="replace")) if path else ""
        )
    return ""


def list_nodes(machine: Machine, *, priced: bool = False) -> list[Node]:
    """Returns the machine's nodes. Raises ProviderError, and never returns an empty list, if there is no answer."""
    action = f"list the machines at {machine.offer.provider}"
    return _call_api(
        machine, _LIST_TIMEOUT_S, action, lambda api, name: api.priced_nodes(name) if priced else api.nodes(name)
    )


def delete_nodes(machine: Machine) -> None:
    action = f"delete {machine.name} at {machine.offer.provider}"
    _call_api(machine, _DELETE_TIMEOUT_S, action, lambda api, name: api.delete(name))


def remove_attached_resources(machine: Machine) -> None:
    """Removes the resources, such as disks, that the machine has left at its provider."""
    action = f"remove what {machine.name} left at {machine.offer.provider}"
    _call_api(machine, _DELETE_TIMEOUT_S, action, lambda api, name: api.tidy(name))


def _call_api(machine: Machine, timeout_s: float, action: str, call: Callable[[Api, str], T]) -> T:
    sdk.load()
    return sdk.with_timeout(
        timeout_s,
        action,
        lambda: call(api_of(machine.offer.provider, _location_settings(machine)), _cluster_name(machine)),
    )


def find_machines(prefix: str, warn: Callable[[str], None]) -> list[Machine]:
    """Returns the machines whose names start with `prefix`, in every cloud whose keys are on this computer.

    A resource that such a machine has left behind, such as a disk, is returned as that machine. Releasing the machine
    removes the resource.
    """
    with_keys = [provider for provider in CLOUDS if has_keys(provider)]
    if not with_keys:
        return []
    sdk.load()
    for provider in with_keys:
        if why := inventory.NOT_LISTABLE.get(provider):
            warn(f"At {provider} only what this computer launched can be found, since {why}.")
    searches = [in_background(_search, provider, prefix) for provider in with_keys if inventory.can_list(provider)]
    all_machines = _launched_here(prefix, warn)
    for search in searches:
        machines, problems = search.result()
        all_machines += machines
        for problem in problems:
            warn(problem)
    by_name: dict[str, Machine] = {}
    for machine in all_machines:
        by_name.setdefault(machine.name, machine)
    return list(by_name.values())


def _launched_here(prefix: str, warn: Callable[[str], None]) -> list[Machine]:
    """Returns the machines in SkyPilot's records on this computer that still exist.

    These may be in another project or subscription than the current one, where a search would miss them.
    """
    machines = []
    for name in sdk.load().global_user_state.get_cluster_names_start_with(prefix):
        cluster = known_cluster(name)
        offer = Offer(provider=str(cluster.launched_resources.cloud).lower(), region=cluster.launched_resources.region)
        try:
            if offer.provider not in ACCOUNT_WIDE_APIS and list_nodes(
                orphan := _orphan(name, offer, handle_of(cluster))
            ):
                machines.append(orphan)
        except ProviderError as error:
            warn(str(error))
    return machines


def _search(provider: str, prefix: str) -> tuple[list[Machine], list[str]]:
    """Returns the matching machines in one account, and a warning for each part that could not be searched."""

    def read(part: str, listing: inventory.Listing, resources: list[inventory.ListedResource]) -> None:
        sdk.with_timeout(_SEARCH_TIMEOUT_S, f"list {part}", lambda: resources.extend(listing()))

    try:
        parts = sdk.with_timeout(
            _SEARCH_TIMEOUT_S, f"list the machines at {provider}", lambda: inventory.parts_of(provider)
        )
    except ProviderError as error:
        return [], [str(error)]
    # A part that fails midway keeps what it has listed so far.
    resources_by_part: dict[str, list[inventory.ListedResource]] = {part: [] for part in parts}
    readings = [in_background(read, part, listing, resources_by_part[part]) for part, listing in parts.items()]
    problems = [str(failure) for reading in readings if (failure := reading.exception())]
    machines = []
    for resource in itertools.chain(*resources_by_part.values()):
        # The machine's name is the cluster's name without the user's hash, which SkyPilot appends.
        if resource.cluster.startswith(prefix) and (match := re.fullmatch(r"([a-z0-9-]+)-[^-]+", resource.cluster)):
            offer = Offer(provider=provider, region=resource.region, usd_per_hour=resource.usd_per_hour or 0.0)
            handle = {
                "name": resource.cluster,
                "settings": location_json({"region": resource.region, **(resource.settings or {})}),
            }
            machines.append(
                _orphan(match[1], offer, handle | ({"leftover": resource.orphan_kind} if resource.orphan_kind else {}))
            )
    return machines, problems


def _orphan(name: str, offer: Offer, handle: dict[str, str]) -> Machine:
    return Machine(name=name, offer=offer, handle=handle, requested_at=time.time(), answered=True)


def _cluster_name(machine: Machine) -> str:
    return machine.handle.get("name") or name_at_provider(machine.name, machine.offer.provider)


def _location_settings(machine: Machine) -> dict[str, Any]:
    if "settings" in machine.handle:
        return dict(json.loads(machine.handle["settings"]))
    if cluster := known_cluster(machine.name):
        return dict(json.loads(handle_of(cluster)["settings"]))
    # Another computer launched the machine and got no answer, so these are the settings that SkyPilot would have
    # chosen.
    offer = machine.offer
    settings: dict[str, Any] = {"region": offer.region, "location": offer.region, "availability_zone": offer.zone}
    if offer.provider == "gcp":
        settings["project_id"] = sdk.cloud("gcp").get_project_id()
        # A cluster may have extra networks to remove.
        settings["network_tier"] = "best" if offer.nodes > 1 else "standard"
    elif offer.provider == "azure":
        settings["subscription_id"] = sdk.cloud("azure").get_project_id()
        users_group = sdk.load().skypilot_config.get_nested(("azure", "resource_group_vm"), None)
        settings["resource_group"] = users_group or f"{_cluster_name(machine)}-{offer.region}"
        settings["use_external_resource_group"] = bool(users_group)
    return settings
