"""Lets the ranks agree: they vote, or run a task so that all go on together or all raise the same error.

Importing this module does not import torch: a session opens before torch is imported, and a single rank never needs it.
"""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from orchestrator.checkpoints.manifest import Damaged
from orchestrator.checkpoints.recovery import NoUsableCheckpoint
from orchestrator.messages.errors import OrchError
from orchestrator.storage.base import StoreDenied, StoreError, StoreFull, StoreUnavailable

# The most specific error comes first. A reply's first byte is its error's position in this list, or _OK.
_ERRORS = (Damaged, NoUsableCheckpoint, StoreDenied, StoreFull, StoreUnavailable, StoreError, OrchError, Exception)
_OK = 255
# A rank may export or wait for the store for hours. Detecting a hang is the worker's job.
_COLLECTIVE_TIMEOUT = timedelta(hours=24)


def distributed() -> Any:
    """Returns `torch.distributed` if several ranks have joined it, and otherwise None."""
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


class Ranks:
    """Wraps a separate gloo process group, so that its calls never queue behind training's collectives.

    Only one thread may use it at a time. Every call is collective, and so is the constructor.
    """

    def __init__(self) -> None:
        dist = self._dist = distributed()
        self.rank: int = dist.get_rank() if dist else 0
        self.count: int = dist.get_world_size() if dist else 1
        self._group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT) if dist else None

    def vote(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        """Starts a vote, and returns a function that waits for the highest value that any rank gave for each number."""
        if self.count == 1:
            return lambda: list(numbers)
        import torch

        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        work = self._dist.all_reduce(tensor, self._dist.ReduceOp.MAX, self._group, async_op=True)

        def result() -> list[int]:
            work.wait()
            return tensor.tolist()

        return result

    def any(self, flag: bool = False) -> bool:
        """Returns whether any rank passed True. It also serves as a barrier."""
        return bool(self.vote([flag])()[0])

    def run_on_all(self, work: Callable[[], bytes | None]) -> list[bytes]:
        """Runs `work` on every rank, and returns all the results on every rank. If one rank raises, all do."""
        if self.count == 1:
            return [work() or b""]
        failure = None
        try:
            reply = bytes([_OK]) + (work() or b"")
        except Exception as error:
            failure = error
            position = next(index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
            reply = bytes([position]) + str(error).encode(errors="replace")
        replies = self._gather(reply)
        for rank, reply in enumerate(replies):
            if reply[0] == _OK:
                continue
            if failure is not None and rank == self.rank:
                raise failure
            kind, text = _ERRORS[reply[0]], reply[1:].decode()
            raise RuntimeError(f"Rank {rank} failed: {text}") if kind is Exception else kind(text)
        return [reply[1:] for reply in replies]

    def run_on_first(self, work: Callable[[], bytes | None]) -> bytes:
        """Runs `work` on rank 0, and returns its result on every rank."""
        return self.run_on_all(work if self.rank == 0 else lambda: None)[0]

    def broadcast(self, tensor: Any, source: int) -> None:
        """Broadcasts a tensor. Call it only from the training thread, since on GPUs it uses training's faster group."""
        uses_training_group = tensor.is_cuda and "nccl" in self._dist.get_backend()
        self._dist.broadcast(tensor, source, None if uses_training_group else self._group)

    def _gather(self, data: bytes) -> list[bytes]:
        import torch

        sizes = self.vote([len(data) * (rank == self.rank) for rank in range(self.count)])()
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(padded) for _ in range(self.count)]
        self._dist.all_gather(parts, padded, self._group)
        return [part.numpy()[:size].tobytes() for part, size in zip(parts, sizes, strict=True)]
