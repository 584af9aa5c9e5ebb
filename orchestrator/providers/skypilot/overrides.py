"""Patches, in memory, the parts of SkyPilot that would fail a launch or leave something billing.

This runs in orch's own process and in each process of SkyPilot's server. The user may launch other clusters through
that server, and SkyPilot's original code still provisions those. Only the check of RunPod's key and the choice of
Nebius's apply to them too.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_NAME_PREFIX = "orch-"  # The name of each of orch's machines starts with this.


@functools.cache
def install() -> None:
    """Applies the patches, once in each process."""
    _provision_runpod_over_rest()
    _delete_verda_disks_on_preemption()
    _prefer_nebius_key_to_token()


def _provision_runpod_over_rest() -> None:
    import sky.authentication
    import sky.clouds
    import sky.provision

    from orchestrator.providers.bootstrap.runpod_rest import RunPodRest
    from orchestrator.providers.skypilot import pods

    replacements = (pods.run_instances, pods.get_cluster_info, pods.query_instances, pods.terminate_instances)
    routed = {
        function.__name__: _route_by_cluster(function, getattr(sky.provision.runpod, function.__name__))
        for function in replacements
    }
    sky.provision.register_provisioner("runpod", SimpleNamespace(**routed))
    add_key_to_account = sky.authentication.setup_runpod_authentication

    def set_up_authentication(config: dict[str, Any]) -> Any:
        """Leaves the account's list of SSH keys alone for orch's pods, which get their key when they are created."""
        is_orch_cluster = config["cluster_name"].startswith(_NAME_PREFIX)
        return (sky.authentication.configure_ssh_info if is_orch_cluster else add_key_to_account)(config)

    def validate_api_key() -> tuple[bool, str | None]:
        try:
            RunPodRest().call("GET", "pods")
        except OSError as error:
            return False, str(error)
        return True, None

    sky.authentication.setup_runpod_authentication = set_up_authentication
    sky.clouds.RunPod._validate_api_key = staticmethod(validate_api_key)


def _route_by_cluster(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `replacement` for orch's clusters, and `original` for all others."""

    def route(*args: Any, **kwargs: Any) -> Any:
        cluster = inspect.signature(replacement).bind(*args, **kwargs).arguments["cluster_name_on_cloud"]
        return (replacement if cluster.startswith(_NAME_PREFIX) else original)(*args, **kwargs)

    return route


def _delete_verda_disks_on_preemption() -> None:
    """Asks Verda to delete a preempted spot machine's disk, which it would otherwise keep and bill for."""
    from sky.adaptors.verda import VerdaClient

    create = VerdaClient.instance_create

    def instance_create(client: Any, payload: dict[str, Any]) -> Any:
        if payload["hostname"].startswith(_NAME_PREFIX) and payload["is_spot"]:
            payload = payload | {"os_volume": payload["os_volume"] | {"on_spot_discontinue": "delete_permanently"}}
        return create(client, payload)

    VerdaClient.instance_create = instance_create


def _prefer_nebius_key_to_token() -> None:
    """Hides Nebius's token, which expires after 12 hours, from SkyPilot if there is a service account's key."""
    from sky.adaptors import nebius

    read_token = nebius.get_iam_token
    nebius.get_iam_token = lambda: None if Path(nebius.credentials_path()).expanduser().exists() else read_token()
