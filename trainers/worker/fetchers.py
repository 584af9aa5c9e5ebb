"""Find the processes that download a job's inputs beside its worker."""

from contextlib import suppress

import psutil


def fetchers(worker: psutil.Process) -> list[psutil.Process]:
    """The machine's set-up leaves other children too, whose regular work must not pass for a download."""
    found = []
    for child in worker.children():
        with suppress(psutil.Error):
            found += [child] if "trainers.worker.prefetch" in child.cmdline() else []
    return found


def written_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.io_counters().write_chars)
    return 0
