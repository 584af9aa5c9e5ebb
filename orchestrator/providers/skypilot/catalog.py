"""Turn SkyPilot's price catalogs into offers.

The files are read directly. That keeps the zones, which SkyPilot's own listing drops although spot prices
differ between them, and it spares a plan the seconds that importing SkyPilot takes.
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
from orchestrator.providers.skypilot.clouds import CLOUDS, checked
from orchestrator.runs.records.offers import Offer
from orchestrator.system.threads import in_background

Row = Mapping[str, str]
_FRESH_HOURS = 7  # As often as they are published.
_STALE_HOURS = 24
_DOWNLOAD_LIMIT_S = 20
# SkyPilot's server, its runtime and the supervisor share the machine.
_SUPERVISOR_VCPUS, _SUPERVISOR_RAM_GIB = 2, 8
_SUPERVISOR_OFFERS_EACH = 4
_ARM = re.compile(r"^([a-z]+\d+g[a-z]*\.|a1\.|t2a-|[cn]4a-|Standard_[A-Z]\d+p)")


def list_offers(providers: Sequence[str]) -> PriceList:
    """Machines with GPUs."""
    names = checked(providers)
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
    """One provider's catalog, in which to look up an offer that was planned earlier."""

    def __init__(self, offers: Iterable[Offer] = ()) -> None:
        self._by_zone: dict[tuple[object, ...], dict[str | None, float]] = defaultdict(dict)
        for offer in offers:
            self._by_zone[self._kind(offer)][offer.zone] = offer.usd_per_hour

    @staticmethod
    def _kind(offer: Offer) -> tuple[object, ...]:
        return offer.region, offer.instance_type, offer.gpu, offer.gpu_count, offer.spot

    def usd_per_hour(self, offer: Offer) -> float | None:
        """Returns the price of all its nodes. Where its zone is not priced apart, that is the region's dearest."""
        zones = self._by_zone.get(self._kind(offer))
        return (zones.get(offer.zone) or max(zones.values())) * offer.nodes if zones else None


def current(provider: str, offers: Iterable[Offer]) -> CatalogPrices:
    """Returns the prices of these offers' instance types, from a catalog that is downloaded again when that is due.

    A catalog that is stale or unreadable has no prices.
    """
    kinds = frozenset(offer.instance_type for offer in offers if offer.provider == provider)
    with contextlib.suppress(OrchError, OSError, KeyError, ValueError, csv.Error):
        if _refresh(provider) is None:
            return _prices(provider, kinds, _path(provider), _path(provider).stat().st_mtime_ns)
    return CatalogPrices()


@functools.lru_cache(maxsize=len(CLOUDS))
def _prices(provider: str, kinds: frozenset[str | None], *_version: object) -> CatalogPrices:
    """The file's path and time of change are passed only to tell the cache when it is out of date."""
    rows = [row for row in _rows(provider) if row["InstanceType"] in kinds or not row["InstanceType"]]
    without_gpus = [row for row in rows if not row.get("AcceleratorName")]
    return CatalogPrices(_offers(provider, [*without_gpus, *_gpu_rows(provider, rows)]))


def _gpu_rows(provider: str, rows: Sequence[Row]) -> Iterable[Row]:
    with_gpus = [row for row in rows if row.get("AcceleratorName") and "tpu" not in row["AcceleratorName"]]
    return _with_gcp_hosts(with_gpus) if provider == "gcp" and with_gpus else with_gpus


def supervisor_hosts(providers: Sequence[str]) -> list[Offer]:
    """Every on-demand machine that a supervisor fits."""
    return [offer for offer in hosts(providers) if not offer.spot]


def hosts(providers: Sequence[str]) -> list[Offer]:
    """Every machine, with GPUs or without, on which orch and SkyPilot's runtime can run."""
    for name in (names := checked(providers)):
        _refresh(name)
    return [
        offer
        for name in names
        for offer in _offers(name, _rows(name))
        if (offer.vcpus or 0) >= _SUPERVISOR_VCPUS
        and (offer.ram_gib or 0) >= _SUPERVISOR_RAM_GIB
        and not _ARM.match(offer.instance_type or "")
    ]


