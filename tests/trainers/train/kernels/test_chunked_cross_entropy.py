"""Tests the chunked cross-entropy against torch's cross-entropy on whole logits."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from trainers.train.kernels import chunked_cross_entropy


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_the_chunked_loss_and_its_gradients_match_plain_cross_entropy(monkeypatch, dtype, tolerance, tokens):
    monkeypatch.setattr(chunked_cross_entropy, "LOGITS_PER_CHUNK", 5 * 40)
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(40, 8, requires_grad=True)
    targets = torch.randint(40, (tokens,))

    ours = 0.3 * chunked_cross_entropy.chunked_loss(hidden.to(dtype), weight, targets)
    reference = 0.3 * cross_entropy(hidden @ weight.T, targets, reduction="sum")

    results = [(value, *torch.autograd.grad(value, (hidden, weight))) for value in (ours, reference)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_a_loss_scale_beyond_fp16s_range_does_not_overflow_small_gradients():
    hidden, weight = torch.ones(2, 8, dtype=torch.float16, requires_grad=True), 0.01 * torch.eye(8)
    (2.0**17 * chunked_cross_entropy.chunked_loss(hidden, weight, torch.tensor([0, 1]))).backward()
    assert hidden.grad[0, 0].item() == pytest.approx(-(2.0**17) * 0.01 * 7 / 8, rel=1e-2)


def test_a_cap_and_added_columns_give_the_loss_and_gradients_of_whole_logits(monkeypatch):
    monkeypatch.setattr(chunked_cross_entropy, "LOGITS_PER_CHUNK", 150)
    torch.manual_seed(0)
    inputs = hidden, weight, added = [torch.randn(shape, requires_grad=True) for shape in ((11, 8), (50, 8), (11, 2))]
    columns, targets = torch.tensor([4, 49]), torch.tensor([4, 49, *range(9)])
    logits = 3 * torch.tanh((hidden @ weight.T).index_add(1, columns, added) / 3)

    losses = (
        chunked_cross_entropy.chunked_loss(hidden, weight, targets, 3.0, columns, added),
        cross_entropy(logits, targets, reduction="sum"),
    )

    torch.testing.assert_close(*([loss, *torch.autograd.grad(2 * loss, inputs)] for loss in losses))
