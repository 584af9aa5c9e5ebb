"""Turns SkyPilot's price catalogs into offers.

The CSV files are read directly. That keeps the zones, which SkyPilot's own listing drops although spot prices differ
between them, and it saves a plan the seconds that importing SkyPilot takes.
"""

import contextlib
import csv
import functools
import importlib.util
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from orchestrator.messages.errors import OrchError
from orchestrator.providers.base import PriceList
from orchestrator.providers.skypilot import sdk
from orchestrator.providers.skypilot.clouds import CLOUDS, validate_names
from orchestrator.runs.records.offers import Offer
from orchestrator.system.threads import in_background

Row = Mapping[str, str]
_FRESH_HOURS = 7  # The catalogs are published this often, so an older file is downloaded again.
_STALE_HOURS = 24  # The user is warned about a catalog that is older than this.
_DOWNLOAD_TIMEOUT_S = 20
# A supervisor's machine needs this much, since SkyPilot's server and runtime share it with the supervisor.
_SUPERVISOR_VCPUS, _SUPERVISOR_RAM_GIB = 2, 8
_SUPERVISOR_REGIONS_PER_PROVIDER = 4
# This matches the instance types with ARM processors at AWS, GCP and Azure.
_ARM = re.compile(r"^([a-z]+\d+g[a-z]*\.|a1\.|t2a-|[cn]4a-|Standard_[A-Z]\d+p)")


def list_offers(providers: Sequence[str]) -> PriceList:
    """Returns the providers' machines with GPUs, after downloading any catalog that is due."""
    names = validate_names(providers)
    refreshes = [in_background(_refresh, name) for name in names]
    problems = [problem for refresh in refreshes if (problem := refresh.result())]
    offers: list[Offer] = []
    for name in names:
        try:
            offers += _offers(name, _gpu_rows(name, _rows(name)))
        except (OrchError, OSError, KeyError, ValueError, csv.Error) as error:
            problems.append(f"The prices in {_path(name)} cannot be read ({error}). Delete the file to fetch it anew.")
    return PriceList(offers, problems)


class CatalogPrices:
    """Holds one provider's current prices, in which to look up an offer that was planned earlier."""

    def __init__(self, offers: Iterable[Offer] = ()) -> None:
        self._by_zone: dict[tuple[object, ...], dict[str | None, float]] = defaultdict(dict)
        for offer in offers:
            self._by_zone[self._machine_key(offer)][offer.zone] = offer.usd_per_hour

    @staticmethod
    def _machine_key(offer: Offer) -> tuple[object, ...]:
        return offer.region, offer.instance_type, offer.gpu, offer.gpu_count, offer.spot

    def usd_per_hour(self, offer: Offer) -> float | None:
        """Returns the price of all the offer's nodes, or None if the catalog lacks the machine.

        If the offer's zone has no price of its own, the highest price in the region is used.
        """
        zones = self._by_zone.get(self._machine_key(offer))
        return (zones.get(offer.zone) or max(zones.values())) * offer.nodes if zones else None


def current_prices(provider: str, offers: Iterable[Offer]) -> CatalogPrices:
    """Returns the prices of these offers' instance types, from a catalog that is downloaded again when that is due.

    A catalog that is stale or unreadable has no prices.
    """
    instance_types = frozenset(offer.instance_type for offer in offers if offer.provider == provider)
    with contextlib.suppress(OrchError, OSError, KeyError, ValueError, csv.Error):
        if _refresh(provider) is None:
            return _read_prices(provider, instance_types, _path(provider), _path(provider).stat().st_mtime_ns)
    return CatalogPrices()


@functools.lru_cache(maxsize=len(CLOUDS))
def _read_prices(provider: str, instance_types: frozenset[str | None], *_version: object) -> CatalogPrices:
    """Reads the prices of these instance types. `_version`, the file's path and mtime, is only a key for the cache."""
    rows = [row for row in _rows(provider) if row["InstanceType"] in instance_types or not row["InstanceType"]]
    without_gpus = [row for row in rows if not row.get("AcceleratorName")]
    return CatalogPrices(_offers(provider, [*without_gpus, *_gpu_rows(provider, rows)]))


def _gpu_rows(provider: str, rows: Sequence[Row]) -> Iterable[Row]:
    with_gpus = [row for row in rows if row.get("AcceleratorName") and "tpu" not in row["AcceleratorName"]]
    return _with_gcp_hosts(with_gpus) if provider == "gcp" and with_gpus else with_gpus


def supervisor_machines(providers: Sequence[str]) -> list[Offer]:
    """Returns every on-demand machine that is large enough for a detached supervisor."""
    return [offer for offer in usable_machines(providers) if not offer.spot]


def usable_machines(providers: Sequence[str]) -> list[Offer]:
    """Returns every machine, with GPUs or without, on which orch and SkyPilot's runtime can run."""
    for name in (names := validate_names(providers)):
        _refresh(name)
    return [
        offer
        for name in names
        for offer in _offers(name, _rows(name))
        if (offer.vcpus or 0) >= _SUPERVISOR_VCPUS
        and (offer.ram_gib or 0) >= _SUPERVISOR_RAM_GIB
        and not _ARM.match(offer.instance_type or "")
    ]


