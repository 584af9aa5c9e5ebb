from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.runs.parallel_layout import ParallelLayout
from tests.trainers.train.parts import sequence
from trainers.train.batches import MicroBatcher

CPU = torch.device("cpu")
examples = st.tuples(st.integers(1, 9), st.integers(0, 20))
batches = st.lists(st.lists(examples, min_size=1, max_size=5), min_size=1, max_size=9)


@given(batches, st.integers(1, 5), st.integers(1, 4), st.booleans(), st.sampled_from([1, 16]))
def test_every_trained_token_is_dealt_once_and_all_ranks_make_equally_many_passes(rows, ranks, size, packed, multiple):
    batch = [sequence(*row, seed=index) for index, row in enumerate(rows)]
    dealt = [
        MicroBatcher(size, CPU, ParallelLayout(ranks), rank, packed, multiple).split(batch) for rank in range(ranks)
    ]

    assert len({len(passes) for passes in dealt}) == 1
    seen = Counter()
    for one in (one for passes in dealt for one in passes):
        assert one.tokens.numel() % multiple == 0
        sources = (tensor.flatten()[one.sources].tolist() for tensor in (one.tokens, one.positions))
        seen.update(zip(*sources, one.targets.tolist(), strict=True))
        if multiple == 1:
            assert one.tokens.numel() <= max(2, size * max(len(s.tokens) for s in batch))
    wanted = [(s.tokens[i - 1], s.positions[i - 1], s.tokens[i]) for s in batch for i in s.trained.nonzero()[0]]
    assert seen == Counter(wanted)


@pytest.mark.parametrize(("ranks", "shares"), [(3, [3, 3, 2]), (5, [2, 2, 1, 2, 1]), (9, [1] * 8 + [0])])
def test_a_batch_of_eight_is_shared_as_evenly_as_it_can_be(ranks, shares):
    batch = [sequence((1, 1), seed=index) for index in range(8)]
    dealt = [MicroBatcher(8, CPU, ParallelLayout(ranks), rank).split(batch) for rank in range(ranks)]
    assert [len(only.targets) for (only,) in dealt] == shares
