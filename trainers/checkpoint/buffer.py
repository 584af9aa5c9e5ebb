"""Allocates the one host buffer that every snapshot reuses, and decides how big it may be."""

import mmap
import os
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from orchestrator.models.footprint import SNAPSHOT_RAM_SHARE
from orchestrator.system import resources
from trainers.checkpoint.planes import Bytes

_TOUCH_BYTES = 16 << 20


def local_ranks() -> int:
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def cores_per_rank() -> int:
    return resources.cores() // local_ranks()


class HostBuffer:
    def __init__(self, limit_bytes: int | None) -> None:
        """Without `limit_bytes`, the buffer may take this rank's part of the memory that can be spared."""
        self._limit_bytes = limit_bytes
        self._pinned = False
        self.memory: Bytes = np.empty(0, np.uint8)

    def reserve(self, size: int, gpu: torch.device | None) -> None:
        """Grows the buffer to `size` bytes, or as near to that as the limit allows."""
        if size <= len(self.memory):
            return
        # Training on the CPU has yet to allocate its activations from the same memory.
        if self._limit_bytes is None:
            self._limit_bytes = int(resources.available_bytes() * (SNAPSHOT_RAM_SHARE if gpu else 0.5)) // local_ranks()
        size = min(size, self._limit_bytes)
        if size <= len(self.memory):
            return
        self.release()
        try:
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError:  # The system refused the memory, so saves will stream from the live tensors.
            self._limit_bytes = 0
            return
        # Huge pages mean fewer page faults, and MADV_DONTFORK avoids new ones after a data loader forks.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with suppress(AttributeError, OSError):
                pages.madvise(getattr(mmap, advice))
        self.memory = np.frombuffer(pages, np.uint8)
        if gpu:  # torch's own pinned allocator would round the size up to a power of two.
            # The device stays set, since going back to a new thread's default, GPU 0, would open a context there.
            torch.cuda.set_device(gpu)
            self._pinned = int(torch.cuda.cudart().cudaHostRegister(self.memory.ctypes.data, size, 0)) == 0  # type: ignore[no-untyped-call]

    def touch(self, until: Callable[[], bool]) -> None:
        """Touches each page, until `until` returns True.

        The first use of a page takes as long as several copies, and that time is better spent before the first save.
        """
        for start in range(0, len(self.memory), _TOUCH_BYTES):
            if until():
                return
            self.memory[start : start + _TOUCH_BYTES : mmap.PAGESIZE].fill(0)

    def release(self) -> None:
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self.memory.ctypes.data)  # type: ignore[no-untyped-call]
        self.memory, self._pinned = np.empty(0, np.uint8), False

    def __del__(self) -> None:
        with suppress(Exception):  # At exit, CUDA may be gone already.
            self.release()
