"""Measures what Arrow data would take with its dictionaries, runs and compression expanded, without expanding them."""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

_ITEM_BYTES = 8  # An item that Arrow stores in no bytes at all still takes this much in Python.
_MAX_METADATA_BYTES = 64_000_000
_CONTINUATION = b"\xff\xff\xff\xff"
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


def expanded_bytes(array: Any, limit_bytes: int) -> int:
    """Returns the array's size, with a shared value counted each time it is used.

    Counting may stop once the size passes `limit_bytes`, so a result above the limit is not exact.
    """
    import pyarrow
    from pyarrow import compute, types

    kind, count = array.type, len(array)
    if count > limit_bytes or not count:
        return count
    if isinstance(array, pyarrow.ExtensionArray):
        return expanded_bytes(array.storage, limit_bytes)
    if types.is_dictionary(kind) and _is_text(kind.value_type):
        return count + (compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if types.is_dictionary(kind):
        return count + _sum_of_slices(
            array.dictionary, ((at, 1) for at in array.indices.drop_null().to_pylist()), limit_bytes
        )
    if types.is_run_end_encoded(kind):
        first, runs = array.find_physical_offset(), array.find_physical_length()
        ends = np.minimum(array.run_ends.slice(first, runs).to_numpy().astype(np.int64) - array.offset, count)
        lengths = enumerate(np.diff(ends, prepend=0).tolist(), first)
        return int(sum(length * expanded_bytes(array.values.slice(at, 1), limit_bytes) for at, length in lengths))
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return count + int(np.frombuffer(array.buffers()[1], "<u4")[4 * array.offset :: 4][:count].sum())
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        spans = zip(array.offsets.to_pylist(), array.sizes.to_pylist(), strict=False)
        return count + _sum_of_slices(array.values, spans, limit_bytes)
    if types.is_fixed_size_list(kind):
        items = array.values.slice(array.offset * kind.list_size, count * kind.list_size)
        return count + expanded_bytes(items, limit_bytes)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        start, stop = array.offsets[0].as_py(), array.offsets[count].as_py()
        return count + expanded_bytes(array.values.slice(start, stop - start), limit_bytes)
    if types.is_struct(kind) or types.is_union(kind):
        fields = (array.field(index) for index in range(kind.num_fields))
        return count * _ITEM_BYTES + sum(expanded_bytes(field, limit_bytes) for field in fields)
    return count * _ITEM_BYTES if types.is_null(kind) else max(count, int(array.nbytes))


def _is_text(kind: Any) -> bool:
    from pyarrow import types

    return any(test(kind) for test in (types.is_string, types.is_large_string, types.is_binary, types.is_large_binary))


def _sum_of_slices(values: Any, spans: Iterator[tuple[int, int]], limit_bytes: int) -> int:
    total = 0
    for start, length in spans:
        if (total := total + expanded_bytes(values.slice(start, length), limit_bytes)) > limit_bytes:
            break
    return total


def decompressed_bytes(stream: BinaryIO, at: int) -> Iterator[int]:
    """Yields, for each batch of an Arrow stream, what its compressed buffers and the dictionaries before it unpack to.

    pyarrow has no call for this, and allocates whatever a buffer claims. Each step leaves the stream where it was.
    """
    total = 0
    while True:
        position = stream.tell()
        try:
            stream.seek(at)
            if stream.read(4) != _CONTINUATION or not (length := int.from_bytes(stream.read(4), "little")):
                break
            message = _FlatBufferTable.root(stream.read(min(length, _MAX_METADATA_BYTES)))
            kind, body_at = message.number(1, "B"), at + 8 + length
            batch = message.table(2)
            batch = batch.table(1) if kind == _DICTIONARY_BATCH else batch
            if kind in (_DICTIONARY_BATCH, _RECORD_BATCH) and batch.has(3):  # Field 3 names the compression.
                for offset, stored in batch.pairs(2):
                    stream.seek(body_at + offset)
                    total += max(stored, int.from_bytes(stream.read(8), "little", signed=True)) if stored else 0
            at = body_at + message.number(3, "Q")
        except (struct.error, ValueError, OverflowError, OSError):  # pyarrow will say what is wrong with the file.
            break
        finally:
            stream.seek(position)
        if kind == _RECORD_BATCH:
            yield total
            total = 0
    yield total


class _FlatBufferTable:
    """A FlatBuffers table, whose fields are numbered as in Arrow's Message.fbs."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at

    @classmethod
    def root(cls, data: bytes) -> "_FlatBufferTable":
        return cls(data, struct.unpack_from("<I", data)[0])

    def has(self, field: int) -> bool:
        return self._offset_of(field) != self._at

    def number(self, field: int, code: str) -> int:
        return self._read(code, self._offset_of(field)) if self.has(field) else 0

    def table(self, field: int) -> "_FlatBufferTable":
        return _FlatBufferTable(self._data, self._offset_of(field) + self.number(field, "I"))

    def pairs(self, field: int) -> Iterator[tuple[Any, ...]]:
        at = self._offset_of(field) + self.number(field, "I")
        return struct.iter_unpack("<QQ", self._data[at + 4 : at + 4 + 16 * self._read("I", at)])

    def _offset_of(self, field: int) -> int:
        vtable = self._at - self._read("i", self._at)
        entry = 4 + 2 * field
        return self._at + (self._read("H", vtable + entry) if entry < self._read("H", vtable) else 0)

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])
