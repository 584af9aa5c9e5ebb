"""What a store holds of a sweep, beside the runs of the trials that have started."""

from orchestrator.runs.records.codec import Record, Value
from orchestrator.runs.records.layout import SweepKeys as SweepKeys
from orchestrator.runs.records.spec import HoldsRecipe


class Trial(Value):
    run: str
    values: dict[str, str]  # Recipe key -> value, as `--set` takes it.
    stopped_early: bool = False


class Sweep(HoldsRecipe):
    """Written after every trial's RunSpec, so it commits them. Its recipe is as loaded, with the `sweep` section."""

    local: bool  # It was started for this computer alone.
    trials: tuple[Trial, ...]
    budget_usd: float | None = None  # None only where nothing costs money.
    launched_by: str | None = None
    derives: bool = False  # What its recipe leaves unset is derived. Until version 0.3, that had fixed defaults.


class Charge(Record):
    usd: float
