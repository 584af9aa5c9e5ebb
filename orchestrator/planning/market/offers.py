"""Finds the machines on offer, from a price file, from SkyPilot's catalogs or else from the reference prices."""

import importlib.util
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path

from orchestrator.messages.errors import InputError, OrchError, did_you_mean, install_command, require_extra
from orchestrator.messages.units import list_some
from orchestrator.planning.market.gpus import identify_gpu
from orchestrator.planning.market.prices import Listing, read_prices, reference_prices
from orchestrator.pricing.spot import with_ceiling
from orchestrator.providers.base import PriceList, Provider
from orchestrator.providers.registry import Providers, compute_without_hosts
from orchestrator.recipe.schema import Compute
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.offers import HOST, RENTED, Offer
from orchestrator.system.gpus import CUDA_13_DRIVER, GPUS, find_gpu, is_requested
from orchestrator.system.threads import in_background

_PRICED_IN_FULL = 4000  # With more listings than this, only the cheapest of each kind of machine are priced.


@dataclass(frozen=True)
class Market:
    """The machines that a plan can choose from."""

    listings: Sequence[Listing]
    source: str  # This tells the user where the prices came from.
    reference: bool = False  # The prices are the bundled reference prices, at which nothing is rented.
    notes: tuple[str, ...] = ()
    host_offers: Sequence[Offer] = ()  # These are the offers of the user's own hosts and clusters.


def open_market(compute: Compute, prices: Path | None, *, to_rent: bool, needs_cuda_13: bool = False) -> Market:
    """Returns the offers of the clouds and of the user's hosts.

    This computer is left out, as it is never planned for.
    """
    providers = Providers().chosen(compute)
    shared = {provider: names for provider, names in providers.items() if provider.capabilities.shared}
    if not shared:
        return _cloud_market(compute, prices, to_rent)
    host_lookup = in_background(_host_offers, shared, compute)
    market = Market([], "compute.hosts" if compute.hosts else "your cluster")
    if not all(provider.capabilities.owned for provider in providers):
        try:
            rented = _cloud_market(compute_without_hosts(compute), prices, to_rent)
            if not rented.reference:
                market = rented
            elif compute.providers:
                market = replace(market, notes=("There is no cloud to move to. `orch doctor` says how to set one up.",))
        except OrchError as error:
            if error.exit_code != 1 or not host_lookup.result().offers:
                raise
            market = replace(market, notes=(f"There is no cloud to move to. {error}",))
    host_prices = _with_cuda_13(host_lookup.result()) if needs_cuda_13 else host_lookup.result()
    if not (host_prices.offers or market.listings):
        unusable = "None of compute.hosts can be used" if compute.hosts else "Your cluster cannot be used"
        raise OrchError("\n".join([f"{unusable}, and no cloud is on offer.", *host_prices.problems]))
    return replace(market, host_offers=host_prices.offers, notes=(*host_prices.problems, *market.notes))


def _with_cuda_13(hosts: PriceList) -> PriceList:
    """Returns the hosts' offers without those whose driver is too old for vLLM, and says which were left out."""
    drivers = {offer.region: offer.allocation.driver for offer in hosts.offers if offer.allocation}
    old = {address: driver for address, driver in drivers.items() if driver and driver < CUDA_13_DRIVER}
    problems = [
        f"Left out {address}: its NVIDIA driver is {driver}, and vLLM needs {CUDA_13_DRIVER} or later."
        for address, driver in old.items()
    ]
    return PriceList([offer for offer in hosts.offers if offer.region not in old], [*hosts.problems, *problems])


def _host_offers(providers: Mapping[Provider, Sequence[str]], compute: Compute) -> PriceList:
    """Returns what the user's own machines offer now. Unlike a catalog's rows, these offers are used as they are."""
    lists = [
        PriceList([], [f"Left out {'your cluster' if provider.capabilities.queued else 'compute.hosts'}: {why_not}"])
        if (why_not := provider.terms(next(iter(names), HOST)).why_not(compute))
        else provider.offers(names)
        for provider, names in providers.items()
    ]
    return PriceList(
        [offer for prices in lists for offer in prices.offers], [text for prices in lists for text in prices.problems]
    )


