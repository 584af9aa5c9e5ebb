"""All that the rest of orch knows of whatever makes machines."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.clock import Clock
from orchestrator.runs.records.machines import Machine, Presence, Timeouts
from orchestrator.runs.records.offers import Capabilities, Offer
from orchestrator.runs.records.refusals import Scope
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store, StoreUnavailable


@dataclass(frozen=True)
class MachineJob:
    """What a machine runs: with an attempt, a worker on every node, and without, a detached supervisor."""

    store_url: str
    spec: RunSpec
    attempt: str | None
    clock: Clock = field(default_factory=Clock)  # For every time that the provider reports.
    confirm: Callable[[], None] = lambda: None  # Call just before the create. Raises LaunchError if it is unwanted.
    # Call as soon as the machine is seen, with its start and any price that the provider names.
    on_created: Callable[[float, float | None], None] = lambda at, usd_per_hour: None

    @property
    def arguments(self) -> list[str]:
        """Python's."""
        module, attempt = (
            ("trainers.worker", ["--attempt", self.attempt]) if self.attempt else ("orchestrator.supervisor", [])
        )
        return ["-m", module, "--store", self.store_url, "--run", self.spec.name, *attempt]


@dataclass(frozen=True)
class Launched:
    billed_from: float  # When the provider made the machine, as nearly as can be known.
    handle: dict[str, str] = field(default_factory=dict)  # Joins the machine's own.
    usd_per_hour: float | None = None  # For all nodes, where the provider names a price.


Refusal = Literal[
    "capacity",
    "quota",  # Or funds.
    "credentials",
    "denied",  # The key is good, and lacks a right; or the account is not active.
    "rejected",  # For another reason, or one that is not recognised.
    "mismatch",  # The machine is not what was ordered.
    "unguarded",  # The machine could not delete itself.
    "bad_host",
    "setup",  # A failure that any machine would repeat.
    "aborted",
    "unknown",  # The provider did not answer, or is busy.
]


class ProviderError(OrchError):
    """The provider did not answer. Says nothing about the machine."""


class LaunchError(ProviderError):
    def __init__(
        self,
        kind: Refusal,
        message: str,
        *,
        scope: Scope | None = None,
        billed_from: float | None = None,
        usd_per_hour: float | None = None,
        unconfirmed: bool = False,
        never_asked: bool = False,
    ):
        super().__init__(message)
        self.kind: Refusal = kind
        self.scope = scope  # The offers that would fail alike until the user has acted.
        self.billed_from = billed_from  # Set if a machine was made.
        self.usd_per_hour = usd_per_hour
        self.unconfirmed = unconfirmed  # A create went unanswered and may yet succeed.
        self.never_asked = never_asked  # It failed before any create, so there is nothing to look for.


class LeftBehind(ProviderError):
    """Nothing more can be done: what came with a machine could not be removed, or an own host does not answer."""

    def __init__(self, message: str, found: bool):
        super().__init__(message)
        self.found = found


@dataclass(frozen=True)
class Accounts:
    ready: list[str]
    problems: dict[str, str]  # By provider: what is wrong, and the fix.


@dataclass(frozen=True)
class PriceList:
    offers: list[Offer]
    problems: list[str]  # Catalogs that are stale or missing.


@dataclass(frozen=True)
class Terms:
    """What can be rented under one provider's name, whatever a price list says."""

    spot: bool = True
    multi_node: bool = True
    images: bool = True
    barred: str | None = None  # Why nothing can.

    def why_not(self, compute: Compute) -> str | None:
        return self.barred or ("it cannot run compute.image." if compute.image and not self.images else None)


class Need(NamedTuple):
    """What must be installed on this computer."""

    purpose: str
    extra: str
    modules: Sequence[str]
    programs: Sequence[str] = ()


class Right(NamedTuple):
    name: str
    problem: str | None = None  # None if the account has it.
    needed: bool = True  # Otherwise only a part of orch does without it.


