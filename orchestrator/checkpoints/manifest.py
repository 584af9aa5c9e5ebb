"""A checkpoint's place in the store, and the manifest whose arrival commits it."""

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
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store, StoreError, TooLarge, check_key

MANIFEST = "manifest.json"
_PLACE = re.compile(r"([^/]+)/checkpoints/([^/]+)/step-([0-9]{1,18})-([0-9a-f]+)/")
_SEAL = re.compile(rb',"xxh3":"([0-9a-f]{32})"}\s*\Z')


class Damaged(OrchError):
    """Part of a checkpoint is missing or altered. Unlike a StoreError, trying again will not help."""


@dataclass(frozen=True, order=True)
class Place:
    """One try at saving. Places sort as checkpoints rank, and none is ever written twice."""

    run: str
    attempt: str
    step: int
    token: str  # Orders an attempt's tries at one step.

    @classmethod
    def new(cls, run: str, attempt: str, step: int) -> "Place":
        if not 0 <= step < 10**18:
            raise OrchError(f"Cannot save a checkpoint of step {step}: steps count up from 0.")
        return cls(run, attempt, int(step), f"{time.time_ns() // 1000:014x}")

    @classmethod
    def of(cls, key: str) -> "Place | None":
        """The place that a key lies in."""
        match = _PLACE.match(key)
        place = cls(match[1], match[2], int(match[3]), match[4]) if match else None
        return place if place and key.startswith(place.prefix) else None

    @property
    def path(self) -> str:
        return f"{RunKeys(self.run).attempt(self.attempt).checkpoints}step-{self.step:08d}-{self.token}"

    @property
    def prefix(self) -> str:
        return self.path + "/"


def _inside(name: str) -> str:
    try:
        return check_key(name)
    except StoreError as error:
        raise ValueError(f"{name!r:.100} leads out of the checkpoint") from error


class File(Value):
    name: Annotated[str, AfterValidator(_inside)]
    size: NonNegativeInt
    xxh3: str  # 128 bits, in hex.

    @classmethod
    def of(cls, name: str, data: bytes | memoryview) -> "File":
        return cls(name=name, size=len(data), xxh3=xxhash.xxh3_128_hexdigest(data))


class Manifest(Record):
    content: Literal["tensors", "files"]  # From the engine, or a script's own.
    step: int
    attempt: str
    path: str  # Its folder, relative to the store.
    created_at: float
    ranks: int = 1
    milestone: bool = False
    raw_bytes: int  # Before compression.
    files: tuple[File, ...]
    layout: Layout | None = None  # Of a script's own files, where their names do not say it all.
    ranking: Ranking | None = None  # When it was saved, which may be before its own step's evaluation.

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    def key(self, name: str) -> str:
        return f"{self.path}/{name}"


def commit(store: Store, manifest: Manifest) -> None:
    """Call once every file is stored. The last key of the JSON is the hash of all that comes before it."""
    body = codec.encode(manifest).removesuffix(b"}")
    store.put(manifest.key(MANIFEST), b'%b,"xxh3":"%b"}' % (body, xxhash.xxh3_128_hexdigest(body).encode()))


def read_manifest(store: Store, place: Place) -> Manifest:
    """Raises Missing if it was withdrawn, Damaged, or NewerFormat."""
    key = place.prefix + MANIFEST
    try:
        data = store.get(key, codec.MAX_RECORD_BYTES)
        seal = _SEAL.search(data, max(0, len(data) - 64))
        # Before decoding, so that a flipped bit in the version is not taken for a newer format.
        if seal and seal[1].decode() != xxhash.xxh3_128_hexdigest(data[: seal.start()]):
            raise Damaged(f"{MANIFEST} does not match its hash")
        manifest = codec.decode(Manifest, data, f"{store.url}/{key}")
    except (DamagedRecord, TooLarge) as error:
        raise Damaged(f"{MANIFEST} cannot be read") from error
    if seal is None:
        raise Damaged(f"{MANIFEST} has lost its hash")
    if manifest.step != place.step:
        raise Damaged(f"{MANIFEST} belongs to step {manifest.step}")
    return manifest.model_copy(update={"path": place.path, "attempt": place.attempt})  # It may have been copied here.
