"""What it costs to keep bytes in the store, and to move them between it and a machine.

These are list prices in USD, from the providers' price pages of 2026.
"""

from dataclasses import dataclass

from orchestrator.messages.units import HOURS_PER_MONTH
from orchestrator.runs.records.offers import Offer

_BETWEEN_REGIONS_USD_PER_GB = 0.02
# Providers that are not here count as free.
_EGRESS_USD_PER_GB = {"aws": 0.09, "gcp": 0.12, "azure": 0.087}
_STORAGE_USD_PER_GB_MONTH = {"s3": 0.023, "gcs": 0.020, "r2": 0.015, "b2": 0.006}
# Each pair is the price of a million writes or listings, then of a million reads. B2 charges only for listings and
# reads, but its writes are counted as listings here.
_REQUESTS_USD = {"s3": (5.0, 0.4), "gcs": (5.0, 0.4), "r2": (4.5, 0.36), "b2": (4.0, 0.4)}
# A training worker and its supervisor make about this many requests together. Listings count as writes.
WRITES_PER_HOUR, READS_PER_HOUR = 2300, 1900
# GCS goes on billing a deleted object for as long as it can be restored, and its S3 interface cannot shorten that.
_SOFT_DELETE_DAYS = {"gcs": 7}
_CLOUD_OF_STORE = {"s3": "aws", "gcs": "gcp"}


@dataclass(frozen=True)
class StoreSite:
    """Where the store is. A kind of store without known prices counts as a free bucket away from every machine."""

    kind: str = "none"
    region: str | None = None

    @property
    def storage_usd_per_gb_month(self) -> float:
        return _STORAGE_USD_PER_GB_MONTH.get(self.kind, 0.0)

    @property
    def soft_delete_days(self) -> int:
        return _SOFT_DELETE_DAYS.get(self.kind, 0)

    @property
    def soft_delete_usd_per_gb(self) -> float:
        return self.storage_usd_per_gb_month * self.soft_delete_days * 24 / HOURS_PER_MONTH

    @property
    def requests_usd_per_hour(self) -> float:
        write_usd, read_usd = _REQUESTS_USD.get(self.kind, (0.0, 0.0))
        return (WRITES_PER_HOUR * write_usd + READS_PER_HOUR * read_usd) / 1e6

    @property
    def egress_usd_per_gb(self) -> float:
        return _EGRESS_USD_PER_GB.get(_CLOUD_OF_STORE.get(self.kind, ""), 0.0)

    def rates(self, offer: Offer) -> tuple[float, float]:
        """Returns the USD per GB from the machine to the store, and from the store to the machine."""
        if offer.provider == _CLOUD_OF_STORE.get(self.kind):
            rate = 0.0 if offer.region == self.region else _BETWEEN_REGIONS_USD_PER_GB
            return rate, rate
        return _EGRESS_USD_PER_GB.get(offer.provider, 0.0), self.egress_usd_per_gb

    def __str__(self) -> str:
        if self.kind not in _STORAGE_USD_PER_GB_MONTH:
            return "a store that counts as free"
        return f"{self.kind.upper()} in {self.region}" if self.region else self.kind.upper()
