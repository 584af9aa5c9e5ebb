"""Replace, in memory, the parts of SkyPilot that would fail a launch or leave something billing.

This runs in orch's own process and in each process of SkyPilot's server. The user may launch clusters of their own
through that server, and those are provisioned by SkyPilot's own code.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_OURS = "orch-"  # Every machine's name starts so.


@functools.cache
def install() -> None:
    _provision_runpod_over_rest()
    _delete_verda_disks_on_preemption()
    _prefer_nebius_key_to_token()


def _provision_runpod_over_rest() -> None:
    import sky.authentication
    import sky.clouds
    import sky.provision

    from orchestrator.providers.bootstrap.runpod_rest import RunPodRest
    from orchestrator.providers.skypilot import pods

    ours = (pods.run_instances, pods.get_cluster_info, pods.query_instances, pods.terminate_instances)
    routed = {each.__name__: _for_our_clusters(each, getattr(sky.provision.runpod, each.__name__)) for each in ours}
    sky.provision.register_provisioner("runpod", SimpleNamespace(**routed))
    add_key_to_account = sky.authentication.setup_runpod_authentication

    def set_up_authentication(config: dict[str, Any]) -> Any:
        """Our pods get the SSH key when they are created, so the account's list of keys stays as it is."""
        is_ours = config["cluster_name"].startswith(_OURS)
        return (sky.authentication.configure_ssh_info if is_ours else add_key_to_account)(config)

    def validate_api_key() -> tuple[bool, str | None]:
        try:
            RunPodRest().call("GET", "pods")
        except OSError as error:
            return False, str(error)
        return True, None

    sky.authentication.setup_runpod_authentication = set_up_authentication
    sky.clouds.RunPod._validate_api_key = staticmethod(validate_api_key)


def _for_our_clusters(ours: Callable[..., Any], skypilots: Callable[..., Any]) -> Callable[..., Any]:
    def route(*args: Any, **kwargs: Any) -> Any:
        cluster = inspect.signature(ours).bind(*args, **kwargs).arguments["cluster_name_on_cloud"]
        return (ours if cluster.startswith(_OURS) else skypilots)(*args, **kwargs)

    return route


def _delete_verda_disks_on_preemption() -> None:
    """By default Verda keeps, and bills for, the disk of a spot machine that it takes back."""
    from sky.adaptors.verda import VerdaClient

    create = VerdaClient.instance_create

    def instance_create(client: Any, payload: dict[str, Any]) -> Any:
        if payload["hostname"].startswith(_OURS) and payload["is_spot"]:
            payload = payload | {"os_volume": payload["os_volume"] | {"on_spot_discontinue": "delete_permanently"}}
        return create(client, payload)

    VerdaClient.instance_create = instance_create


def _prefer_nebius_key_to_token() -> None:
    """SkyPilot prefers the token file, which expires after 12 hours, to a service account's key, which does not."""
    from sky.adaptors import nebius

    read_token = nebius.get_iam_token
    nebius.get_iam_token = lambda: None if Path(nebius.credentials_path()).expanduser().exists() else read_token()
