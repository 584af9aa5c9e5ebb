"""`orch gc`: finds and removes the machines and the stored data that no run needs any more."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from orchestrator.checkpoints.cleanup import (
    UncommittedData,
    remove_uncommitted_data,
    uncommitted_checkpoints,
    unfinished_uploads,
)
from orchestrator.cleanup import old_versions
from orchestrator.cleanup.delete import remove_shared, unused_shared
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import utc_time
from orchestrator.providers.base import Provider
from orchestrator.providers.registry import Providers
from orchestrator.runs import lease, requeue
from orchestrator.runs.journal import load_state
from orchestrator.runs.lease import AlreadySupervised, Lease
from orchestrator.runs.records.layout import SweepKeys
from orchestrator.runs.records.machines import Machine, Presence
from orchestrator.runs.records.messages import find_cancel, find_heartbeat
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.store_identity import address_prefix, own_prefixes
from orchestrator.storage.base import Store, StoreError
from orchestrator.supervisor.control import cancel
from orchestrator.supervisor.orphans import Census, find_orphans, release_orphans, release_recorded, unclaimed_advice

_HEARTBEATS_AWAITED = 3
_TAKEOVER_S = 900.0  # A detached supervisor takes the run's lease within this time of its machine's start.
_PRESENT = (Presence.WORKING, Presence.UNREACHABLE, Presence.QUEUED)


@dataclass
class Garbage:
    """What `orch gc` has found to remove."""

    # These runs have machines, but neither a supervisor nor a worker.
    abandoned: list[Status] = field(default_factory=list)
    # These machines are named like this store's, but no run's journal records them.
    orphans: list[tuple[Provider, Machine]] = field(default_factory=list)
    # These machines may be another store's, so they are not removed.
    unclaimed: list[Machine] = field(default_factory=list)
    uncommitted: list[UncommittedData] = field(default_factory=list)
    # This maps each shared folder that no run uses to its bytes.
    unused: dict[str, int] = field(default_factory=dict)
    # This maps each prefix that has old object versions to their bytes.
    versions: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def machines(self) -> list[Machine]:
        return [machine for status in self.abandoned for machine in status.state.live_machines] + [
            machine for _, machine in self.orphans
        ]

    @property
    def bytes_by_path(self) -> dict[str, int]:
        versions = {f"{prefix}*?versions": n_bytes for prefix, n_bytes in self.versions.items()}
        return {leftover.path: leftover.bytes for leftover in self.uncommitted} | self.unused | versions


@contextmanager
def _note_failure(note: Callable[[str], None], consequence: str) -> Iterator[None]:
    """Turns an OrchError into a note, so that one refusal by the store or a provider does not stop the clean-up."""
    try:
        yield
    except OrchError as error:
        note(f"{consequence}: {error}")


def find_garbage(store: Store, only_run: str | None = None, claimed: Collection[str] = ()) -> Garbage:
    """Searches the store and the providers, and changes nothing.

    `claimed` names the unclaimed machines that the user knows to be this store's.
    """
    garbage = Garbage()
    note = garbage.notes.append
    unrecorded, census = ([], Census([read_status(store, only_run)])) if only_run else find_orphans(store, note)
    garbage.notes += [f"Left all that {run} may use alone: {reason}" for run, reason in census.incomplete_runs.items()]
    for status in census.statuses:
        _search_run(store, status, garbage)
    if unknown := set(claimed) - {machine.name for _, machine in (*unrecorded, *census.unclaimed)}:
        raise InputError(f"{min(unknown)} is not among the unclaimed machines that `orch gc --dry-run` names.")
    garbage.orphans = [pair for pair in (*unrecorded, *census.unclaimed) if pair[1].name in claimed]
    garbage.unclaimed = [machine for _, machine in census.unclaimed if machine.name not in claimed]
    garbage.notes += [unclaimed_advice(store, machine) for machine in garbage.unclaimed]
    others = [pair for pair in unrecorded if pair[1].name not in claimed]
    if census.incomplete_runs:
        garbage.notes += [f"{machine.name} is in no readable journal, and may be billing." for _, machine in others]
    elif not only_run:
        garbage.orphans += others
        with _note_failure(note, "Unused uploads and data were not searched for"):
            garbage.unused = unused_shared(store, census)
    with _note_failure(note, "Old versions were not searched for"):
        garbage.versions = old_versions.find(store, census, everywhere=not only_run)
    return garbage


def _search_run(store: Store, status: Status, garbage: Garbage) -> None:
    """Adds a run's abandoned machines and uncommitted data to `garbage`."""
    state, note = status.state, garbage.notes.append
    if status.spec.lost:
        note(f"No uploads or data are removed while {state.run} has no spec.")
    with _note_failure(note, f"The machines of {state.run} may still be billing, and could not be checked"):
        if state.live_machines and not _is_supervised(store, status):
            if reason := _why_machines_stay(store, status):
                note(reason)
            else:
                garbage.abandoned.append(status)
    dead = _dead_attempts(state)
    with _note_failure(note, f"The checkpoints of {state.run} were not searched"):
        garbage.uncommitted += uncommitted_checkpoints(store, state.run, dead)
    try:
        garbage.uncommitted += unfinished_uploads(store, state.run, dead)
    except StoreError:
        warning = f"{store.url} does not list unfinished uploads, so any stay. Allow s3:ListBucketMultipartUploads."
        if warning not in garbage.notes:
            note(warning)


