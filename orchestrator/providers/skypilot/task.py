"""Describes a machine and its job as a SkyPilot task, and submits the task to SkyPilot's server."""

import importlib
import json
import os
import re
import shlex
import threading
from pathlib import Path
from typing import Any

from orchestrator.pricing import disks
from orchestrator.providers.base import MachineJob, ProviderError
from orchestrator.providers.skypilot import cluster_edits, identities, listing, machine_options, outbox, sdk
from orchestrator.providers.skypilot.availability import aws_zone_names
from orchestrator.providers.skypilot.bundle import STATE_FOLDER, job_name
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.providers.skypilot.secrets import registry_login, rented_providers
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer

_AUTODOWN_MINUTES = 10  # SkyPilot deletes a machine that is idle for this long, in case the watchdog never started.
# job.sh puts the script there. If the job has not begun, the script is missing and SkyPilot goes on to start the job.
_DELAY_RAY = f"bash ~/{STATE_FOLDER}/machine/delay_ray.sh ~/{STATE_FOLDER} || true"
_submit_lock = threading.Lock()  # SkyPilot's settings are global to the process.


def task_config(machine: Machine, job: MachineJob, workdir: Path) -> dict[str, Any]:
    """Returns the SkyPilot task for exactly one offer. Failover is left to the supervisor, which knows the budget."""
    offer, name = machine.offer, job_name(job)
    image = job.spec.recipe.compute.image if job.attempt else None
    autodown = {"idle_minutes": _AUTODOWN_MINUTES, "down": True, "wait_for": "jobs"}
    resources = {
        "infra": "/".join(filter(None, (offer.provider, offer.region, offer.zone))),
        "instance_type": offer.instance_type,
        "accelerators": {offer.gpu: offer.gpu_count} if offer.gpu else None,
        "use_spot": offer.spot,
        "disk_size": disks.ordered_gb(offer, machine.disk_gb, job.spec.recipe.compute if job.attempt else None),
        "image_id": f"docker:{image.removeprefix('docker:')}" if image else machine_options.default_image(offer),
        "autostop": autodown if CLOUDS[offer.provider].autodown else None,
    } | machine_options.resources(machine)
    begin = f"bash begin.sh ~/{STATE_FOLDER} {shlex.quote(name)} <{outbox.ARCHIVE}"
    return {
        "name": "orch",
        "num_nodes": offer.nodes,
        "resources": {key: value for key, value in resources.items() if value is not None},
        "workdir": str(workdir),
        "run": f"{begin}; rm {outbox.ARCHIVE}; touch ~/{STATE_FOLDER}/launched",
    } | ({"envs": registry_login(job.spec.recipe)} if image else {})


def prepare_server(provider: str) -> None:
    """Starts SkyPilot's server with orch's plugin, and makes sure that the server has enabled this cloud.

    The server remembers which clouds work, and would not notice keys that were added since it last checked.
    """
    sky = sdk.load()
    sdk.start_server()
    with _submit_lock:
        _require_plugin()
    enabled_clouds = sky.global_user_state.get_cached_enabled_clouds(
        sky.clouds.cloud.CloudCapability.COMPUTE, sky.skypilot_config.get_active_workspace()
    )
    if provider not in (str(cloud).lower() for cloud in enabled_clouds):
        with_keys = {name for name, cloud in CLOUDS.items() if cloud.has_key_files()}
        sky.get(sky.client.sdk.check(tuple(sorted(with_keys | {provider})), verbose=False))


def _require_plugin() -> None:
    """Restarts an idle server that lacks this version of the plugin, and raises ProviderError for a busy one.

    Without the plugin, SkyPilot would copy all of the user's keys to the machine.
    """
    sky = sdk.load()
    if _has_plugin():
        return
    requests = [request for request in sky.api_status() if not request.request_id.endswith("-daemon")]
    if not (requests or importlib.import_module("sky.jobs.scheduler").get_controller_process_records()):
        sky.api_stop()
        sky.server.common.get_api_server_status_response.cache_clear()
        sdk.start_server()
    if not _has_plugin():
        raise ProviderError(
            "SkyPilot's local server was started without this version of orch, and is busy. "
            "Let its requests finish, or run `sky api stop`."
        )


def _has_plugin() -> bool:
    plugins = sdk.load().server.common.make_authenticated_request("GET", "/api/plugins").json()["plugins"]
    return any(
        (plugin.get("name"), plugin.get("version")) == ("orch", cluster_edits.plugin_version()) for plugin in plugins
    )


def edits_for(machine: Machine, job: MachineJob, identity: dict[str, Any]) -> cluster_edits.Edits:
    """Returns the edits that the plugin makes to the cluster's config. `identity` is from `identities.prepare`."""
    provider = machine.offer.provider
    providers = [provider] if job.attempt else rented_providers(job.spec)
    return {
        "cluster": listing.name_at_provider(machine.name, provider),
        "key_paths": list(cluster_edits.key_files(providers, supervisor=not job.attempt)),
        "node_config": machine_options.node_config(machine, needs_cuda_13=job.spec.job.needs_cuda_13) | identity,
        # The launch of a detached supervisor waits for autodown, which needs Ray.
        "setup_commands": [_DELAY_RAY] if job.attempt else [],
    }


def submit_launch(machine: Machine, job: MachineJob, workdir: Path, identity: dict[str, Any]) -> str:
    """Submits the launch, and returns the id of the request at SkyPilot's server."""
    sky = sdk.load()
    machine = machine.model_copy(update={"offer": _with_zone_name(machine.offer)})
    with _submit_lock, sky.skypilot_config.replace_skypilot_config_in_process(sky_settings(machine, job)):
        task = sky.Task.from_yaml_config(task_config(machine, job, workdir))
        os.environ[cluster_edits.VARIABLE] = json.dumps(edits_for(machine, job, identity))
        try:
            return str(sky.launch(task, cluster_name=machine.name))
        finally:
            del os.environ[cluster_edits.VARIABLE]


def sky_settings(machine: Machine, job: MachineJob) -> Any:
    """Returns the user's SkyPilot settings, with the machine's identity in place of the user's keys."""
    settings, provider = sdk.load().skypilot_config.to_dict(), machine.offer.provider
    settings.pop("logs", None)  # SkyPilot's agent for remote logs would need a key of its own on the machine.
    if provider == "aws":
        settings.set_nested((provider, "remote_identity"), identities.aws_instance_role())
    elif provider == "gcp" or (provider == "azure" and job.attempt and not identities.configured_identity(provider)):
        settings.set_nested((provider, "remote_identity"), "SERVICE_ACCOUNT")
    return settings


def _with_zone_name(offer: Offer) -> Offer:
    """Returns the offer with an AWS zone's name, which SkyPilot takes, in place of the zone id from the catalog."""
    if offer.provider != "aws" or not offer.zone or not re.search(r"-az\d+$", offer.zone):
        return offer
    if name := aws_zone_names([offer.zone]).get(offer.zone):
        return offer.replace(zone=name)
    raise ValueError(f"The zone {offer.zone} is not enabled for this account.")
