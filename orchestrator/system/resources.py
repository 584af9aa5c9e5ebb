"""The cores and the memory that this process may use. In a container, the system itself reports those of the host."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and then v1, these name the limit's file, the usage's file, and the kinds of usage that the kernel
# cannot drop as it does a cache. Pinned memory counts as shmem.
_MEMORY_FILES = (
    ("memory.max", "memory.stat", "anon|shmem"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss|total_shmem"),
)
_CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def available_bytes(cgroup: Path = CGROUP) -> int:
    available = int(psutil.virtual_memory().available)
    for limit, stat, fields in _MEMORY_FILES:
        with suppress(OSError, ValueError):  # The file is missing, or the limit is "max".
            used = re.findall(rf"^(?:{fields}) (\d+)$", (cgroup / stat).read_text(), re.MULTILINE)
            available = min(available, int((cgroup / limit).read_text()) - sum(map(int, used)))
    return max(available, 0)


def total_bytes(cgroup: Path = CGROUP) -> int:
    total = int(psutil.virtual_memory().total)
    for limit, _, _ in _MEMORY_FILES:
        with suppress(OSError, ValueError):
            total = min(total, int((cgroup / limit).read_text()))
    return total


def cores(cgroup: Path = CGROUP) -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / file).read_text() for file in files).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count
