"""Defines the Provider protocol, which is all that the rest of orch knows about where machines come from.

To add a kind of provider, subclass Provider and add the class to PROVIDER_KINDS in registry.py. local.py is the
smallest example.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.clock import Clock
from orchestrator.runs.records.machines import Machine, Presence, Sighting, Timeouts
from orchestrator.runs.records.offers import Capabilities, Offer
from orchestrator.runs.records.refusals import Scope
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store, StoreUnavailable


@dataclass(frozen=True)
class MachineJob:
    """What a machine is to run, and the callbacks through which its launch reports to the supervisor."""

    store_url: str
    spec: RunSpec
    # With an attempt's id, every node runs a worker. With None, the machine runs a detached supervisor.
    attempt: str | None
    clock: Clock = field(default_factory=Clock)  # The provider takes every time that it reports from this clock.
    # The provider calls this after any long wait, just before it requests the machine. It raises LaunchError if the
    # launch is no longer wanted.
    confirm: Callable[[], None] = lambda: None
    # The provider calls this as soon as it sees the machine, with the time at which billing began and the price in USD
    # an hour, if known. It may call it more than once.
    on_created: Callable[[float, float | None], None] = lambda at, usd_per_hour: None

    @property
    def arguments(self) -> list[str]:
        """The arguments to `python` that run this job."""
        module, attempt = (
            ("trainers.worker", ["--attempt", self.attempt]) if self.attempt else ("orchestrator.supervisor", [])
        )
        return ["-m", module, "--store", self.store_url, "--run", self.spec.name, *attempt]


@dataclass(frozen=True)
class LaunchResult:
    """The result of a successful launch."""

    billed_from: float  # This is when the provider created the machine, as nearly as can be known.
    handle: dict[str, str] = field(default_factory=dict)  # These entries are added to `Machine.handle`.
    usd_per_hour: float | None = None  # This is the price of all nodes together, if the provider names one.


# These are the reasons for which a launch can fail.
RefusalKind = Literal[
    "capacity",  # The machine is sold out or busy, or was taken away while it started.
    "quota",  # The account has too little quota, or too little money.
    "credentials",  # The provider does not accept the key.
    "denied",  # The key is valid but lacks a permission, or the account is not active.
    "rejected",  # The provider refused for another reason, or for one that orch does not recognise.
    "mismatch",  # The machine is not what was ordered.
    "unguarded",  # The machine's watchdog would not be able to delete it.
    "bad_host",  # This machine is faulty, and another may work.
    "setup",  # The set-up failed in a way that any machine would repeat.
    "aborted",  # The launch is no longer wanted.
    "unknown",  # The provider did not answer, or is busy.
]


class ProviderError(OrchError):
    """A call to a provider failed or got no answer. This says nothing about whether the machine exists."""


class LaunchError(ProviderError):
    """A launch failed. The attributes tell the supervisor what may be billing, and which offers to try next."""

    def __init__(
        self,
        kind: RefusalKind,
        message: str,
        *,
        scope: Scope | None = None,
        billed_from: float | None = None,
        usd_per_hour: float | None = None,
        unconfirmed: bool = False,
        never_asked: bool = False,
    ):
        super().__init__(message)
        self.kind: RefusalKind = kind
        self.scope = scope  # The offers in this scope would fail in the same way until the user acts.
        self.billed_from = billed_from  # This is set if a machine was created.
        self.usd_per_hour = usd_per_hour
        self.unconfirmed = unconfirmed  # The request for the machine got no answer, and may yet succeed.
        self.never_asked = never_asked  # No machine was requested, so there is none to look for.


class CleanupIncomplete(ProviderError):
    """A release left something behind, and trying again will not help.

    Either a resource that came with the machine, such as a disk, could not be removed, or an own host does not answer.
    """

    def __init__(self, message: str, found: bool):
        super().__init__(message)
        self.found = found  # This says whether there was a machine to delete, as the result of `release` would.


@dataclass(frozen=True)
class Accounts:
    """Says which of a provider's names can be used from this computer."""

    ready: list[str]
    problems: dict[str, str]  # This maps a name to what is wrong with it, and how to fix that.


@dataclass(frozen=True)
class PriceList:
    """The offers that a provider lists."""

    offers: list[Offer]
    problems: list[str]  # These warn of offers that are stale or missing, as when a catalog could not be fetched.


@dataclass(frozen=True)
class Terms:
    """Says what can be rented under one provider's name, whatever its price list shows."""

    spot: bool = True
    multi_node: bool = True
    images: bool = True  # Its machines can run a Docker image.
    tunnels: bool = True  # A server on its machines can be reached from this computer.
    exclusion_reason: str | None = None  # If orch rents nothing there at all, this says why.

    def why_not(self, compute: Compute) -> str | None:
        """Returns why the provider cannot serve this `compute` section of a recipe, or None if it can."""
        return self.exclusion_reason or ("it cannot run compute.image." if compute.image and not self.images else None)


