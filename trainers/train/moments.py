"""AdamW's state, by parameter name and range, however an engine has laid the weights out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainers.checkpoint.index import Kind, TensorInfo
from trainers.checkpoint.state import Piece

MOMENTS = ("exp_avg", "exp_avg_sq")
Groups = list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Share:
    """Elements [offset, offset + size) of a parameter, which lie at `start` in one of the optimizer's tensors."""

    name: str
    shape: Sequence[int]
    flat: torch.Tensor
    start: int
    size: int
    offset: int
    kind: Kind

    def within(self, like_flat: torch.Tensor) -> torch.Tensor:
        return like_flat.detach() if self.kind == "replicated" else like_flat.detach().narrow(0, self.start, self.size)

    def piece(self, prefix: str, tensor: torch.Tensor) -> Piece:
        return Piece(prefix + self.name, tensor, self.shape, self.offset, self.kind)


class Moments(ABC):
    optimizer: torch.optim.Optimizer

    @abstractmethod
    def allocate(self, flats: Iterable[torch.Tensor], shares: Sequence[Share], tables: set[str]) -> None:
        """An optimizer would do so at its first step, too late to restore into. `tables` get gradients in few rows."""

    @abstractmethod
    def pieces(self) -> list[Piece]: ...

    def expect(self, saved: Mapping[str, TensorInfo]) -> None:  # noqa: B027
        """Until `restored`, `pieces` are those that a checkpoint with these tensors can fill."""

    @abstractmethod
    def restored(self, updates: int) -> None: ...


class WideMoments(Moments):
    """In fp32, for PyTorch's fused AdamW."""

    def __init__(self, groups: Groups, betas: tuple[float, float]) -> None:
        self.optimizer = torch.optim.AdamW(groups, lr=0.0, betas=betas, fused=True)

    def allocate(self, flats: Iterable[torch.Tensor], shares: Sequence[Share], tables: set[str]) -> None:
        self._shares = shares
        for flat in flats:
            step = torch.zeros((), dtype=torch.float32, device=flat.device)
            self.optimizer.state[flat] = {"step": step} | {name: torch.zeros_like(flat) for name in MOMENTS}

    def pieces(self) -> list[Piece]:
        state = self.optimizer.state
        return [s.piece(f"{moment}/", s.within(state[s.flat][moment])) for moment in MOMENTS for s in self._shares]

    def restored(self, updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)
