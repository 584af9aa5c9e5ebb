"""A few moments of an attempt's progress, from which its speed over any stretch can be told."""

from typing import NamedTuple

_GAP_S = 300.0
_KEPT = 16


class Mark(NamedTuple):
    at: float
    step: int


def with_mark(marks: tuple[Mark, ...], new: Mark) -> tuple[Mark, ...]:
    """They thin out with age, and the first one stays."""
    if marks and (new.at - marks[-1].at < _GAP_S or new.step <= marks[-1].step):
        return marks
    marks = (*marks, new)
    if len(marks) <= _KEPT:
        return marks

    def gap_for_its_age(index: int) -> float:
        return (marks[index + 1].at - marks[index - 1].at) / (new.at - marks[index].at)

    dropped = min(range(1, _KEPT), key=gap_for_its_age)
    return marks[:dropped] + marks[dropped + 1 :]
