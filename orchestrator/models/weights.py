"""Reads the headers and single rows of a model's safetensors files, without downloading the files."""

import json
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.files.base import Location
from orchestrator.files.hub import RangesNotServed
from orchestrator.files.locations import open_location
from orchestrator.messages.errors import InputError
from orchestrator.models.config import read_settings
from orchestrator.models.parts import EMBEDDING, HEAD, is_tower
from orchestrator.system.threads import in_parallel

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MAX_HEADER_BYTES = 100_000_000  # This is the safetensors format's own limit.
_MAX_DIMENSIONS, _MAX_ELEMENTS, _MAX_ROW_BYTES = 16, 2**48, 1_000_000
_FIRST_READ_BYTES = 1 << 17
_UNSHARDED_FILES = ("model.safetensors", "pytorch_model.bin")
_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class StoredTensor(NamedTuple):
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # This is the offset of the tensor's first byte in its file.
    bytes: int

    @property
    def params(self) -> int:
        """Returns the number of weights. Both MXFP4 and bitsandbytes keep two weights in a byte."""
        return math.prod(self.shape) * (2 if self.dtype == "U8" else 1)


def _is_plausible(tensor: StoredTensor) -> bool:
    """Returns whether a header's numbers are in range. They decide how much is read and computed later."""
    numbers = (*tensor.shape, tensor.start, tensor.bytes)
    in_range = all(isinstance(number, int) and 0 <= number <= _MAX_ELEMENTS for number in numbers)
    return in_range and len(tensor.shape) <= _MAX_DIMENSIONS and math.prod(tensor.shape) <= _MAX_ELEMENTS


@dataclass(frozen=True)
class WeightFiles:
    """The weight files of a model at one revision."""

    model: str
    revision: str | None
    may_download: bool = False  # This allows downloading whole files from a mirror that serves no byte ranges.

    @property
    def _location(self) -> Location:
        return open_location(self.model, self.revision)

    def index(self) -> dict[str, str] | str | None:
        """Returns the files that transformers would load: each tensor's file by name, or the only file, or None."""
        names = self._location.file_names()
        for unsharded in _UNSHARDED_FILES:
            if unsharded in names:
                return unsharded
            if settings := read_settings(self.model, self.revision, f"{unsharded}.index.json", _MAX_HEADER_BYTES):
                weight_map = settings.get("weight_map")
                if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
                    raise InputError(f"{self.model}/{unsharded}.index.json has no weight_map. Copy the model again.")
                if missing := sorted(set(weight_map.values()) - set(names)):
                    raise InputError(f"{self.model} lacks {missing[0]}, which its index names. Copy the model again.")
                return weight_map
        return None

    def names(self) -> list[str]:
        """Returns the tensors' names, or none for a single pickled file, which only torch can look into."""
        index = self.index()
        return list(index) if isinstance(index, dict) else list(self.tensors())

    def tensors(self, pattern: str = "") -> dict[str, StoredTensor]:
        """Returns the tensors whose names match the pattern, or none if the weights are pickled or absent."""
        index, wanted = self.index(), re.compile(pattern)
        files = (
            {file for name, file in index.items() if wanted.search(name)} if isinstance(index, dict) else {index or ""}
        )
        headers = in_parallel(self.header, sorted(file for file in files if file.endswith(".safetensors")))
        return {name: tensor for header in headers for name, tensor in header.items() if wanted.search(name)}

    def rows(self, table: StoredTensor, first: int, count: int) -> "NDArray[np.float32] | None":
        """Returns `count` rows of a matrix, starting at `first`, or None if the matrix is quantised."""
        import numpy as np  # NumPy is slow to import, and most plans do not need it.

        if table.dtype not in _NUMPY_DTYPES:
            return None
        width = table.bytes // table.shape[0] if table.shape and table.shape[0] else 0
        if not 0 < width <= _MAX_ROW_BYTES:
            raise self._damaged(table.file)
        content = self._location.file(table.file).read_range(table.start + first * width, count * width)
        if len(content) != count * width:
            raise self._damaged(table.file)
        values = np.frombuffer(content, _NUMPY_DTYPES[table.dtype]).reshape(count, -1)
        return (values.astype("<u4") << 16).view(np.float32) if table.dtype == "BF16" else values.astype(np.float32)

    def has_own_head(self) -> bool:
        """Returns whether the stored output matrix differs from the embeddings. It downloads the files of both."""
        import numpy as np

        tables = {name: tensor for name, tensor in self.tensors(f"{EMBEDDING}|{HEAD}").items() if not is_tower(name)}
        head = next((tensor for name, tensor in tables.items() if re.search(HEAD, name)), None)
        table = next(
            (tensor for tensor in tables.values() if head and tensor is not head and tensor.shape == head.shape), None
        )
        if not (head and table):
            return False
        head_bytes, table_bytes = (
            np.memmap(self._location.file(tensor.file).fetch(), np.uint8, "r", tensor.start, tensor.bytes)
            for tensor in (head, table)
        )
        return head.dtype == table.dtype and not np.array_equal(head_bytes, table_bytes)

    def header(self, file: str) -> dict[str, StoredTensor]:
        """Returns the tensors that one safetensors file lists, by name."""
        stored = self._location.file(file)
        try:
            content = stored.read_range(0, _FIRST_READ_BYTES)
        except RangesNotServed:
            if not self.may_download:
                raise
            stored.fetch()
            content = stored.read_range(0, _FIRST_READ_BYTES)
        end = 8 + int.from_bytes(content[:8], "little")
        if len(content) < end <= _MAX_HEADER_BYTES:
            content = stored.read_range(0, end)
        try:
            entries = {name: entry for name, entry in json.loads(content[8:end]).items() if name != "__metadata__"}
            tensors = {
                name: StoredTensor(file, entry["dtype"], tuple(map(int, entry["shape"])), end + start, stop - start)
                for name, entry in entries.items()
                for start, stop in [entry["data_offsets"]]
            }
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
            raise self._damaged(file) from error
        if not all(map(_is_plausible, tensors.values())):
            raise self._damaged(file)
        return tensors

    def _damaged(self, file: str) -> InputError:
        return InputError(f"{self.model}/{file} is cut short, or is no safetensors file. Copy or download it again.")
