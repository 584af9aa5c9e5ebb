"""Find a run's machines at their providers, within time limits, from any computer."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.background import in_background
from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.clouds import CLOUDS, has_keys
from orchestrator.providers.skypilot.machine.nodes import WHOLE_LISTINGS, Api, Node, api_of
from orchestrator.runs.records import Machine, Offer
from orchestrator.text.cleaning import plain

T = TypeVar("T")
_LIST_LIMIT_S = 30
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
    """Whole listings where a provider has them; elsewhere, what this computer's SkyPilot has launched."""
    with_keys = [provider for provider in CLOUDS if has_keys(provider)]
    if not with_keys:
        return []
    found = [m for provider in with_keys if provider in WHOLE_LISTINGS for m in _search(provider, prefix, warn)]
    for name in sdk.load().global_user_state.get_cluster_names_start_with(prefix):
        cluster = known_cluster(name)
        offer = Offer(provider=str(cluster.launched_resources.cloud).lower(), region=cluster.launched_resources.region)
        try:
            if offer.provider not in WHOLE_LISTINGS and list_nodes(stray := _stray(name, offer, handle_of(cluster))):
                found.append(stray)
        except ProviderError as error:
            warn(str(error))
    return list({machine.name: machine for machine in found}.values())


def _search(provider: str, prefix: str, warn: Callable[[str], None]) -> Iterator[Machine]:
    """One region that refuses must not hide the others' machines."""
    sdk.load()
    kind = WHOLE_LISTINGS[provider]

    def nodes_in(region: str) -> list[Node]:
        what = f"list the machines at {Offer(provider=provider, region=region).place}"
        return sdk.within(_LIST_LIMIT_S, what, lambda: kind(provider, {"region": region}).everything())

    try:
        regions = sdk.within(_LIST_LIMIT_S, f"list the machines at {provider}", lambda: kind(provider, {}).regions())
    except ProviderError as error:
        warn(str(error))
        return
    for region, listing in [(region, in_background(nodes_in, region)) for region in regions]:
        if failure := listing.exception():
            warn(str(failure))
            continue
        for node in listing.result():
            # SkyPilot appends its user's hash.
            if node.cluster.startswith(prefix) and (parts := re.fullmatch(r"([a-z0-9-]+)-[^-]+", node.cluster)):
                offer = Offer(provider=provider, region=region, usd_per_hour=node.usd_per_hour or 0.0)
                yield _stray(parts[1], offer, {"name": node.cluster})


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
    elif offer.provider == "azure":
        settings["subscription_id"] = sdk.cloud("azure").get_project_id()
        settings["resource_group"] = f"{_name(machine)}-{offer.region}"
    return settings
