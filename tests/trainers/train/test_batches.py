"""Tests how a batch is split into micro-batches for each rank."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.runs.parallel_layout import ParallelLayout
from tests.trainers.train.builders import sequence
from trainers.train.batches import MicroBatcher

CPU = torch.device("cpu")
examples = st.tuples(st.integers(1, 9), st.integers(0, 20))
batches = st.lists(st.lists(examples, min_size=1, max_size=5), min_size=1, max_size=9)


@given(batches, st.integers(1, 5), st.integers(1, 4), st.booleans(), st.sampled_from([1, 16]))
def test_every_trained_token_is_in_one_micro_batch_and_all_ranks_make_equally_many_passes(
    rows, ranks, size, packed, multiple
):
    batch = [sequence(*row, seed=index) for index, row in enumerate(rows)]
    passes_by_rank = [
        MicroBatcher(size, CPU, ParallelLayout(ranks), rank, packed, multiple).split(batch) for rank in range(ranks)
    ]

    assert len({len(passes) for passes in passes_by_rank}) == 1
    seen = Counter()
    for micro_batch in (micro_batch for passes in passes_by_rank for micro_batch in passes):
        assert micro_batch.tokens.numel() % multiple == 0
        sources = (
            tensor.flatten()[micro_batch.sources].tolist() for tensor in (micro_batch.tokens, micro_batch.positions)
        )
        seen.update(zip(*sources, micro_batch.targets.tolist(), strict=True))
        if multiple == 1:
            assert micro_batch.tokens.numel() <= max(2, size * max(len(s.tokens) for s in batch))
    wanted = [(s.tokens[i - 1], s.positions[i - 1], s.tokens[i]) for s in batch for i in s.trained.nonzero()[0]]
    assert seen == Counter(wanted)


@pytest.mark.parametrize(("ranks", "shares"), [(3, [3, 3, 2]), (5, [2, 2, 1, 2, 1]), (9, [1] * 8 + [0])])
def test_a_batch_of_eight_is_shared_as_evenly_as_it_can_be(ranks, shares):
    batch = [sequence((1, 1), seed=index) for index in range(8)]
    passes_by_rank = [MicroBatcher(8, CPU, ParallelLayout(ranks), rank).split(batch) for rank in range(ranks)]
    assert [len(only.targets) for (only,) in passes_by_rank] == shares
