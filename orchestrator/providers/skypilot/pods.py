"""Provisions RunPod's pods over its REST API, in place of SkyPilot's provisioner, which uses GraphQL.

The public functions implement the interface of `sky.provision`. SkyPilot calls them by name, and some of them with
keyword arguments. A machine is always one pod.
"""

import base64
import contextlib
import re
import time
from typing import Any

from orchestrator.providers.bootstrap.nodes import api_of, pod_node
from orchestrator.providers.bootstrap.runpod_rest import RunPodError, RunPodRest
from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.system.gpus import find_gpu

_CREATE_TIMEOUT_S = 30
_START_TIMEOUT_S = 3600  # A large image downloads for a long time.
_POLL_S = 5
_VCPUS_PER_GPU = 4
_BLACKWELL = re.compile(r"Blackwell|\bG?B\d00\b|RTX 50[5-9]0")


def run_instances(region: str, cluster_name: str, cluster_name_on_cloud: str, config: Any) -> Any:
    from sky.provision.common import ProvisionRecord

    existing = _pods(cluster_name_on_cloud)
    pod = existing[0] if existing else _create(cluster_name_on_cloud, config)
    _wait_for_ssh_port(pod)
    return ProvisionRecord(
        provider_name="runpod",
        cluster_name=cluster_name_on_cloud,
        region=region,
        zone=config.provider_config["availability_zone"],
        head_instance_id=pod["id"],
        resumed_instance_ids=[],
        created_instance_ids=[] if existing else [pod["id"]],
    )


def get_cluster_info(region: str, cluster_name_on_cloud: str, provider_config: Any = None) -> Any:
    from sky.provision.common import ClusterInfo, InstanceInfo

    info = ClusterInfo({}, None, "runpod", provider_config)
    for pod in _pods(cluster_name_on_cloud):
        if address := _ssh_address(pod):
            # The API gives no private address, and a single node needs none to reach itself.
            instance = InstanceInfo(pod["id"], "127.0.0.1", address[0], {}, address[1], node_name=pod["id"])
            info.instances[pod["id"]], info.head_instance_id = [instance], pod["id"]
            # Otherwise Ray starts a process for each of the host's cores, not for each of the container's.
            if vcpus := (pod.get("gpu") or pod.get("cpu") or {}).get("vcpuCount"):
                info.custom_ray_options = {"num-cpus": str(int(vcpus))}
    return info


def query_instances(
    cluster_name: str,
    cluster_name_on_cloud: str,
    provider_config: Any = None,
    non_terminated_only: bool = True,
    retry_if_missing: bool = False,
) -> dict[str, tuple[Any, None]]:
    from sky.utils.status_lib import ClusterStatus

    states = {"RUNNING": ClusterStatus.UP, "EXITED": ClusterStatus.STOPPED}
    return {pod["id"]: (states.get(pod["status"], ClusterStatus.INIT), None) for pod in _pods(cluster_name_on_cloud)}


def terminate_instances(cluster_name_on_cloud: str, provider_config: Any = None, worker_only: bool = False) -> None:
    if not worker_only:
        api = api_of("runpod", {})
        api.delete(cluster_name_on_cloud)
        api.tidy(cluster_name_on_cloud)


def _pods(cluster: str) -> list[dict[str, Any]]:
    listed = RunPodRest().every("pods")
    return [pod for pod in listed if pod_node(pod).cluster == cluster and pod["status"] != "TERMINATED"]


def _create(cluster: str, config: Any) -> dict[str, Any]:
    """Creates the pod. The request is never retried, since one that gets no answer may still have created a pod."""
    from sky.provision.docker_utils import DockerLoginConfig

    node = config.node_config
    if node["Preemptible"]:
        raise ValueError("Spot pods are no longer offered.")
    request = {
        "name": f"{cluster}-head",
        "image": node["ImageId"],
        "disk": node["DiskSize"],
        "dataCenterIds": config.provider_config["availability_zone"].split(","),
        "ports": ["22/tcp"],
        "startSsh": True,
        "env": {"PUBLIC_KEY": node["PublicKey"]},
        "args": _start_command(),
        **_hardware(node["InstanceType"], needs_cuda_13=node.get("NeedsCuda13", False)),
    }
    if settings := config.provider_config.get("docker_login_config"):
        login = DockerLoginConfig(**settings)
        registry = {"name": f"{cluster}-registry-auth", "username": login.username, "password": login.password}
        request["registry"] = RunPodRest().call("POST", "registries", registry)["id"]
        request["image"] = login.format_image(node["ImageId"])
    return dict(RunPodRest().call("POST", "pods", request, timeout_s=_CREATE_TIMEOUT_S))


def _hardware(instance_type: str, *, needs_cuda_13: bool = False) -> dict[str, Any]:
    """Returns the request's hardware fields for an instance type such as `cpu3g-4-16` or `8x_H100-SXM_SECURE`."""
    from sky.provision.runpod.utils import GPU_NAME_MAP

    if instance_type.startswith("cpu"):
        flavor, vcpus, _ = instance_type.split("-")
        return {"cpu": {"id": flavor, "vcpuCount": int(vcpus)}}
    count, name, cloud = instance_type.split("_")
    gpu = {"id": GPU_NAME_MAP[name], "count": int(count.removesuffix("x")), "minVcpuCountPerGpu": _VCPUS_PER_GPU}
    if card := find_gpu(name):
        gpu["minRamPerGpu"] = card.sold_gb
    if not gpu["id"].startswith("AMD"):
        # bootstrap/install.sh needs driver 580 (CUDA 13.0) for Blackwell, and 525 (CUDA 12.0) for older cards.
        gpu["minCudaVersion"] = "13.0" if needs_cuda_13 or _BLACKWELL.search(gpu["id"]) else "12.0"
    return {"gpu": gpu, "cloud": cloud}


def _start_command() -> str:
    """Returns the container's command. RunPod splits it as a shell would, so the scripts are sent in base64."""
    steps = []
    for name in ("pod_ssh.sh", "pod_backstop.sh"):
        encoded = base64.b64encode((MACHINE_FILES / name).read_bytes()).decode()
        steps.append(f"echo {encoded} | base64 --decode >/tmp/{name};")
    return f"bash -c '{' '.join(steps)} bash /tmp/pod_ssh.sh & exec bash /tmp/pod_backstop.sh'"


def _wait_for_ssh_port(pod: dict[str, Any]) -> None:
    give_up_at = time.monotonic() + _START_TIMEOUT_S
    while not _ssh_address(pod):
        if pod["status"] in ("EXITED", "ERROR", "TERMINATED"):
            raise RuntimeError(f"RunPod took the machine away while it was starting: its state is {pod['status']}.")
        if time.monotonic() > give_up_at:
            raise TimeoutError("Timed out waiting for the pod's SSH port.")
        time.sleep(_POLL_S)
        with contextlib.suppress(OSError):  # The pod is billing, so an outage of the API is waited out.
            pod = _refresh_pod(pod)


def _refresh_pod(pod: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(RunPodRest().call("GET", f"pods/{pod['id']}"))
    except RunPodError as error:
        if error.status != 404:
            raise
        return pod | {"status": "TERMINATED"}


def _ssh_address(pod: dict[str, Any]) -> tuple[str, int] | None:
    if pod["status"] != "RUNNING":
        return None
    if direct := (pod.get("ssh") or {}).get("direct"):
        return direct["host"], int(direct["port"])
    ports = (pod.get("runtime") or {}).get("ports") or ()
    published = (port for port in ports if (port["private"], port["type"]) == (22, "tcp") and port.get("public"))
    return next(((port["ip"], int(port["public"])) for port in published), None)
