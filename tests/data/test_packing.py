"""Tests how examples are packed into sequences."""

import random

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data.prepared import packing
from orchestrator.data.prepared.packing import pack_lengths


@given(st.lists(st.integers(1, 50), max_size=80))
def test_every_example_is_placed_once_and_fits(lengths):
    sequences = pack_lengths(lengths, 50)
    assert sorted(index for members in sequences for index in members) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[index] for index in members) for members in sequences)
    assert all(0 < size <= 50 for size in sizes)
    assert len(sizes) < 2 or sizes[0] + sizes[1] > 50


def test_packing_finds_exact_fits_that_first_fit_decreasing_misses():
    assert len(pack_lengths([5, 4, 4, 3, 2, 2], 10)) == 2


def test_lengths_like_real_ones_fill_the_sequences():
    rng = random.Random(0)
    lengths = [min(1024, round(rng.lognormvariate(5.2, 0.4))) for _ in range(3000)]
    assert sum(lengths) / (1024 * len(pack_lengths(lengths, 1024))) > 0.99


def test_no_example_is_lost_between_windows(workspace, monkeypatch):
    monkeypatch.setattr(packing, "_WINDOW_EXAMPLES", 7)
    prepared = workspace.prepare([{"text": f"row {n}"} for n in range(50)], seq_len=30)
    assert workspace.texts(prepared) == sorted(f"r[[ow {n}</s>]]" for n in range(50))
    assert prepared.info.sequences < 20


def test_packing_can_be_turned_off(workspace):
    assert workspace.prepare([{"text": f"row {n}"} for n in range(50)], pack=False).info.sequences == 50
