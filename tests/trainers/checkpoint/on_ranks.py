"""Runs one rank of test_ranks.py: `python -m tests.trainers.checkpoint.on_ranks ACTION FOLDER ATTEMPT RANK RANKS`."""

import json
import sys
import threading

import torch
import torch.distributed as dist

from orchestrator.messages.errors import OrchError
from orchestrator.storage.base import StoreFull
from orchestrator.storage.folder import FolderStore
from trainers.checkpoint import spans, timing
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.state import Piece, State

SIZE = 10_007


def unsharded_tensors(step):
    """Returns the unsharded tensors of this step."""
    generator = torch.Generator().manual_seed(step)
    return {
        name: torch.randn(size, generator=generator)
        for name, size in [("replicated", 3 * SIZE), ("sharded", SIZE), ("single_element", 1)]
    }


def state_of(step):
    """Returns this rank's state, sharded as ZeRO does it: into equal slices, of which the last ones are padded."""
    rank, ranks, tensors = dist.get_rank(), dist.get_world_size(), unsharded_tensors(step)
    pieces = [Piece("replicated", tensors.pop("replicated"))]
    for name, tensor in tensors.items():
        slice_size = -(-len(tensor) // ranks)
        shard = torch.cat([tensor, torch.zeros(ranks)])[rank * slice_size :][:slice_size].clone()
        pieces.append(Piece(name, shard, tensor.shape, rank * slice_size, "sharded"))
    return State(pieces, {"step": step}, [Piece("per_rank", torch.tensor([step, rank]), kind="rank")])


def restore(folder, run, attempt):
    """Restores the run's latest checkpoint, and returns what this rank observed."""
    state, warnings = state_of(0), []
    engine = Checkpointer(FolderStore(folder), run, attempt, keep=9, on_warning=warnings.append)
    engine.prefetch()
    try:
        restored = engine.restore(state)
    except OrchError as error:
        return {"error": type(error).__name__}
    pairs = zip(state.pieces, state_of(restored.step).pieces, strict=True)
    return {
        "step": restored.step,
        "exact": all(torch.equal(actual.tensor, wanted.tensor) for actual, wanted in pairs),
        "same_ranks": restored.same_ranks,
        "per_rank": state.volatile[0].tensor.tolist(),
        "warnings": warnings,
        "read_bytes": engine.moved_bytes,
    }


def save(folder, attempt):
    """Saves two steps in each of three runs.

    The test later damages one checkpoint of `damaged`, and both of `ruined`.
    """
    for run in ("good", "damaged", "ruined"):
        engine = Checkpointer(FolderStore(folder), run, attempt, keep=9)
        for step in (1, 2):
            engine.save(step, state_of(step), force=True)
            dist.all_reduce(torch.ones(1))  # Training's collectives run beside the engine's.
            engine.before_update()
        engine.wait()
    return {"failing": save_to_failing_store(folder, attempt), "restored": restore(folder, "good", attempt)}


def save_to_failing_store(folder, attempt):
    """Saves while only the last rank's store hangs and then fails, and returns the engine's answers on this rank."""
    timing._CREDIT_S = timing._QUICK_S = 0.0  # The engine then never waits for a save that is under way.
    store, gate = FolderStore(folder), threading.Event()

    def hang_and_fail(key, data):
        gate.wait(300)
        del store.put  # Later calls reach the real method.
        raise StoreFull("The disk is full.")

    if dist.get_rank() == dist.get_world_size() - 1:
        store.put = hang_and_fail
    engine = Checkpointer(store, "failing", attempt, keep=9)
    state = State([Piece("w", torch.ones(10), (10 * dist.get_world_size(),), 10 * dist.get_rank(), "sharded")])
    results = [engine.save(1, state), engine.save(2, state)]
    gate.set()
    results += [engine.wait(), type(engine.error).__name__]
    engine.save_durably(3, state, retry_timeout_s=0)
    return [*results, engine.committed_step]


def restore_all(folder, attempt):
    return {run: restore(folder, run, attempt) for run in ("good", "damaged", "ruined")}


if __name__ == "__main__":
    action, folder, attempt, rank, ranks = sys.argv[1:]
    spans.BLOCK_BYTES, spans.FILE_BYTES = 4096, 16384
    dist.init_process_group("gloo", f"file://{folder}.{attempt}", rank=int(rank), world_size=int(ranks))
    print(json.dumps({"save": save, "restore": restore_all}[action](folder, attempt)), flush=True)
    dist.barrier()
    dist.destroy_process_group()
