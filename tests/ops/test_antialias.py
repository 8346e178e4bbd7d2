import math
from functools import partial

import numpy
import pytest
import torch
import torch.nn.functional as F
from harness import (
    FLOAT,
    HALF,
    INTERPRETER,
    NAN,
    assert_rounds_to,
    check,
    for_random_cases,
    lay_out,
    snake,
    with_gradients,
)
from hypothesis import strategies as st

import snakefuse as sf


def low_pass(ratio):
    taps = 6 * ratio
    attenuation = 2.285 * (taps / 2 - 1) * math.pi * 2.4 / ratio + 7.95
    beta = 0.1102 * (attenuation - 8.7)
    if attenuation <= 50:
        beta = 0.5842 * (attenuation - 21) ** 0.4 + 0.07886 * (attenuation - 21)
    weights = numpy.kaiser(taps, beta) * numpy.sinc((numpy.arange(taps) + 0.5 - taps / 2) / ratio)
    return torch.from_numpy(weights / weights.sum())


def formula(x, activation, up=None, down=None, ratio=2):
    """As BigVGAN does it: pad, transposed convolution, crop, activation, pad, strided convolution."""
    up, down = ((low_pass(ratio) if each is None else each).to(x).expand(x.shape[1], 1, -1) for each in (up, down))
    margin, taps = up.shape[-1] // ratio - 1, down.shape[-1]
    padded = F.pad(x, (margin, margin), "replicate").contiguous()
    spread = ratio * F.conv_transpose1d(padded, up, stride=ratio, groups=x.shape[1])
    activated = activation(spread[..., margin * ratio + (up.shape[-1] - ratio) // 2 :][..., : ratio * x.shape[-1]])
    padded = F.pad(activated, (taps // 2 - (taps % 2 == 0), taps // 2), "replicate")
    return F.conv1d(padded, down, stride=ratio, groups=x.shape[1])


def with_snake(x, alpha, beta, **options):
    return sf.antialias(x, sf.FusedActivation.snake(alpha, beta, logscale=True), **options)


def plain_with_snake(x, alpha, beta, *options):
    return formula(x, lambda u: snake(u, alpha.exp()[:, None], beta.exp()[:, None]), *options)


def parameters(on, channels):
    return on.randn(channels, dtype=FLOAT, scale=0.5), on.randn(channels, dtype=FLOAT, scale=0.5)


@pytest.mark.parametrize(
    ("x", "expected"), [([1, -1, 2, 0], [1.2864906, -0.1902471, 2.4454060, 0.5102965]), ([1], [1.7080734])]
)
def test_the_activated_signal_is_padded_too(audio, x, expected):
    with audio.only():
        got = sf.antialias(audio.tensor([[x]], FLOAT), lambda u: sf.snake(u, 1.0))
    torch.testing.assert_close(got.cpu(), torch.tensor([[expected]]), rtol=0, atol=1e-6)


# Long enough that some blocks touch no edge.
@pytest.mark.parametrize(("layout", "shape"), [("transposed", (2, 48, 270)), ("plain", (1, 3, 1100))])
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16, FLOAT], ids=str)
def test_bigvgans_activation_and_its_gradients(audio, layout, shape, dtype):
    audio.or_skip(is_heavy=audio == INTERPRETER and dtype == FLOAT)
    if dtype not in audio.dtypes:
        pytest.skip("the interpreter has no bfloat16")
    inputs = lay_out(audio.randn(*shape, dtype=dtype), layout), *parameters(audio, shape[1])
    with audio.exactly("antialias", "antialias_backward"):
        got = with_gradients(with_snake)(*inputs)
    check(got, with_gradients(plain_with_snake), *inputs)
    assert got[0].stride() == got[1].stride() == inputs[0].stride()


@pytest.mark.parametrize("length", [1, 2, 5, 6, 8, 9, 15, 16, 17, 21])
def test_both_edges_in_one_run(audio, length):
    inputs = sf.channels_last(audio.randn(2, 2, length, dtype=FLOAT)), *parameters(audio, 2)
    with audio.only(2):
        got = with_gradients(with_snake)(*inputs)
    check(got, with_gradients(plain_with_snake), *inputs)


@partial(for_random_cases, share=0.5)  # each case compiles two kernels
def test_any_filters_ratio_and_strides(audio, data):
    draw = data.draw
    torch.manual_seed(0)
    ratio, dtype = draw(st.sampled_from([2, 3, 1, 4, 5])), draw(st.sampled_from(audio.dtypes))
    x = audio.randn(draw(st.integers(1, 2)), draw(st.integers(1, 4)), draw(st.integers(1, 45)), dtype=dtype)
    x = lay_out(x, draw(st.sampled_from(["transposed", "plain", "offset", "spaced"])))
    counts = draw(st.none() | st.integers(ratio, 21)), draw(st.none() | st.integers(1, 21))
    up, down = (count and audio.randn(1, 1, 2 * count, dtype=dtype, scale=1 / count)[..., ::2] for count in counts)
    inputs = x, *parameters(audio, x.shape[1])
    with audio.only(2):
        got = with_gradients(lambda *t: with_snake(*t, up_filter=up, down_filter=down, ratio=ratio))(*inputs)
    check(got, with_gradients(lambda *tensors: plain_with_snake(*tensors, up, down, ratio)), *inputs)


def test_a_filter_that_reaches_past_the_next_run(audio):
    up, down = audio.randn(41, dtype=FLOAT, scale=0.1), audio.randn(38, dtype=FLOAT, scale=0.1)
    x = sf.channels_last(audio.randn(1, 2, 27, dtype=FLOAT))
    with audio.only(2):
        got = with_gradients(lambda x: sf.antialias(x, lambda u: u * u, up_filter=up, down_filter=down))(x)
    check(got, with_gradients(lambda x: formula(x, lambda u: u * u, up, down)), x)


@pytest.mark.parametrize(
    "activation", [None, torch.nn.LeakyReLU(0.1), lambda u: 2 * u + 1], ids=["none", "module", "linear"]
)
def test_any_activation_and_no_batch_axis(audio, activation):
    x = sf.channels_last(audio.randn(3, 20, dtype=FLOAT))
    with audio.only(2):
        got = with_gradients(lambda x: sf.antialias(x, activation))(x)
    check(got, with_gradients(lambda x: formula(x[None], activation or (lambda u: u))[0]), x)


def test_a_style_for_each_item_with_a_frozen_input(audio):
    x, style = sf.channels_last(audio.randn(2, 4, 20)), audio.randn(2, 4, 1, dtype=FLOAT)
    with audio.exactly("antialias", "antialias_backward"):
        got = with_gradients(lambda style: sf.antialias(x, lambda u: torch.tanh(u * style)))(style)
    check(got[0], lambda x, style: formula(x, lambda u: torch.tanh(u * style)), x, style)
    check(got[1], lambda x, s: with_gradients(lambda s: formula(x, lambda u: torch.tanh(u * s)))(s)[1], x, style)


def test_nan_stays_within_five_samples(audio):
    x = sf.channels_last(audio.randn(1, 2, 40, dtype=FLOAT))
    x[0, 0, 16] = NAN
    with audio.only(2):
        y, dx = with_gradients(lambda x: sf.antialias(x, torch.sin))(x)
    for result in (y, dx):
        assert result.isnan().nonzero().tolist() == [[0, 0, time] for time in range(11, 22)]


def test_a_filter_is_read_on_every_call(audio):
    x, taps = audio.tensor([[[1, 1, 1]]], FLOAT), audio.tensor([0.5, 0.5], FLOAT)
    with audio.only(2):
        assert_rounds_to(sf.antialias(x, None, up_filter=taps, down_filter=taps), 1)
        taps.data.mul_(2)
        assert_rounds_to(sf.antialias(x, None, up_filter=taps, down_filter=taps), 4)


def test_a_trained_filter_gets_its_gradient_from_the_composition(audio):
    x, taps = audio.randn(1, 2, 20, dtype=FLOAT), audio.randn(12, dtype=FLOAT, scale=0.2)
    with audio.forced(), sf.record() as launches:
        got = with_gradients(lambda x, taps: sf.antialias(x, torch.tanh, down_filter=taps))(x, taps)
    assert launches == [("antialias", audio.backend), ("antialias_backward", "reference")]
    check(got, with_gradients(lambda x, taps: formula(x, torch.tanh, None, taps)), x, taps)


def test_what_the_kernel_declines_runs_on_the_reference(audio):
    x, gate, taps = (audio.randn(*shape, dtype=FLOAT, scale=0.3) for shape in [(1, 2, 20), (40,), (65,)])
    calls = {
        "varies in time": lambda x, gate: sf.antialias(x, lambda u: u * gate),
        "at most 64 taps": lambda x, gate: sf.antialias(x, torch.tanh, up_filter=taps),
    }
    with sf.record() as launches:
        gated, long = (with_gradients(call)(x, gate) for call in calls.values())
    assert [launch.backend for launch in launches] == ["reference"] * 4
    check(gated, with_gradients(lambda x, gate: formula(x, lambda u: u * gate)), x, gate)
    check(long, with_gradients(lambda x, gate: formula(x, torch.tanh, taps)), x, gate)
    for reason, call in calls.items() if audio.backend == "triton" else ():
        with sf.use_backend("triton"), pytest.raises(RuntimeError, match=reason):
            call(x, gate)
