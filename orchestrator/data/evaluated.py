"""Keep evaluated rows out of training, wherever a copy of one turns up. A row is known by a hash of what it says."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.data.formats import Passage, Row
from orchestrator.data.rows.meaning import Skipped, interpret, row_key
from orchestrator.data.rows.shapes import shape_of
from orchestrator.data.sources import Feed, held_out_files
from orchestrator.data.stream import GOLDEN_RATIO, counted, rows_of
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import MAX_EVAL_ROWS, DataSource, Eval

_MOST_REMEMBERED = 200_000


def eval_source(settings: Eval) -> DataSource:
    assert settings.path
    columns = settings.model_dump(include={"prompt", "completion", "subset"})
    return DataSource(path=settings.path, eval_path=settings.path, eval_split=settings.split, **columns)


def eval_rows(source: DataSource, most: int) -> Iterator[Row]:
    """Yields the first rows of `eval.path`. Each line of a text file is one."""

    def of_all_files() -> Iterator[Row]:
        for file in held_out_files(source, lambda note: None):
            passages: list[Passage] = []
            for item, _ in counted(rows_of(file, source, lambda note: None, few=True), most):
                if isinstance(item, Row):
                    yield item
                else:
                    passages.append(item)
            lines = enumerate("".join(passage.text for passage in passages).splitlines(), 1)
            yield from (Row(f"{file.name}:{number}", {"text": line}) for number, line in lines if line.strip())

    return islice(of_all_files(), most)


class EvalRows(NamedTuple):
    """What `eval.path` takes from training."""

    keys: tuple[int, ...] = ()
    files: tuple[str, ...] = ()  # Those of its files that lie among others of `data.path`.
    rows: int = 0  # In those files.

    @classmethod
    def of(cls, settings: Eval, feeds: Iterable[Feed]) -> "EvalRows":
        if not settings.path:
            return cls()
        source, keys = eval_source(settings), set()
        found = held_out_files(source, lambda note: None)
        own = {file.name for file in found}
        trained = [{file.name for file in feed.train} for feed in feeds]
        files = {name for names in trained if names - own for name in names & own}
        # A later `orch eval` may ask for more of its rows, which are set aside too unless they are the training data.
        is_also_trained = any(names & own - files for names in trained)
        for row in eval_rows(source, settings.max_rows if is_also_trained else MAX_EVAL_ROWS):
            with suppress(InputError, Skipped):  # A row with no answer is no copy of a trained one.
                shape = shape_of(row, source.model_copy(update={"split": "all"}))
                keys.add(row_key(interpret(row, shape, lambda remark: None)))
        inside = (rows_of(file, source, lambda note: None, few=False) for file in found if file.name in files)
        rows = sum(lines for items in inside for _, lines in counted(items, None))
        return cls(tuple(sorted(keys)), tuple(sorted(files)), rows)

    def without_files(self, feeds: Iterable[Feed]) -> list[Feed]:
        return [feed._replace(train=[file for file in feed.train if file.name not in self.files]) for feed in feeds]


class HoldOut:
    """Decides for each training row whether it is trained, held out, or removed as a copy of an evaluated one."""

    def __init__(self, fraction: float, evaluated: Iterable[int]) -> None:
        self._fraction, self._evaluated = fraction, set(evaluated)
        self._trained: set[int] = set()
        self._distinct = 0

    def add_evaluated(self, keys: NDArray[np.uint64]) -> None:
        self._evaluated.update(keys.tolist())

    def next_source(self) -> None:
        self._distinct = 0

    def sort(self, keys: NDArray[np.uint64]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Takes one key for each row, and returns which rows are held out and which are removed."""
        held, removed = np.zeros((2, len(keys)), np.bool_)
        for at, key in enumerate(keys.tolist() if self._fraction or self._evaluated else ()):
            if key in self._evaluated:
                removed[at] = True
            elif self._fraction and key not in self._trained:
                held[at] = self._holds_out(key)
        return held, removed

    def _holds_out(self, key: int) -> bool:
        """The first rows go by their order, for an exact share. Later ones go by a hash, and need no memory."""
        if len(self._trained) >= _MOST_REMEMBERED:
            return xxhash.xxh3_64_intdigest(key.to_bytes(8)) / 2**64 < self._fraction
        held, self._distinct = self._distinct * GOLDEN_RATIO % 1 < self._fraction, self._distinct + 1
        (self._evaluated if held else self._trained).add(key)
        return held
