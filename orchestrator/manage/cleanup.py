"""`gc` and `delete`: what a store, and the providers, still hold of runs that no longer need it."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from orchestrator.data.remote import folders_made
from orchestrator.errors import InputError, OrchError
from orchestrator.lineage.dependants import check_unneeded
from orchestrator.manage.spending import keep_receipt
from orchestrator.providers.base import Provider
from orchestrator.providers.registry import Providers
from orchestrator.runs import checkpoints
from orchestrator.runs.books import lease, shared
from orchestrator.runs.books.journal import load_any_spec, load_state, may_lack_machines
from orchestrator.runs.books.lease import Lease, Supervised
from orchestrator.runs.books.status import Status, read_status
from orchestrator.runs.records import Machine, Presence, RunKeys, RunState, codec, find_heartbeat
from orchestrator.runs.store import Missing, Store
from orchestrator.supervisor.control import cancel, supervise
from orchestrator.supervisor.strays import Census, find_unbooked, release_unbooked, take_census
from orchestrator.sweep.results import unfinished_specs

_BEATS_AWAITED = 3


@dataclass
class Garbage:
    abandoned: list[Status] = field(default_factory=list)  # Runs with machines, and no supervisor or worker.
    strays: list[tuple[Provider, Machine]] = field(default_factory=list)  # Ours by name, and on no run's books.
    leftovers: list[checkpoints.Leftover] = field(default_factory=list)
    unused: dict[str, int] = field(default_factory=dict)  # Shared folders that no run refers to -> bytes.
    notes: list[str] = field(default_factory=list)

    @property
    def machines(self) -> list[Machine]:
        return [m for status in self.abandoned for m in status.state.live_machines] + [m for _, m in self.strays]

    @property
    def bytes_by_path(self) -> dict[str, int]:
        return {leftover.path: leftover.bytes for leftover in self.leftovers} | self.unused


def find_garbage(store: Store, only_run: str | None = None) -> Garbage:
    """Changes nothing."""
    garbage = Garbage()
    unbooked, census = (
        ([], Census([read_status(store, only_run)])) if only_run else find_unbooked(store, garbage.notes.append)
    )
    garbage.notes += [f"Left all that {run} may use alone: {why}" for run, why in census.unsure.items()]
    for status in census.statuses:
        state = status.state
        garbage.notes += [f"No uploads or data are removed while {state.run} has no spec."] if status.spec.lost else []
        if state.live_machines and not lease.holder(store, state.run, status.at):
            if state.lost_events:
                garbage.notes.append(f"{state.run} has damaged books and no supervisor: `orch cancel {state.run}`.")
            elif _worker_alive(store, status):
                run = state.run
                garbage.notes.append(
                    f"{run} seems to be training with no supervisor: `orch resume {run}` or `orch cancel {run}`."
                )
            else:
                garbage.abandoned.append(status)
        garbage.leftovers += checkpoints.leftovers(store, state.run, _dead_attempts(state))
    if not (only_run or census.unsure):
        garbage.strays, garbage.unused = unbooked, _unused_shared(store, census)
    return garbage


def collect(store: Store, garbage: Garbage) -> Garbage:
    """Returns what went, which leaves out whatever has come into use since it was found."""
    cancelled = []
    for status in garbage.abandoned:
        run = status.state.run
        with suppress(Supervised):  # It has been resumed since it was found.
            with Lease(store, run):
                state = load_state(store, run)
                if (state.life, state.seq) != (status.state.life, status.state.seq):
                    continue
            cancel(store, run, save=False)
            cancelled.append(status)
    release_unbooked(store, garbage.strays)
    checkpoints.remove(store, garbage.leftovers)
    removed = _remove_shared(store, set(garbage.unused))
    return replace(garbage, abandoned=cancelled, unused={prefix: garbage.unused[prefix] for prefix in removed})


def confirm_gone(store: Store, status: Status) -> Status:
    """A detached supervisor cannot confirm its own machine's end. Whoever looks next asks the provider."""
    machines = status.state.live_machines
    if status.state.finished and machines and not status.state.lost_events:
        with suppress(OrchError):
            if all(Providers().of(machine.offer).probe(machine) is Presence.GONE for machine in machines):
                supervise(store, status.state.run)
                return read_status(store, status.state.run)
    return status


def check_deletable(store: Store, run: str) -> int:
    """Returns the bytes that `delete_run` would remove."""
    status = confirm_gone(store, read_status(store, run))
    if status.supervised or status.state.live_machines or may_lack_machines(store, status.state):
        raise InputError(f"{run} may still be running. Stop it first with `orch cancel {run}`.")
    check_unneeded(store, run)
    return sum(entry.size for entry in store.list(RunKeys(run).root))


def delete_run(store: Store, run: str) -> None:
    keys, spec = RunKeys(run), load_any_spec(store, run)
    with Lease(store, run) as held:
        status = read_status(store, run)
        if status.state.live_machines:
            raise InputError(f"{run} has been resumed meanwhile. Stop it first with `orch cancel {run}`.")
        check_unneeded(store, run)
        keep_receipt(store, status)
        store.abort(store.unfinished(keys.root))
        for prefix in (f"{keys.root}{name}/" for name in store.folders(keys.root)):
            for batch in shared.deletions(store, prefix) if prefix != keys.leases else ():
                held.keep()
                store.delete(batch)
        store.delete([keys.summary, keys.cancel, keys.spare_spec])
        store.delete([keys.spec])  # Last, so that a delete which is cut short can be repeated.
    for batch in shared.deletions(store, keys.root):
        store.delete(batch)
    _remove_shared(store, spec.shared_folders)


def _remove_shared(store: Store, prefixes: set[str]) -> set[str]:
    return shared.remove(store, prefixes, lambda: _unused_shared(store, take_census(store))) if prefixes else set()


def _unused_shared(store: Store, census: Census) -> dict[str, int]:
    specs = [status.spec for status in census.statuses]
    with suppress(codec.DamagedRecord, codec.NewerFormat, Missing):  # What cannot be read may use anything.
        if not (census.unsure or any(spec.lost for spec in specs)):
            specs += unfinished_specs(store)
            used = (spec.shared_folders | folders_made(store, spec) for spec in specs)
            return shared.unused(store, set().union(*used))
    return {}


def _worker_alive(store: Store, status: Status) -> bool:
    """Work in progress is never garbage. No time of silence shows that a listed machine has none."""
    if (active := status.state.active) is None:
        return False
    machine = status.state.machine(active.machine)
    provider = Providers().of(machine.offer)
    presence = provider.probe(machine)
    if presence not in (Presence.WORKING, Presence.UNREACHABLE) or (active.beat and active.beat.outcome):
        return False
    if active.beat:  # If it is cut off or hangs, its own watchdog ends it.
        return True
    time.sleep(_BEATS_AWAITED * provider.pace.heartbeat_s)
    return find_heartbeat(store, status.state.run, active.id) is not None


def _dead_attempts(state: RunState) -> set[str]:
    live = {machine.name for machine in state.live_machines}
    return {attempt.id for attempt in state.attempts if attempt.ended and attempt.machine not in live}
