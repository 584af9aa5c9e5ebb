"""Lists and deletes machines at the provider itself. The supervisor and the watchdog both use this module.

SkyPilot's `status` and `down` know only the machines that one computer launched, take up to half a minute on a dead
machine, and fail on an exited pod. So this module calls the layer below them, `sky.provision`, with the cluster's name
at the provider. Where that layer hides a price, misreads a state or will stop working, it calls the provider's own API.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any, cast

from .runpod_rest import RunPodRest

CLUSTER_TAG = "ray-cluster-name"  # Where a provider has tags, this tag holds SkyPilot's name for the machine.
_TIMEOUT_S = 15


@dataclass(frozen=True)
class Node:
    """One node of a machine, as its provider lists it."""

    id: str
    cluster: str  # This is SkyPilot's name for the machine at the provider, which all of its nodes share.
    up: bool  # This is true while the node runs or starts, and false if it is stopped, paused or broken.
    # The remaining fields are None if the provider does not report them.
    gpu: str | None = None
    gpu_count: int | None = None
    instance_type: str | None = None
    usd_per_hour: float | None = None
    created_at: float | None = None


def _module(name: str) -> Any:
    return importlib.import_module(name)


def cluster_of(node_name: str | None, *, salted: bool = False) -> str:
    """Returns the cluster's name from a node's name, or "" if SkyPilot did not name the node.

    `salted` is for providers at which SkyPilot adds four random hexadecimal digits to a node's name.
    """
    salt = "-[0-9a-f]{4}" if salted else ""
    match = re.fullmatch(f"(.+){salt}-(head|worker)", node_name or "")
    return match[1] if match else ""


def pod_node(pod: dict[str, Any]) -> Node:
    """Converts a pod, as RunPod's API describes it, to a Node."""
    gpu, up = pod.get("gpu") or {}, pod["status"] not in ("EXITED", "ERROR")
    return Node(pod["id"], cluster_of(pod["name"]), up, gpu.get("id"), gpu.get("count"), None, pod.get("cost"))


class Api:
    """Lists and deletes one provider's machines through `sky.provision`. Subclasses replace what fails there.

    `settings` is the `provider` section of SkyPilot's config for a cluster.
    """

    def __init__(self, provider: str, settings: dict[str, Any]) -> None:
        self.provider, self.settings = provider, settings

    def nodes(self, cluster: str) -> list[Node]:
        """Returns the cluster's nodes. If the provider does not answer, this raises and never returns an empty list."""
        listed = _module("sky.provision").query_instances(self.provider, cluster, cluster, self.settings)
        return [
            Node(str(key), cluster, getattr(status, "name", "") != "STOPPED") for key, (status, _) in listed.items()
        ]

    def priced_nodes(self, cluster: str) -> list[Node]:
        """Returns the cluster's nodes with their prices where known, which may take more requests than `nodes`."""
        return self.nodes(cluster)

    def delete(self, cluster: str) -> None:
        _module("sky.provision").terminate_instances(self.provider, cluster, self.settings)

    def tidy(self, cluster: str) -> None:
        """Removes the resources, such as disks, that remain after a machine has vanished or was never created."""

    def check_may_delete(self, nodes: list[Node]) -> None:
        """Raises if a dry run shows that the provider would refuse to delete these nodes."""


class AccountWideApi(Api):
    """An API that can list all of an account's machines, whichever computer launched them."""

    def everything(self) -> list[Node]:
        """Returns the nodes of every cluster in the account, or in its region if regions are listed separately."""
        raise NotImplementedError

    def regions(self) -> list[str]:
        """Returns the regions that must be listed separately, or one empty name if a single listing covers them all."""
        return [""]

    def nodes(self, cluster: str) -> list[Node]:
        return [node for node in self.everything() if node.cluster == cluster]


class _Grouped(Api):
    """Serves providers where a machine comes with a resource group or a security group.

    SkyPilot's deletion removes that group too.
    """

    def tidy(self, cluster: str) -> None:
        self.delete(cluster)


class _Gcp(Api):
    def tidy(self, cluster: str) -> None:
        """Removes the VPCs that SkyPilot creates for a cluster with the fast network, and that its deletion leaves."""
        if self.settings.get("network_tier") == "best":
            _module("sky.provision").cleanup_custom_multi_network(self.provider, cluster, self.settings)


