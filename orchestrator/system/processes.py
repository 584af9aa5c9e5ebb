"""Whether a process on this computer still runs, and keeping this one running."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def start_of(process: psutil.Process) -> float:
    """Linux counts it from the boot, whose date moves when the clock is set. So there it is left relative."""
    return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)


def process_of(pid: int, started_at: float) -> psutil.Process | None:
    """None once it has ended. The start time guards against a process id that has been given out again."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process if abs(start_of(process) - started_at) < 2 and is_alive(process) else None
    return None


@contextmanager
def staying_awake() -> Iterator[None]:
    """Keep a Mac from idle sleep. Closing its lid still puts it to sleep."""
    if not shutil.which("caffeinate"):
        yield
        return
    with subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL) as holder:
        try:
            yield
        finally:
            holder.terminate()
