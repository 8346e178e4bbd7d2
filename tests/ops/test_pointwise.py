"""snake, clamp and FusedActivation called on a tensor."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    FLOAT,
    INF,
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


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize(("channels", "length"), [(24, 1100), (192, 72), (5, 515)])
def test_snake_and_its_gradients(audio, layout, channels, length):
    audio.or_skip(is_heavy=audio == INTERPRETER and channels == 24)
    for dtype in audio.dtypes:
        x = lay_out(audio.randn(2, channels, length, dtype=dtype), layout)
        alpha, beta = audio.randn(channels, dtype=FLOAT, scale=0.5), audio.randn(channels, dtype=FLOAT, scale=0.5)
        with audio.exactly("snake", "snake_backward"):
            got = with_gradients(lambda *tensors: sf.snake(*tensors, logscale=True))(x, alpha, beta)
        check(got, with_gradients(lambda x, a, b: snake(x, a.exp()[:, None], b.exp()[:, None])), x, alpha, beta)
        assert got[0].stride() == got[1].stride() == x.stride()


@for_random_cases
def test_any_rank_strides_and_broadcast(audio, data):
    draw = data.draw
    torch.manual_seed(0)
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 17]), max_size=4))
    order = draw(st.permutations(range(len(shape))))
    x = audio.randn(*[shape[axis] for axis in order], dtype=draw(st.sampled_from(audio.dtypes)))
    x = lay_out(x, draw(st.sampled_from(["plain", "plain", "offset", "spaced"]))).permute(
        [order.index(a) for a in range(len(shape))]
    )
    sizes = [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, 1)) :]
    alpha = (audio.randn(*sizes, dtype=FLOAT).abs() + 0.5).to(draw(st.sampled_from([x.dtype, FLOAT])))
    with audio.exactly("snake", "snake_backward"):
        got = with_gradients(lambda x, alpha: sf.snake(x, alpha, dim=-1 if shape else None))(x, alpha)
    check(got, with_gradients(snake), x, alpha)


def test_the_backward_pass_keeps_only_the_inputs(audio):
    x, alpha, saved = audio.randn(1, 4, 50).requires_grad_(), audio.randn(4).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda t: t), audio.only(3):
        sf.snake(x, alpha)
        sf.antialias(x, sf.FusedActivation.snake(alpha))
        sf.pad1d(x, (2, 2), "reflect")
    assert saved == [x.data_ptr(), alpha.data_ptr()] * 2


def test_small_alpha_does_not_cancel_and_a_negative_sine_squares(audio):
    with audio.only(2):
        assert_rounds_to(sf.snake(audio.tensor([1], FLOAT), 1e-4), [1.0001])
        assert_rounds_to(sf.snake(audio.tensor([-1], FLOAT), 1.0) + 1, [0.7080734])


def test_snake_follows_strides(audio):
    x = audio.tensor([[[1, 2], [3, 4], [5, 6]]], FLOAT).transpose(1, 2)
    with audio.only():
        got = sf.snake(x, audio.tensor([1, 2], FLOAT))
    assert_rounds_to(got, [[1.7080734, 3.0199149, 5.9195358], [2.2863750, 4.4894149, 6.1439553]])


def test_snake_drops_no_gradient(audio):
    x, alpha = audio.tensor([[1]], FLOAT).requires_grad_(), audio.tensor([0.5], FLOAT).requires_grad_()
    with audio.exactly("snake", "snake_backward"):
        sf.snake(x, alpha).sum().backward()
    assert_rounds_to(x.grad, 1.8414710)
    assert_rounds_to(alpha.grad, 0.7635466)


def test_alpha_of_zero_has_finite_gradients(audio):
    with audio.only(2):
        _, dx, dalpha = with_gradients(sf.snake)(audio.tensor([[[0, 1, -2]]]), audio.tensor([0], FLOAT))
    assert (dx.tolist(), dalpha.tolist()) == ([[[-0.75, 0.5, 0]]], [0])


def test_activations_keep_nan_and_do_not_overflow(audio):
    with audio.only(3):
        tanh = sf.FusedActivation.tanh()(audio.tensor([12, 45, 90, -90, INF, NAN, 1e-8], FLOAT))
        gelu = sf.FusedActivation.gelu_tanh()(audio.tensor([-14, 14], FLOAT))
        relu = sf.FusedActivation.relu()(audio.tensor([NAN, -1]))
    assert_rounds_to(tanh, [1, 1, 1, -1, 1, NAN, 1e-8])
    assert (gelu.tolist(), gelu[0].signbit()) == ([0, 14], True)
    assert_rounds_to(relu, [NAN, 0])


def test_clamp_keeps_nan_and_the_bits_of_small_values(audio):
    small = audio.tensor([1e-4, 2**-24, -0.0])
    with audio.only(3):
        assert_rounds_to(sf.clamp(audio.tensor([NAN, INF, -INF, 1e-8], FLOAT), -0.5, 0.25), [NAN, 0.25, -0.5, 1e-8])
        for bounds in [(-0.5, 0.25), (-INF, 100)]:
            assert torch.equal(sf.clamp(small, *bounds).view(torch.int16), small.view(torch.int16))


@pytest.mark.parametrize("bounds", [(-0.3, 0.1), (None, 0.1), (0.1, None), (1, -1), (NAN, 1)], ids=str)
def test_clamp_is_torchs(audio, bounds):
    for dtype in audio.dtypes:
        x = sf.channels_last(audio.randn(2, 6, 33, dtype=dtype))
        with audio.only():
            got = sf.clamp(x, *bounds)
        torch.testing.assert_close(got, torch.clamp(x, *bounds), rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_clamp_with_tensor_bounds_broadcasts_both_ways(audio):
    x, low, high = audio.randn(4, 1, dtype=FLOAT), -audio.randn(5, dtype=FLOAT).abs(), audio.tensor(0.5, FLOAT)
    with audio.exactly("clamp", "clamp_backward"):
        got = with_gradients(sf.clamp)(x, low, high)
    check(got, with_gradients(lambda x, *bounds: x.expand(4, 5).clamp(*bounds)), x, low, high)


def test_clamp_of_integers_is_exact():
    with sf.record() as launches:
        assert sf.clamp(torch.tensor([2**40 + 1, -5]), min=0).tolist() == [2**40 + 1, 0]
    assert launches == [("clamp", "reference")]


def test_clamp_inside_an_epilogue(on):
    x, weight, _ = on.layer()
    with on.only():
        got = sf.conv1d(x, weight, epilogue=lambda y: sf.clamp(y, -0.5, 0.5))
    check(got, lambda x, weight: F.conv1d(x, weight).clamp(-0.5, 0.5), x, weight)


def test_results_are_fresh_and_empty_ones_launch_nothing(audio):
    x = audio.randn(2, 3, 4)
    with audio.only(2):
        copies = sf.FusedActivation.identity()(x), sf.pad1d(x, (0, 0))
        assert sf.snake(x[:0], 1.0).shape == sf.antialias(x[:0], torch.tanh).shape == (0, 3, 4)
        assert sf.pad1d(x[..., :0], (1, 1), value=2).unique().tolist() == [2]
    assert all(torch.equal(copy, x) and copy.data_ptr() != x.data_ptr() for copy in copies)
