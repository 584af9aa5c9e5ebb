"""The tree of processes that a worker starts."""

import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import cast

import psutil

from orchestrator.system.threads import start_thread
from trainers.worker import guard

_EXIT_WAIT_S = 10.0
_SHUTDOWN_SPREAD_S = 0.25  # A shutdown signals one process after another.
_SHELLS = ("sh", "bash", "dash", "zsh", "busybox")


class Tree:
    """A command and its descendants, under a guard. `on_output` gets their output, then b"" at its end."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path, on_output: Callable[[bytes], None]
    ) -> None:
        # Nobody has a reason to signal this idle process alone, so its death shows that all were signalled.
        self._canary = subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE, start_new_session=True)
        self._guard = subprocess.Popen(
            [sys.executable, "-P", guard.__file__, *command],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that it survives a signal to the worker's group, and can clean up.
        )
        self._seen: list[psutil.Process] = []
        self._pump = start_thread(self._read, on_output)

    def exit_code(self) -> int | None:
        """None while it runs. A death by signal is 128 plus its number."""
        code = self._guard.poll()
        return code if code is None or code >= 0 else 128 - code

    @property
    def all_got_sigterm(self) -> bool:
        """Whether SIGTERM was sent to every process, as a shutdown does."""
        return self._canary.poll() == -signal.SIGTERM

    def members(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._guard.poll() is None:
                self._seen = psutil.Process(self._guard.pid).children(recursive=True)
        return self._seen

    def terminate(self) -> None:
        """Sends SIGTERM to the shells and what they started, which pass it on as they see fit.

        It sends none in a shutdown, since a second one would interrupt a script that saves in its handler.
        """
        with suppress(subprocess.TimeoutExpired):
            self._canary.wait(_SHUTDOWN_SPREAD_S)
        if self.all_got_sigterm:
            return
        with suppress(psutil.Error):
            for process in _through_shells(psutil.Process(self._guard.pid)):
                with suppress(psutil.Error):
                    process.terminate()

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def kill(self) -> None:
        """Returns once they are gone and their output has been read."""
        self._signal(signal.SIGKILL)  # Not left to the guard alone, which may itself have been killed.
        if self._guard.stdin:
            self._guard.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(_EXIT_WAIT_S)
        self._canary.kill()
        self._canary.wait()
        if self._canary.stdin:
            self._canary.stdin.close()
        self._pump.join(_EXIT_WAIT_S)

    def _signal(self, number: int) -> None:
        for process in self.members():
            with suppress(psutil.Error):
                process.send_signal(number)

    def _read(self, on_output: Callable[[bytes], None]) -> None:
        with cast(BufferedReader, self._guard.stdout) as pipe:
            while data := pipe.read1(1 << 16):
                on_output(data)
        on_output(b"")


def _through_shells(parent: psutil.Process) -> list[psutil.Process]:
    found = parent.children()
    for child in list(found):
        with suppress(psutil.Error):
            found += _through_shells(child) if Path(child.exe()).name in _SHELLS else []
    return found


def files_being_written(processes: Sequence[psutil.Process]) -> set[Path]:
    """Where the system does not tell how a file was opened, every open file counts."""
    paths: set[Path] = set()
    for process in processes:
        with suppress(psutil.Error, OSError):
            paths |= {Path(file.path) for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return paths


def host_oom_kills() -> int:
    """How many processes the kernel has killed for memory, in this container if it counts them. 0 if unknown."""
    for file in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat"):
        with suppress(OSError, KeyError, ValueError):
            return int(dict(line.split() for line in Path(file).read_text().splitlines())["oom_kill"])
    return 0
