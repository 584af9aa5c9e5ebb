"""What a store holds of a sweep, beside the runs of the trials that have started."""

from orchestrator.runs.records import HoldsRecipe, layout
from orchestrator.runs.records.codec import Record, Value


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


class Charge(Record):
    usd: float


class SweepKeys:
    def __init__(self, sweep: str) -> None:
        self.lease = f"{layout.SWEEPS}{sweep}"  # In the place of a run's name.
        self.record = f"{self.lease}/sweep.json"
        self.cancel = f"{self.lease}/cancel.json"
        self.planned_folder = f"{self.lease}/trials/"
        self.charges = f"{self.lease}/charged/"

    def planned(self, run: str) -> str:
        """A trial's RunSpec, which lacks only its share of the budget."""
        return f"{self.planned_folder}{run}.json"

    def charged(self, run: str) -> str:
        """What a finished trial cost. It stays on the sweep's bill when the run is deleted."""
        return f"{self.charges}{run}.json"
