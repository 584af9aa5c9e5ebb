"""Describe a machine and its job to SkyPilot, and hand them in."""

import math
import re
import shlex
import threading
from pathlib import Path
from typing import Any

from orchestrator.providers.base import MachineJob
from orchestrator.providers.skypilot import outbox, sdk
from orchestrator.providers.skypilot.availability import aws_zone_names
from orchestrator.providers.skypilot.bundle import STATE, job_name
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.providers.skypilot.secrets import registry_login
from orchestrator.runs.records import Machine, Offer

_AUTODOWN_MINUTES = 10  # Behind the watchdog, in case that never started.
_LEAST_DISK_GB = 60  # The system image, CUDA libraries and the installer's cache.
_IMAGE_GB = 40
_SMALLEST_SOLD_GB = {"scp": 100}
_RUNPOD_GB_PER_VCPU = 10  # The most that a pod without GPUs may have.
_submitting = threading.Lock()  # SkyPilot's settings are global to the process.


def task_config(machine: Machine, job: MachineJob, workdir: Path) -> dict[str, Any]:
    """One exact offer: failing over is the supervisor's job, since only it knows the budget."""
    offer, name = machine.offer, job_name(job)
    image = job.spec.recipe.compute.image if job.attempt else None
    autodown = {"idle_minutes": _AUTODOWN_MINUTES, "down": True, "wait_for": "jobs"}
    resources = {
        "infra": "/".join(filter(None, (offer.provider, offer.region, offer.zone))),
        "instance_type": offer.instance_type,
        "accelerators": {offer.gpu: offer.gpu_count} if offer.gpu else None,
        "use_spot": offer.spot,
        "disk_size": _disk_gb(machine, job),
        "image_id": image and f"docker:{image.removeprefix('docker:')}",
        "autostop": autodown if CLOUDS[offer.provider].autodown else None,
    }
    begin = f"bash begin.sh ~/{STATE} {shlex.quote(name)} <{outbox.ARCHIVE}"
    return {
        "name": "orch",
        "num_nodes": offer.nodes,
        "resources": {key: value for key, value in resources.items() if value is not None},
        "workdir": str(workdir),
        "run": f"{begin}; rm {outbox.ARCHIVE}; touch ~/{STATE}/launched",
    } | ({"envs": registry_login(job.spec.recipe)} if image else {})


def prepare_server(provider: str) -> None:
    """It remembers which clouds work, and by itself would not notice keys that were added since."""
    sky = sdk.load()
    sdk.start_server()
    known = sky.global_user_state.get_cached_enabled_clouds(
        sky.clouds.cloud.CloudCapability.COMPUTE, sky.skypilot_config.get_active_workspace()
    )
    if provider not in (str(cloud).lower() for cloud in known):
        with_keys = {name for name, cloud in CLOUDS.items() if cloud.has_key_files()}
        sky.get(sky.client.sdk.check(tuple(sorted(with_keys | {provider})), verbose=False))


def submit_launch(machine: Machine, job: MachineJob, workdir: Path) -> str:
    """Returns the id of the request at SkyPilot's server."""
    sky = sdk.load()
    machine = machine.model_copy(update={"offer": _with_zone_name(machine.offer)})
    with _submitting, sky.skypilot_config.replace_skypilot_config_in_process(sky_settings(machine, job)):
        task = sky.Task.from_yaml_config(task_config(machine, job, workdir))
        return str(sky.launch(task, cluster_name=machine.name))


def most_disk_gb(offer: Offer) -> float:
    return int(offer.vcpus or 2) * _RUNPOD_GB_PER_VCPU if offer.provider == "runpod" and not offer.gpu else math.inf


def _disk_gb(machine: Machine, job: MachineJob) -> int:
    offer, compute = machine.offer, job.spec.recipe.compute
    planned_gb = compute.disk_gb or max(machine.disk_gb, _LEAST_DISK_GB) + _IMAGE_GB * bool(compute.image)
    wanted_gb = max(planned_gb if job.attempt else _LEAST_DISK_GB, _SMALLEST_SOLD_GB.get(offer.provider, 0))
    return int(min(wanted_gb, most_disk_gb(offer)))


def sky_settings(machine: Machine, job: MachineJob) -> Any:
    """The user's SkyPilot settings, with the user's keys kept off a worker wherever SkyPilot allows it."""
    sky = sdk.load()
    settings, identity = sky.skypilot_config.to_dict(), (machine.offer.provider, "remote_identity")
    if CLOUDS[machine.offer.provider].role and settings.get_nested(identity, None) is None:
        settings.set_nested(identity, "SERVICE_ACCOUNT")
    if job.attempt:
        sections = sky.utils.schemas.get_config_schema()["properties"]
        for name in {*CLOUDS, "kubernetes"} - {machine.offer.provider}:
            if "remote_identity" in sections.get(name, {}).get("properties", {}):
                settings.set_nested((name, "remote_identity"), "NO_UPLOAD")
    return settings


def _with_zone_name(offer: Offer) -> Offer:
    """AWS's catalog has zone ids, and SkyPilot takes names."""
    if offer.provider != "aws" or not offer.zone or not re.search(r"-az\d+$", offer.zone):
        return offer
    if name := aws_zone_names([offer.zone]).get(offer.zone):
        return offer.but(zone=name)
    raise ValueError(f"The zone {offer.zone} is not enabled for this account.")
