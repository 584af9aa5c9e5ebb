"""Rows that are token ids already, with the masks and boundaries that trainers store beside them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.rows.cells import is_blank, structured
from orchestrator.messages.errors import InputError

_IGNORED = -100


class TokenRow(NamedTuple):
    ids: NDArray[np.int64]
    trained: NDArray[np.bool_] | None  # None where all are.
    starts: list[int]  # Of the examples after the first, in a row that is packed.


def read_token_ids(cells: Mapping[str, Any], columns: Mapping[str, str], where: str) -> TokenRow:
    given = {part: _integers(value, where, columns[part]) for part, value in cells.items() if not is_blank(value)}
    ids, lengths = given["ids"], given.pop("lengths", None)
    for part, values in given.items():
        if len(values) != len(ids):
            raise InputError(f"{where}: {columns[part]} has {len(values):,} values for {len(ids):,} tokens.")
    if "attention" in given:  # Without the padding.
        given = {part: values[given["attention"] != 0] for part, values in given.items()}
        ids = given["ids"]
    trained = np.ones(len(ids), np.bool_)
    for part in given.keys() & {"mask", "assistant_mask"}:
        trained &= given[part] != 0
    if "labels" in given:
        trained &= given["labels"] != _IGNORED
        if (given["labels"] != ids)[trained].any():
            raise InputError(f"{where}: labels must repeat {columns['ids']} or be -100. Do not shift them.")
    if lengths is not None and (lengths.sum() != len(ids) or lengths.min() < 1):
        raise InputError(f"{where}: {columns['lengths']} does not add up to the row's {len(ids):,} tokens.")
    starts = np.cumsum(lengths)[:-1] if lengths is not None else np.flatnonzero(given.get("positions", ids[:0]) == 0)
    if "attention" in given:  # LLaMA-Factory and axolotl number a packed row's examples there.
        starts = np.union1d(starts, np.flatnonzero(np.diff(given["attention"])) + 1)
    return TokenRow(ids, None if trained[1:].all() else trained, [start for start in starts.tolist() if start])


def _integers(value: Any, where: str, column: str) -> NDArray[np.int64]:
    try:
        values = np.asarray(structured(value, where, column))
    except ValueError:  # Lists of different lengths.
        values = np.asarray(None)
    whole = values.dtype.kind in "iub" or (values.dtype.kind == "f" and bool((values % 1 == 0).all()))
    if values.ndim != 1 or not whole:
        raise InputError(f"{where}: {column} must be a list of whole numbers.")
    return values.astype(np.int64)
