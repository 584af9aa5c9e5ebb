"""Estimates a job on several nodes, for when one would be too slow."""

from collections.abc import Sequence

from orchestrator.planning.estimates.cost import Estimate
from orchestrator.planning.estimates.estimator import Estimator, supports_multi_node
from orchestrator.planning.history.store_history import StoreHistory
from orchestrator.planning.job import JobProfile
from orchestrator.planning.market.offers import to_offers, with_requested_gpus
from orchestrator.planning.market.prices import Listing
from orchestrator.runs.records.offers import Offer

_NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAST_GPUS_PER_NODE = 4
_LEAST_EFFICIENCY = 0.5  # Further nodes must add this share of the speed that they would over a perfect network.
_MAX_GROWTH = 3  # A machine is given up once this many times its last worthwhile number of nodes has not helped.


def survey_more_nodes(
    job: JobProfile, listings: Sequence[Listing], history: StoreHistory, found: Sequence[Estimate]
) -> list[Estimate]:
    """Returns the estimates on more nodes than those in `found`, as far as the nodes are worth adding.

    Each offer is planned with its own network, so a slow one ends its search early.
    """
    if job.recipe.compute.nodes or not job.work:
        return []
    estimator, machines = Estimator(job, history), _worth_joining(job, listings)
    # This has each offer's estimate on the most nodes that were worth it so far.
    largest = {_kind(estimate.candidate.offer): estimate.candidate for estimate in found}
    estimates = []
    for nodes in _NODE_COUNTS:
        offers = [
            offer
            for offer in to_offers(machines, nodes, history.site.region)
            if not (fewer := largest.get(_kind(offer))) or fewer.offer.nodes < nodes <= _MAX_GROWTH * fewer.offer.nodes
        ]
        for estimate in estimator.survey(offers)[0]:
            candidate, fewer = estimate.candidate, largest.get(_kind(estimate.candidate.offer))
            if not fewer or fewer.hours() / candidate.hours() - 1 >= _LEAST_EFFICIENCY * (
                nodes / fewer.offer.nodes - 1
            ):
                largest[_kind(candidate.offer)] = candidate
                estimates.append(estimate)
    return estimates


def _kind(offer: Offer) -> tuple[object, ...]:
    return offer.place, offer.instance_type, offer.gpu, offer.gpu_count, offer.spot


def _worth_joining(job: JobProfile, listings: Sequence[Listing]) -> list[Listing]:
    """Returns each provider's largest machines of each GPU, since GPUs communicate best inside one machine."""
    wanted = [row for row in with_requested_gpus(listings, job.recipe.compute, None) if isinstance(row, Listing)]
    most_gpus = {(row.provider, row.gpu): row.gpu_count for row in sorted(wanted, key=lambda row: row.gpu_count)}
    return [
        row
        for row in wanted
        if row.gpu_count == most_gpus[row.provider, row.gpu] >= _LEAST_GPUS_PER_NODE and supports_multi_node(row)
    ]
