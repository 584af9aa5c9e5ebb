"""Chooses the size of a rented machine's disk, and prices that disk and the machine's public address.

These are list prices in USD from the providers' price pages of 2026, for the kind of disk that SkyPilot orders.
"""

import math
from dataclasses import dataclass

from orchestrator.messages.units import HOURS_PER_MONTH
from orchestrator.recipe.schema import Compute
from orchestrator.runs.records.offers import Offer

_MIN_DISK_GB = 60  # The system image, CUDA libraries and the installer's cache need this much.
_IMAGE_GB = 40  # This is added for a Docker image.
_SMALLEST_SOLD_GB = {"scp": 100}
_RUNPOD_GB_PER_VCPU = 10  # This is the most that a pod without GPUs may have.
# At these providers, SkyPilot's fast network between nodes comes with a larger image.
_FAST_NETWORK_IMAGES = ("aws", "gcp", "nebius")


@dataclass(frozen=True)
class Tariff:
    """What a provider charges for one node's disk and public IPv4 address."""

    usd_per_gb_month: float = 0.0
    address_usd_per_hour: float = 0.0
    usd_per_disk_month: float = 0.0
    sold_in_powers_of_two: bool = False


_UNPUBLISHED = Tariff(0.20, 0.005)  # The highest known rates stand in for a provider whose prices we could not find.
TARIFFS = {
    # SkyPilot orders gp3 with 500 IOPS and 93 MB/s more than are included.
    "aws": Tariff(0.08, 0.005, usd_per_disk_month=500 * 0.005 + 93 * 0.04),
    # These are Premium SSD rates. Larger disks cost a little less per GB.
    "azure": Tariff(0.154, 0.005, sold_in_powers_of_two=True),
    "cudo": Tariff(0.107, 0.0035),
    "do": Tariff(0.10),
    "fluidstack": Tariff(),
    "gcp": Tariff(0.10, 0.005),
    "hyperbolic": Tariff(),
    "lambda": Tariff(),
    "nebius": Tariff(0.071),
    "oci": Tariff(0.0255 + 30 * 0.0017),  # SkyPilot orders 30 performance units.
    "paperspace": Tariff(0.10),
    "primeintellect": _UNPUBLISHED,
    "runpod": Tariff(0.10),
    "scp": _UNPUBLISHED,
    "seeweb": _UNPUBLISHED,
    "verda": Tariff(0.20),
    "yotta": _UNPUBLISHED,
}
# AWS's disks cost up to a fifth more outside its oldest regions, and nearly twice as much in São Paulo.
_AWS_REGION_FACTORS, _AWS_ELSEWHERE = {"us-east-1": 1.0, "us-east-2": 1.0, "us-west-2": 1.0, "sa-east-1": 1.9}, 1.2


def max_disk_gb(offer: Offer) -> float:
    """Returns the largest disk that this offer can have."""
    return int(offer.vcpus or 2) * _RUNPOD_GB_PER_VCPU if offer.provider == "runpod" and not offer.gpu else math.inf


def ordered_gb(offer: Offer, planned_gb: int, compute: Compute | None) -> int:
    """Returns the disk size to order for each node. `compute` is None for a detached supervisor's machine."""
    wanted_gb = _MIN_DISK_GB
    if compute:
        has_image = bool(compute.image) or (offer.nodes > 1 and offer.provider in _FAST_NETWORK_IMAGES)
        wanted_gb = compute.disk_gb or max(planned_gb, _MIN_DISK_GB) + _IMAGE_GB * has_image
    return int(min(max(wanted_gb, _SMALLEST_SOLD_GB.get(offer.provider, 0)), max_disk_gb(offer)))


def with_disk(offer: Offer, planned_gb: int, compute: Compute | None) -> Offer:
    """Returns the offer with the hourly cost of the disks and addresses that renting it would bring."""
    if (tariff := TARIFFS.get(offer.provider)) is None:
        return offer
    disk_gb = ordered_gb(offer, planned_gb, compute)
    billed_gb = 1 << (disk_gb - 1).bit_length() if tariff.sold_in_powers_of_two else disk_gb
    factor = _AWS_REGION_FACTORS.get(offer.region, _AWS_ELSEWHERE) if offer.provider == "aws" else 1.0
    disk_usd_per_hour = (
        offer.nodes * factor * (billed_gb * tariff.usd_per_gb_month + tariff.usd_per_disk_month) / HOURS_PER_MONTH
    )
    address_usd_per_hour = offer.nodes * tariff.address_usd_per_hour
    if (disk_usd_per_hour, address_usd_per_hour) == (offer.disk_usd_per_hour, offer.address_usd_per_hour):
        return offer
    return offer.replace(disk_usd_per_hour=disk_usd_per_hour, address_usd_per_hour=address_usd_per_hour)
