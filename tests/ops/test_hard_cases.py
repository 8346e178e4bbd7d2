"""Small inputs on which other implementations of these operators have gone wrong."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    CRAMPED,
    FLOAT,
    GPU_BACKENDS,
    HALF,
    INF,
    INTERPRETER,
    NAN,
    assert_rounds_to,
    check,
    snake,
    through_identity,
)

import snakefuse as sf
from snakefuse import FusedActivation


@pytest.fixture(params=[1, 8], ids=["thin", "wide"])
def convolve(request, on):
    """Runs a one-channel example as it is, and widened with silent channels so that tensor cores take it."""
    width = request.param
    if on.has_only_products and width == 1:
        pytest.skip("it leaves thin layers to triton")

    def run(op, samples, taps, bias=None, dtype=HALF, batch=1, **arguments):
        x = torch.zeros(batch, width, len(samples), dtype=dtype, device=on.device)
        x[:, 0] = torch.as_tensor(samples).to(dtype)
        weight = torch.zeros(width, width, len(taps), dtype=dtype, device=on.device)
        weight[:, 0] = on.tensor(taps, dtype)
        weight = weight.transpose(0, 1) if op is sf.conv_transpose1d else weight
        bias = None if bias is None else on.tensor([bias] * width, dtype)
        with on.only():
            return op(sf.channels_last(x), weight, bias, **arguments)[-1, -1]

    run.width = width
    return run


# Activations


snake_cases = pytest.mark.parametrize(
    ("x", "alpha", "beta", "logscale", "expected"),
    [
        pytest.param([0, 1, -2], 0, None, False, [0, 1, -2], id="alpha is zero"),
        pytest.param([0, 1, 100], 2**-17, None, False, [0, 1.0000076, 100.07628], id="1/alpha overflows fp16"),
        pytest.param([2**-6, 0], 0, -12, True, [39.74098, 0], id="log-scale parameters"),
        pytest.param([27.25], 37, 1, False, [27.289955], id="angle needs fp32"),
        pytest.param([128], 1024, 1, False, [128.998228], id="angle needs reducing"),
        pytest.param([1, -2], -0.5, None, False, [0.5403023, -3.4161468], id="negative alpha"),
    ],
)


@snake_cases
@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_snake_by_itself(audio, x, alpha, beta, logscale, expected, dtype):
    alpha, beta = (None if value is None else audio.tensor([value], dtype) for value in (alpha, beta))
    with audio.only():
        got = sf.snake(audio.tensor([[x]], dtype), alpha, beta, logscale=logscale)
    assert_rounds_to(got, expected, roundings=2 if dtype == HALF else 16)


@snake_cases
@pytest.mark.parametrize("output", [HALF, FLOAT], ids=str)
def test_snake_in_fp16(on, x, alpha, beta, logscale, expected, output):
    alpha, beta = (None if value is None else on.tensor([value] * 8) for value in (alpha, beta))
    got = through_identity(on, x, lambda y: sf.snake(y, alpha, beta, logscale=logscale).to(output), HALF)
    assert_rounds_to(got, expected, roundings=2 if output == HALF else 8)


def test_small_alpha_does_not_cancel(on):
    assert_rounds_to(through_identity(on, [1], lambda y: sf.snake(y, 1e-4).float(), on.finest), [1.0001])


def test_the_square_of_a_negative_sine(on):
    assert_rounds_to(through_identity(on, [-1], lambda y: torch.sin(y).pow(2).float(), on.finest), [0.7080734])


def test_tanh_neither_overflows_nor_cancels(on):
    values = on.tensor([12, 45, 90, -90, INF, NAN, 1e-8], FLOAT)
    got = through_identity(on, [0] * 7, lambda y: torch.tanh(y + values).float(), on.finest)
    assert_rounds_to(got, [1, 1, 1, -1, 1, NAN, 1e-8])


def test_tanh_gelu_does_not_overflow(on):
    got = through_identity(on, [-14, 14], FusedActivation.gelu_tanh(), on.finest)
    assert got.tolist() == [0, 14]
    assert got[0].signbit()


def test_clamp_and_relu_keep_nan_and_small_values(on):
    values = on.tensor([NAN, INF, -INF, 1e-8], FLOAT)
    got = through_identity(on, [0] * 4, lambda y: (y + values).clamp(-0.5, 0.25).float(), on.finest)
    assert_rounds_to(got, [NAN, 0.25, -0.5, 1e-8])
    for bounds in [(-0.5, 0.25), (-INF, 100)]:
        small = [1e-4, 2**-24]
        assert torch.equal(through_identity(on, small, FusedActivation.clamp(*bounds), HALF), on.tensor(small))
    assert_rounds_to(through_identity(on, [NAN, -1], FusedActivation.relu(), HALF), [NAN, 0])


def test_snake_follows_strides(on):
    x = on.tensor([[[1, 2], [3, 4], [5, 6]]], on.finest).transpose(1, 2)
    alpha, expected = on.tensor([1, 2], FLOAT), [[1.7080734, 3.0199149, 5.9195358], [2.2863750, 4.4894149, 6.1439553]]
    with on.only():
        got = sf.matmul(x, torch.eye(3).to(x), FusedActivation.snake(alpha, dim=1))
    assert_rounds_to(got, expected)


def test_snake_has_gradients(on):
    x, alpha = on.tensor([[1]], on.finest).requires_grad_(), on.tensor([0.5], FLOAT).requires_grad_()
    with on.only():
        fused = sf.matmul(x, torch.ones_like(x), FusedActivation.snake(alpha))
    dx, dalpha = torch.autograd.grad(fused.sum(), (x, alpha))
    assert_rounds_to(dx, 1.8414710)
    assert_rounds_to(dalpha, 0.7635466)


# Convolution and padding


def test_accumulates_in_fp32(on):
    taps = 8 if on == INTERPRETER and on.is_spared else 512
    ones = torch.ones(8, 4096, dtype=HALF, device=on.device)
    with on.only(2):
        assert sf.linear(ones, ones).unique().tolist() == [4096]
        assert sf.conv1d(ones.view(8, -1, taps), ones.view(8, -1, taps)).unique().tolist() == [4096]


def test_no_tf32_where_torch_has_it_off(on, convolve):
    if FLOAT not in on.dtypes:
        pytest.skip("no fp32 on this back end")
    assert convolve(sf.conv1d, [1 + 2**-12, 1], [1, -1], dtype=FLOAT).tolist() == [2.44140625e-4]


@pytest.mark.parametrize(
    ("padding", "expected"), [(1, [10.5, 102.5, 20.5, 200.5]), (0, [1.5, 10.5, 102.5, 20.5, 200.5, 0.5])]
)
def test_output_padding_is_computed(convolve, padding, expected):
    got = convolve(sf.conv_transpose1d, [1, 2], [1, 10, 100], 0.5, stride=2, padding=padding, output_padding=1)
    assert got.tolist() == expected


def test_grouped_transposed_weight_layout(on):
    x, weight = on.tensor([[[1, 2], [3, 4]]]), on.tensor([[[1, 10], [2, 20]], [[100, 1000], [200, 2000]]])
    expected = [[1, 10, 2, 20], [2, 20, 4, 40], [300, 3000, 400, 4000], [600, 6000, 800, 8000]]
    if on.has_only_products:  # give each group seven silent inputs and six silent outputs
        x = F.pad(x[:, :, None], (0, 0, 0, 7)).flatten(1, 2)
        weight = F.pad(weight[:, None], (0, 0, 0, 6, 0, 7)).flatten(0, 1)
    with on.only():
        got = sf.conv_transpose1d(x, weight, stride=2, groups=2)
    assert got[0].unflatten(0, (2, -1))[:, :2].flatten(0, 1).tolist() == expected


@pytest.mark.parametrize(("frames", "samples"), [(1, 312), (3, 952)])
def test_length_is_not_frames_times_hop(on, frames, samples):
    x = on.randn(1, 8, frames)
    with on.only(4):
        for stride in (8, 5, 4, 2):
            x = sf.conv_transpose1d(x, on.randn(8, 8, 2 * stride, scale=0.25), stride=stride, padding=-(-stride // 2))
    assert x.shape == (1, 8, samples)


def test_reflect_padding(convolve):
    assert convolve(sf.conv1d, [1, 2, 3], [1], padding=(2, 2), padding_mode="reflect").tolist() == [3, 2, 1, 2, 3, 2, 1]
    with pytest.raises(ValueError, match=r"reflect padding of \(3, 0\) is too wide"):
        convolve(sf.conv1d, [1, 2, 3], [1], padding=(3, 0), padding_mode="reflect")


def test_nan_stays_local(convolve):
    assert_rounds_to(convolve(sf.conv1d, [1, 2, 3, NAN, 5, 6, 7], [1, 1], dilation=2), [4, NAN, 8, NAN, 12])
    assert_rounds_to(convolve(sf.conv1d, [1, 2, 3, NAN, 5, 6, 7], [1, 1, 1], stride=2), [6, NAN, 18])
    # The two phases have two taps and one; padding the shorter with a zero would spread the NaN.
    assert_rounds_to(convolve(sf.conv_transpose1d, [1, NAN, 3], [1, 1, 1], stride=2), [1, 1, NAN, NAN, NAN, 3, 3])


def test_nan_stays_in_its_group_and_item(on):
    x, weight = sf.channels_last(on.randn(2, 16, 9)), on.randn(16, 8, 3)
    x[1, 8:] = NAN
    with on.only():
        got = sf.conv1d(x, weight, padding=1, groups=2)
    check(got, lambda x, weight: F.conv1d(x.contiguous(), weight, padding=1, groups=2), x, weight)
    assert got.isnan().sum() == 8 * 9


def test_time_past_65535(on, convolve):
    on.or_skip(is_heavy=on == INTERPRETER)
    assert convolve(sf.conv1d, torch.arange(65540) % 5, [1, 10, 100])[65534:].tolist() == [104, 210, 321, 432]


def test_batch_past_65535(on, convolve):
    if (on.backend, on.device) == ("triton", "cpu"):
        pytest.skip("65,536 blocks take the interpreter too long")
    if on == CRAMPED:
        pytest.skip("it is the default limit that this passes")
    on.or_skip(is_heavy=convolve.width > 1)
    assert convolve(sf.conv1d, [1, 2, 3], [1, 10, 100], batch=65536).tolist() == [321]


@pytest.mark.parametrize("target", GPU_BACKENDS)
@pytest.mark.parametrize(("batch", "seconds", "is_channels_last"), [(1, 508, True), (16, 32, True), (1, 508, False)])
def test_past_two_billion_elements(target, batch, seconds, is_channels_last):
    on, length = target.or_skip(), 44100 * seconds
    tail, weight, bias = on.layer(96, 96, 7, length=200, batch=1)
    # Channels first, hopper also takes a transposed copy of x.
    with on.room_for(14e9), on.only():
        x = torch.zeros((batch, length, 96) if is_channels_last else (batch, 96, length), dtype=HALF, device="cuda")
        x = x.mT if is_channels_last else x
        assert x.numel() > 2**31
        x[-1:, :, -200:] = tail
        got = sf.conv1d(x, weight, bias, padding=3, epilogue=lambda y: sf.snake(y + x, 0.7))[-1:, :, -200:].clone()
        x = None
    check(got, lambda x, w, b: snake(F.conv1d(x, w, b, padding=3) + x, 0.7), tail, weight, bias)


def test_five_channels_do_not_overrun(on_kernels, monkeypatch):
    """Outputs are always fresh, so one is planted in a canvas here: five columns inside rows of eight."""
    from snakefuse.ops import dispatch

    on = on_kernels
    x, weight, bias = on.layer(columns=5, batch=1)
    canvas = torch.full((1, 41, 8), 7.0, dtype=HALF, device=on.device)
    planted = canvas[:, :40, :5].mT
    describe = dispatch.describe_outputs
    monkeypatch.setattr(dispatch, "bound_calls", {})
    monkeypatch.setattr(dispatch, "describe_outputs", lambda *a: (describe(*a)[0]._replace(strides=planted.stride()),))
    monkeypatch.setattr(dispatch.TensorInfo, "allocate", lambda info, device: planted)
    with on.only():
        sf.conv1d(x, weight, bias, padding=1)
    check(planted, lambda *tensors: F.conv1d(*tensors, padding=1), x, weight, bias)
    assert (canvas[..., 5:] == 7).all()
    assert (canvas[:, 40] == 7).all()
