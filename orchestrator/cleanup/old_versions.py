"""Free what a bucket with versioning still keeps of the objects that orch has deleted or overwritten.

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

_SHARED = (
    *(layout.SUMMARIES, layout.DATA, layout.UPLOADS, layout.MEASUREMENTS, layout.RECEIPTS, layout.SWEEPS),
    *(layout.WANTED, f"{layout.COLLECTOR}/", PROBES),
)
_OF_A_RUN = re.compile(
    r"[^/]+/((run|run\.spare|cancel|prepared|wanted)\.json|machine-check"
    r"|(events|leases|attempts|checkpoints|dependants|evaluations|reference|parts|keys|wandb|tensorboard)/.+)",
    re.DOTALL,
)
_CLAIM = re.compile(r"[^/]+/leases/[0-9]{6,}-[0-9a-f]+\.json")


def find(store: Store, census: Census, *, everywhere: bool) -> dict[str, int]:
    """Returns the bytes of old versions by prefix. A damaged run keeps its own, since they may mend it."""
    if not (folders := store.folders_with_versions()):
        return {}
    whole = {status.state.run for status in census.statuses if not status.damage} - census.unsure.keys()
    prefixes = [RunKeys(run).root for run in sorted(whole)]
    if everywhere:
        others = [name for name in folders if NAME.fullmatch(name) and name not in whole]
        prefixes += [RunKeys(name).root for name in others if _was_deleted(store, name)]
        prefixes += [layout.INDEX, *(prefix for prefix in _SHARED if prefix.rstrip("/") in folders)]
    found = in_parallel(lambda prefix: _removable(store, prefix), prefixes)
    return {prefix: sum(each.size for each in old) for prefix, old in zip(prefixes, found, strict=True) if old}


def remove(store: Store, prefix: str) -> None:
    try:
        if prefix in (layout.DATA, layout.UPLOADS):  # A launch waits for this lease before it writes there.
            with lease.held_for_deleting(store, layout.COLLECTOR):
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
    """Every run has had a lease, whose name no other tool writes."""
    had_lease = any(_CLAIM.fullmatch(each.key) for each in store.old_versions(RunKeys(folder).leases))
    return had_lease and not is_run(store, folder)


def _removable(store: Store, prefix: str) -> Sequence[OldVersion]:
    old = store.old_versions(prefix)
    if prefix in _SHARED or not old:
        return old
    if prefix == layout.INDEX:
        return [each for each in old if each.key == prefix]
    old, run = [each for each in old if _OF_A_RUN.fullmatch(each.key)], prefix.rstrip("/")
    # Where versioning is suspended, a key's next write takes over the id "null", and must not be deleted by it.
    reused = {each.key for each in old if each.id == "null" and not each.key.startswith(RunKeys(run).checkpoints)}
    if reused and is_run(store, run) and not load_state(store, run).finished:
        return [each for each in old if each.key not in reused]
    return old
