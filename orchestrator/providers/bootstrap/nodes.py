"""List and delete machines at the provider itself. The supervisor and the watchdog share this.

SkyPilot's `status` and `down` know only one computer's machines, take up to half a minute on a dead one and
fail on an exited pod. So this calls the layer below them, by the name that the provider has; or the provider's
API, where that layer hides a price, misreads a state or will stop working.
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

CLUSTER_TAG = "ray-cluster-name"  # Where a provider has tags, SkyPilot puts its name for the machine in this one.
_TIMEOUT_S = 15


@dataclass(frozen=True)
class Node:
    id: str
    cluster: str  # SkyPilot's name for the machine at the provider, which all of its nodes share.
    up: bool  # Or starting. Otherwise it is stopped, paused or broken.
    # The rest is None where the provider does not say.
    gpu: str | None = None
    gpu_count: int | None = None
    instance_type: str | None = None
    usd_per_hour: float | None = None
    created_at: float | None = None


def _module(name: str) -> Any:
    return importlib.import_module(name)


def cluster_of(node_name: str | None, *, salted: bool = False) -> str:
    """At some providers SkyPilot salts a node's name with four random hexadecimal digits."""
    salt = "-[0-9a-f]{4}" if salted else ""
    found = re.fullmatch(f"(.+){salt}-(head|worker)", node_name or "")
    return found[1] if found else ""


def pod_node(pod: dict[str, Any]) -> Node:
    gpu, up = pod.get("gpu") or {}, pod["status"] not in ("EXITED", "ERROR")
    return Node(pod["id"], cluster_of(pod["name"]), up, gpu.get("id"), gpu.get("count"), None, pod.get("cost"))


class Api:
    """Through SkyPilot. `settings` is the `provider` section of its record of a cluster."""

    def __init__(self, provider: str, settings: dict[str, Any]) -> None:
        self.provider, self.settings = provider, settings

    def nodes(self, cluster: str) -> list[Node]:
        """Raises, and never returns an empty list, when the provider does not answer."""
        listed = _module("sky.provision").query_instances(self.provider, cluster, cluster, self.settings)
        return [
            Node(str(key), cluster, getattr(status, "name", "") != "STOPPED") for key, (status, _) in listed.items()
        ]

    def priced_nodes(self, cluster: str) -> list[Node]:
        return self.nodes(cluster)

    def delete(self, cluster: str) -> None:
        _module("sky.provision").terminate_instances(self.provider, cluster, self.settings)

    def tidy(self, cluster: str) -> None:
        """Remove what outlives a machine that has vanished, or was never made."""

    def check_may_delete(self, nodes: list[Node]) -> None:
        """Raises if the provider says beforehand that it would refuse."""


class WholeListing(Api):
    """Can list all of an account's machines, whichever computer launched them."""

    def everything(self) -> list[Node]:
        raise NotImplementedError

    def regions(self) -> list[str]:
        """Those that must each be asked."""
        return [""]

    def nodes(self, cluster: str) -> list[Node]:
        return [node for node in self.everything() if node.cluster == cluster]


class _Grouped(Api):
    """A machine comes with a resource group or a security group, which SkyPilot's delete also removes."""

    def tidy(self, cluster: str) -> None:
        self.delete(cluster)


class _Gcp(Api):
    def tidy(self, cluster: str) -> None:
        """SkyPilot makes several VPCs for each cluster that has the fast network, and its delete leaves them."""
        if self.settings.get("network_tier") == "best":
            _module("sky.provision").cleanup_custom_multi_network(self.provider, cluster, self.settings)


class _Aws(WholeListing):
    """SkyPilot's delete first looks up a VPC, and fails in an account that has no default one."""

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
        return [replace(self._node(each), usd_per_hour=self._spot_usd(each)) for each in self._instances(cluster)]

    def _spot_usd(self, instance: dict[str, Any]) -> float | None:
        if instance.get("InstanceLifecycle") == "spot":
            with contextlib.suppress(_module("botocore.exceptions").ClientError):  # The key may lack this right.
                history = self._ec2().describe_spot_price_history(
                    InstanceTypes=[instance["InstanceType"]],
                    AvailabilityZone=instance["Placement"]["AvailabilityZone"],
                    ProductDescriptions=["Linux/UNIX"],
                    StartTime=datetime.now(timezone.utc),  # noqa: UP017 - SkyPilot's Python is 3.10.
                )["SpotPriceHistory"]
                return float(max(history, key=lambda each: each["Timestamp"])["SpotPrice"]) if history else None
        return None

    def delete(self, cluster: str) -> None:
        if nodes := self.nodes(cluster):
            self._terminate([node.id for node in nodes], dry_run=False)

    def check_may_delete(self, nodes: list[Node]) -> None:
        self._terminate([node.id for node in nodes], dry_run=True)

    def _terminate(self, ids: list[str], *, dry_run: bool) -> None:
        """A worker's role may terminate only the node that asks, so after a refusal each node is tried alone."""
        refusal = self._refusal(ids, dry_run)
        alone = [self._refusal([one], dry_run) for one in ids] if refusal and len(ids) > 1 else []
        if refusal and all(alone):
            raise refusal

    def _refusal(self, ids: list[str], dry_run: bool) -> Exception | None:
        try:
            self._ec2().terminate_instances(InstanceIds=ids, DryRun=dry_run)
        except _module("botocore.exceptions").ClientError as error:
            code = error.response["Error"]["Code"]
            if code == "UnauthorizedOperation":
                return cast(Exception, error)
            if code != "DryRunOperation":
                raise
        return None


