"""The backward pass of the convolutions and products: its values, and the launches that it takes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import FLOAT, check, conv1d, lay_out, snake, with_gradients
from torch.utils.checkpoint import checkpoint

import snakefuse as sf


@pytest.mark.parametrize("layout", ["transposed", "plain"])
def test_a_residual_epilogue_is_differentiated_in_one_kernel(on, layout):
    def layer(conv, activate, x, weight, bias, skip, alpha, beta):
        return conv(x, weight, bias, lambda y: (y + skip, activate(y + skip, alpha[:, None], beta[:, None])))

    def fused(*tensors):
        return layer(lambda x, w, b, f: sf.conv1d(x, w, b, padding=3, dilation=3, epilogue=f), sf.snake, *tensors)

    def plain(*tensors):
        return layer(lambda x, w, b, f: f(F.conv1d(x, w, b, padding=3, dilation=3)), snake, *tensors)

    for dtype in on.dtypes:
        x, weight, bias = on.layer(length=150, dtype=dtype)
        x, skip = lay_out(x.contiguous(), layout), lay_out(on.randn(2, 24, 150, dtype=dtype), layout)
        inputs = x, weight, bias, skip, on.randn(24, dtype=FLOAT), on.randn(24, dtype=FLOAT).abs() + 0.5
        with on.exactly("conv1d", "conv1d"):
            got = with_gradients(fused)(*inputs)
        check(got, with_gradients(plain), *inputs)


@pytest.mark.parametrize(
    ("epilogue", "launches"),
    [
        pytest.param(lambda y, skip: y + skip, [], id="skip"),
        pytest.param(lambda y, skip: (y + skip) / 3, ["epilogue_backward"], id="mean"),
        pytest.param(lambda y, skip: (y - skip, y.sum(-1)), ["epilogue_backward"], id="sum"),
        pytest.param(lambda y, skip: y * skip, ["conv1d"], id="gate"),
    ],
)
def test_the_product_is_run_again_only_if_the_derivative_reads_it(on, epilogue, launches):
    inputs = *on.layer(), sf.channels_last(on.randn(2, 24, 38))
    with on.exactly("conv1d", *launches):
        got = with_gradients(lambda x, w, b, skip: sf.conv1d(x, w, b, epilogue=lambda y: epilogue(y, skip)))(*inputs)
    check(got, with_gradients(lambda x, w, b, skip: epilogue(F.conv1d(x, w, b), skip)), *inputs)


@pytest.mark.parametrize(
    "arguments",
    [
        {"padding": "causal", "dilation": 2},
        {"padding": (3, 1), "padding_mode": "reflect", "stride": 3},
        {"padding": 2, "padding_mode": "replicate", "groups": 2},
        {"padding": (0, 4), "padding_mode": "circular"},
    ],
    ids=str,
)
def test_padding_stride_and_groups(on, arguments):
    x, weight, bias = on.layer()
    inputs = x, weight[:, : 16 // arguments.get("groups", 1)], bias
    with on.exactly("conv1d"):
        got = with_gradients(lambda *tensors: sf.conv1d(*tensors, **arguments))(*inputs)
    check(got, with_gradients(lambda *tensors: conv1d(*tensors, **arguments)), *inputs)


def test_a_transposed_convolution_with_a_prologue(on):
    inputs = *on.layer(16, 16, 8), on.randn(2, 16, 1)

    def fused(x, weight, bias, style):
        return sf.conv_transpose1d(x, weight, bias, 4, 1, 3, prologue=lambda v: F.silu(v * style), epilogue=torch.tanh)

    with on.exactly("conv_transpose1d", "conv_transpose1d", "prologue", "prologue_backward"):
        got = with_gradients(fused)(*inputs)
    check(got, with_gradients(lambda x, w, b, s: F.conv_transpose1d(F.silu(x * s), w, b, 4, 1, 3).tanh()), *inputs)


@pytest.mark.parametrize(("a", "b"), [((3, 20, 16), (16, 24)), ((20, 16), (3, 16, 24)), ((1, 20, 16), (3, 16, 24))])
def test_matmul_with_a_broadcast_batch(on, a, b):
    inputs = on.randn(*a), on.randn(*b, scale=0.25), on.randn(24, dtype=FLOAT).abs() + 0.5
    with on.exactly("matmul", "matmul"):
        got = with_gradients(lambda a, b, alpha: sf.matmul(a, b, sf.FusedActivation.snake(alpha)))(*inputs)
    check(got, with_gradients(lambda a, b, alpha: snake(a @ b, alpha)), *inputs)


def test_linear(on):
    inputs = on.randn(3, 20, 16), on.randn(24, 16, scale=0.25), on.randn(24)
    with on.exactly("linear", "linear"):
        got = with_gradients(lambda *tensors: sf.linear(*tensors, epilogue=F.gelu))(*inputs)
    check(got, with_gradients(lambda *tensors: F.gelu(F.linear(*tensors))), *inputs)


def test_a_derivative_past_the_limits_comes_from_the_composition():
    def deep(y):
        for _ in range(100):
            y = torch.tanh(y)
        return y

    inputs = torch.randn(1, 2, 9), torch.randn(2, 2, 3)
    with sf.record() as launches:
        got = with_gradients(lambda x, weight: sf.conv1d(x, weight, epilogue=deep))(*inputs)
    assert [launch.op for launch in launches] == ["conv1d", "conv1d_backward"]
    check(got, with_gradients(lambda x, weight: deep(F.conv1d(x, weight))), *inputs)


def test_a_gradient_penalty_goes_through_the_composition(on):
    def penalty(conv, x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        (slope,) = torch.autograd.grad(conv(x, weight).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    x, weight, _ = on.layer(dtype=on.finest)
    with on.forced(), sf.record() as launches:
        got = penalty(lambda x, weight: sf.conv1d(x, weight, epilogue=torch.tanh), x, weight)
    assert launches == [("conv1d", on.backend), ("conv1d_backward", "reference")]
    check(got, lambda *tensors: penalty(lambda x, weight: F.conv1d(x, weight).tanh(), *tensors), x, weight)


def test_a_backward_pass_runs_where_its_forward_pass_did(audio):
    with audio.only():
        y = sf.snake(audio.randn(1, 2, 9).requires_grad_(), 0.5)
    with sf.record() as launches:
        y.sum().backward()
    # On a GPU, autograd's own thread does not see a recording that began after the forward pass.
    assert launches == [("snake_backward", audio.backend)] * (audio.device == "cpu")


def test_an_unused_output_and_an_empty_batch():
    x, weight = torch.randn(2, 2, 9, requires_grad=True), torch.randn(2, 2, 3, requires_grad=True)
    y, _ = sf.conv1d(x, weight, epilogue=lambda y: (y.sin(), y.log()))  # the logarithm's NaN must not come back
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(F.conv1d(x, weight).sin().sum(), x))
    sf.conv1d(x[:0], weight, epilogue=torch.tanh).sum().backward()
    assert weight.grad.unique().tolist() == [0]


def test_a_result_can_be_changed_in_place(audio):
    def layers(conv, activate, pad, x, weight):
        y, total = conv(pad(activate(x, 0.7).relu_(), (1, 1)).mul_(2), weight)
        return y.relu_(), total.mul_(2)

    def fused(x, weight):
        return sf.conv1d(x, weight, epilogue=lambda y: (y, y.sum(-1)))

    def plain(x, weight):
        return F.conv1d(x, weight), F.conv1d(x, weight).sum(-1)

    inputs = audio.layer(dtype=FLOAT)[:2]
    with audio.only(5):
        got = with_gradients(partial(layers, fused, sf.snake, sf.pad1d))(*inputs)
    check(got, with_gradients(partial(layers, plain, snake, F.pad)), *inputs)


def test_the_op_and_the_direct_way_give_the_same_gradients(audio):
    @with_gradients
    def layers(x, weight, alpha):
        y = sf.pad1d(sf.antialias(x, sf.FusedActivation.snake(alpha)), (1, 1), "reflect")
        return sf.conv1d(y, weight, epilogue=lambda y: sf.snake(y + x, alpha))

    inputs = *audio.layer(4, 4, length=9, dtype=FLOAT)[:2], audio.randn(4, dtype=FLOAT)
    with audio.only(10):
        direct = layers(*inputs)
        with torch.autograd.profiler.profile() as profile:
            watched = layers(*inputs)
    assert "snakefuse::antialias" in [event.name for event in profile.function_events]
    torch.testing.assert_close(watched, direct)


@pytest.mark.parametrize(
    "function",
    [torch.round, F.hardswish, F.hardsigmoid, lambda y: torch.atan2(torch.ones_like(y), y)],
    ids=["round", "hardswish", "hardsigmoid", "atan2"],
)
def test_flat_stretches_and_kinks_have_torchs_gradient(audio, function):
    x, weight = audio.tensor([[[-3, 0, 0.25, 3]]], FLOAT), audio.tensor([[[1]]], FLOAT).requires_grad_()
    with audio.only(2):
        got = torch.autograd.grad(sf.conv1d(x.requires_grad_(), weight, epilogue=function).sum(), (x, weight))
    torch.testing.assert_close(got, torch.autograd.grad(function(x * weight).sum(), (x, weight)))


def test_a_checkpoint_is_recomputed_where_it_first_ran(audio):
    x = audio.randn(1, 2, 9, dtype=FLOAT).requires_grad_()
    with sf.record() as launches:
        with audio.forced():
            y = checkpoint(lambda x: sf.snake(sf.snake(x, 0.5), 0.5), x, use_reentrant=False)
        y.sum().backward()
    assert len(launches) > 4
    assert {launch.backend for launch in launches} == {audio.backend}
