"""`--keep-failed`: a worker that has failed stays a while, and with it its machine, its folder and its environment."""

import time
from collections.abc import Callable

from orchestrator.runs.records.messages import Outcome
from orchestrator.runs.records.spec import RunSpec
from trainers.worker.allowance import Allowance

_LOOK_S = 0.5


class Lingering:
    def __init__(self, spec: RunSpec, outcome: Outcome, allowance: Allowance | None) -> None:
        self.until: float | None = None
        # After an overflow the same machine gets the next attempt.
        if spec.keep_failed_s and outcome.kind not in ("succeeded", "stopped", "out_of_memory"):
            self.until = min(time.time() + spec.keep_failed_s, allowance.kill_at if allowance else float("inf"))

    def wait(self, is_told_to_go: Callable[[], bool]) -> None:
        while self.until and time.time() < self.until and not is_told_to_go():
            time.sleep(_LOOK_S)
