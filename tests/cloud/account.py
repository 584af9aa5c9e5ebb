"""One customer's account at a fake provider: its machines, its faults and its invoice."""

import secrets
import threading
import time
from dataclasses import dataclass

from tests.cloud.catalog import DRIVER_NAMES, LISTINGS, Listing
from tests.cloud.network import Host


class Refused(Exception):
    """The provider turns a request down; the text goes to the client."""


@dataclass
class Instance:
    id: str
    name: str
    listing: Listing
    spot: bool
    request: dict  # what the client asked for, such as disk and image
    created_at: float
    usd_per_hour: float
    gpu: str  # what the provider says that it has
    state: str = "booting"  # booting | running | exited | gone
    host: Host | None = None
    billed_until: float | None = None

    @property
    def usd(self):
        return self.usd_per_hour * ((self.billed_until or time.time()) - self.created_at) / 3600


class Account:
    """Tests set the attributes below at any time, to make the provider misbehave."""

    def __init__(self, provider, boot):
        self.provider = provider
        self.api_key = f"{provider}-key-{secrets.token_hex(12)}"
        self.ssh_keys = {}
        self.instances = []  # every one ever created
        self._boot = boot
        self._lock = threading.RLock()
        self.behave()

    def behave(self):
        self.capacity = True
        self.refusal = None  # the answer to every create, such as a quota message
        self.boot_s = 0.0  # listed and billed, but not yet reachable
        self.create_s = 0.0  # the request hangs this long, and only then makes the machine
        self.deletes_fail = False
        self.listings_fail = False
        self.markup = 1.0  # the real price over the catalog's
        self.gpu_listed = None  # what the provider's listing names, in place of the GPU that was ordered
        self.gpu_inside = None  # what the machine's driver names

    @property
    def listings(self):
        return [listing for listing in LISTINGS if listing.provider == self.provider]

    def listed(self):
        return [instance for instance in self.instances if instance.state != "gone"]

    def answer_listing(self):
        if self.listings_fail:
            raise Refused("Internal server error")
        return self.listed()

    def invoice_usd(self):
        """By the second, from each create until the machine is deleted or taken away."""
        return sum(instance.usd for instance in self.instances)

    def create(self, name, listing, spot=False, public_key="", request=None, instance_id=None):
        if self.refusal:
            raise Refused(self.refusal)
        time.sleep(self.create_s)
        usd_per_hour = self.markup * (listing.spot_usd_per_hour if spot else listing.usd_per_hour)
        facts = name, listing, spot, request or {}, time.time(), usd_per_hour, self.gpu_listed or listing.gpu
        instance = Instance(instance_id or secrets.token_hex(7), *facts)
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
        """Cut the power with no warning. Unless it vanishes, the machine stays listed."""
        with self._lock:
            instance.state = "gone" if vanish else "exited"
            instance.billed_until = instance.billed_until or time.time()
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
