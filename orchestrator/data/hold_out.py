"""Keep evaluated rows out of training, wherever a copy of one turns up.

Rows are compared by their keys. A key is the hash of a row's content that `row_key` computes.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import ClassVar, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.data.formats.plain import lines_as_rows
from orchestrator.data.formats.row import Row
from orchestrator.data.images.loading import image_key
from orchestrator.data.rows.parse import Skipped, parse_row, row_key
from orchestrator.data.rows.prompts import parse_prompt, prompt_shape
from orchestrator.data.rows.shapes import shape_of
from orchestrator.data.rows.turns import Conversation
from orchestrator.data.sources import Feed, held_out_files
from orchestrator.data.tokenizing.stream import GOLDEN_RATIO, rows_of, with_row_counts
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import IMAGE_KEYS, MAX_EVAL_ROWS, DataSource, Eval
from orchestrator.recipe.training import SFT, Objective

_MAX_REMEMBERED_KEYS = 200_000


class _EvalSource(DataSource):
    options: ClassVar[str] = "eval.{}"


def eval_source(settings: Eval) -> DataSource:
    """Returns the recipe's `eval` section as a data source, so that its files are read as training data is."""
    assert settings.path
    columns = settings.model_dump(include={"prompt", "completion", "subset", *IMAGE_KEYS})
    return _EvalSource(path=settings.path, eval_path=settings.path, eval_split=settings.split, **columns)


def eval_rows(source: DataSource, max_rows: int) -> Iterator[Row]:
    """Yields the first `max_rows` rows of `eval.path`. In a text file, each line that is not blank is a row."""

    def rows_of_all_files() -> Iterator[Row]:
        for file in held_out_files(source, lambda note: None):
            counted = with_row_counts(rows_of(file, source, lambda note: None, few=True), max_rows)
            yield from lines_as_rows((item for item, _ in counted), file.name, "text")

    return islice(rows_of_all_files(), max_rows)


class EvalRows(NamedTuple):
    """The rows and files that are left out of training because `eval.path` names them."""

    keys: tuple[int, ...] = ()
    # These files of `eval.path` lie among other training files, and are left out whole.
    files: tuple[str, ...] = ()
    rows: int = 0  # This counts the rows in `files`.

    @classmethod
    def of(cls, settings: Eval, feeds: Iterable[Feed], objective: Objective = SFT) -> "EvalRows":
        if not settings.path:
            return cls()
        source, keys = eval_source(settings), set()
        eval_files = held_out_files(source, lambda note: None)
        eval_names = {file.name for file in eval_files}
        train_names = [{file.name for file in feed.train} for feed in feeds]
        files = {name for names in train_names if names - eval_names for name in names & eval_names}
        # A later `orch eval` may ask for more rows than `eval.max_rows`, so those are kept from training too. The
        # exception is an `eval.path` that is itself all of a source's training data.
        is_also_trained = any(names & eval_names - files for names in train_names)
        for row in eval_rows(source, settings.max_rows if is_also_trained else MAX_EVAL_ROWS):
            # A row with no answer cannot be a copy of a trained row.
            with suppress(InputError, Skipped):
                keys.add(_key_of(row, source.model_copy(update={"split": "all"}), objective))
        file_rows = (rows_of(file, source, lambda note: None, few=False) for file in eval_files if file.name in files)
        rows = sum(lines for items in file_rows for _, lines in with_row_counts(items, None))
        return cls(tuple(sorted(keys)), tuple(sorted(files)), rows)

    def without_files(self, feeds: Iterable[Feed]) -> list[Feed]:
        """Returns the feeds without the training files that `eval.path` names."""
        return [feed._replace(train=[file for file in feed.train if file.name not in self.files]) for feed in feeds]


def _key_of(row: Row, source: DataSource, objective: Objective) -> int:
    """Returns the key that the row would have in training. Where answers are sampled, that is its prompt's."""
    if objective.samples_answers:
        return row_key(parse_prompt(row, source, prompt_shape(row, source), lambda remark: None).conversation)
    content = parse_row(row, shape_of(row, source), lambda remark: None)
    images = content.images if isinstance(content, Conversation) else ()
    return row_key(content, [image_key(image, row.where) for image in images])


class HoldOut:
    """Decides for each training row whether it is trained, held out, or removed as a copy of an evaluated one."""

    def __init__(self, fraction: float, eval_keys: Iterable[int]) -> None:
        self._fraction, self._eval_keys = fraction, set(eval_keys)
        self._trained_keys: set[int] = set()  # This holds the keys of the first rows that went to training.
        self._distinct_rows = 0  # This counts the distinct rows of the current source.

    def add_evaluated(self, keys: NDArray[np.uint64]) -> None:
        self._eval_keys.update(keys.tolist())

    def next_source(self) -> None:
        self._distinct_rows = 0

    def classify(self, keys: NDArray[np.uint64]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Takes one key for each row, and returns the masks of the rows that are held out and that are removed."""
        is_held_out, is_removed = np.zeros((2, len(keys)), np.bool_)
        for index, key in enumerate(keys.tolist() if self._fraction or self._eval_keys else ()):
            if key in self._eval_keys:
                is_removed[index] = True
            elif self._fraction and key not in self._trained_keys:
                is_held_out[index] = self._holds_out(key)
        return is_held_out, is_removed

    def _holds_out(self, key: int) -> bool:
        """Decides whether a new row is held out.

        The first rows are chosen by their position, which gives an exact share, and are remembered so that their copies
        go the same way. Later rows are chosen by a hash, which needs no memory.
        """
        if len(self._trained_keys) >= _MAX_REMEMBERED_KEYS:
            return xxhash.xxh3_64_intdigest(key.to_bytes(8)) / 2**64 < self._fraction
        is_held_out, self._distinct_rows = (
            self._distinct_rows * GOLDEN_RATIO % 1 < self._fraction,
            self._distinct_rows + 1,
        )
        (self._eval_keys if is_held_out else self._trained_keys).add(key)
        return is_held_out
