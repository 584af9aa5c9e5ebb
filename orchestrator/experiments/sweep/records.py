"""The records that a store holds of a sweep, besides the runs of the trials that have started."""

from orchestrator.runs.records.codec import Record, Value
from orchestrator.runs.records.spec import RecipeRecord


class Trial(Value):
    run: str
    values: dict[str, str]  # This maps each swept recipe key to its value, as `--set` takes it.
    stopped_early: bool = False


class Sweep(RecipeRecord):
    """A sweep's record. It is written after every trial's RunSpec, so it commits them.

    Its recipe is as the user wrote it, with the `sweep` section.
    """

    local: bool  # The sweep was started for this computer alone.
    trials: tuple[Trial, ...]
    budget_usd: float | None = None  # The budget is None only if nothing costs money.
    launched_by: str | None = None
    # The settings that the recipe leaves unset are derived. Before version 0.3 they had fixed defaults.
    derives: bool = False


class Charge(Record):
    """What a finished trial cost. It still counts against the sweep's budget after the trial's run is deleted."""

    usd: float
