"""The order in which the sources of a mixture (`data.mix`) supply a run's sequences, and the sources' names."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import PurePath

from orchestrator.recipe.schema import Data

EVAL_PATH = "eval_path"  # This names the held-out rows of a whole mixture, which belong to no single source.


class Interleaving:
    """Assigns each position in a run's stream of sequences to a source, in proportion to the sources' weights.

    Any range of positions has each source's share, and a position is looked up without visiting the earlier ones. The
    first source's positions are spread as evenly as possible, the second's evenly over those that are left, and so on.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = [(weight / sum(exact[index:])).as_integer_ratio() for index, weight in enumerate(exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """Returns the index of the source at a position, and how many of that source's sequences came before."""
        for source, (numerator, denominator) in enumerate(self._shares[:-1]):
            before, including = (
                (2 * count * numerator + denominator) // (2 * denominator) for count in (position, position + 1)
            )
            if including > before:
                return source, before
            position -= before
        return len(self._shares) - 1, position


def source_names(data: Data) -> list[str]:
    """Returns a short, unique name for each source. The names are used in metrics."""
    names = [
        "-".join(
            filter(None, (PurePath(source.path).name, source.subset, None if source.split == "train" else source.split))
        )
        for source in data.sources
    ]
    return [
        name if names.count(name) == 1 and name != EVAL_PATH else f"{name}#{index}" for index, name in enumerate(names)
    ]