def shortlist(offers: Sequence[Offer]) -> list[Offer]:
    """Returns each provider's cheapest machine in a few regions, and its cheapest with a GPU, all sorted by price.

    The machine with a GPU is a fallback, since small machines tend to sell out together.
    """
    chosen: list[Offer] = []
    by_price = sorted(offers, key=lambda offer: offer.usd_per_hour)
    for provider in {offer.provider for offer in offers}:
        provider_offers = [offer for offer in by_price if offer.provider == provider]
        by_region: dict[str, Offer] = {}
        for offer in provider_offers:
            by_region.setdefault(offer.region, offer)
        chosen += (
            list(by_region.values())[:_SUPERVISOR_REGIONS_PER_PROVIDER]
            + [offer for offer in provider_offers if offer.gpu][:1]
        )
    return [offer for offer in by_price if offer in chosen]


def _folder() -> Path:
    return Path(os.environ.get("SKY_RUNTIME_DIR", "~")).expanduser() / ".sky/catalogs/v8"


def _path(provider: str) -> Path:
    return _folder() / provider / "vms.csv"


def _age_hours(provider: str) -> float:
    """Returns how long ago the catalog was downloaded, or infinity if there is none.

    SkyPilot leaves a checksum beside what it downloads. A file without a checksum is the user's own, and is never
    stale.
    """
    if not _path(provider).exists():
        return math.inf
    checksum = _folder() / ".meta" / provider / "vms.csv.md5"
    return (time.time() - checksum.stat().st_mtime) / 3600 if checksum.exists() else 0.0


def _refresh(provider: str) -> str | None:
    """Downloads the catalog if it is due. Returns a warning if the catalog is then still missing or stale."""
    if _age_hours(provider) > _FRESH_HOURS and importlib.util.find_spec("sky") and not os.environ.get("ORCH_OFFLINE"):
        table = sdk.load().catalog.common.read_catalog(f"{provider}/vms.csv", _FRESH_HOURS)
        # The table is lazy, so reading its columns downloads it. The file's age then tells whether that worked.
        with contextlib.suppress(OrchError):
            sdk.with_timeout(_DOWNLOAD_TIMEOUT_S, "download prices", lambda: table.columns)
    age_hours = _age_hours(provider)
    if age_hours == math.inf:
        return f"The prices of {provider} could not be downloaded."
    if age_hours > _STALE_HOURS:
        return f"The prices of {provider} are {age_hours / 24:.0f} days old; newer ones could not be downloaded."
    return None


def _rows(provider: str) -> list[Row]:
    if not _path(provider).exists():
        return []
    with _path(provider).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, restval=""))


def _offers(provider: str, rows: Iterable[Row]) -> list[Offer]:
    by_key: dict[str, Offer] = {}
    for row in rows:
        for offer in _row_offers(provider, row):
            # Where SkyPilot may choose among rows, the budget must count on the most expensive.
            if offer.usd_per_hour >= by_key.get(offer.key, offer).usd_per_hour:
                by_key[offer.key] = offer
    return list(by_key.values())


def _row_offers(provider: str, row: Row) -> Iterator[Offer]:
    gpu, count = row.get("AcceleratorName", ""), _number(row.get("AcceleratorCount"))
    if not row["InstanceType"] or (gpu and (count < 1 or count % 1)):
        return  # The row prices only a component of a machine, or a fraction of a GPU.
    for spot, column in ((False, "Price"), (True, "SpotPrice")):
        # Some catalogs write 0 where they have no price.
        if (price := _number(row.get(column))) > 0 and (CLOUDS[provider].terms.spot or not spot):
            # An on-demand machine may go to any zone of its region, except at GCP, which lists machines by zone.
            zone = row.get("AvailabilityZone") if spot or provider == "gcp" else None
            yield Offer(
                provider=provider,
                region=row["Region"],
                zone=zone or None,
                instance_type=row["InstanceType"],
                gpu=gpu,
                gpu_count=int(count),
                spot=spot,
                usd_per_hour=price,
                in_catalog=True,
                vcpus=_number(row.get("vCPUs")) or None,
                ram_gib=_number(row.get("MemoryGiB")) or None,
            )


def _with_gcp_hosts(gpu_rows: Sequence[Row]) -> Iterator[Row]:
    """Yields GCP's GPU rows with the price and size of the whole machine.

    GCP prices GPUs separately from the machines that hold them, and SkyPilot knows which go together.
    """
    names = "|".join(sorted({re.escape(row["AcceleratorName"]) for row in gpu_rows}))
    listing = functools.partial(sdk.load().list_accelerators, name_filter=f"^(?:{names})$", all_regions=True)
    by_gpu = sdk.with_timeout(120, "price GCP's machines", lambda: listing(clouds=["gcp"]))
    machines = {(gpu, machine.accelerator_count, machine.region): machine for gpu in by_gpu for machine in by_gpu[gpu]}
    for row in gpu_rows:
        if host := machines.get((row["AcceleratorName"], _number(row["AcceleratorCount"]), row["Region"])):
            figures = {"Price": host.price, "SpotPrice": host.spot_price, "vCPUs": host.cpu_count}
            figures |= {"MemoryGiB": host.memory, "InstanceType": host.instance_type}
            yield {**row, **{column: str(value) for column, value in figures.items()}}


def _number(text: str | None) -> float:
    number = float(text or 0)
    return number if math.isfinite(number) else 0.0
