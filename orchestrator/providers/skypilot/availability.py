"""What of a catalog this account can really be sold, where the provider says so beforehand."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Sequence

from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import sdk
from orchestrator.runs.records.offers import Offer

_LIMIT_S = 60
Test = Callable[[Offer], bool]


def aws_zone_names(ids: Iterable[str]) -> dict[str, str]:
    """Of the zones that the account has enabled. Ids, such as use1-az4, are the same for all; names are not."""
    sdk.load()
    pandas, catalog = map(importlib.import_module, ("pandas", "sky.catalog.aws_catalog"))
    zones = pandas.DataFrame([{"AvailabilityZone": zone, "Id": zone} for zone in ids])
    named = catalog._fetch_and_apply_az_mapping(zones)  # As its launches do, from a file that its check has written.
    return dict(zip(named["Id"], named["AvailabilityZone"], strict=True))


def enabled(offers: Sequence[Offer]) -> list[Offer]:
    """Without AWS's regions that the account has not opted in to."""
    return _filtered(offers, "aws", _in_enabled_zone)


def in_stock(offers: Sequence[Offer]) -> list[Offer]:
    """Lambda's catalog has every machine in every region. Stock changes by the minute, so plans keep them all."""
    return _filtered(offers, "lambda", _in_lambdas_stock)


def _filtered(offers: Sequence[Offer], provider: str, ask: Callable[[], Test]) -> list[Offer]:
    """With no answer everything stays, and a launch finds out."""
    if any(offer.provider == provider for offer in offers):
        with contextlib.suppress(ProviderError):
            test = sdk.within(_LIMIT_S, f"ask {provider} what it sells", ask)
            return [offer for offer in offers if offer.provider != provider or test(offer)]
    return list(offers)


def _in_enabled_zone() -> Test:
    sdk.load()
    listed = importlib.import_module("sky.catalog.aws_catalog")._default_df
    regions = dict(zip(listed["AvailabilityZone"], listed["Region"], strict=True))
    usable = aws_zone_names(regions)
    usable_regions = {regions[zone] for zone in usable}
    return lambda offer: offer.zone in usable if offer.zone else offer.region in usable_regions


def _in_lambdas_stock() -> Test:
    sdk.load()
    kinds = importlib.import_module("sky.provision.lambda_cloud.lambda_utils").LambdaCloudClient().list_catalog()
    stock = {(name, place["name"]) for name, kind in kinds.items() for place in kind["regions_with_capacity_available"]}
    return lambda offer: (offer.instance_type, offer.region) in stock
