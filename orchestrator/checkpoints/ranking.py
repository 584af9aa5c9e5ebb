"""Ranks a run's steps by held-out loss. Each checkpoint carries the ranking, so a preemption changes no decision."""

import math
from collections.abc import Container

from orchestrator.runs.records.codec import Value

_STEPS_KEPT = 8  # Several steps are kept, so that the next best can stand in if the best step's save failed.


class Ranking(Value):
    lowest: tuple[tuple[int, float], ...] = ()  # These are steps with their losses, best first.
    evaluated_step: int = 0  # This is the latest step that was evaluated.
    since_best: int = 0  # This counts the evaluations since the best one.

    @property
    def best_step(self) -> int | None:
        return self.lowest[0][0] if self.lowest else None

    def best_among(self, steps: Container[int]) -> int | None:
        return next((step for step, _ in self.lowest if step in steps), None)

    def with_evaluation(self, step: int, loss: float) -> "Ranking":
        """Returns the ranking with this evaluation added.

        A step counts only once, and of equal losses the earlier wins.
        """
        if step <= self.evaluated_step:
            return self
        lowest = sorted([*self.lowest, *([(step, loss)] if math.isfinite(loss) else [])], key=lambda entry: entry[1])
        since_best = 0 if lowest and lowest[0][0] == step else self.since_best + 1
        return Ranking(lowest=tuple(lowest[:_STEPS_KEPT]), evaluated_step=step, since_best=since_best)
