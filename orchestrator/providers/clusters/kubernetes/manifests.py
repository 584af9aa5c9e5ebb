"""Builds the resources of one machine: a Job with a pod for each node, and the Secrets that the Job owns."""

import base64
import itertools
import os
from collections.abc import Mapping, Sequence

from orchestrator.providers.clusters.kubernetes.kubectl import Resource
from orchestrator.providers.clusters.kubernetes.nodes import DISK, resource_of
from orchestrator.providers.clusters.provider import queue_of
from orchestrator.providers.hosts.guest import FOLDER
from orchestrator.recipe.cluster_settings import Kubernetes
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.requeue import EXIT_FAILED, EXIT_GOES_ON, EXIT_TRY_AGAIN
from orchestrator.system.gpus import find_gpu

MACHINE_LABEL = "orch/machine"
DEFAULT_IMAGE = "python:3.11-bookworm"
CONTAINER = "worker"
_SECRET_BYTES = 700_000  # A Secret holds at most 1 MiB.
_USER_ID = 1000
_TRIES_PER_NODE = 3
# An ended Job is deleted, with its pods and Secrets, this long after its end. A supervisor looks more often than that.
_KEPT_S = 90
_MOUNT, _WORK = "/orch-secrets", "/orch"
_START = (
    f"mkdir {_WORK}/job && cat {_MOUNT}/bundle-* | tar -xzm --no-same-owner -C {_WORK}/job || exit {EXIT_FAILED}; "
    f'exec bash {_WORK}/job/code/orchestrator/providers/clusters/kubernetes/pod.sh "$0" {_WORK}/job {_MOUNT}'
)


def secret_contents(name: str, exports: bytes, archive: bytes) -> dict[str, dict[str, bytes]]:
    """Returns the files of each Secret by its name: the job's secrets, and then its bundle in pieces."""
    starts = range(0, len(archive), _SECRET_BYTES)
    pieces = {
        f"{name}-{n}": {f"bundle-{n:03d}": archive[start : start + _SECRET_BYTES]} for n, start in enumerate(starts)
    }
    return {name: {"secrets.sh": exports, "renewed-keys": b""}, **pieces}


def secret_data(files: Mapping[str, bytes]) -> Resource:
    return {"data": {name: base64.b64encode(content).decode() for name, content in files.items()}}


def secret(name: str, files: Mapping[str, bytes], job: Resource) -> Resource:
    """Returns a Secret that Kubernetes deletes together with the Job."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"]}
    metadata = {"name": name, "labels": {MACHINE_LABEL: owner["name"]}, "ownerReferences": [owner]}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, **secret_data(files)}


def job(
    name: str, offer: Offer, settings: Kubernetes, *, secrets: Sequence[str], grace_s: float, disk_gb: float
) -> Resource:
    """Returns a suspended Job. Kubernetes replaces each pod that is evicted, deleted, or asks to go on."""
    queue_label = {"kueue.x-k8s.io/queue-name": settings.queue} if settings.queue else {}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [EXIT_GOES_ON, EXIT_TRY_AGAIN]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [EXIT_FAILED]}},
    ]
    # A service mesh's sidecar would outlive the worker, and keep its pod and its GPUs for ever.
    no_sidecars = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
    # An autoscaler must not evict a pod only in order to empty its node.
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", **no_sidecars}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": {MACHINE_LABEL: name, **queue_label}},
        "spec": {
            "suspend": True,
            "completionMode": "Indexed",
            "completions": offer.nodes,
            "parallelism": offer.nodes,
            "backoffLimit": _TRIES_PER_NODE * offer.nodes,
            "podFailurePolicy": {"rules": rules},
            "ttlSecondsAfterFinished": _KEPT_S,
            "template": {
                "metadata": {"labels": {MACHINE_LABEL: name, **no_sidecars}, "annotations": annotations},
                "spec": _pod(offer, settings, secrets, grace_s, disk_gb),
            },
        },
    }


def _pod(offer: Offer, settings: Kubernetes, secrets: Sequence[str], grace_s: float, disk_gb: float) -> Resource:
    """Returns a pod that meets the `restricted` security standard, and has no access to the cluster's API."""
    gpu_resource = resource_of(find_gpu(offer.gpu))
    resources = {
        gpu_resource: offer.gpu_count,
        "cpu": offer.vcpus and f"{int(offer.vcpus * 1000)}m",
        "memory": offer.ram_gib and f"{int(offer.ram_gib * 1024)}Mi",
    }
    # The disk has no limit, since passing one would evict the pod although its node has room.
    disk_gb = min(disk_gb, queue_of(offer).disk_share_gb or 0)
    requests = {DISK: f"{int(disk_gb * 1000)}M"} if disk_gb else {}
    claims = {claim: f"claim-{number}" for number, claim in enumerate(dict.fromkeys(settings.volumes.values()))}
    volumes = [
        {"name": "secrets", "projected": {"sources": [{"secret": {"name": secret}} for secret in secrets]}},
        {"name": "work", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
        *({"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in claims.items()),
    ]
    mounts = itertools.chain(
        {_MOUNT: "secrets", _WORK: "work", "/dev/shm": "shm"}.items(),
        ((path, claims[claim]) for path, claim in settings.volumes.items()),
    )
    # Files on a shared disk must belong to the user, who goes on to read and delete them.
    user_id, group_id = (os.getuid(), os.getgid()) if settings.volumes else (_USER_ID, _USER_ID)
    container = {
        "name": CONTAINER,
        "image": settings.image or DEFAULT_IMAGE,
        "command": ["bash", "-c", _START, f"{settings.folder or _WORK}/{FOLDER}"],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "ORCH_SIGTERM_GRACE_S", "value": f"{grace_s:.0f}"},
        ],
        "resources": {"limits": {name: amount for name, amount in resources.items() if amount}, "requests": requests},
        "volumeMounts": [{"name": name, "mountPath": path} for path, name in mounts],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": round(grace_s),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsUser": user_id,
            "runAsGroup": group_id,
            "runAsNonRoot": user_id != 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": settings.node_selector | queue_of(offer).selector,
        "tolerations": [{"key": key, "operator": "Exists"} for key in (gpu_resource, *settings.tolerations)],
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        "containers": [container],
        "volumes": volumes,
    }