class _Aws(AccountWideApi):
    """Calls EC2 directly, since SkyPilot's deletion looks up a VPC and fails in an account without a default VPC."""

    def _ec2(self) -> Any:
        region = self.settings.get("region") or "us-east-1"
        limits = {"connect_timeout": _TIMEOUT_S, "read_timeout": _TIMEOUT_S, "total_max_attempts": 3}
        return _module("sky.adaptors.aws").client("ec2", region_name=region, **limits)

    def regions(self) -> list[str]:
        return [region["RegionName"] for region in self._ec2().describe_regions()["Regions"]]

    def _instances(self, cluster: str) -> Iterator[dict[str, Any]]:
        states = {"Name": "instance-state-name", "Values": ["pending", "running", "stopping", "stopped"]}
        filters = [states, {"Name": f"tag:{CLUSTER_TAG}", "Values": [cluster]}]
        yield from (
            self._ec2()
            .get_paginator("describe_instances")
            .paginate(Filters=filters)
            .search("Reservations[].Instances[]")
        )

    def _node(self, instance: dict[str, Any]) -> Node:
        return Node(
            instance["InstanceId"],
            next(tag["Value"] for tag in instance["Tags"] if tag["Key"] == CLUSTER_TAG),
            instance["State"]["Name"] in ("pending", "running"),
            instance_type=instance["InstanceType"],
            created_at=instance["LaunchTime"].timestamp(),
        )

    def everything(self) -> list[Node]:
        return self.nodes("*")

    def nodes(self, cluster: str) -> list[Node]:
        return [self._node(instance) for instance in self._instances(cluster)]

    def priced_nodes(self, cluster: str) -> list[Node]:
        return [
            replace(self._node(instance), usd_per_hour=self._spot_usd(instance))
            for instance in self._instances(cluster)
        ]

    def _spot_usd(self, instance: dict[str, Any]) -> float | None:
        """Returns a spot instance's current price in USD an hour. Returns None for on-demand, or if it is unknown."""
        if instance.get("InstanceLifecycle") == "spot":
            with contextlib.suppress(_module("botocore.exceptions").ClientError):  # The key may lack this permission.
                history = self._ec2().describe_spot_price_history(
                    InstanceTypes=[instance["InstanceType"]],
                    AvailabilityZone=instance["Placement"]["AvailabilityZone"],
                    ProductDescriptions=["Linux/UNIX"],
                    StartTime=datetime.now(timezone.utc),  # noqa: UP017 - SkyPilot's Python is 3.10.
                )["SpotPriceHistory"]
                return float(max(history, key=lambda row: row["Timestamp"])["SpotPrice"]) if history else None
        return None

    def delete(self, cluster: str) -> None:
        if nodes := self.nodes(cluster):
            self._terminate([node.id for node in nodes], dry_run=False)

    def check_may_delete(self, nodes: list[Node]) -> None:
        self._terminate([node.id for node in nodes], dry_run=True)

    def _terminate(self, ids: list[str], *, dry_run: bool) -> None:
        """Terminates the instances, and raises only if EC2 refuses every one of them.

        A worker's role may terminate only the node that asks, so after a refusal each node is tried separately.
        """
        refusal = self._refusal(ids, dry_run)
        single_refusals = (
            [self._refusal([instance_id], dry_run) for instance_id in ids] if refusal and len(ids) > 1 else []
        )
        if refusal and all(single_refusals):
            raise refusal

    def _refusal(self, ids: list[str], dry_run: bool) -> Exception | None:
        """Asks EC2 to terminate the instances, and returns the error if permission is denied.

        Other errors are raised.
        """
        try:
            self._ec2().terminate_instances(InstanceIds=ids, DryRun=dry_run)
        except _module("botocore.exceptions").ClientError as error:
            code = error.response["Error"]["Code"]
            if code == "UnauthorizedOperation":
                return cast(Exception, error)
            if code != "DryRunOperation":
                raise
        return None


class _RunPod(AccountWideApi):
    _rest = RunPodRest()

    def everything(self) -> list[Node]:
        return [pod_node(pod) for pod in self._rest.every("pods") if pod["status"] != "TERMINATED"]

    def delete(self, cluster: str) -> None:
        for node in self.nodes(cluster):
            self._rest.call("DELETE", f"pods/{node.id}")

    def tidy(self, cluster: str) -> None:
        """Removes a private image's login, and SkyPilot's template for it. Both are free, so a failure is ignored."""
        for collection, suffix in (("templates", "docker-login-template"), ("registries", "registry-auth")):
            with contextlib.suppress(OSError):
                for resource in self._rest.every(collection):
                    if resource["name"] == f"{cluster}-{suffix}":
                        self._rest.call("DELETE", f"{collection}/{resource['id']}")


class _Lambda(AccountWideApi):
    def everything(self) -> list[Node]:
        instances = _module("sky.provision.lambda_cloud.lambda_utils").LambdaCloudClient().list_instances()
        return [
            self._node(instance)
            for instance in instances
            if instance["status"] not in ("terminating", "terminated", "preempted")
        ]

    @staticmethod
    def _node(instance: dict[str, Any]) -> Node:
        instance_type = instance.get("instance_type") or {}
        node = Node(instance["id"], cluster_of(instance.get("name")), True, instance_type=instance_type.get("name"))
        return replace(node, usd_per_hour=instance_type.get("price_cents_per_hour", 0) / 100 or None)


