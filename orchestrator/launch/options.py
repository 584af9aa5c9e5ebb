"""The command-line options of a launch or a resume, which are not part of its recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from orchestrator.messages.errors import InputError
from orchestrator.providers.registry import capabilities_of
from orchestrator.recipe.schema import Recipe

MAX_LOCAL_RANKS = 64
MAX_KEPT_MINUTES = 60


@dataclass(frozen=True)
class LaunchOptions:
    """The options of a launch. Each field holds the command-line option of the same name."""

    store: str | None = None
    provider: str | None = None
    prices: Path | None = None
    optimize: Literal["cost", "time"] = "cost"
    smoke: bool = False
    detach: bool = False
    preempt_at: Sequence[int] = ()
    ranks: Sequence[int] = ()
    keep_failed_minutes: float | None = None

    @property
    def keep_failed_s(self) -> float:
        return (self.keep_failed_minutes or 0.0) * 60

    def check(self, recipe: Recipe) -> None:
        """Raises InputError if an option is out of range, or does not suit the recipe's providers."""
        if (self.preempt_at or self.ranks) and any(capabilities.remote for capabilities in capabilities_of(recipe)):
            raise InputError("--preempt-at and --ranks are a fire drill for this computer. Add --provider local.")
        if max(self.ranks, default=0) > MAX_LOCAL_RANKS:
            raise InputError(f"--ranks takes at most {MAX_LOCAL_RANKS} processes.")
        if odd := [ranks for ranks in self.ranks if ranks % (recipe.train.context_parallel or 1)]:
            raise InputError(f"train.context_parallel {recipe.train.context_parallel} does not divide {odd[0]} ranks.")
        if not 0 <= (minutes := self.keep_failed_minutes or 0.0) <= MAX_KEPT_MINUTES:
            raise InputError(f"--keep-failed takes up to {MAX_KEPT_MINUTES} minutes, not {minutes:g}.")
