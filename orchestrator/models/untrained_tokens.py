"""Finds the tokens whose embedding rows a base model never trained, by reading only a few of the rows.

Such a row stays near zero, or drifts exactly as the other unused rows do, since the loss pushes them all one way.
"""

import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from orchestrator.models.parts import EMBEDDING, HEAD, is_tower
from orchestrator.models.weights import StoredTensor, WeightFiles
from orchestrator.system.threads import in_parallel

_Rows = dict[int, NDArray[np.float32]]
_BLOCK_ROWS = 16  # This many rows are read together. Unused tokens lie next to one another, or at the table's end.
_NEAR_ZERO_SHARE = 0.02  # A row is near zero if its norm is at most this share of an ordinary row's.


def untrained_rows(
    files: WeightFiles,
    vocabulary: int,
    min_cosines: Mapping[int, float],
    answers: Collection[int],
    stops: Collection[int] = (),
) -> set[int] | None:
    """Returns the tokens in `min_cosines` whose rows look untrained, or None if the weights cannot tell.

    `min_cosines` gives each token the cosine similarity from which another row counts as a duplicate of its row.
    A token that is never predicted has an untrained output row even in a chat model, so output rows are checked only
    for the tokens in `answers`. A token that ends a text is never an input, so for the base model's `stops` only the
    output rows are checked, if it has separate ones.
    """
    tables = {
        name: table
        for name, table in files.tensors(f"{EMBEDDING}|{HEAD}").items()
        if not is_tower(name) and len(table.shape) == 2 and table.shape[0] >= vocabulary
    }
    untrained: set[int] = set()
    never_input = stops if any(re.search(HEAD, name) for name in tables) else ()
    for name, table in tables.items():
        checked = answers if re.search(HEAD, name) else min_cosines.keys() - never_input
        tokens = {token: cosine for token, cosine in min_cosines.items() if token in checked}
        if (rows := _rows_around(files, table, tokens)) is None:
            return None
        untrained.update(_untrained_among(rows, tokens))
    return untrained if tables else None


def _rows_around(files: WeightFiles, table: StoredTensor, tokens: Collection[int]) -> _Rows | None:
    """Reads the rows near each token, and some others to compare with. Returns None if the table is quantised."""
    size = table.shape[0]
    places = (*(token + step for token in tokens for step in (-2, 2)), size // 3, size // 2, size - 1)
    starts = sorted({min(max(place, 0), size - 1) // _BLOCK_ROWS * _BLOCK_ROWS for place in places})
    blocks = in_parallel(lambda start: files.rows(table, start, min(_BLOCK_ROWS, size - start)), starts)
    rows: _Rows = {}
    for start, block in zip(starts, blocks, strict=True):
        if block is None:
            return None
        rows.update(enumerate(block, start))
    return rows


def _untrained_among(rows: _Rows, min_cosines: Mapping[int, float]) -> Iterator[int]:
    ids, matrix = list(rows), np.stack(list(rows.values())).astype(np.float64)
    norms = np.linalg.norm(matrix, axis=1)
    directions = matrix / np.maximum(norms, np.finfo(np.float64).tiny)[:, None]
    ordinary = np.quantile(norms, 0.9)
    for token, cosine in min_cosines.items():
        position = ids.index(token)
        if (
            norms[position] <= _NEAR_ZERO_SHARE * ordinary
            or np.delete(directions @ directions[position], position).max() >= cosine
        ):
            yield token