def _cloud_market(compute: Compute, prices: Path | None, to_rent: bool) -> Market:
    """Returns the clouds' listings, without providers that cannot run the job and spot prices that are not on sale."""
    barred = {name: why for name in compute.providers if (why := Providers().named(name).terms(name).why_not(compute))}
    reasons = [f"{name}: {why}" for name, why in barred.items()]
    if barred and barred.keys() == set(compute.providers):
        raise OrchError("\n".join(["compute.providers names no provider that can run this.", *reasons]))
    market = _listed_market(compute, prices, to_rent)
    terms = {name: Providers().named(name).terms(name) for name in {row.provider for row in market.listings}}
    excluded = {name: why for name, provider_terms in sorted(terms.items()) if (why := provider_terms.why_not(compute))}
    listings = [row for row in market.listings if row.provider not in excluded]
    no_spot = {row.provider for row in listings if row.spot_usd_h and not terms[row.provider].spot}
    notes = [f"Left out {name}: {why}" for name, why in excluded.items()]
    notes += [f"Left out the spot prices of {name}, which sells no spot machines." for name in sorted(no_spot)]
    listings = [row._replace(spot_usd_h=None) if row.provider in no_spot else row for row in listings]
    return replace(market, listings=listings, notes=(*market.notes, *notes))


def _listed_market(compute: Compute, prices: Path | None, to_rent: bool) -> Market:
    """Returns the listings of the price file or of the catalogs.

    Unless `to_rent`, it falls back on reference prices.
    """
    listings = None if prices is None else read_prices(prices)
    if prices and listings and not to_rent:
        return Market(listings, prices.name)
    billed = {
        provider: names for provider, names in Providers().chosen(compute).items() if provider.capabilities.billed
    }
    for need in (need for provider in billed for need in provider.needs(None)):
        for module in need.modules:
            if to_rent:
                require_extra(need.extra, module, "Renting")
            elif importlib.util.find_spec(module) is None:
                return _reference_market(f"The catalogs need the `{need.extra}` extra: {install_command(need.extra)}")
    accounts = {provider: provider.accounts(names) for provider, names in billed.items()}
    ready = [name for account in accounts.values() for name in account.ready]
    fixes = [f"{name}: {fix}" for account in accounts.values() for name, fix in account.problems.items()]
    if not ready:
        if to_rent:
            raise OrchError("\n".join(["No cloud provider is set up, so nothing can be rented.", *fixes]))
        return _reference_market("No cloud provider is set up; `orch doctor` says how")
    notes = tuple(fixes if compute.providers else ())
    if prices and listings:
        return Market([row for row in listings if row.provider in ready], prices.name, notes=notes)
    catalogs = [provider.offers(account.ready) for provider, account in accounts.items() if account.ready]
    notes += tuple(problem for catalog in catalogs for problem in catalog.problems)
    if listings := _listings(offer for catalog in catalogs for offer in catalog.offers):
        return Market(listings, f"the catalogs of {', '.join(ready)}", notes=notes)
    if to_rent:
        raise OrchError("\n".join([f"There are no prices for {', '.join(ready)}.", *notes, "Or give --prices CSV."]))
    return _reference_market("No catalog could be read", notes)


def _reference_market(why: str, notes: Iterable[str] = ()) -> Market:
    note = f"These are typical prices, not offers, and nothing is rented at them. {why}."
    return Market(reference_prices(), "reference prices", reference=True, notes=(*notes, note))


def _listings(offers: Iterable[Offer]) -> list[Listing]:
    return [
        Listing(
            *(offer.provider, offer.region, offer.zone, offer.instance_type, offer.gpu, offer.gpu_count),
            *(offer.vcpus, offer.ram_gib),
            None if offer.spot else offer.usd_per_hour,
            offer.usd_per_hour if offer.spot else None,
            offer.in_catalog,
        )
        for offer in offers
    ]


def listings_in_places(market: Market, compute: Compute) -> list[Listing]:
    """Returns the listings at the recipe's providers and regions. Reference prices have neither, so all are kept."""
    listings = list(market.listings)
    if market.reference or not listings:
        return listings
    if compute.providers:
        matching = [row for row in listings if row.provider in compute.providers]
        if not matching:
            raise _no_match_error("compute.providers", compute.providers, {row.provider for row in listings}, market)
        listings = matching
    if compute.regions:
        wanted = {region.lower() for region in compute.regions}
        matching = [row for row in listings if not wanted.isdisjoint(place_names(row))]
        if not matching:
            raise _no_match_error("compute.regions", compute.regions, {row.region for row in listings}, market)
        listings = matching
    return listings


def place_names(row: Listing | Offer) -> list[str]:
    """Returns the lower-case names of a row's region and zone.

    In a region like "Norway, NO, EU", each part is a name.
    """
    region = row.region.lower()
    return [region, (row.zone or "").lower(), *region.split(", ")]


