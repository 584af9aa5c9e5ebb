"""Defines a checkpoint's location in the store, and the manifest whose arrival commits the checkpoint."""

import re
import time
from dataclasses import dataclass
from typing import Annotated, Literal

import xxhash
from pydantic import AfterValidator, NonNegativeInt

from orchestrator.checkpoints.contents import Layout
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord, Record, Value
from orchestrator.runs.records.cooldown import Spans
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store, StoreError, TooLarge, check_key

MANIFEST = "manifest.json"
_LOCATION_PATTERN = re.compile(r"([^/]+)/checkpoints/([^/]+)/step-([0-9]{1,18})-([0-9a-f]+)/")
_TRAILING_HASH = re.compile(rb',"xxh3":"([0-9a-f]{32})"}\s*\Z')


class Damaged(OrchError):
    """Part of a checkpoint is missing or altered. Unlike a StoreError, trying again will not help."""


@dataclass(frozen=True, order=True)
class CheckpointLocation:
    """Names the folder of one try at saving. Locations sort from oldest to newest, and none is ever written twice."""

    run: str
    attempt: str
    step: int
    token: str  # This timestamp orders an attempt's tries at one step.

    @classmethod
    def new(cls, run: str, attempt: str, step: int) -> "CheckpointLocation":
        if not 0 <= step < 10**18:
            raise OrchError(f"Cannot save a checkpoint of step {step}: steps count up from 0.")
        return cls(run, attempt, int(step), f"{time.time_ns() // 1000:014x}")

    @classmethod
    def of(cls, key: str) -> "CheckpointLocation | None":
        """Returns the location that a key lies in, or None if the key is not part of a checkpoint."""
        match = _LOCATION_PATTERN.match(key)
        location = cls(match[1], match[2], int(match[3]), match[4]) if match else None
        return location if location and key.startswith(location.prefix) else None

    @property
    def path(self) -> str:
        return f"{RunKeys(self.run).attempt(self.attempt).checkpoints}step-{self.step:08d}-{self.token}"

    @property
    def prefix(self) -> str:
        return self.path + "/"


def _check_file_name(name: str) -> str:
    try:
        return check_key(name)
    except StoreError as error:
        raise ValueError(f"{name!r:.100} leads out of the checkpoint") from error


class File(Value):
    name: Annotated[str, AfterValidator(_check_file_name)]
    size: NonNegativeInt
    xxh3: str  # This is the file's 128-bit hash, in hex.

    @classmethod
    def of(cls, name: str, data: bytes | memoryview) -> "File":
        return cls(name=name, size=len(data), xxh3=xxhash.xxh3_128_hexdigest(data))


class Manifest(Record):
    """Lists a checkpoint's files. A checkpoint counts as committed once its manifest is stored."""

    # The checkpoint engine writes "tensors", and a script's own folder is "files".
    content: Literal["tensors", "files"]
    step: int
    attempt: str
    path: str  # This is the checkpoint's folder, relative to the store.
    created_at: float
    ranks: int = 1
    milestone: bool = False
    raw_bytes: int  # This is the size before compression.
    files: tuple[File, ...]
    # A script's files have a layout where their stored names alone cannot rebuild the folder.
    layout: Layout | None = None
    # This is the ranking at the time of the save, which may come before its own step's evaluation.
    ranking: Ranking | None = None
    cooldown: Spans | None = None  # This is the cooldown of a `wsd` schedule, if it had been decided by then.

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    def key(self, name: str) -> str:
        return f"{self.path}/{name}"


def commit(store: Store, manifest: Manifest) -> None:
    """Stores the manifest, once every file is stored. The JSON's last key is the hash of all that comes before it."""
    body = codec.encode(manifest).removesuffix(b"}")
    store.put(manifest.key(MANIFEST), b'%b,"xxh3":"%b"}' % (body, xxhash.xxh3_128_hexdigest(body).encode()))


def read_manifest(store: Store, location: CheckpointLocation) -> Manifest:
    """Reads and checks a manifest. Raises Damaged, NewerFormat, or Missing if the checkpoint was deleted."""
    key = location.prefix + MANIFEST
    try:
        data = store.get(key, codec.MAX_RECORD_BYTES)
        trailing_hash = _TRAILING_HASH.search(data, max(0, len(data) - 64))
        # The hash is checked before decoding, so that a flipped bit in the version is not taken for a newer format.
        if trailing_hash and trailing_hash[1].decode() != xxhash.xxh3_128_hexdigest(data[: trailing_hash.start()]):
            raise Damaged(f"{MANIFEST} does not match its hash")
        manifest = codec.decode(Manifest, data, f"{store.url}/{key}")
    except (DamagedRecord, TooLarge) as error:
        raise Damaged(f"{MANIFEST} cannot be read") from error
    if trailing_hash is None:
        raise Damaged(f"{MANIFEST} has lost its hash")
    if manifest.step != location.step:
        raise Damaged(f"{MANIFEST} belongs to step {manifest.step}")
    # The checkpoint may have been copied here from another folder.
    return manifest.model_copy(update={"path": location.path, "attempt": location.attempt})