class _RunPod(WholeListing):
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
                for each in self._rest.every(collection):
                    if each["name"] == f"{cluster}-{suffix}":
                        self._rest.call("DELETE", f"{collection}/{each['id']}")


class _Lambda(WholeListing):
    def everything(self) -> list[Node]:
        listed = _module("sky.provision.lambda_cloud.lambda_utils").LambdaCloudClient().list_instances()
        return [self._node(each) for each in listed if each["status"] not in ("terminating", "terminated", "preempted")]

    @staticmethod
    def _node(instance: dict[str, Any]) -> Node:
        kind = instance.get("instance_type") or {}
        node = Node(instance["id"], cluster_of(instance.get("name")), True, instance_type=kind.get("name"))
        return replace(node, usd_per_hour=kind.get("price_cents_per_hour", 0) / 100 or None)


class Verda(WholeListing):
    """SkyPilot's listing fails on some states, and its delete skips a machine that is off, which still bills."""

    _GONE = ("discontinued", "deleted", "notfound")

    def __init__(self, provider: str, settings: dict[str, Any]) -> None:
        super().__init__(provider, settings)
        self._client = _module("sky.adaptors.verda")._HTTPClient()

    def _get(self, path: str) -> Any:
        return self._client.get(path, timeout=_TIMEOUT_S).json()

    def _instances(self) -> list[dict[str, Any]]:
        return [each for each in self._get("/instances") if each["status"] not in self._GONE]

    def everything(self) -> list[Node]:
        return [
            Node(
                each["id"],
                cluster_of(each["hostname"]),
                each["status"] not in ("offline", "error", "no_capacity", "installation_failed"),
                gpu_count=(each.get("gpu") or {}).get("number_of_gpus"),
                instance_type=each.get("instance_type"),
                usd_per_hour=each.get("price_per_hour"),
            )
            for each in self._instances()
        ]

    def delete(self, cluster: str) -> None:
        """Only a disk that the request names is deleted for good. Otherwise it lies in the trash, with its keys."""
        for instance in self._instances():
            if cluster_of(instance["hostname"]) == cluster:
                order: dict[str, Any] = {"id": [instance["id"]], "action": "delete"}
                if disk := instance.get("os_volume_id"):  # An empty list would keep the disk.
                    order |= {"volume_ids": [disk], "delete_permanently": True}
                self._client.put("/instances", order, timeout=_TIMEOUT_S)

    def loose_disks(self) -> list[dict[str, Any]]:
        """Returns the disks that are billed with no machine, and those that can still be restored from the trash."""
        detached = [each for each in self._get("/volumes") if each["status"] == "detached"]
        return detached + [each for each in self._get("/volumes/trash") if not each.get("is_permanently_deleted")]

    def tidy(self, cluster: str) -> None:
        if ids := [each["id"] for each in self.loose_disks() if cluster_of(each["name"]) == cluster]:
            self._client.put("/volumes", {"id": ids, "action": "delete", "is_permanent": True}, timeout=_TIMEOUT_S)


class DigitalOcean(Api):
    """SkyPilot makes a volume before it attaches it, and deletes only the volumes that are attached."""

    @staticmethod
    def every(collection: str) -> Iterator[dict[str, Any]]:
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
        return [volume for volume in cls.every("volumes") if not volume.get("droplet_ids")]

    def tidy(self, cluster: str) -> None:
        for volume in self.loose_disks():
            if cluster_of(volume["name"], salted=True) == cluster:
                _module("sky.provision.do.utils").client().volumes.delete(volume["id"])


class _Vast(WholeListing):
    """Nothing is rented there now, but a stored run may have a machine. SkyPilot's query fails on a paused one."""

    def everything(self) -> list[Node]:
        alive, listed = (
            ("UNKNOWN", "CREATED", "LOADING", "RUNNING"),
            _module("sky.provision.vast.utils").list_instances(),
        )
        return [Node(key, cluster_of(each["name"]), each["status"] in alive) for key, each in listed.items()]


class _Yotta(Api):
    """SkyPilot reports a terminated pod as a stopped one, which could never be confirmed gone."""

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
WHOLE_LISTINGS = {name: kind for name, kind in _APIS.items() if issubclass(kind, WholeListing)}


def api_of(provider: str, settings: dict[str, Any]) -> Api:
    return _APIS.get(provider, Api)(provider, settings)
