"""Exposes AdamW's moments by parameter name and element range, however an engine has laid the weights out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainers.checkpoint.index import Kind, TensorInfo
from trainers.checkpoint.state import Piece

MOMENTS = ("exp_avg", "exp_avg_sq")
ParamGroups = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Shard:
    """The elements [offset, offset + size) of a parameter.

    They lie at `start` in `flat`, which the optimizer updates.
    """

    name: str
    shape: Sequence[int]
    flat: torch.Tensor
    start: int
    size: int
    offset: int
    kind: Kind

    def view_in(self, like_flat: torch.Tensor) -> torch.Tensor:
        """Returns a view of this shard's elements in a tensor that is laid out like `flat`."""
        return like_flat.detach() if self.kind == "replicated" else like_flat.detach().narrow(0, self.start, self.size)

    def piece(self, prefix: str, tensor: torch.Tensor) -> Piece:
        return Piece(prefix + self.name, tensor, self.shape, self.offset, self.kind)


class AdamWState(ABC):
    """An AdamW optimizer whose state can be saved and restored as pieces of a checkpoint."""

    optimizer: torch.optim.Optimizer

    @abstractmethod
    def allocate(self, flat_tensors: Iterable[torch.Tensor], shards: Sequence[Shard], tables: set[str]) -> None:
        """Allocates the state now, since an optimizer would do so at its first step, too late for a restore.

        `tables` names the embedding tables, which get gradients in only a few rows.
        """

    @abstractmethod
    def pieces(self) -> list[Piece]: ...

    def expect(self, saved: Mapping[str, TensorInfo]) -> None:  # noqa: B027
        """Until `after_restore` is called, makes `pieces` match what a checkpoint with these tensors can fill."""

    @abstractmethod
    def after_restore(self, updates: int) -> None:
        """Resumes from what was written into `pieces`, after this many updates."""


class AdamWState32bit(AdamWState):
    """AdamW's state with fp32 moments, on PyTorch's fused kernel."""

    def __init__(self, groups: ParamGroups, betas: tuple[float, float]) -> None:
        self.optimizer = torch.optim.AdamW(groups, lr=0.0, betas=betas, fused=True)

    def allocate(self, flat_tensors: Iterable[torch.Tensor], shards: Sequence[Shard], tables: set[str]) -> None:
        self._shards = shards
        for flat in flat_tensors:
            step = torch.zeros((), dtype=torch.float32, device=flat.device)
            self.optimizer.state[flat] = {"step": step} | {name: torch.zeros_like(flat) for name in MOMENTS}

    def pieces(self) -> list[Piece]:
        state = self.optimizer.state
        return [
            shard.piece(f"{moment}/", shard.view_in(state[shard.flat][moment]))
            for moment in MOMENTS
            for shard in self._shards
        ]

    def after_restore(self, updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)
