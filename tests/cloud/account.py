"""Models one customer's account at a fake provider: its machines, its faults and its invoice."""

import secrets
import threading
import time
from dataclasses import dataclass, field

from tests.cloud.catalog import DRIVER_NAMES, LISTINGS, Listing
from tests.cloud.network import Host

HOURS_PER_MONTH = 730
DISK_USD_PER_GB_MONTH = {"aws": 0.08, "runpod": 0.10, "verda": 0.20, "lambda": 0.0}
ADDRESS_USD_PER_HOUR = {"aws": 0.005}
_EBS = "BlockDeviceMapping.1.Ebs."


def disk_usd_per_hour(provider, request):
    """Returns the cost of the disk that a create request asked for. Each API names the size in its own way."""
    sizes = (request.get(f"{_EBS}VolumeSize"), request.get("os_volume", {}).get("size"))
    gb = float(next(filter(None, (*sizes, request.get("disk"), request.get("containerDiskInGb"))), 0))
    # A gp3 volume includes 3,000 IOPS and 125 MB/s.
    iops, mb_s = float(request.get(f"{_EBS}Iops", 0)), float(request.get(f"{_EBS}Throughput", 0))
    performance_usd = 0.005 * max(0.0, iops - 3000) + 0.04 * max(0.0, mb_s - 125)
    return (gb * DISK_USD_PER_GB_MONTH[provider] + performance_usd) / HOURS_PER_MONTH


class Refused(Exception):
    """The provider turns a request down; the text goes to the client."""


@dataclass
class Instance:
    """A machine that a fake provider has rented out."""

    id: str
    name: str
    listing: Listing
    spot: bool
    request: dict  # The client's create request names such things as the disk and the image.
    created_at: float
    usd_per_hour: float  # This is the current price, without the disk and the address.
    gpu: str  # The provider's listing names this GPU.
    state: str = "booting"  # The states are booting, running, exited and gone.
    host: Host | None = None
    billed_until: float | None = None
    earlier_prices: list = field(default_factory=list)  # Each entry is a price and the time until which it held.
    disk_kept: bool = False  # A kept disk outlives its machine, until it is deleted too.
    disk_until: float | None = None

    @property
    def max_usd_per_hour(self):
        """Returns the cap on the spot price that came with the create request, if any."""
        cap = self.request.get("InstanceMarketOptions.SpotOptions.MaxPrice")
        return cap and float(cap)

    @property
    def usd(self):
        """Returns what the machine, its address and its disk have cost so far."""
        now, provider = time.time(), self.listing.provider
        end, since, usd_s = self.billed_until or now, self.created_at, 0.0
        for price, until in [*self.earlier_prices, (self.usd_per_hour, end)]:
            usd_s += (price + ADDRESS_USD_PER_HOUR.get(provider, 0.0)) * (until - since)
            since = until
        disk_s = (self.disk_until or now) - self.created_at
        return (usd_s + disk_usd_per_hour(provider, self.request) * disk_s) / 3600


class Account:
    """An account at a provider. Tests make it misbehave by changing the attributes that `reset_faults` sets."""

    def __init__(self, provider, boot):
        self.provider = provider
        self.api_key = f"{provider}-key-{secrets.token_hex(12)}"
        self.ssh_keys = {}
        self.instances = []  # Machines that are gone stay in this list.
        self._boot = boot
        self._lock = threading.RLock()
        self.reset_faults()

    def reset_faults(self):
        self.capacity = True
        self.refusal = None  # If set, every create is refused with this text, such as a quota message.
        self.boot_s = 0.0  # A new machine is listed and billed for this long before it is reachable.
        self.create_s = 0.0  # A create request hangs this long, and only then makes the machine.
        self.deletes_fail = False
        self.listings_fail = False
        self.markup = 1.0  # The real price is the catalog's price times this factor.
        self.spot_moves = [(0.0, 1.0)]  # Each entry is a time at which spot prices moved, and their new factor.
        self.gpu_listed = None  # If set, the provider's listing names this GPU in place of the ordered one.
        self.gpu_inside = None  # If set, the machine's driver names this GPU in place of the ordered one.

    @property
    def listings(self):
        return [listing for listing in LISTINGS if listing.provider == self.provider]

    def listed(self):
        return [instance for instance in self.instances if instance.state != "gone"]

    def answer_listing(self):
        """Returns the machines for an API's listing, unless listings are set to fail."""
        if self.listings_fail:
            raise Refused("Internal server error")
        return self.listed()

    def invoice_usd(self):
        """Returns the bill, which counts every second of each machine and of each disk."""
        return sum(instance.usd for instance in self.instances)

    def spot_usd_per_hour(self, listing):
        return self.markup * self.spot_moves[-1][1] * listing.spot_usd_per_hour

    def move_spot_prices(self, factor):
        """Multiplies spot prices by `factor`, also for running machines, and preempts those whose cap is passed."""
        with self._lock:
            self.spot_moves.append((time.time(), self.spot_moves[-1][1] * factor))
            for instance in (listed for listed in self.listed() if listed.spot and not listed.billed_until):
                price = self.spot_usd_per_hour(instance.listing)
                if price > (instance.max_usd_per_hour or price):
                    self.preempt(instance)
                else:
                    instance.earlier_prices.append((instance.usd_per_hour, time.time()))
                    instance.usd_per_hour = price

    def delete_disk(self, instance_id):
        for instance in self.instances:
            if instance.id == instance_id:
                instance.disk_until = instance.disk_until or time.time()

    def create(self, name, listing, spot=False, public_key="", request=None, instance_id=None):
        if self.refusal:
            raise Refused(self.refusal)
        time.sleep(self.create_s)
        usd_per_hour = self.spot_usd_per_hour(listing) if spot else self.markup * listing.usd_per_hour
        fields = name, listing, spot, request or {}, time.time(), usd_per_hour, self.gpu_listed or listing.gpu
        instance = Instance(instance_id or secrets.token_hex(7), *fields)
        self.instances.append(instance)
        if self.boot_s:
            timer = threading.Timer(self.boot_s, self._start, [instance, public_key])
            timer.daemon = True
            timer.start()
        else:
            self._start(instance, public_key)
        return instance

    def delete(self, instance_id):
        if self.deletes_fail:
            raise Refused("Internal server error")
        for instance in self.listed():
            if instance.id == instance_id:
                return self.preempt(instance)
        raise Refused(f"{instance_id} was not found")

    def preempt(self, instance, *, vanish=True):
        """Cuts a machine's power with no warning. Unless `vanish` is set, the machine stays listed."""
        with self._lock:
            instance.state = "gone" if vanish else "exited"
            instance.billed_until = instance.billed_until or time.time()
            if vanish and not instance.disk_kept:
                self.delete_disk(instance.id)
            if instance.host:
                instance.host.power_off()

    def _power_on(self, instance, public_key, settings=None):
        gpu = self.gpu_inside or DRIVER_NAMES.get(instance.listing.gpu)
        return self._boot(f"{self.provider}-{instance.id}", public_key, gpu, settings or {})

    def _start(self, instance, public_key):
        with self._lock:
            if instance.state == "booting":
                instance.host = self._power_on(instance, public_key)
                instance.state = "running"
