"""The interface through which the loop trains on any parallel layout, and its implementation without sharding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.checkpoint.state import Piece
from trainers.train.batches import MicroBatch
from trainers.train.hardware import Hardware
from trainers.train.modeling.build import trained_parameters, untied_embeddings
from trainers.train.modeling.loss import NextTokenLoss
from trainers.train.optimizer.adamw import make_adamw
from trainers.train.optimizer.state import AdamWState, Shard

WEIGHTS_PREFIX = "weights/"  # This prefixes a weight's name in a checkpoint. Each moment has its own name as a prefix.
FIRST_LOSS_SCALE_POWER = 16
LOSS_SCALE_WINDOW = 1000  # The scale doubles after this many steps without an overflow.


class OptimizerCounters(NamedTuple):
    """The optimizer's state beyond its tensors."""

    updates: int = 0  # This is lower than the step count if fp16 overflowed.
    loss_scale: float | None = None
    steps_since_overflow: int = 0


class Engine(ABC):
    """A model with its optimizer. All methods but `pieces` and `counters` are collective.

    Every engine stores the same tensors, so a checkpoint of one can be restored by another.
    """

    model: NextTokenLoss
    optimizer_state: AdamWState
    _shards: list[Shard]  # These are the parts of the parameters that this rank updates.

    @abstractmethod
    def forward(self, batch: MicroBatch) -> torch.Tensor:
        """Returns the micro-batch's summed loss."""

    @abstractmethod
    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        """Adds the gradient of `weight` times the summed loss, and returns that loss. Ranks' gradients are averaged."""

    @abstractmethod
    def update(self) -> float:
        """Clips, applies and clears the gradients, and returns their norm.

        If it is not finite, no weight has changed.
        """

    @abstractmethod
    def counters(self) -> OptimizerCounters: ...

    @abstractmethod
    def after_restore(self, counters: OptimizerCounters) -> None:
        """Resumes from these counters, and from the tensors that were just written into `pieces`."""

    @abstractmethod
    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the trained weights in fp32, one at a time."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer_state.optimizer

    def pieces(self) -> list[Piece]:
        """Returns this rank's weights and moments as views, which a checkpoint reads from or writes into."""
        return [
            shard.piece(WEIGHTS_PREFIX, shard.view_in(shard.flat.data)) for shard in self._shards
        ] + self.optimizer_state.pieces()

    def set_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate


@contextmanager
def evaluation_mode(engine: Engine) -> Iterator[None]:
    """Puts the model in evaluation mode, with no gradients."""
    was_training = engine.model.training
    engine.model.eval()
    with torch.no_grad():
        yield
    engine.model.train(was_training)


class DataParallelEngine(Engine):
    """Trains in one process, or with PyTorch's DistributedDataParallel (DDP). Every rank holds everything."""

    def __init__(self, model: NextTokenLoss, recipe: Recipe, execution: ExecutionConfig, hardware: Hardware) -> None:
        self.model = model
        self._parameters = trained_parameters(model)
        for parameter in self._parameters.values():
            # A loaded weight can be a transposed view, or lie in its file at an alignment that changes BLAS's sums.
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        self._wrapped: Any = _distribute(model, hardware) if hardware.ranks > 1 else model
        self.optimizer_state = make_adamw(self._parameters.values(), recipe)
        self._shards = [Shard(name, p.shape, p, 0, p.numel(), 0, "replicated") for name, p in self._parameters.items()]
        self.optimizer_state.allocate(self._parameters.values(), self._shards, untied_embeddings(model))
        self._scaler = torch.amp.GradScaler(
            hardware.device.type,
            init_scale=2.0**FIRST_LOSS_SCALE_POWER,
            growth_interval=LOSS_SCALE_WINDOW,
            enabled=execution.precision == "fp16",
        )
        self._max_norm = recipe.train.max_grad_norm or math.inf
        self._updates = 0

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        loss: torch.Tensor = self.model(batch)
        return loss

    def accumulate(self, batch: MicroBatch, weight: float, *, last: bool) -> torch.Tensor:
        with nullcontext() if last or self._wrapped is self.model else self._wrapped.no_sync():
            loss: torch.Tensor = self._wrapped(batch)
            torch.autograd.backward(self._scaler.scale(loss * weight))
        return loss.detach()

    def update(self) -> float:
        for parameter in self._parameters.values():
            # AdamW would skip the parameter, whose step count would then fall behind the stored count.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._scaler.unscale_(self.optimizer)
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm, foreach=True))
        if math.isfinite(norm):
            self.optimizer.step()
            self._updates += 1
        self._scaler.update()
        # DDP's gradients are views of its buckets: freeing them would only make a second copy.
        self.optimizer.zero_grad(set_to_none=self._wrapped is self.model)
        return norm

    def counters(self) -> OptimizerCounters:
        scaler = self._scaler.state_dict()
        return OptimizerCounters(self._updates, scaler.get("scale"), scaler.get("_growth_tracker", 0))

    def after_restore(self, counters: OptimizerCounters) -> None:
        self._updates = counters.updates
        self.optimizer_state.after_restore(counters.updates)
        if counters.loss_scale:
            saved = {"scale": counters.loss_scale, "_growth_tracker": counters.steps_since_overflow}
            self._scaler.load_state_dict(self._scaler.state_dict() | saved)

    def whole_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, parameter.data) for name, parameter in self._parameters.items())


def _distribute(model: NextTokenLoss, hardware: Hardware) -> Any:
    # DDP turns gradients that exist into views of its buckets. Otherwise a process's first step would hold them twice,
    # and would average them with other rounding than its later steps.
    for parameter in trained_parameters(model).values():
        parameter.grad = torch.zeros_like(parameter)
    # Left alone, DDP rearranges its buckets after a process's first step. With three ranks or more that changes
    # the order of the sums, so a resumed run would get other bits. Looking for unused parameters turns it off.
    settings = DistributedDataParallelKwargs(
        find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
    )
    accelerator = Accelerator(cpu=hardware.device.type == "cpu", mixed_precision="no", kwargs_handlers=[settings])
    return accelerator.prepare(model)
