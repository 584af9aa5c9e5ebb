"""Read prepared data on a worker. Any step's batch comes straight from the shards that hold it."""

import json
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.data.mixing import Interleaving
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.shards import IMAGES_KEY, FlaggedTokens, Shard, ShardGroup, ShardIndex, StoredImage
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.folder import FolderStore
from orchestrator.system.threads import start_thread


@dataclass(frozen=True)
class PackedSequence:
    """One sequence without padding, which holds one or more examples."""

    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]  # This marks the tokens that are targets. An example's first token never is.
    positions: NDArray[np.int64]  # Positions start again from 0 at each example.
    # This is what an objective knows of the sequence beside its tokens, such as a label. Such a one has one example.
    attachment: Mapping[str, Any] = field(default_factory=dict)
    images: Mapping[int, tuple[StoredImage, ...]] = field(default_factory=dict)  # The keys number its examples.

    @classmethod
    def of(cls, prompt: Sequence[int], answer: Sequence[int], attachment: Mapping[str, Any] = {}) -> "PackedSequence":
        """Returns one example, of which the answer is trained."""
        positions = np.arange(len(prompt) + len(answer))
        return cls(np.array([*prompt, *answer], np.int64), positions >= len(prompt), positions, attachment)

    @classmethod
    def from_flagged(cls, words: FlaggedTokens) -> "PackedSequence":
        flagged_tokens, attached = shards.detach(words)
        attachments = {example: json.loads(text) for example, text in attached.items()}
        images = {example: fields.pop(IMAGES_KEY) for example, fields in attachments.items() if IMAGES_KEY in fields}
        index = np.arange(len(flagged_tokens), dtype=np.int64)
        starts = np.maximum.accumulate(np.where(flagged_tokens & shards.START_FLAG, index, 0))
        return cls(
            (flagged_tokens & shards.TOKEN_MASK).astype(np.int64),
            (flagged_tokens & shards.TRAINED_FLAG) != 0,
            index - starts,
            attachments.get(0, {}),
            {example: tuple(StoredImage(*image) for image in listed) for example, listed in images.items()},
        )


