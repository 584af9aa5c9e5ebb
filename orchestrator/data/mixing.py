"""How a mixture's sources take turns, and what they are called."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import PurePath

from orchestrator.recipe.schema import Data

EVAL_PATH = "eval_path"  # The name of a whole mixture's own held-out rows.


class Interleaving:
    """Every stretch of a run has each source's share of the sequences, and any place is found without those before.

    The first source takes its places as evenly as they can be spread, the second its share of what is left, and so on.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = [(weight / sum(exact[at:])).as_integer_ratio() for at, weight in enumerate(exact)]

    def locate(self, place: int) -> tuple[int, int]:
        """The source of a sequence of the run, and how many of that source's came before."""
        for source, (part, whole) in enumerate(self._shares[:-1]):
            before, with_it = ((2 * places * part + whole) // (2 * whole) for places in (place, place + 1))
            if with_it > before:
                return source, before
            place -= before
        return len(self._shares) - 1, place


def source_names(data: Data) -> list[str]:
    """Short, and different from each other, so that they can name metrics."""
    names = [
        "-".join(filter(None, (PurePath(each.path).name, each.subset, None if each.split == "train" else each.split)))
        for each in data.sources
    ]
    return [name if names.count(name) == 1 and name != EVAL_PATH else f"{name}#{at}" for at, name in enumerate(names)]
