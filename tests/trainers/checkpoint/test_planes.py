"""Tests that compression is lossless for any bytes, and that it shrinks the kinds of numbers that training produces."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainers.checkpoint.planes import Compressor, decode

NORMAL = torch.randn(1 << 16, generator=torch.Generator().manual_seed(0)) * 0.02


def encoded(raw, width):
    out = np.empty(len(raw), np.uint8)
    encoding, size = Compressor().encode(raw, width, out)
    return encoding, out[:size]


def round_trip(raw, width):
    """Checks that the bytes survive encoding and decoding, and returns the chosen encoding and the size ratio."""
    encoding, stored = encoded(raw, width)
    back = np.full(len(raw), 0xAA, np.uint8)
    decode(encoding, np.frombuffer(stored.tobytes(), np.uint8), width, back)
    assert back.tobytes() == raw.tobytes()
    return encoding, len(stored) / len(raw)


@given(
    width=st.sampled_from([1, 2, 4, 8]),
    count=st.integers(1, 5000),
    spreads=st.lists(st.sampled_from([1, 4, 256]), min_size=8, max_size=8),
    misalign=st.integers(0, 3),
)
def test_any_bytes_survive_a_round_trip(width, count, spreads, misalign):
    elements = np.random.default_rng(count).integers(0, spreads[:width], (count, width)).astype(np.uint8)
    round_trip(np.frombuffer(bytes(misalign) + elements.tobytes(), np.uint8)[misalign:], width)


@pytest.mark.parametrize(
    ("tensor", "encoding", "at_most"),
    [
        (NORMAL, "top", 0.85),
        (NORMAL.bfloat16(), "top", 0.69),
        (NORMAL.bfloat16().float(), "planes", 0.55),
        (NORMAL * (torch.arange(1 << 16) < 1 << 14), "planes", 0.3),
        (torch.arange(1 << 16), "zstd", 0.3),
        (torch.from_numpy(np.random.default_rng(0).integers(-(2**31), 2**31, 1 << 16, np.int32)), "raw", 1.0),
    ],
)
def test_each_kind_of_tensor_gets_the_expected_encoding_and_size(tensor, encoding, at_most):
    chosen, ratio = round_trip(tensor.view(torch.uint8).numpy(), tensor.element_size())
    assert chosen == encoding
    assert ratio <= at_most


@pytest.mark.parametrize("encoding", ["raw", "zstd", "top", "planes"])
def test_a_block_of_another_length_is_refused(encoding):
    _, stored = encoded(NORMAL.view(torch.uint8).numpy(), 4)
    with pytest.raises(ValueError):
        decode(encoding, stored, 4, np.empty(4000, np.uint8))
