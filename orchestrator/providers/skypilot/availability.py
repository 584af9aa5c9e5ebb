"""Filters a catalog down to what this account can really rent, where the provider tells that before a launch."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Sequence

from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import sdk
from orchestrator.runs.records.offers import Offer

_TIMEOUT_S = 60
_OfferFilter = Callable[[Offer], bool]


def aws_zone_names(ids: Iterable[str]) -> dict[str, str]:
    """Maps AWS's zone ids to this account's names for them, leaving out the zones that it has not enabled.

    An id, such as use1-az4, means the same zone in every account. A name, such as us-east-1a, does not.
    """
    sdk.load()
    pandas, catalog = map(importlib.import_module, ("pandas", "sky.catalog.aws_catalog"))
    zones = pandas.DataFrame([{"AvailabilityZone": zone, "Id": zone} for zone in ids])
    # SkyPilot's launches use the same mapping, from a file that its credential check has written.
    named_zones = catalog._fetch_and_apply_az_mapping(zones)
    return dict(zip(named_zones["Id"], named_zones["AvailabilityZone"], strict=True))


def in_enabled_zones(offers: Sequence[Offer]) -> list[Offer]:
    """Returns the offers without those in AWS's regions and zones that the account has not opted in to."""
    return _filter_offers(offers, "aws", _fetch_aws_zone_filter)


def in_stock(offers: Sequence[Offer]) -> list[Offer]:
    """Returns the offers without those that Lambda has sold out of.

    Lambda's catalog has every machine in every region. Its stock changes by the minute, so plans do not use this
    filter.
    """
    return _filter_offers(offers, "lambda", _fetch_lambda_stock_filter)


def _filter_offers(offers: Sequence[Offer], provider: str, fetch_filter: Callable[[], _OfferFilter]) -> list[Offer]:
    """Filters one provider's offers. If the provider does not answer, they all stay, and a launch finds out."""
    if any(offer.provider == provider for offer in offers):
        with contextlib.suppress(ProviderError):
            is_available = sdk.with_timeout(_TIMEOUT_S, f"ask {provider} what it sells", fetch_filter)
            return [offer for offer in offers if offer.provider != provider or is_available(offer)]
    return list(offers)


def _fetch_aws_zone_filter() -> _OfferFilter:
    sdk.load()
    catalog = importlib.import_module("sky.catalog.aws_catalog")._default_df
    regions = dict(zip(catalog["AvailabilityZone"], catalog["Region"], strict=True))
    usable = aws_zone_names(regions)
    usable_regions = {regions[zone] for zone in usable}
    return lambda offer: offer.zone in usable if offer.zone else offer.region in usable_regions


def _fetch_lambda_stock_filter() -> _OfferFilter:
    sdk.load()
    instance_types = (
        importlib.import_module("sky.provision.lambda_cloud.lambda_utils").LambdaCloudClient().list_catalog()
    )
    stock = {
        (name, region["name"])
        for name, details in instance_types.items()
        for region in details["regions_with_capacity_available"]
    }
    return lambda offer: (offer.instance_type, offer.region) in stock
