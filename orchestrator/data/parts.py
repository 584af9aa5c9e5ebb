"""The tokens of each finished file, kept in a store, so that a preparation goes on where a lost machine left off.

A part is one object, so it is there whole or not at all. It holds frames, each a length and then zstd, with a
checksum, over a line of JSON and a chunk's four arrays.
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path

import numpy as np
import zstandard

from orchestrator.data.chunks import Chunk
from orchestrator.data.files import Source
from orchestrator.data.shards import MAX_FILE_BYTES
from orchestrator.data.tally import Occurrences, Tally
from orchestrator.messages.errors import OrchError
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_background

Moved = Callable[[int, int, int], None]  # The files that are kept so far, and the bytes just sent and fetched.


class StoredParts:
    def __init__(self, store: Store, prefix: str, files: Sequence[Source], folder: Path, moved: Moved) -> None:
        """`files` are all of the preparation's, in an order that every machine finds."""
        self._store, self._prefix, self._folder, self._moved = store, prefix, folder, moved
        self._numbers = {id(file): number for number, file in enumerate(files)}
        names = (entry.key.removeprefix(prefix).split("-") for entry in store.list(prefix))
        self._rows = {int(name[0]): int(name[1]) for name in names if len(name) == 2 and "".join(name).isdecimal()}
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._path, self._added_rows = self._new_file(), 0
        self._sending: Future[None] | None = None

    @property
    def kept(self) -> int:
        return len(self._rows)

    def rows_in(self, file: Source) -> int | None:
        return self._rows.get(self._numbers[id(file)])

    def load(self, file: Source) -> Iterator[Chunk]:
        number, path = self._numbers[id(file)], self._new_file()
        key = self._key(number, self._rows[number])
        self._store.get_file(key, path)
        self._moved(self.kept, 0, path.stat().st_size)
        rows = 0
        try:
            with path.open("rb") as part:
                while length := int.from_bytes(part.read(4), "little"):
                    frame = part.read(min(length, MAX_FILE_BYTES))
                    if zstandard.frame_content_size(frame) > MAX_FILE_BYTES:
                        raise zstandard.ZstdError("no chunk is this large")
                    chunk = _decoded(zstandard.decompress(frame))
                    rows += chunk.tally.rows
                    yield chunk
        except zstandard.ZstdError:
            rows = -1
        path.unlink()
        if rows != self._rows[number]:
            self._store.delete([key])
            raise OrchError(f"{self._store.url}/{key} was damaged, and is removed. The next try makes it again.")

    def add(self, chunk: Chunk) -> None:
        frame = self._compressor.compress(_encoded(chunk))
        with self._path.open("ab") as part:
            part.write(len(frame).to_bytes(4, "little") + frame)
        self._added_rows += chunk.tally.rows

    def commit(self, file: Source) -> None:
        """It is sent while the next file is worked on."""
        self.wait()
        self._sending = in_background(self._send, self._numbers[id(file)], self._added_rows, self._path)
        self._path, self._added_rows = self._new_file(), 0

    def wait(self) -> None:
        if self._sending:
            self._sending.result()

    def remove(self) -> None:
        self.wait()
        self._store.delete([self._key(number, rows) for number, rows in self._rows.items()])

    def _send(self, number: int, rows: int, path: Path) -> None:
        self._store.put_file(self._key(number, rows), path)
        self._rows[number] = rows
        self._moved(self.kept, path.stat().st_size, 0)
        path.unlink()

    def _key(self, number: int, rows: int) -> str:
        return f"{self._prefix}{number:06d}-{rows}"

    def _new_file(self) -> Path:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            return Path(file.name)


def _encoded(chunk: Chunk) -> bytes:
    header = json.dumps([len(chunk.lengths), asdict(chunk.tally)], default=sorted).encode()
    arrays = chunk.keys.astype("<u8"), chunk.lengths.astype("<u4"), chunk.words.astype("<u4"), chunk.starts_row
    return b"".join([header, b"\n", *(each.tobytes() for each in arrays)])


def _decoded(frame: bytes) -> Chunk:
    header, _, body = frame.partition(b"\n")
    count, fields = json.loads(header)
    counted = {sentence: Occurrences(**each) for sentence, each in fields["counted"].items()}
    tally = Tally(**fields | {"stop_tokens": set(fields["stop_tokens"]), "counted": counted})
    keys, starts_row = np.frombuffer(body, "<u8", count), np.frombuffer(body, np.bool_, count, len(body) - count)
    numbers = np.frombuffer(body, "<u4", (len(body) - 9 * count) // 4, keys.nbytes)
    return Chunk(numbers[count:], numbers[:count], starts_row, keys, tally)
