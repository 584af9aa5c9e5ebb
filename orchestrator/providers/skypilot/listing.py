"""Find a run's machines at their providers, within time limits, from any computer."""

import contextlib
import itertools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.providers.base import ProviderError
from orchestrator.providers.bootstrap.nodes import WHOLE_LISTINGS, Api, Node, api_of
from orchestrator.providers.skypilot import inventory, sdk
from orchestrator.providers.skypilot.clouds import CLOUDS, has_keys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer
from orchestrator.system.threads import in_background
from orchestrator.text.cleaning import plain

T = TypeVar("T")
_LIST_LIMIT_S = 30
_SEARCH_LIMIT_S = 90  # For a whole account, with the time that the provider's client takes to sign in.
_DELETE_LIMIT_S = 300  # Some providers answer only once the machine is gone.
# The part of SkyPilot's settings for a cluster that locates it. The rest may hold a registry's password.
_LOCATING = (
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
    limit = sdk.cloud(provider).max_cluster_name_length()
    return str(sdk.load().utils.common_utils.make_cluster_name_on_cloud(name, limit))


def locating(settings: dict[str, Any]) -> str:
    return json.dumps({key: settings[key] for key in _LOCATING if key in settings})


def cluster_config(cluster: Any) -> dict[str, Any]:
    return dict(sdk.load().global_user_state.get_cluster_yaml_dict(cluster.cluster_yaml))


def handle_of(cluster: Any) -> dict[str, str]:
    """What another computer needs, from SkyPilot's record of a cluster."""
    settings = cluster_config(cluster)["provider"]
    handle = {"name": cluster.cluster_name_on_cloud, "settings": locating(settings)}
    if cluster.head_ip and cluster.head_ssh_port:
        handle["ssh"] = f"{cluster.head_ip}:{cluster.head_ssh_port}"
    return handle


def known_cluster(name: str) -> Any:
    """SkyPilot's record on this computer, or None."""
    return sdk.load().global_user_state.get_handle_from_cluster_name(name)


def provision_log(name: str) -> str:
    """Most providers' errors are written nowhere else."""
    path = sdk.load().global_user_state.get_cluster_history_provision_log_path(name)
    with contextlib.suppress(OSError):
        return plain(Path(path).expanduser().read_text(encoding="utf-8", errors="replace")) if path else ""
    return ""


def list_nodes(machine: Machine, *, priced: bool = False) -> list[Node]:
    """Raises ProviderError, never returns an empty list, when the provider does not answer."""
    what = f"list the machines at {machine.offer.provider}"
    return _ask(machine, _LIST_LIMIT_S, what, lambda api, name: api.priced_nodes(name) if priced else api.nodes(name))


def delete_nodes(machine: Machine) -> None:
    what = f"delete {machine.name} at {machine.offer.provider}"
    _ask(machine, _DELETE_LIMIT_S, what, lambda api, name: api.delete(name))


def tidy(machine: Machine) -> None:
    what = f"remove what {machine.name} left at {machine.offer.provider}"
    _ask(machine, _DELETE_LIMIT_S, what, lambda api, name: api.tidy(name))


def _ask(machine: Machine, limit_s: float, what: str, call: Callable[[Api, str], T]) -> T:
    sdk.load()
    return sdk.within(limit_s, what, lambda: call(api_of(machine.offer.provider, _settings(machine)), _name(machine)))


def find_machines(prefix: str, warn: Callable[[str], None]) -> list[Machine]:
    """Returns the machines whose names start with `prefix`, and what has outlived such machines.

    A leftover, such as a disk, is returned as the machine that it belonged to. Releasing that removes it.
    """
    with_keys = [provider for provider in CLOUDS if has_keys(provider)]
    if not with_keys:
        return []
    sdk.load()
    for provider in with_keys:
        if why := inventory.NOT_LISTABLE.get(provider):
            warn(f"At {provider} only what this computer launched can be found, since {why}.")
    searches = [in_background(_search, provider, prefix) for provider in with_keys if inventory.can_list(provider)]
    found = _launched_here(prefix, warn)
    for search in searches:
        machines, problems = search.result()
        found += machines
        for problem in problems:
            warn(problem)
    by_name: dict[str, Machine] = {}
    for machine in found:
        by_name.setdefault(machine.name, machine)
    return list(by_name.values())


def _launched_here(prefix: str, warn: Callable[[str], None]) -> list[Machine]:
    """This computer's records also know of machines in another project or subscription than the present one."""
    found = []
    for name in sdk.load().global_user_state.get_cluster_names_start_with(prefix):
        cluster = known_cluster(name)
        offer = Offer(provider=str(cluster.launched_resources.cloud).lower(), region=cluster.launched_resources.region)
        try:
            if offer.provider not in WHOLE_LISTINGS and list_nodes(stray := _stray(name, offer, handle_of(cluster))):
                found.append(stray)
        except ProviderError as error:
            warn(str(error))
    return found


def _search(provider: str, prefix: str) -> tuple[list[Machine], list[str]]:
    """Returns what was found, and why any part of the account could not be searched."""

    def read(part: str, listing: inventory.Listing, into: list[inventory.Sighting]) -> None:
        sdk.within(_SEARCH_LIMIT_S, f"list {part}", lambda: into.extend(listing()))

    try:
        parts = sdk.within(_SEARCH_LIMIT_S, f"list the machines at {provider}", lambda: inventory.parts_of(provider))
    except ProviderError as error:
        return [], [str(error)]
    listed: dict[str, list[inventory.Sighting]] = {part: [] for part in parts}  # What comes before a failure is kept.
    readings = [in_background(read, part, listing, listed[part]) for part, listing in parts.items()]
    problems = [str(failure) for reading in readings if (failure := reading.exception())]
    machines = []
    for each in itertools.chain(*listed.values()):
        # SkyPilot appends its user's hash.
        if each.cluster.startswith(prefix) and (name := re.fullmatch(r"([a-z0-9-]+)-[^-]+", each.cluster)):
            offer = Offer(provider=provider, region=each.region, usd_per_hour=each.usd_per_hour or 0.0)
            handle = {"name": each.cluster, "settings": locating({"region": each.region, **(each.settings or {})})}
            machines.append(_stray(name[1], offer, handle | ({"leftover": each.leftover} if each.leftover else {})))
    return machines, problems


def _stray(name: str, offer: Offer, handle: dict[str, str]) -> Machine:
    return Machine(name=name, offer=offer, handle=handle, requested_at=time.time(), answered=True)


def _name(machine: Machine) -> str:
    return machine.handle.get("name") or name_at_provider(machine.name, machine.offer.provider)


def _settings(machine: Machine) -> dict[str, Any]:
    if "settings" in machine.handle:
        return dict(json.loads(machine.handle["settings"]))
    if cluster := known_cluster(machine.name):
        return dict(json.loads(handle_of(cluster)["settings"]))
    # Its launch never answered, and was another computer's: assume what SkyPilot would have chosen.
    offer = machine.offer
    settings: dict[str, Any] = {"region": offer.region, "location": offer.region, "availability_zone": offer.zone}
    if offer.provider == "gcp":
        settings["project_id"] = sdk.cloud("gcp").get_project_id()
        settings["network_tier"] = "best" if offer.nodes > 1 else "standard"  # It may have networks to remove.
    elif offer.provider == "azure":
        settings["subscription_id"] = sdk.cloud("azure").get_project_id()
        users_group = sdk.load().skypilot_config.get_nested(("azure", "resource_group_vm"), None)
        settings["resource_group"] = users_group or f"{_name(machine)}-{offer.region}"
        settings["use_external_resource_group"] = bool(users_group)
    return settings
