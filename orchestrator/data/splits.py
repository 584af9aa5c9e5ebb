"""Tells which split a file, a folder or a sheet is named after."""

import re
from collections.abc import Iterable

from orchestrator.messages.units import list_some

_WORDS_BY_SPLIT = {
    "train": ("train", "training"),
    "validation": ("validation", "validations", "valid", "val", "dev", "holdout", "holdouts", "heldout"),
    "test": ("test", "tests", "testing", "eval", "evals", "evaluation", "evaluations"),
}
_SUFFIXES = ("", "set", "sets", "data")
_SPLIT_BY_WORD = {
    word + suffix: split for split, words in _WORDS_BY_SPLIT.items() for word in words for suffix in _SUFFIXES
}


def words_of(name: str) -> list[str]:
    """Splits a name into lower-case words, at anything but a letter and at the capitals of camelCase."""
    return re.split(r"[^a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("held-out", "heldout"))


def split_of(name: str) -> str | None:
    """Returns the split that the name mentions last, if any. So `train_eval.csv` belongs to the test split."""
    return next(reversed(_splits_named(name)), None)


def ambiguity_warnings(names: Iterable[str]) -> list[str]:
    """Returns a list with one warning if any name mentions both training and a held-out split, or an empty list."""
    both = [f"{name} ({split_of(name)})" for name in names if {"train"} < set(_splits_named(name))]
    return [f"Where a name has the words of two splits, the last decides: {list_some(both)}."] if both else []


def _splits_named(name: str) -> list[str]:
    """Returns the splits that the innermost part of a path mentions, of the parts that mention any."""
    by_part = (
        [_SPLIT_BY_WORD[word] for word in words_of(part) if word in _SPLIT_BY_WORD]
        for part in reversed(name.split("/"))
    )
    return next(filter(None, by_part), [])
