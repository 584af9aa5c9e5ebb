"""A worker's time as a spare: it prepares its job while another machine trains, and waits for its turn."""

import threading
import time

from orchestrator.runs.records.messages import STANDBY_TIMEOUT_S, Outcome
from orchestrator.system.threads import start_thread
from trainers.runtime.fence import Fence
from trainers.worker.preparation import Context
from trainers.worker.progress import Progress

_LOOK_S = 0.25


class Standby:
    """For any other worker the turn has come from the start."""

    def __init__(self, context: Context, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self.turn = threading.Event()
        if context.attempt.standby:
            progress.set(standby=True)
            start_thread(self._await_turn)
        else:
            self.turn.set()

    @property
    def is_waiting(self) -> bool:
        return self._progress.heartbeat.ready_at is not None and not self.turn.is_set()

    def look(self) -> Outcome | None:
        """A job that has come as far as restoring has done all that it can. It does not wait for ever."""
        heartbeat = self._progress.heartbeat
        if self.turn.is_set():
            return None
        if heartbeat.ready_at is None and heartbeat.phase == "restoring":
            self._progress.set(ready_at=time.time())
            self._progress.news.set()
        elif heartbeat.ready_at and time.time() - heartbeat.ready_at > STANDBY_TIMEOUT_S:
            return Outcome(kind="stopped", stop_reason="move", message="No supervisor handed the job over to it.")
        return None

    def _await_turn(self) -> None:
        context = self._context
        fence = Fence(context.spec, context.attempt)
        while not fence.has_turn(context.store):
            time.sleep(_LOOK_S if self.is_waiting else min(1.0, context.attempt.heartbeat_s))
        self._progress.set(standby=False)
        self.turn.set()
