"""How training is divided among ranks. The planner, the policy and the trainer all ask this one type."""

from dataclasses import dataclass
from typing import Literal, Self

from orchestrator.runs.records.offers import ExecutionConfig


@dataclass(frozen=True)
class ParallelLayout:
    """Which part of a batch each rank works on, and which parts of the training state it holds.

    Data parallelism is the only dimension, so every rank has its own share of the batch. Code that divides a batch
    must still use `data_parallel_size` and `data_parallel_rank`, which another dimension would set apart from `ranks`.
    """

    ranks: int = 1
    zero_stage: Literal[0, 2, 3] = 0  # At stage 0, every rank holds the whole training state.
    offloads_optimizer: bool = False  # The optimizer's state and the gradients are kept in host RAM.

    @classmethod
    def of(cls, execution: ExecutionConfig, ranks: int = 1) -> Self:
        """Returns the layout of an execution config. What is sharded or offloaded does not depend on `ranks`."""
        return cls(ranks, execution.zero_stage, execution.offload)

    @classmethod
    def choices(cls, ranks: int) -> list[Self]:
        """Returns every layout that the trainer can run on this many ranks, from the least sharded to the most."""
        return [cls(ranks), cls(ranks, 2), cls(ranks, 3), cls(ranks, 2, True), cls(ranks, 3, True)]

    def applied_to(self, execution: ExecutionConfig) -> ExecutionConfig:
        return execution.replace(zero_stage=self.zero_stage, offload=self.offloads_optimizer)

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
        return self.data_parallel_size if self.shards_optimizer else 1

    @property
    def data_parallel_size(self) -> int:
        """The number of shares into which a global batch is divided."""
        return self.ranks

    def data_parallel_rank(self, rank: int) -> int:
        """Returns which share of a global batch the process with this global rank works on."""
        return rank % self.data_parallel_size

    @property
    def sharding_order(self) -> tuple[bool, int]:
        """A key for sorting layouts. On the same ranks, a greater key leaves less on each GPU."""
        return self.offloads_optimizer, self.zero_stage

    @property
    def description(self) -> str:
        """The layout as users see it, such as "ZeRO-3, offload". It is empty for plain data parallelism."""
        parts = [f"ZeRO-{self.zero_stage}"] if self.uses_deepspeed else []
        return ", ".join([*parts, "offload"] if self.offloads_optimizer else parts)
