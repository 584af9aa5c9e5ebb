"""The processes on this node that have opened a session, and how each has ended."""

import time
from contextlib import suppress

import psutil

from orchestrator.runs.records.messages import Outcome
from trainers.session.link import Report
from trainers.session.signals import SHOW_STACKS
from trainers.worker.endings import is_failure
from trainers.worker.guard import is_alive

_PRINT_S = 1.0


class NodeRanks:
    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process | None] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._dead: set[int] = set()
        self.in_all = 0  # On every node.
        self.training = False

    def take(self, report: Report) -> None:
        if report.pid is not None:
            self.in_all = report.ranks
            self._processes[report.rank] = None
            self._outcomes.pop(report.rank, None)
            self._dead.discard(report.rank)
            with suppress(psutil.Error):
                self._processes[report.rank] = psutil.Process(report.pid)
        self.training |= report.begun
        if report.outcome:
            self._outcomes[report.rank] = report.outcome

    def look(self) -> None:
        """Call before reading the reports, so that a rank which reports and then exits never counts as vanished."""
        self._dead = {rank for rank, process in self._processes.items() if not (process and is_alive(process))}

    def show_stacks(self) -> None:
        """Have each print where it is."""
        for rank, process in self._processes.items():
            if process and rank not in self._outcomes:
                with suppress(psutil.Error):
                    process.send_signal(SHOW_STACKS)
                time.sleep(_PRINT_S)  # One at a time, or their lines would mix.

    def any_dead(self) -> bool:
        return not all(process and is_alive(process) for process in self._processes.values())

    @property
    def joined(self) -> int:
        return len(self._processes)

    @property
    def open(self) -> bool:
        return bool(self._processes.keys() - self._outcomes.keys())

    @property
    def outcomes(self) -> list[Outcome]:
        return list(self._outcomes.values())

    @property
    def vanished(self) -> bool:
        return bool(self._dead - self._outcomes.keys())

    @property
    def broken(self) -> bool:
        return self.vanished or any(map(is_failure, self._outcomes.values()))
