"""Starts, signals and inspects the processes on a worker's node: the job's process tree, its ranks, and prefetchers."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import cast

import psutil

from orchestrator.runs.records.messages import Outcome
from orchestrator.system.threads import start_thread
from trainers.session.link import Report
from trainers.session.signals import SHOW_STACKS_SIGNAL
from trainers.worker import guard
from trainers.worker.endings import is_failure
from trainers.worker.guard import is_alive

_EXIT_WAIT_S = 10.0
_SHUTDOWN_SPREAD_S = 0.25  # A shutdown signals one process after another, within about this time.
_SHELLS = ("sh", "bash", "dash", "zsh", "busybox")

_PRINT_STACKS_S = 1.0


class ProcessTree:
    """Runs a command and its descendants under guard.py. `on_output` gets their output, then b"" at its end."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path, on_output: Callable[[bytes], None]
    ) -> None:
        # Nobody has a reason to signal this idle process alone, so its death shows that every process was signalled.
        self._sentinel = subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE, start_new_session=True)
        self._guard = subprocess.Popen(
            [sys.executable, "-P", guard.__file__, *command],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # The guard must survive a signal to the worker's process group, so that it can clean up.
            start_new_session=True,
        )
        self._members: list[psutil.Process] = []
        self._output_reader = start_thread(self._read_output, on_output)

    def exit_code(self) -> int | None:
        """Returns None while the command runs. A death by signal gives 128 plus the signal's number."""
        code = self._guard.poll()
        return code if code is None or code >= 0 else 128 - code

    @property
    def all_got_sigterm(self) -> bool:
        """Returns whether SIGTERM was sent to every process, as happens in a shutdown."""
        return self._sentinel.poll() == -signal.SIGTERM

    def members(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._guard.poll() is None:
                self._members = psutil.Process(self._guard.pid).children(recursive=True)
        return self._members

    def terminate(self) -> None:
        """Sends SIGTERM to the command's shells and to the programs that they started, which may pass it on.

        It sends nothing during a shutdown, since a second SIGTERM would interrupt a script that saves in its handler.
        """
        with suppress(subprocess.TimeoutExpired):
            self._sentinel.wait(_SHUTDOWN_SPREAD_S)
        if self.all_got_sigterm:
            return
        with suppress(psutil.Error):
            for process in _children_through_shells(psutil.Process(self._guard.pid)):
                with suppress(psutil.Error):
                    process.terminate()

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def kill(self) -> None:
        """Kills the processes, and returns once they are gone and their output has been read."""
        self._signal(signal.SIGKILL)  # This is not left to the guard alone, which may itself have been killed.
        if self._guard.stdin:
            self._guard.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(_EXIT_WAIT_S)
        self._sentinel.kill()
        self._sentinel.wait()
        if self._sentinel.stdin:
            self._sentinel.stdin.close()
        self._output_reader.join(_EXIT_WAIT_S)

    def _signal(self, number: int) -> None:
        for process in self.members():
            with suppress(psutil.Error):
                process.send_signal(number)

    def _read_output(self, on_output: Callable[[bytes], None]) -> None:
        with cast(BufferedReader, self._guard.stdout) as pipe:
            while data := pipe.read1(1 << 16):
                on_output(data)
        on_output(b"")


def _children_through_shells(parent: psutil.Process) -> list[psutil.Process]:
    """Returns a process's children and, for each child that is a shell, that child's children in the same way."""
    children = parent.children()
    for child in list(children):
        with suppress(psutil.Error):
            children += _children_through_shells(child) if Path(child.exe()).name in _SHELLS else []
    return children


def files_being_written(processes: Sequence[psutil.Process]) -> set[Path]:
    """Returns the files that the processes have open for writing. Where the mode is unknown, every open file counts."""
    paths: set[Path] = set()
    for process in processes:
        with suppress(psutil.Error, OSError):
            paths |= {Path(file.path) for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return paths


def host_oom_kills() -> int:
    """Returns how many processes the kernel has killed for lack of memory, or 0 if that is unknown.

    The count is this container's if its cgroup keeps one, and otherwise the whole host's.
    """
    for file in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat"):
        with suppress(OSError, KeyError, ValueError):
            return int(dict(line.split() for line in Path(file).read_text().splitlines())["oom_kill"])
    return 0


class NodeRanks:
    """Tracks the processes on this node that have opened a session, and how each has ended."""

    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process | None] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._dead: set[int] = set()
        self.world_size = 0  # This counts the ranks on all nodes.
        self.training = False

    def apply_report(self, report: Report) -> None:
        if report.pid is not None:
            self.world_size = report.ranks
            self._processes[report.rank] = None
            self._outcomes.pop(report.rank, None)
            self._dead.discard(report.rank)
            with suppress(psutil.Error):
                self._processes[report.rank] = psutil.Process(report.pid)
        self.training |= report.begun
        if report.outcome:
            self._outcomes[report.rank] = report.outcome

    def poll(self) -> None:
        """Notes which ranks have died.

        Call it before reading the reports, so that a rank which reports and then exits never counts as vanished.
        """
        self._dead = {rank for rank, process in self._processes.items() if not (process and is_alive(process))}

    def show_stacks(self) -> None:
        """Asks each running rank to print its stack traces."""
        for rank, process in self._processes.items():
            if process and rank not in self._outcomes:
                with suppress(psutil.Error):
                    process.send_signal(SHOW_STACKS_SIGNAL)
                time.sleep(_PRINT_STACKS_S)  # The ranks print one at a time, or their lines would mix.

    def any_dead(self) -> bool:
        return not all(process and is_alive(process) for process in self._processes.values())

    @property
    def joined_count(self) -> int:
        return len(self._processes)

    @property
    def any_running(self) -> bool:
        """Returns whether any rank has yet to report its outcome."""
        return bool(self._processes.keys() - self._outcomes.keys())

    @property
    def outcomes(self) -> list[Outcome]:
        return list(self._outcomes.values())

    @property
    def vanished(self) -> bool:
        """Returns whether a rank has died without reporting an outcome."""
        return bool(self._dead - self._outcomes.keys())

    @property
    def any_failed(self) -> bool:
        return self.vanished or any(map(is_failure, self._outcomes.values()))


def prefetch_processes(worker: psutil.Process) -> list[psutil.Process]:
    """Returns the worker's prefetch processes.

    The machine's set-up leaves other child processes too, whose regular work must not be mistaken for a download.
    """
    prefetchers = []
    for child in worker.children():
        with suppress(psutil.Error):
            prefetchers += [child] if "trainers.worker.prefetch" in child.cmdline() else []
    return prefetchers


def written_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.io_counters().write_chars)
    return 0