def shortlist(hosts: Sequence[Offer]) -> list[Offer]:
    """Each provider's cheapest in a few regions, then its cheapest with a GPU: small machines sell out together."""
    chosen: list[Offer] = []
    by_price = sorted(hosts, key=lambda offer: offer.usd_per_hour)
    for provider in {offer.provider for offer in hosts}:
        own = [offer for offer in by_price if offer.provider == provider]
        by_region: dict[str, Offer] = {}
        for offer in own:
            by_region.setdefault(offer.region, offer)
        chosen += list(by_region.values())[:_SUPERVISOR_OFFERS_EACH] + [offer for offer in own if offer.gpu][:1]
    return [offer for offer in by_price if offer in chosen]


def _folder() -> Path:
    return Path(os.environ.get("SKY_RUNTIME_DIR", "~")).expanduser() / ".sky/catalogs/v8"


def _path(provider: str) -> Path:
    return _folder() / provider / "vms.csv"


def _age_hours(provider: str) -> float:
    """SkyPilot leaves a checksum beside what it downloads. A file without one is the user's own, and never stale."""
    if not _path(provider).exists():
        return math.inf
    checksum = _folder() / ".meta" / provider / "vms.csv.md5"
    return (time.time() - checksum.stat().st_mtime) / 3600 if checksum.exists() else 0.0


def _refresh(provider: str) -> str | None:
    if _age_hours(provider) > _FRESH_HOURS and importlib.util.find_spec("sky") and not os.environ.get("ORCH_OFFLINE"):
        table = sdk.load().catalog.common.read_catalog(f"{provider}/vms.csv", _FRESH_HOURS)
        with contextlib.suppress(OrchError):  # The file's age tells the outcome.
            sdk.within(_DOWNLOAD_LIMIT_S, "download prices", lambda: table.columns)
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
            # Where SkyPilot may choose among rows, the budget must count on the dearest.
            if offer.usd_per_hour >= by_key.get(offer.key, offer).usd_per_hour:
                by_key[offer.key] = offer
    return list(by_key.values())


def _row_offers(provider: str, row: Row) -> Iterator[Offer]:
    gpu, count = row.get("AcceleratorName", ""), _number(row.get("AcceleratorCount"))
    if not row["InstanceType"] or (gpu and (count < 1 or count % 1)):
        return  # A part of a machine, or of a GPU.
    for spot, column in ((False, "Price"), (True, "SpotPrice")):
        if (price := _number(row.get(column))) > 0 and (
            CLOUDS[provider].terms.spot or not spot
        ):  # Some catalogs write 0 for none.
            # On-demand may go to any zone of the region, except that GCP lists machines by zone.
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
    """GCP prices GPUs apart from the machines that hold them, and SkyPilot knows which go together."""
    names = "|".join(sorted({re.escape(row["AcceleratorName"]) for row in gpu_rows}))
    listing = functools.partial(sdk.load().list_accelerators, name_filter=f"^(?:{names})$", all_regions=True)
    by_gpu = sdk.within(120, "price GCP's machines", lambda: listing(clouds=["gcp"]))
    whole = {(gpu, each.accelerator_count, each.region): each for gpu in by_gpu for each in by_gpu[gpu]}
    for row in gpu_rows:
        if host := whole.get((row["AcceleratorName"], _number(row["AcceleratorCount"]), row["Region"])):
            figures = {"Price": host.price, "SpotPrice": host.spot_price, "vCPUs": host.cpu_count}
            figures |= {"MemoryGiB": host.memory, "InstanceType": host.instance_type}
            yield {**row, **{column: str(value) for column, value in figures.items()}}


def _number(text: str | None) -> float:
    number = float(text or 0)
    return number if math.isfinite(number) else 0.0
