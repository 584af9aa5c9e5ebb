"""Caches a hub model's weights in a nearby bucket, so that a replacement machine need not download from the hub."""

import hashlib
from contextlib import suppress

import xxhash

from orchestrator.checkpoints.integrity import stream_file
from orchestrator.checkpoints.manifest import File
from orchestrator.files import hub
from orchestrator.messages.errors import OrchError
from orchestrator.models.download import cache_folder, download_lock, download_model
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, attempt_ids
from orchestrator.runs.records.offers import Candidate
from orchestrator.storage.base import Store
from orchestrator.system.cache import replacing
from orchestrator.system.threads import in_parallel

_INDEX = "orch-index.json"
_STREAMS = 16


class WeightsIndex(codec.Record):
    """Lists the cached files of one model. It is written after the files, so it shows that they are complete."""

    model: str
    commit: str
    files: tuple[File, ...]


def is_store_in_region(store_kind: str, candidate: Candidate) -> bool:
    """Returns whether the store is S3 in the machine's own region.

    Only there is S3 free to read, and there it is several times as fast as the hub.
    """
    return store_kind == "s3" and candidate.offer.capabilities.remote and not candidate.download_usd_per_gb


def download_weights(store: Store, run: str, model: str, revision: str | None) -> bool:
    """Fills this machine's hub cache from the store. Returns False if the run has no complete copy of these weights."""
    for prefix in _prefixes(store, run):
        with suppress(OrchError, OSError):
            index = codec.read(store, prefix + _INDEX, WeightsIndex)
            if (index.model, index.commit) == (model, revision):
                with download_lock(model):
                    _fill_cache(store, prefix, index)
                return True
    return False


def upload_weights(store: Store, keys: AttemptKeys, model: str, revision: str | None) -> None:
    """Uploads the weights to the store, in place of whatever earlier attempts left unfinished or damaged."""
    download_model(model, revision)
    listing = hub.list_repository(model, revision)
    paths = {name: path for name in listing.files if (path := hub.cached_path(listing, name))}
    delete_weights(store, keys.run)

    def put(name: str) -> File:
        store.put_file(_prefix(keys) + name, paths[name])
        with paths[name].open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return File(name=name, size=paths[name].stat().st_size, xxh3=digest.hexdigest())

    files = tuple(in_parallel(put, paths, threads=2))
    codec.write(store, _prefix(keys) + _INDEX, WeightsIndex(model=model, commit=listing.commit, files=files))


def delete_weights(store: Store, run: str) -> None:
    in_parallel(lambda prefix: store.delete([entry.key for entry in store.list(prefix)]), _prefixes(store, run))


def _fill_cache(store: Store, prefix: str, index: WeightsIndex) -> None:
    """Downloads the files in the layout of the hub's client, so that a waiting trainer sees the bytes arrive."""
    blobs, snapshot = cache_folder(index.model) / "blobs", cache_folder(index.model) / "snapshots" / index.commit

    def get(file: File) -> None:
        if not (path := snapshot / file.name).exists():
            for folder in (blobs, path.parent):
                folder.mkdir(parents=True, exist_ok=True)
            blob = blobs / xxhash.xxh3_128_hexdigest(str(path).encode())
            with replacing(blob) as partial, partial.open("wb") as sink:
                stream_file(store, prefix + file.name, file, sink.write)
            path.symlink_to(blob)

    in_parallel(get, index.files, _STREAMS)


def _prefix(keys: AttemptKeys) -> str:
    return keys.root + "weights/"


def _prefixes(store: Store, run: str) -> list[str]:
    return [_prefix(AttemptKeys(run, attempt)) for attempt in attempt_ids(store, run)]
