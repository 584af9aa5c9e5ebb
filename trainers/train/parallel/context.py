"""Context parallelism, in which several ranks each hold a stretch of the same row of tokens.

Only the layers that mix tokens need the whole row. Around those the ranks trade tokens for heads, so that each has
every token of some heads (Ulysses, arXiv 2309.14509).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from orchestrator.runs.parallel_layout import ParallelLayout


@dataclass(frozen=True)
class ContextGroup:
    """The ranks that share a row. In a group of one, no method communicates or copies."""

    size: int = 1
    rank: int = 0  # This is the process's rank within the group.
    process_group: Any = None

    def own(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """Returns this rank's equal part of a tensor that every rank has whole."""
        return tensor if self.size == 1 else tensor.chunk(self.size, dim)[self.rank]

    def whole(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """Returns all the ranks' parts joined, with no gradient."""
        if self.size == 1:
            return part
        parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, part.contiguous(), self.process_group)
        return torch.cat(parts, dim)

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        """Returns the sum over the ranks, with no gradient."""
        if self.size == 1:
            return value.detach()
        dist.all_reduce(total := value.detach().clone(), group=self.process_group)
        return total

    def split_by_head(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turns [own tokens, all heads, ...] into [all tokens, own heads, ...].

        Key heads that do not divide among the ranks are repeated, so that each rank gets those of its query heads.
        """
        if self.size == 1:
            return tensor
        if (copies := self.size // math.gcd(self.size, tensor.shape[1])) > 1:
            tensor = tensor.repeat_interleave(copies, 1)
        return self._exchange(torch.unflatten(tensor, 1, (self.size, -1)).transpose(0, 1)).flatten(0, 1)

    def split_by_token(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turns [all tokens, own heads, ...] into [own tokens, all heads, ...]."""
        if self.size == 1:
            return tensor
        return self._exchange(torch.unflatten(tensor, 0, (self.size, -1))).transpose(0, 1).flatten(1, 2)

    def joint_loss(
        self, loss_function: Callable[[torch.Tensor], torch.Tensor], others: tuple[int, int], own_losses: torch.Tensor
    ) -> torch.Tensor:
        """Returns this rank's share of a function of all the row's token losses.

        `others` counts the losses before and after its own. Each rank gets the gradient of its own tokens, and the
        first gets the whole value, so that both add up over the ranks.
        """
        placed = pad(own_losses, others)
        loss = loss_function(self.sum(placed) + (placed - placed.detach()))
        return loss - loss.detach() if self.rank else loss

    def _exchange(self, parts: torch.Tensor) -> torch.Tensor:
        received: torch.Tensor = _AllToAll.apply(parts, self.process_group)  # type: ignore[no-untyped-call]
        return received


class _AllToAll(torch.autograd.Function):
    """Sends each rank the part with its index, and returns the parts that the ranks sent here. It undoes itself."""

    @staticmethod
    def forward(ctx: Any, parts: torch.Tensor, process_group: Any) -> torch.Tensor:
        ctx.process_group, parts = process_group, parts.contiguous()
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=process_group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllToAll.apply(gradient, ctx.process_group), None  # type: ignore[no-untyped-call]


ALONE = ContextGroup()


def join_context_group(layout: ParallelLayout, rank: int) -> ContextGroup:
    """Returns the group of the process with this global rank. This is collective."""
    if layout.context_parallel == 1:
        return ALONE
    process_group, _ = dist.new_subgroups(layout.context_parallel)  # type: ignore[no-untyped-call]
    return ContextGroup(layout.context_parallel, layout.context_rank(rank), process_group)
