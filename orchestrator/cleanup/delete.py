"""`orch delete`: removes a stopped run or sweep from its store, with the uploads and data that only it used."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from orchestrator.cleanup import old_versions
from orchestrator.data.remote import prepared_data_prefixes
from orchestrator.experiments.sweep.results import unfinished_specs
from orchestrator.experiments.sweep.runner import hold_sweep_lease
from orchestrator.lineage.dependants import check_unneeded
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import list_some
from orchestrator.providers.registry import Providers
from orchestrator.runs import lease, shared_folders
from orchestrator.runs.billing.spending import store_receipt
from orchestrator.runs.journal import load_any_spec, may_have_unrecorded_machines
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import check_run_uid
from orchestrator.runs.records.layout import RunKeys, SweepKeys
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Missing, Store, StoreDenied, StoreError, StoreFull, StoreUnavailable
from orchestrator.storage.probe import PROBES
from orchestrator.supervisor.control import supervise
from orchestrator.supervisor.orphans import Census, release_orphans, take_census

_CANCEL_BYTES = 1 << 16  # A cancel writes no more than this many bytes.


def confirm_gone(store: Store, status: Status) -> Status:
    """Asks the providers about a finished run's machines, records it if all are gone, and returns the run's status.

    A detached supervisor cannot confirm the end of its own machine, so the next command that looks at the run does.
    """
    machines = status.state.live_machines
    if status.state.finished and machines and not status.state.lost_events:
        with suppress(OrchError):
            if all(Providers().of(machine.offer).probe(machine) is Presence.GONE for machine in machines):
                supervise(store, status.state.run)
                return read_status(store, status.state.run)
    return status


def check_deletable(store: Store, run: str) -> int:
    """Returns the bytes that `delete_run` would remove. Raises InputError if the run is running or is needed."""
    status, root = confirm_gone(store, read_status(store, run)), RunKeys(run).root
    has_machines = status.state.live_machines and not _stopped_with_full_store(store, status)
    if status.supervised or has_machines or may_have_unrecorded_machines(store, status.state):
        raise InputError(f"{run} may still be running. Stop it first with `orch cancel {run}`.")
    check_unneeded(store, run)
    n_bytes = sum(entry.size for entry in store.list(root))
    with suppress(StoreDenied):
        n_bytes += sum(version.size for version in store.old_versions(root))
    return n_bytes


def _stopped_with_full_store(store: Store, status: Status) -> bool:
    """Returns whether the run's machines have stopped working while the store is full.

    No cancel can record the end of such a run until something is deleted.
    """
    working = (Presence.WORKING, Presence.UNREACHABLE)
    if status.supervised or not _is_full(store):
        return False
    return all(Providers().of(machine.offer).probe(machine) not in working for machine in status.state.live_machines)


def _is_full(store: Store) -> bool:
    key = PROBES + secrets.token_hex(8)
    try:
        store.put(key, bytes(_CANCEL_BYTES))
    except StoreError as error:
        return isinstance(error, StoreFull)
    store.delete([key])
    return False


def delete_run(
    store: Store, run: str, run_uid: str | None = None, warn: Callable[[str], None] = lambda _: None
) -> None:
    """Deletes the run's files, and the shared folders that no other run uses.

    `run_uid` identifies the run that the caller means. Another run that has taken its name since is left alone.
    """
    keys, spec = RunKeys(run), load_any_spec(store, run)
    with lease.held_for_deleting(store, run) as renew_lease:
        check_run_uid(store, run, run_uid)
        status = read_status(store, run)
        check_unneeded(store, run)
        if machines := status.state.live_machines:
            if not _stopped_with_full_store(store, replace(status, supervised=False)):
                raise InputError(f"{run} has been resumed meanwhile. Stop it first with `orch cancel {run}`.")
            release_orphans(store, [(Providers().of(machine.offer), machine) for machine in machines])
        _delete_folders(store, status, renew_lease, warn)
        store.delete([keys.summary, keys.cancel, keys.backup_spec])
        store.delete([keys.spec])  # The spec goes last, so that an interrupted delete can be repeated.
    _delete_rest(store, keys)
    remove_shared(store, spec.shared_folders)
    try:
        old_versions.remove(store, keys.root)
    except StoreDenied as error:
        raise OrchError(f"{run} is deleted, but its bytes are still billed. {error}") from error


def _delete_folders(store: Store, status: Status, renew_lease: Callable[[], None], warn: Callable[[str], None]) -> None:
    """Deletes the run's folders, except its leases, and stores the receipt by which `orch cost` still counts the run.

    In a full store the receipt is written as soon as there is room. The events, from which it is made, are deleted
    last.
    """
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
    for prefix in sorted(prefixes, key=lambda folder: folder == keys.events):
        has_receipt = has_receipt or _try_receipt(store, status)
        for batch in shared_folders.deletion_batches(store, prefix) if prefix != keys.leases else ():
            renew_lease()
            store.delete(batch)
    if not (has_receipt or _try_receipt(store, status)):
        warn(f"The store is still full, so `orch cost` will not count what {run} cost.")


def _try_receipt(store: Store, status: Status) -> bool:
    """Stores the run's receipt, and returns False if the store is too full for it."""
    with suppress(StoreFull):
        store_receipt(store, status)
        return True
    return False


