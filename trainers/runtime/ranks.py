"""How the ranks agree: on a vote, or that all go on together or all raise the same error.

Importing this does not import torch: a session opens before it, and one rank never needs it.
"""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from orchestrator.checkpoints.manifest import Damaged
from orchestrator.checkpoints.recovery import NoUsableCheckpoint
from orchestrator.messages.errors import OrchError
from orchestrator.storage.base import StoreDenied, StoreError, StoreFull, StoreUnavailable

# The most specific first. A reply's first byte is its error's position here, or _OK.
_ERRORS = (Damaged, NoUsableCheckpoint, StoreDenied, StoreFull, StoreUnavailable, StoreError, OrchError, Exception)
_OK = 255
_PATIENCE = timedelta(hours=24)  # A rank may export or wait for the store. The worker is what detects a hang.


def distributed() -> Any:
    """`torch.distributed` if several ranks have joined it, else None."""
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


class Ranks:
    """A gloo group of its own, for one thread at a time, so that it never queues behind training's collectives.

    Every call is collective, the constructor too.
    """

    def __init__(self) -> None:
        dist = self._dist = distributed()
        self.rank: int = dist.get_rank() if dist else 0
        self.count: int = dist.get_world_size() if dist else 1
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if dist else None

    def vote(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        """Returns at once, with what waits for the highest that any rank gave for each number."""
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
        """Also a barrier."""
        return bool(self.vote([flag])()[0])

    def each(self, work: Callable[[], bytes | None]) -> list[bytes]:
        """Run `work` on every rank, and give all their results to all."""
        if self.count == 1:
            return [work() or b""]
        failure = None
        try:
            reply = bytes([_OK]) + (work() or b"")
        except Exception as error:
            failure = error
            position = next(at for at, kind in enumerate(_ERRORS) if isinstance(error, kind))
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

    def first(self, work: Callable[[], bytes | None]) -> bytes:
        """Run `work` on rank 0, and give its result to all."""
        return self.each(work if self.rank == 0 else lambda: None)[0]

    def broadcast(self, tensor: Any, source: int) -> None:
        """Only from the training thread: between GPUs it uses training's own, faster group."""
        own_group = tensor.is_cuda and "nccl" in self._dist.get_backend()
        self._dist.broadcast(tensor, source, None if own_group else self._group)

    def _gather(self, data: bytes) -> list[bytes]:
        import torch

        sizes = self.vote([len(data) * (rank == self.rank) for rank in range(self.count)])()
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(padded) for _ in range(self.count)]
        self._dist.all_gather(parts, padded, self._group)
        return [part.numpy()[:size].tobytes() for part, size in zip(parts, sizes, strict=True)]
