"""A call like an earlier one skips its checks, its tracing and the planning of its backward pass. Nothing may show."""

import gc
import operator
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import FLOAT, INTERPRETER, check, conv1d, with_gradients

import snakefuse as sf
from snakefuse.ops.fusion import Chain


def described(x, alpha, beta, dim=None):
    return sf.antialias(x, sf.FusedActivation.snake(alpha, beta, dim=dim))


def traced(x, alpha, beta, dim=None):
    return sf.antialias(x, lambda u: sf.snake(u, alpha, beta, dim=dim))


@pytest.mark.parametrize("size", [1, 3])
def test_parameters_of_one_axis_keep_their_axis(audio, size):
    """The batch is as large as the channels, so only `dim` tells these calls apart."""
    audio.or_skip(is_heavy=audio == INTERPRETER)
    for dim in (1, 0, 1, 0):
        inputs = audio.randn(size, size, 9, dtype=FLOAT), audio.randn(size, dtype=FLOAT), audio.tensor([2], FLOAT)
        with audio.only(4):
            got, expected = (with_gradients(lambda *t, f=f, dim=dim: f(*t, dim))(*inputs) for f in (described, traced))
        torch.testing.assert_close(got, expected)


def test_parameters_of_one_axis_need_no_node_of_their_own():
    x, alpha, beta = (
        torch.rand(*shape, dtype=torch.float64).add(1).requires_grad_() for shape in [(2, 3, 5), [3], [3]]
    )
    for _ in range(2):
        y = described(x, alpha, beta)
        leaves = [node.variable for node, _ in y.grad_fn.next_functions]
        assert all(map(operator.is_, leaves, (x, alpha, beta)))
    assert torch.autograd.gradcheck(described, (x, alpha, beta))
    assert torch.autograd.gradgradcheck(described, (x, alpha, beta))


def test_a_backward_pass_may_be_watched_when_its_forward_pass_was_not():
    inputs = [torch.rand(*shape).add(1).requires_grad_() for shape in [(2, 3, 5), [3], [3]]]
    y = described(*inputs).sum()
    expected = torch.autograd.grad(y, inputs, retain_graph=True)
    with torch.autograd.profiler.profile() as profile:
        torch.testing.assert_close(torch.autograd.grad(y, inputs), expected)
    assert "snakefuse::antialias_backward" in [event.name for event in profile.function_events]


def test_other_gradients_may_be_wanted_each_time():
    def both(y):
        return y, y * 2

    tensors = torch.randn(2, 4, 9), torch.randn(3, 4, 3), torch.randn(3)
    for wanted in ([0], [1], [2], [0, 1, 2], [1]):
        for used in (0, 1):
            inputs = [each.detach().requires_grad_(index in wanted) for index, each in enumerate(tensors)]
            ends = sf.conv1d(*inputs, epilogue=both)[used], both(F.conv1d(*inputs))[used]
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [inputs[i] for i in wanted]) for y in ends))


def test_a_chain_is_traced_once_and_reads_each_calls_tensors(on):
    calls = []

    def scaled(y, factor):
        calls.append(factor)
        return y, y * factor

    for factor in (2, 3, 2, 3):
        inputs = *on.layer(), sf.channels_last(on.randn(2, 24, 38))

        def fused(x, weight, bias, skip, factor=factor):
            return sf.conv1d(x, weight, bias, epilogue=Chain(operator.add, skip, Chain(scaled, factor)))

        def plain(x, weight, bias, skip, factor=factor):
            return (y := conv1d(x, weight, bias) + skip), y * factor

        with on.exactly("conv1d", "epilogue_backward"):
            got = with_gradients(fused)(*inputs)
        check(got, with_gradients(plain), *inputs)
    assert calls == [2, 3]


def test_a_chain_that_ends_in_a_closure_is_traced_each_time():
    x, weight, skip, factors = torch.randn(1, 2, 9), torch.randn(2, 2, 1), torch.randn(1, 2, 9), []
    epilogue = Chain(operator.add, skip, lambda y: y * factors[-1])
    for factor in (2, 3):
        factors.append(factor)
        torch.testing.assert_close(sf.conv1d(x, weight, epilogue=epilogue), (F.conv1d(x, weight) + skip) * factor)


def test_autocast_tells_calls_apart():
    x, weight = torch.randn(1, 2, 9).half(), torch.randn(2, 2, 3, requires_grad=True)
    for dtype in (torch.float16, torch.bfloat16) * 2:
        with torch.autocast("cpu", dtype):
            assert sf.conv1d(x, weight).dtype == dtype
        with pytest.raises(TypeError, match="weight has the dtype"):
            sf.conv1d(x, weight)


def test_no_tensor_is_kept_alive():
    def step():
        tensors = [torch.rand(*shape).requires_grad_() for shape in [(2, 3, 17), [3], [3], (3, 3, 1), [3]]]
        x, alpha, beta, weight, bias = tensors
        sf.conv1d(described(x, alpha, beta), weight, bias, epilogue=Chain(operator.add, x)).sum().backward()
        return [weakref.ref(each) for each in tensors]

    references = step() + step()
    gc.collect()
    assert all(reference() is None for reference in references)
