"""Describes training state as the checkpoint engine sees it: named ranges of live tensors, and some JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from orchestrator.checkpoints.manifest import Manifest
from orchestrator.messages.errors import OrchError
from trainers.checkpoint.index import Kind, TensorInfo


@dataclass(frozen=True, eq=False)
class Piece:
    """Wraps a live, contiguous tensor that holds the elements from `offset` on of a flattened tensor of `shape`.

    Every rank holds the same "replicated" pieces, its own range of each "sharded" piece, and "rank" pieces that mean
    nothing to another rank. Elements past the end of `shape` are padding.
    """

    name: str
    tensor: torch.Tensor
    shape: Sequence[int] | None = None  # The default is the tensor's own shape.
    offset: int = 0
    kind: Kind = "replicated"

    def __post_init__(self) -> None:
        if self.tensor.is_meta or self.tensor.is_sparse or not self.tensor.is_contiguous():
            raise OrchError(f"Cannot checkpoint {self.name}: it is not a dense, contiguous tensor in memory.")
        # A parameter's `.data` can be swapped at any time, as ZeRO-3 does in every forward pass.
        object.__setattr__(self, "tensor", self.tensor.detach())

    @property
    def full_shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape if self.shape is None else self.shape)

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(dtype=str(self.tensor.dtype).removeprefix("torch."), shape=self.full_shape, kind=self.kind)

    @property
    def stop(self) -> int:
        """Returns the end of this piece's range in the flattened tensor, without padding."""
        return max(self.offset, min(self.offset + self.tensor.numel(), math.prod(self.full_shape)))


@dataclass(frozen=True, eq=False)
class State:
    """Holds everything that one rank saves in a checkpoint."""

    pieces: Sequence[Piece]  # Only the optimizer changes these pieces, after `before_update`.
    extra: Any = field(default_factory=dict)  # This value must be JSON, and the same on all ranks.
    volatile: Sequence[Piece] = ()  # A forward pass changes these pieces, so `save` copies them at once.


@dataclass(frozen=True)
class SavedState:
    """Describes what a checkpoint holds, for a caller that must allocate its state before it can be restored."""

    step: int
    extra: Any
    tensors: Mapping[str, TensorInfo]


@dataclass(frozen=True)
class RestoredState:
    step: int
    extra: Any
    same_ranks: bool  # If the ranks differ from those that saved, the "rank" pieces were left as they were.
    manifest: Manifest
