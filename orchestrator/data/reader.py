"""Prepared data as a worker reads it: any step's batch, straight from the shards that hold it."""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.data import shards
from orchestrator.data.mixing import Interleaving
from orchestrator.data.shards import Shard, ShardGroup, ShardIndex, Words
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.folder import FolderStore
from orchestrator.system.threads import start_thread


@dataclass(frozen=True)
class Packed:
    """One sequence, unpadded."""

    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]  # This token is a target. Never an example's first.
    positions: NDArray[np.int64]  # From 0 in each example.

    @classmethod
    def from_words(cls, words: Words) -> "Packed":
        index = np.arange(len(words), dtype=np.int64)
        starts = np.maximum.accumulate(np.where(words & shards.START, index, 0))
        return cls((words & shards.TOKEN).astype(np.int64), (words & shards.TRAINED) != 0, index - starts)


class PackedData:
    """The order depends only on the data and the seed. Ranks may share one `cache` folder."""

    def __init__(self, store: Store, info: DataInfo, cache: Path) -> None:
        self.info = info
        self._store, self._cache = store, FolderStore(cache)
        self._prefix = shards.prefix(info.fingerprint)
        self._index = codec.read(store, self._prefix + shards.INDEX, ShardIndex)
        train, held_out = self._index.train, self._index.held_out
        self._groups = self._index.groups or (ShardGroup(weight=1, train=len(train), held_out=len(held_out)),)
        self._train = _dealt(train, [group.train for group in self._groups if group.train])
        self._interleaving = Interleaving([group.weight for group in self._groups if group.train])
        self._sequences = lru_cache(maxsize=1 + 2 * len(self._train))(self._load)
        self._sizes = [sum(shard.sequences for shard in own) for own in self._train]
        self._shuffled = lru_cache(maxsize=4 + 4 * len(self._train))(_shuffled)
        self._ends = lru_cache(maxsize=2 * len(self._train))(self._shard_ends)
        self._fetching: dict[str, threading.Thread] = {}

    def batch(self, step: int, batch_size: int, seed: int) -> list[Packed]:
        """The global batch of an optimizer step, counted from 1. Epochs follow each other with no gap."""
        places = range((step - 1) * batch_size, step * batch_size)
        return [self._train_sequence(place, seed) for place in places]

    def eval(self, start: int, count: int) -> list[Packed]:
        held_out = self._index.held_out
        ends = list(accumulate(shard.sequences for shard in held_out))
        places = (_locate(ends, place) for place in range(start, min(start + count, self.info.eval_sequences)))
        return [Packed.from_words(self._sequences(held_out[number])[offset]) for number, offset in places]

    def every_trained(self) -> Iterator[Packed]:
        """Yields each sequence that is for training once, in no particular order."""
        return (Packed.from_words(words) for shard in self._index.train for words in self._load(shard))

    def eval_ranges(self) -> list[range]:
        """The held-out sequences of each source in turn, and last those of a whole mixture's `eval_path`."""
        by_source = _dealt(self._index.held_out, [group.held_out for group in self._groups])
        ends = accumulate((sum(shard.sequences for shard in own) for own in by_source), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer with the chat template that was really used, for the export."""
        files = {name: self._get(self._prefix + shards.TOKENIZER + name) for name in self._index.tokenizer}
        for name, content in files.items():
            if shards.digest(content) != self._index.tokenizer[name] or Path(name).name != name:
                raise self._damaged(shards.TOKENIZER + name)
        return files

    def _train_sequence(self, place: int, seed: int) -> Packed:
        """Each source goes through epochs of its own."""
        source, place = self._interleaving.locate(place)
        train, key = self._train[source], f"{seed}/{source}" if source else str(seed)
        epoch, place = divmod(place, self._sizes[source])
        order = self._shuffled(len(train), key, epoch, -1)
        position, offset = _locate(self._ends(source, key, epoch), place)
        shard = train[order[position]]
        sequences = self._sequences(shard)
        if position + 1 < len(order):
            self._fetch_ahead(train[order[position + 1]])
        return Packed.from_words(sequences[self._shuffled(shard.sequences, key, epoch, order[position])[offset]])

    def _shard_ends(self, source: int, key: str, epoch: int) -> list[int]:
        train = self._train[source]
        return list(accumulate(train[number].sequences for number in self._shuffled(len(train), key, epoch, -1)))

    def _fetch_ahead(self, shard: Shard) -> None:
        def fetch() -> None:
            with suppress(StoreError):  # The step that needs the shard tries again, and reports.
                if not Path(self._cache.url, self._prefix, shard.name).exists():
                    self._cache.put(self._prefix + shard.name, self._get(self._prefix + shard.name))

        if shard.name not in self._fetching:
            self._fetching[shard.name] = start_thread(fetch)

    def _load(self, shard: Shard) -> list[Words]:
        key = self._prefix + shard.name
        if shard.name in self._fetching:
            self._fetching[shard.name].join()
        with suppress(StoreError):
            if sequences := shards.unpack(shard, self._cache.get(key)):
                return sequences
        for _ in range(2):  # A download may be damaged where the stored copy is not.
            stored = self._get(key)
            if sequences := shards.unpack(shard, stored):
                with suppress(StoreError):
                    self._cache.put(key, stored)
                return sequences
        raise self._damaged(shard.name)

    def _get(self, key: str) -> bytes:
        return self._store.get(key, shards.MAX_FILE_BYTES)

    def _damaged(self, name: str) -> OrchError:
        folder = f"{self._store.url}/{self._prefix}"
        return OrchError(f"{folder}{name} is damaged. `orch resume` repairs it.")


def _locate(ends: Sequence[int], place: int) -> tuple[int, int]:
    number = bisect_right(ends, place)
    return number, place - (ends[number - 1] if number else 0)


def _dealt(items: Sequence[Shard], counts: Sequence[int]) -> list[Sequence[Shard]]:
    return [items[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _shuffled(count: int, seed: str, epoch: int, shard: int) -> list[int]:
    """Ordered by hash: NumPy's generators may change between releases, and a resumed run's order must not."""
    key = xxhash.xxh3_64_intdigest(f"{seed} {epoch} {shard}".encode())
    return sorted(range(count), key=lambda index: xxhash.xxh3_64_intdigest(index.to_bytes(8, "little"), key))
