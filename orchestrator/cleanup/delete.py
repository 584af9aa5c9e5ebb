"""`orch delete`: remove a stopped run or sweep from its store, with the uploads and data that only it used."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from orchestrator.cleanup import old_versions
from orchestrator.data.remote import folders_made
from orchestrator.experiments.sweep.records import SweepKeys
from orchestrator.experiments.sweep.results import unfinished_specs
from orchestrator.experiments.sweep.runner import hold
from orchestrator.lineage.dependants import check_unneeded
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import some
from orchestrator.providers.registry import Providers
from orchestrator.runs import lease, shared_folders
from orchestrator.runs.billing.spending import keep_receipt
from orchestrator.runs.journal import load_any_spec, may_lack_machines
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import check_run_uid
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Missing, Store, StoreDenied, StoreError, StoreFull, StoreUnavailable
from orchestrator.storage.probe import PROBES
from orchestrator.supervisor.control import supervise
from orchestrator.supervisor.orphans import Census, release_orphans, take_census

_ROOM_FOR_BOOKS = 1 << 16  # A cancel writes no more than this many bytes.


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
    status, root = confirm_gone(store, read_status(store, run)), RunKeys(run).root
    has_machines = status.state.live_machines and not _died_of_a_full_store(store, status)
    if status.supervised or has_machines or may_lack_machines(store, status.state):
        raise InputError(f"{run} may still be running. Stop it first with `orch cancel {run}`.")
    check_unneeded(store, run)
    n_bytes = sum(entry.size for entry in store.list(root))
    with suppress(StoreDenied):
        n_bytes += sum(version.size for version in store.old_versions(root))
    return n_bytes


def _died_of_a_full_store(store: Store, status: Status) -> bool:
    """No cancel can record that such a run has ended until something is deleted."""
    working = (Presence.WORKING, Presence.UNREACHABLE)
    if status.supervised or not _is_full(store):
        return False
    return all(Providers().of(each.offer).probe(each) not in working for each in status.state.live_machines)


def _is_full(store: Store) -> bool:
    key = PROBES + secrets.token_hex(8)
    try:
        store.put(key, bytes(_ROOM_FOR_BOOKS))
    except StoreError as error:
        return isinstance(error, StoreFull)
    store.delete([key])
    return False


def delete_run(
    store: Store, run: str, run_uid: str | None = None, warn: Callable[[str], None] = lambda _: None
) -> None:
    """`life` is that of the run which the caller means. Another run that has taken its name since is left alone."""
    keys, spec = RunKeys(run), load_any_spec(store, run)
    with lease.held_for_deleting(store, run) as keep:
        check_run_uid(store, run, run_uid)
        status = read_status(store, run)
        check_unneeded(store, run)
        if machines := status.state.live_machines:
            if not _died_of_a_full_store(store, replace(status, supervised=False)):
                raise InputError(f"{run} has been resumed meanwhile. Stop it first with `orch cancel {run}`.")
            release_orphans(store, [(Providers().of(machine.offer), machine) for machine in machines])
        _delete_folders(store, status, keep, warn)
        store.delete([keys.summary, keys.cancel, keys.backup_spec])
        store.delete([keys.spec])  # Last, so that a delete which is cut short can be repeated.
    _delete_rest(store, keys)
    remove_shared(store, spec.shared_folders)
    try:
        old_versions.remove(store, keys.root)
    except StoreDenied as error:
        raise OrchError(f"{run} is deleted, but its bytes are still billed. {error}") from error


def _delete_folders(store: Store, status: Status, keep: Callable[[], None], warn: Callable[[str], None]) -> None:
    """Keeps the run's receipt as soon as there is room for it, and the events that it is made from until then."""
    run, keys = status.state.run, RunKeys(status.state.run)
    has_receipt = _try_receipt(store, status)
    try:
        store.abort(store.unfinished(keys.root))
    except StoreUnavailable:
        raise
    except StoreError as error:
        rights = "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload"
        warn(f"Any unfinished uploads of {run} stay on the bill. Allow {rights}. {error}")
    prefixes = [f"{keys.root}{name}/" for name in store.folders(keys.root)]
    for prefix in sorted(prefixes, key=lambda each: each == keys.events):
        has_receipt = has_receipt or _try_receipt(store, status)
        for batch in shared_folders.deletions(store, prefix) if prefix != keys.leases else ():
            keep()
            store.delete(batch)
    if not (has_receipt or _try_receipt(store, status)):
        warn(f"The store is still full, so `orch cost` will not count what {run} cost.")


def _try_receipt(store: Store, status: Status) -> bool:
    with suppress(StoreFull):
        keep_receipt(store, status)
        return True
    return False


def _delete_rest(store: Store, keys: RunKeys) -> None:
    """Deletes the lease and any loose files, unless a new run has taken the name in this moment."""
    batches = shared_folders.deletions(store, keys.root)
    if not (any(keys.spec in batch for batch in batches) or lease.holder(store, keys.run, store.now())):
        for batch in batches:
            store.delete(batch)


def check_sweep_deletable(store: Store, sweep: str) -> int:
    """Returns the bytes of the records that `delete_sweep` would remove."""
    keys = SweepKeys(sweep)
    records = [entry for entry in store.list(f"{keys.lease}/") if not entry.key.startswith(RunKeys(keys.lease).leases)]
    if not records:
        raise InputError(f"There is no sweep named {sweep} in {store.url}.")
    trials = (status.state for status in take_census(store).statuses if status.spec.group == sweep)
    if running := sorted(state.run for state in trials if state.live_machines or not state.finished):
        raise InputError(f"{some(running)} may still be running. Stop the sweep first with `orch sweep --cancel`.")
    return sum(entry.size for entry in records)


def delete_sweep(store: Store, sweep: str) -> None:
    """Gives up the trials that have not started. Those that have stay, as runs."""
    keys = SweepKeys(sweep)
    with hold(store, sweep):
        check_sweep_deletable(store, sweep)
        planned = [entry.key for entry in store.list(keys.planned_folder)]
        specs = filter(None, (codec.read_if_whole(store, key, RunSpec) for key in planned))
        folders = {folder for spec in specs for folder in spec.shared_folders}
        store.delete([keys.record])  # First, so that a sweep which has lost some trials is never continued.
        store.delete(planned)
        store.delete([keys.cancel, *(entry.key for entry in store.list(keys.charges))])
    remove_shared(store, folders)


def remove_shared(store: Store, prefixes: set[str]) -> set[str]:
    """Removes those of the shared folders that no run uses, and returns them."""
    return (
        shared_folders.remove(store, prefixes, lambda: unused_shared(store, take_census(store))) if prefixes else set()
    )


def unused_shared(store: Store, census: Census) -> dict[str, int]:
    specs = [status.spec for status in census.statuses]
    with suppress(codec.DamagedRecord, codec.NewerFormat, Missing):  # What cannot be read may use anything.
        if not (census.unsure or any(spec.lost for spec in specs)):
            specs += unfinished_specs(store)
            used = (spec.shared_folders | folders_made(store, spec) for spec in specs)
            return shared_folders.unused(store, set().union(*used))
    return {}
