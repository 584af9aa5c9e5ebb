"""Turns a cluster's nodes, and its limits on one user's job, into offers of each useful size."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from orchestrator.providers.clusters.provider import capabilities_at, queue_of
from orchestrator.runs.records.offers import Offer

# A job asks for its GPUs' share of a node's cores, and for this much of their share of its memory and its disk. The
# rest is left for the system, and for other users' jobs without GPUs.
_SHARE_ASKED = 0.9


class Node(NamedTuple):
    """A node that can run jobs, with its GPUs of one model. An amount is None if the cluster does not count it."""

    gpus: int
    free_gpus: int
    cores: float | None
    ram_gib: float | None
    disk_gb: float | None = None


class Limit(NamedTuple):
    """The most that a job, or one of its nodes, may have. A larger job would wait for ever."""

    gpus: float = math.inf
    cores: float = math.inf
    ram_gib: float = math.inf
    nodes: float = math.inf


def tightest(limits: Iterable[Limit]) -> Limit:
    return Limit(*map(min, zip(Limit(), *limits, strict=True)))


def offers_of(
    template: Offer, nodes: Sequence[Node], per_job: Limit, per_node: Limit, *, shares_nodes: bool = False
) -> Iterator[Offer]:
    """Yields an offer for one node with each useful number of GPUs. The template has their model and one GPU's price.

    With `shares_nodes`, several of a job's nodes can be on one of the cluster's, as pods can.
    """
    most = int(min(max(node.gpus for node in nodes), per_job.gpus, per_node.gpus))
    for count in sorted(size for size in {1, 2, 4, 8, most, *(node.gpus for node in nodes)} if 0 < size <= most):
        large = [node for node in nodes if node.gpus >= count]
        # A limit on the job's cores or memory is divided among the GPUs that it may have.
        share = count / (per_job.gpus if per_job.gpus < math.inf else most)
        cores = _amount([(node.cores, node.gpus) for node in large], count, min(per_node.cores, share * per_job.cores))
        ram_gib = _amount(
            [(node.ram_gib and _SHARE_ASKED * node.ram_gib, node.gpus) for node in large],
            count,
            min(per_node.ram_gib, share * per_job.ram_gib),
        )
        disk_gb = _amount(
            [(node.disk_gb and _SHARE_ASKED * node.disk_gb, node.gpus) for node in large], count, math.inf
        )
        most_places = math.inf if shares_nodes else 1
        most_nodes = min(
            sum(min(node.gpus // count, most_places) for node in large),
            per_job.nodes,
            *(limit / each + 1e-9 for limit, each in zip(per_job, (count, cores, ram_gib), strict=False) if each),
        )
        queue = queue_of(template).replace(
            nodes=int(most_nodes),
            free_nodes=int(sum(min(max(0, node.free_gpus) // count, most_places) for node in large)),
            disk_gb=min((node.disk_gb for node in large if node.disk_gb), default=None),
            disk_share_gb=disk_gb,
        )
        yield template.replace(
            gpu_count=count,
            usd_per_hour=template.usd_per_hour * count,
            vcpus=cores,
            ram_gib=ram_gib,
            capabilities=capabilities_at(template.usd_per_hour),
            queue=queue,
        )


def _amount(amounts_and_gpus: Sequence[tuple[float | None, int]], count: int, limit: float) -> float | None:
    """Returns what `count` GPUs come with on the poorest of these nodes, within the limit."""
    shares = [amount * count / gpus for amount, gpus in amounts_and_gpus if amount]
    return min(limit, *shares) if shares else None
