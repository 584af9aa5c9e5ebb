"""Estimates the job on each offer, or says why it cannot run there."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from orchestrator.planning.estimates.cost import BOOT_S, Estimate, Performance, estimate
from orchestrator.planning.history.measurements import Measurement, machine_kind
from orchestrator.planning.history.store_history import StoreHistory
from orchestrator.planning.job import JobProfile
from orchestrator.planning.market.gpus import identify_gpu
from orchestrator.planning.market.offers import to_offers, with_requested_gpus
from orchestrator.planning.market.prices import REFERENCE, Listing
from orchestrator.planning.performance.fit import Fit, Misfit, fitter_for
from orchestrator.planning.performance.memory import buffered_share, disk_gb, files_gb
from orchestrator.planning.performance.speed import ETHERNET_GB_S, Cluster, least_link_gb_s, step_time
from orchestrator.planning.performance.workload import Workload
from orchestrator.providers.registry import Providers
from orchestrator.recipe.schema import Compute
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.parallel_layout import savings
from orchestrator.runs.records.offers import HostAllocation, Offer, Queue
from orchestrator.system.gpus import Gpu, is_requested

_MORE_NODES = (2, 3, 4, 6, 8)
_PACKAGES_GB = 8  # This includes CUDA's libraries.
UNKNOWN_GPU = Misfit("unknown GPU: orch has no facts on its speed or memory")


@dataclass(frozen=True)
class Rejection:
    """Why the job cannot run on one kind of machine."""

    gpu: str
    gpu_count: int
    why: str
    needed_ratio: float = math.inf  # For a machine that is too small, this is the memory needed divided by its own.


class Estimator:
    """Estimates offers. It works out each kind of machine only once, however many offers there are of it."""

    def __init__(self, job: JobProfile, history: StoreHistory) -> None:
        self._job, self._history = job, history
        self._fitter = job.work and fitter_for(job.work, job.recipe.train)
        self._solved: dict[tuple[Cluster, float | None, str], Performance | Misfit] = {}

    def survey(self, offers: Iterable[Offer]) -> tuple[list[Estimate], list[Rejection]]:
        """Returns the estimates and the rejections.

        Of similar rejections of a machine, only the nearest miss is kept.
        """
        estimates, misfits = [], dict[Rejection, None]()
        for offer in offers:
            result = self.estimate(offer)
            if isinstance(result, Misfit):
                misfits[Rejection(offer.gpu, offer.gpu_count, result.why, result.needed_ratio)] = None
            else:
                estimates.append(result)
        nearest: dict[tuple[str, int, str], Rejection] = {}
        for rejection in sorted(misfits, key=lambda rejection: rejection.needed_ratio):
            nearest.setdefault((rejection.gpu, rejection.gpu_count, re.sub(r"[\d,.]", "", rejection.why)), rejection)
        return estimates, list(nearest.values())

    def estimate(self, offer: Offer) -> Estimate | Misfit:
        job, gpu, history = self._job, identify_gpu(offer), self._history
        performance: Performance | Misfit
        if job.work is None:
            performance = self._command_performance(offer, gpu)
        elif gpu is None:
            performance = UNKNOWN_GPU
        else:
            key = self._cluster(gpu, offer), offer.ram_gib, offer.region if offer.capabilities.shared else ""
            performance = self._solved.get(key) or self._solved.setdefault(key, self._solve(job.work, key[0], offer))
        if isinstance(performance, Misfit):
            return performance
        if offer.allocation and job.work and (misfit := _host_misfit(job, job.work, offer.allocation)):
            return misfit
        if offer.queue and job.work and (misfit := _pod_misfit(job, job.work, offer.queue)):
            return misfit
        if offer.capabilities.shared:  # The user's own machines are never replaced for having a slow link.
            performance = replace(performance, least_link_gb_s=0.0)
        rate = history.preemptions_per_hour(offer) if offer.spot else None
        return estimate(job, offer, performance, history.site, rate, history.boot_s.get(offer.provider, BOOT_S))

    def _cluster(self, gpu: Gpu, offer: Offer) -> Cluster:
        """Returns the offer's GPUs, with the network that renting several such nodes would give them."""
        if offer.nodes == 1 or offer.provider == REFERENCE:
            return Cluster(gpu, max(1, offer.gpu_count), offer.nodes)
        fast_gb_s = Providers().named(offer.provider).fast_network_gb_s(offer)
        # The user's own image may lack the libraries through which NCCL reaches that network.
        network_gb_s = fast_gb_s if fast_gb_s and not self._job.recipe.compute.image else ETHERNET_GB_S
        return Cluster(gpu, max(1, offer.gpu_count), offer.nodes, network_gb_s)

    def _solve(self, work: Workload, cluster: Cluster, offer: Offer) -> Performance | Misfit:
        job, ram_gib = self._job, offer.ram_gib
        given_gb, needed_gb = job.recipe.compute.disk_gb, disk_gb(work, job.upload_bytes)
        if given_gb and given_gb < needed_gb:
            why = f"needs {needed_gb} GB of disk, compute.disk_gb gives {given_gb}: {needed_gb - given_gb} GB short"
            return Misfit(why, needed_gb / given_gb)
        assert self._fitter
        fit = (fits := self._fitter.find_fits(cluster)).best(ram_gib)
        if isinstance(fit, Misfit):
            return fit
        correction, measured = self._correction(work, cluster, fit, machine_kind(offer)[0])
        step_s = fit.step.total_s * correction
        return Performance(
            gpu=cluster.gpu,
            fit=fit,
            hours=step_s * (job.steps + job.evaluation_steps) / 3600,
            tokens_per_second=work.tokens_per_step / step_s,
            measured=measured,
            correction=correction,
            buffered_share=buffered_share(work, fit.ram_gib, ram_gib, cluster.nodes),
            fallbacks=fits.fallbacks(fit, ram_gib),
            least_link_gb_s=least_link_gb_s(work, fit.execution, cluster),
            cluster=cluster,
        )

    def _correction(self, work: Workload, cluster: Cluster, fit: Fit, card: str) -> tuple[float, bool]:
        """Returns the measured time over the modelled time, and whether it was measured on this very set-up.

        It uses the measurement of the same GPU model whose node and GPU counts are nearest.
        """
        same_card = [measured for (name, _, _), measured in self._history.measurements.items() if name == card]
        if not same_card:
            return 1.0, False

        def distance(measurement: Measurement) -> tuple[bool, float]:
            offer = measurement.offer
            return offer.nodes != cluster.nodes, abs(math.log(max(1, offer.gpu_count) / cluster.count))

        nearest = min(same_card, key=distance)
        measured_cluster = self._cluster(cluster.gpu, nearest.offer)
        execution = nearest.execution or fit.execution
        step_s = nearest.step_s or work.tokens_per_step / nearest.tokens_per_second
        if measured_cluster == cluster and savings(execution) == savings(fit.execution):
            return step_s / fit.step.total_s, True
        return step_s / step_time(work, execution, measured_cluster).total_s, False

    def _command_performance(self, offer: Offer, gpu: Gpu | None) -> Performance:
        """Returns a command's performance. `compute.hours` is taken to be its time on the first of `compute.gpus`.

        That time is scaled to another machine only if both machines have been measured.
        """
        compute, measurements = self._job.recipe.compute, self._history.measurements
        hours, measurement = compute.hours or 0.0, measurements.get(machine_kind(offer))
        if measurement is None:
            return Performance(gpu, None, hours)
        name, count = parse_gpu(compute.gpus[0])
        for baseline in (
            other for other in measurements.values() if other is measurement or not other.offer.capabilities.shared
        ):
            if is_requested(name, baseline.offer.gpu, identify_gpu(baseline.offer)) and baseline.offer.gpu_count == (
                count or 1
            ):
                hours *= baseline.tokens_per_second / measurement.tokens_per_second
                break
        return Performance(gpu, None, hours, measurement.tokens_per_second, measured=True)


