"""Work out which parts of which buckets a run's workers need."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.files.bucket_models import in_bucket
from orchestrator.recipe.values import named_run
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import renewals_prefix
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Missing, Store, StoreDenied
from orchestrator.storage.open import open_store
from orchestrator.storage.temporary_keys import opens


@dataclass(frozen=True)
class Grant:
    path: str  # BUCKET/KEY for one object, or BUCKET/FOLDER/ for all that is under it.
    write: bool = False
    protected: tuple[str, ...] = ()  # Paths under it that stay read-only, where the service can say so.

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        return self.path.partition("/")[2]

    @property
    def is_folder(self) -> bool:
        return self.path.endswith("/")


def folder_path(url: str) -> str:
    """Returns BUCKET/FOLDER/ for an s3:// address, however it is spelled."""
    return open_store(url).url.removeprefix("s3://") + "/"


def worker_scope(store: Store, spec: RunSpec, fingerprint: str | None = None) -> list[Grant]:
    """`fingerprint` names the prepared data that a preparation has asked to store."""
    root, keys = folder_path(store.url), RunKeys(spec.name)
    # Supervisors act on these records and mint from them, so a host that could rewrite them could widen its keys.
    protected = keys.spec, keys.backup_spec, keys.events, keys.leases, keys.dependants, renewals_prefix(spec.name)
    grants = [Grant(root + keys.root, True, tuple(root + key for key in protected))]
    grants += [Grant(root + folder, True) for folder in spec.job.writable_folders()]
    if fingerprint:
        data = f"{layout.DATA}{fingerprint}/"
        grants += [Grant(root + data, True), Grant(root + layout.WANTED + data.strip("_/"), True)]
        grants.append(Grant(root + RunKeys(layout.COLLECTOR).root))
    for path in sorted({*_inputs(store, spec, {spec.name}), *_raw_data(store, spec)}):
        if not any(opens(each.path, path) for each in grants):
            grants.append(Grant(path))
    return grants


def other_buckets(store: Store, scope: Sequence[Grant]) -> list[str]:
    """Returns the buckets in which the scope reaches outside the store."""
    return sorted({grant.bucket for grant in scope if not grant.path.startswith(folder_path(store.url))})


def _inputs(store: Store, spec: RunSpec, seen: set[str]) -> Iterator[str]:
    """Yields what the run starts from. Using an earlier run's checkpoint takes that run's inputs too."""
    root, recipe = folder_path(store.url), spec.recipe
    yield from (root + key for key in (RunKeys(spec.name).summary, *spec.shared_folders))
    earlier = [spec.job.source.run] if spec.job.source else []
    for location in filter(None, (recipe.model, recipe.start.weights, recipe.start.adapter)):
        if in_bucket(location):
            yield folder_path(location)
        elif named := named_run(location):
            earlier.append(named[0])
    for run in set(earlier) - seen:
        seen.add(run)
        yield root + RunKeys(run).root
        if theirs := find_spec(store, run):
            yield from _inputs(store, theirs, seen)


def _raw_data(store: Store, spec: RunSpec) -> Iterator[str]:
    """Yields the files and folders in buckets that a preparation reads."""
    if not (spec.job.result is ResultKind.PREPARED_DATA and "workdir" in spec.uploads):
        return
    from orchestrator.data.remote import ORDER_FILE, PreparationOrder  # The data package is slow to import.

    data = codec.read(store, spec.uploads["workdir"] + ORDER_FILE, PreparationOrder).data
    in_mix = (path for source in data.mix for path in (source.path, source.eval_path))
    for location in (data.path, data.eval_path, *in_mix):
        if location and in_bucket(location):
            yield location[len("s3://") :] if _is_object(location) else folder_path(location)


def _is_object(location: str) -> bool:
    bucket, _, key = location[len("s3://") :].partition("/")
    if key and not key.endswith("/"):
        with suppress(Missing, StoreDenied), open_store(f"s3://{bucket}").open_range(key, 0, 1):
            return True
    return False
