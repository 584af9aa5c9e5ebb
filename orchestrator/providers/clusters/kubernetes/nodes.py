"""Reads the GPUs of a Kubernetes cluster from its nodes, and what its pods have taken of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.providers.clusters.kubernetes.kubectl import Resource
from orchestrator.providers.clusters.sizes import Node
from orchestrator.recipe.cluster_settings import Kubernetes
from orchestrator.recipe.values import parse_gpu
from orchestrator.system.gpus import Gpu, find_gpu

NVIDIA, AMD, DISK = "nvidia.com/gpu", "amd.com/gpu", "ephemeral-storage"
# The first of these labels that names a known GPU is used. The earlier ones also give its memory and its form.
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "skypilot.co/accelerator",
    "gpu.nvidia.com/class",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
)
_QUANTITY = re.compile(r"([\d.]+(?:[eE][+-]?\d+)?)(m|[kMGTPE]|[KMGTPE]i)?")
_CORE_SHARE = 0.75  # The rest of a node's cores is left for the pods that run on every node.


class GpuKind(NamedTuple):
    """One model of GPU, and the label that picks its nodes. The label is empty if the user has named the model."""

    model: str
    label: str = ""
    value: str = ""


def resource_of(gpu: Gpu | None) -> str:
    return AMD if gpu and gpu.amd else NVIDIA


def parse_quantity(text: object) -> float:
    """Returns the number that a quantity like `500m` or `16Gi` stands for, or 0 if it is none."""
    if not (match := _QUANTITY.fullmatch(str(text))):
        return 0.0
    number, suffix = float(match[1]), match[2]
    if suffix in (None, "m"):
        return number / (1000 if suffix else 1)
    return number * float((1024 if suffix.endswith("i") else 1000) ** ("KMGTPE".index(suffix[0].upper()) + 1))


def gpu_nodes(
    nodes: Sequence[Resource], pods: Sequence[Resource], settings: Kubernetes
) -> tuple[dict[GpuKind, list[Node]], list[str]]:
    """Returns the nodes that the job's pods could run on by their kind of GPU, and why other GPU nodes are left out."""
    taken = Counter[str]()
    for pod in pods:
        for container in pod["spec"]["containers"]:
            limits = container.get("resources", {}).get("limits", {})
            taken[pod["spec"].get("nodeName")] += sum(int(parse_quantity(limits.get(name))) for name in (NVIDIA, AMD))
    by_kind, problems = defaultdict[GpuKind, list[Node]](list), dict[str, None]()
    for node in nodes:
        allocatable, labels = node["status"].get("allocatable", {}), node["metadata"].get("labels", {})
        count = int(max(parse_quantity(allocatable.get(name)) for name in (NVIDIA, AMD)))
        is_ready = {"type": "Ready", "status": "True"}.items() <= _condition(node, "Ready").items()
        is_selected = settings.node_selector.items() <= labels.items()
        if not (count and is_ready and is_selected) or node["spec"].get("unschedulable"):
            continue
        if taint := _untolerated_taint(node, settings):
            problems[f"Nodes with the taint {taint} are left out. compute.kubernetes.tolerations would allow them."] = (
                None
            )
        elif any(re.search("SHARED|MIG", labels.get(label, "")) for label in _MODEL_LABELS):
            problems["Nodes whose GPUs are shared or sliced are left out."] = None
        elif kind := _kind(labels, settings):
            cores, memory, disk = (parse_quantity(allocatable.get(name)) for name in ("cpu", "memory", DISK))
            free = count - taken[node["metadata"]["name"]]
            by_kind[kind].append(Node(count, free, _CORE_SHARE * cores, memory / 2**30, disk / 1e9 or None))
        else:
            problems["No label names the GPUs of some nodes. Name them in compute.kubernetes.gpu."] = None
    return by_kind, list(problems)


def _condition(node: Resource, kind: str) -> Resource:
    return next((condition for condition in node["status"].get("conditions", ()) if condition["type"] == kind), {})


def _untolerated_taint(node: Resource, settings: Kubernetes) -> str | None:
    keys = (taint["key"] for taint in node["spec"].get("taints", ()) if taint["effect"] != "PreferNoSchedule")
    return next((key for key in keys if key not in (NVIDIA, AMD, *settings.tolerations)), None)


def _kind(labels: dict[str, str], settings: Kubernetes) -> GpuKind | None:
    for label in _MODEL_LABELS:
        if gpu := find_gpu(labels.get(label, "")):
            return GpuKind(gpu.name, label, labels[label])
    gpu = find_gpu(parse_gpu(settings.gpu).gpu) if settings.gpu else None
    return GpuKind(gpu.name) if gpu else None
