"""Read rows that are already token ids, with the masks and boundaries that trainers store beside them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.rows.cells import as_structure, is_blank
from orchestrator.messages.errors import InputError

_IGNORE_INDEX = -100  # This label marks a token that is not trained, as in PyTorch.


class TokenRow(NamedTuple):
    ids: NDArray[np.int64]
    trained: NDArray[np.bool_] | None  # This is None if every token is trained.
    starts: list[int]  # In a packed row, the examples after the first start at these positions.


def read_token_ids(cells: Mapping[str, Any], columns: Mapping[str, str], where: str) -> TokenRow:
    """`cells` and `columns` give each part's value and column name. The parts are in `shapes.COLUMN_NAMES`."""
    arrays = {part: _integers(value, where, columns[part]) for part, value in cells.items() if not is_blank(value)}
    ids, lengths = arrays["ids"], arrays.pop("lengths", None)
    for part, values in arrays.items():
        if len(values) != len(ids):
            raise InputError(f"{where}: {columns[part]} has {len(values):,} values for {len(ids):,} tokens.")
    # The padding is removed.
    if "attention" in arrays:
        arrays = {part: values[arrays["attention"] != 0] for part, values in arrays.items()}
        ids = arrays["ids"]
    trained = np.ones(len(ids), np.bool_)
    for part in arrays.keys() & {"mask", "assistant_mask"}:
        trained &= arrays[part] != 0
    if "labels" in arrays:
        trained &= arrays["labels"] != _IGNORE_INDEX
        if (arrays["labels"] != ids)[trained].any():
            raise InputError(f"{where}: labels must repeat {columns['ids']} or be -100. Do not shift them.")
    if lengths is not None and (lengths.sum() != len(ids) or lengths.min() < 1):
        raise InputError(f"{where}: {columns['lengths']} does not add up to the row's {len(ids):,} tokens.")
    starts = np.cumsum(lengths)[:-1] if lengths is not None else np.flatnonzero(arrays.get("positions", ids[:0]) == 0)
    # LLaMA-Factory and axolotl number a packed row's examples in the attention mask.
    if "attention" in arrays:
        starts = np.union1d(starts, np.flatnonzero(np.diff(arrays["attention"])) + 1)
    return TokenRow(ids, None if trained[1:].all() else trained, [start for start in starts.tolist() if start])


def _integers(value: Any, where: str, column: str) -> NDArray[np.int64]:
    try:
        values = np.asarray(as_structure(value, where, column))
    # The value holds lists of different lengths.
    except ValueError:
        values = np.asarray(None)
    is_integral = values.dtype.kind in "iub" or (values.dtype.kind == "f" and bool((values % 1 == 0).all()))
    if values.ndim != 1 or not is_integral:
        raise InputError(f"{where}: {column} must be a list of whole numbers.")
    return values.astype(np.int64)
