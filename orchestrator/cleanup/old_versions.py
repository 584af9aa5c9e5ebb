"""Frees the old versions that a bucket with versioning keeps of the objects that orch has deleted or overwritten.

The bucket may hold other people's folders beside the runs. Their versions are never touched.
"""

import re
from collections.abc import Sequence

from orchestrator.recipe.values import NAME
from orchestrator.runs import lease
from orchestrator.runs.journal import is_run, load_state
from orchestrator.runs.records import layout
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import OldVersion, Store, StoreDenied, StoreError
from orchestrator.storage.probe import PROBES
from orchestrator.supervisor.orphans import Census
from orchestrator.system.threads import in_parallel

_SHARED_PREFIXES = (
    *(layout.SUMMARIES, layout.DATA, layout.UPLOADS, layout.MEASUREMENTS, layout.RECEIPTS, layout.SWEEPS),
    *(layout.IN_USE_MARKS, f"{layout.GC_LEASE}/", PROBES),
)
_RUN_KEY = re.compile(
    r"[^/]+/((run|run\.spare|cancel|prepared|wanted)\.json|machine-check"
    r"|(events|leases|attempts|checkpoints|dependants|evaluations|reference|parts|keys|wandb|tensorboard)/.+)",
    re.DOTALL,
)
_LEASE_KEY = re.compile(r"[^/]+/leases/[0-9]{6,}-[0-9a-f]+\.json")


def find(store: Store, census: Census, *, everywhere: bool) -> dict[str, int]:
    """Returns the bytes of old versions by prefix. A damaged run's are left out, since they may help to repair it.

    With `everywhere`, deleted runs and the store's shared folders are searched too.
    """
    if not (folders := store.folders_with_versions()):
        return {}
    intact_runs = {status.state.run for status in census.statuses if not status.damage} - census.incomplete_runs.keys()
    prefixes = [RunKeys(run).root for run in sorted(intact_runs)]
    if everywhere:
        others = [name for name in folders if NAME.fullmatch(name) and name not in intact_runs]
        prefixes += [RunKeys(name).root for name in others if _was_deleted(store, name)]
        prefixes += [layout.INDEX, *(prefix for prefix in _SHARED_PREFIXES if prefix.rstrip("/") in folders)]
    versions = in_parallel(lambda prefix: _removable(store, prefix), prefixes)
    return {prefix: sum(version.size for version in old) for prefix, old in zip(prefixes, versions, strict=True) if old}


def remove(store: Store, prefix: str) -> None:
    """Deletes the old versions under a prefix. Raises StoreDenied, with advice, if the bucket refuses."""
    try:
        # A launch waits for this lease before it writes to those folders.
        if prefix in (layout.DATA, layout.UPLOADS):
            with lease.held_for_deleting(store, layout.GC_LEASE):
                store.delete_versions(_removable(store, prefix))
        else:
            store.delete_versions(_removable(store, prefix))
    except StoreError as error:
        if type(error) not in (StoreDenied, StoreError):
            raise
        raise StoreDenied(
            f"{store.url} refuses to list or delete the old versions of {prefix}. Allow s3:ListBucketVersions and "
            "s3:DeleteObjectVersion, or wait for an object lock to end. Then run `orch gc`."
        ) from error


def _was_deleted(store: Store, folder: str) -> bool:
    """Returns whether the folder is that of a deleted run.

    Every run has had a lease, and no other tool writes those.
    """
    had_lease = any(_LEASE_KEY.fullmatch(version.key) for version in store.old_versions(RunKeys(folder).leases))
    return had_lease and not is_run(store, folder)


def _removable(store: Store, prefix: str) -> Sequence[OldVersion]:
    """Returns the old versions under a prefix that orch wrote and can safely delete."""
    old = store.old_versions(prefix)
    if prefix in _SHARED_PREFIXES or not old:
        return old
    if prefix == layout.INDEX:
        return [version for version in old if version.key == prefix]
    old, run = [version for version in old if _RUN_KEY.fullmatch(version.key)], prefix.rstrip("/")
    # Where versioning is suspended, a key's next write takes over the version id "null". Deleting that id while the run
    # goes on could delete the new object.
    reused = {
        version.key for version in old if version.id == "null" and not version.key.startswith(RunKeys(run).checkpoints)
    }
    if reused and is_run(store, run) and not load_state(store, run).finished:
        return [version for version in old if version.key not in reused]
    return old
