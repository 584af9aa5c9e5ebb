"""Finds the machines without GPUs that can prepare data or convert a model, and estimates what each would cost."""

import math
from collections.abc import Sequence

from orchestrator.data.process_pool import MAX_PROCESSES
from orchestrator.messages.errors import OrchError
from orchestrator.planning.estimates.cost import BOOT_S, SPOT_PREEMPTIONS_PER_HOUR
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.planning.result import LEAST_BUDGET_USD
from orchestrator.policy.market import rank
from orchestrator.pricing.disks import with_disk
from orchestrator.pricing.spot import with_ceiling
from orchestrator.recipe.schema import Compute
from orchestrator.runs.jobs.base import CpuWork
from orchestrator.runs.records.offers import Candidate, Offer

_LARGE_VCPUS = 16
_CORES_PER_VCPU = 0.6  # Most vCPUs are hyperthreads.
_NETWORK_GB_S = 0.1
_STORED_BYTES_PER_TOKEN = 2.2
_DISK_BYTES_PER_TOKEN, _SYSTEM_GB = 10, 40
_MAX_CANDIDATES_PER_MARKET = 10  # This many are kept for each provider and market.
_BUDGET_MARGIN = 2.0


def disk_gb(work: CpuWork) -> int:
    return _SYSTEM_GB + math.ceil(
        (work.download_bytes + work.scratch_bytes + _DISK_BYTES_PER_TOKEN * work.tokens) / 1e9
    )


def cpu_candidates(work: CpuWork, offers: Sequence[Offer], compute: Compute, site: StoreSite) -> list[Candidate]:
    """Returns the candidates on both markets, best first. Only large machines count, or a provider's largest."""
    places = {region.lower() for region in compute.regions}
    offers = [
        offer
        for offer in offers
        if (offer.vcpus or 0) <= 2 * MAX_PROCESSES
        and (not work.ram_bytes or (offer.ram_gib or 0) * 2**30 >= work.ram_bytes)
        and (not places or places & {offer.region.lower(), (offer.zone or "").lower()})
    ]
    candidates: list[Candidate] = []
    on_demand = {
        (offer.provider, offer.region, offer.instance_type): offer.usd_per_hour for offer in offers if not offer.spot
    }
    offers = [
        with_ceiling(offer, on_demand.get((offer.provider, offer.region, offer.instance_type))) for offer in offers
    ]
    for kind in dict.fromkeys((offer.provider, offer.spot) for offer in offers):
        of_kind = [offer for offer in offers if (offer.provider, offer.spot) == kind]
        least_vcpus = min(_LARGE_VCPUS, max(offer.vcpus or 0 for offer in of_kind))
        large = (_candidate(work, offer, compute, site) for offer in of_kind if (offer.vcpus or 0) >= least_vcpus)
        candidates += sorted(large, key=Candidate.total_usd)[:_MAX_CANDIDATES_PER_MARKET]
    if not (allowed := rank(candidates, compute)):
        ram = f" and {work.ram_bytes / 2**30:,.0f} GiB of RAM" if work.ram_bytes else ""
        raise OrchError(
            f"No provider that is set up offers a machine without GPUs that has {disk_gb(work):,} GB of disk{ram}, "
            "within compute.providers, compute.regions and compute.market. Widen those"
            + (", or prepare the data without --remote." if work.tokens else ".")
        )
    return allowed + [candidate for candidate in candidates if candidate not in allowed]


def default_budget_usd(candidates: Sequence[Candidate]) -> float:
    """Returns a budget that is enough to finish on-demand, even if the estimate is off."""
    on_demand_usd = min((candidate.total_usd() for candidate in candidates if not candidate.offer.spot), default=0.0)
    return float(math.ceil(max(LEAST_BUDGET_USD, _BUDGET_MARGIN * max(candidates[0].total_usd(), on_demand_usd))))


def _candidate(work: CpuWork, offer: Offer, compute: Compute, site: StoreSite) -> Candidate:
    up_usd_per_gb, down_usd_per_gb = site.rates(offer)
    # Tokens go to the store twice: as each file is finished, and packed.
    up_gb, down_gb = 2 * _STORED_BYTES_PER_TOKEN * work.tokens / 1e9, work.download_bytes / 1e9
    output_gb = work.output_bytes / 1e9
    cores = max(1.0, min(offer.vcpus or 1, MAX_PROCESSES) * _CORES_PER_VCPU)
    work_s = max(work.core_s / cores, down_gb / _NETWORK_GB_S) + (up_gb / 2 + output_gb) / _NETWORK_GB_S + 1
    preemptions_per_hour = SPOT_PREEMPTIONS_PER_HOUR if offer.spot else 0.0
    planned_gb = compute.disk_gb or disk_gb(work)
    return Candidate(
        offer=with_disk(offer, planned_gb, compute),
        work_hours=work_s / 3600,
        setup_hours=BOOT_S / 3600,
        rework_share=preemptions_per_hour
        * (BOOT_S + up_gb / 4 / _NETWORK_GB_S)
        / 3600,  # A new machine fetches the finished files.
        fixed_usd=(up_gb + output_gb) * up_usd_per_gb
        + (up_gb / 2 + output_gb) * site.soft_delete_usd_per_gb
        + work.stored_bytes / 1e9 * down_usd_per_gb,
        upload_usd_per_gb=up_usd_per_gb,
        download_usd_per_gb=down_usd_per_gb,
        preemptions_per_hour=preemptions_per_hour,
        disk_gb=planned_gb,
    )
