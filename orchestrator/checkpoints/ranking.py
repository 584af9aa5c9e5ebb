"""Which steps of a run have the lowest held-out loss. Each checkpoint carries it, so a kill changes no decision."""

import math
from collections.abc import Container

from orchestrator.runs.records.codec import Value

_STEPS_KEPT = 8  # The next best stands in where a save has failed.


class Ranking(Value):
    lowest: tuple[tuple[int, float], ...] = ()  # Steps and their losses, from the best.
    evaluated_step: int = 0  # The latest.
    since_best: int = 0  # Evaluations without a lower loss.

    @property
    def best_step(self) -> int | None:
        return self.lowest[0][0] if self.lowest else None

    def best_among(self, steps: Container[int]) -> int | None:
        return next((step for step, _ in self.lowest if step in steps), None)

    def after(self, step: int, loss: float) -> "Ranking":
        """A step that is evaluated again counts once, and of equal losses the earlier wins."""
        if step <= self.evaluated_step:
            return self
        lowest = sorted([*self.lowest, *([(step, loss)] if math.isfinite(loss) else [])], key=lambda each: each[1])
        since_best = 0 if lowest and lowest[0][0] == step else self.since_best + 1
        return Ranking(lowest=tuple(lowest[:_STEPS_KEPT]), evaluated_step=step, since_best=since_best)
