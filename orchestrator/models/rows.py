"""Find the tokens whose rows a base model never trained, from a few rows of its embeddings.

Such a row stays near zero, or drifts exactly as the other unused ones do: the loss pushes them all one way.
"""

import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from orchestrator.models.parts import EMBEDDING, HEAD, is_tower
from orchestrator.models.weights import StoredTensor, WeightFiles
from orchestrator.system.threads import in_parallel

_Rows = dict[int, NDArray[np.float32]]
_BLOCK = 16  # Rows that are read together. Unused tokens lie next to one another, or at the table's end.
_NEGLIGIBLE = 0.02  # Of an ordinary row's length.


def untrained_rows(
    files: WeightFiles,
    vocabulary: int,
    likeness: Mapping[int, float],
    answers: Collection[int],
    stops: Collection[int] = (),
) -> set[int] | None:
    """`likeness` gives each token the cosine at which another row counts as its twin. None if it cannot be told.

    A token that is never predicted has an unused output row even in a chat model, so those count only for `answers`.
    One that ends a text is never read, so of the base's own `stops` only the output rows count.
    """
    tables = {
        name: table
        for name, table in files.tensors(f"{EMBEDDING}|{HEAD}").items()
        if not is_tower(name) and len(table.shape) == 2 and table.shape[0] >= vocabulary
    }
    found: set[int] = set()
    unread = stops if any(re.search(HEAD, name) for name in tables) else ()
    for name, table in tables.items():
        counted = answers if re.search(HEAD, name) else likeness.keys() - unread
        tokens = {token: cosine for token, cosine in likeness.items() if token in counted}
        if (rows := _rows_around(files, table, tokens)) is None:
            return None
        found.update(_unused(rows, tokens))
    return found if tables else None


def _rows_around(files: WeightFiles, table: StoredTensor, tokens: Collection[int]) -> _Rows | None:
    size = table.shape[0]
    places = (*(token + step for token in tokens for step in (-2, 2)), size // 3, size // 2, size - 1)
    starts = sorted({min(max(place, 0), size - 1) // _BLOCK * _BLOCK for place in places})
    blocks = in_parallel(lambda start: files.rows(table, start, min(_BLOCK, size - start)), starts)
    rows: _Rows = {}
    for start, block in zip(starts, blocks, strict=True):
        if block is None:
            return None
        rows.update(enumerate(block, start))
    return rows


def _unused(rows: _Rows, likeness: Mapping[int, float]) -> Iterator[int]:
    ids, matrix = list(rows), np.stack(list(rows.values())).astype(np.float64)
    lengths = np.linalg.norm(matrix, axis=1)
    directions = matrix / np.maximum(lengths, np.finfo(np.float64).tiny)[:, None]
    ordinary = np.quantile(lengths, 0.9)
    for token, cosine in likeness.items():
        own = ids.index(token)
        if lengths[own] <= _NEGLIGIBLE * ordinary or np.delete(directions @ directions[own], own).max() >= cosine:
            yield token
