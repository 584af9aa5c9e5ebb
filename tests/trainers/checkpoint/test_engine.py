"""Tests saving and restoring a checkpoint on one rank."""

import math
import threading
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.integrity import verify
from orchestrator.checkpoints.recovery import NoUsableCheckpoint
from orchestrator.messages.errors import OrchError
from orchestrator.storage.folder import FolderStore
from tests.checkpoints.saves import DAMAGE, FIRST, SECOND, flip_bit, largest_file_key
from tests.trainers.checkpoint.states import RUN, MemoryStore, bits, save_steps, state_of
from trainers.checkpoint import snapshot, spans
from trainers.checkpoint.buffer import HostBuffer
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.reader import read_extra, read_tensors
from trainers.checkpoint.snapshot import Snapshot
from trainers.checkpoint.state import Piece, State


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(spans, "BLOCK_BYTES", 2048)
    monkeypatch.setattr(spans, "FILE_BYTES", 8192)


def engine(store, attempt=FIRST, **options):
    return Checkpointer(store, RUN, attempt, keep=9, **options)


def assorted_state(seed):
    """Returns a state with tensors of many dtypes and layouts, and with values that JSON handles badly."""
    generator = torch.Generator().manual_seed(seed)
    # Read as floats, these bytes include NaNs with many payloads.
    noise = torch.randint(0, 256, (8 * 1500,), dtype=torch.uint8, generator=generator)
    kinds = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64]
    tensors = {str(kind): noise.clone().view(kind) for kind in kinds} | {
        "large": torch.randn(4_500_001, generator=generator),
        "mask": noise > 100,
        "scalar": torch.tensor(float(seed)),
        "empty": torch.zeros(0, 3),
        "a view/é": torch.randn(10, 7, generator=generator)[3:5],
        "one of a column": torch.randn(1, 7, generator=generator)[:, 2],
        "parameter": torch.nn.Parameter(torch.randn(3, 4, generator=generator)),
    }
    extra = {"seed": seed, "best": math.inf, "huge": 2**127, "rate": 0.1 + 0.2, "text": "\ud800é"}
    return State([Piece(name, tensor) for name, tensor in tensors.items()], extra)


def tensor_bytes(tensors):
    """Returns the raw bytes of each tensor by name, whatever its strides."""
    flat = {
        name: tensor.clone(memory_format=torch.contiguous_format).as_strided((tensor.numel(),), (1,))
        for name, tensor in tensors
    }
    return {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in flat.items()}


def test_every_kind_of_tensor_comes_back_bit_for_bit(store):
    first, source, target = engine(store), assorted_state(1), assorted_state(2)
    assert first.restore(target) is None
    first.warm(source)
    assert first.save(5, source)
    assert first.wait()
    restored = engine(store, SECOND).restore(target)
    assert (restored.step, restored.extra, restored.same_ranks) == (5, source.extra, True)
    expected = tensor_bytes((piece.name, piece.tensor) for piece in source.pieces)
    assert tensor_bytes((piece.name, piece.tensor) for piece in target.pieces) == expected
    assert tensor_bytes(read_tensors(store, restored.manifest)) == expected
    assert [tensor.shape for _, tensor in read_tensors(store, restored.manifest, "a view/")] == [(2, 7)]
    assert read_extra(store, restored.manifest) == source.extra
    assert verify(store, restored.manifest) is None
    assert first.uploaded_bytes == first.moved_bytes == restored.manifest.bytes < 0.85 * restored.manifest.raw_bytes


def test_the_first_format_stays_readable():
    store, state = FolderStore(Path(__file__).with_name("format-1")), golden_state()
    (manifest,) = list_checkpoints(store, RUN)
    assert tensor_bytes(read_tensors(store, manifest)) == tensor_bytes(
        (piece.name, piece.tensor) for piece in state.pieces
    )
    assert read_extra(store, manifest) == state.extra


def golden_state():
    """Returns the state that is stored in format-1/, which has one tensor for each encoding.

    It is computed from integers alone, so that it is the same on every computer.
    """
    top = ((torch.arange(400) * 2654435761) % 2**24 + (60 << 24)).int().view(torch.float32)
    tensors = {"top": top, "half": top.repeat(2).bfloat16(), "planes": torch.ones(400), "zstd": torch.arange(200)}
    return State([Piece(name, tensor) for name, tensor in (tensors | {"raw": top[:3]}).items()], {"epoch": 1})