def _delete_rest(store: Store, keys: RunKeys) -> None:
    """Deletes the lease and any loose files, unless a new run has just taken the name."""
    batches = shared_folders.deletion_batches(store, keys.root)
    if not (any(keys.spec in batch for batch in batches) or lease.holder(store, keys.run, store.now())):
        for batch in batches:
            store.delete(batch)


def check_sweep_deletable(store: Store, sweep: str) -> int:
    """Returns the bytes that `delete_sweep` would remove. Raises InputError if a trial may still be running."""
    keys = SweepKeys(sweep)
    lease_files = RunKeys(keys.lease).leases  # A sweep's folder holds these as a run's does.
    records = [entry for entry in store.list(f"{keys.lease}/") if not entry.key.startswith(lease_files)]
    if not records:
        raise InputError(f"There is no sweep named {sweep} in {store.url}.")
    trials = (status.state for status in take_census(store).statuses if status.spec.group == sweep)
    if running := sorted(state.run for state in trials if state.live_machines or not state.finished):
        raise InputError(f"{list_some(running)} may still be running. Stop the sweep first with `orch sweep --cancel`.")
    return sum(entry.size for entry in records)


def delete_sweep(store: Store, sweep: str) -> None:
    """Deletes a sweep's records, which gives up its unstarted trials. Trials that have started remain as runs."""
    keys = SweepKeys(sweep)
    with hold_sweep_lease(store, sweep):
        check_sweep_deletable(store, sweep)
        planned = [entry.key for entry in store.list(keys.planned_folder)]
        specs = filter(None, (codec.read_if_intact(store, key, RunSpec) for key in planned))
        folders = {folder for spec in specs for folder in spec.shared_folders}
        # The record goes first, so that a sweep which has lost some trials is never continued.
        store.delete([keys.record])
        store.delete(planned)
        store.delete([keys.cancel, *(entry.key for entry in store.list(keys.charges))])
    remove_shared(store, folders)


def remove_shared(store: Store, prefixes: set[str]) -> set[str]:
    """Removes the shared folders among `prefixes` that no run uses, and returns their prefixes."""
    return (
        shared_folders.remove_unused(store, prefixes, lambda: unused_shared(store, take_census(store)))
        if prefixes
        else set()
    )


def unused_shared(store: Store, census: Census) -> dict[str, int]:
    """Returns the bytes of each shared folder that no run uses, or nothing if some run's needs cannot be read."""
    specs = [status.spec for status in census.statuses]
    with suppress(codec.DamagedRecord, codec.NewerFormat, Missing):  # A run that cannot be read may use any folder.
        if not (census.incomplete_runs or any(spec.lost for spec in specs)):
            specs += unfinished_specs(store)
            used = (spec.shared_folders | prepared_data_prefixes(store, spec) for spec in specs)
            return shared_folders.unused_folders(store, set().union(*used))
    return {}
