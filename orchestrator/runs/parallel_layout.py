"""How training is divided among ranks. The planner, the policy and the trainer all ask this one type."""

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self

from orchestrator.runs.records.offers import ExecutionConfig

_Stage = Literal[0, 2, 3]
_SHARDINGS: tuple[tuple[_Stage, bool], ...] = ((0, False), (2, False), (3, False), (2, True), (3, True))


@dataclass(frozen=True)
class ParallelLayout:
    """Which part of a batch each rank works on, and which parts of the training state it holds.

    Neighbouring ranks form groups of `context_parallel`. Each group has a share of the batch, and each of its ranks a
    stretch of those tokens. Gradients are averaged and state is sharded over all ranks, whatever the groups.
    """

    ranks: int = 1
    zero_stage: _Stage = 0  # At stage 0, every rank holds the whole training state.
    offloads_optimizer: bool = False  # The optimizer's state and the gradients are kept in host RAM.
    context_parallel: int = 1

    @staticmethod
    def of(execution: ExecutionConfig, ranks: int = 1) -> "ParallelLayout":
        """Returns the layout of an execution config. What is sharded or offloaded does not depend on `ranks`."""
        return _shared_layout(ranks, execution.zero_stage, execution.offload, execution.context_parallel)

    @classmethod
    def choices(cls, ranks: int, context_parallel: int = 1) -> list[Self]:
        """Returns every layout that the trainer can run on this many ranks, from the least sharded to the most."""
        return [cls(ranks, stage, offloads, context_parallel) for stage, offloads in _SHARDINGS]

    def applied_to(self, execution: ExecutionConfig) -> ExecutionConfig:
        return execution.replace(
            zero_stage=self.zero_stage, offload=self.offloads_optimizer, context_parallel=self.context_parallel
        )

    @property
    def uses_deepspeed(self) -> bool:
        """Whether DeepSpeed runs the training. It holds weights in the compute precision, and so needs no autocast."""
        return self.zero_stage > 0

    @property
    def shards_optimizer(self) -> bool:
        return self.zero_stage >= 1

    @property
    def shards_gradients(self) -> bool:
        return self.zero_stage >= 2

    @property
    def shards_parameters(self) -> bool:
        return self.zero_stage >= 3

    @property
    def shard_count(self) -> int:
        """The number of parts into which sharded state is divided. It is 1 if nothing is sharded."""
        return self.ranks if self.shards_optimizer else 1

    @property
    def data_parallel_size(self) -> int:
        """The number of shares into which a global batch is divided."""
        return self.ranks // self.context_parallel

    def data_parallel_rank(self, rank: int) -> int:
        """Returns which share of a global batch the process with this global rank works on."""
        return rank // self.context_parallel

    def context_rank(self, rank: int) -> int:
        """Returns which stretch of its group's tokens the process with this global rank works on."""
        return rank % self.context_parallel

    @property
    def sharding_order(self) -> tuple[bool, int]:
        """A key for sorting layouts. On the same ranks, a greater key leaves less on each GPU."""
        return self.offloads_optimizer, self.zero_stage

    @property
    def description(self) -> str:
        """The layout as users see it, such as "ZeRO-3, offload". It is empty for plain data parallelism."""
        parts = [f"ZeRO-{self.zero_stage}"] if self.uses_deepspeed else []
        parts += ["offload"] * self.offloads_optimizer
        return ", ".join(parts + [f"{self.context_parallel} GPUs a sequence"] * (self.context_parallel > 1))


_shared_layout = cache(ParallelLayout)  # A plan asks for the same few layouts tens of thousands of times.


def savings(execution: ExecutionConfig) -> tuple[Any, ...]:
    """Returns how far a config goes in each of the costlier ways to save GPU memory. Greater saves more."""
    layout = ParallelLayout.of(execution)
    return layout.sharding_order, layout.context_parallel, execution.tiled_mlp, execution.activation_offload


def saves_more(new: ExecutionConfig, old: ExecutionConfig) -> bool:
    """Returns whether `new` goes further in one of those ways, and as far in all the others."""
    return savings(new) != savings(old) and all(map(operator.ge, savings(new), savings(old)))
