"""Finds the changes to a recipe that would help when it fits no machine."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from orchestrator.messages.errors import InputError
from orchestrator.planning.estimates.cost import Estimate
from orchestrator.planning.estimates.estimator import survey
from orchestrator.planning.history.store_history import StoreHistory
from orchestrator.planning.job import JobProfile, workload
from orchestrator.planning.market.gpus import identify_gpu
from orchestrator.planning.market.offers import Market, listings_in_places
from orchestrator.planning.market.prices import Listing, reference_prices
from orchestrator.recipe.load import override
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.offers import Offer

_PLANNED_UNLESS_SET = (
    "micro_batch_size",
    "activation_checkpointing",
    "zero_stage",
    "offload",
    "precision",
    "tiled_mlp",
    "activation_offload",
    "context_parallel",
)
_SHORTEST_SEQ_LEN = 256
_ANY_NODES = "compute.nodes=null"


def what_would_fit(job: JobProfile, market: Market) -> list[str]:
    """Returns one line for each change that was tried and fits.

    Of a series of changes, it names the first that fits.
    """
    by_ram = sorted(listings_in_places(market, job.recipe.compute), key=lambda row: row.ram_gib or 0)
    listings = list({(row.provider, row.gpu, identify_gpu(row), row.gpu_count): row for row in by_ram}.values())
    remedies = []
    for series in _changes(job):
        # A change may make sense only on fewer nodes than the recipe asks for.
        has_nodes = (job.recipe.compute.nodes or 1) > 1 and not any("compute.nodes" in change[0] for change in series)
        for overrides in [*series, *([*change, _ANY_NODES] for change in series if has_nodes)]:
            if best := _cheapest(job, overrides, listings, market.host_offers):
                remedies.append(f"{' '.join(f'--set {setting}' for setting in overrides)}: fits {_machine(best)}")
                break
    if job.work and not any("compute.gpus" in line for line in remedies) and not market.reference:
        any_machine = ["compute.gpus=", "compute.nodes="]
        if best := _cheapest(job, any_machine, reference_prices()):
            remedies.append(f"a machine that is not on offer here, such as {_machine(best)}")
    return remedies


def _changes(job: JobProfile) -> Iterator[list[list[str]]]:
    """Yields series of changes, each from the smallest to the largest. A change is a list of `--set` values."""
    recipe, work = job.recipe, job.work
    if work is None:
        return
    if fixed := [key for key in _PLANNED_UNLESS_SET if getattr(recipe.train, key) is not None]:
        yield [*([f"train.{key}=null"] for key in fixed), [f"train.{key}=null" for key in fixed]]
    if recipe.compute.disk_gb:
        yield [["compute.disk_gb=null"]]
    if recipe.compute.gpus:
        yield [["compute.gpus=null"]]
    if (recipe.compute.nodes or 1) > 1:
        yield [[_ANY_NODES]]
    yield [[f"compute.nodes={(recipe.compute.nodes or 1) * times}"] for times in (2, 4)]
    if not (work.adamw8bit or work.training.adapter):
        yield [["train.optimizer=adamw8bit"]]
    if work.lora_experts:
        yield [["lora.experts=false"]]
    if work.images and not recipe.train.freeze_vision_tower:
        yield [["train.freeze_vision_tower=true"]]
    yield [[f"method={method}"] for method in work.training.lighter]
    if recipe.train.sampler == "vllm":
        yield [["train.sampler=null"]]
    shorter = (recipe.new_tokens >> shift for shift in range(1, recipe.new_tokens.bit_length()))
    yield [[f"{recipe.objective}.max_new_tokens={tokens}"] for tokens in shorter if tokens >= _SHORTEST_SEQ_LEN]
    longest = (work.seq_len - recipe.new_tokens) // work.training.objective.sides
    halves = (longest >> shift for shift in range(1, longest.bit_length()))
    yield [[f"data.seq_len={seq_len}"] for seq_len in halves if seq_len >= _SHORTEST_SEQ_LEN]
    yield [[f"train.batch_size={size}"] for size in (8, 16, 32, 64) if size > work.batch_size]


def _cheapest(
    job: JobProfile, overrides: Sequence[str], listings: Sequence[Listing], host_offers: Sequence[Offer] = ()
) -> Estimate | None:
    """Returns the cheapest estimate for the job with these overrides, or None if it still fits nothing."""
    with suppress(InputError):  # The change clashes with another key.
        recipe = override(job.recipe, overrides)
        work = job.work and workload(recipe, job.work.model, None, job.work.setup, job.work.teacher)
        images = job.work.images if job.work else None
        images = images and replace(images, learns=recipe.trains_vision_tower)
        changed = replace(
            job,
            recipe=recipe,
            work=work and job.work and replace(work, ranks_always_allowed=job.work.ranks_always_allowed, images=images),
        )
        estimates = survey(changed, listings, StoreHistory(), host_offers).estimates
        if not any(parse_gpu(name).count_per_node for name in recipe.compute.gpus):
            estimates = [found for found in estimates if not _splits_a_machine(found.candidate.offer, listings)]
        return min(estimates, key=lambda estimate: estimate.candidate.total_usd(), default=None)
    return None


def _splits_a_machine(offer: Offer, listings: Sequence[Listing]) -> bool:
    """Returns whether an offer joins nodes over a network, although larger machines with the same GPU are listed."""
    card = identify_gpu(offer)
    return offer.nodes > 1 and any(
        row.gpu_count > offer.gpu_count and card and (gpu := identify_gpu(row)) and gpu.model == card.model
        for row in listings
    )


def _machine(estimate: Estimate) -> str:
    offer, fit = estimate.candidate.offer, estimate.performance.fit
    nodes = f"{offer.nodes} nodes of " if offer.nodes > 1 else ""
    ram = f" with {fit.ram_gib:,.0f} GiB of RAM to offload to" if fit and fit.offloads else ""
    return f"{nodes}{offer.gpu_count}x {offer.gpu}{ram}"
