"""`orch gc`: the machines and the stored bytes that no run needs any more."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from orchestrator.checkpoints.cleanup import Leftover, remove, uncommitted, unfinished_uploads
from orchestrator.cleanup import old_versions
from orchestrator.cleanup.delete import remove_shared, unused_shared
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import when
from orchestrator.providers.base import Provider
from orchestrator.providers.registry import Providers
from orchestrator.runs import lease
from orchestrator.runs.journal import load_state
from orchestrator.runs.lease import Lease, Supervised
from orchestrator.runs.records.layout import SweepKeys
from orchestrator.runs.records.machines import Machine, Presence
from orchestrator.runs.records.messages import find_cancel, find_heartbeat
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.store_identity import address_prefix, own_prefixes
from orchestrator.storage.base import Store, StoreError
from orchestrator.supervisor.control import cancel
from orchestrator.supervisor.orphans import Census, find_orphans, release_orphans, release_recorded, unclaimed_advice

_BEATS_AWAITED = 3
_TAKEOVER_S = 900.0  # A detached supervisor takes the run's lease within this time of its machine's start.
_PRESENT = (Presence.WORKING, Presence.UNREACHABLE)


@dataclass
class Garbage:
    abandoned: list[Status] = field(default_factory=list)  # Runs with machines, and no supervisor or worker.
    strays: list[tuple[Provider, Machine]] = field(default_factory=list)  # Ours by name, and on no run's books.
    unclaimed: list[Machine] = field(default_factory=list)  # They may be another store's, and so they stay.
    leftovers: list[Leftover] = field(default_factory=list)
    unused: dict[str, int] = field(default_factory=dict)  # Shared folders that no run refers to -> bytes.
    versions: dict[str, int] = field(default_factory=dict)  # Prefixes that have old versions -> their bytes.
    notes: list[str] = field(default_factory=list)

    @property
    def machines(self) -> list[Machine]:
        return [m for status in self.abandoned for m in status.state.live_machines] + [m for _, m in self.strays]

    @property
    def bytes_by_path(self) -> dict[str, int]:
        versions = {f"{prefix}*?versions": n_bytes for prefix, n_bytes in self.versions.items()}
        return {leftover.path: leftover.bytes for leftover in self.leftovers} | self.unused | versions


@contextmanager
def _noting(note: Callable[[str], None], consequence: str) -> Iterator[None]:
    """Keeps one refusal, by the store or a provider, from stopping the rest of the clean-up."""
    try:
        yield
    except OrchError as error:
        note(f"{consequence}: {error}")


def find_garbage(store: Store, only_run: str | None = None, claimed: Collection[str] = ()) -> Garbage:
    """Changes nothing. `claimed` names the unclaimed machines that the user knows to be this store's."""
    garbage = Garbage()
    note = garbage.notes.append
    unbooked, census = ([], Census([read_status(store, only_run)])) if only_run else find_orphans(store, note)
    garbage.notes += [f"Left all that {run} may use alone: {why}" for run, why in census.unsure.items()]
    for status in census.statuses:
        _search_run(store, status, garbage)
    if unknown := set(claimed) - {machine.name for _, machine in (*unbooked, *census.unclaimed)}:
        raise InputError(f"{min(unknown)} is not among the unclaimed machines that `orch gc --dry-run` names.")
    garbage.strays = [each for each in (*unbooked, *census.unclaimed) if each[1].name in claimed]
    garbage.unclaimed = [machine for _, machine in census.unclaimed if machine.name not in claimed]
    garbage.notes += [unclaimed_advice(store, machine) for machine in garbage.unclaimed]
    others = [each for each in unbooked if each[1].name not in claimed]
    if census.unsure:
        garbage.notes += [f"{machine.name} is on no readable books, and may be billing." for _, machine in others]
    elif not only_run:
        garbage.strays += others
        with _noting(note, "Unused uploads and data were not searched for"):
            garbage.unused = unused_shared(store, census)
    with _noting(note, "Old versions were not searched for"):
        garbage.versions = old_versions.find(store, census, everywhere=not only_run)
    return garbage


def _search_run(store: Store, status: Status, garbage: Garbage) -> None:
    state, note = status.state, garbage.notes.append
    if status.spec.lost:
        note(f"No uploads or data are removed while {state.run} has no spec.")
    with _noting(note, f"The machines of {state.run} may still be billing, and could not be checked"):
        if state.live_machines and not _is_attended(store, status):
            if why := _why_machines_stay(store, status):
                note(why)
            else:
                garbage.abandoned.append(status)
    dead = _dead_attempts(state)
    with _noting(note, f"The checkpoints of {state.run} were not searched"):
        garbage.leftovers += uncommitted(store, state.run, dead)
    try:
        garbage.leftovers += unfinished_uploads(store, state.run, dead)
    except StoreError:
        lack = f"{store.url} does not list unfinished uploads, so any stay. Allow s3:ListBucketMultipartUploads."
        if lack not in garbage.notes:
            note(lack)


