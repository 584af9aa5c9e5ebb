"""Where a group's runs are launched."""

from collections.abc import Callable, Sequence
from pathlib import Path

from orchestrator.launch.prepare import LaunchPlan, prepare_launch
from orchestrator.recipe.schema import Recipe, Train


class GroupRequest:
    """The options that every run of a group is launched with. A subclass has them as fields."""

    store: str | None
    provider: str | None
    prices: Path | None

    def prepare(
        self,
        group: str,
        recipe: Recipe,
        progress: Callable[[str], None],
        preempt_at: Sequence[int] = (),
        *,
        times_steps: bool = False,
        whole: Train | None = None,
    ) -> LaunchPlan:
        return prepare_launch(
            recipe,
            store=self.store,
            provider=self.provider,
            prices=self.prices,
            preempt_at=preempt_at,
            progress=progress,
            group=group,
            times_steps=times_steps,
            whole=whole,
        )
