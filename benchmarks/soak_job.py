"""Provides the training job that soak.py kills. Losing any part of its state changes the result."""

from pathlib import Path

import torch
import torch.distributed as dist
import xxhash
from soak import DELETING, KEEP, RANKS, RESTORING, RUN, SAVING, TRAINING, Job
from torch import nn

from orchestrator.storage.open import open_store
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.state import Piece, State

SAVE_EVERY = 3


class Network:
    """A small model in which each rank keeps Adam's moments for its own slice of the weights, as ZeRO does."""

    def __init__(self, width: int, rank: int) -> None:
        torch.manual_seed(0)
        self.width, self.rank = width, rank
        self.model = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, width)
        )
        self.moments = {name: torch.zeros(2, weight.numel() // RANKS) for name, weight in self.model.named_parameters()}
        self.loss_sum = 0.0
        torch.manual_seed(1 + rank)

    def state(self) -> State:
        pieces = []
        for name, weight in self.model.named_parameters():
            pieces.append(Piece(name, weight))
            for order, moment in enumerate(self.moments[name]):
                pieces.append(Piece(f"{name}/moment{order}", moment, weight.shape, self.rank * len(moment), "sharded"))
        volatile = [*self.model.named_buffers(), ("random", torch.get_rng_state())]
        return State(
            pieces, {"loss_sum": self.loss_sum}, [Piece(*named_tensor, kind="rank") for named_tensor in volatile]
        )

    def backward(self) -> None:
        batch = torch.randn(8, self.width)
        loss = (self.model(batch) - batch.roll(1, 1)).square().mean()
        loss.backward()
        for tensor in (loss.detach(), *(weight.grad for weight in self.model.parameters())):
            dist.all_reduce(tensor)
        self.loss_sum += loss.item()

    @torch.no_grad()
    def update(self) -> None:
        for name, weight in self.model.named_parameters():
            mean, square = self.moments[name]
            gradient = weight.grad.view(RANKS, -1)[self.rank]
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square(), 0.01)
            slices = list(weight.view(RANKS, -1))
            dist.all_gather(slices, slices[self.rank].addcdiv(mean, square.sqrt() + 1e-8, value=-1e-4))
            weight.grad = None

    def digest(self) -> str:
        state, total = self.state(), xxhash.xxh3_128(self.loss_sum.hex().encode())
        for piece in (*state.pieces, *state.volatile):
            total.update(piece.tensor.numpy().tobytes())
        return total.hexdigest()


def train(job: Job, rank: int) -> None:
    dist.init_process_group("gloo", f"file://{job.folder}/{job.attempt}", rank=rank, world_size=RANKS)
    network = Network(job.width, rank)
    if job.store:
        train_and_save(job, network)
    else:
        for _ in range(job.last_step):
            network.backward()
            network.update()
    Path(job.folder, f"{job.attempt}.{rank}.digest").write_text(network.digest())
    dist.barrier()
    dist.destroy_process_group()


def train_and_save(job: Job, network: Network) -> None:
    def report(phase: int) -> None:
        if network.rank == 0:
            job.phase.value = phase

    def on_commit(manifest) -> None:
        job.committed.value = max(job.committed.value, manifest.step)
        report(DELETING)

    store = open_store(job.store)
    store.folders(f"{RUN}/")  # This opens the connection, so that kills hit the engine and not boto3's start-up.
    engine = Checkpointer(store, RUN, job.attempt, keep=KEEP, on_commit=on_commit)
    report(RESTORING)
    engine.prefetch()
    state = network.state()
    if restored := engine.restore(state):
        network.loss_sum = restored.extra["loss_sum"]
        torch.set_rng_state(state.volatile[-1].tensor)
    job.restored.value = start = restored.step if restored else 0
    engine.warm(state)
    for step in range(start + 1, job.last_step + 1):
        if engine.wait(0):
            report(TRAINING)
        network.backward()
        engine.before_update()
        network.update()
        if step % SAVE_EVERY == 0 and engine.save(step, network.state()):
            report(SAVING)
    engine.save_durably(job.last_step, network.state(), retry_timeout_s=60)