def _is_attended(store: Store, status: Status) -> bool:
    """A running sweep keeps a finished trial's machine for its next trial."""
    leases = [status.state.run, *([SweepKeys(status.spec.group).lease] if status.spec.group else [])]
    return any(lease.holder(store, name, status.at) for name in leases)


def _why_machines_stay(store: Store, status: Status) -> str | None:
    """Returns why the machines of a run that has no supervisor are not garbage, if they are not."""
    state, run = status.state, status.state.run
    if state.lost_events:
        return f"{run} has damaged books and no supervisor: `orch cancel {run}`."
    if kept_until := _kept_until(store, status):
        until = f" until {when(kept_until)}" if math.isfinite(kept_until) else ""
        return f"{run} was asked to keep its machine{until}. `orch cancel {run}` releases it."
    if _worker_alive(store, status):
        return f"{run} seems to be training with no supervisor: `orch resume {run}` or `orch cancel {run}`."
    ours = (*own_prefixes(store), address_prefix(store))
    for machine in state.live_machines:
        if state.verdict or machine.is_ending:
            continue
        if machine.role == "supervisor" and status.at - state.updated_at < _TAKEOVER_S and _probe(machine) in _PRESENT:
            return f"The supervisor of {run} is starting on {machine.name}. `orch cancel {run}` stops it."
        if not machine.name.startswith(ours) and _probe(machine) is not Presence.GONE:
            return (
                f"{run} got {machine.name} before this store was copied or moved here, so the original may be using "
                f"it. If not, `orch cancel {run}` releases it."
            )
    return None


def _kept_until(store: Store, status: Status) -> float | None:
    """Returns until when a machine stays by request. No supervisor need have seen its worker fail."""
    state = status.state
    request, last = find_cancel(store, state.run), state.attempts[-1] if state.attempts else None
    machine = next((each for each in state.live_machines if last and each.name == last.machine), None)
    if not (last and machine) or machine.is_ending or machine.has_expired(status.at):
        return None
    if request:
        until = (machine.expires_at or math.inf) if request.keep_machine else None
    else:
        until = last.heartbeat.stays_until if last.heartbeat else None
    if not until or until <= status.at:
        return None
    # A provider may have taken a rented one back. On the user's own computer its files stay without any process.
    return None if machine.offer.capabilities.billed and _probe(machine) is Presence.GONE else until


def _probe(machine: Machine) -> Presence:
    return Providers().of(machine.offer).probe(machine)


def _worker_alive(store: Store, status: Status) -> bool:
    """Work in progress is never garbage. No time of silence shows that a listed machine has none."""
    if (active := status.state.active) is None:
        return False
    machine = status.state.machine(active.machine)
    if _probe(machine) not in _PRESENT or (active.heartbeat and active.heartbeat.outcome):
        return False
    if active.heartbeat:  # If it is cut off or hangs, its own watchdog ends it.
        return True
    time.sleep(_BEATS_AWAITED * Providers().of(machine.offer).timeouts.heartbeat_s)
    return find_heartbeat(store, status.state.run, active.id) is not None


def _dead_attempts(state: RunState) -> set[str]:
    live = {machine.name for machine in state.live_machines}
    return {attempt.id for attempt in state.attempts if attempt.ended and attempt.machine not in live}


def collect(store: Store, garbage: Garbage) -> Garbage:
    """Returns what went, which leaves out whatever has come into use since it was found.

    Machines go first, since they cost most. Every step is tried, and then one error names all that failed.
    """
    problems: list[str] = []
    gone = replace(garbage, abandoned=[], unused={}, versions={})
    for status in garbage.abandoned:
        with _noting(problems.append, status.state.run):
            gone.abandoned += [status] if _stop(store, status) else []
    try:
        release_orphans(store, garbage.strays)
    except OrchError as error:
        problems.append(str(error))
    for leftover in garbage.leftovers:
        with _noting(problems.append, f"{leftover.path} stays"):
            remove(store, [leftover])
    with _noting(problems.append, "Unused uploads and data stay"):
        gone.unused = {prefix: garbage.unused[prefix] for prefix in remove_shared(store, set(garbage.unused))}
    for prefix, n_bytes in garbage.versions.items():
        with _noting(problems.append, f"The old versions of {prefix} stay on the bill"):
            old_versions.remove(store, prefix)
            gone.versions[prefix] = n_bytes
    if problems:
        raise OrchError("\n".join(problems))
    return gone


def _stop(store: Store, status: Status) -> bool:
    """Cancels an abandoned run, unless someone has taken it up since it was found."""
    run = status.state.run

    def is_unchanged() -> bool:
        state = load_state(store, run)
        return (state.run_uid, state.seq) == (status.state.run_uid, status.state.seq)

    with suppress(Supervised):
        try:
            with Lease(store, run):
                if not is_unchanged():
                    return False
            cancel(store, run, save=False, run_uid=status.state.run_uid)
        except StoreError as refusal:
            if not lease.holder(store, run, store.now()) and is_unchanged():
                release_recorded(store, status.state, refusal)
            raise
        return True
    return False
