"""Asks a Kubernetes cluster what it offers the user, and whether it would admit their pods."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

from orchestrator.providers.base import PriceList, ProviderError
from orchestrator.providers.clusters.kubernetes import manifests
from orchestrator.providers.clusters.kubernetes.kubectl import Kubectl, Resource
from orchestrator.providers.clusters.kubernetes.nodes import AMD, NVIDIA, GpuKind, gpu_nodes, parse_quantity
from orchestrator.providers.clusters.provider import ClusterRefusal
from orchestrator.providers.clusters.sizes import Limit, Node, offers_of, tightest
from orchestrator.recipe.cluster_settings import Kubernetes
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.offers import KUBERNETES, Offer, Queue
from orchestrator.system.gpus import find_gpu

QUOTA_IN_USE = "exceeded quota"  # Unlike other refusals of a pod, this one passes when other pods end.
_RIGHTS = {"jobs": "create list patch delete", "secrets": "create list patch delete", "pods": "list delete"}
# Nodes that cannot be seen are taken to be this many, and to have these cores and this RAM for each GPU. Those with a
# GPU from Ampere on have half of its memory on top.
_UNSEEN_NODES, _UNSEEN_CORES, _UNSEEN_RAM_GIB = 64, 3.0, 14.0
_NAME_THE_GPUS = "name their GPUs in compute.kubernetes.gpu, like H100:8."


def survey(settings: Kubernetes) -> PriceList:
    """Returns the offers in the user's namespace. Raises ProviderError if there are none."""
    try:
        config = json.loads(Kubectl(settings.context or "", "").run("config", "view", "--minify", "--output=json"))
    except ProviderError as error:
        raise ClusterRefusal(f"Name a context of your kubeconfig in compute.kubernetes.context. ({error})") from error
    (context,) = config["contexts"]
    kubectl = Kubectl(context["name"], settings.namespace or context["context"].get("namespace") or "default")
    _check_rights(kubectl)
    by_kind, problems = _nodes(kubectl, settings)
    if not by_kind:
        raise ClusterRefusal(" ".join(problems) or f"No node has a GPU. If nodes are made on demand, {_NAME_THE_GPUS}")
    per_job, per_node = _limits(kubectl)
    offers: list[Offer] = []
    for kind, nodes in by_kind.items():
        template = Offer(
            provider=KUBERNETES,
            region=kubectl.context,
            zone=kubectl.namespace,
            instance_type=kind.value or None,
            gpu=kind.model,
            usd_per_hour=settings.usd_per_gpu_hour,
            queue=Queue(
                address=kubectl.context,
                folder=settings.folder or "",
                selector={kind.label: kind.value} if kind.label else {},
            ),
        )
        offers += offers_of(template, nodes, per_job, per_node, shares_nodes=True)
    if not offers:
        raise ClusterRefusal(f"The limits of the namespace {kubectl.namespace} allow no GPU.")
    _check_admission(kubectl, offers[0], settings)
    return PriceList(offers, problems)


def _nodes(kubectl: Kubectl, settings: Kubernetes) -> tuple[dict[GpuKind, list[Node]], list[str]]:
    """Returns the GPU nodes, or those that the user has described if none can be seen, and any problems."""
    pods: list[Resource] = []
    # Few users may list every pod. The GPUs then count as free, and the queue tells the truth.
    with suppress(ClusterRefusal):
        pods = kubectl.items("pods", "--all-namespaces", "--field-selector=status.phase=Running")
    try:
        by_kind, problems = gpu_nodes(kubectl.items("nodes"), pods, settings)
    except ClusterRefusal:
        by_kind, problems = {}, [f"You may not list its nodes, so {_NAME_THE_GPUS}"]
    name, count = parse_gpu(settings.gpu) if settings.gpu else ("", None)
    if by_kind or not (gpu := find_gpu(name)):
        return by_kind, problems
    count, ram_gib = count or 1, _UNSEEN_RAM_GIB + gpu.bf16 * gpu.memory_gib / 2
    return {GpuKind(gpu.name): [Node(count, count, _UNSEEN_CORES * count, ram_gib * count)] * _UNSEEN_NODES}, []


def _limits(kubectl: Kubectl) -> tuple[Limit, Limit]:
    """Returns what the namespace's quotas allow a job, and what its LimitRanges allow a pod."""
    found: list[Resource] = []
    with suppress(ClusterRefusal):
        found = kubectl.items("resourcequotas,limitranges")
    # A quota with a scope is for other pods, such as those of one priority.
    quotas = [item["spec"] for item in found if not item["spec"].keys() & {"scopes", "scopeSelector"}]
    ranges = (entry for item in found for entry in item["spec"].get("limits", ()))
    return (
        tightest(limit for quota in quotas for limit in _parse_limits(quota.get("hard", {}))),
        tightest(limit for entry in ranges for limit in _parse_limits(entry.get("max", {}))),
    )


def _parse_limits(amounts: Mapping[str, str]) -> Iterator[Limit]:
    for name, amount in amounts.items():
        resource, number = name.removeprefix("requests.").removeprefix("limits."), parse_quantity(amount)
        yield Limit(
            gpus=number if resource in (NVIDIA, AMD) else math.inf,
            cores=number if resource == "cpu" else math.inf,
            ram_gib=number / 2**30 if resource == "memory" else math.inf,
            nodes=number if resource == "pods" else math.inf,
        )


def _check_admission(kubectl: Kubectl, offer: Offer, settings: Kubernetes) -> None:
    """Raises ClusterRefusal if a Job or its pod would be refused. Both are dry runs, which create nothing."""
    job = manifests.job("orch-trial", offer, settings, secrets=["orch-trial"], grace_s=1, disk_gb=1)
    kubectl.create(job, "--dry-run=server")
    template = job["spec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "orch-trial"}}
    try:
        kubectl.create(pod | {"spec": template["spec"]}, "--dry-run=server")
    except ClusterRefusal as error:
        # A user who may not create pods themselves can still run a Job.
        if not any(phrase in str(error) for phrase in (QUOTA_IN_USE, "cannot create resource")):
            raise


def _check_rights(kubectl: Kubectl) -> None:
    """Raises ClusterRefusal unless the user may both make a job and remove it."""
    wanted = [(verb, kind) for kind, verbs in _RIGHTS.items() for verb in verbs.split()]
    reviews = [
        {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {
                "resourceAttributes": {
                    "namespace": kubectl.namespace,
                    "verb": verb,
                    "group": "batch" if kind == "jobs" else "",
                    "resource": kind,
                }
            },
        }
        for verb, kind in wanted
    ]
    answers = kubectl.run(
        *("create", "--filename=-", "--validate=false", "--output=jsonpath={.status.allowed} "),
        sent={"apiVersion": "v1", "kind": "List", "items": reviews},
    )
    if denied := [" ".join(right) for right, answer in zip(wanted, answers.split(), strict=True) if answer != "true"]:
        raise ClusterRefusal(
            f"In the namespace {kubectl.namespace} you may not {', '.join(denied)}. Set compute.kubernetes.namespace."
        )