class RequiredSoftware(NamedTuple):
    """Lists the software that must be installed on this computer for one purpose."""

    purpose: str  # This begins the message that says what is missing, as in "Renting machines".
    extra: str  # This is orch's pip extra that installs the modules, or "" if there is none.
    modules: Sequence[str]
    programs: Sequence[str] = ()


class PermissionCheck(NamedTuple):
    """The result of checking one permission of the user's account at a provider."""

    name: str
    problem: str | None = None  # This is None if the account has the permission.
    needed: bool = True  # If this is false, a problem is only a warning, since most of orch works without it.


class Provider(Protocol):
    """One kind of provider. It may serve several names, as SkyPilot serves "aws" and "runpod".

    A subclass must set `timeouts` and `capabilities`, and implement `accounts`, `offers`, `handle`, `launch`, `start`,
    `probe`, `release` and `find`. The other methods have defaults. The registry constructs it without arguments, and
    often, so that must be cheap.

    Calls may block, and come from several threads at once. A machine may be probed or released by another process than
    the one that launched it, so `Machine.handle` and `Machine.offer` must be enough to find it.
    """

    timeouts: Timeouts
    capabilities: Capabilities

    def for_recipe(self, compute: Compute, *, is_named: bool) -> "Provider | None":
        """Returns the provider that serves this `compute` section, or None if the recipe does not use this kind.

        `is_named` says whether `compute.providers` has one of this provider's names. Raises InputError if the section
        names the provider but lacks a setting that it needs.
        """
        return self if is_named else None

    def offered_capabilities(self) -> list[Capabilities]:
        """Returns the capabilities that this provider's offers can have. It must not fetch offers, or raise."""
        return [self.capabilities]

    def needs(self, recipe: Recipe | None) -> list[RequiredSoftware]:
        """Returns what must be installed on this computer to launch the recipe, or any recipe if that is None.

        The caller checks what is missing, so this must not raise.
        """
        return []

    def require_installed(self) -> None:
        """Raises OrchError if this computer lacks a library that is needed to probe or release machines."""
        return

    def accounts(self, wanted: Sequence[str]) -> Accounts:
        """Checks which of the `wanted` names can be used from this computer, or all its names if none are given.

        A missing key or a failed check is reported in the result. Raises InputError for a name that is unknown.
        """

    def offers(self, names: Sequence[str]) -> PriceList:
        """Returns the machines that a job can train on under these names, with their prices. It rents nothing.

        A price list that cannot be read is reported in the result. Raises InputError for a name that is unknown.
        """

    def supervisor_offers(self, names: Sequence[str], allowed: Callable[[Offer], bool]) -> list[Offer]:
        """Returns small on-demand machines for a detached supervisor that pass `allowed`, cheapest first.

        The list is empty if the provider cannot host a supervisor. Raises InputError for a name that is unknown.
        """
        return []

    def policies(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Returns the least-privilege policy that the user's account needs under each name, for `orch doctor --policy`.

        Each policy is in its cloud's own format, and a name without policies is left out. If no names are given, this
        covers those that have keys on this computer. It must not raise merely because the account lacks permissions.
        """
        return {}

    def check_permissions(self, names: Sequence[str]) -> list[PermissionCheck]:
        """Checks each permission of `policies` under these names, and creates the identities that machines need.

        `names` may include other providers' names, which are ignored. A missing permission is reported in the result.
        Raises ProviderError if the check itself fails.
        """
        return []

    def cpu_offers(self, names: Sequence[str], disk_gb: int) -> list[Offer]:
        """Returns the spot and on-demand machines without GPUs that can have a disk of `disk_gb`.

        Raises InputError for a name that is unknown.
        """
        return []

    def terms(self, name: str) -> Terms:
        """Returns what can be rented under this name. It must be quick, and must not raise for an unknown name."""
        return Terms(multi_node=False)

    def check_folder_store(self, folder: Path) -> None:
        """Raises OrchError unless a remote provider's machines see this folder of this computer, at the same path."""
        raise OrchError(
            "Other machines need a bucket. Create one, set ORCH_STORE=s3://BUCKET/runs, and give its keys as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For R2, GCS or B2 also set ORCH_STORE_ENDPOINT."
        )

    def describe_secrets(self, spec: RunSpec, store: Store, detach: bool) -> list[str]:
        """Returns the lines of the plan that say which secrets the run's machines get. They never show a value.

        `detach` says whether a supervisor's machine is rented too. Raises OrchError if a secret is missing here, or if
        a machine could not be given a safe key.
        """
        return []

    def warm_up(self) -> None:
        """Starts, in the background, whatever a first launch would have to wait for. It must not block or raise."""
        return

    def handle(self, name: str, offer: Offer) -> dict[str, str]:
        """Returns the `Machine.handle` that will identify a machine of this name at the provider.

        The handle is recorded before the launch, so that the machine can be found even if the launch never returns.
        This must be quick, must rent nothing, and is not expected to raise.
        """

    def launch(self, machine: Machine, job: MachineJob) -> LaunchResult:
        """Creates the machine and returns once the job has started on it, or at a cluster once it is submitted.

        A rented machine must first have its watchdog armed for `machine.expires_at`. See MachineJob for the callbacks
        to make on the way. Raises LaunchError, after which the supervisor releases any machine that was created. Any
        other exception counts as a request that went unanswered.
        """

    def start(self, machine: Machine, job: MachineJob) -> None:
        """Starts another job on an idle machine, and re-arms any watchdog for `machine.expires_at`.

        It returns once the job has started, and raises LaunchError as `launch` does.
        """

    def send_keys(self, machine: Machine, encrypted: str) -> None:
        """Leaves renewed keys to the bucket where a queued job finds them, whose earlier keys may expire as it waits.

        Raises ProviderError if that fails.
        """
        return

    def price(self, machine: Machine) -> float | None:
        """Returns the machine's current price in USD an hour, or None if the provider names none.

        The price is for all nodes, without disks and addresses. Raises ProviderError if it cannot be read now.
        """
        return None

    def price_history(self, machine: Machine, since: float) -> list[tuple[float, float]]:
        """Returns the machine's spot prices as (start time, USD an hour), oldest first.

        The first is the price that held at `since`. The list is empty if the provider keeps no history. Raises
        ProviderError if the history cannot be read now.
        """
        return []

    def quotes(self, offers: Sequence[Offer]) -> list[Offer]:
        """Returns the offers at their current prices.

        An offer whose price cannot be read is left out, without an error.
        """
        return []

    def fast_network_gb_s(self, offer: Offer) -> float | None:
        """Returns each node's bandwidth in GB/s on the fast network, such as InfiniBand, that a cluster would get.

        Returns None if the offer's nodes have only TCP. The planner calls this often, so it must not make a request or
        raise.
        """
        return None

    def tunnel(self, machine: Machine, port: int) -> list[str] | None:
        """Returns a command that forwards `port` on this computer's loopback to the job's server on the machine.

        The caller runs the command. Returns None, and does not raise, if no tunnel is needed or none is possible yet.
        """
        return None

    def login(self, machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
        """Returns a command that runs a shell command line on a node, once the caller appends that as one argument.

        `terminal` asks for a pseudo-terminal. Returns None, and does not raise, if this computer cannot log in.
        """
        return None

    def probe(self, machine: Machine) -> Presence:
        """Returns whether the machine exists and its job is running. It must work from any computer, within seconds.

        GONE needs the provider's confirmation. If nothing answers, the result is UNREACHABLE, and an exception counts
        as the same.
        """

    def inspect(self, machine: Machine) -> Sighting:
        """Returns what `probe` does, with the reason why the machine waits or its job has ended, if one is known."""
        return Sighting(self.probe(machine))

    def release(self, machine: Machine) -> bool:
        """Aborts any launch of the machine, deletes it, and returns once the provider no longer lists it.

        Returns whether there was anything to delete. It must work from any computer, and be safe to repeat. Raises
        ProviderError if the deletion cannot be confirmed, and the supervisor then tries again. Raises
        CleanupIncomplete if trying again would not help.
        """

    def searching(self, offers: Sequence[Offer]) -> "Provider":
        """Returns the provider whose `find` also searches the places of these offers, which may be of any provider."""
        return self

    def find(self, prefix: str, warn: Callable[[str], None] = warnings.warn) -> list[Machine]:
        """Returns the machines whose names start with `prefix`, whoever launched them.

        This is how orphans are found, so `release` must accept each result. For each place that cannot be searched, it
        calls `warn` instead of raising.
        """


@contextmanager
def as_launch_errors() -> Iterator[None]:
    """Turns errors in the preparations for a launch, before any machine is requested, into LaunchErrors.

    An outage becomes "unknown", since it may pass. Anything else becomes "setup", since every machine would fail alike.
    """
    try:
        yield
    except (OrchError, OSError) as error:
        is_transient = isinstance(error, ProviderError | StoreUnavailable)
        raise LaunchError("unknown" if is_transient else "setup", str(error), never_asked=True) from error