def _host_misfit(job: JobProfile, work: Workload, allocation: HostAllocation) -> Misfit | None:
    """Returns why one of the user's hosts lacks the compiler or disk space that a rented machine would be given."""
    if (job.recipe.train.compile or work.setup.linear_attention) and not allocation.has_compiler:
        return Misfit("needs g++, for its compiled kernels")
    cached_gb = work.base_bytes / 1e9 if job.recipe.model in allocation.models else 0.0
    needed_gb = files_gb(work, job.upload_bytes) - cached_gb + (0 if allocation.has_packages else _PACKAGES_GB)
    return _disk_misfit(needed_gb, allocation.disk_gb)


def _pod_misfit(job: JobProfile, work: Workload, queue: Queue) -> Misfit | None:
    """Returns why a pod's files would fill its node's disk, which would evict other people's pods too."""
    if queue.disk_gb is None or queue.folder:
        return None
    return _disk_misfit(files_gb(work, job.upload_bytes) + _PACKAGES_GB, queue.disk_gb)


def _disk_misfit(needed_gb: float, disk_gb: float) -> Misfit | None:
    if needed_gb <= disk_gb:
        return None
    return Misfit(f"needs {needed_gb:,.0f} GB of disk, has {disk_gb:,.0f}", needed_gb / max(1.0, disk_gb))