class Provider(Protocol):
    """One kind of provider, which may stand for several names. Calls block, and come from several threads at once."""

    timeouts: Timeouts
    capabilities: Capabilities

    def for_recipe(self, compute: Compute, *, is_named: bool) -> "Provider | None":
        """Returns the provider as it serves this `compute` section, or None if the recipe does not use it.

        `is_named` says whether `compute.providers` has one of its names.
        """
        return self if is_named else None

    def offered_capabilities(self) -> list[Capabilities]:
        """Returns the capabilities that its offers can have, without asking it for any."""
        return [self.capabilities]

    def needs(self, recipe: Recipe | None) -> list[Need]:
        """Returns what must be installed on this computer to launch the recipe with this provider."""
        return []

    def require_installed(self) -> None:
        """Raises OrchError if this computer lacks a library without which its machines cannot be probed or released."""
        return

    def accounts(self, wanted: Sequence[str]) -> Accounts:
        """Which of these names, or of all that it has, can be used from this computer."""

    def offers(self, names: Sequence[str]) -> PriceList: ...

    def supervisor_offers(self, names: Sequence[str], allowed: Callable[[Offer], bool]) -> list[Offer]:
        """Returns small machines for a detached supervisor among the allowed ones, cheapest first."""
        return []

    def policies(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Returns, by provider, the least policy that the user's account needs there, in that provider's own form."""
        return {}

    def try_rights(self, names: Sequence[str]) -> list[Right]:
        """Tries every right of those policies at the providers named. It makes the identities that machines need."""
        return []

    def cpu_offers(self, names: Sequence[str], disk_gb: int) -> list[Offer]:
        """Machines without GPUs that can have such a disk, on both markets."""
        return []

    def terms(self, name: str) -> Terms:
        return Terms(multi_node=False)

    def sends(self, spec: RunSpec, store: Store, detach: bool) -> list[str]:
        """Lines that name the secrets which its machines get. Raises InputError for one that would not last."""
        return []

    def warm(self) -> None:
        """Begin, in the background, whatever a first launch would wait for."""
        return

    def handle(self, name: str, offer: Offer) -> dict[str, str]:
        """What will identify the machine at the provider. Quick, and rents nothing."""

    def launch(self, machine: Machine, job: MachineJob) -> Launched:
        """Make the machine, arm its watchdog for `machine.expires_at` and start the job. Raises LaunchError."""

    def start(self, machine: Machine, job: MachineJob) -> None:
        """Re-arm the watchdog and start another job on an idle machine. Raises LaunchError."""

    def price(self, machine: Machine) -> float | None:
        """Returns its price now in USD an hour, if that is known, without its extras. Raises ProviderError."""
        return None

    def price_history(self, machine: Machine, since: float) -> list[tuple[float, float]]:
        """Returns when each spot price began and what it was, in order, from the one that held at `since`.

        The list is empty where the provider keeps no history. Raises ProviderError.
        """
        return []

    def quotes(self, offers: Sequence[Offer]) -> list[Offer]:
        """Returns those of the offers whose price could be read again, at that price."""
        return []

    def fast_network_gb_s(self, offer: Offer) -> float | None:
        """Returns each node's GB/s on the fast network that several such nodes get, or None if they have only TCP."""
        return None

    def tunnel(self, machine: Machine, port: int) -> list[str] | None:
        """A command that makes a port of its loopback this computer's. None where there is no need, or no way yet."""
        return None

    def login(self, machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
        """A command that runs one more argument, a shell's line, on a node. None if this computer has no way in."""
        return None

    def probe(self, machine: Machine) -> Presence:
        """Works from any computer, within seconds."""

    def release(self, machine: Machine) -> bool:
        """Abort its launch if one is under way, delete it, and return once the listing no longer has it.

        Returns whether there was anything to delete. Works from any computer. Raises ProviderError if
        the deletion cannot be confirmed; the supervisor tries again. It does not for LeftBehind.
        """

    def find(self, prefix: str, warn: Callable[[str], None] = warnings.warn) -> list[Machine]:
        """The machines whose names start with `prefix`, fit to pass to `release`. Warns of each place not searched."""


@contextmanager
def as_launch_errors() -> Iterator[None]:
    """An outage may pass, and anything else would fail for every machine."""
    try:
        yield
    except (OrchError, OSError) as error:
        may_pass = isinstance(error, ProviderError | StoreUnavailable)
        raise LaunchError("unknown" if may_pass else "setup", str(error), never_asked=True) from error
