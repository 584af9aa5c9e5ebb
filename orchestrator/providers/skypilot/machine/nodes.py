"""List and delete machines at the provider itself. The supervisor and the watchdog share this.

SkyPilot's `status` and `down` know only one computer's machines, take up to half a minute on a dead one and
fail on an exited pod. So this calls the layer below them, by the name that the provider has; or the provider's
API, where that layer hides a price, misreads a state or will stop working.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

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


def _cluster_of(node_name: str | None) -> str:
    found = re.fullmatch(r"(.+)-(head|worker)", node_name or "")
    return found[1] if found else ""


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


class _Aws(WholeListing):
    """SkyPilot's delete first looks up a VPC, and fails in an account that has no default one."""

    _TAG = "ray-cluster-name"

    def _ec2(self) -> Any:
        region = self.settings.get("region") or "us-east-1"
        limits = {"connect_timeout": _TIMEOUT_S, "read_timeout": _TIMEOUT_S, "total_max_attempts": 3}
        return _module("sky.adaptors.aws").client("ec2", region_name=region, **limits)

    def regions(self) -> list[str]:
        return [region["RegionName"] for region in self._ec2().describe_regions()["Regions"]]

    def _instances(self, cluster: str) -> Iterator[dict[str, Any]]:
        states = {"Name": "instance-state-name", "Values": ["pending", "running", "stopping", "stopped"]}
        filters = [states, {"Name": f"tag:{self._TAG}", "Values": [cluster]}]
        yield from (
            self._ec2()
            .get_paginator("describe_instances")
            .paginate(Filters=filters)
            .search("Reservations[].Instances[]")
        )

    def _node(self, instance: dict[str, Any]) -> Node:
        return Node(
            instance["InstanceId"],
            next(tag["Value"] for tag in instance["Tags"] if tag["Key"] == self._TAG),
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
        if ids := [node.id for node in self.nodes(cluster)]:
            self._ec2().terminate_instances(InstanceIds=ids)

    def check_may_delete(self, nodes: list[Node]) -> None:
        try:
            self._ec2().terminate_instances(InstanceIds=[node.id for node in nodes], DryRun=True)
        except _module("botocore.exceptions").ClientError as error:
            if error.response["Error"]["Code"] != "DryRunOperation":
                raise


class _RunPod(WholeListing):
    """Its REST API, version 2. SkyPilot uses GraphQL, which RunPod is retiring."""

    def _call(self, method: str, path: str, **query: str) -> Any:
        url = f"{os.environ.get('RUNPOD_API_BASE_URL', 'https://api.runpod.io')}/v2/{path}"
        headers = {"Authorization": f"Bearer {_module('runpod').api_key}"}
        reply = _module("requests").request(method, url, params=query, headers=headers, timeout=_TIMEOUT_S)
        if not reply.ok and (method, reply.status_code) != ("DELETE", 404):
            raise OSError(f"RunPod answered {reply.status_code}: {reply.text:.300}")
        return reply

    def everything(self) -> list[Node]:
        pods, cursor = [], dict[str, str]()
        while True:
            page = self._call("GET", "pods", **cursor).json()
            pods += page["pods"]
            if not (page.get("pagination") or {}).get("hasNextPage"):
                return [self._node(pod) for pod in pods if pod["status"] != "TERMINATED"]
            cursor = {"cursor": page["pagination"]["nextCursor"]}

    @staticmethod
    def _node(pod: dict[str, Any]) -> Node:
        gpu, up = pod.get("gpu") or {}, pod["status"] not in ("EXITED", "ERROR")
        return Node(pod["id"], _cluster_of(pod["name"]), up, gpu.get("id"), gpu.get("count"), None, pod.get("cost"))

    def delete(self, cluster: str) -> None:
        for node in self.nodes(cluster):
            self._call("DELETE", f"pods/{node.id}")

    def tidy(self, cluster: str) -> None:
        """A private image's template and login. They cost nothing, so a failure is let pass."""
        with contextlib.suppress(Exception):
            super().delete(cluster)


class _Lambda(WholeListing):
    def everything(self) -> list[Node]:
        listed = _module("sky.provision.lambda_cloud.lambda_utils").LambdaCloudClient().list_instances()
        return [self._node(each) for each in listed if each["status"] not in ("terminating", "terminated", "preempted")]

    @staticmethod
    def _node(instance: dict[str, Any]) -> Node:
        kind = instance.get("instance_type") or {}
        node = Node(instance["id"], _cluster_of(instance.get("name")), True, instance_type=kind.get("name"))
        return replace(node, usd_per_hour=kind.get("price_cents_per_hour", 0) / 100 or None)


class _Verda(WholeListing):
    """SkyPilot's listing fails on some states, and its delete skips a machine that is off, which still bills."""

    def __init__(self, provider: str, settings: dict[str, Any]) -> None:
        super().__init__(provider, settings)
        self._client = _module("sky.adaptors.verda")._HTTPClient()

    def _get(self, path: str) -> Any:
        return self._client.get(path, timeout=_TIMEOUT_S).json()

    def everything(self) -> list[Node]:
        return [
            Node(
                each["id"],
                _cluster_of(each["hostname"]),
                each["status"] not in ("offline", "error", "no_capacity", "installation_failed"),
                gpu_count=(each.get("gpu") or {}).get("number_of_gpus"),
                instance_type=each.get("instance_type"),
                usd_per_hour=each.get("price_per_hour"),
            )
            for each in self._get("/instances")
            if each["status"] not in ("discontinued", "deleted", "notfound")
        ]

    def delete(self, cluster: str) -> None:
        """Otherwise its disk, with the keys on it, would lie in the account's trash for four days."""
        for node in self.nodes(cluster):
            order = {"id": [node.id], "action": "delete", "delete_permanently": True}
            self._client.put("/instances", order, timeout=_TIMEOUT_S)

    def tidy(self, cluster: str) -> None:
        """The disk of a preempted machine is kept, and billed."""
        disks = [each for each in self._get("/volumes") if _cluster_of(each["name"]) == cluster]
        if ids := [each["id"] for each in disks if each["status"] == "detached"]:
            self._client.put("/volumes", {"id": ids, "action": "delete", "is_permanent": True}, timeout=_TIMEOUT_S)


class _Vast(WholeListing):
    """Nothing is rented there now, but a stored run may have a machine. SkyPilot's query fails on a paused one."""

    def everything(self) -> list[Node]:
        alive, listed = (
            ("UNKNOWN", "CREATED", "LOADING", "RUNNING"),
            _module("sky.provision.vast.utils").list_instances(),
        )
        return [Node(key, _cluster_of(each["name"]), each["status"] in alive) for key, each in listed.items()]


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
    "lambda": _Lambda,
    "nebius": _Grouped,
    "runpod": _RunPod,
    "vast": _Vast,
    "verda": _Verda,
    "yotta": _Yotta,
}
WHOLE_LISTINGS = {name: kind for name, kind in _APIS.items() if issubclass(kind, WholeListing)}


def api_of(provider: str, settings: dict[str, Any]) -> Api:
    return _APIS.get(provider, Api)(provider, settings)
