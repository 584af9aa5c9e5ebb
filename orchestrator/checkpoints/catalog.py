"""Which checkpoints a run has, in which order, and which of them are known to be damaged."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.checkpoints.manifest import MANIFEST, Damaged, Manifest, Place, read_manifest
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord, Record
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Entry, Missing, Store
from orchestrator.system.threads import in_parallel

CLAIM = "claim.json"
_STEPS_LISTED = 20


class Claim(Record):
    """Written by an attempt before it looks for a checkpoint. From then on, earlier attempts delete nothing."""

    damaged: dict[str, str] = {}  # What it could not restore: path -> why.


@dataclass(frozen=True)
class Found:
    """A committed checkpoint. Without a problem, it has a manifest and all its files at their sizes."""

    place: Place
    bytes: int
    manifest: Manifest | None
    problem: str | None


class Catalog:
    """One listing of a run's checkpoints. A listing that fails raises: it never reads as an empty one."""

    def __init__(self, store: Store, run: str, entries: Iterable[Entry] | None = None) -> None:
        """With `entries`, it knows only that part of the listing."""
        self._store = store
        root = RunKeys(run).checkpoints
        self.sizes: dict[Place, dict[str, int]] = defaultdict(dict)  # Committed or not: file's name -> bytes.
        self.attempts: set[str] = set()  # All that have written anything here.
        self.rejected: dict[str, str] = {}  # By restores: path -> why.
        claims = []
        for entry in store.list(root) if entries is None else entries:
            attempt, _, rest = entry.key.removeprefix(root).partition("/")
            if place := Place.of(entry.key):
                self.sizes[place][entry.key.removeprefix(place.prefix)] = entry.size
            elif rest != CLAIM:
                continue
            elif entry.size > len(codec.encode(Claim())):  # Most have nothing to tell.
                claims.append(entry.key)
            self.attempts.add(attempt)
        for key in claims:
            with suppress(Missing, DamagedRecord):  # A restore would find the same damage again.
                self.rejected |= codec.read(store, key, Claim).damaged

    @property
    def committed(self) -> list[Place]:
        """Oldest first: by attempt, then by step."""
        return sorted(place for place, files in self.sizes.items() if MANIFEST in files)

    def inspect(self, place: Place) -> Found | None:
        """Read the manifest and compare sizes, without hashing. None if it was withdrawn meanwhile."""
        sizes = self.sizes[place]
        try:
            manifest = read_manifest(self._store, place)
        except Missing:
            return None
        except Damaged as error:
            return Found(place, sum(sizes.values()), None, str(error))
        if _size_problem(manifest, sizes):  # A listing is no snapshot: it may have passed files yet to be written.
            sizes = {entry.key.removeprefix(place.prefix): entry.size for entry in self._store.list(place.prefix)}
            if MANIFEST not in sizes:
                return None
        return Found(place, manifest.bytes, manifest, _size_problem(manifest, sizes) or self.rejected.get(place.path))


def _size_problem(manifest: Manifest, sizes: dict[str, int]) -> str | None:
    for file in manifest.files:
        if file.name not in sizes:
            return f"{file.name} is missing"
        if sizes[file.name] != file.size:
            return f"{file.name} has {sizes[file.name]:,} bytes instead of {file.size:,}"
    return None


def survey(store: Store, run: str) -> list[Found]:
    """Every committed checkpoint, damaged ones too, oldest first."""
    catalog = Catalog(store, run)
    return [found for found in in_parallel(catalog.inspect, catalog.committed) if found]


def list_checkpoints(store: Store, run: str) -> list[Manifest]:
    """Those not known to be damaged, oldest first. The last is the one that a resume would try first."""
    return [found.manifest for found in survey(store, run) if found.manifest and not found.problem]


def latest_step(store: Store, run: str) -> int | None:
    catalog = Catalog(store, run)
    newest_first = map(catalog.inspect, reversed(catalog.committed))
    return next((found.place.step for found in newest_first if found and not found.problem), None)


def choose_checkpoint(store: Store, run: str, step: int | None) -> Manifest:
    """The latest usable one, or that of a step."""
    found = survey(store, run)
    usable = [one.manifest for one in found if one.manifest and not one.problem]
    if matches := [manifest for manifest in usable if step in (None, manifest.step)]:
        return matches[-1]
    steps = sorted({manifest.step for manifest in usable})[-_STEPS_LISTED:]
    others = f"It has usable ones of steps {', '.join(map(str, steps))}." if steps else f"See: orch status {run}"
    for one in reversed(found):
        if step in (None, one.place.step):
            raise OrchError(f"{run}'s checkpoint of step {one.place.step} is damaged: {one.problem}. {others}")
    if step is None:
        raise OrchError(f"{run} has no checkpoint or output to export. {others}")
    raise InputError(f"{run} has no checkpoint of step {step}. {others}")
