"""Time the stages of a start on this machine."""

from orchestrator.runs.records.stages import FIRST_STEP, INSTALLING


class StageClock:
    def __init__(self, now: float, set_up_began_at: float | None) -> None:
        self.seconds: dict[str, float] = {}
        self.stage: str | None = INSTALLING if set_up_began_at else "starting"
        self._since = set_up_began_at or now
        if set_up_began_at:
            self.enter("starting", now)

    def enter(self, stage: str | None, now: float) -> None:
        """A stage may be entered twice. None ends the start, after which nothing counts."""
        if self.stage:
            spent_s = round(self.seconds.get(self.stage, 0.0) + max(0.0, now - self._since), 2)
            self.seconds = self.seconds | {self.stage: spent_s}
            self.stage, self._since = FIRST_STEP if stage == "training" else stage, now
