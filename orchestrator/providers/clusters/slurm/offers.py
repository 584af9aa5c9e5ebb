"""Asks a Slurm cluster what it offers the user, and turns an offer into the options of `sbatch`."""

import math
import shlex
from collections.abc import Iterable

from orchestrator.messages.units import list_some
from orchestrator.providers.base import PriceList
from orchestrator.providers.clusters.provider import ClusterRefusal, queue_of
from orchestrator.providers.clusters.sizes import offers_of
from orchestrator.providers.clusters.slurm.login_node import default_address, find_root, run_script
from orchestrator.providers.clusters.slurm.partitions import SURVEY_SCRIPT, Cluster, GpuKind, Partition, parse_survey
from orchestrator.recipe.cluster_settings import Slurm
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.offers import SLURM, Offer, Queue

_TRIAL_S, _LONGEST_S = 3600.0, 30 * 86400.0


def survey(settings: Slurm) -> PriceList:
    """Returns the offers of the partitions that would take the job. Raises ProviderError if there are none."""
    address = settings.host or default_address()
    check_login_node = f"""
command -v sbatch >/dev/null || {{ echo "It has no sbatch, so it is not a login node." >&2; exit 1; }}
{find_root(settings.folder)}
[ -w "${{root%/*}}" ] || {{ echo "${{root%/*}} is not a folder that you can write in." >&2; exit 1; }}"""
    unnamed_gpu = settings.gpu and parse_gpu(settings.gpu).gpu
    cluster = parse_survey(run_script(address, check_login_node + SURVEY_SCRIPT), unnamed_gpu)
    pools, problems = _pools(cluster, settings.partition)
    offers: list[Offer] = []
    for partition, kind in pools:
        if not settings.partition and any(offer.gpu == kind.model for offer in offers):
            continue
        if not (found := list(_offers_in(address, cluster, partition, kind, settings))):
            problems.append(f"Your limits in the partition {partition.name} allow no {kind.model}.")
            continue
        try:
            run_script(address, trial_submission(sbatch_options(found[0], settings, _TRIAL_S)))
            offers += found
        except ClusterRefusal as error:
            problems.append(f"The partition {partition.name} refuses the job: {error}")
    if not offers:
        raise ClusterRefusal(" ".join(problems) or "None of its partitions has a GPU that is up.")
    return PriceList(offers, problems if settings.partition else [])


def _pools(cluster: Cluster, named: tuple[str, ...]) -> tuple[list[tuple[Partition, GpuKind]], list[str]]:
    """Returns the kinds of GPU in each partition that may be used, best first, and what keeps others out.

    A partition of higher priority comes last, since its jobs may preempt other people's.
    """
    if absent := [name for name in named if name not in cluster.partitions]:
        present = list_some([*cluster.partitions], 20)
        raise ClusterRefusal(f"It has no partition {absent[0]} that is up, only {present}.")
    partitions = sorted(
        (partition for partition in cluster.partitions.values() if not named or partition.name in named),
        key=lambda partition: (not partition.is_default, partition.priority, -partition.time_limit_s),
    )
    pools = [(partition, kind) for partition in partitions for kind in partition.nodes]
    unknown = sorted({kind.gres for _, kind in pools if not kind.model})
    problem = f"orch does not know the GPUs {list_some(unknown, 6)}. Name their model in compute.slurm.gpu."
    return [(partition, kind) for partition, kind in pools if kind.model], [problem] if unknown else []


def _offers_in(address: str, cluster: Cluster, partition: Partition, kind: GpuKind, settings: Slurm) -> Iterable[Offer]:
    limits = cluster.limits(partition, kind, settings.account, settings.qos)
    limit_s = min(limits.time_s, (settings.max_hours or math.inf) * 3600)
    template = Offer(
        provider=SLURM,
        region=cluster.name,
        zone=partition.name,
        instance_type=f"{kind.gres} {kind.constraint}".strip(),
        gpu=kind.model or "",
        usd_per_hour=settings.usd_per_gpu_hour,
        queue=Queue(
            address=address,
            user=cluster.user,
            folder=settings.folder,
            selector={"gres": kind.gres, "constraint": kind.constraint},
            time_limit_s=limit_s if limit_s < math.inf else None,
            grace_s=partition.grace_s,
        ),
    )
    return offers_of(template, partition.nodes[kind], limits.per_job, limits.per_node)


def trial_submission(options: list[str]) -> str:
    """Returns a command that fails, and says why, if Slurm would refuse a job with these options."""
    return shlex.join(["sbatch", "--test-only", *options, "--wrap=true"]) + " >&2"


def sbatch_options(offer: Offer, settings: Slurm, wanted_s: float) -> list[str]:
    queue = queue_of(offer)
    limit_s = min(wanted_s, queue.time_limit_s or _LONGEST_S)
    options = {
        "partition": offer.zone,
        "account": settings.account,
        "qos": settings.qos,
        "nodes": offer.nodes,
        "ntasks-per-node": 1,
        "gres": f"{queue.selector.get('gres')}:{offer.gpu_count}",
        "constraint": queue.selector.get("constraint"),
        "cpus-per-task": offer.vcpus and max(1, int(offer.vcpus)),
        "mem": offer.ram_gib and f"{int(offer.ram_gib * 1024)}M",
        "time": max(1, round(limit_s / 60)),
        "open-mode": "append",
        "export": "ALL",
    }
    if any(option.startswith("--mem") for option in settings.options):  # Slurm takes only one option for memory.
        del options["mem"]
    return [*(f"--{name}={value}" for name, value in options.items() if value), "--requeue", *settings.options]
