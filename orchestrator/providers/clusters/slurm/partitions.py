"""Reads a Slurm cluster's partitions and their GPUs from what its programs print."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.providers.clusters.sizes import Limit, Node, tightest
from orchestrator.system.gpus import find_gpu

SEPARATOR = "orch:next"  # A script prints this between the outputs of its commands.
_QOS_FIELDS = ("name", "maxwall", "maxtres", "maxtrespernode", "grptres", "maxtresperuser")
_ASSOCIATION_FIELDS = ("account", "partition", "defaultqos", "qos", "maxwall", "maxtres", "maxtrespernode", "grptres")
_JOB_LIMIT_FIELDS = ("maxtres", "grptres", "maxtresperuser")
SURVEY_SCRIPT = f"""
id -un; echo {SEPARATOR}
scontrol show config | grep -E '^(ClusterName|KillWait) '; echo {SEPARATOR}
scontrol --oneliner show partition; echo {SEPARATOR}
sinfo --Node --noheader \
    --Format='Partition:200|,StateCompact:20|,CPUs:10|,Memory:12|,Gres:400|,GresUsed:400|,Features:400|'
echo {SEPARATOR}
timeout 20 sacctmgr --noheader --parsable2 show qos format={",".join(_QOS_FIELDS)} 2>/dev/null || true
echo {SEPARATOR}
timeout 20 sacctmgr --noheader --parsable2 show assoc where user="$(id -un)" \
    format={",".join(_ASSOCIATION_FIELDS)} 2>/dev/null || true
"""
_GRES = re.compile(r"(?:^|,)gpu(?::(?P<type>[^:,()]+|\(null\)))?:(?P<count>\d+)(?=$|[,(])")
_TRES = re.compile(r"([\w/:.-]+)=([\d.]+)([MGTP]?)")
_GIB = {"M": 1 / 1024, "T": 1024, "P": 1024**2}
_TIME = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
# A node in any other state, or one that does not respond, will not run a job soon. `~` marks one that is powered down.
_USABLE = re.compile(r"(idle|mix|alloc|comp|plnd|resv)[~#%!+-]*")
_HAS_ROOM = ("idle", "mix")


@dataclass(frozen=True)
class GpuKind:
    """One model of GPU, and the options with which `sbatch` asks for it."""

    model: str | None  # This is None if orch does not recognise the GPU.
    gres: str
    constraint: str = ""


@dataclass
class Partition:
    name: str
    is_default: bool
    priority: int
    time_limit_s: float
    grace_s: float
    max_nodes: float
    qos: str
    nodes: defaultdict[GpuKind, list[Node]] = field(default_factory=lambda: defaultdict(list))


class Limits(NamedTuple):
    time_s: float
    per_job: Limit
    per_node: Limit


@dataclass(frozen=True)
class Cluster:
    name: str
    user: str
    partitions: dict[str, Partition]  # These are the partitions that are up.
    qos: list[dict[str, str]]  # Each of these has _QOS_FIELDS.
    associations: list[dict[str, str]]  # These are the user's own, and each has _ASSOCIATION_FIELDS.

    def limits(self, partition: Partition, kind: GpuKind, account: str | None, qos: str | None) -> Limits:
        """Returns the largest job that the partition, the QOS and the user's account all allow."""
        rows = [
            row
            for row in self.associations
            if account in (None, row["account"]) and row["partition"] in ("", partition.name)
        ]
        default_qos = [row["defaultqos"] or ("normal" if "," in row["qos"] else row["qos"]) for row in rows]
        rows += [row for row in self.qos if row["name"] in (partition.qos, *([qos] if qos else default_qos))]
        per_job = (_parse_tres(row.get(name, ""), kind) for row in rows for name in _JOB_LIMIT_FIELDS)
        return Limits(
            min([partition.time_limit_s, *(parse_time_s(row["maxwall"]) for row in rows)]),
            tightest([Limit(nodes=partition.max_nodes), *per_job]),
            tightest(_parse_tres(row["maxtrespernode"], kind) for row in rows),
        )


def _parse_tres(text: str, kind: GpuKind) -> Limit:
    """Parses a limit like `cpu=32,gres/gpu=4,mem=1.5T`, as it holds for this kind of GPU."""
    amounts = {name: float(number) * _GIB.get(unit, 1) for name, number, unit in _TRES.findall(text)}
    gpus = min(amounts.get(name, math.inf) for name in ("gres/gpu", f"gres/{kind.gres}"))
    return Limit(gpus, *(amounts.get(name, math.inf) for name in ("cpu", "mem", "node")))


