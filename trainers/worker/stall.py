"""Tells a job that is slow from a job that hangs."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.messages import Outcome
from trainers.worker.job import NodeJob
from trainers.worker.job_log import JobLog
from trainers.worker.processes import prefetch_processes
from trainers.worker.progress import Progress

# Before its first step and after its last, a busy job may go this many times the stall limit without progress.
BUSY_GRACE = 4
_BUSY_CORES = 0.05
_TRANSFER_BYTES_PER_S = 100_000
_CHECK_EVERY_S, _MAX_TICK_S = 1.0, 5.0


class StallClock:
    """Counts the time without progress. Time in which this process was itself paused does not count."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self._quiet_s = self.no_progress_s = 0.0

    @property
    def hung(self) -> bool:
        return self._quiet_s > self.limit_s

    def advance(self, elapsed_s: float, *, progressed: bool, busy: bool, busy_grace: float) -> bool:
        """Adds the elapsed time, and returns whether it counted as activity.

        Being busy without progress counts only for a while, because a deadlocked collective also uses the CPU.
        """
        elapsed_s = min(elapsed_s, _MAX_TICK_S)
        self.no_progress_s = 0.0 if progressed else self.no_progress_s + elapsed_s
        active = progressed or (busy and self.no_progress_s < (busy_grace - 1) * self.limit_s)
        self._quiet_s = 0.0 if active else self._quiet_s + elapsed_s
        return active


class _UsageMeter:
    """Measures the CPU time and disk writes of some processes between calls."""

    def __init__(self) -> None:
        self._totals: dict[int, tuple[float, int]] = {}
        self._checked_at = time.monotonic()

    def poll(self, processes: Sequence[psutil.Process]) -> tuple[bool, bool]:
        """Returns whether, since the last call, the processes have computed and have written a download."""
        totals = {}
        for process in processes:
            with suppress(psutil.Error):
                io = process.io_counters() if hasattr(process, "io_counters") else None
                totals[process.pid] = (sum(process.cpu_times()[:4]), io.write_bytes if io else 0)
        cpu_s, written_bytes = (
            sum(max(0, total[index] - self._totals.get(pid, (0, 0))[index]) for pid, total in totals.items())
            for index in (0, 1)
        )
        now = time.monotonic()
        elapsed_s, self._checked_at, self._totals = now - self._checked_at, now, totals
        return cpu_s > _BUSY_CORES * elapsed_s, written_bytes > _TRANSFER_BYTES_PER_S * elapsed_s


class StallDetector:
    """Watches a job for signs of progress, and counts them in the heartbeat's `activity`."""

    def __init__(self, recipe: Recipe, job: NodeJob, progress: Progress, log: JobLog) -> None:
        self._recipe, self._job, self._progress, self._log = recipe, job, progress, log
        self.clock, self._usage = StallClock(recipe.limits.stall_minutes * 60), _UsageMeter()
        self._checked_at, self._progress_counts, self._output_bytes = time.monotonic(), (0, 0), 0

    def poll(self, *, peer_progress: int, waits_for_store: bool) -> Outcome | None:
        """Returns the outcome "hung" if the job has stalled.

        `peer_progress` changes when another node makes progress.
        """
        now, heartbeat, job = time.monotonic(), self._progress.heartbeat, self._job
        if now - self._checked_at < min(_CHECK_EVERY_S, self.clock.limit_s / 4):
            return None
        processes = job.processes()
        helpers = [] if job.started else [psutil.Process()]
        if not (self._recipe.command or self._progress.steps_seen):
            # The trainer may be waiting for what the prefetch process downloads.
            helpers += prefetch_processes(psutil.Process())
        computed, downloaded = self._usage.poll([*processes, *helpers])
        progress_counts, grace = (self._progress.progress_count, peer_progress), self._busy_grace()
        active = self.clock.advance(
            now - self._checked_at,
            progressed=progress_counts != self._progress_counts or waits_for_store or (downloaded and grace > 1),
            busy=(computed and bool(processes)) or self._log.bytes_seen != self._output_bytes,
            busy_grace=grace,
        )
        self._checked_at, self._progress_counts, self._output_bytes = now, progress_counts, self._log.bytes_seen
        self._progress.add(activity=active)
        if not self.clock.hung:
            return None
        text = f"No progress for {self.clock.limit_s / 60:g} minutes while {heartbeat.phase}, at step {heartbeat.step}."
        return Outcome(kind="hung", message=f"{text} If it was only slow, raise limits.stall_minutes.")

    def _busy_grace(self) -> float:
        """Returns for how many times the stall limit a busy job may go without progress in its present phase."""
        heartbeat, ranks, has_stepped = self._progress.heartbeat, self._job.ranks, self._progress.steps_seen > 0
        if self._recipe.command and not ranks.any_running and (ranks.joined_count or not has_stepped):
            return math.inf  # A script that reports no steps can show nothing but that it is busy.
        between_steps = has_stepped and heartbeat.phase == "training" and heartbeat.step != heartbeat.total_steps
        return 1 if between_steps else BUSY_GRACE