@dataclass(frozen=True)
class Survey:
    """The estimates for every offer that the job fits, and the reasons against the rest."""

    estimates: list[Estimate]  # They cover both markets, and are in no order.
    rejected: list[Rejection]
    unfit_hosts: dict[str, str]  # This maps a host's address to why the job fits nothing there.


def survey(
    job: JobProfile, listings: Sequence[Listing], history: StoreHistory, host_offers: Sequence[Offer] = ()
) -> Survey:
    """Estimates the job on the listings and on the user's own hosts.

    Several nodes count only if the recipe asks for them, or if it leaves the size open and no single node fits.
    """
    compute, estimator = job.recipe.compute, Estimator(job, history)
    # A script may use every GPU that it finds, and so must not land on more than it was written for.
    wanted = with_requested_gpus([*listings, *host_offers], compute, default_count=1 if job.work is None else None)
    machines = [row for row in wanted if isinstance(row, Listing)]
    at_hosts, misfits, unfit_hosts = _survey_hosts(
        job, estimator, host_offers, [row for row in wanted if isinstance(row, Offer)]
    )
    nodes, rejected = compute.nodes or 1, []
    if nodes > 1:
        single_node_only = {
            (row.gpu, row.gpu_count, row.provider): None for row in machines if not supports_multi_node(row)
        }
        rejected = [
            Rejection(gpu, count, f"{provider} cannot join several nodes") for gpu, count, provider in single_node_only
        ]
        machines = list(filter(supports_multi_node, machines))
    estimates, unfit = estimator.survey(to_offers(machines, nodes, history.site.region))
    if not estimates and not _is_size_fixed(compute) and job.work:
        nvlink_nodes = [row for row in machines if row.gpu_count >= 8 and (gpu := identify_gpu(row)) and gpu.link_gb_s]
        nvlink_nodes = list(filter(supports_multi_node, nvlink_nodes))
        for nodes in _MORE_NODES:
            if estimates := estimator.survey(to_offers(nvlink_nodes, nodes, history.site.region))[0]:
                break
    return Survey(estimates + at_hosts, unfit + rejected + misfits, unfit_hosts)


def _survey_hosts(
    job: JobProfile, estimator: Estimator, host_offers: Sequence[Offer], wanted: Sequence[Offer]
) -> tuple[list[Estimate], list[Rejection], dict[str, str]]:
    """Returns the estimates and rejections on the user's own hosts, and why the job fits nothing on some of them."""
    estimates, rejected, unfit = list[Estimate](), list[Rejection](), {}
    nodes = job.recipe.compute.nodes or 1
    for address, largest in {offer.region: offer for offer in host_offers}.items():
        offers = [offer for offer in wanted if offer.region == address]
        if nodes > 1 and not (largest.queue and (not offers or _on_nodes(offers, nodes))):
            unfit[address] = "it has too few such nodes" if largest.queue else "it is one machine"
            unfit[address] += ", and compute.nodes asks for more"
            continue
        host_estimates, misfits = estimator.survey(_on_nodes(offers, nodes))
        for more in _MORE_NODES if job.work and not _is_size_fixed(job.recipe.compute) else ():
            host_estimates = host_estimates or estimator.survey(_on_nodes(offers, more))[0]
        estimates += host_estimates
        if misfits and not host_estimates:
            rejected.append(nearest := min(misfits, key=lambda rejection: rejection.needed_ratio))
            unfit[address] = f"on {nearest.gpu_count}x {nearest.gpu} the job {nearest.why}"
        elif not host_estimates:
            unfit[address] = f"compute.gpus does not name its GPUs. To use them, add {largest.gpu} there"
    return estimates, rejected, unfit


def _is_size_fixed(compute: Compute) -> bool:
    return bool(compute.nodes or any(parse_gpu(name).count_per_node for name in compute.gpus))


def _on_nodes(offers: Sequence[Offer], nodes: int) -> list[Offer]:
    """Returns the offers of an own host or a cluster for this many nodes, as far as it has so many."""
    return [
        offer.replace(nodes=nodes, usd_per_hour=offer.usd_per_hour * nodes)
        for offer in offers
        if nodes <= (offer.queue.nodes if offer.queue else 1)
    ]


def supports_multi_node(row: Listing) -> bool:
    return Providers().named(row.provider).terms(row.provider).multi_node
