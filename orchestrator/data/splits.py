"""Which split a file, a folder or a sheet is named after."""

import re
from collections.abc import Iterable

from orchestrator.messages.units import some

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "validations", "valid", "val", "dev", "holdout", "holdouts", "heldout"),
    "test": ("test", "tests", "testing", "eval", "evals", "evaluation", "evaluations"),
}
_ENDS = ("", "set", "sets", "data")
_BY_WORD = {word + end: split for split, words in _SPLITS.items() for word in words for end in _ENDS}


def words_of(name: str) -> list[str]:
    return re.split(r"[^a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("held-out", "heldout"))


def split_of(name: str) -> str | None:
    """The last word that names one decides: `train_test/test.csv` and `train_eval.csv` are for testing."""
    return next(reversed(_named(name)), None)


def doubts(names: Iterable[str]) -> list[str]:
    """A warning, if any of these is named both for training and for holding out."""
    both = [f"{name} ({split_of(name)})" for name in names if {"train"} < set(_named(name))]
    return [f"Where a name has the words of two splits, the last decides: {some(both)}."] if both else []


def _named(name: str) -> list[str]:
    """The splits in the innermost part of a path that names any."""
    by_part = ([_BY_WORD[word] for word in words_of(part) if word in _BY_WORD] for part in reversed(name.split("/")))
    return next(filter(None, by_part), [])