def _is_supervised(store: Store, status: Status) -> bool:
    """Returns whether a supervisor holds the run's lease or its sweep's.

    A running sweep keeps a finished trial's machine for its next trial.
    """
    leases = [status.state.run, *([SweepKeys(status.spec.group).lease] if status.spec.group else [])]
    return any(lease.holder(store, name, status.at) for name in leases)


def _why_machines_stay(store: Store, status: Status) -> str | None:
    """Returns why the machines of an unsupervised run must not be removed, or None if they can be."""
    state, run = status.state, status.state.run
    if state.lost_events:
        return f"{run} has a damaged journal and no supervisor: `orch cancel {run}`."
    if kept_until := _kept_until(store, status):
        until = f" until {utc_time(kept_until)}" if math.isfinite(kept_until) else ""
        return f"{run} was asked to keep its machine{until}. `orch cancel {run}` releases it."
    if _is_worker_alive(store, status):
        doing = "waiting" if status.shown_state == "queued" else "training"
        return f"{run} seems to be {doing} with no supervisor: `orch resume {run}` or `orch cancel {run}`."
    store_prefixes = (*own_prefixes(store), address_prefix(store))
    for machine in state.live_machines:
        if state.verdict or machine.is_ending:
            continue
        if machine.role == "supervisor" and status.at - state.updated_at < _TAKEOVER_S and _probe(machine) in _PRESENT:
            return f"The supervisor of {run} is starting on {machine.name}. `orch cancel {run}` stops it."
        if not machine.name.startswith(store_prefixes) and _probe(machine) is not Presence.GONE:
            return (
                f"{run} got {machine.name} before this store was copied or moved here, so the original may be using "
                f"it. If not, `orch cancel {run}` releases it."
            )
    return None


def _kept_until(store: Store, status: Status) -> float | None:
    """Returns the time until which the user asked to keep the run's machine, or None.

    This holds even if no supervisor has seen the worker fail.
    """
    state = status.state
    cancel_request, last_attempt = find_cancel(store, state.run), state.attempts[-1] if state.attempts else None
    machine = next((live for live in state.live_machines if last_attempt and live.name == last_attempt.machine), None)
    if not (last_attempt and machine) or machine.is_ending or machine.has_expired(status.at):
        return None
    if cancel_request:
        until = (machine.expires_at or math.inf) if cancel_request.keep_machine else None
    else:
        until = last_attempt.heartbeat.stays_until if last_attempt.heartbeat else None
    if not until or until <= status.at:
        return None
    # A provider may have taken a rented machine back. On the user's own computer, the files stay without any process.
    return None if machine.offer.capabilities.billed and _probe(machine) is Presence.GONE else until


def _probe(machine: Machine) -> Presence:
    return Providers().of(machine.offer).probe(machine)


def _is_worker_alive(store: Store, status: Status) -> bool:
    """Returns whether the run's worker may still be working.

    No length of silence proves that a worker is dead while its provider still lists the machine.
    """
    if (active := status.state.active) is None:
        return False
    machine = status.state.machine(active.machine)
    if _probe(machine) not in _PRESENT:
        return False
    if machine.offer.capabilities.queued:  # Its job is waiting, working, or between two allocations.
        return requeue.goes_on(active.heartbeat)
    if active.heartbeat and active.heartbeat.outcome:
        return False
    if active.heartbeat:  # If the worker is cut off or hangs, the machine's own watchdog ends it.
        return True
    time.sleep(_HEARTBEATS_AWAITED * Providers().of(machine.offer).timeouts.heartbeat_s)
    return find_heartbeat(store, status.state.run, active.id) is not None


def _dead_attempts(state: RunState) -> set[str]:
    """Returns the attempts that have ended and have no machine left, and so can write nothing more."""
    live = {machine.name for machine in state.live_machines}
    return {attempt.id for attempt in state.attempts if attempt.ended and attempt.machine not in live}


def remove_garbage(store: Store, garbage: Garbage) -> Garbage:
    """Removes the garbage and returns what was removed, which leaves out anything that has come into use since.

    Machines go first, since they cost most. Every step is tried, and then one error names all that failed.
    """
    problems: list[str] = []
    removed = replace(garbage, abandoned=[], unused={}, versions={})
    for status in garbage.abandoned:
        with _note_failure(problems.append, status.state.run):
            removed.abandoned += [status] if _cancel_abandoned(store, status) else []
    try:
        release_orphans(store, garbage.orphans)
    except OrchError as error:
        problems.append(str(error))
    for leftover in garbage.uncommitted:
        with _note_failure(problems.append, f"{leftover.path} stays"):
            remove_uncommitted_data(store, [leftover])
    with _note_failure(problems.append, "Unused uploads and data stay"):
        removed.unused = {prefix: garbage.unused[prefix] for prefix in remove_shared(store, set(garbage.unused))}
    for prefix, n_bytes in garbage.versions.items():
        with _note_failure(problems.append, f"The old versions of {prefix} stay on the bill"):
            old_versions.remove(store, prefix)
            removed.versions[prefix] = n_bytes
    if problems:
        raise OrchError("\n".join(problems))
    return removed


def _cancel_abandoned(store: Store, status: Status) -> bool:
    """Cancels an abandoned run and returns True, unless someone has resumed or changed it since it was found."""
    run = status.state.run

    def is_unchanged() -> bool:
        state = load_state(store, run)
        return (state.run_uid, state.seq) == (status.state.run_uid, status.state.seq)

    with suppress(AlreadySupervised):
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
