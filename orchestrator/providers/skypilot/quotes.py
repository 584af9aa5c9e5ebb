"""Reads an offer's current price: from the provider if its spot price moves quickly, or else from the catalog."""

import contextlib
import importlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import catalog, sdk
from orchestrator.providers.skypilot.availability import aws_zone_names
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.runs.records.offers import Offer
from orchestrator.system.threads import in_parallel

_TIMEOUT_S = 75  # The first reading also loads the provider's client, on a computer that may be busy.
_REQUEST_TIMEOUT_S = 15
_REGIONS_AT_ONCE = 16
_nebius_lock = threading.Lock()  # SkyPilot resets its one client of Nebius after each estimate.


def quotes(offers: Sequence[Offer]) -> list[Offer]:
    """Returns the offers at their current prices, leaving out any whose price could not be read.

    An on-demand price from the user's own price file is never read again, since it may be a negotiated price.
    """
    offers = [offer for offer in offers if offer.provider in CLOUDS and (offer.spot or offer.in_catalog)]
    live_prices, quoted = _live_prices(offers), []
    catalogs = {name: catalog.current_prices(name, offers) for name in {offer.provider for offer in offers}}
    for offer in offers:
        price = live_prices.get(offer.key) or catalogs[offer.provider].usd_per_hour(offer)
        on_demand = catalogs[offer.provider].usd_per_hour(offer.replace(spot=False)) if offer.spot else None
        if price:
            quoted.append(offer.replace(usd_per_hour=price, max_usd_per_hour=on_demand or offer.max_usd_per_hour))
    return quoted


def spot_price(offer: Offer) -> float | None:
    """Returns what a running spot machine costs now. A catalog is too old for a price that moves within hours."""
    if offer.provider in _LIVE_PRICE_READERS:
        return _live_prices([offer]).get(offer.key)
    return catalog.current_prices(offer.provider, [offer]).usd_per_hour(offer)


def spot_history(offer: Offer, since: float) -> list[tuple[float, float]]:
    """Returns the offer's spot prices as (start time, USD an hour). Only AWS keeps a history, and only by zone."""
    if not (offer.provider == "aws" and offer.zone):
        return []
    rows = sdk.with_timeout(_TIMEOUT_S, "read past spot prices", lambda: _aws_history(offer.region, [offer], since))
    return [(row["Timestamp"].timestamp(), float(row["SpotPrice"]) * offer.nodes) for row in rows[offer.key]]


def _live_prices(offers: Sequence[Offer]) -> dict[str, float]:
    """Returns prices by offer key. A region that does not answer, or refuses, is left out."""
    regions: dict[tuple[str, str], list[Offer]] = defaultdict(list)
    for offer in offers:
        if offer.spot and offer.provider in _LIVE_PRICE_READERS and offer.instance_type:
            regions[offer.provider, offer.region].append(offer)

    if regions:
        sdk.load()  # Importing SkyPilot must not use up the time limit.

    def ask(place: tuple[str, str]) -> dict[str, float]:
        with contextlib.suppress(ProviderError):
            return sdk.with_timeout(
                _TIMEOUT_S, "read spot prices", partial(_LIVE_PRICE_READERS[place[0]], place[1], regions[place])
            )
        return {}

    return {key: price for prices in in_parallel(ask, regions, _REGIONS_AT_ONCE) for key, price in prices.items()}


def _aws_prices(region: str, offers: Sequence[Offer]) -> dict[str, float]:
    """Returns spot prices by offer key. An offer without a zone may land in any, so it gets the highest price."""
    rows, prices = _aws_history(region, offers, time.time()), {}
    for offer in offers:
        if latest := {row["AvailabilityZone"]: float(row["SpotPrice"]) for row in rows[offer.key]}:
            prices[offer.key] = max(latest.values()) * offer.nodes
    return prices


def _aws_history(region: str, offers: Sequence[Offer], since: float) -> dict[str, list[dict[str, Any]]]:
    """Returns AWS's rows for each offer, oldest first. They begin with the price that held at `since`."""
    sdk.load()
    limits = {"connect_timeout": _REQUEST_TIMEOUT_S, "read_timeout": _REQUEST_TIMEOUT_S, "total_max_attempts": 2}
    ec2 = importlib.import_module("sky.adaptors.aws").client("ec2", region_name=region, **limits)
    pages = ec2.get_paginator("describe_spot_price_history").paginate(
        InstanceTypes=sorted({offer.instance_type or "" for offer in offers}),
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.fromtimestamp(since, UTC),
    )
    rows = sorted(pages.search("SpotPriceHistory[]"), key=lambda row: row["Timestamp"])
    ids = {offer.zone for offer in offers if offer.zone and not offer.zone.startswith(region)}
    names = aws_zone_names(ids) if ids else {}

    def matches(offer: Offer, row: dict[str, Any]) -> bool:
        zone = offer.zone and names.get(offer.zone, offer.zone)
        return row["InstanceType"] == offer.instance_type and zone in (None, row["AvailabilityZone"])

    return {offer.key: [row for row in rows if matches(offer, row)] for offer in offers}


def _nebius_prices(region: str, offers: Sequence[Offer]) -> dict[str, float]:
    """Returns spot prices by offer key, from Nebius's price calculator, which SkyPilot also uses for its catalog."""
    sdk.load()
    fetcher = importlib.import_module("sky.catalog.data_fetchers.fetch_nebius")
    platform_names = {(offer.instance_type or "").partition("_")[0] for offer in offers}
    with _nebius_lock:
        project = importlib.import_module("sky.provision.nebius.utils").get_project_by_region(region)
        platforms = [
            platform
            for platform in fetcher.fetch_platforms_for_project(project)
            if platform.metadata.name in platform_names
        ]
        presets = fetcher.estimate_platforms(platforms, project, region)
    prices = {preset.fullname: float(preset.spot_price) for preset in presets if preset.spot_price}
    return {offer.key: prices[offer.instance_type] * offer.nodes for offer in offers if offer.instance_type in prices}


_LIVE_PRICE_READERS: dict[str, Callable[[str, Sequence[Offer]], dict[str, float]]] = {
    "aws": _aws_prices,
    "nebius": _nebius_prices,
}
