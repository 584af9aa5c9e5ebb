"""Tells whether a process on this computer still runs, ends a group of them, and keeps the computer awake."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def process_start_time(process: psutil.Process) -> float:
    """Returns when the process started. On Linux this counts from the boot, whose date moves if the clock is set."""
    return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)


def find_process(pid: int, started_at: float) -> psutil.Process | None:
    """Returns the process, or None if it has ended. The start time guards against a reused process id."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process if abs(process_start_time(process) - started_at) < 2 and is_alive(process) else None
    return None


@contextmanager
def process_group(command: Sequence[object], **options: Any) -> Iterator["subprocess.Popen[Any]"]:
    """Starts a program with `Popen`'s options. When the block ends, the program and all that it started are killed."""
    group: dict[str, Any] = {"process_group": 0} if os.name == "posix" else {}
    with subprocess.Popen(list(map(str, command)), **options | group) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL) if group else process.kill()


@contextmanager
def staying_awake() -> Iterator[None]:
    """Keeps a Mac from idle sleep. Closing its lid still puts it to sleep."""
    if not shutil.which("caffeinate"):
        yield
        return
    with subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()
