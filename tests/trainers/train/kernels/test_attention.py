"""Tests sliding windows and sinks against gpt-oss's own attention in transformers, which holds all the scores."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from trainers.train.kernels.agreement import seeded_tensors
from trainers.train.kernels.attention import Spans, flash_problem, packed_attention

CPU = torch.device("cpu")
LENGTHS = (1, 7, 7, 8, 9, 16, 17, 41)


def inputs_for(lengths, dtype):
    shapes = [(1, heads, sum(lengths), 16) for heads in (4, 2, 2)]
    return [tensor.requires_grad_() for tensor in seeded_tensors(CPU, dtype, *shapes, (4,))]


def with_all_scores(query, key, value, sinks, window):
    positions, example = torch.arange(sum(LENGTHS)), torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    distance = positions[:, None] - positions
    allowed = (example[:, None] == example) & (distance >= 0) & (distance < (window or len(positions)))
    module = SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
    return eager_attention_forward(module, query, key, value, torch.where(allowed, 0, -torch.inf)[None, None], 0.3)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 1, 3, 8])
def test_the_output_and_the_gradients_are_those_of_transformers(window, has_sinks, flash, dtype, flash_calls):
    *tensors, sinks = inputs = inputs_for(LENGTHS, dtype)
    options = {"spans": Spans(LENGTHS, CPU, flash), "s_aux": sinks if has_sinks else None, "sliding_window": window}
    actual = packed_attention(torch.nn.Module(), *tensors, None, scaling=0.3, **options)[0]
    expected = with_all_scores(*(t.float() for t in tensors), sinks.float() - 1e4 * (not has_sinks), window)

    weights = seeded_tensors(CPU, dtype, (1,), tuple(actual.shape))[1]
    ours, theirs = (
        [output, *torch.autograd.grad((output * weights).sum(), inputs[: 3 + has_sinks])]
        for output in (actual, expected)
    )
    for our, their in zip(ours, theirs, strict=True):
        assert (our.float() - their).norm() <= (1e-5 if dtype == torch.float32 else 0.02) * (their.norm() + 1)
    assert len(flash_calls) == flash


def test_the_trial_of_the_kernel_notices_a_wrong_gradient_under_sinks(flash_calls, monkeypatch):
    assert flash_problem(CPU, torch.bfloat16, with_sinks=True) is None
    backward = torch.ops.aten._flash_attention_backward

    def ignoring_the_denominator(gradient, query, key, value, output, _, *rest, **options):
        log_sums = torch.ops.aten._flash_attention_forward(query, key, value, rest[0], **options)[1]
        return backward(gradient, query, key, value, output, log_sums, *rest, **options)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", ignoring_the_denominator)
    assert flash_problem(CPU, torch.bfloat16) is None
    assert flash_problem(CPU, torch.bfloat16, with_sinks=True) == "its result differs."


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max(self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t)), 0)
        return result


@pytest.mark.parametrize("has_sinks", [False, True])
def test_with_a_window_no_tensor_grows_faster_than_the_length(has_sinks):
    *tensors, sinks = inputs_for((4096,), torch.float32)
    options = {"spans": Spans((4096,), CPU), "s_aux": sinks if has_sinks else None, "sliding_window": 128}
    with LargestTensor() as largest:
        packed_attention(torch.nn.Module(), *tensors, None, **options)[0].sum().backward()
    assert largest.elements < 4 * tensors[0].numel() < 4096**2 / 10