def parse_time_s(text: str) -> float:
    """Returns the seconds in a time limit like `1-12:00:00`. Any other text means that there is no limit."""
    if not (match := _TIME.fullmatch(text)):
        return math.inf
    return sum(int(part or 0) * unit_s for part, unit_s in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def parse_survey(text: str, unnamed_gpu: str | None) -> Cluster:
    """Parses what SURVEY_SCRIPT prints. `unnamed_gpu` is the model of the GPUs that the cluster does not name."""
    user, config, partitions, nodes, qos, associations = (part.strip() for part in text.split(SEPARATOR))
    settings = dict(re.findall(r"(\w+) *= (\S+)", config))
    by_name = {partition.name: partition for partition in _partitions(partitions, float(settings.get("KillWait", 30)))}
    for name, state, cores, memory_mb, gres, used, features in _rows(nodes, 7):
        if not ((partition := by_name.get(name.removesuffix("*"))) and _USABLE.fullmatch(state)):
            continue
        counts, used_counts = _gpu_counts(gres), _gpu_counts(used)
        for gres_type, count in counts.items():
            free = count - used_counts.get(gres_type, used_counts.get("", 0)) if state.startswith(_HAS_ROOM) else 0
            share = count / sum(counts.values())
            ram_gib = int(memory_mb.rstrip("+")) / 1024  # A cluster that does not count memory lists 1 MB.
            node = Node(count, free, int(cores.rstrip("+")) * share, ram_gib * share if ram_gib >= 1 else None)
            partition.nodes[_kind(gres_type, features, unnamed_gpu)].append(node)
    records = (
        [dict(zip(names, row, strict=True)) for row in _rows(listing, len(names))]
        for listing, names in ((qos, _QOS_FIELDS), (associations, _ASSOCIATION_FIELDS))
    )
    return Cluster(settings.get("ClusterName", ""), user, by_name, *records)


def _rows(text: str, width: int) -> Iterator[list[str]]:
    for line in text.splitlines():
        if len(cells := [cell.strip() for cell in line.split("|")]) >= width:
            yield cells[:width]


def _partitions(text: str, kill_wait_s: float) -> Iterator[Partition]:
    for fields in (dict(re.findall(r"(\w+)=(\S*)", line)) for line in text.splitlines()):
        if fields.get("State") == "UP":
            yield Partition(
                name=fields["PartitionName"],
                is_default=fields.get("Default") == "YES",
                priority=int(fields.get("PriorityTier", 1)),
                time_limit_s=parse_time_s(fields.get("MaxTime", "")),
                grace_s=float(fields.get("GraceTime", 0)) or kill_wait_s,
                max_nodes=int(limit) if (limit := fields.get("MaxNodes", "")).isdecimal() else math.inf,
                qos=fields.get("QoS", ""),
            )


def _gpu_counts(gres: str) -> dict[str, int]:
    """Returns the number of GPUs of each type in a list of GRES. The type is empty for GPUs that have none."""
    counts = defaultdict[str, int](int)
    for match in _GRES.finditer(gres.replace(":no_consume", "")):
        if count := int(match["count"]):
            counts[(match["type"] or "").removeprefix("(null)")] += count
    return counts


def _kind(gres_type: str, features: str, unnamed_gpu: str | None) -> GpuKind:
    """Names a node's GPUs by their GRES type, or else by a feature of the node. A slice of a GPU has no name."""
    gres = f"gpu:{gres_type}" if gres_type else "gpu"
    if re.search(r"\dg\.\d+gb", gres_type):
        return GpuKind(None, gres)
    if gpu := find_gpu(gres_type):
        return GpuKind(gpu.name, gres)
    # The longest name says the most, as in a node with both `a100` and `a100-80gb`.
    for feature in sorted(features.split(","), key=len, reverse=True):
        if gpu := find_gpu(re.sub(r"(?i)^gpu\w*[:=]|^gpu[_-]", "", feature)):
            return GpuKind(gpu.name, gres, feature)
    gpu = find_gpu(unnamed_gpu or "")
    return GpuKind(gpu.name if gpu else None, gres)
