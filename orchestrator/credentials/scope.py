"""Works out a run's scope: the parts of buckets that its workers need to read or write."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.files.bucket import in_bucket
from orchestrator.recipe.values import parse_run_location
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import renewals_prefix
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Missing, Store, StoreDenied
from orchestrator.storage.open import open_store
from orchestrator.storage.temporary_keys import covers


@dataclass(frozen=True)
class Grant:
    """Gives access to one object or folder in a bucket."""

    path: str  # This is BUCKET/KEY for one object, or BUCKET/FOLDER/ for everything in a folder.
    write: bool = False
    protected: tuple[str, ...] = ()  # These paths under `path` stay read-only, if the service can enforce that.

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
    """Returns the grants that a run's workers need.

    `fingerprint` is given once a job that prepares data has asked to store its result, and names that prepared data.
    """
    root, keys = folder_path(store.url), RunKeys(spec.name)
    # Supervisors act on these records and mint keys from them, so a worker that could rewrite them could widen its own
    # access.
    protected = keys.spec, keys.backup_spec, keys.events, keys.leases, keys.dependants, renewals_prefix(spec.name)
    grants = [Grant(root + keys.root, True, tuple(root + key for key in protected))]
    grants += [Grant(root + folder, True) for folder in spec.job.writable_folders()]
    if fingerprint:
        data = f"{layout.DATA}{fingerprint}/"
        grants += [Grant(root + data, True), Grant(root + layout.IN_USE_MARKS + data.strip("_/"), True)]
        grants.append(Grant(root + RunKeys(layout.GC_LEASE).root))
    for path in sorted({*_input_paths(store, spec, {spec.name}), *_raw_data_paths(store, spec)}):
        if not any(covers(grant.path, path) for grant in grants):
            grants.append(Grant(path))
    return grants


def other_buckets(store: Store, scope: Sequence[Grant]) -> list[str]:
    """Returns the buckets in which the scope reaches outside the store."""
    return sorted({grant.bucket for grant in scope if not grant.path.startswith(folder_path(store.url))})


def _input_paths(store: Store, spec: RunSpec, seen_runs: set[str]) -> Iterator[str]:
    """Yields the paths that the run starts from. A run that uses an earlier run's checkpoint needs its inputs too."""
    root, recipe = folder_path(store.url), spec.recipe
    yield from (root + key for key in (RunKeys(spec.name).summary, *spec.shared_folders))
    if spec.teacher and len(seen_runs) == 1:  # An earlier run's teacher is no part of its result.
        yield from _input_paths(store, spec.teacher, seen_runs)
    earlier_runs = [spec.job.source.run] if spec.job.source else []
    for location in filter(None, (recipe.model, recipe.start.weights, recipe.start.adapter)):
        if in_bucket(location):
            yield folder_path(location)
        elif run_reference := parse_run_location(location):
            earlier_runs.append(run_reference[0])
    for run in set(earlier_runs) - seen_runs:
        seen_runs.add(run)
        yield root + RunKeys(run).root
        if earlier_spec := find_spec(store, run):
            yield from _input_paths(store, earlier_spec, seen_runs)


def _raw_data_paths(store: Store, spec: RunSpec) -> Iterator[str]:
    """Yields the files and folders in buckets that a job which prepares data reads."""
    if not (spec.job.result is ResultKind.PREPARED_DATA and "workdir" in spec.uploads):
        return
    from orchestrator.data.remote import REQUEST_FILE, PreparationRequest  # The data package is slow to import.

    data = codec.read(store, spec.uploads["workdir"] + REQUEST_FILE, PreparationRequest).data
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
