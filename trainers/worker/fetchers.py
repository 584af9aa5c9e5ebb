"""Finds the processes that download a job's inputs beside its worker."""

from contextlib import suppress

import psutil


def fetchers(worker: psutil.Process) -> list[psutil.Process]:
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