@given(cuts=st.lists(st.lists(st.integers(0, 5000), max_size=4), min_size=2, max_size=2))
def test_a_tensor_that_was_saved_with_one_sharding_restores_with_any_other(cuts):
    def sharded(whole, points):
        edges, padded = sorted([0, *points, 5003]), torch.cat([whole, torch.zeros(3)])
        parts = pairwise(edges)
        return State([Piece("w", padded[start:stop].clone(), (50, 100), start, "sharded") for start, stop in parts])

    store, whole = MemoryStore(), torch.arange(5000.0)
    target = sharded(torch.zeros(5000), cuts[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spans, "BLOCK_BYTES", 2048)
        patch.setattr(spans, "FILE_BYTES", 8192)
        engine(store).save_durably(1, sharded(whole, cuts[0]), 0)
        engine(store, SECOND).restore(target)
    assert torch.equal(torch.cat([piece.tensor for piece in target.pieces])[:5000], whole)


def test_a_slice_reads_only_its_own_blocks(small_files):
    store = MemoryStore()
    (manifest,) = save_steps(store, FIRST, 1, size=100_000)
    second, part = engine(store, SECOND), torch.zeros(10_000)
    second.restore(State([Piece("model/weights", part, (100_000,), 45_000, "sharded")]))
    assert torch.equal(part, state_of(1, 100_000).pieces[0].tensor[45_000:55_000])
    assert second.moved_bytes < 0.15 * manifest.bytes


def test_the_forward_pass_runs_during_the_copy_and_the_optimizer_waits_for_it(monkeypatch):
    gate, copy = threading.Event(), snapshot.Snapshot._copy
    monkeypatch.setattr(snapshot.Snapshot, "_copy", lambda *arguments: gate.wait(120) and copy(*arguments))
    store, state = MemoryStore(), state_of(1)
    first = engine(store)
    first.save(1, state)
    state.volatile[0].tensor.zero_()
    state.extra["seed"] = 99
    update = threading.Thread(target=lambda: (first.before_update(), state.pieces[0].tensor.zero_()))
    update.start()
    update.join(0.2)
    assert update.is_alive()
    gate.set()
    update.join()
    assert first.wait()
    assert engine(store, SECOND).restore(state).extra == {"seed": 1}
    assert bits(state) == bits(state_of(1))


def test_a_torn_snapshot_is_never_committed(monkeypatch):
    gate, copy = threading.Event(), snapshot.Snapshot._copy
    monkeypatch.setattr(snapshot.Snapshot, "_copy", lambda *arguments: gate.wait(120) and copy(*arguments))
    store, state = MemoryStore(), state_of(1)
    first = engine(store)
    first.save(1, state)
    state.pieces[0].tensor.add_(1)
    gate.set()
    with pytest.raises(OrchError, match=r"model/weights changed.*before_update"):
        first.wait()
    assert list_checkpoints(store, RUN) == []


@pytest.mark.parametrize("limit", [0, 50_000, None])
def test_a_save_with_little_memory_streams_from_the_live_tensors(small_files, limit):
    store, state = MemoryStore(), state_of(1, 30_000)
    first = engine(store, buffer_limit_bytes=limit)
    first.save(1, state)
    first.before_update()
    for piece in state.pieces:
        piece.tensor.zero_()
    assert first.wait()
    buffer = first._buffer.memory
    assert len(buffer) == (list_checkpoints(store, RUN)[0].raw_bytes if limit is None else limit)
    engine(store, SECOND).restore(state)
    assert bits(state) == bits(state_of(1, 30_000))
    first.save_durably(2, state, 0)
    assert first._buffer.memory is buffer


def test_the_copying_threads_select_their_ranks_gpu_before_any_cuda_call(monkeypatch):
    """Leaving a stream or device context returns to the thread's current GPU, and opens a CUDA context on that GPU."""
    calls, third = [], torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: calls.append("stream") or nullcontext())
    monkeypatch.setattr(
        torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *_: calls.append("pin") or 1)
    )
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: calls.append("copy"))
    HostBuffer(100).reserve(10, third)
    span = SimpleNamespace(as_bytes=lambda: SimpleNamespace(is_cpu=False, device=third))
    Snapshot(State([]))._copy(span, np.empty(4, np.uint8))
    assert calls == [third, "pin", third, "stream", "copy"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("prefetch", [False, True])
def test_damage_to_any_file_falls_back(small_files, damage, prefetch):
    store = MemoryStore()
    _, latest = save_steps(store, FIRST, 1, 2)
    intact = dict(store.objects)
    assert len(latest.files) > 4
    for file in latest.files:
        store.objects = dict(intact)
        damage(store, latest.key(file.name))
        warnings, state = [], state_of(0)
        second = engine(store, SECOND, on_warning=warnings.append)
        if prefetch:
            second.prefetch()
            second._restorer._prefetcher.join()
        assert second.restore(state).step == second.committed_step == 1
        assert bits(state) == bits(state_of(1))
        assert f"step 2 is damaged: {file.name}" in warnings[0]


def test_a_restore_fails_when_every_checkpoint_is_damaged():
    store = MemoryStore()
    for manifest in save_steps(store, FIRST, 1, 2):
        flip_bit(store, largest_file_key(manifest))
    with pytest.raises(NoUsableCheckpoint):
        engine(store, SECOND).restore(state_of(0))


def test_what_was_prefetched_is_not_read_again_and_gives_way_to_a_newer_checkpoint():
    store, state = MemoryStore(), state_of(0)
    (manifest,) = save_steps(store, FIRST, 1)
    engines = [engine(store, SECOND), engine(store, SECOND)]
    for checkpointer in engines:
        checkpointer.prefetch()
        checkpointer._restorer._prefetcher.join()
    assert engines[0].moved_bytes == manifest.bytes
    assert engines[0].restore(state).step == 1
    assert (engines[0].moved_bytes, bits(state)) == (manifest.bytes, bits(state_of(1)))
    save_steps(store, FIRST, 2)
    assert engines[1].restore(state).step == 2
    assert bits(state) == bits(state_of(2))


@pytest.mark.parametrize(
    ("piece", "words"),
    [
        (Piece("other", torch.zeros(1)), "it has no other"),
        (Piece("model/weights", torch.zeros(30, 100)), r"shape \(3000,\) there and \(30, 100\) here"),
        (Piece("model/weights", torch.zeros(3000, dtype=torch.int32)), "float32 there and int32 here"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused_and_not_marked_as_damaged(piece, words):
    store = MemoryStore()
    save_steps(store, FIRST, 1)
    with pytest.raises(OrchError, match=words):
        engine(store, SECOND).restore(State([piece]))
    assert len(list_checkpoints(store, RUN)) == 1


def test_another_precision_is_converted_and_announced():
    store, warnings, moment = MemoryStore(), [], torch.zeros(3000)
    save_steps(store, FIRST, 1)
    engine(store, SECOND, on_warning=warnings.append).restore(State([Piece("optimizer/moment", moment)]))
    assert torch.equal(moment, state_of(1).pieces[1].tensor.float())
    assert "bfloat16 there and float32 here" in warnings[0]


def test_the_state_can_be_built_from_what_was_saved():
    store, built = MemoryStore(), []
    save_steps(store, FIRST, 3)

    def build(checkpoint):
        tensors = checkpoint.tensors.items()
        built.extend(Piece(n, torch.zeros(i.shape, dtype=getattr(torch, i.dtype)), kind=i.kind) for n, i in tensors)
        return State(built)

    assert engine(store, SECOND).restore(build).step == 3
    assert bits(State(built)) == bits(state_of(3))


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (State([Piece("w", torch.zeros(4), (10,), 0, "sharded")]), "no rank holds element 4 of w"),
        (State([Piece("w", torch.zeros(4)), Piece("w", torch.ones(4))]), "two pieces"),
        (State([], {"tensor": torch.zeros(1)}), "must be JSON"),
    ],
)
def test_a_state_that_could_not_be_restored_is_not_committed(state, words):
    store = MemoryStore()
    with pytest.raises(OrchError, match=words):
        engine(store).save_durably(1, state, 0)
    assert list_checkpoints(store, RUN) == []


def test_a_strided_tensor_is_refused():
    with pytest.raises(OrchError, match="contiguous"):
        Piece("w", torch.zeros(3, 4).T)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("limit", [0, None])
def test_on_a_gpu_the_copy_sees_the_step_and_nothing_after_it(limit):
    store, weights = MemoryStore(), torch.zeros(50_000_000, device="cuda")
    state, first = State([Piece("w", weights)]), engine(store, buffer_limit_bytes=limit)
    first.warm(state)
    for _ in range(200):  # These kernels are still queued when `save` is called.
        weights.add_(1)
    first.save(1, state)
    first.before_update()
    weights.zero_()
    assert first.wait()
    assert first._buffer._pinned == (limit is None)
    engine(store, SECOND).restore(state)
    assert bool((weights == 200).all())