class Verda(AccountWideApi):
    """Calls Verda directly.

    SkyPilot's listing fails on some states, and its deletion skips a stopped, billed machine.
    """

    _GONE = ("discontinued", "deleted", "notfound")

    def __init__(self, provider: str, settings: dict[str, Any]) -> None:
        super().__init__(provider, settings)
        self._client = _module("sky.adaptors.verda")._HTTPClient()

    def _get(self, path: str) -> Any:
        return self._client.get(path, timeout=_TIMEOUT_S).json()

    def _instances(self) -> list[dict[str, Any]]:
        return [instance for instance in self._get("/instances") if instance["status"] not in self._GONE]

    def everything(self) -> list[Node]:
        return [
            Node(
                instance["id"],
                cluster_of(instance["hostname"]),
                instance["status"] not in ("offline", "error", "no_capacity", "installation_failed"),
                gpu_count=(instance.get("gpu") or {}).get("number_of_gpus"),
                instance_type=instance.get("instance_type"),
                usd_per_hour=instance.get("price_per_hour"),
            )
            for instance in self._instances()
        ]

    def delete(self, cluster: str) -> None:
        """Deletes the machine with its disk.

        Unless the request names the disk, that goes to the trash with its keys.
        """
        for instance in self._instances():
            if cluster_of(instance["hostname"]) == cluster:
                request: dict[str, Any] = {"id": [instance["id"]], "action": "delete"}
                if disk := instance.get("os_volume_id"):  # An empty list would keep the disk.
                    request |= {"volume_ids": [disk], "delete_permanently": True}
                self._client.put("/instances", request, timeout=_TIMEOUT_S)

    def loose_disks(self) -> list[dict[str, Any]]:
        """Returns the disks that are billed with no machine, and those that can still be restored from the trash."""
        detached = [disk for disk in self._get("/volumes") if disk["status"] == "detached"]
        return detached + [disk for disk in self._get("/volumes/trash") if not disk.get("is_permanently_deleted")]

    def tidy(self, cluster: str) -> None:
        if ids := [disk["id"] for disk in self.loose_disks() if cluster_of(disk["name"]) == cluster]:
            self._client.put("/volumes", {"id": ids, "action": "delete", "is_permanent": True}, timeout=_TIMEOUT_S)


class DigitalOcean(Api):
    """Also removes unattached volumes.

    SkyPilot creates a volume before attaching it, and deletes only attached ones.
    """

    @staticmethod
    def every(collection: str) -> Iterator[dict[str, Any]]:
        """Yields every item of `droplets` or `volumes`, over all pages."""
        operations = getattr(_module("sky.provision.do.utils").client(), collection)
        # Droplets with GPUs are left out of the listing unless it asks for them.
        for query in ({}, {"type": "gpus"}) if collection == "droplets" else ({},):
            for number in itertools.count(1):
                page = operations.list(per_page=200, page=number, **query)
                yield from page[collection]
                if "next" not in (page.get("links") or {}).get("pages", {}):
                    break

    @classmethod
    def loose_disks(cls) -> list[dict[str, Any]]:
        """Returns the volumes that are attached to no droplet."""
        return [volume for volume in cls.every("volumes") if not volume.get("droplet_ids")]

    def tidy(self, cluster: str) -> None:
        for volume in self.loose_disks():
            if cluster_of(volume["name"], salted=True) == cluster:
                _module("sky.provision.do.utils").client().volumes.delete(volume["id"])


class _Vast(AccountWideApi):
    """Lists Vast's machines itself, since SkyPilot's query fails on a paused machine.

    orch does not rent at Vast, but a stored run may have a machine there.
    """

    def everything(self) -> list[Node]:
        up_states, instances = (
            ("UNKNOWN", "CREATED", "LOADING", "RUNNING"),
            _module("sky.provision.vast.utils").list_instances(),
        )
        return [
            Node(key, cluster_of(instance["name"]), instance["status"] in up_states)
            for key, instance in instances.items()
        ]


class _Yotta(Api):
    """Leaves terminated pods out. SkyPilot reports them as stopped, so a deletion could never be confirmed."""

    def nodes(self, cluster: str) -> list[Node]:
        listed = _module("sky.provision.yotta.yotta_utils").yotta_client.list_instances(cluster)
        return [
            Node(str(key), cluster, pod["status"] not in ("PAUSED", "FAILED"))
            for key, pod in listed.items()
            if pod["status"] != "TERMINATED"
        ]


_APIS: dict[str, type[Api]] = {
    "aws": _Aws,
    "azure": _Grouped,
    "do": DigitalOcean,
    "gcp": _Gcp,
    "lambda": _Lambda,
    "nebius": _Grouped,
    "runpod": _RunPod,
    "vast": _Vast,
    "verda": Verda,
    "yotta": _Yotta,
}
ACCOUNT_WIDE_APIS = {name: kind for name, kind in _APIS.items() if issubclass(kind, AccountWideApi)}


def api_of(provider: str, settings: dict[str, Any]) -> Api:
    return _APIS.get(provider, Api)(provider, settings)