class PackedData:
    """Serves the batches of one prepared data set, and downloads its shards into `cache` as they are needed.

    The order of the sequences depends only on the data and the seed. Ranks may share one `cache` folder.
    `downloaded` is called with the size of each image that is downloaded.
    """

    def __init__(
        self, store: Store, info: DataInfo, cache: Path, downloaded: Callable[[int], None] = lambda n_bytes: None
    ) -> None:
        self.info, self._downloaded = info, downloaded
        self._store, self._cache = store, FolderStore(cache)
        self._prefix = shards.prefix(info.fingerprint)
        self._index = codec.read(store, self._prefix + shards.INDEX_FILE, ShardIndex)
        train, held_out = self._index.train, self._index.held_out
        self._groups = self._index.groups or (ShardGroup(weight=1, train=len(train), held_out=len(held_out)),)
        # This has a list of shards for each source that is trained.
        self._train = _split_by_counts(train, [group.train for group in self._groups if group.train])
        self._interleaving = Interleaving([group.weight for group in self._groups if group.train])
        self._sequences = lru_cache(maxsize=1 + 2 * len(self._train))(self._load)
        self._sequence_counts = [sum(shard.sequences for shard in source_shards) for source_shards in self._train]
        self._permutation = lru_cache(maxsize=4 + 4 * len(self._train))(_permutation)
        self._ends = lru_cache(maxsize=2 * len(self._train))(self._shard_ends)
        self._fetching: dict[str, threading.Thread] = {}

    def batch(self, step: int, batch_size: int, seed: int) -> list[PackedSequence]:
        """Returns the global batch of an optimizer step, counted from 1. Epochs follow each other with no gap."""
        positions = range((step - 1) * batch_size, step * batch_size)
        return [self._train_sequence(position, seed) for position in positions]

    def eval(self, start: int, count: int) -> list[PackedSequence]:
        """Returns up to `count` held-out sequences, from the one numbered `start`."""
        held_out = self._index.held_out
        ends = list(accumulate(shard.sequences for shard in held_out))
        positions = (_locate(ends, position) for position in range(start, min(start + count, self.info.eval_sequences)))
        return [PackedSequence.from_flagged(self._sequences(held_out[number])[offset]) for number, offset in positions]

    def training_sequences(self) -> Iterator[PackedSequence]:
        """Yields each training sequence once, in no particular order."""
        return (
            PackedSequence.from_flagged(flagged_tokens)
            for shard in self._index.train
            for flagged_tokens in self._load(shard)
        )

    def eval_ranges(self) -> list[range]:
        """Returns the range of each source's held-out sequences. A whole mixture's `eval_path` comes last."""
        by_source = _split_by_counts(self._index.held_out, [group.held_out for group in self._groups])
        ends = accumulate((sum(shard.sequences for shard in source_shards) for source_shards in by_source), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the tokenizer's files for the export, with the chat template that training used."""
        files = {name: self._get(self._prefix + shards.TOKENIZER_FOLDER + name) for name in self._index.tokenizer}
        for name, content in files.items():
            if shards.digest(content) != self._index.tokenizer[name] or Path(name).name != name:
                raise self._damage_error(shards.TOKENIZER_FOLDER + name)
        return files

    def image(self, image: StoredImage) -> bytes:
        """Returns an image's file. It is downloaded only once, and any number of threads may ask."""
        pack, cached = self._prefix + shards.pack_name(image.pack), f"{self._prefix}{image.pack}/{image.hash}"
        with suppress(StoreError):
            if shards.digest(content := self._cache.get(cached)) == image.hash:
                return content
        for _ in range(2):
            with self._store.open_range(pack, image.start, image.start + image.n_bytes) as stream:
                content = stream.read(image.n_bytes)
            if shards.digest(content) == image.hash:
                if "://" in self._store.url:
                    self._downloaded(len(content))
                    with suppress(StoreError):
                        self._cache.put(cached, content)
                return content
        raise self._damage_error(shards.pack_name(image.pack))

    def _train_sequence(self, position: int, seed: int) -> PackedSequence:
        """Returns the sequence at a position of the run.

        Each source goes through epochs of its own. In each epoch, the order of the shards is shuffled, and so are the
        sequences within each shard.
        """
        source, position = self._interleaving.locate(position)
        train, source_seed = self._train[source], f"{seed}/{source}" if source else str(seed)
        epoch, position = divmod(position, self._sequence_counts[source])
        order = self._permutation(len(train), source_seed, epoch, -1)
        shard_index, offset = _locate(self._ends(source, source_seed, epoch), position)
        shard = train[order[shard_index]]
        sequences = self._sequences(shard)
        if shard_index + 1 < len(order):
            self._prefetch(train[order[shard_index + 1]])
        return PackedSequence.from_flagged(
            sequences[self._permutation(shard.sequences, source_seed, epoch, order[shard_index])[offset]]
        )

    def _shard_ends(self, source: int, source_seed: str, epoch: int) -> list[int]:
        """Returns the running total of sequences over a source's shards, in that epoch's order."""
        train = self._train[source]
        return list(
            accumulate(train[number].sequences for number in self._permutation(len(train), source_seed, epoch, -1))
        )

    def _prefetch(self, shard: Shard) -> None:
        def fetch() -> None:
            # The step that needs the shard tries again, and reports any error.
            with suppress(StoreError):
                if not Path(self._cache.url, self._prefix, shard.name).exists():
                    self._cache.put(self._prefix + shard.name, self._get(self._prefix + shard.name))

        if shard.name not in self._fetching:
            self._fetching[shard.name] = start_thread(fetch)

    def _load(self, shard: Shard) -> list[FlaggedTokens]:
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
        raise self._damage_error(shard.name)

    def _get(self, key: str) -> bytes:
        return self._store.get(key, shards.MAX_FILE_BYTES)

    def _damage_error(self, name: str) -> OrchError:
        folder = f"{self._store.url}/{self._prefix}"
        return OrchError(f"{folder}{name} is damaged. `orch resume` repairs it.")


def _locate(ends: Sequence[int], position: int) -> tuple[int, int]:
    """Returns the index of the shard that holds a position, and the offset in it. `ends` are running totals."""
    number = bisect_right(ends, position)
    return number, position - (ends[number - 1] if number else 0)


def _split_by_counts(items: Sequence[Shard], counts: Sequence[int]) -> list[Sequence[Shard]]:
    """Cuts the list of shards into consecutive groups of these sizes."""
    return [items[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _permutation(count: int, seed: str, epoch: int, shard: int) -> list[int]:
    """Returns a permutation of `range(count)`, for one shard's sequences or, with a `shard` of -1, for the shards.

    It sorts by a hash, since NumPy's generators may change between releases and a resumed run's order must not.
    """
    key = xxhash.xxh3_64_intdigest(f"{seed} {epoch} {shard}".encode())
    return sorted(range(count), key=lambda index: xxhash.xxh3_64_intdigest(index.to_bytes(8, "little"), key))
