"""Finds a run's checkpoints, puts them in order, and tells which are known to be damaged."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.checkpoints.manifest import MANIFEST, CheckpointLocation, Damaged, Manifest, read_manifest
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord, Record
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Entry, Missing, Store
from orchestrator.system.threads import in_parallel

CLAIM = "claim.json"
_STEPS_LISTED = 20


class Claim(Record):
    """An attempt writes its claim before it looks for a checkpoint. From then on, earlier attempts delete nothing."""

    # This maps the path of each checkpoint that the attempt could not restore to the reason.
    damaged: dict[str, str] = {}


@dataclass(frozen=True)
class InspectedCheckpoint:
    """Describes a committed checkpoint.

    If it has no problem, it has a manifest and all its files at the right sizes.
    """

    location: CheckpointLocation
    bytes: int
    manifest: Manifest | None
    problem: str | None


class Catalog:
    """Holds one listing of a run's checkpoints. A listing that fails raises, and never looks like an empty one."""

    def __init__(self, store: Store, run: str, entries: Iterable[Entry] | None = None) -> None:
        """With `entries`, the catalog covers only that part of the listing."""
        self._store = store
        root = RunKeys(run).checkpoints
        # This has the size of each file, by name, in committed and uncommitted checkpoints alike.
        self.sizes: dict[CheckpointLocation, dict[str, int]] = defaultdict(dict)
        self.attempts: set[str] = set()  # These attempts have written a checkpoint's file or a claim.
        # This maps the path of each checkpoint that a restore rejected to the reason.
        self.rejected: dict[str, str] = {}
        claims = []
        for entry in store.list(root) if entries is None else entries:
            attempt, _, rest = entry.key.removeprefix(root).partition("/")
            if location := CheckpointLocation.of(entry.key):
                self.sizes[location][entry.key.removeprefix(location.prefix)] = entry.size
            elif rest != CLAIM:
                continue
            # Most claims list no damage, and their size shows that they need not be read.
            elif entry.size > len(codec.encode(Claim())):
                claims.append(entry.key)
            self.attempts.add(attempt)
        for key in claims:
            # A lost claim does no harm, since a restore would find the same damage again.
            with suppress(Missing, DamagedRecord):
                self.rejected |= codec.read(store, key, Claim).damaged

    @property
    def committed(self) -> list[CheckpointLocation]:
        """Returns the committed checkpoints, oldest first: by attempt, and then by step."""
        return sorted(location for location, files in self.sizes.items() if MANIFEST in files)

    def inspect(self, location: CheckpointLocation) -> InspectedCheckpoint | None:
        """Reads the manifest and compares sizes, without hashing.

        Returns None if the checkpoint was deleted meanwhile.
        """
        sizes = self.sizes[location]
        try:
            manifest = read_manifest(self._store, location)
        except Missing:
            return None
        except Damaged as error:
            return InspectedCheckpoint(location, sum(sizes.values()), None, str(error))
        # A listing is not atomic: it may have missed files that were written while it ran.
        if _size_problem(manifest, sizes):
            sizes = {entry.key.removeprefix(location.prefix): entry.size for entry in self._store.list(location.prefix)}
            if MANIFEST not in sizes:
                return None
        return InspectedCheckpoint(
            location, manifest.bytes, manifest, _size_problem(manifest, sizes) or self.rejected.get(location.path)
        )


def _size_problem(manifest: Manifest, sizes: dict[str, int]) -> str | None:
    for file in manifest.files:
        if file.name not in sizes:
            return f"{file.name} is missing"
        if sizes[file.name] != file.size:
            return f"{file.name} has {sizes[file.name]:,} bytes instead of {file.size:,}"
    return None


def inspect_checkpoints(store: Store, run: str) -> list[InspectedCheckpoint]:
    """Returns every committed checkpoint, including damaged ones, oldest first."""
    catalog = Catalog(store, run)
    return [checkpoint for checkpoint in in_parallel(catalog.inspect, catalog.committed) if checkpoint]


def list_checkpoints(store: Store, run: str) -> list[Manifest]:
    """Returns the checkpoints that are not known to be damaged, oldest first. A resume would try the last one first."""
    return [
        checkpoint.manifest
        for checkpoint in inspect_checkpoints(store, run)
        if checkpoint.manifest and not checkpoint.problem
    ]


def latest_step(store: Store, run: str) -> int | None:
    catalog = Catalog(store, run)
    newest_first = map(catalog.inspect, reversed(catalog.committed))
    return next(
        (checkpoint.location.step for checkpoint in newest_first if checkpoint and not checkpoint.problem), None
    )


def choose_checkpoint(store: Store, run: str, step: int | None) -> Manifest:
    """Returns the usable checkpoint of `step`, or the latest if `step` is None. Raises if there is none."""
    checkpoints = inspect_checkpoints(store, run)
    usable = [checkpoint.manifest for checkpoint in checkpoints if checkpoint.manifest and not checkpoint.problem]
    if matches := [manifest for manifest in usable if step in (None, manifest.step)]:
        return matches[-1]
    steps = sorted({manifest.step for manifest in usable})[-_STEPS_LISTED:]
    others = f"It has usable ones of steps {', '.join(map(str, steps))}." if steps else f"See: orch status {run}"
    for checkpoint in reversed(checkpoints):
        if step in (None, checkpoint.location.step):
            raise OrchError(
                f"{run}'s checkpoint of step {checkpoint.location.step} is damaged: {checkpoint.problem}. {others}"
            )
    if step is None:
        raise OrchError(f"{run} has no checkpoint or output to export. {others}")
    raise InputError(f"{run} has no checkpoint of step {step}. {others}")