def _no_match_error(key: str, wanted: Sequence[str], present: set[str], market: Market) -> OrchError:
    names = sorted(filter(None, present))
    known = f" There are {list_some(names, 12)}." if names else ""
    return OrchError(f"Nothing in {market.source} matches {key}: {', '.join(wanted)}.{known}")


def with_requested_gpus(
    listings: Sequence[Listing | Offer], compute: Compute, default_count: int | None
) -> list[Listing | Offer]:
    """Returns the listings that have the recipe's GPUs. `default_count` applies where the recipe gives no count."""
    if not compute.gpus:
        return list(listings)
    cards = {(row.gpu, identify_gpu(row)) for row in listings}
    counts = defaultdict(set)
    for name, count in map(parse_gpu, compute.gpus):
        matching = [card for card in cards if is_requested(name, *card)]
        if not matching and find_gpu(name) is None:
            hint = did_you_mean(name, [gpu.model for gpu in GPUS] + sorted(gpu for gpu, _ in cards))
            raise InputError(f"compute.gpus: {name:.40} is not a GPU that orch knows or that is on offer.{hint}")
        for card in matching:
            counts[card].add(count or default_count)
    return [row for row in listings if counts.get((row.gpu, identify_gpu(row)), set()) & {None, row.gpu_count}]


def to_offers(listings: Sequence[Listing], nodes: int, home_region: str | None) -> list[Offer]:
    """Returns a listing's offer on each market.

    Spot counts only where it is cheaper than the same machine on-demand.
    """
    on_demand, spot = _cheapest(listings, spot=False), _cheapest(listings, spot=True)
    # Catalogs price spot by zone, and on-demand mostly by region.
    in_region = {_without_zone(row): price for price, row in sorted(on_demand.values(), key=itemgetter(0))[::-1]}

    def on_demand_usd(row: Listing) -> float | None:
        return on_demand[row[:6]][0] if row[:6] in on_demand else in_region.get(_without_zone(row))

    kinds = defaultdict(list)
    for is_spot, priced in ((False, on_demand), (True, spot)):
        for usd_per_hour, row in priced.values():
            if not is_spot or usd_per_hour < (on_demand_usd(row) or math.inf):
                kind = is_spot, row.provider, identify_gpu(row) or row.gpu, row.gpu_count, row.region == home_region
                kinds[kind].append((usd_per_hour, row))
    keep = len(listings) if len(listings) <= _PRICED_IN_FULL else _PRICED_IN_FULL // max(1, len(kinds))
    return [
        with_ceiling(_offer(row, nodes, kind[0], usd_per_hour), (on_demand_usd(row) or 0.0) * nodes)
        for kind, rows in kinds.items()
        for usd_per_hour, row in _contenders(rows, keep)
    ]


def _without_zone(row: Listing) -> tuple[object, ...]:
    return row.provider, row.region, row.instance_type, row.gpu, row.gpu_count


def _cheapest(listings: Sequence[Listing], *, spot: bool) -> dict[tuple[object, ...], tuple[float, Listing]]:
    """Returns the lowest price of each machine in each place, with its listing, since a machine may be listed twice."""
    cheapest: dict[tuple[object, ...], tuple[float, Listing]] = {}
    for row in listings:
        if usd_per_hour := row.spot_usd_h if spot else row.on_demand_usd_h:
            machine = row[:6]
            if machine not in cheapest or usd_per_hour < cheapest[machine][0]:
                cheapest[machine] = usd_per_hour, row
    return cheapest


def _contenders(rows: list[tuple[float, Listing]], keep: int) -> Iterator[tuple[float, Listing]]:
    """Yields the `keep` cheapest rows of one kind of machine, and any row with more RAM than all cheaper rows."""
    most_gib = 0.0
    for position, (usd_per_hour, row) in enumerate(sorted(rows, key=itemgetter(0))):
        if position < keep or (row.ram_gib or math.inf) > most_gib:
            yield usd_per_hour, row
        most_gib = max(most_gib, row.ram_gib or math.inf)


def _offer(row: Listing, nodes: int, spot: bool, usd_per_hour: float) -> Offer:
    machine = {name: value for name, value in row._asdict().items() if name in Offer.model_fields}
    return Offer(**machine, nodes=nodes, spot=spot, usd_per_hour=usd_per_hour * nodes, capabilities=RENTED)
